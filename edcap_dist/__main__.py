import sys

from edcap_dist.cli.main import main

sys.exit(main())

from edcap_dist.cli.main import run

run()

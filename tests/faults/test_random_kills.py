"""The long form of the fault suite. EDCAP_KILLS sets the number of kills, and EDCAP_SEED their moments."""

import itertools
import json
import os
import random
import signal
import subprocess
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.faults.held import Held, assert_undisturbed
from tests.nodes import open_site

KILLS, SEED = int(os.environ.get("EDCAP_KILLS", 0)), int(os.environ.get("EDCAP_SEED", 0))
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
# A whole run takes about this long, so kills fall on its start and its end as well.
RUN_SECONDS = 7


def strike(site, scan, victim, chance):
    """Whether there was anything to kill."""
    if victim == "node":
        site.nodes[1].kill()
        return bool(site.add_node())
    with suppress(psutil.Error, IndexError):
        if victim == "actor":
            chance.choice([each for node in site.nodes for each in node.processes("WorkerActor")]).kill()
        else:
            psutil.Process(scan.pid).children()[0].send_signal(signal.Signals[victim])
            scan.communicate(timeout=60)
        return True
    return False


@pytest.mark.skipif(not KILLS, reason="the long form runs only when EDCAP_KILLS is set")
@pytest.mark.timeout(0)
def test_scans_killed_at_random_moments_end_undisturbed(tmp_path):
    chance, kills = random.Random(SEED), Counter()
    victims, weights = ["node", "actor", *(each.name for each in SIGNALS)], [1, 4, 3, 1, 1]
    (model := Held(tmp_path, seconds=0.1)).let_go()
    with open_site(tmp_path, s3=True) as site:
        for number in itertools.takewhile(lambda _: kills.total() < KILLS, itertools.count()):
            folder = tmp_path / str(number)
            store = f"{site.bucket}/{number}" if number % 2 else folder
            scan = site.start_scan(model, store)
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, errors = scan.communicate(
                        timeout=chance.uniform(0, RUN_SECONDS) if kills.total() < KILLS else None
                    )
                    break
                [victim] = chance.choices(victims, weights)
                if strike(site, scan, victim, chance):
                    kills[victim] += 1
                    scan = site.start_scan(model, store) if victim.startswith("SIG") else scan
            assert scan.returncode == 0, errors
            assert_undisturbed(
                json.loads(output.splitlines()[-1]), site.download(store, folder) if number % 2 else folder
            )
    print(f"{number + 1} scans survived {dict(kills)}")

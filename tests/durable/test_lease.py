import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import edcap_dist as ed
from edcap_dist.store.locations import lease, store_path
from tests.stores import GRID, Stripes, assert_complete, scan

HOLDER = """
import sys
from edcap_dist.store.locations import lease, store_path

store, where = sys.argv[1:]
lease._BEAT_SECONDS = 0.05
if where == "elsewhere":
    lease._machine = lambda: "another machine"
elif where != "here":
    lease.sys = type("System", (), {"platform": where})
with lease.held(store_path(store)):
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def driver(store, where):
    command = [sys.executable, "-c", HOLDER, str(store), where]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def test_a_live_driver_is_kept_and_one_that_died_here_is_replaced_at_once(store, caplog):
    with driver(store, "here") as process:
        with pytest.raises(ed.InputError, match=f"Another run is writing .* process {process.pid}"):
            scan(store)
        process.kill()
        while lease.is_held(store_path(store)):  # Not reaped yet, so it is a zombie.
            time.sleep(0.01)
        assert_complete(scan(store), store)
    assert "Waiting" not in caplog.text


def test_a_driver_on_another_machine_is_judged_by_its_beat(store, monkeypatch, caplog):
    with driver(store, "elsewhere") as process:
        with pytest.raises(ed.InputError, match="Another run is writing"):
            scan(store)
        process.kill()
    assert lease.is_held(store_path(store))
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0.5)
    assert_complete(scan(store), store)
    assert "Waiting up to" in caplog.text and not lease.is_held(store_path(store))


def test_a_live_driver_whose_clock_is_behind_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0)
    with driver(tmp_path, "elsewhere"), pytest.raises(ed.InputError, match="Another run is writing"):
        scan(tmp_path)


def test_of_drivers_that_start_together_one_wins(tmp_path):
    together = threading.Barrier(6, timeout=60)

    def compete(folder):
        together.wait()
        try:
            with lease.held(folder):
                together.wait()
                return True
        except ed.InputError:
            together.wait()
            return False

    with ThreadPoolExecutor(6) as pool:
        for attempt in range(20):
            assert sum(pool.map(compete, [store_path(tmp_path / str(attempt))] * 6)) == 1


def test_a_running_scan_shows_its_progress_and_keeps_others_out(store):
    seen = {}

    def look():
        while not ed.open_scan(f"{store}/first").scanned_cells:
            time.sleep(0.01)
        seen.update(ed.open_scan(store), alone=ed.open_scan(f"{store}/first"))
        with pytest.raises(ed.InputError, match="Another run is writing"):
            scan(f"{store}/first")

    ed.compare(
        {"first": Stripes(30_000, look), "second": Stripes()}, grid=GRID, store=store, shard_cells=10_000
    )
    assert all(report.running for report in seen.values()) and "Running" in repr(seen["first"])
    assert 0 < seen["first"].scanned_cells < GRID.cells and seen["second"].scanned_cells == 0
    assert not any(report.running for report in ed.open_scan(store).values())
    assert_complete(scan(f"{store}/first"), f"{store}/first")

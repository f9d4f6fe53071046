import os
import subprocess
import sys

import numpy as np
import pytest

import edcap_dist as ed
from tests import oracles

BOUNDS, CELLS = [(0, 1)] * 3, [30, 40, 50]
GRID = ed.Grid(BOUNDS, CELLS)


def stripes(points):
    return (np.sin(points @ [311.0, 173.0, 97.0]) * 2).astype(int) + 1


EXPECTED = stripes(oracles.centres(BOUNDS, CELLS))


class Stripes:
    """Does something once, after labelling so many cells."""

    def __init__(self, cells=np.inf, then=None):
        self.left, self.then, self.seen = cells, then, 0

    def __call__(self, points):
        self.seen += len(points)
        if self.seen > self.left:
            self.left = np.inf
            self.then()
        return stripes(points)


def interrupt():
    raise KeyboardInterrupt


def stop_half_way(store, **options):
    with pytest.raises(KeyboardInterrupt):
        ed.scan(Stripes(40_000, interrupt), grid=GRID, store=store, shard_cells=4000, **options)


def assert_complete(report, store):
    assert report.finished and report.per_class.region_cells.tolist() == np.bincount(EXPECTED).tolist()
    np.testing.assert_array_equal(oracles.stored_labels(store), EXPECTED)


def test_an_unfinished_scan_shows_no_figures(tmp_path):
    X = np.random.default_rng(0).random((30, 3))
    stop_half_way(tmp_path / "s", X=X, y=stripes(X), test=(X, stripes(X)))
    report = ed.open_scan(tmp_path / "s")
    assert not report.finished and 0 < report.scanned_cells < report.cells
    figures = (
        "excess",
        "deficit",
        "coating",
        "approx",
        "pref",
        "rejected_cells",
        "any_class",
        "accepted_share",
    )
    assert {report.to_dict()[name] for name in figures} == {None} and report.per_class.empty
    assert "Unfinished" in repr(report) and "Excess" not in repr(report)
    assert not list(tmp_path.rglob("results.parquet"))
    assert (oracles.stored_labels(tmp_path / "s") == 255).sum() >= report.cells - report.scanned_cells - 4000


@pytest.mark.parametrize("shard_cells", [1, 20_000, None])
def test_the_same_call_scans_only_what_is_missing(shard_cells, tmp_path):
    stop_half_way(tmp_path / "s")
    scanned = ed.open_scan(tmp_path / "s").scanned_cells
    entries = (tmp_path / "s/records/ledger.txt").read_bytes()
    report = ed.scan(Stripes(), grid=GRID, store=tmp_path / "s", shard_cells=shard_cells)
    assert_complete(report, tmp_path / "s")
    assert scanned > 30_000 and (tmp_path / "s/records/ledger.txt").read_bytes().startswith(entries)
    before = oracles.files_in(tmp_path)
    assert_complete(ed.scan(Stripes(), grid=GRID, store=tmp_path / "s"), tmp_path / "s")
    assert oracles.files_in(tmp_path) == before


@pytest.mark.parametrize("damage", ["torn line", "changed digit", "no ledger", "partial chunk"])
def test_what_a_crash_leaves_behind_is_mended(damage, tmp_path):
    stop_half_way(tmp_path / "s")
    ledger = tmp_path / "s/records/ledger.txt"
    if damage == "torn line":
        ledger.write_bytes(ledger.read_bytes()[:-25])
    elif damage == "changed digit":
        ledger.write_bytes(ledger.read_bytes().replace(b'"counts":[', b'"counts":[1', 1))
    elif damage == "no ledger":
        ledger.unlink()
    else:
        (tmp_path / "s/labels/.edcap-abc.partial").write_bytes(b"half")
    assert_complete(ed.scan(Stripes(), grid=GRID, store=tmp_path / "s"), tmp_path / "s")
    assert ed.open_scan(tmp_path / "s").finished and not list(tmp_path.rglob("*.partial"))


def test_a_second_scan_is_kept_out_of_a_live_store(tmp_path):
    def intrude():
        with pytest.raises(ed.InputError, match="Another scan is writing"):
            ed.scan(Stripes(), grid=GRID, store=tmp_path / "s")

    model = Stripes(30_000, intrude)
    assert_complete(ed.scan(model, grid=GRID, store=tmp_path / "s"), tmp_path / "s")
    assert model.left == np.inf


def test_a_model_that_fails_mid_scan_stops_it_with_its_own_error(tmp_path):
    with pytest.raises(ed.RunError, match="The model raised ZeroDivisionError"):
        ed.scan(Stripes(30_000, lambda: 1 / 0), grid=GRID, store=tmp_path / "s")
    assert_complete(ed.scan(Stripes(), grid=GRID, store=tmp_path / "s"), tmp_path / "s")


FULL_DISK = """
import pathlib, subprocess, sys
import pytest
import edcap_dist as ed
from tests.scanning.test_resume import GRID, Stripes, assert_complete

disk = pathlib.Path(sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], check=True)
scanned = set()
for kilobytes in range(8, 400, 12):
    try:
        report = ed.scan(Stripes(), grid=GRID, store=disk / "s", shard_cells=2000)
        break
    except ed.RunError as error:
        assert "No space left" in str(error), error
    if (disk / "s/zarr.json").exists():
        scanned.add(ed.open_scan(disk / "s").scanned_cells)
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
assert_complete(report, disk / "s")
assert len(scanned) > 3, scanned
"""


def test_a_disk_that_fills_at_any_point_loses_nothing(tmp_path):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if os.system(f"{' '.join(namespace)} mount -t tmpfs tmpfs /tmp 2>/dev/null"):
        pytest.skip("a small disk needs a mount namespace, which is not allowed here")
    subprocess.run([*namespace, sys.executable, "-c", FULL_DISK, tmp_path], check=True)

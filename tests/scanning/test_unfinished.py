"""What a stopped scan shows, against the counts that it ends with."""

import json

import numpy as np
import pytest

import edcap_dist as ed
from edcap_dist.scanning import schedule
from edcap_dist.store import manifest
from tests import stores

GRID = ed.Grid([(0, 1)] * 3, 60)


def corner(points):
    """Class 1 fills the first thirtieth of the grid, and class 2 is too small for most shards to meet."""
    return np.where(np.linalg.norm(points - 0.7, axis=1) < 0.1, 2, points[:, 0] < 1 / 30)


def stopped(monkeypatch, store, shards, model=corner, **options):
    accept, seen = schedule.Schedule.accept, []

    def accept_some(self, result):
        if len(seen) == shards:
            raise KeyboardInterrupt
        seen.append(result)
        return accept(self, result)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(schedule.Schedule, "accept", accept_some)
        ed.scan(model, grid=GRID, store=store, shard_cells=2000, classes=[0, 1, 2], **options)
    return ed.open_scan(store), seen


def test_the_first_shards_lie_all_over_the_grid(monkeypatch, tmp_path):
    _, shards = stopped(monkeypatch, tmp_path / "s", 16)
    assert len({shard.first * 8 // GRID.cells for shard in shards}) == 8


def test_bounds_and_intervals_hold_the_final_counts_and_narrow(monkeypatch, tmp_path):
    early, late = (stopped(monkeypatch, tmp_path / "s", shards)[0] for shards in (12, 80))
    report = ed.scan(corner, grid=GRID, store=tmp_path / "s", classes=[0, 1, 2])
    final = np.array([*report.per_class.region_cells, report.rejected_cells])
    for each in (early, late):
        columns = each.progress.regions[["at_least", "estimate_low", "estimate_high", "at_most"]]
        assert (np.diff(np.insert(columns.to_numpy(int), 2, final, axis=1)) >= 0).all()
        assert each.progress.regions.at_least.sum() == each.scanned_cells and each.rejected_cells is None
        assert each.progress.share == pytest.approx(each.scanned_cells / GRID.cells)
        left = GRID.cells - each.scanned_cells
        assert each.progress.seconds_left == pytest.approx(left / each.progress.cells_per_second)
    widths = [(each.progress.regions.eval("estimate_high - estimate_low")).max() for each in (early, late)]
    # A quarter of the cells, and of the sample, is left, so an interval is about half as wide.
    assert 1.5 * widths[1] < widths[0] < 0.04 * GRID.cells
    assert all(words in repr(early) for words in ("ESTIMATE", "95% interval", "cells/s", " left."))
    shown = json.loads(json.dumps(early.to_dict(), allow_nan=False))["progress"]
    assert shown["per_class"][1] == {"class": 1, **early.progress.regions.loc[1]}
    assert report.progress is None and not (tmp_path / "s/records/outlook.json").exists()


@pytest.mark.parametrize("change", [None, {"hits": [1]}, {"share": 2.0}, {"counts": [10**9, 0, 0, 0, 0]}])
def test_without_a_sound_outlook_there_are_only_bounds(change, tmp_path):
    stores.stop_half_way(tmp_path / "s")
    file = tmp_path / "s/records/outlook.json"
    file.write_bytes(manifest.as_json(manifest.from_json(file.read_bytes()) | change) if change else b"{")
    report = ed.open_scan(tmp_path / "s")
    assert report.progress.seconds_left is None and set(report.progress.regions.estimate) == {None}
    assert report.progress.regions.at_least.sum() == report.scanned_cells > 0
    assert "certain" in repr(report) and "ESTIMATE" not in repr(report)

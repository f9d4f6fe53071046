import numpy as np
import pytest

import edcap_dist as ed
from tests import oracles
from tests.stores import GRID, Stripes, assert_complete, stop_half_way, stripes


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
    pages = oracles.files_in(tmp_path / "s/records/ledger")
    report = ed.scan(Stripes(), grid=GRID, store=tmp_path / "s", shard_cells=shard_cells)
    assert_complete(report, tmp_path / "s")
    assert scanned > 30_000 and pages.items() < oracles.files_in(tmp_path / "s/records/ledger").items()
    before = oracles.files_in(tmp_path)
    assert_complete(ed.scan(Stripes(), grid=GRID, store=tmp_path / "s"), tmp_path / "s")
    assert oracles.files_in(tmp_path) == before


def test_a_model_that_fails_mid_scan_stops_it_with_its_own_error(tmp_path):
    with pytest.raises(ed.RunError, match="The model raised ZeroDivisionError"):
        ed.scan(Stripes(30_000, lambda: 1 / 0), grid=GRID, store=tmp_path / "s")
    assert_complete(ed.scan(Stripes(), grid=GRID, store=tmp_path / "s"), tmp_path / "s")

"""Quick forms of benchmarks/estimates.py."""

from functools import partial

import numpy as np
import pytest

import edcap_dist as ed
from benchmarks import regions
from benchmarks.estimates import ATTACHED


def figures(region, seeds, samples):
    """Each seed's low end, estimate and high end, as shares of the true size."""
    rows = [region.estimate(samples=samples, random_state=seed).per_class.iloc[0] for seed in range(seeds)]
    return np.array(
        [[row[f"region_{end}"] / region.size for row in rows] for end in ("low", "cells", "high")]
    )


def test_the_counting_oracles_agree_with_brute_force():
    small = [
        regions.ball(3, 20, 30),
        regions.cube(3, 20, 4),
        regions.corner(3, 20, 25),
        regions.sheet(4, 24, thin=2, reach=5, thickness=2, bend=0.5),
        regions.scattered(4, 30, count=4, square=5),
        regions.with_island(regions.ball(3, 20, 9), (2, 3)),
        regions.boxes([(2, 5)] * 3, [(0, 9), (3, 4), (3, 4)], [(4, 8)] * 3, cells=9),
        regions.ball_with_slab(4, 12, 5, free=2),
        regions.cube_with_tilted_slab(4, 9, 3),
        regions.shell(3, 20, 20, 50),
        regions.product(regions.staircase(3, 9), regions.ball(2, 9, 5)),
    ]
    for region in small:
        assert region.holds(np.argwhere(np.ones(region.grid.shape))).sum() == region.size


@pytest.mark.parametrize(
    "make", [regions.ball, regions.cube, regions.sheet, regions.scattered, regions.corner]
)
def test_a_billionth_of_a_13_d_box_is_found_within_10_percent(make):
    region = make()
    assert region.size / region.grid.cells < 1.1e-9
    # In a corner, about one seed in six draws a heavy hit, which widens its interval.
    low, size, high = figures(region, 3 if make is regions.corner else 1, 300_000)
    assert abs(size - 1).max() < 0.1 and np.median(high - low) < 0.4


@pytest.mark.parametrize(
    "make",
    [
        partial(regions.sheet, 5, 60, thin=2, reach=12, thickness=2, bend=0.5),
        lambda: regions.with_island(regions.ball(5, 50, 100), (5, 5, 5)),
    ],
    ids=["bent sheet", "distant island"],
)
def test_estimates_are_unbiased_and_intervals_cover(make):
    low, size, high = figures(make(), 25, 50_000)
    assert abs(size.mean() - 1) < 3 * size.std() / 5
    assert np.mean((low <= 1) & (high >= 1)) >= 0.875 and np.median(high - low) / 2 < 0.15


@pytest.mark.parametrize("name", ["slab", "block", "slab through a ball", "tilted slab"])
def test_a_part_that_touches_the_rows_is_found_and_sized(name):
    low, size, high = figures(ATTACHED[name](), 3, 100_000)
    assert abs(size - 1).max() < 0.05 and (high - low).max() < 0.2


def test_a_region_beyond_the_proposals_is_called_rough_and_still_covered():
    region = regions.sheet(bend=0.9)
    report = region.estimate(samples=30_000)
    row = report.per_class.iloc[0]
    assert row["rough"] and row["region_low"] <= region.size <= row["region_high"]
    assert "too irregular" in repr(report) and "~" in repr(report)


def test_more_islands_than_anchors_do_not_pass_for_a_precise_result(monkeypatch):
    monkeypatch.setattr("edcap_dist.estimation.labelling._MOST_ANCHORS", 20)
    region = regions.scattered()
    row = region.estimate(samples=50_000).per_class.iloc[0]
    assert row["effective_hits"] > 1000 and row["region_cells"] < region.size / 2
    assert row["rough"] and row["region_high"] > region.size


def test_no_hit_gives_an_upper_bound():
    region = regions.ball()
    report = ed.estimate(region.predict, grid=region.grid, classes=[0], reject_label=-1, samples=20_000)
    row = report.per_class.iloc[0]
    # The survey takes 8% of the samples. For no success in n trials, the exact 95% interval ends at 1 - 0.025^(1/n).
    assert row["region_low"] == row["region_cells"] == 0
    assert row["region_high"] / report.cells == pytest.approx(1 - 0.025 ** (1 / 18_400), rel=1e-3)
    assert report.unseen_share == pytest.approx(1 - 0.05 ** (1 / 18_400), rel=1e-3)
    assert "upper bound" in repr(report) and "could have gone unseen" in repr(report)


def test_rows_without_labels_still_guide_the_sample():
    region = regions.ball()
    options = {"grid": region.grid, "classes": [0, 1], "reject_label": -1, "samples": 50_000}
    report = ed.estimate(region.predict, region.rows + 0.5, **options)
    assert report.excess is None
    assert report.per_class["region_cells"][0] == pytest.approx(region.size, rel=0.1)


def test_a_model_that_accepts_only_its_training_cells_has_no_excess():
    rows = regions.ball().rows
    cells = set(map(tuple, rows.tolist()))
    region = regions.Region(lambda x: np.array([tuple(row) in cells for row in x.tolist()]), 150, rows, 100)
    report = region.estimate(samples=10_000)
    assert (report.excess, report.excess_low, report.approx, report.coating) == (0, 0, 1, 1)
    assert report.excess_high > 0

"""Checks estimates against exact counts, and times them.

python -m benchmarks.estimates [coverage] [attached] [unseen] [scanned_guards] [guards] [scarce] [billionth]
    [speed] [mnist] [--data FOLDER] [--seeds 200]
"""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris, load_wine

import edcap_dist as ed
from benchmarks import real_tables, regions
from benchmarks.paper_models import load_seeds_model
from edcap_dist.core.axis import Axis

COVERAGE_SAMPLES = 100_000
BILLIONTHS = {
    "ball": regions.ball,
    "ball, 12 cells an axis": partial(regions.ball, cells=12, square=6),
    "cube in a corner": regions.cube,
    "simplex in a corner": regions.corner,
    "thin tilted sheet": partial(regions.sheet, reach=34, thickness=5),
    "100 separate balls": regions.scattered,
}
CORE, FREE, ONE = (8, 12), (0, 20), (9, 10)
on_cube = partial(regions.boxes, [CORE] * 10)
# Parts that touch the region around the rows, and hold few rows or none.
ATTACHED = {
    "slab": partial(on_cube, [FREE] * 6 + [ONE] * 4),
    "slab beside an edge": partial(on_cube, [FREE] * 6 + [(12, 13)] + [(11, 12)] * 3),
    "small slab": partial(on_cube, [FREE] * 4 + [ONE] * 6),
    "two slabs": partial(on_cube, [FREE] * 6 + [ONE] * 4, [(10, 11)] * 4 + [FREE] * 6),
    "block": partial(on_cube, [(12, 20)] + [(10, 16)] * 9),
    "tilted slab": regions.cube_with_tilted_slab,
    # The sampler's constants were chosen without those below.
    "slab on a corner cube": partial(regions.boxes, [(0, 4)] * 10, [FREE] * 6 + [(0, 1)] * 4),
    "block behind a block": partial(on_cube, [(12, 15)] + [CORE] * 9, [(15, 20)] + [(9, 16)] * 9),
    "slab in 14-D": partial(
        regions.boxes, [(20, 23)] * 14, [(0, 50)] * 5 + [(21, 22)] * 6 + [(20, 23)] * 3, cells=50
    ),
    "slab through a ball": regions.ball_with_slab,
}
# None of these had a part in choosing the sampler's constants.
UNSEEN = {
    "hollow ball, 100^11": regions.shell,
    "staircase, 100^10": regions.staircase,
    "ball times simplex, 100^12": lambda: regions.product(
        regions.ball(6, square=200), regions.corner(6, total=60)
    ),
    "cube times sheet, 100^12": lambda: regions.product(regions.cube(5), regions.sheet(7, thin=2)),
}


def scanned(model, X, y, **grid):
    """A function that estimates, and the sizes from an exact scan."""
    return partial(ed.estimate, model, X, y, **grid), ed.scan(model, X, y, **grid).per_class["region_cells"]


def counted(region):
    return region.estimate, [region.size]


def coverage_cases(data):
    iris = load_iris(return_X_y=True)
    yield "Iris EnAE, 60^4", *scanned(ed.EnAE(synthesis=False).fit(*iris), *iris, cells=60)
    for name in ("seeds_enae_sigmoid", "seeds_dnn") if data else ():
        case = load_seeds_model(data / "seeds-models" / f"{name}.npz")
        yield f"{name}, 12^7", *scanned(case.model, case.X, case.y, grid=case.grid(12))
    yield "thin tilted sheet, 100^13", *counted(BILLIONTHS["thin tilted sheet"]())
    for near, square in (("1e-9", 414), ("1e-4", 2400)):
        island = regions.with_island(regions.ball(square=square), (10, 10, 10))
        yield f"ball of {near} and an island of 0.1%, 100^13", *counted(island)


def coverage(data, seeds):
    return covers(coverage_cases(data), seeds)


def attached(data, seeds):
    return covers(((title, *counted(make())) for title, make in ATTACHED.items()), seeds)


def unseen(data, seeds):
    return covers(((title, *counted(make())) for title, make in UNSEEN.items()), seeds)


def default_guard(name):
    X, _, y, _ = real_tables.split(name)
    return ed.Guard(real_tables.booster()).fit(X, y), X, y


def scanned_guards(data, seeds, samples=50_000):
    """Real guards on grids that can be scanned: a coarse one with the rows, and a narrow one without any."""
    print(
        f"{seeds} seeds of {samples:,} samples: accepted share, coverage of it and of Excess, median high over low"
    )
    met = True
    for name, cells in {"hpc_data": 10, "vehicle": None, "satellite": None, "mlc_churn": None}.items():
        guard, X, y = default_guard(name)
        if cells:
            given = {"X": X, "y": y, "cells": cells, "spacing": "quantile"}
        else:
            given = {"grid": narrow_grid(X, X[guard.accepts(X)].iloc[0], 2e7)}
        true = ed.scan(guard, **given)
        reports = [ed.estimate(guard, **given, samples=samples, random_state=seed) for seed in range(seeds)]
        covered = [
            np.mean([each.rejected_low <= true.rejected_cells <= each.rejected_high for each in reports])
        ]
        if true.excess is not None:
            covered.append(np.mean([each.excess_low <= true.excess <= each.excess_high for each in reports]))
        ratio = np.median(
            [float(each.acceptance.high / (each.acceptance.low or math.nan)) for each in reports]
        )
        shown = ", ".join(f"{each:.0%}" for each in covered)
        print(
            f"  {name}, {'coarse' if cells else 'narrow'} | {float(true.acceptance.share):.1e} | {shown} | {ratio:.2f}",
            flush=True,
        )
        met &= min(covered) >= 0.9
    return met


def narrow_grid(X, row, most):
    """The last columns take up to 24 of their values, in up to so many cells. The others stay at the row's."""
    axes, cells = [], 1
    for name in X.columns[::-1]:
        values = [row[name]]
        if pd.api.types.is_numeric_dtype(X[name]) and cells * 24 <= most:
            values = np.unique(
                [row[name], *np.quantile(X[name], np.linspace(0, 1, 23), method="nearest")]
            ).tolist()
        axes.insert(0, Axis.at(name, values))
        cells *= len(values)
    return ed.Grid.from_axes(axes)


def guards(data, seeds, names=real_tables.LABELS):
    """The default audit of the default guard. Its `predict` gets the table's rows, repeated."""
    print("Features, accepted share, Excess, its interval's high over low, seconds, and seconds of predict")
    met = True
    for name in names:
        guard, X, y = default_guard(name)
        began, report = time.perf_counter(), ed.estimate(guard, X, y)
        seconds, rows = time.perf_counter() - began, X.iloc[np.arange(report.samples // 10) % len(X)]
        began, _ = time.perf_counter(), guard.predict(rows)
        own, ratio = 10 * (time.perf_counter() - began), report.excess_high / report.excess_low
        figures = f"{float(report.acceptance.share):.1e} | {report.excess:.2e} | {ratio:.2f}"
        print(f"  {name:13} | {X.shape[1]} | {figures} | {seconds:.1f} | {own:.1f}", flush=True)
        met &= ratio <= (2 if X.shape[1] <= 30 else 100) and seconds <= own
    return met


def covers(cases, seeds):
    print(
        f"{seeds} seeds of {COVERAGE_SAMPLES:,} samples, by class: coverage, median half-width, mean over truth"
    )
    met = True
    for title, estimate, truth in cases:
        tables = [estimate(samples=COVERAGE_SAMPLES, random_state=seed).per_class for seed in range(seeds)]
        low, size, high = (
            np.array([table[f"region_{end}"] for table in tables], float) / np.array(truth, float)
            for end in ("low", "cells", "high")
        )
        covered, width = np.mean((low <= 1) & (high >= 1), axis=0), np.median(high - low, axis=0) / 2
        columns = (covered, ".1%"), (width, ".1%"), (size.mean(axis=0), ".3f")
        print(
            f"  {title:46}",
            *(", ".join(f"{x:{form}}" for x in row) for row, form in columns),
            sep=" | ",
            flush=True,
        )
        met &= bool(covered.min() >= 0.91 and width.max() < 0.15)
    return met


def scarce(data, seeds):
    """Too few samples for these regions, on purpose."""
    bent = partial(regions.sheet, thin=3, reach=20)
    cases = {
        "simplex in a corner": (regions.corner(), 10_000),
        "thin tilted sheet": (regions.sheet(), 6_000),
        "sheet in 8-D, bent": (bent(8, bend=0.6), 20_000),
        "sheet in 10-D, bent": (bent(10, bend=0.3), 30_000),
        "sheet in 13-D, bent": (regions.sheet(bend=0.15), 50_000),
    }
    print(f"{seeds} seeds: of the sizes with so many effective hits, how many intervals cover")
    tables = {}
    for title, (region, samples) in cases.items():
        table = pd.concat(
            region.estimate(samples=samples, random_state=seed).per_class for seed in range(seeds)
        )
        covers = (table["region_low"] <= region.size) & (table["region_high"] >= region.size)
        hits = pd.cut(table["effective_hits"], [0, 30, 100, 300, np.inf], right=False)
        tables[title] = pd.DataFrame({"covers": covers, "hits": hits})
    tables["all"] = pd.concat(tables.values())
    for title, table in tables.items():
        groups = table.groupby("hits", observed=True)["covers"]
        print(f"  {title:22}", *(f"{hits}: {each.sum()} of {len(each)}" for hits, each in groups), sep=" | ")
    return bool(groups.mean().min() >= 0.91)


def billionth(data, seeds):
    print("13 axes, a million samples, 10 seeds: share of the box, worst error, median half-width")
    met = True
    for title, make in BILLIONTHS.items():
        region = make()
        rows = [region.estimate(random_state=seed).per_class.iloc[0] for seed in range(10)]
        error = max(abs(row["region_cells"] / region.size - 1) for row in rows)
        width = np.median([(row["region_high"] - row["region_low"]) / (2 * region.size) for row in rows])
        print(f"  {title:24} | {region.size / region.grid.cells:.1e} | {error:.1%} | {width:.1%}", flush=True)
        met &= error < 0.1
    return met


def thousand_classes():
    """A ball for each class, on a 10 by 10 by 10 lattice in the first three of 8 axes."""

    def predict(points):
        cells = points.astype(np.int64)
        offsets = np.hstack([cells[:, :3] % 100 - 50, cells[:, 3:] - 500])
        return np.where((offsets**2).sum(axis=1) <= 400, cells[:, :3] // 100 @ [100, 10, 1], regions.REJECTED)

    y = np.repeat(np.arange(1000), 20)
    centres = np.column_stack(
        [100 * np.array(np.unravel_index(y, (10, 10, 10))).T + 50, np.full((len(y), 5), 500)]
    )
    X = centres + 5 * np.random.default_rng(0).normal(size=centres.shape)
    return partial(
        ed.estimate, predict, X, y, grid=ed.Grid([(0, 1000)] * 8, 1000), reject_label=regions.REJECTED
    )


def speed(data, seeds):
    crowded, wine = regions.ball(), load_wine(return_X_y=True)
    crowded.rows = np.rint(50 + 3.5 * np.random.default_rng(0).normal(size=(10**6, 13)))
    cases = {
        "ball as a function, 150 rows": regions.ball().estimate,
        "the same with a million rows": crowded.estimate,
        "a function with 1,000 classes": thousand_classes(),
        "Wine EnAE, 12^13": partial(ed.estimate, ed.EnAE(synthesis=False).fit(*wine), *wine, cells=12),
    }
    regions.ball().estimate(samples=1000)  # Loads the libraries.
    print("Seconds for a whole call with a million samples")
    for title, estimate in cases.items():
        began, report = time.perf_counter(), estimate()
        print(f"  {title:30} | {time.perf_counter() - began:.1f}", flush=True)
    print(report)
    return True


def mnist(data, seeds):
    if not data:
        sys.exit("mnist needs --data.")
    images, labels = ed.load_images(data / "images" / "mnist", split="train")
    model = ed.MLP(layers=(32,), epochs=3, batch_size=128, learning_rate=0.002).fit(images, labels)
    began, report = time.perf_counter(), ed.estimate(model, images, labels, cells=12)
    print(f"{report}\n{time.perf_counter() - began:.0f} s")
    return math.isfinite(report.log10_excess_high) and math.isfinite(report.log10_approx_low)


if __name__ == "__main__":
    every = coverage, attached, unseen, scanned_guards, guards, scarce, billionth, speed, mnist
    checks = {check.__name__: check for check in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "checks",
        nargs="*",
        default=["coverage", "attached", "unseen", "billionth", "speed"],
        help=", ".join(checks),
    )
    parser.add_argument("--data", type=Path, help="a folder with seeds-models/ and images/mnist/")
    parser.add_argument("--seeds", type=int, default=200)
    arguments = parser.parse_args()
    missed = [name for name in arguments.checks if not checks[name](arguments.data, arguments.seeds)]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)

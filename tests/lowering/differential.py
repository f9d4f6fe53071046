"""Compares the dense, pruned, listed and stored labels of random compositions with their own `predict`.

    python -m tests.lowering.differential --cases 5000 [--first SEED]

A third of the cases have missing values, a spike and unequal cells. Each failing seed is printed at once.
To see one again, or to go on after an interruption, give it as `--first`.
"""

import argparse
import faulthandler
import io
import json
import logging
import math
import multiprocessing
import pickle
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import edcap_dist as ed
from edcap_dist.core.box import Box
from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.compiled.labelling import KernelKind
from edcap_dist.engines.pruning.engine import PruningEngine, can_prune
from edcap_dist.graph.rounding import FLOAT32
from edcap_dist.lowering.blocks import lookups
from edcap_dist.lowering.prepared import prepare
from tests import oracles
from tests.forced_pruning import force_pruning
from tests.lowering.compositions import Composition

COMPARED = "compared in all ways", "compared without pruning"
_REJECTED = -1


def check(seed):
    """How the case ended, and a remark. A wrong label or a fallback is an `AssertionError`."""
    with warnings.catch_warnings(action="ignore"):
        case = Composition(seed)
        cells = np.indices(case.grid.shape).reshape(len(case.grid.shape), -1).T
        try:
            model = case.fitted()
            expected = _own_labels(model, case.table(_centres(case, cells)), **case.options)
        except Exception as error:
            return "unusable", f"{type(error).__name__}: {error}"
    with (
        warnings.catch_warnings(action="ignore"),
        _without_fallbacks(),
        pytest.MonkeyPatch.context() as patch,
    ):
        if case.has_gaps and seed % 4 < 2:
            # As if a few one-hot columns were thousands.
            patch.setattr(lookups, "_MOST_PLAIN_COLUMNS", 1)
        prepared, own = prepare(model, case.grid, None, None, ScanOptions(**case.options))
        ways, names = {}, np.array([*own.decoder.classes, _REJECTED])
        if prepared.lowered is None:
            ending, remark = "black box", _why_a_black_box(prepared.notes, model, case)
            if any("gates are compiled" in note for note in prepared.notes):
                ways["stored"] = _stored(model, case, "black box")
        else:
            dense, leaf_cells = prepared.engine(on_gpu=False), int(case.random.choice([2, 8, 40]))
            prunes = can_prune(dense, cells.shape[1])
            ending, remark = COMPARED[not prunes], "it has one label" * (len(set(expected)) == 1)
            ways["dense"] = _whole(dense, case)
            if prunes:
                ways["pruned"] = _whole(
                    PruningEngine(dense, cells.shape[1], leaf_cells, threading.Event()), case
                )
            ways["listed"] = _listed(dense, cells, case.random.permutation(len(cells)))
            ways["stored"] = _stored(model, case, "compiled", leaf_cells if prunes and seed % 2 else None)
        for way, (labels, *counts) in ways.items():
            wrong = cells[names[labels] != expected]
            if len(wrong) and all(_has_two_labels(model, case, cell) for cell in wrong):
                return "unusable", "its label for a cell depends on the batch"
            assert not len(wrong), (
                f"{len(wrong)} of {len(cells)} {way} labels differ, the first at {wrong[0]}"
            )
            for each in counts:
                assert np.array_equal(each, np.bincount(labels, minlength=len(names))), f"{way} counts differ"
        return ending, remark


def _centres(case, cells):
    return np.column_stack([axis.centres[at] for axis, at in zip(case.grid.axes, cells.T, strict=True)])


def _own_labels(model, points, confidence=None, threshold=None):
    """Raises for the models that a scan is right to refuse."""
    labels = model.predict(points)
    for method in ("decision_function", "predict_proba"):
        if hasattr(model, method) and np.isnan(getattr(model, method)(points)).any():
            raise FloatingPointError(f"{method} gives NaN")
    if confidence is not None:
        shares = model.predict_proba(points)
        if not np.allclose(shares.sum(axis=1), 1, atol=1e-3):
            raise FloatingPointError("predict_proba does not sum to 1")
        return np.where(shares.max(axis=1) < confidence, _REJECTED, labels)
    if threshold is not None:
        return (labels > threshold).astype(int)
    return labels if labels.ndim == 1 else labels.argmax(axis=1)


def _has_two_labels(model, case, cell):
    """BLAS rounds a row differently at other places in a batch."""
    batches = (case.table(_centres(case, np.tile(cell, (rows, 1)))) for rows in (1, 3, 17, 255))
    return len({label for batch in batches for label in _own_labels(model, batch, **case.options)}) > 1


def _why_a_black_box(notes, model, case):
    """A graph that is put aside for being wrong is a fault of its rule, though the labels are then right."""
    [reason] = (note.partition("black box, because ")[2] for note in notes if "black box" in note)
    assert "not laid out as expected" not in reason, reason
    if "disagreed" not in reason:
        return reason
    # Whitening a column that is all but constant leaves rounding to decide the model's own label.
    centre = _centres(case, np.array([json.loads(reason[reason.index("[") : -1])]))
    labels = set()
    for copy, at in [(model, centre), *(_nudged((model, centre), case.random) for _ in range(64))]:
        with suppress(ValueError):  # A nudge can change which columns a selector keeps.
            labels.add(_own_labels(copy, case.table(at), **case.options)[0])
    assert len(labels) > 1, reason
    return "rounding decides its labels."


def _nudged(value, random):
    """A copy whose matrices differ in their last digits."""

    class Nudger(pickle.Pickler):
        def reducer_override(self, part):
            if type(part) is np.ndarray and part.ndim == 2 and part.dtype == np.float64:
                return (part * random.uniform(1 - 1e-13, 1 + 1e-13, part.shape)).__reduce__()
            return NotImplemented

    Nudger(file := io.BytesIO()).dump(value)
    return pickle.loads(file.getvalue())


def _whole(engine, case):
    """The labels, and the counts with and without them."""
    kept, counted = (engine.label(Box.whole(case.grid.shape), keep) for keep in (True, False))
    return kept.labels, kept.counts, counted.counts


def _listed(engine, cells, order):
    # So short a list goes to the model itself, unless that has been slow.
    engine._referred_seconds[FLOAT32] = math.inf
    costs = engine.kernels.kernel(KernelKind.LIST, cells.shape[1]).costs
    before, labels = costs.cells, np.empty(len(cells), np.int64)
    labels[order] = engine.label_cells(cells[order])
    assert costs.cells - before >= len(cells), "the list did not go to the kernel"
    return (labels,)


def _stored(model, case, engine, leaf_cells=None):
    """The labels and counts of a whole scan, which is pruned if `leaf_cells` is given."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        store, settings = Path(folder, "scan.zarr"), {"device": "cpu", "threads": 1, "details": False}
        force_pruning(monkeypatch, leaf_cells)
        report = ed.scan(
            model,
            grid=case.grid,
            store=store,
            shard_cells=700,
            prune=bool(leaf_cells),
            **settings,
            **case.options,
        )
        assert report.engine == engine + " and pruned" * bool(leaf_cells) + " (cpu)", report.engine
        return oracles.stored_labels(store), [*report.per_class.region_cells, report.rejected_cells]


@contextmanager
def _without_fallbacks():
    """A kernel that fails its own verification is replaced with a warning, and the labels are then right."""
    logger, logged = logging.getLogger("edcap_dist"), BufferingHandler(math.inf)
    logged.setLevel(logging.WARNING)
    logger.addHandler(logged)
    try:
        yield
    finally:
        logger.removeHandler(logged)
        assert not logged.buffer, logged.buffer[0].getMessage()


def _outcome(seed, most_seconds):
    began = time.process_time()
    # This ends the process even within a kernel, and shows where it was.
    faulthandler.dump_traceback_later(most_seconds, exit=True)
    try:
        ending, reason = check(seed)
    except Exception as error:
        ending, reason = (
            "FAILED",
            str(error) if isinstance(error, AssertionError) else traceback.format_exc(-6),
        )
    faulthandler.cancel_dump_traceback_later()
    return ending, reason, time.process_time() - began


def _outcomes(seeds, most_seconds):
    """From a process apart, since a faulty kernel can kill the one that runs it."""
    done = 0
    while done < len(seeds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), threadpool_limits, (1,)) as pool:
            for seed in seeds[done:]:
                done += 1
                try:
                    yield seed, *pool.submit(_outcome, seed, most_seconds).result()
                except BrokenProcessPool:
                    yield seed, "FAILED", f"its process died, or took over {most_seconds:g} s", 0.0
                    break


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=5000, help="how many seeds to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--step", type=int, default=1, help="between seeds; from 2, 3 gives those with gaps")
    parser.add_argument("--limit", type=float, default=120, help="the seconds after which a case fails")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    seeds = range(given.first, given.first + given.cases * given.step, given.step)
    endings, reasons, seconds = Counter(), Counter(), 0
    for seed, ending, reason, taken in _outcomes(seeds, given.limit):
        endings[ending] += 1
        seconds += taken
        if ending == "FAILED":
            print(f"Seed {seed} FAILED: {reason}\n{Composition(seed)}", flush=True)
        elif reason:
            reasons[f"{ending}: {reason[:100].splitlines()[0]}"] += 1
        if endings.total() % 50 == 0 or seed == seeds[-1]:
            print(f"Seeds {seeds[0]} to {seed}: {dict(endings)}, {seconds:.0f} s of CPU", flush=True)
    print(*(f"{times:5} {reason}" for reason, times in reasons.most_common(20)), sep="\n")
    return bool(endings["FAILED"])


if __name__ == "__main__":
    sys.exit(main())

"""Times a whole `ed.scan` of a user's model beside peers that run the same model, on the same box and threads.

A peer that would take longer than --peer-seconds scans a coarser grid over the same box, and its time is scaled up.
"""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_wine

import edcap_dist as ed
from benchmarks import peers
from benchmarks.scan import WINE_FEATURES, show, timed, verdict
from edcap_dist.core.hardware import cores

SHARED = Path(os.environ.get("EDCAP_SHARED_DATA", Path(__file__).parents[2] / "shared" / "data"))
DATA_SETS = ("seeds", "wine", "pendigits")
BATCHES = {"cpu": (1 << 11, 1 << 14), "cuda": (1 << 16, 1 << 20)}
# Peers that work in float32 mislabel a few cells near ties.
MISLABELLED_SHARE = 1e-3


@dataclass(frozen=True)
class Peer:
    name: str
    # Given the threads that it may use, a function from `(n, features)` points in the user's units to class
    # indices. Both are numpy arrays on the CPU, and tensors on a GPU.
    build: Callable[[int], Callable]
    dtype: torch.dtype = torch.float32
    batches: tuple[int, ...] | None = None  # to try, in place of BATCHES
    one_caller: bool = False  # whether it may be called from one Python thread only


def command_line(description):
    """A parser with the flags that `compare` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=BATCHES, default="cpu")
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument(
        "--peer-seconds", type=float, default=1.0, help="about the most that a peer scans for"
    )
    parser.add_argument("--repeats", type=int, default=3, help="of our scan, after the one that compiles")
    return parser


def load(name):
    """Seven features, and classes from 0: Seeds (210 rows), Wine (178) or Pendigits (7,494, ten classes)."""
    if name == "wine":
        X, y = load_wine(return_X_y=True)
        return X[:, WINE_FEATURES], y
    if name == "seeds":
        table = np.loadtxt(SHARED / "tables" / "seeds_dataset.txt")
        return table[:, :7], table[:, -1].astype(int) - 1
    table = np.loadtxt(SHARED / "tables" / "pendigits.tra", delimiter=",", skiprows=1)
    return table[:, :7], table[:, -1].astype(int)


def own_predict(model, name="scikit-learn", batches=None):
    return Peer(name, lambda threads: model.predict, torch.float64, batches)


def onnx_runtime(serialised, decide=lambda first_output: first_output):
    """`decide` turns the model's first output into class indices."""

    def build(threads):
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(serialised, settings, ["CPUExecutionProvider"])
        source, outputs = session.get_inputs()[0].name, [session.get_outputs()[0].name]
        return lambda points: decide(session.run(outputs, {source: points})[0])

    return Peer("onnxruntime", build)


def compare(title, model, grid, rivals, target, arguments, X=None, y=None, **options):
    """Prints the figures, and returns whether the scan is `target` times as fast as the fastest of `rivals`."""

    def ours(grid):
        return ed.scan(model, X, y, grid=grid, device=arguments.device, threads=arguments.threads, **options)

    print(f"{title}, {grid.describe()}, {arguments.device}, {arguments.threads} threads")
    first_seconds, report = timed(lambda: ours(grid), 1)
    if not report.engine.startswith("black box" if options.get("engine") == "black-box" else "compiled"):
        sys.exit(f"The engine was {report.engine}: {report.notes}")
    our_seconds = timed(lambda: ours(grid), arguments.repeats)[0] if arguments.repeats else first_seconds
    show("edcap-dist", grid.cells, our_seconds, report.compile_seconds, f"first call {first_seconds:.3f} s")

    runs = [run_peer(peer, grid, len(report.classes) + 1, arguments) for peer in rivals]
    seconds, sample, counts = min(runs, key=lambda run: run[0])
    report = report if sample == grid else ours(sample)
    differing = int(abs(counts - [*report.per_class.region_cells, report.rejected_cells]).sum()) // 2
    if differing > MISLABELLED_SHARE * sample.cells:
        sys.exit(f"The counts disagree: {counts} against\n{report}")
    print(
        f"  its counts differ by {differing} in {sample.cells:,}; {seconds / first_seconds:.1f}x on the first call"
    )
    return verdict(seconds / our_seconds, target)


def run_peer(peer, grid, labels, arguments):
    """The seconds that the peer's best loop needs for the grid, the grid that it really scanned, and its counts."""
    device, threads = arguments.device, arguments.threads
    callers = {1, threads} if device == "cpu" and not peer.one_caller else {1}
    predicts = {count: _on_tensors(peer.build(threads // count), device) for count in callers}
    loops = [
        peers.Loop(predicts[count], batch, count, threads, device, peer.dtype, _centres(grid))
        for batch, count in itertools.product(peer.batches or BATCHES[device], callers)
    ]
    loop = peers.fastest(loops, grid.shape, labels)
    seconds, counts = timed(lambda: loop.scan(grid.shape, labels, seconds=peers.TRIAL_SECONDS), 1)
    sample = _coarser(grid, counts.sum() / seconds * arguments.peer_seconds)
    seconds, counts = timed(lambda: replace(loop, centres=_centres(sample)).scan(sample.shape, labels), 1)
    seconds *= grid.cells / sample.cells
    show(peer.name, grid.cells, seconds, remark="" if sample == grid else f"from {sample.cells:,} cells")
    return seconds, sample, counts


def _on_tensors(predict, device):
    return predict if device == "cuda" else lambda x: torch.from_numpy(np.asarray(predict(x.numpy())).ravel())


def _centres(grid):
    return [axis.centres for axis in grid.axes]


def _coarser(grid, cells):
    """The same box with at most about so many cells."""
    shape = list(grid.shape)
    ranges = [position for position, axis in enumerate(grid.axes) if axis.levels is None]
    while math.prod(shape) > cells and shape[longest := max(ranges, key=shape.__getitem__)] > 1:
        shape[longest] -= 1
    return ed.Grid.from_axes([replace(axis, cells=n) for axis, n in zip(grid.axes, shape, strict=True)])

"""Times whole `ed.scan` calls beside each peer, on the same grid and threads, and checks that the counts agree.

python -m benchmarks.scan                          # the CPU, at 12^7
python -m benchmarks.scan --device cuda --cells 32 --stored-cells 20
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import zarr
from sklearn.datasets import load_wine

import edcap_dist as ed
from benchmarks import peers
from benchmarks.paper_models import Case, from_estimator, load_seeds_model
from edcap_dist.core.hardware import cores

TARGETS = {
    "cpu": {"enae": 10, "mlp": 8, "rmaggnet": 5, "ensemble": 5},
    "cuda": {"enae": 50, "mlp": 50, "rmaggnet": 20, "ensemble": 20},
}
STORED_TARGET, MOST_COMPILE_SECONDS = 3, 3
# The peers work in float32 throughout, so they mislabel a few cells near ties.
MISLABELLED_SHARE = 2e-6
SEEDS = (
    Path(os.environ.get("EDCAP_SHARED_DATA", Path(__file__).parents[2] / "shared" / "data")) / "seeds-models"
)
SEEDS_FILES = {"enae": "seeds_enae_sigmoid.npz", "mlp": "seeds_dnn.npz"}
WINE_FEATURES = [0, 1, 6, 9, 10, 11, 12]


def make_case(kind, data):
    if data == "seeds" and kind in SEEDS_FILES:
        return load_seeds_model(SEEDS / SEEDS_FILES[kind])
    if data == "seeds":
        seeds = load_seeds_model(SEEDS / SEEDS_FILES["mlp"])
        X, y = seeds.X, seeds.y
    else:
        X, y = load_wine(return_X_y=True)
        X = X[:, WINE_FEATURES]
    model = {
        "enae": ed.EnAE(layers=(7, 6, 4, 3, 4, 6), activation="sigmoid", synthesis=False),
        "mlp": ed.MLP(layers=(7, 5, 3), activation="tanh"),
        "rmaggnet": ed.RMAggNet(m=4, correct=3),
        "ensemble": ed.Ensemble(n_members=16),
    }[kind].fit(X, y)
    return Case(model, from_estimator(model), X, y)


def timed(work, repeats):
    """The median of the seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - began)
    return median(seconds), result


def show(who, cells, seconds, compiling=None, remark=""):
    compiled = "" if compiling is None else f"compile {compiling:5.2f} s"
    print(
        f"  {who:22}{seconds:9.3f} s {cells / seconds / 1e6:11,.1f} M cells/s  {compiled:16}{remark}",
        flush=True,
    )


def verdict(ratio, target, rival="the fastest peer"):
    print(
        f"  {ratio:.1f}x {rival}; the target is {target}x: {'met' if ratio >= target else 'MISSED'}",
        flush=True,
    )
    return ratio >= target


def compare(kind, case, arguments):
    """Prints the figures, and returns whether the targets are met."""
    device, threads, labels = arguments.device, arguments.threads, len(np.unique(case.y)) + 1

    def ours(grid, **options):
        return ed.scan(
            case.model, case.X, case.y, grid=grid, device=device, threads=threads, prune=False, **options
        )

    def mislabelled(report, counts):
        cells = int(abs(counts - [*report.per_class.region_cells, report.rejected_cells]).sum()) // 2
        if counts.sum() != report.cells or cells > MISLABELLED_SHARE * report.cells:
            sys.exit(f"The counts disagree: {counts} against\n{report}")
        return f"counts differ by {cells}"

    grid = case.grid(arguments.cells)
    print(f"{kind} on {arguments.data}, {grid.describe()}, {device}, {threads} threads")
    compiling = ours(grid).compile_seconds
    our_seconds, report = timed(lambda: ours(grid), 5)
    show("edcap-dist", grid.cells, our_seconds, compiling)
    loops = {}
    for name, peer in peers.PEERS[device].items():
        loop, peer_compiling = peer(case.paper, device, threads, grid.shape, labels)
        began = time.perf_counter()
        counts = loop.scan(grid.shape, labels, seconds=arguments.peer_seconds)
        seconds = (time.perf_counter() - began) * grid.cells / counts.sum()
        whole = counts.sum() == grid.cells
        remark = (
            mislabelled(report, counts)
            if whole
            else f"from the first {counts.sum() / grid.cells:.0%} of the grid"
        )
        show(name, grid.cells, seconds, peer_compiling, remark)
        loops[name] = seconds, loop
    name, (seconds, loop) = min(loops.items(), key=lambda item: item[1][0])
    met = verdict(seconds / our_seconds, TARGETS[device][kind]) and compiling < MOST_COMPILE_SECONDS

    grid = case.grid(arguments.stored_cells or arguments.cells)
    print(f"  with labels stored, {grid.describe()}")
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, f"{number}.zarr") for number in range(100))
        ours(grid, store=(first := next(paths)))
        default_seconds, _ = timed(lambda: ours(grid, store=next(paths)), 3)
        # The peer writes only labels.
        our_seconds, report = timed(lambda: ours(grid, store=next(paths), details=False), 3)
        show("edcap-dist", grid.cells, our_seconds)
        chunks = zarr.open_array(first / "labels", mode="r").chunks
        # Unmeasured, so that torch.compile has seen this grid's batches.
        loop.scan(grid.shape, labels, peers.create_store(next(paths), grid.shape, chunks), seconds=0.01)
        seconds, counts = timed(
            lambda: loop.scan(grid.shape, labels, peers.create_store(next(paths), grid.shape, chunks)), 1
        )
        show(name, grid.cells, seconds, remark=mislabelled(report, counts))
        show("ours, with details", grid.cells, default_seconds, remark=f"{seconds / default_seconds:.1f}x")
    return verdict(seconds / our_seconds, STORED_TARGET) and met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=TARGETS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=TARGETS["cpu"], default=list(TARGETS["cpu"]))
    parser.add_argument("--data", choices=["seeds", "wine"], default="seeds" if SEEDS.is_dir() else "wine")
    parser.add_argument("--cells", type=int, default=12)
    parser.add_argument(
        "--stored-cells", type=int, help="cells an axis where labels are stored (default: --cells)"
    )
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument(
        "--peer-seconds", type=float, help="stop a peer after this long, and scale its time up"
    )
    arguments = parser.parse_args()
    met = [compare(kind, make_case(kind, arguments.data), arguments) for kind in arguments.models]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()

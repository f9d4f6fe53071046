"""What Ray costs a scan, how it scales, and the costs from which docs/cluster.md works out its limits.

python -m benchmarks.cluster                  # the CPU
python -m benchmarks.cluster --device cuda    # actors storing 24^7 labels, and sharing a GPU
"""

import argparse
import itertools
import math
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import edcap_dist as ed
from benchmarks.scan import SEEDS, make_case

MOST_OVERHEAD, LEAST_SCALING, GPU_STORING_RATE = 0.10, 1.8, 3e9


class Bench:
    def __init__(self, case, folder, arguments):
        self.case, self.arguments = case, arguments
        self._stores = (Path(folder, f"{number}.zarr") for number in itertools.count())

    def scan(self, cells, storing, **options):
        """Returns the report, and the seconds of the whole call. Every cell is visited."""
        self.store = next(self._stores) if storing else None
        began = time.perf_counter()
        report = ed.scan(
            self.case.model,
            grid=self.case.grid(cells),
            store=self.store,
            device=self.arguments.device,
            prune=False,
            details=False,
            **options,
        )
        return report, time.perf_counter() - began

    def race(self, executors, storing):
        """The median seconds of each executor's shards. They take turns, and their counts must agree."""
        runs = {name: [] for name in executors}
        for _, (name, options) in itertools.product(range(self.arguments.repeats), executors.items()):
            runs[name].append(self.scan(self.arguments.cells, storing, **options))
        reports = [report for each in runs.values() for report, _ in each]
        if len({tuple(report.per_class.region_cells) for report in reports}) > 1:
            sys.exit("The counts disagree.")
        print(f"{reports[0].cells:,} cells, {'labels stored' if storing else 'counts alone'}")
        seconds = {name: median(report.seconds for report, _ in each) for name, each in runs.items()}
        for name, each in runs.items():
            rate, call = reports[0].cells / seconds[name] / 1e6, median(whole for _, whole in each)
            print(
                f"  {name:12}{seconds[name]:8.2f} s {rate:9,.0f} M cells/s   the whole call {call:.2f} s;"
                f" the first {each[0][0].seconds:.2f} s and {each[0][1]:.2f} s",
                flush=True,
            )
        return seconds


def verdict(what, figure, target, met):
    print(f"  {what}: {figure}; the target is {target}: {'met' if met else 'MISSED'}", flush=True)
    return met


def overhead_and_scaling(bench):
    two = {"2 threads": {"threads": 2}, "2 actors": {"cluster": ed.Cluster("local", 2)}}
    counting = bench.race(two, storing=False)
    # Apart, since it dismisses one of the two actors.
    counting |= bench.race({"1 actor": {"cluster": ed.Cluster("local", 1)}}, storing=False)
    scaling = counting["1 actor"] / counting["2 actors"]
    met = [
        verdict("two actors against one", f"{scaling:.2f}x", f"{LEAST_SCALING}x", scaling >= LEAST_SCALING)
    ]
    for storing in (False, True):
        seconds = bench.race(two, storing) if storing else counting
        cost = seconds["2 actors"] / seconds["2 threads"] - 1
        met.append(
            verdict("Ray's overhead", f"{cost:.1%}", f"under {MOST_OVERHEAD:.0%}", cost < MOST_OVERHEAD)
        )
    chunks = [file.stat().st_size for file in bench.store.glob("labels/c.*")]
    cells = math.prod(bench.case.grid(bench.arguments.cells).shape)
    print(f"  {len(chunks):,} chunks take {sum(chunks) / cells * 1000:.2f} kB for a million cells")
    return all(met)


def driver_cost(bench):
    """The driver's processor time for a shard, Ray's own threads included, from two scans that differ in shards."""
    runs = []
    for shard_cells in (8**5, 8**3):
        began = time.process_time()
        report, _ = bench.scan(
            8, storing=True, disk_budget_gb=0, shard_cells=shard_cells, cluster=ed.Cluster("local", 2)
        )
        runs.append((report.shards, time.process_time() - began))
    (few, base), (many, seconds) = runs
    print(f"The driver spends {(seconds - base) / (many - few) * 1000:.2f} ms on a shard, and on its record")


def storing_on_a_gpu(bench):
    [seconds] = bench.race({"actors": {"cluster": ed.Cluster("local")}}, storing=True).values()
    rate = bench.arguments.cells**7 / seconds
    return verdict("cells a second", f"{rate:.3g}", f"{GPU_STORING_RATE:.3g}", rate >= GPU_STORING_RATE)


def actors_a_gpu(folder):
    """A module as a black box, with one actor on the GPU and with two."""
    from torch import nn

    module, grid = nn.Sequential(nn.Linear(7, 64), nn.GELU(), nn.Linear(64, 3)), ed.Grid([(-3, 3)] * 7, 22)
    for workers, stored in itertools.product((1, 2), (False, True)):
        store, cluster = Path(folder, f"{workers} actors") if stored else None, ed.Cluster("local", workers)
        report = ed.scan(module, grid=grid, device="cuda", store=store, cluster=cluster, engine="black-box")
        print(
            f"{workers} actor(s), {stored=}: {grid.cells / report.seconds / 1e6:,.0f} M cells/s", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--cells", type=int, help="an axis (default: 21 on the CPU, 24 on a GPU)")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where the stores go (default: the system's temporary folder)")
    arguments = parser.parse_args()
    arguments.cells = arguments.cells or {"cpu": 21, "cuda": 24}[arguments.device]
    case = make_case("enae", "seeds" if SEEDS.is_dir() else "wine")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, ed.Cluster("local", 2):
        bench = Bench(case, folder, arguments)
        if arguments.device == "cuda":
            met = storing_on_a_gpu(bench)
            actors_a_gpu(folder)
        else:
            met = overhead_and_scaling(bench)
            driver_cost(bench)
    sys.exit(0 if met else "A target was missed.")


if __name__ == "__main__":
    main()

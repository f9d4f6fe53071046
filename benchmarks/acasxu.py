"""Scans three ACAS Xu networks over property 2's box, for the share where output 0 ("clear of conflict") is largest.

python -m benchmarks.acasxu --cells 100
python -m benchmarks.acasxu --cells 200 --device cuda
"""

import argparse
import re

import edcap_dist as ed
from benchmarks.scan import timed
from benchmarks.side_by_side import SHARED

FOLDER = SHARED / "acasxu"
# Percentages. The 99% intervals are from Marzari et al., WFVML 2023.
PUBLISHED = {"1_1": None, "2_1": (0.45, 5.01), "2_7": (2.35, 5.22)}


def network_file(name):
    return FOLDER / f"ACASXU_run2a_{name}_batch_2000.onnx"


def property_grid(cells):
    limits = re.findall(r"\(assert \(([<>])= X_(\d) (\S+)\)\)", (FOLDER / "prop_2.vnnlib").read_text())
    ends = {(side, int(axis)): float(value) for side, axis, value in limits}
    return ed.Grid([(ends[">", axis], ends["<", axis]) for axis in range(len(ends) // 2)], cells)


def add_prune_flag(parser):
    parser.add_argument("--prune", action=argparse.BooleanOptionalAction, default=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=100, help="an axis")
    parser.add_argument("--networks", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int)
    add_prune_flag(parser)
    arguments = parser.parse_args()
    grid = property_grid(arguments.cells)
    options = {name: getattr(arguments, name) for name in ("device", "threads", "prune")}
    print(
        f"{grid.describe()}\n\n| network | cells of output 0 | share | published | seconds | engine |\n{'|---' * 6}|"
    )
    for name in arguments.networks:
        seconds, report = timed(lambda name=name: ed.scan(network_file(name), grid=grid, **options), 1)
        cells = int(report.per_class.region_cells[0])
        interval = "{}% to {}%".format(*PUBLISHED[name]) if PUBLISHED[name] else ""
        row = name, f"{cells:,}", f"{cells / grid.cells:.4%}", interval, f"{seconds:.1f}", report.engine
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()

"""Times pruned scans beside the fastest peer, and beside our own scan of every cell.

python -m benchmarks.pruning                                   # the CPU; needs the bench extra
python -m benchmarks.pruning --cases enae --device cuda --cells 48 --no-peers
python -m benchmarks.pruning --cases enae --device cuda --cells 100 --no-peers

Peers are timed on the start of the grid, or on a coarser one, since their cost is the same for every cell.
"""

import sys
import time

import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import minmax_scale
from sklearn.svm import SVC
from torch import nn

import edcap_dist as ed
from benchmarks import networks, peers, side_by_side
from benchmarks.scan import make_case, show, timed, verdict
from edcap_dist.engines.compiled import kernels

TARGETS = {"enae": 150, "mlp": 30}
WIDE_TARGET, MOST_OVERHEAD = 2, 1.15
# Cells an axis at which a scan of every cell takes a few seconds, which is where a wasted survey costs most.
AGAINST_DENSE = {"rmaggnet": 18, "ensemble": 16, "forest": 24, "svc": 19, "noise": 19}


def counts(report):
    return [*report.per_class.region_cells, report.rejected_cells]


def ours(model, grid, arguments, **options):
    return ed.scan(model, grid=grid, device=arguments.device, threads=arguments.threads, **options)


def against_peers(kind, arguments):
    case = make_case(kind, arguments.data)
    grid, labels = case.grid(arguments.cells), len(set(case.y)) + 1
    print(f"{kind} on {arguments.data}, {grid.describe()}, {arguments.device}, {arguments.threads} threads")
    first_seconds, first = timed(lambda: ours(case.model, grid, arguments), 1)
    seconds, report = timed(lambda: ours(case.model, grid, arguments), arguments.repeats)
    show(report.engine, grid.cells, seconds, first.compile_seconds, f"first call {first_seconds:.2f} s")
    if not arguments.peers:
        if (most := arguments.most_seconds) is not None:
            print(f"  {seconds:.2f} s; the target is {most:g} s: {'met' if seconds <= most else 'MISSED'}")
        return most is None or seconds <= most
    dense_seconds, dense = timed(lambda: ours(case.model, grid, arguments, prune=False), 1)
    show(dense.engine, grid.cells, dense_seconds)
    if counts(dense) != counts(report):
        sys.exit(f"The counts disagree:\n{dense}\n{report}")
    peer_seconds = []
    for name, peer in peers.PEERS[arguments.device].items():
        loop, _ = peer(case.paper, arguments.device, arguments.threads, grid.shape, labels)
        began = time.perf_counter()
        sampled = loop.scan(grid.shape, labels, seconds=arguments.peer_seconds).sum()
        peer_seconds.append((time.perf_counter() - began) * grid.cells / sampled)
        show(name, grid.cells, peer_seconds[-1], remark=f"from {sampled:,} cells")
    return verdict(min(peer_seconds) / seconds, TARGETS[kind])


def wide(activation, arguments):
    X, y = side_by_side.load(arguments.data)
    module = networks.trained([256, 256], networks.ACTIVATIONS[activation], minmax_scale(X), y)
    grid, title = (
        ed.Grid([(0, 1)] * X.shape[1], arguments.wide_cells),
        f"256x2 {activation} on {arguments.data}",
    )
    return side_by_side.compare(
        title, module, grid, networks.rivals(module, arguments.device), WIDE_TARGET, arguments
    )


def against_dense(kind, arguments):
    """First calls, with their compiling, since that is what a survey that finds nothing wastes."""
    X, y = side_by_side.load(arguments.data)
    torch.manual_seed(0)
    model = {
        "forest": lambda: RandomForestClassifier(random_state=0).fit(X, y),
        "svc": lambda: SVC().fit(minmax_scale(X), y),
        # Its labels change from one cell to the next, so bounds prove nothing.
        "noise": lambda: nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 16, bias=False)),
    }.get(kind, lambda: make_case(kind, arguments.data).model)()
    grid = ed.Grid.from_data(
        {"svc": minmax_scale(X), "noise": 200 * minmax_scale(X) - 100}.get(kind, X), AGAINST_DENSE[kind]
    )
    print(f"{kind} on {arguments.data}, {grid.describe()}")
    ours(model, ed.Grid.from_data(X, 2), arguments)
    runs = []
    for prune in (True, False):
        kernels.forget()
        seconds, report = timed(lambda prune=prune: ours(model, grid, arguments, prune=prune), 1)
        show(report.engine, grid.cells, seconds, report.compile_seconds, f"prune={prune}")
        runs.append((seconds, counts(report)))
    if runs[0][1] != runs[1][1]:
        sys.exit(f"The counts disagree: {runs}")
    print(f"  {runs[0][0] / runs[1][0]:.2f} of the time; the limit is {MOST_OVERHEAD}")
    return runs[0][0] <= MOST_OVERHEAD * runs[1][0]


def main():
    cases = dict.fromkeys(TARGETS, against_peers) | dict.fromkeys(networks.ACTIVATIONS, wide)
    cases |= dict.fromkeys(AGAINST_DENSE, against_dense)
    parser = side_by_side.command_line(__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--data", choices=["seeds", "wine"], default="seeds")
    parser.add_argument("--cells", type=int, default=24)
    parser.add_argument("--wide-cells", type=int, default=24)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--most-seconds", type=float, help="a target for a scan without peers")
    arguments = parser.parse_args()
    met = [cases[name](name, arguments) for name in arguments.cases]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()

"""Times whole estimates on a GPU, beside peers that label as many rows that are on the GPU already.

python -m benchmarks.gpu_estimates        # the forest needs nvForest

The table is scikit-learn's breast cancer, with 30 features.
"""

import argparse
import sys
from importlib.util import find_spec

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import minmax_scale

import edcap_dist as ed
from benchmarks import networks
from benchmarks.scan import show, timed, verdict

TARGET, PEER_CALLS = 10, 5


def mlp(X, y):
    module = networks.trained([64, 64], torch.nn.ReLU, X, y)
    return module, networks.rivals(module, "cuda")


def forest(X, y):
    from benchmarks import trees

    model = RandomForestClassifier(random_state=0).fit(X, y)
    return model, [trees.on_gpu(trees.as_treelite(model))]


def row_seconds(peer, rows):
    predict = peer.build(1)
    # Reading a count waits for the device.
    runs = [timed(lambda: torch.as_tensor(predict(rows)).sum().item(), 1)[0] for _ in range(PEER_CALLS)]
    return min(runs) / len(rows)


def compare(title, model, rivals, X, y, samples, device):
    def ours():
        return ed.estimate(model, X, y, samples=samples, device=device, details=False)

    first_seconds, report = timed(ours, 1)
    print(f"{title}, {samples:,} samples, {report.engine}")
    seconds, _ = timed(ours, 2)
    show("edcap-dist", samples, seconds, remark=f"first call {first_seconds:.2f} s")
    cells = report.grid.sample(min(samples, 1 << 22)).T
    points = np.column_stack([axis.centres[own] for axis, own in zip(report.grid.axes, cells, strict=True)])
    rows = torch.tensor(points, dtype=torch.float32, device=device)
    theirs = {peer.name: samples * row_seconds(peer, rows) for peer in rivals}
    for name, each in theirs.items():
        show(name, samples, each)
    return verdict(min(theirs.values()) / seconds, TARGET)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=10**9)
    samples = parser.parse_args().samples
    X, y = load_breast_cancer(return_X_y=True)
    X, met = minmax_scale(X), []
    for make in (mlp, forest):
        if make is forest and not find_spec("nvforest"):
            print("The forest has no target without nvForest, and is left out.")
        else:
            met.append(compare(make.__name__, *make(X, y), X, y, samples, "cuda"))
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()

"""Times `RMAggNet.fit` against a plain torch loop over the same members, rows and steps.

python -m benchmarks.training                  # 16 small MLPs on the CPU
python -m benchmarks.training --mnist FOLDER   # the paper's 16 MNIST members on a GPU
python -m benchmarks.training --tables         # held-out accuracy with default settings
"""

import argparse
import sys
import time
from statistics import median

import numpy as np
import torch
from sklearn.datasets import load_digits, load_wine
from sklearn.model_selection import StratifiedShuffleSplit
from torch import nn

import edcap_dist as ed
from benchmarks.side_by_side import SHARED
from edcap_dist.classifiers.members import networks

TARGETS = {"cpu": 8, "cuda": 10}


def plain_loop(build, inputs, bits, settings):
    """One member after another. The data stays on the device, and nothing waits for it within an epoch."""
    device = settings["device"]
    inputs, bits = torch.tensor(inputs, device=device), torch.tensor(bits, dtype=torch.float32, device=device)
    members = []
    for targets in bits.T:
        member = build().to(device)
        optimiser = torch.optim.Adam(member.parameters(), lr=settings["learning_rate"])
        for _ in range(settings["epochs"]):
            for rows in torch.randperm(len(inputs), device=device).split(settings["batch_size"]):
                optimiser.zero_grad()
                nn.functional.mse_loss(member(inputs[rows]).squeeze(1).sigmoid(), targets[rows]).backward()
                optimiser.step()
        members.append(member)
    return members


def timed(work, device):
    start = time.perf_counter()
    result = work()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def compare(name, build, X, y, settings, repeats):
    """Prints a line, and returns whether the target is met by members that learnt as well."""
    device, all_threads = settings["device"], torch.get_num_threads()
    # Both sides first pay for imports, CUDA's start and the choice of kernels.
    brief, few = settings | {"epochs": 1}, np.linspace(0, len(X) - 1, 2 * settings["batch_size"], dtype=int)
    warm = ed.RMAggNet(**brief).fit(X[few], y[few])
    plain_loop(build, X[few], warm.codewords_[y[few]], brief)

    ours, plain = [], {threads: [] for threads in {all_threads, 1 if device == "cpu" else all_threads}}
    for _ in range(repeats):
        seconds, model = timed(lambda: ed.RMAggNet(**settings).fit(X, y), device)
        ours.append(seconds)
        bits = model.codewords_[y]
        for threads, times in plain.items():
            torch.set_num_threads(threads)
            seconds, members = timed(lambda bits=bits: plain_loop(build, X, bits, settings), device)
            times.append(seconds)
        torch.set_num_threads(all_threads)

    with torch.no_grad():
        logits = torch.cat([member(torch.tensor(X[:2000], device=device)) for member in members], 1)
    plain_right = np.mean((logits.cpu().numpy() > 0) == bits[:2000])
    ours_right = np.mean((model.member_outputs(X[:2000])[..., 0] > 0) == bits[:2000])
    steps = len(members) * settings["epochs"] * -(-len(X) // settings["batch_size"])
    ours_seconds, plain_seconds = median(ours), min(map(median, plain.values()))
    print(
        f"{name}: {steps:,} member steps; plain loop {plain_seconds:.2f} s, ours {ours_seconds:.2f} s:"
        f" {plain_seconds / ours_seconds:.1f}x (target {TARGETS[device]}x);"
        f" bits right: plain {plain_right:.2%}, ours {ours_right:.2%}",
        flush=True,
    )
    return plain_seconds / ours_seconds >= TARGETS[device] and ours_right > plain_right - 0.01


def small_mlps():
    X, y = load_wine(return_X_y=True)
    X = ((X - X.min(0)) / np.ptp(X, axis=0)).astype(np.float32)[:, :7]
    settings = {"epochs": 200, "batch_size": 64, "learning_rate": 0.01, "decay": "none", "device": "cpu"}
    met = True
    for layers in ((8,), (32, 32)):

        def build(layers=layers):
            pairs = zip((7, *layers), layers, strict=False)
            hidden = [part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())]
            return nn.Sequential(*hidden, nn.Linear(layers[-1], 1))

        name = "16 x " + "-".join(map(str, (7, *layers, 1)))
        met &= compare(name, build, X, y, settings | {"layers": layers}, repeats=3)
    return met


def mnist_members(folder, epochs):
    X, y = ed.load_images(folder, split="train")
    settings = {
        "network": "mnist",
        "epochs": epochs,
        "batch_size": 64,
        "learning_rate": 1e-4,
        "decay": "none",
    }
    name = f"16 MNIST members on {torch.cuda.get_device_name()}"
    return compare(
        name, lambda: networks.mnist(X.shape[1:], 1), X, y, settings | {"device": "cuda"}, repeats=1
    )


def tables():
    """The mean of five 70/30 splits, at the most permissive threshold and at the default one."""
    seeds = np.loadtxt(SHARED / "tables" / "seeds_dataset.txt")
    pen = np.vstack(
        [
            np.loadtxt(SHARED / "tables" / f"pendigits.{part}", delimiter=",", skiprows=1)
            for part in ("tra", "tes")
        ]
    )
    sets = {"Seeds": (seeds[:, :-1], seeds[:, -1]), "pendigits": (pen[:, :-1], pen[:, -1])}
    for name, (X, y) in (sets | {"digits": load_digits(return_X_y=True)}).items():
        for kind in (ed.RMAggNet, ed.Ensemble, ed.CCAT):
            shares = []
            for train, test in StratifiedShuffleSplit(5, test_size=0.3, random_state=0).split(X, y):
                model = kind().fit(X[train], y[train])
                shares.append(
                    (model.sweep(X[test], y[test])["correct"].iloc[-1], model.score(X[test], y[test]))
                )
            permissive, default = 100 * np.mean(shares, axis=0)
            print(f"{kind.__name__} on {name}: {permissive:.1f} ({default:.1f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mnist", metavar="FOLDER", help="MNIST's IDX files; needs a GPU")
    parser.add_argument("--epochs", type=int, default=5, help="for MNIST (default: 5)")
    parser.add_argument("--tables", action="store_true", help="measure accuracy in place of time")
    options = parser.parse_args()
    if options.tables:
        sys.exit(tables())
    sys.exit(0 if (mnist_members(options.mnist, options.epochs) if options.mnist else small_mlps()) else 1)

"""A PGD sweep over epsilons and thresholds on 16 members, beside the same sweep with Foolbox.

python -m benchmarks.attacks MNIST_FOLDER [--members dense conv mnist] [--rows 500] [--device cuda]

Foolbox gets every advantage that a careful user would give it: frozen weights, one set of rows for all
thresholds, and the faster of two batch sizes. Its RMAggNet has the same learned decoder as ours.
"""

import argparse
import time
from functools import partial

import foolbox
import numpy as np
import torch
from torch import nn

import edcap_dist as ed
from edcap_dist.attacks.gradients import learned_decoder
from edcap_dist.classifiers.members.networks import module_of

ATTACKS = {
    "linf-pgd": (foolbox.attacks.LinfPGD(rel_stepsize=1 / 30, steps=40), [0.05, 0.1, 0.3]),
    "l2-pgd": (foolbox.attacks.L2PGD(rel_stepsize=0.025, steps=50), [0.5, 1.0, 3.0]),
}


def small_convolutions(shape, outputs):
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 5, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, outputs)),
    )


# The members' parameters, and how many rows they are trained on and attacked at. `mnist` is the paper's network.
MEMBERS = {
    "dense": ({"layers": (64,), "epochs": 5, "batch_size": 128, "learning_rate": 0.003}, 20_000, 500),
    "conv": (
        {"network": small_convolutions, "epochs": 2, "batch_size": 128, "learning_rate": 0.003},
        20_000,
        125,
    ),
    "mnist": ({"network": "mnist", "epochs": 1, "batch_size": 32}, 2_000, 32),
}


def plain_module(member):
    if not member.network.is_dense:
        return module_of(member).module
    layers = [nn.Flatten()]
    for depth, shape in enumerate(member.network.layer_shapes):
        layers += [nn.Linear(*shape), nn.ReLU()]
        layers[-2].weight.data = torch.tensor(member.weights[f"weights{depth}"])
        layers[-2].bias.data = torch.tensor(member.weights[f"bias{depth}"][:, 0])
    return nn.Sequential(*layers[:-1])


class StandIn(nn.Module):
    """What the papers give Foolbox: the mean of the logits, or a decoder of the bits."""

    def __init__(self, model):
        super().__init__()
        self.members = nn.ModuleList(map(plain_module, model.members_))
        self.decoder = plain_module(learned_decoder(model).members_[0]) if model.kind == "rmaggnet" else None

    def forward(self, images):
        outputs = torch.stack([member(images) for member in self.members], 1)
        return outputs.mean(1) if self.decoder is None else self.decoder(outputs.sigmoid())


def with_foolbox(model, X, y, method, device, batch_rows):
    """The incorrect share at each epsilon and threshold."""
    attack, epsilons = ATTACKS[method]
    target = foolbox.PyTorchModel(StandIn(model).eval().requires_grad_(False), (0, 1), device)
    batches = zip(*(torch.tensor(each, device=device).split(batch_rows) for each in (X, y)), strict=True)
    found = [attack(target, images, labels, epsilons=epsilons)[1] for images, labels in batches]
    sweeps = [model.sweep(torch.cat(parts).cpu().numpy(), y) for parts in zip(*found, strict=True)]
    return np.concatenate([sweep["incorrect"] for sweep in sweeps])


def with_ours(model, X, y, method, device, objective):
    options = {"method": method, "epsilons": ATTACKS[method][1], "objective": objective, "sweep": True}
    return ed.attack(model, X, y, device=device, threads=torch.get_num_threads(), **options)["incorrect"]


def warm_up(model, X, y, device):
    target = foolbox.PyTorchModel(StandIn(model).eval().requires_grad_(False), (0, 1), device)
    rows = (torch.tensor(each, device=device) for each in (X, y))
    foolbox.attacks.LinfPGD(steps=1)(target, *rows, epsilons=0.1)
    ed.attack(model, X, y, device=device, objective="paper", steps=1)


def timed(run):
    began = time.perf_counter()
    incorrect = run()
    return time.perf_counter() - began, 100 * incorrect.mean()


def trained(kind, members, folder, device, checkpoints):
    parameters, rows, _ = MEMBERS[members]
    X, y = ed.load_images(folder, split="train")
    return kind(device=device, **parameters).fit(X[:rows], y[:rows], checkpoints=checkpoints)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--members", nargs="+", choices=MEMBERS, default=list(MEMBERS))
    parser.add_argument("--methods", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--rows", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checkpoints", help="a folder that keeps the trained members for the next run")
    arguments = parser.parse_args()
    test = ed.load_images(arguments.folder, split="test")
    print("Seconds, and in brackets the incorrect percentage over all epsilons and thresholds.\n")
    print("| members | rows | model | method | Foolbox | ours, paper | ours, aware |\n" + "|---" * 7 + "|")
    for members in arguments.members:
        X, y = (each[: arguments.rows or MEMBERS[members][2]] for each in test)
        for kind in (ed.RMAggNet, ed.Ensemble):
            model = trained(kind, members, arguments.folder, arguments.device, arguments.checkpoints)
            warm_up(model, X[:2], y[:2], arguments.device)
            for method in arguments.methods:
                case = model, X, y, method, arguments.device
                peer = min(timed(partial(with_foolbox, *case, rows)) for rows in {min(250, len(X)), len(X)})
                ours = [timed(partial(with_ours, *case, objective)) for objective in ("paper", "aware")]
                cells = [f"{seconds:.2f} ({share:.1f}), {peer[0] / seconds:.1f}x" for seconds, share in ours]
                line = members, str(len(X)), kind.__name__, method, f"{peer[0]:.2f} ({peer[1]:.1f})", *cells
                print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()

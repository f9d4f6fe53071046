"""Times whole scans of wide and deep networks beside onnxruntime, torch and scikit-learn.

python -m benchmarks.networks                        # the CPU; needs the bench extra
python -m benchmarks.networks --models 64x2 acasxu --activations relu --data seeds --no-prune
python -m benchmarks.networks --device cuda --cells 24 --acasxu-cells 100

A model is WIDTHxLAYERS of hidden units, acasxu, or black-box for an ONNX model that onnxruntime has to run.
Each of 64x2, 256x2 and 1024x2 has over ten times the weights of the one before, and 160x6 ten times ACAS Xu's.
"""

import copy
import io
import itertools
import sys
import warnings

import numpy as np
import onnx
import torch
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import minmax_scale
from torch import nn

import edcap_dist as ed
from benchmarks import acasxu, side_by_side
from benchmarks.side_by_side import Peer

MODELS = ("64x2", "256x2", "1024x2", "160x6", "acasxu", "black-box")
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}
TARGET, WIDE_TARGET, BLACK_BOX_TARGET = 2, 1, 0.9
TRAINING_STEPS, BATCH_ROWS = 400, 128
# Without --cells, the grid is the finest that takes at most so many multiplications, up to 12 cells an axis.
MULTIPLICATIONS, MOST_CELLS = 4e11, 12


class Labelling(nn.Sequential):
    def forward(self, points):
        return super().forward(points).argmax(1)


def network(sizes, activation):
    layers = [part for pair in itertools.pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def trained(hidden, activation, X, y):
    torch.manual_seed(0)
    module = network([X.shape[1], *hidden, y.max() + 1], activation)
    optimiser = torch.optim.Adam(module.parameters(), min(0.01, 0.5 / sum(hidden)))
    points, labels = torch.tensor(X, dtype=torch.float32), torch.tensor(y)
    for rows in torch.randint(len(X), (TRAINING_STEPS, BATCH_ROWS)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(points[rows]), labels[rows]).backward()
        optimiser.step()
    return module.requires_grad_(False)


def acasxu_module(path):
    """The file's weights for the peers, since the file itself takes one point at a time."""
    tensors = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
    assert not tensors["input_AvgImg"].any()
    module = network([5, *[50] * 6, 5], nn.ReLU).requires_grad_(False)
    for layer, name in zip(module[::2], [*(f"Operation_{n}" for n in range(1, 7)), "linear_7"], strict=True):
        layer.weight[:] = torch.tensor(tensors[f"{name}_MatMul_W"].T)
        layer.bias[:] = torch.tensor(tensors[f"{name}_Add_B"])
    return module


def exported(module, free_batch=True):
    file, example = io.BytesIO(), (torch.zeros(1, module[0].in_features),)
    rows = {"x": {0: "rows"}} if free_batch else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, file, input_names=["x"], dynamic_axes=rows, dynamo=False)
    return file.getvalue()


def scikit_learn(module):
    twin = MLPRegressor(activation=type(module[1]).__name__.lower())
    twin.coefs_ = [np.ascontiguousarray(layer.weight.numpy().T) for layer in module[::2]]
    twin.intercepts_ = [layer.bias.numpy() for layer in module[::2]]
    twin.n_layers_, twin.out_activation_ = len(twin.coefs_) + 1, "identity"
    return Peer("scikit-learn", lambda _: lambda points: twin.predict(points).argmax(1))


def rivals(module, device):
    eager = Labelling(*copy.deepcopy(module)).to(device)
    torch.compiler.reset()
    # With a free batch size, no timed scan has to wait for the compiler.
    runs = {"torch eager": eager, "torch.compile": torch.compile(eager, dynamic=True)}
    if device == "cuda":
        return [Peer(name, lambda _, run=run: run) for name, run in runs.items()]
    in_torch = [
        Peer(name, lambda _, run=run: lambda points: run(torch.from_numpy(points)))
        for name, run in runs.items()
    ]
    return [side_by_side.onnx_runtime(exported(eager)), *in_torch, scikit_learn(module)]


def compare_trained(name, activation, data, arguments):
    (X, y), (width, depth) = side_by_side.load(data), map(int, name.split("x"))
    X = minmax_scale(X)
    module = trained([width] * depth, ACTIVATIONS[activation], X, y)
    weights = sum(each.numel() for each in module.parameters())
    cells = arguments.cells or min(MOST_CELLS, int((MULTIPLICATIONS / weights) ** (1 / X.shape[1])))
    title, grid = f"{name} {activation} on {data}", ed.Grid.from_data(X, cells)
    target = WIDE_TARGET if width > 64 and arguments.device == "cpu" else TARGET
    peers = rivals(module, arguments.device)
    return side_by_side.compare(title, module, grid, peers, target, arguments, X, y, prune=arguments.prune)


def compare_acasxu(name, arguments):
    path, grid = acasxu.network_file(name), acasxu.property_grid(arguments.acasxu_cells)
    peers = rivals(acasxu_module(path), arguments.device)
    return side_by_side.compare(
        f"ACAS Xu {name}", path, grid, peers, TARGET, arguments, prune=arguments.prune
    )


def compare_black_box(arguments):
    """We are given the file with its batch fixed at 1, and onnxruntime the one with a free batch."""
    X, y = side_by_side.load(arguments.data[0])
    X = minmax_scale(X)
    module = trained([64, 64], nn.ReLU, X, y)
    model, grid = onnx.load_from_string(exported(module, free_batch=False)), ed.Grid.from_data(X, 11)
    peers = [side_by_side.onnx_runtime(exported(Labelling(*module)))]
    title = "64x2 relu in ONNX, as a black box"
    return side_by_side.compare(
        title, model, grid, peers, BLACK_BOX_TARGET, arguments, X, y, engine="black-box"
    )


def main():
    parser = side_by_side.command_line(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--activations", nargs="+", choices=ACTIVATIONS, default=list(ACTIVATIONS))
    parser.add_argument("--data", nargs="+", choices=side_by_side.DATA_SETS, default=["seeds", "wine"])
    parser.add_argument("--cells", type=int, help="an axis (default: 12, and fewer for large networks)")
    parser.add_argument("--acasxu-cells", type=int, default=32)
    parser.add_argument("--networks", nargs="+", choices=acasxu.PUBLISHED, default=["2_7", "1_1"])
    acasxu.add_prune_flag(parser)
    arguments, met = parser.parse_args(), []
    for name in arguments.models:
        if name == "acasxu":
            met += [compare_acasxu(each, arguments) for each in arguments.networks]
        elif name == "black-box":
            met += [compare_black_box(arguments)] if arguments.device == "cpu" else []
        else:
            cases = itertools.product(arguments.activations, arguments.data)
            met += [compare_trained(name, *case, arguments) for case in cases]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()

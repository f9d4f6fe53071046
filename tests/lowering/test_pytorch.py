import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import edcap_dist as ed
from edcap_dist.core.box import Box
from edcap_dist.core.options import ScanOptions
from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import NotLowered
from edcap_dist.lowering.lower import wrapped
from edcap_dist.lowering.prepared import prepare
from tests import oracles

BOUNDS, CELLS = [(-4, 4)] * 3, [11, 12, 13]
GRID = ed.Grid(BOUNDS, CELLS)


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c, self.steps = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 3), forward
        self.register_buffer("mean", torch.tensor([0.5, -1.0, 2.0]))

    def forward(self, x):
        return self.steps(self, x)


def in_place(m, x):
    hidden = m.a(x)
    view = hidden.view(len(x), -1)
    hidden.relu_()
    hidden += m.b(hidden)
    hidden *= 2
    return m.c(view)


def assembled(m, x):
    scores = torch.zeros(len(x), 3)
    scores[:, 0] = x[:, 2]
    scores[:, 1:] += m.c(m.a(x).relu())[:, ::2]
    return scores


def slope_for_each_unit():
    module = nn.Sequential(nn.Linear(3, 9), nn.PReLU(9), nn.Linear(9, 3))
    nn.init.normal_(module[1].weight)
    return module


def hooked():
    module = nn.Sequential(nn.Linear(3, 3))
    module[0].register_forward_hook(lambda _, __, output: -output)
    return module


def normalised():
    module = nn.Sequential(nn.Linear(3, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 3))
    module(torch.randn(50, 3) * 3)
    return module


ACTIVATIONS = [
    nn.ReLU(True),
    nn.Tanh(),
    nn.Sigmoid(),
    nn.ELU(),
    nn.SiLU(),
    nn.LeakyReLU(0.2),
    nn.ReLU6(),
    nn.Hardtanh(),
    nn.ELU(0.3),
    nn.CELU(0.7),
    nn.SELU(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.Softplus(2),
    nn.Mish(),
    nn.PReLU(),
    nn.RReLU(),
    nn.Hardswish(),
    nn.Hardsigmoid(),
    nn.LogSigmoid(),
    nn.Tanhshrink(),
]
COMPILED = {
    repr(a): lambda a=a: nn.Sequential(nn.Linear(3, 9), a, nn.Linear(9, 3, False)) for a in ACTIVATIONS
}
COMPILED |= {
    "wide": lambda: nn.Sequential(
        nn.Linear(3, 130), nn.ReLU(), nn.Linear(130, 70), nn.Tanh(), nn.Linear(70, 3)
    ),
    "softmax": lambda: nn.Sequential(nn.Flatten(), nn.Linear(3, 3), nn.Identity(), nn.Softmax(1)),
    "log softmax": lambda: nn.Sequential(nn.Linear(3, 3), nn.LogSoftmax(-1)),
    "left in training mode": normalised,
    "hooked": hooked,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "scaled input": lambda: Custom(lambda m, x: m.c(torch.tanh(m.a((x - m.mean) / 2)))),
    "residual": lambda: Custom(lambda m, x: m.c((h := m.a(x)) + functional.relu(m.b(h))) - x * 0.1),
    "in place": lambda: Custom(in_place),
    "reversed operands": lambda: Custom(lambda m, x: 1 - m.c(m.a(m.mean - 2 * x).sigmoid() @ m.b.weight) - x),
    "layer norm": lambda: nn.Sequential(nn.Linear(3, 9), nn.LayerNorm(9), nn.Linear(9, 3)),
    "product": lambda: Custom(lambda m, x: m.c((h := m.a(x)) * m.b(h) + h**2)),
    "gated linear unit": lambda: nn.Sequential(nn.Linear(3, 10), nn.GLU(), nn.Linear(5, 3)),
    "sigmoid of another value": lambda: Custom(lambda m, x: m.c((h := m.a(x)) * (h + 1).sigmoid())),
    "assembled": lambda: Custom(assembled),
    "slope for each unit": slope_for_each_unit,
    "picked columns": lambda: Custom(lambda m, x: m.c(m.a(x[:, [2, 0, 0]]).abs().flip(1))),
    "stacked": lambda: Custom(lambda m, x: torch.stack([x[:, 1], x.mean(1), x.norm(dim=1) - 3], 1)),
    "rows within a point": lambda: Custom(lambda m, x: m.c(m.a(torch.stack([x, -x], 1)).relu()).sum(1) + x),
    "weights on the left": lambda: Custom(lambda m, x: m.c((m.a.weight @ x.T).T.clamp(min=-0.5))),
    "maxout": lambda: Custom(lambda m, x: torch.maximum(m.c(m.a(x)), x.flip(1) / 4)),
    "cast": lambda: Custom(lambda m, x: m.c(m.a(x.to(m.a.weight.dtype)).clamp(max=0.5))),
    "scripted": lambda: torch.jit.script(normalised()),
    "joined": lambda: Custom(lambda m, x: torch.cat([x, m.c(m.a(x).relu())], dim=1) @ m.c.weight.T[:6]),
}
BLACK_BOXES = {
    "sine": lambda: Custom(lambda m, x: m.c(m.a(x).sin())),
    "branch on values": lambda: Custom(lambda m, x: m.c(m.a(x)) if x.max() < 100 else x),
    "branch in numpy": lambda: Custom(lambda m, x: m.c(m.a(x)) if x.numpy().max() < 100 else x),
    "log softmax inside": lambda: Custom(lambda m, x: m.c(m.a(x)).log_softmax(1) + x),
    "cast to whole numbers": lambda: Custom(lambda m, x: m.c(m.a(x.long().double()))),
    "softplus cut early": lambda: nn.Sequential(nn.Linear(3, 9), nn.Softplus(1, 1), nn.Linear(9, 3)),
}


def labels_of(module, tmp_path, grid=GRID, **options):
    report = ed.scan(module, grid=grid, store=tmp_path / "s", details=False, **options)
    return report, oracles.stored_labels(tmp_path / "s")


def float64_scores(module, bounds=BOUNDS):
    with torch.no_grad():
        return copy.deepcopy(module).double().eval()(torch.tensor(oracles.centres(bounds, CELLS))).numpy()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", [*COMPILED, *BLACK_BOXES])
def test_labels_are_those_of_the_module_in_float64(name, tmp_path):
    torch.manual_seed(1)
    module = (COMPILED | BLACK_BOXES)[name]()
    report, labels = labels_of(module if name in COMPILED else module.double(), tmp_path)
    assert report.engine.startswith("compiled" if name in COMPILED else "black box"), report.notes
    np.testing.assert_array_equal(labels, float64_scores(module).argmax(1))
    assert module.training and len(set(labels)) > 1


@pytest.mark.parametrize(
    ("function", "spelled_out"),
    [
        ("silu", lambda h: (1.7 * h).sigmoid() * h),
        ("mish", lambda h: -h * functional.softplus(h).tanh()),
        ("gelu", lambda h: h / 2 * (1 + (h / 1.41).erf())),
    ],
)
def test_an_activation_that_is_spelled_out_becomes_one_node(function, spelled_out):
    scores = wrapped(Custom(lambda m, x: m.c(spelled_out(m.a(x))))).trace(oracles.centres(BOUNDS, CELLS))
    curves = [node for node in nodes.walk(scores) if isinstance(node, nodes.Activation | nodes.Product)]
    assert [node.function for node in curves] == [function]


def test_a_module_that_mixes_its_rows_is_not_lowered():
    with pytest.raises(NotLowered, match="disagreed"):
        wrapped(Custom(lambda m, x: x - x.mean(0) / 2 + 1)).trace(np.random.default_rng(0).random((9, 3)))


@pytest.mark.parametrize("layers", [[nn.Flatten(1, 2), nn.Linear(4, 3)], [nn.Linear(4, 3)]])
def test_a_module_gets_images_if_it_can_take_them(layers):
    module, grid = nn.Sequential(*layers), ed.Grid([(-4, 4)] * 4, 3)
    report, flat = ed.scan(module, grid=grid, input_shape=[2, 2]), ed.scan(module[-1], grid=grid)
    assert report.engine.startswith("compiled")
    assert list(report.per_class.region_cells) == list(flat.per_class.region_cells)


def test_a_float64_module_loses_nothing_near_1e9(tmp_path):
    torch.manual_seed(0)
    module = Custom(lambda m, x: m.c(m.a(x - m.mean).tanh())).double()
    module.mean[:] = 1e9
    bounds = [(1e9 - 4, 1e9 + 4)] * 3
    _, labels = labels_of(module, tmp_path, ed.Grid(bounds, CELLS))
    np.testing.assert_array_equal(labels, float64_scores(module, bounds).argmax(1))
    assert len(set(labels)) == 3


@pytest.mark.parametrize("engine", ["auto", "black-box"])
@pytest.mark.parametrize(
    ("options", "below", "above"),
    [({}, 0, 1), ({"classes": ["ok"]}, 1, 0), ({"classes": ["ok", "odd"], "reject_label": "odd"}, 0, 1)],
)
def test_a_single_output_is_cut_at_the_threshold(engine, options, below, above, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid(), nn.Flatten(0)).double()
    with pytest.raises(ed.InputError, match="threshold"):
        labels_of(module, tmp_path, engine=engine)
    _, labels = labels_of(module, tmp_path, threshold=0.7, engine=engine, **options)
    np.testing.assert_array_equal(labels, np.where(float64_scores(module) > 0.7, above, below))


@pytest.mark.parametrize("engine", ["auto", "black-box"])
def test_scores_map_to_classes_in_their_order_ties_included(engine, tmp_path):
    report, labels = labels_of(
        nn.Identity(),
        tmp_path,
        ed.Grid(BOUNDS, 4),
        classes=["z", "none", "a"],
        reject_label="none",
        engine=engine,
    )
    np.testing.assert_array_equal(labels, np.array([0, 2, 1])[oracles.centres(BOUNDS, [4] * 3).argmax(1)])
    assert report.classes == ["z", "a"]


def test_scores_must_be_as_many_as_the_classes():
    with pytest.raises(ed.InputError, match="3 scores, but there are 2 classes"):
        ed.scan(nn.Linear(3, 3), np.eye(3) / 2, [0, 1, 1], cells=2)


def test_a_module_that_adds_noise_is_an_error():
    with pytest.raises(ed.InputError, match="asked twice"):
        ed.scan(Custom(lambda m, x: x + torch.randn(3)), grid=GRID)


def test_nan_weights_are_an_error():
    module = nn.Linear(3, 3)
    nn.init.constant_(module.bias, float("nan"))
    with pytest.raises(ed.InputError, match="NaN"):
        ed.scan(module, grid=GRID)


def test_the_resident_path_labels_as_the_host_path_does():
    options = ScanOptions(classes=[5, 0, 9], reject_label=0)
    labeller = prepare(BLACK_BOXES["sine"](), GRID, None, None, options)[0].labeller
    box = Box((2, 0, 0), (9, 12, 13))
    for resident, host in zip(
        labeller.label_box_in_place(box, True), labeller.label_box(box, True), strict=True
    ):
        np.testing.assert_array_equal(resident, host)


def test_a_gpu_batch_follows_free_memory_and_halves_when_that_runs_out(monkeypatch):
    room, box = [10_000], Box.whole(CELLS)

    def steps(m, x):
        if len(x) > room[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x.repeat(1, 100)[:, :3]

    labeller = prepare(Custom(steps), GRID, None, None, ScanOptions(engine="black-box"))[0].labeller
    expected, batches = labeller.label_box(box, True), []
    for free in (1 << 24, 1 << 25):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, 1 << 40))
        labeller.fit_batch_to("cuda:0", 4)
        batches.append(labeller.batch_cells)
    assert 2 * batches[0] == pytest.approx(batches[1], abs=1) and batches[0] * 300 * 4 < 1 << 24

    room[0] = 150
    for found, right in zip(labeller.label_box_in_place(box, True), expected, strict=True):
        np.testing.assert_array_equal(found, right)
    assert 75 <= labeller.batch_cells < 300
    room[0] = 0
    with pytest.raises(ed.RunError, match="out of memory on a single cell"):
        labeller.label_box_in_place(box, True)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_black_box_can_travel_to_a_worker():
    network, points = wrapped(torch.jit.script(normalised())), oracles.centres(BOUNDS, [2] * 3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(network))(points), network(points))

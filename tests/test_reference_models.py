"""Models trained on Seeds, whose exact results on the paper's 12^7 grid were found by other programs."""

import json
import signal
import sys

import numpy as np
import pytest

import edcap_dist as ed
from benchmarks.paper_models import ACTIVATIONS, load_seeds_model
from tests.processes import signal_once_under_way

NAMES = ["seeds_dnn", "seeds_enae_tanh", "seeds_enae_sigmoid", "seeds_enae_relu"]
# Each runs on Ray once: after a kill, or from the start.
KILLED, NOT_KILLED = NAMES[:2], NAMES[2:]


def scan(folder, name, **options):
    case = load_seeds_model(folder / f"{name}.npz")
    return ed.scan(case.model, case.X, case.y, grid=case.grid(12), details=False, **options)


def as_function(paper):
    """The paper's rule, with classes from 1 and 0 for "rejected". An EnAE's common member is asked first."""
    activation = ACTIVATIONS[paper.activation]

    def first_member(values):
        for depth, (weights, biases) in enumerate(zip(paper.weights, paper.biases, strict=True)):
            values = weights[0].T @ (activation(values) if depth else values)
            values += biases[0][:, None]
        return values

    def labels(points):
        unit = (points.T.copy() - paper.low[:, None]) / paper.span[:, None]
        if paper.kind == "mlp":
            return first_member(unit).argmax(axis=0) + 1
        passed = np.linalg.norm(first_member(unit) - unit, axis=0) < 1.001 * paper.constants["thresholds"][0]
        found = np.zeros(len(points), int)
        found[passed] = (paper(points[passed]) + 1) % 4
        return found

    return lambda points: np.concatenate(
        [labels(points[at : at + 4096]) for at in range(0, len(points), 4096)]
    )


def assert_is_reference(report, folder, name):
    expected = json.loads((folder / "reference.json").read_text())[name]
    for counts in ("training_cells", "region_cells"):
        assert report.per_class[counts].tolist() == expected.pop(counts)
    assert {measure: getattr(report, measure) for measure in expected} == pytest.approx(expected, rel=1e-14)


@pytest.fixture
def folder(shared):
    return shared / "seeds-models"


@pytest.mark.parametrize(
    ("name", "on_ray"), [(name, False) for name in NAMES] + [(name, True) for name in NOT_KILLED]
)
def test_exact_results(folder, name, on_ray, cluster):
    report = scan(folder, name, cluster=cluster if on_ray else None)
    assert report.engine.startswith("compiled")
    assert_is_reference(report, folder, name)


@pytest.mark.parametrize(("name", "on_ray"), [(name, name == "seeds_dnn") for name in NAMES])
def test_exact_results_as_a_black_box(folder, name, on_ray, cluster):
    case = load_seeds_model(folder / f"{name}.npz")
    model, y = as_function(case.paper), case.y - case.y.min() + 1
    report = ed.scan(
        model, case.X, y, grid=case.grid(12), reject_label=0, cluster=cluster if on_ray else None
    )
    assert report.engine.startswith("black box")
    assert_is_reference(report, folder, name)


def test_an_enae_from_weights_is_checked_and_can_be_saved(folder, tmp_path):
    case = load_seeds_model(folder / "seeds_enae_tanh.npz")
    ed.save_model(case.model, tmp_path / "m.safetensors")
    report = ed.scan(tmp_path / "m.safetensors", case.X, case.y, grid=case.grid(12))
    assert_is_reference(report, folder, "seeds_enae_tanh")
    narrowing = [(np.ones((2, 3)), np.ones(3)), (np.ones((3, 1)), np.ones(1))]
    with pytest.raises(ed.InputError, match="member 0 do not lead from 2 features back"):
        ed.EnAE.from_weights([narrowing] * 2, [1, 1], [(0, 1)] * 2, ["a"])


@pytest.mark.parametrize("name", KILLED)
def test_exact_results_after_a_kill_and_a_resume_on_other_workers(folder, name, tmp_path, cluster):
    script = "import pathlib, sys; from tests.test_reference_models import scan; "
    script += "scan(pathlib.Path(sys.argv[1]), sys.argv[2], store=sys.argv[3], shard_cells=100_000)"
    command = [sys.executable, "-c", script, folder, name, tmp_path / "s"]
    code, errors = signal_once_under_way(command, tmp_path / "s/records", signal.SIGKILL)
    assert code == -signal.SIGKILL and not ed.open_scan(tmp_path / "s").finished, errors
    assert_is_reference(scan(folder, name, store=tmp_path / "s", cluster=cluster), folder, name)
    assert_is_reference(ed.open_scan(tmp_path / "s"), folder, name)

"""Models trained on Seeds, whose exact results on the paper's 12^7 grid were found by other programs."""

import json
import signal
import sys

import numpy as np
import pytest

import edcap_dist as ed
from benchmarks.paper_models import load_seeds_model
from tests.processes import signal_once_under_way

NAMES = ["seeds_dnn", "seeds_enae_tanh", "seeds_enae_sigmoid", "seeds_enae_relu"]


def scan(folder, name, black_box=False, **options):
    case = load_seeds_model(folder / f"{name}.npz")
    if black_box:
        model = lambda points: (case.paper(points) + 1) % 4  # noqa: E731
        return ed.scan(
            model, case.X, case.y - case.y.min() + 1, grid=case.grid(12), reject_label=0, **options
        )
    return ed.scan(case.model, case.X, case.y, grid=case.grid(12), **options)


def assert_is_reference(report, folder, name):
    expected = json.loads((folder / "reference.json").read_text())[name]
    for counts in ("training_cells", "region_cells"):
        assert report.per_class[counts].tolist() == expected.pop(counts)
    assert {measure: getattr(report, measure) for measure in expected} == pytest.approx(expected, rel=1e-14)


@pytest.fixture
def folder(shared):
    return shared / "seeds-models"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("black_box", [False, True], ids=["compiled", "black box"])
@pytest.mark.parametrize("on_ray", [False, True], ids=["in-process", "ray"])
def test_exact_results(folder, name, black_box, on_ray, cluster):
    report = scan(folder, name, black_box, cluster=cluster if on_ray else None)
    assert report.engine.startswith("black box" if black_box else "compiled")
    assert_is_reference(report, folder, name)


def test_an_enae_from_weights_is_checked_and_can_be_saved(folder, tmp_path):
    case = load_seeds_model(folder / "seeds_enae_tanh.npz")
    ed.save_model(case.model, tmp_path / "m.safetensors")
    report = ed.scan(tmp_path / "m.safetensors", case.X, case.y, grid=case.grid(12))
    assert_is_reference(report, folder, "seeds_enae_tanh")
    narrowing = [(np.ones((2, 3)), np.ones(3)), (np.ones((3, 1)), np.ones(1))]
    with pytest.raises(ed.InputError, match="member 0 do not lead from 2 features back"):
        ed.EnAE.from_weights([narrowing] * 2, [1, 1], [(0, 1)] * 2, ["a"])


@pytest.mark.parametrize("name", NAMES)
def test_exact_results_after_a_kill_and_a_resume_on_other_workers(folder, name, tmp_path, cluster):
    script = "import pathlib, sys; from tests.test_reference_models import scan; "
    script += "scan(pathlib.Path(sys.argv[1]), sys.argv[2], store=sys.argv[3], shard_cells=100_000)"
    command = [sys.executable, "-c", script, folder, name, tmp_path / "s"]
    code, errors = signal_once_under_way(command, tmp_path / "s/records", signal.SIGKILL)
    assert code == -signal.SIGKILL and not ed.open_scan(tmp_path / "s").finished, errors
    assert_is_reference(scan(folder, name, store=tmp_path / "s", cluster=cluster), folder, name)
    assert_is_reference(ed.open_scan(tmp_path / "s"), folder, name)

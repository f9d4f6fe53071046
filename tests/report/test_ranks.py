"""Only comparable models get a rank, and every form of a comparison says why the others have none."""

import json

import numpy as np
import pytest

import edcap_dist as ed
from tests.report.models import ON_IRIS, REJECT, X_TEST, Y_TEST, X, Y, near_means, near_rows


def recall(model):
    return np.mean(model(X_TEST) == Y_TEST)


def test_a_lower_recall_buys_no_rank(tmp_path):
    models = {"tight": near_means(0.2), "usual": near_means(0.45), "loose": near_means(0.7)}
    assert 0.5 < recall(models["tight"]) < 0.8 and recall(models["usual"]) == recall(models["loose"])
    compared = ed.compare(models, **ON_IRIS)
    assert compared["tight"].excess < compared["usual"].excess
    assert (compared.ranks, compared.why_unranked) == ({"usual": 1, "loose": 2}, {"tight": "lower recall"})
    assert compared.table.why_unranked.dropna().to_dict() == compared.why_unranked
    compared.to_json(tmp_path / "both.json")
    lines = map(json.loads, (tmp_path / "both.json").read_text().splitlines())
    assert [(each["rank"], each["why_unranked"]) for each in lines] == [
        (None, "lower recall"),
        (1, None),
        (2, None),
    ]
    assert compared["usual"].gate(baseline=tmp_path / "both.json")
    compared.to_html(tmp_path / "audit.html")
    note = f"No rank for tight: held-out recall is {recall(models['tight']):.2f}, against"
    for form in (repr(compared), compared._repr_html_(), (tmp_path / "audit.html").read_text()):
        assert note in form


@pytest.mark.parametrize("test", [None, (X, Y), (X_TEST[Y_TEST == 0], Y_TEST[Y_TEST == 0])])
def test_a_model_that_memorises_is_not_first_for_want_of_held_out_rows(test):
    models = {"memorises": near_rows(0.02), "honest": near_means(0.45)}
    compared = ed.compare(models, **ON_IRIS | {"test": test})
    assert not compared.ranks and compared.why_unranked["honest"] == "no held-out recall"


def test_recalls_on_different_rows_are_not_compared():
    reports = {
        name: ed.scan(near_means(radius), **ON_IRIS | {"test": (X_TEST[rows], Y_TEST[rows])})
        for name, radius, rows in (("all", 0.45, slice(None)), ("half", 0.7, slice(15)))
    }
    assert list(ed.Comparison(reports).why_unranked.values()) == ["other test rows or classes"]


def stripes(lost):
    """30 classes along the first axis, without the rows that `lost` marks."""
    return lambda x: np.where(lost(x) | (x[:, 1] > 0.8), REJECT, (x[:, 0] * 30).astype(int))


@pytest.mark.parametrize(
    ("rows", "lost", "ranked"),
    [
        (2, lambda x: (x[:, 0] < 2 / 30) & (x[:, 1] < 0.25), True),
        (100, lambda x: x[:, 1] < 0.02, False),
        (2, lambda x: x[:, 0] < 1 / 30, False),
    ],
    ids=["2 of 60 rows may be chance", "120 of 3000 are not", "nor is a whole class"],
)
def test_the_gap_that_is_allowed_follows_the_test_rows(rows, lost, ranked):
    labels = np.arange(30).repeat(rows)
    points = np.column_stack([(labels + 0.5) / 30, np.tile(np.arange(rows) + 0.5, 30) / rows * 0.48])
    compared = ed.compare(
        {"all": stripes(lambda x: x[:, 0] < 0), "fewer": stripes(lost)},
        points + np.array([0.001, 0]),
        labels,
        test=(points, labels),
        grid=ed.Grid([(0, 1)] * 2, 300),
        reject_label=REJECT,
    )
    assert 0.02 < 1 - compared["fewer"].recall < 0.05 and ("fewer" in compared.ranks) == ranked


def test_a_few_cells_do_not_decide_between_exact_scans():
    compared = ed.compare(
        {radius: near_means(float(radius)) for radius in ("0.45", "0.452", "0.7")}, **ON_IRIS
    )
    assert compared["0.45"].excess < compared["0.452"].excess
    assert list(compared.ranks.values()) == [1, 1, 3] and "1 (tied)" in repr(compared)


@pytest.mark.parametrize(("features", "reason"), [(8, "too few cells"), (60, "too few hits")])
def test_regions_too_small_to_measure_have_no_rank(features, reason):
    """The rows lie along the diagonal, which the models follow at widths that hold only their cells."""
    random = np.random.default_rng(0)
    rows, new = (random.uniform(0, 2, (100, 1)) * np.ones(features) for _ in range(2))

    def tube(width):
        return lambda x: np.where(np.ptp(x, axis=1) < width, 0, REJECT)

    models = {
        "thin": tube(1e-6),
        "thick": tube(1e-3),
        "half": lambda x: np.where(x[:, 0] < x[:, 1] + 0.1, 0, REJECT),
    }
    labels, grid = np.zeros(100, int), ed.Grid([(0, 2)] * features, 3)
    measure = ed.scan if features == 8 else ed.estimate
    arguments = {"test": (new, labels), "grid": grid, "reject_label": REJECT}
    compared = ed.Comparison(
        {name: measure(each, rows, labels, **arguments) for name, each in models.items()}
    )
    assert compared.why_unranked == {"thin": reason, "thick": reason} and compared.ranks == {"half": 3}
    assert features == 8 or "none found" in repr(compared).splitlines()[-3]
    assert ed.Comparison({name: compared[name] for name in ("thin", "half")}).ranks == {"thin": 1, "half": 2}

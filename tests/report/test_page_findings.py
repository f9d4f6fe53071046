"""What the page concludes, and what it draws from."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline

import edcap_dist as ed
from edcap_dist.report.page.ticks import round_ticks, shortened
from tests.report.models import ON_IRIS, REJECT, X_TEST, Y_TEST, X, Y, near_means, near_rows


@pytest.fixture
def source(tmp_path):
    def source(report, **more):
        report.to_html(tmp_path / "audit.html", **more)
        return (tmp_path / "audit.html").read_text("utf-8")

    return source


def words(source):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", source.partition("<main>")[2])).split())


def drawings(source):
    return list(map(json.loads, re.findall(r"data-drawings='([^']*)'", source)))


ALL, LOOSE, USUAL, TIGHT = near_means(np.inf), near_means(0.7), near_means(0.55), near_means(0.2)
ANSWERS = {
    "b accepts least at a comparable cost": ({"c": ALL, "a": LOOSE, "b": USUAL}, "bac"),
    "a and b accept least at a comparable cost on real rows, and are too close": (
        {"a": USUAL, "b": USUAL},
        "ab",
    ),
    "b accepts least: no other model here rejects": ({"a": ALL, "b": USUAL}, "ba"),
    "b is the only model that can be ranked": ({"a": TIGHT, "b": USUAL}, "ba"),
    "No model can be preferred, because none of them ever rejects": ({"a": ALL, "b": ALL}, "ab"),
    "No model can be preferred by what it accepts. Not ranked: b (loses most real rows); a (never rejects). Model": (
        {"a": ALL, "b": near_rows(0.02)},
        "ba",
    ),
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_a_comparison_begins_with_its_answer_and_its_best_model(source, answer):
    models, order = ANSWERS[answer]
    page = source(ed.compare(models, **ON_IRIS, details=False))
    assert words(page).startswith(answer) and re.findall(r'<article id="model-(.)', page) == list(order)


def test_a_model_that_accepts_too_little_to_measure_beats_one_that_never_rejects(source):
    compared = ed.compare({"a": ALL, "b": near_means(0.4)}, **ON_IRIS, details=False, cells=2)
    assert compared.why_unranked["b"] == "too few cells"
    assert words(source(compared)).startswith("b accepts least: no other model here rejects")


def test_the_answer_owns_up_to_a_cost_in_recall(source):
    compared = ed.compare({"plain": ALL, "tight": TIGHT}, **ON_IRIS, details=False, cells=20)
    recall = np.mean(ALL(X_TEST) == Y_TEST)
    assert f"That is a real cost: plain has {recall:.2f}." in words(source(compared))


def test_attacks_come_in_order_with_their_baseline_rows_and_names(source):
    models, report = {"loose": LOOSE, "tight": TIGHT}, ed.scan(USUAL, **ON_IRIS, details=False)
    options = {"method": "boundary", "steps": 10, "epsilons": [0.1], "reject_label": REJECT}
    table = ed.attack(models, X, Y, **options)
    text, before = words(source(report, attacks=table)).partition("fool it?")[2], np.mean(LOOSE(X) != Y)
    assert re.search(rf"tight is wrong least often, .* and loose most, on {table.incorrect[0]:.0%}", text)
    assert f"({100 * before:.2g}% before)" in text and "run on 120 rows" in text
    assert text.partition("wrong answers")[2].index("tight") < text.partition("wrong answers")[2].index(
        "loose"
    )

    alone = ed.attack(RidgeClassifier().fit(X, Y), X, Y, method="one-feature")
    assert re.search(
        r"one-feature Where .*, RidgeClassifier is wrong on", words(source(report, attacks=alone))
    )
    saved_by_the_release = pd.DataFrame(table[["epsilon", "correct", "rejected", "incorrect"]][:1].to_dict())
    assert "an unnamed model is wrong on" in words(source(report, attacks=saved_by_the_release))


@pytest.mark.parametrize("wrapped", [lambda guard: guard, make_pipeline], ids=["guard", "pipeline"])
def test_a_guards_curve_has_the_figures_of_scans_at_its_other_recalls(source, wrapped):
    guard = ed.Guard(RidgeClassifier(), reject_label=REJECT).fit(X, Y)
    options = ON_IRIS | {"cells": 8, "engine": "black-box"}
    report = ed.scan(wrapped(guard), **options)
    point = report.details.curve.others[0]
    scanned = ed.scan(guard.at(point.setting), **options)
    assert 10 ** point.log10_excess[1] == pytest.approx(scanned.excess) and scanned.excess < report.excess
    assert (point.recall, point.corrupted_share) == (scanned.recall, scanned.corrupted_share)
    [line] = re.findall(r'<polyline points="([^"]*)"', source(report))
    across, down = np.array([each.split(",") for each in line.split()], float).T
    assert (
        len(across) == 3
        and (np.diff(across) >= 0).all()
        and (np.diff(down) <= 0).all()
        and down[0] > down[-1]
    )


def test_a_wide_table_opens_on_slices_that_are_not_flat_and_says_what_it_leaves_out(source):
    rows, labels = load_digits(return_X_y=True)
    model = LogisticRegression(max_iter=30, solver="newton-cg").fit(rows[:600], labels[:600])
    report = ed.estimate(model, rows[:600], labels[:600], samples=1000, engine="black-box")
    page, details = source(report), report.details
    first, second = (details.features[each] for each in drawings(page)[0]["pair"])
    varied = 0
    for each in details.slices:
        [row] = rows[:600][
            (rows[:600, details.features] == each.values).all(axis=1) & (labels[:600] == each.label)
        ][:1]
        corners = np.tile(row, (4, 1))
        corners[:, [first, second]] = [(0, 0), (0, 16), (16, 0), (16, 16)]
        varied += len(set(model.predict(corners))) > 1
    assert len(details.slices) == 10 and varied >= 5
    assert f"8 of the {np.count_nonzero(np.ptp(rows[:600], axis=0))} features" in words(page)
    assert "All 64 values" in words(page)


def test_a_counterexample_of_any_model_is_led_by_what_is_wrong_in_it(source):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"age": random.integers(17, 91, 600), "sex": random.choice(["Female", "Male"], 600)})
    rows["relationship"] = np.where(rows.sex == "Male", "Husband", "Wife")
    grid = ed.Grid.from_data(pd.concat([rows, rows[:1].assign(age=-60)]), 30)
    report = ed.scan(lambda x: x[:, 0] > 40, rows, rows.age > 40, grid=grid)
    found = report.counterexamples(100)
    is_mismatched = (found.sex == "Male") != (found.relationship == "Husband")
    too_young = found[(found.age < 0) & ~is_mismatched]
    mismatched = found[(found.age > 16) & is_mismatched]
    assert len(too_young) and all(
        each.reason == f"age is {each.age:g}; the data has 17 to 90" for each in too_young.itertuples()
    )
    assert len(mismatched) and all(
        "does not occur with" in each.reason
        and f"{each.sex}" in each.reason
        and each.relationship in each.reason
        for each in mismatched.itertuples()
    )
    cards = re.findall(r'<li>\s*<p class="reason grave"><bdi>([^<]*)', source(report))
    assert (
        len(cards) == 9
        and set(cards) <= set(found.reason)
        and len({each.split()[0] for each in cards[:3]}) > 1
    )


def test_a_class_has_one_colour_of_its_own_in_every_model(source):
    rows, labels = np.c_[0.5:20], np.arange(20)
    models = {
        name: lambda x, power=power: (20 * (x[:, 0] / 20.1) ** power).astype(int)
        for name, power in (("a", 2), ("b", 0.5))
    }
    page = source(ed.compare(models, rows, labels, grid=ed.Grid([(0, 20)], 100), classes=labels.tolist()))
    pairs = {(each["name"], each["colour"]) for model in drawings(page) for each in model["volumes"]}
    assert len(pairs) == len(dict(pairs)) == len({colour for _, colour in pairs}) == 20
    assert "12 of the 20 classes" in words(page)


def test_without_details_the_page_has_no_value_of_a_row(source):
    rows = X + np.random.default_rng(0).random(X.shape) / 100
    inner = [f"{value:.7g}" for column in np.sort(rows, axis=0).T for value in column[1:-1]]
    for details in (True, False):
        page = source(ed.scan(USUAL, rows, Y, reject_label=REJECT, details=details))
        assert (
            any(value in page for value in inner)
            == ("quotes some" in page)
            == bool(drawings(page))
            == details
        )


def test_ticks_are_round_and_shortened_labels_differ():
    assert list(round_ticks(-0.05, 0.33).values()) == ["0", "0.1", "0.2", "0.3"]
    assert list(round_ticks(1.7e9, 1.7e9 + 9).values())[:2] == ["1700000000", "1700000002"]
    alike = [f"{'a' * 30}{each}{'z' * 30}" for each in "12"]
    assert len(set(shortened(alike))) == 2 and max(map(len, shortened(alike))) < 25

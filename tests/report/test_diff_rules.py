"""A diff says where the change lies. Changes are planted, so the right answer is known."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xgboost

import edcap_dist as ed
from benchmarks.diff import planted

_RANDOM = np.random.default_rng(0)
X = _RANDOM.random((600, 10))
Y = (X[:, :5].sum(axis=1) + X[:, 5:].prod(axis=1) > 2.5).astype(int)


@cache
def booster():
    return xgboost.XGBClassifier(n_estimators=20, max_depth=3, n_jobs=1).fit(X, Y)


def sides_of(rule):
    return {
        int(name[1:]) - 1: (each["low"] or 0, each["high"] or 1) for name, each in rule.conditions.items()
    }


@pytest.mark.parametrize(
    "box",
    [
        {0: (0.2, 0.4), 1: (0, 0.4), 2: (0.2, 0.4), 3: (0, 0.4), 4: (0, 0.2), 8: (0.4, 0.8)},
        {feature: (0, 0.2) if feature < 5 else (0.4, 0.8) for feature in range(10)},
        {feature: (0.2, 0.4) if feature < 4 else (0, 0.4) for feature in range(10)},
    ],
)
def test_the_first_rule_names_a_box_that_is_planted_in_a_booster(box):
    change = ed.diff(booster(), planted(booster(), box), grid=ed.Grid([(0, 1)] * 10, 5))
    rule = change.rules.iloc[0]
    assert change.changed_share == pytest.approx(np.prod(np.diff(list(box.values()))))
    assert sides_of(rule) == box and (rule.old, rule.new, rule.share, rule.purity) == (0, 1, 1, 1)
    assert len(change.rules) == 1 and rule["where"] in repr(change)


def test_a_box_too_small_for_sampling_is_named_from_the_shards():
    box = dict.fromkeys(range(10), (0.125, 0.375))
    change = ed.diff(booster(), planted(booster(), box), grid=ed.Grid([(0, 1)] * 10, 8))
    assert change.changed_cells == 2**10 and len(change.rules) == 1
    sides = sides_of(change.rules.iloc[0])
    np.testing.assert_allclose([sides[axis] for axis in box], list(box.values()), atol=0.5 / 8)


@pytest.mark.parametrize("engine", ["auto", "black-box"])
def test_one_changed_cell_is_reported_with_its_point(engine, tmp_path):
    cells = 5 if engine == "auto" else 3
    cell = [0, 1, 0, 0, 1, 2, 0, 1, 2, 1]
    new = planted(booster(), {axis: (at / cells, (at + 1) / cells) for axis, at in enumerate(cell)})
    change = ed.diff(booster(), new, grid=ed.Grid([(0, 1)] * 10, cells), engine=engine, store=tmp_path / "s")
    for each in (change, ed.open_scan(tmp_path / "s")):
        assert each.changed_cells == 1 and f"x1 = {0.5 / cells:.12g}, x2 = " in repr(each)
        np.testing.assert_allclose(each.examples().iloc[:, :10], [(np.array(cell) + 0.5) / cells])


PEOPLE = pd.DataFrame(
    {
        "glucose": np.where(_RANDOM.random(3000) < 0.1, np.nan, _RANDOM.integers(60, 200, 3000)),
        "age": _RANDOM.integers(20, 70, 3000),
        "<b>town": _RANDOM.choice(["Ayr", "Bath", "Cork", "Derby", "=Ely"], 3000),
        "income": _RANDOM.lognormal(10, 1, 3000),
    }
)


def before(people):
    return np.where(people["glucose"] > 154, "positive", "negative")


def after(people):
    young = people["glucose"].between(127, 154) & (people["age"] < 30)
    unmeasured = people["glucose"].isna() & people["<b>town"].isin(["Bath", "=Ely"])
    return np.where(young | unmeasured, "positive", before(people))


@cache
def on_people():
    return ed.diff(before, after, PEOPLE, before(PEOPLE), estimate=True, samples=20_000)


@pytest.mark.parametrize("near_rows", [True, False])
def test_rules_are_in_the_tables_own_words(near_rows):
    rules = on_people().rules.query("near_rows == @near_rows")
    assert set(rules["where"]) == {
        "glucose 127 to 154 and age up to 29",
        "glucose is missing; and <b>town is =Ely or Bath",
    }
    assert rules.share.sum() == pytest.approx(1) and (rules.purity == 1).all()
    assert rules.rows.sum() == on_people().changed_rows == np.sum(before(PEOPLE) != after(PEOPLE))


def test_changes_near_the_rows_are_told_from_those_in_empty_space():
    rows = _RANDOM.random((400, 1)) + _RANDOM.normal(0, 0.01, (400, 2))

    def with_patch(x, y, side):
        return lambda points: (abs(points - [x, y]) < side / 2).all(axis=1)

    never, options = with_patch(9, 9, 0), {"cells": 100, "classes": [False, True]}
    far, near = (
        ed.diff(never, with_patch(*each), rows, **options) for each in ((0.8, 0.2, 0.2), (0.5, 0.5, 0.04))
    )
    assert not far.rules.near_rows.any() and not far.examples().near_rows.any() and far.changed_rows == 0
    assert "Nearly all of the changed cells lie in empty space" in repr(far)
    assert near.rules.near_rows.any() and near.examples().near_rows.mean() > 0.5 and near.changed_rows > 0


def test_points_near_the_rows_keep_a_column_that_follows_from_another():
    rows = np.random.default_rng(0).random((300, 6))
    rows[:, 1] = 2 * rows[:, 0]
    never, unrelated = (lambda x, most=most: abs(x[:, 1] - 2 * x[:, 0]) > most for most in (9, 0.02))
    change = ed.diff(never, unrelated, rows, cells=500, estimate=True, samples=2000, classes=[False, True])
    assert change.changed_share > 0.9 and "none that was tried changes" in repr(change)


def test_the_page_keeps_names_as_text_and_quotes_no_row_without_details(tmp_path):
    on_people().to_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "glucose 127 to 154 and age up to 29" in page and "data-drawings" in page
    assert "&lt;b&gt;town" in page and "<b>" not in page + on_people()._repr_html_()
    on_people().examples(100, save=tmp_path / "a.csv")
    assert ",'=Ely," in (tmp_path / "a.csv").read_text()
    quiet = ed.diff(before, after, PEOPLE, estimate=True, samples=2000, details=False, store=tmp_path / "s")
    quiet.to_html(tmp_path / "a.html")
    assert "Real rows that change" not in (tmp_path / "a.html").read_text()
    with pytest.raises(ed.InputError, match="no rules, examples or pictures"):
        ed.open_scan(tmp_path / "s").examples()

"""The table gate, on tables whose rules are known because they are made here."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import edcap_dist as ed
from edcap_dist.classifiers.explaining import explain_against
from edcap_dist.classifiers.gates import table_kernel
from edcap_dist.classifiers.gates.table_gate import TableGate
from edcap_dist.graph import nodes, reference

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=(120, 2))
AWKWARD = {
    "one row": {"a": [1.5], "b": ["x"]},
    "two rows": {"a": [1.5, 2.5], "b": [0, 0]},
    "one number": {"a": NORMAL[:, 0]},
    "one text": {"a": RANDOM.choice(["x", "y"], 120)},
    "constants": {"a": [0] * 120, "b": [2.5] * 120, "c": ["x"] * 120, "d": [-7] * 120},
    "empty column": {"a": NORMAL[:, 0], "b": np.nan},
    "one value": {"a": NORMAL[:, 0], "b": [3.25] + [np.nan] * 119},
    "copies": {"a": NORMAL[:, 0], "b": NORMAL[:, 0], "c": -NORMAL[:, 0]},
    "huge and tiny": {"a": NORMAL[:, 0] * 1e100, "b": abs(NORMAL[:, 1]) * 1e-100},
    "far from 0": {"a": 1e9 + NORMAL[:, 0], "b": 1.7e18 + 1e12 * NORMAL[:, 1]},
    "negative": {"a": -np.exp(NORMAL[:, 0]), "b": np.minimum(NORMAL[:, 1], 0)},
    "two spikes": {"a": NORMAL[:, 0].clip(-0.5, 0.5), "b": NORMAL[:, 1] > 0},
    "all different": {"a": [f"id{n}" for n in range(120)], "b": np.arange(120)},
    "float32": {"a": NORMAL[:, 0].astype(np.float32).clip(0.1), "b": NORMAL[:, 1].round(1)},
}


def guard_of(rows, **parameters):
    return ed.Guard(DummyClassifier(), **parameters).fit(rows, np.arange(len(rows)) % 2)


def by_graph(guard, rows):
    inputs = guard.gate_inputs(rows)
    return reference.evaluate(inputs, guard.gate_node(nodes.Input(inputs.shape[1])))[0][:, 0] + guard.level


def customers(count, seed):
    """A bill is minutes times a rate, a loan is within the price, a wife is female, and few live on the island."""
    random = np.random.default_rng(seed)
    minutes, price = random.gamma(6, 30, count).round(1), random.integers(500, 5000, count)
    role = random.choice(["wife", "husband", "child"], count)
    either = random.choice(["female", "male"], count)
    island = random.random(count) < 0.04
    return pd.DataFrame(
        {
            "age": random.integers(17, 91, count),
            "minutes": minutes,
            "bill": (0.17 * minutes).round(2),
            "price": price,
            "loan": (price * random.uniform(0.3, 1, count)).round(),
            "gain": np.where(random.random(count) < 0.9, 0, random.lognormal(7, 1, count).round(2)),
            "income": np.where(random.random(count) < 0.15, np.nan, random.normal(50, 8 + 12 * island)),
            "role": role,
            "sex": np.select([role == "wife", role == "husband"], ["female", "male"], either),
            "region": np.where(island, "island", random.choice(["north", "south"], count)),
            "street": [f"street {number}" for number in random.zipf(1.5, count)],
        }
    )


ROWS, NEW = customers(3000, 0), customers(6000, 1)
MISTAKES = {
    "age is -1; the data has 17 to 90": {"age": -1},
    "age is 30.5; the data has whole numbers": {"age": 30.5},
    "age is missing; the data always has a value": {"age": np.nan},
    "age is old, which is not a finite number": {"age": "old"},
    "gain is -999; the data has 0 to ": {"gain": -999},
    "gain is 0.05, a value that the data has seldom or never": {"gain": 0.05},
    "region is moon, which does not occur in the data": {"region": "moon"},
    "(role is husband|sex is female), which does not occur with": {"role": "husband", "sex": "female"},
    "(bill is 40|minutes is 180); the other columns suggest (30.|23)": {"minutes": 180, "bill": 40},
    "(loan is 2100, above price|price is 2000, below loan)": {"price": 2000, "loan": 2100},
}


@pytest.fixture(scope="module")
def guard():
    return guard_of(ROWS)


@pytest.mark.parametrize("reason", MISTAKES)
def test_a_mistake_is_rejected_with_its_reason(guard, reason):
    explained = guard.explain(NEW[guard.accepts(NEW)][:200].assign(**MISTAKES[reason]))
    assert explained.accepted.mean() < 0.05
    assert explained.reason.dropna().str.match(reason).mean() > 0.9


@pytest.mark.parametrize("recall", [0.8, 0.97, 0.99])
def test_new_rows_are_accepted_at_the_recall(guard, recall):
    accepted = guard.at(recall).accepts(NEW)
    # The threshold rests on a thousand held-out rows.
    assert accepted.mean() == pytest.approx(recall, abs=3 * np.sqrt(recall * (1 - recall) / 1000))
    np.testing.assert_array_equal(accepted, guard.score_samples(NEW) >= -guard.at(recall).level)


def test_small_groups_and_usual_new_levels_are_no_reason(guard):
    rejected = ~guard.accepts(NEW)
    for group in (NEW.region == "island", ~NEW.street.isin(ROWS.street), NEW.income.isna()):
        assert group.sum() > 200
        assert rejected[group].mean() < 3 * rejected.mean()


def test_a_few_dirty_rows_do_not_open_the_gate():
    dirty, mistakes = ROWS.astype({"age": float}), [{"age": -1}, {"age": 9999}, {"age": 0.35}, {"gain": -999}]
    for start, mistake in enumerate([*mistakes, {"minutes": 180, "bill": 40}]):
        dirty.loc[start:40:5, list(mistake)] = list(mistake.values())
    guard = guard_of(dirty)
    assert 0.955 < guard.accepts(NEW).mean() < 0.99
    assert not any(guard.accepts(NEW[:200].assign(**each)).any() for each in mistakes)
    assert guard.accepts(NEW[:200].assign(minutes=180, bill=40)).mean() < 0.05


def test_a_new_level_is_rejected_where_the_model_would_raise_and_dropped_columns_are_not_gated():
    rows, new = (
        each[["age", "street"]].assign(day=pd.Timestamp(2020, 1, 1)) for each in (ROWS[:600], NEW[:600])
    )
    columns = make_column_transformer((OneHotEncoder(), ["street"]), (StandardScaler(), ["age"]))
    guard = ed.Guard(make_pipeline(columns, LogisticRegression())).fit(rows, rows.age > 50)
    found, known = guard.predict_proba(new), new.street.isin(rows.street)
    accepted = ~np.isnan(found).any(axis=1)
    assert not accepted[~known].any()
    assert accepted[known].mean() > 0.9
    np.testing.assert_array_equal(found[accepted], guard.estimator_.predict_proba(new[accepted]))


def test_rows_without_a_guard_get_reasons_whether_or_not_they_pass():
    explained = explain_against(ROWS[:500], pd.concat([ROWS[:1], ROWS[:1].assign(age=-1, gain=-5)]), most=2)
    assert explained.index.tolist() == [0, 0, 1, 1]
    assert explained.accepted.tolist() == [True, True, False, False]
    assert set(explained.column[1]) == {"age", "gain"}


def test_a_gaussian_gate_explains_by_the_best_repair():
    rows = ROWS[["age", "minutes", "bill", "price"]][:200]
    explained = guard_of(rows).explain(rows[:20].assign(minutes=180, bill=40))
    assert explained.reason.str.match(
        r"(bill|minutes) is \d+; the other columns suggest about (3[01]|23)"
    ).all()


def test_a_scan_counts_the_cells_that_predict_accepts():
    rows = ROWS[["minutes", "bill", "income", "role", "sex"]][:600]
    guard = ed.Guard(lambda table: (table.role == "wife") * 1).fit(rows, np.arange(600) % 2)
    report = ed.scan(guard, rows, np.arange(600) % 2, cells=12)
    cells = pd.MultiIndex.from_product([axis.centres for axis in report.grid.axes], names=rows.columns)
    assert any("gates are compiled" in note for note in report.notes)
    assert 0 < report.rejected_cells == np.sum(guard.predict(cells.to_frame()) == -1) < len(cells)


def test_a_wrong_kernel_is_noticed(guard, monkeypatch):
    expected, run = guard.gates_.strangeness(guard._points(NEW)), table_kernel._Operands.run
    monkeypatch.setattr(table_kernel, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(table_kernel._Operands, "run", lambda *arguments: run(*arguments) * 1.001)
    monkeypatch.setattr(table_kernel, "_operands", {})
    np.testing.assert_array_equal(-guard.score_samples(NEW), expected)


def test_loading_and_serving_import_neither_torch_nor_ray(guard, tmp_path):
    ed.save_model(guard, tmp_path / "guard")
    ROWS[:20].to_pickle(tmp_path / "rows")
    code = (
        "import sys, pandas, edcap_dist as ed; guard, rows = ed.load_model('guard'), pandas.read_pickle('rows');"
        "guard.predict(rows), guard.explain(rows); print({'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", [*AWKWARD, "customers"])
def test_the_graph_and_the_kernel_score_any_table_alike(name, guard):
    rows = pd.DataFrame(AWKWARD[name]) if name in AWKWARD else ROWS
    guard = guard_of(rows, gate="table") if name in AWKWARD else guard
    assert guard.accepts(rows).mean() > 0.9
    mixed = pd.DataFrame({name: np.roll(rows[name], at)[:200] for at, name in enumerate(rows)})
    values = (None, -1e300, 1e300, 0, 0.5, -np.inf, [1])
    odd = pd.concat([mixed, *(rows[:1].astype(object).assign(**{rows.columns[0]: [x]}) for x in values)])
    explained, scores = guard.at(0.5).explain(odd), guard.gates_.strangeness(guard._points(odd))
    assert explained.column.tolist()[-1] == rows.columns[0]
    assert explained.reason.notna().tolist() == (~explained.accepted).tolist()
    np.testing.assert_allclose(by_graph(guard, odd), scores, rtol=1e-9)
    surprise, remote, allowance = table_kernel._Operands(guard.gates_).run(guard._points(odd))
    np.testing.assert_allclose(
        (guard.gates_.blended(surprise, remote) - allowance) / guard.gates_.spread, scores
    )


@pytest.mark.parametrize(("spread", "is_table"), [(1, False), (1000, True)])
def test_many_features_that_are_alike_keep_the_gaussian_gate(spread, is_table):
    rows = np.random.default_rng(0).normal(size=(260, 65)) * np.r_[spread, np.ones(64)]
    assert isinstance(guard_of(rows).gates_, TableGate) == is_table

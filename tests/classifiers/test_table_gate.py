"""The table gate, on tables whose rules are known because they are made here."""

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier

import edcap_dist as ed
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


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_table_accepts_its_rows_and_explains_others(name, tmp_path):
    rows = pd.DataFrame(AWKWARD[name])
    ed.save_model(guard_of(rows, gate="table"), tmp_path / "guard")
    guard = ed.load_model(tmp_path / "guard", trust=True)
    assert guard.accepts(rows).mean() > 0.9
    mixed = rows.apply(
        lambda column: column.sample(frac=1, random_state=len(column.name) + ord(column.name)).values
    )
    odd = pd.concat([mixed, *(rows[:1].astype(object).assign(a=[x]) for x in (None, -1e300, [1]))])
    explained = guard.at(0.5).explain(odd)
    assert explained.column.tolist()[-1] == "a"
    assert explained.reason.notna().tolist() == (~explained.accepted).tolist()
    np.testing.assert_allclose(by_graph(guard, odd), -guard.score_samples(odd), rtol=1e-4, atol=1e-5)

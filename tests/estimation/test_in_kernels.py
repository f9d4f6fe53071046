"""Whole estimates whose samples the kernels draw and label."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import edcap_dist as ed
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.report.progress import Meter

RANDOM = np.random.default_rng(0)
TEXT = {f"t{n}": RANDOM.integers(40, size=400).astype(str) for n in range(8)}
X = pd.DataFrame({**{f"x{n}": RANDOM.lognormal(size=400).round(1) for n in range(4)}, **TEXT})
Y = (X.x0 > X.x1) ^ (X.t0 < "2")
COLUMNS = ["region_low", "region_cells", "region_high"]


def one_hot(classifier):
    encoder = OneHotEncoder(sparse_output=False), [*TEXT]
    return make_pipeline(make_column_transformer(encoder, remainder="passthrough"), classifier).fit(X, Y)


@pytest.mark.parametrize(
    "classifier",
    [
        HistGradientBoostingClassifier(max_iter=10),
        RandomForestClassifier(6, random_state=0),
        LogisticRegression(),
    ],
    ids=["boosting", "forest", "linear"],
)
def test_over_320_features_the_kernels_give_the_models_own_estimate(classifier, monkeypatch):
    model, ask, asked = one_hot(classifier), CompiledEngine._ask_reference, []
    expected = ed.estimate(model, X, Y, samples=20_000, engine="black-box", threads=1)
    monkeypatch.setattr(
        CompiledEngine, "_ask_reference", lambda *given: asked.append(len(given[1])) or ask(*given)
    )
    report = ed.estimate(model, X, Y, samples=20_000, threads=3)
    assert report.engine == "compiled (cpu)" and sum(asked) < len(X) + 200
    assert report.per_class[COLUMNS].equals(expected.per_class[COLUMNS])


def test_memory_does_not_grow_with_the_samples():
    model, peaks = HistGradientBoostingClassifier(max_iter=3).fit(X.iloc[:, :4], Y), []
    for samples in (10_000, 2_000_000, 20_000_000):
        tracemalloc.start()
        report = ed.estimate(model, X.iloc[:, :4], Y, cells=1000, samples=samples, threads=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert report.scanned_cells > 0.99 * samples
    assert peaks[2] < peaks[1] + 2_000_000


def test_the_last_line_of_progress_is_printed_once(capsys):
    meter = Meter("model", "samples")
    for done in (10, 100, 100, 100):
        meter.update(done, 100)
    assert capsys.readouterr().err.count("100%") == 1

"""The quick form of `differential.py`, and checks that it tries what it should and can fail."""

import logging

import pytest

from edcap_dist.classifiers.kinds import KINDS
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.lowering import trees
from edcap_dist.lowering.calling import library
from edcap_dist.lowering.scikit import estimators, transformers
from tests.lowering import differential
from tests.lowering.compositions import Composition

# The last five have a denormal distance, a selector that keeps nothing, a gate that reads the scores, bounds that need
# 10 MB of stack at the usual number of lanes, and bounds that fit in float32 alone.
SEEDS = [*range(45), 211, 1441, 4155, 5373, 5490]


def test_random_compositions_get_their_own_labels():
    endings = []
    for seed in SEEDS:
        try:
            endings.append(differential.check(seed)[0])
        except Exception as error:
            raise AssertionError(f"Seed {seed}: {Composition(seed)}") from error
    assert endings.count(differential.COMPARED[0]) > 0.6 * len(SEEDS)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_class_with_a_rule_is_drawn():
    missing = {"FrozenEstimator", "FunctionTransformer", "Guard"}.union(
        estimators.ENSEMBLE_RULES,
        estimators._RULES,
        *trees._RULES.values(),
        transformers._RULES,
        transformers._PER_COLUMN,
        transformers.UNIONS,
        library._SEARCHES,
        (kind.__name__ for kind in KINDS.values()),
    )
    for seed in range(1000):
        if not (missing := missing - Composition(seed).names):
            break
    assert not missing


def test_a_wrong_label_fails_a_case(monkeypatch):
    label_cells = CompiledEngine.label_cells
    monkeypatch.setattr(CompiledEngine, "label_cells", lambda *given: label_cells(*given)[::-1])
    with pytest.raises(AssertionError, match="listed labels differ"):
        differential.check(211)


def test_a_warning_fails_a_case(monkeypatch):
    label_cells, logger = CompiledEngine.label_cells, logging.getLogger("edcap_dist.engines")
    monkeypatch.setattr(
        CompiledEngine, "label_cells", lambda *given: logger.warning("fell back") or label_cells(*given)
    )
    with pytest.raises(AssertionError, match="fell back"):
        differential.check(211)

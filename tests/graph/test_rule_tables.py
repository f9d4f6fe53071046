"""Every walk of a graph has a rule for every kind of node, or says that it lacks one."""

from dataclasses import dataclass

import numpy as np
import pytest

from edcap_dist.attacks import graphs
from edcap_dist.classifiers.export import rules as export
from edcap_dist.engines.compiled import emitter, optimisations
from edcap_dist.engines.compiled.specification import specify
from edcap_dist.engines.devices import ptx
from edcap_dist.engines.devices.cpu import Cpu
from edcap_dist.engines.pruning import bounds
from edcap_dist.graph import nodes, reference, rounding
from edcap_dist.graph.features import Features
from edcap_dist.lowering.blocks.lookups import SparseInput
from tests.random_graphs import build

WALKS = [reference, rounding, emitter, bounds, graphs, export]
BASES = {nodes.Unary, nodes.Variadic}
# Lowering replaces these before any walk sees the graph.
PLACEHOLDERS = {SparseInput}


def kinds(base=nodes.Node):
    """The package's classes that derive directly from one of the abstract ones."""
    found = {kind for kind in base.__subclasses__() if kind.__module__.startswith("edcap_dist.")}
    return (found - BASES - PLACEHOLDERS).union(*map(kinds, found & BASES))


@pytest.mark.parametrize("walk", WALKS, ids=lambda walk: walk.__name__)
def test_a_walk_accounts_for_each_kind_of_node_once(walk):
    ruled, lacking = set(walk.RULES.rules), set(walk.RULES.lacks)
    missing = sorted(kind.__name__ for kind in kinds() - ruled - lacking)
    assert not missing, f"{walk.__name__}.RULES has no rule for {', '.join(missing)}"
    assert ruled | lacking == kinds() and not ruled & lacking


def test_the_walks_that_define_labels_lack_nothing():
    assert not reference.RULES.lacks and not rounding.RULES.lacks


def test_a_subclass_has_its_kinds_rule_and_an_unknown_kind_is_named():
    class Marked(nodes.Softmax):
        pass

    @dataclass(frozen=True, eq=False)
    class Sine(nodes.Unary):
        pass

    x = nodes.Input(2)
    assert reference.evaluate(np.zeros((1, 2)), Marked(x))[0].tolist() == [[0.5, 0.5]]
    assert bounds.has_rule(Marked(x)) and not bounds.has_rule(Sine(x))
    with pytest.raises(TypeError, match="no rule for Sine"):
        reference.evaluate(np.zeros((1, 2)), Sine(x))


@pytest.mark.parametrize(
    ("kind", "hidden", "function", "gain", "on_cpu", "on_gpu"),
    [
        ("mlp", [8, 8], "tanh", 2, {"_factored_logistic", "_logistic"}, {"_factored_logistic", "_logistic"}),
        ("mlp", [40] * 3, "relu", 2, {"emit_rectified_layers"}, set()),
        ("rbf", [], "tanh", 2, {"_factored_decay"}, {"_factored_decay"}),
        ("rbf", [], "tanh", 60, {"_factored_decay", "_narrow_sum"}, {"_factored_decay"}),
        ("forest", [], "tanh", 2, {"_painted_forest"}, {"_painted_forest"}),
    ],
)
def test_fast_implementations_are_chosen_where_they_apply(kind, hidden, function, gain, on_cpu, on_gpu):
    """Labels are the same without them, so no test of labels would notice one that is never chosen."""
    graph, centres = build(kind, 1, [5, 4, 6], hidden, 3, (function, ()), gain=gain)
    spec = specify(graph, Features.of(centres), rounding.FLOAT32, tables=True)
    for device, expected in ((Cpu(), on_cpu), (ptx, on_gpu)):
        rules = optimisations.choose_rules(spec, device.config(32, spec.graph), emitter.RULES)
        fast = set(rules.values()) - set(emitter.RULES.rules.values())
        assert {rule.__name__ for rule in fast} - {"_tabled_sum"} == expected

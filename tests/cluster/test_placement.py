from dataclasses import replace

import pytest
import torch

import edcap_dist as ed
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import prepare
from edcap_dist.runtime.cluster.placement import Allocator, ClusterNode, Placement, Resources
from edcap_dist.scanning.worker import labelling

HEAD, CPUS, GPUS = ClusterNode("head", 0, 0), ClusterNode("cpus", 6, 0), ClusterNode("gpus", 24, 2)
BLACK_BOX = {"engine": "black-box"}


def place(nodes, most_gpus=0, storing=True, workers=None, can_grow=True, **options):
    options = ScanOptions(**options)
    prepared, _ = prepare(torch.nn.Linear(3, 3), ed.Grid([(0, 1)] * 3, 4), None, None, options)
    return Allocator(replace(labelling(prepared, options, 64), stores_labels=storing), workers).allocate(
        Resources(nodes, can_grow, most_gpus)
    )


@pytest.mark.parametrize(
    ("nodes", "given", "counts"),
    [
        ([GPUS], {}, {Placement(12, 12, 1): 2}),
        ([GPUS], {"workers": 6}, {Placement(4, 4, 0.3333): 6}),
        ([GPUS], {"workers": 6, "most_gpus": 8}, {Placement(12, 12, 1): 6}),
        ([GPUS], BLACK_BOX, {Placement(1, 1, 0.5): 4}),
        ([GPUS], BLACK_BOX | {"storing": False}, {Placement(1, 1, 1): 2}),
        ([GPUS, ClusterNode("small", 4, 1)], {}, {Placement(4, 4, 1): 3}),
        ([CPUS, GPUS], {}, {Placement(12, 12, 1): 2, Placement(1, 2): 6}),
        ([CPUS, GPUS], {"device": "cuda"}, {Placement(12, 12, 1): 2}),
        ([CPUS, GPUS], {"device": "cpu", "threads": 4}, {Placement(4, 5): 7}),
        ([CPUS, GPUS], BLACK_BOX, {Placement(1, 1, 0.5): 4}),
        ([CPUS], {"most_gpus": 8}, {Placement(1, 2): 6}),
        ([HEAD], {"most_gpus": 8}, {Placement(1, 1, 1): 1}),
        ([HEAD], {"storing": False}, {Placement(1, 1): 1}),
    ],
)
def test_actors_suit_the_nodes(nodes, given, counts):
    assert list(place(nodes, **given).counts.items()) == list(counts.items())


def test_only_a_cluster_that_may_grow_is_asked_for_more():
    assert place([CPUS], most_gpus=8).spare.gpu_share == 1 and place([CPUS]).spare.gpu_share == 0
    assert place([CPUS], workers=2).spare is None and place([CPUS], can_grow=False).spare is None


@pytest.mark.parametrize(
    ("options", "message"), [({"device": "cuda"}, "no GPU"), ({"threads": 7}, "fewer cores")]
)
def test_what_a_private_ray_lacks_is_not_waited_for(options, message):
    with pytest.raises(ed.InputError, match=message):
        place([CPUS], can_grow=False, **options)

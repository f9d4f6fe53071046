"""Like members share a loop. A node that they all read has one array, which must not be indexed by member."""

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import edcap_dist as ed
from edcap_dist.engines.codegen.memory import MemoryLayout, Operands
from edcap_dist.engines.codegen.program import I64, CodegenConfig, Program
from edcap_dist.engines.compiled.engine import device_named
from tests.random_graphs import (
    SHARED_KINDS,
    assert_listed_cells_match,
    assert_matches_reference,
    assert_pruned_matches_reference,
    build,
)


def test_naive_bayes_behind_nystroem_has_its_own_regions():
    X, y = load_iris(return_X_y=True)
    model = make_pipeline(
        StandardScaler(), PCA(3), Nystroem(n_components=20, random_state=0), GaussianNB()
    ).fit(X, y)
    report = ed.scan(model, X, y, cells=30)
    assert report.per_class.region_cells.tolist() == [141_467, 497_844, 170_689]
    assert report.engine == "compiled (cpu)" and not report.notes


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("kind", SHARED_KINDS)
def test_every_kernel_reads_a_shared_node(kind, seed):
    case = (*build(kind, seed, [14, 15, 16], [8], 3, ("tanh", ())), device_named("cpu"))
    assert len(set(assert_matches_reference(*case))) > 1
    assert_listed_cells_match(*case)
    assert_pruned_matches_reference(*case, leaves=[8])


def test_arrays_that_do_not_match_the_members_are_refused():
    config = CodegenConfig(False, 32, 1, 1, unrolled=1, row_block=1, stripes=1)
    with Program.kernel("kernel", config, (config.real, I64), 1) as (program, arguments, member):
        operands = Operands(program, MemoryLayout(), *arguments[:2]).in_loop(member, 3)
        with pytest.raises(ValueError, match="3 members cannot read 2 arrays"):
            operands.member_array([np.zeros(4)] * 2)

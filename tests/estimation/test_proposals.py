"""An estimate is unbiased as long as proposals draw each cell as often as they say."""

import itertools

import numpy as np
import pytest
from scipy.stats import chisquare

from edcap_dist.engines.devices.cpu import HOST
from edcap_dist.estimation.autoregressive import AutoregressiveProposal, split
from edcap_dist.estimation.proposals import KernelDensityProposal, Mixture, Uniform

DRAWS = 200_000
# One axis is longer than a table has bins, one has two levels, and one is constant.
SHAPE = np.array([[131.0], [9], [2], [1]])
EVERY_CELL = np.array(list(itertools.product(*(range(int(n)) for n in SHAPE[:, 0]))), float).T
ON_A_SLOPE = EVERY_CELL[:, (abs(EVERY_CELL[0] / 13.7 - EVERY_CELL[1]) < 0.9) & (EVERY_CELL[0] > 20)]
CORNERS = np.array([[0.0, 130, 60], [0, 8, 4], [0, 1, 1], [0, 0, 0]])


def fitted(cells):
    return AutoregressiveProposal.fit(cells, np.ones(cells.shape[1]), SHAPE)


PROPOSALS = {
    "uniform": lambda: Uniform(SHAPE),
    "sheared fitted": lambda: fitted(ON_A_SLOPE),
    "flattened fitted": lambda: fitted(ON_A_SLOPE).flattened(0.3),
    "fitted of one cell": lambda: fitted(CORNERS[:, 1:2]).flattened(0.1),
    "narrow kernel density": lambda: KernelDensityProposal(CORNERS, np.full((4, 1), 0.1), SHAPE),
    "kernel density over blocks": lambda: KernelDensityProposal(
        CORNERS, np.array([[900.0], [30], [1], [1]]), SHAPE
    ),
    "mixture": lambda: Mixture([(1, fitted(ON_A_SLOPE)), (3, KernelDensityProposal(CORNERS, SHAPE, SHAPE))]),
}


@pytest.mark.parametrize("name", PROPOSALS)
def test_cells_are_drawn_as_often_as_their_probability_says(name):
    proposal = PROPOSALS[name]()
    proposal = proposal if isinstance(proposal, Uniform) else Mixture([(1, proposal)])
    lists = proposal.lists(HOST, SHAPE, DRAWS, np.random.default_rng(0))
    inside = np.hstack([cells.on_host().copy() for cells in lists])
    seen = np.bincount(np.ravel_multi_index(inside, SHAPE[:, 0].astype(int)), minlength=EVERY_CELL.shape[1])
    expected = DRAWS * np.exp(proposal.log_probability(EVERY_CELL))
    assert expected.sum() <= DRAWS * (1 + 1e-9) and not seen[expected == 0].any()
    # The rare cells and those outside the grid are pooled. Half a draw keeps that bin from being empty.
    common = expected > 5
    seen, expected = (np.append(n[common], DRAWS + 0.5 - n[common].sum()) for n in (seen, expected))
    assert chisquare(seen, expected).pvalue > 1e-3


def test_a_patch_follows_a_tilted_sheet():
    mass = np.exp(Mixture([(1, fitted(ON_A_SLOPE))]).log_probability(ON_A_SLOPE)).sum()
    assert mass > 0.65 and ON_A_SLOPE.shape[1] / EVERY_CELL.shape[1] < 0.2


def test_islands_are_told_apart_and_a_blob_is_left_whole():
    blob = np.rint(5 * np.random.default_rng(0).normal(size=(6, 3000)))
    assert len(split(blob, np.ones(3000))) == 1
    blob[0, :1000] += 100
    blob[1, 1000:2000] += 100
    assert sorted(round(weights.sum()) for _, weights in split(blob, np.ones(3000))) == [1000] * 3

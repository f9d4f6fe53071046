from dataclasses import replace

import numpy as np
import pytest

from edcap_dist.core.box import Box
from tests.random_forests import literal_bounds, random_features, random_forest


def grown(seed, **settings):
    rng, box = np.random.default_rng(seed), Box.whole((4, 5, 6))
    features = random_features(rng, box.shape)
    return random_forest(rng, features, **settings), features.at(box.indices(np.arange(box.cells)))


@pytest.mark.parametrize("seed", range(6))
def test_the_sums_are_those_of_a_literal_walk_and_stay_in_range(seed):
    forest, points = grown(seed, boosted=seed % 2, depth=seed)
    sums = forest.evaluate(points)
    assert np.all(
        abs(sums - [literal_bounds(forest, point, point)[0] for point in points]) <= 2 * forest.error
    )
    assert np.all((forest.low - 2 * forest.error <= sums) & (sums <= forest.high + 2 * forest.error))
    assert forest.depth == seed


def test_only_sums_that_float32_holds_have_no_error():
    halves, _ = grown(0, whole=True)
    assert halves.grain == 0.5 and not halves.error.any()
    for values in (halves.values / 3, halves.values + 2**23):
        assert replace(halves, values=values).error.all()


def test_an_extra_unit_marks_the_points_that_reach_one_of_a_few_inexact_leaves():
    pure, points = grown(1, whole=True)
    values = pure.values.copy()
    values[::7, 1] += 1 / 3000
    mixed = replace(pure, values=values)
    counts = mixed.counting_inexact.evaluate(points)[:, -1]
    assert 0 < np.count_nonzero(counts) < len(points)
    assert np.array_equal(counts > 0, (mixed.evaluate(points) != pure.evaluate(points))[:, 1])
    assert pure.counting_inexact is None and replace(pure, values=values + 0.1).counting_inexact is None

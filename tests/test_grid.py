import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edcap_dist as ed
from edcap_dist.core.box import Box


@pytest.mark.parametrize(
    ("step", "cells"), [(0.08, 12), (0.14, 7), (0.1, 10), (1 / 49, 49), (1 / 93, 93), (1, 1)]
)
def test_step_gives_whole_cells(step, cells):
    assert ed.Grid([(0, 1)], step=step).shape == (cells,)


def test_the_maximum_is_in_the_last_cell_and_outside_is_marked():
    grid = ed.Grid([(10, 20)], 4)
    assert grid.locate(np.array([[10], [12.5], [20], [20.1], [9.9]])).ravel().tolist() == [0, 1, 3, -1, -1]
    assert grid.axes[0].centres.tolist() == [11.25, 13.75, 16.25, 18.75]


def test_discrete_columns_scan_their_real_levels():
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "constant": 2.5,
            "flag": random.random(200) < 0.5,
            "doors": random.choice([2, 4, 5], 200),
            "stars": random.integers(1, 6, 200).astype(float),
            "scaled_flag": random.choice([-0.8, 1.2], 200),
            "colour": random.choice(["red", "blue"], 200),
            "region": pd.Categorical(random.integers(20, size=200)),
            "age": random.integers(20, 80, 200),
            "weight": random.random(200),
        }
    )
    levels = [axis.levels for axis in ed.Grid.from_data(table, 4).axes]
    few = [(2.5,), (False, True), (2, 4, 5), (1, 2, 3, 4, 5), (-0.8, 1.2), ("blue", "red")]
    assert levels == [*few, tuple(range(20)), None, None]


def test_a_handful_of_whole_numbers_is_still_a_range():
    assert ed.Grid.from_data(np.array([[21], [35], [70]]), 12).shape == (12,)


def test_cells_levels_and_names_can_be_given_by_axis():
    grid = ed.Grid({"a": (0, 1), "b": None, "c": (5, 5)}, [3, 9, 9], levels={"b": ["x", "y"]})
    assert (grid.names, grid.shape) == (["a", "b", "c"], (3, 2, 1))
    assert ed.Grid.from_records(grid.to_records()) == grid


def test_cells_do_not_overflow():
    assert ed.Grid([(0, 1)] * 784, 12).cells == 12**784


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": [(1, 0)], "cells": 2}, "finite and rising"),
        ({"bounds": [(0, np.nan)], "cells": 2}, "finite and rising"),
        ({"bounds": [0, 1], "cells": 2}, r"must be \(low, high\)"),
        ({"bounds": [(0, 1)]}, "either cells"),
        ({"bounds": [(0, 1)], "cells": 2, "step": 0.5}, "not both"),
        ({"bounds": [(0, 1)], "cells": 0}, "whole numbers"),
        ({"bounds": [(0, 1)], "cells": 2.5}, "whole numbers"),
        ({"bounds": [(0, 1)], "cells": [2, 2]}, "2 numbers"),
        ({"bounds": [(0, 1)], "step": 3}, "share of each range"),
        ({"bounds": [(0, 1)], "cells": 2, "levels": {"z": [1]}}, "not an axis"),
    ],
)
def test_bad_grids(arguments, message):
    with pytest.raises(ed.InputError, match=message):
        ed.Grid(**arguments)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(1, 300))
def test_slabs_are_consecutive_runs_that_cover_a_box(shape, most_cells):
    offsets, box = np.arange(np.prod(shape)).reshape(shape), Box.whole(shape)
    for slab, place in box.slabs(most_cells):
        assert slab.cells <= most_cells
        assert offsets[slab.slices].ravel().tolist() == list(range(place.start, place.stop))
        indices = slab.indices(np.arange(slab.cells))
        assert offsets[tuple(indices.T)].tolist() == list(range(place.start, place.stop))
        np.testing.assert_array_equal(
            slab.fill(np.empty_like(indices), [np.arange(n) for n in shape]), indices
        )
    assert place.stop == box.cells

"""Grids written by hand."""

import json

import pytest

import edcap_dist as ed


def load(tmp_path, *axes):
    file = tmp_path / "grid.json"
    file.write_text(json.dumps({"format": "edcap-dist-grid", "format_version": 1, "grid": axes}))
    return ed.load_grid(file)


def test_an_axis_has_bounds_or_levels(tmp_path):
    girth = {"name": "girth", "cells": 4, "low": 0, "high": 2, "levels": None}
    grid = load(tmp_path, girth, {"name": "soil", "levels": ["sand", "clay"]})
    assert [axis.centres.tolist() for axis in grid.axes] == [[0.25, 0.75, 1.25, 1.75], ["sand", "clay"]]


@pytest.mark.parametrize("given", [{"low": 0, "high": 1}, {"cells": 4, "low": 0}, {}])
def test_an_incomplete_axis_is_named(given, tmp_path):
    with pytest.raises(ed.InputError, match=r"grid\.json: .*levels, edges, or cells, low and high.*girth"):
        load(tmp_path, {"name": "girth"} | given)

"""A small scan whose labels are known, for tests that interrupt it or damage its store."""

import os

import numpy as np
import obstore.store
import pytest
import zarr

import edcap_dist as ed
from edcap_dist.store.locations import is_url
from tests import oracles

BOUNDS, CELLS = [(0, 1)] * 3, [30, 40, 50]
GRID = ed.Grid(BOUNDS, CELLS)


def stripes(points):
    return (np.sin(points @ [311.0, 173.0, 97.0]) * 2).astype(int) + 1


EXPECTED = stripes(oracles.centres(BOUNDS, CELLS))


class Stripes:
    """Does something once, after labelling so many cells."""

    def __init__(self, cells=np.inf, then=None):
        self.left, self.then, self.seen = cells, then, 0

    def __call__(self, points):
        self.seen += len(points)
        if self.seen > self.left:
            self.left = np.inf
            self.then()
        return stripes(points)


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return f"{tmp_path if request.param == 'disk' else request.getfixturevalue('bucket')}/s"


def scan(store, model=None, shard_cells=4000, **options):
    return ed.scan(
        model or Stripes(), grid=GRID, store=store, shard_cells=shard_cells, details=False, **options
    )


def interrupt():
    raise KeyboardInterrupt


def stop_half_way(store, **options):
    with pytest.raises(KeyboardInterrupt):
        scan(store, Stripes(40_000, interrupt), **options)


def as_zarr(store):
    """The store as other programs open it."""
    if not is_url(store):
        return os.fspath(store)
    return zarr.storage.ObjectStore(obstore.store.from_url(store, client_options={"allow_http": True}))


def stored_labels(store):
    return zarr.open_array(as_zarr(store), path="labels", mode="r", zarr_format=3)[:].ravel()


def assert_complete(report, store):
    for each in (report, ed.open_scan(store)):
        assert each.finished and each.per_class.region_cells.tolist() == np.bincount(EXPECTED).tolist()
    np.testing.assert_array_equal(stored_labels(store), EXPECTED)

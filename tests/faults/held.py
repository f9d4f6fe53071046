"""A scan whose workers stop half way for as long as a test wants, so that faults strike at known moments."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import edcap_dist as ed

BOUNDS, CELLS = [(0, 1)] * 3, [30, 40, 50]
GRID, SHARD_CELLS = ed.Grid(BOUNDS, CELLS), 2000


def stripes(points):
    return (np.sin(np.asarray(points) @ [311.0, 173.0, 97.0]) * 2).astype(int) + 1


def is_actor(doing="run"):
    """An actor also calls the model while it loads, to measure its speed."""
    return f"WorkerActor.{doing}" in " ".join(psutil.Process().cmdline())


def first_time(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Held:
    """The stripes model. Each process that goes on in the second half signs in, and waits until it is let go."""

    def __init__(self, folder, seconds=0):
        self.folder, self.seconds = Path(folder), seconds

    def __call__(self, points):
        if len(points) == SHARD_CELLS and points[:, 0].min() > 0.5 and not first_time(self.folder / "begun"):
            name = f"{os.environ.get('NODE', 0)}-{os.getpid()}"
            (self.folder / f"{name}.actor").touch()
            while not any((self.folder / f"{who}.go").exists() for who in ("all", name)):
                time.sleep(0.01)
        time.sleep(self.seconds)
        return stripes(points)

    def actors(self):
        """The node and process of each that has signed in."""
        return sorted(tuple(map(int, path.stem.split("-"))) for path in self.folder.glob("*.actor"))

    def let_go(self, actor=None):
        (self.folder / ("{}-{}.go".format(*actor) if actor else "all.go")).touch()


def assert_undisturbed(region_cells, store):
    """Counts and labels are those of the model at every centre."""
    from tests import oracles  # Here, since actors import this module and do not need Zarr.

    expected = stripes(oracles.centres(BOUNDS, CELLS))
    assert list(region_cells) == np.bincount(expected).tolist()
    np.testing.assert_array_equal(oracles.stored_labels(store), expected)


if __name__ == "__main__":
    from edcap_dist.runtime.cluster import dispatch

    folder, seconds, store, address, limits = sys.argv[1:]
    vars(dispatch).update(json.loads(limits))
    report = ed.scan(
        Held(folder, float(seconds)),
        grid=GRID,
        store=store,
        cluster=ed.Cluster(address),
        shard_cells=SHARD_CELLS,
    )
    print(report.per_class.region_cells.tolist())

"""A line whose checksum holds must still describe a shard of this store."""

import json
import zlib

import pytest

from edcap_dist.store.ledger import Ledger
from edcap_dist.store.locations import store_path

SOUND = {"first": 0, "start": [0, 0], "stop": [2, 3], "counts": [4, 2], "engine": "black box"}


@pytest.mark.parametrize(
    ("change", "shards"),
    [
        ({}, 1),
        ({"first": 7}, 0),
        ({"first": -1}, 0),
        ({"first": "0"}, 0),
        ({"counts": [4, 1]}, 0),
        ({"counts": [7, -1]}, 0),
        ({"counts": [4, 1, 1]}, 0),
        ({"start": [0], "stop": [6]}, 0),
        ({"start": [0, 1], "stop": [2, 4]}, 0),
        ({"start": [2, 3], "stop": [0, 0]}, 0),
    ],
)
def test_a_line_that_does_not_fit_the_grid_is_passed_over(tmp_path, change, shards):
    text = json.dumps(SOUND | change).encode()
    (tmp_path / "page.txt").write_bytes(b"%08x %b\n" % (zlib.crc32(b"id" + text), text))
    assert len(Ledger(store_path(tmp_path), "id", shape=(4, 3), classes=1).read()) == shards

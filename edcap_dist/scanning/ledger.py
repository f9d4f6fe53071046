"""The ledger: a line for each finished shard, each with its own checksum."""

import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from edcap_dist import durable
from edcap_dist.box import Box
from edcap_dist.scanning.reducer import FinishedShard


def read(path: Path) -> Iterator[FinishedShard]:
    """A torn or damaged line is passed over, so its shard is scanned again."""
    with path.open("rb") as lines:
        for line in lines:
            checksum, _, entry = line.rstrip(b"\n").partition(b" ")
            if entry and checksum == _checksum(entry):
                fields = json.loads(entry)
                box = Box(tuple(fields["start"]), tuple(fields["stop"]))
                yield FinishedShard(box, tuple(fields["counts"]), fields["engine"], fields["first"])


def append(path: Path, shard: FinishedShard) -> None:
    fields = {
        "start": shard.box.start,
        "stop": shard.box.stop,
        "counts": shard.counts,
        "engine": shard.engine,
        "first": shard.first,
    }
    entry = json.dumps(fields, separators=(",", ":")).encode()
    with durable.writing(path), path.open("ab") as ledger:
        # Starting with the line break keeps this entry apart from a torn one before it.
        ledger.write(b"\n" + _checksum(entry) + b" " + entry)
        ledger.flush()
        os.fsync(ledger.fileno())


def _checksum(entry: bytes) -> bytes:
    return b"%08x" % zlib.crc32(entry)

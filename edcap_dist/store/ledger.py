"""The ledger: a line for each finished shard, each with its own checksum.

A bucket cannot append, so the lines lie in pages. A run writes only pages of its own, and rewrites the last as it
fills. Every line is true whoever wrote it and whenever, so readers need no order among the pages.
"""

import math
import operator
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Sequence

import msgspec

from edcap_dist.core.box import Box
from edcap_dist.core.shards import FinishedShard, Reducer
from edcap_dist.store.locations import Location

_PAGE_LINES = 1024
# Commits are this far apart, or closer while the run is young.
_COMMIT_SECONDS, _COMMIT_SHARE_OF_RUN = 0.5, 0.25
_ENDING = ".txt"


class _Entry(msgspec.Struct, gc=False):
    first: int
    start: tuple[int, ...]
    stop: tuple[int, ...]
    counts: tuple[int, ...]
    engine: str


_DECODER = msgspec.json.Decoder(_Entry)


class Ledger:
    """The finished shards of one scan."""

    def __init__(self, folder: Location, store_id: str, shape: tuple[int, ...], classes: int) -> None:
        self.folder, self._shape, self._classes = folder, shape, classes
        self._cells = math.prod(shape)
        # Lines meant for another store, such as an earlier one at this path, fail their checksum.
        self._seed = zlib.crc32(store_id.encode())

    def read(self) -> list[FinishedShard]:
        """Disjoint shards in the partition's order. A damaged line is passed over, so its shard is scanned again."""
        found = [shard for _, lines in self._pages() for line in lines if (shard := self._decoded(line))]
        found.sort(key=lambda shard: (shard.first, -sum(shard.counts)))
        # Two shards are disjoint or one holds the other, as when two runs cut a region differently.
        shards, end = [], 0
        for shard in found:
            if shard.first >= end:
                shards.append(shard)
                end = shard.first + sum(shard.counts)
        return shards

    def retract(self, shards: Sequence[FinishedShard]) -> None:
        """Remove the lines of these shards, and of any inside them."""
        gone = Reducer(self._shape, self._classes)
        for shard in shards:
            gone.add(shard)
        for page, lines in self._pages():
            kept = [
                line
                for line in lines
                if (listed := self._decoded(line)) and not gone.touches(listed.first, listed.box.cells)
            ]
            if len(kept) < len(lines):
                page.write(b"".join(kept))

    def line(self, shard: FinishedShard) -> bytes:
        box = shard.box
        entry = msgspec.json.encode(_Entry(shard.first, box.start, box.stop, shard.counts, shard.engine))
        return b"%08x %b\n" % (zlib.crc32(entry, self._seed), entry)

    def _decoded(self, line: bytes) -> FinishedShard | None:
        text = line[9:].rstrip(b"\n")
        if not text or line[:8] != b"%08x" % zlib.crc32(text, self._seed):
            return None
        try:
            entry = _DECODER.decode(text)
        except msgspec.DecodeError:
            return None
        shard = FinishedShard(Box(entry.start, entry.stop), entry.counts, entry.engine, entry.first)
        return shard if self._fits(shard) else None

    def _fits(self, shard: FinishedShard) -> bool:
        box, counts = shard.box, shard.counts
        return (
            len(box.start) == len(box.stop) == len(self._shape)
            and len(counts) == self._classes + 1
            and min(shard.first, *box.start, *counts) >= 0
            and min(box.shape) > 0
            and all(map(operator.le, box.stop, self._shape))
            and sum(counts) == box.cells <= self._cells - shard.first
        )

    def _pages(self) -> list[tuple[Location, list[bytes]]]:
        pages = [self.folder / name for name in sorted(self.folder.names()) if name.endswith(_ENDING)]
        return self.folder.each(lambda page: (page, (page.read() or b"").splitlines(keepends=True)), pages)


class LedgerWriter:
    """Commits shards to the ledger in groups from a thread of its own, so that the driver never waits for storage."""

    def __init__(
        self, ledger: Ledger, may_write: Callable[[], None], then: Callable[[], None] = lambda: None
    ) -> None:
        """`then` follows each commit, in the same thread."""
        self._ledger, self._may_write, self._then = ledger, may_write, then
        self._run = f"{time.time_ns():x}-{secrets.token_hex(4)}"
        self._lines: list[bytes] = []  # from the start of the page that is filling
        self._committed = self._page = 0
        self._failure: Exception | None = None
        self._arrived, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_committing, name="edcap-ledger", daemon=True)
        self._thread.start()

    def add(self, shard: FinishedShard) -> None:
        self._lines.append(self._ledger.line(shard))
        self._arrived.set()
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Returns once every shard is durable."""
        self._closing.set()
        self._arrived.set()
        self._thread.join()
        if self._failure is not None:
            raise self._failure

    def _keep_committing(self) -> None:
        began = time.monotonic()
        try:
            while not self._closing.is_set():
                self._arrived.wait()
                self._arrived.clear()
                self._commit()
                self._closing.wait(min(_COMMIT_SECONDS, _COMMIT_SHARE_OF_RUN * (time.monotonic() - began)))
            self._commit()
        except Exception as error:
            self._failure = error

    def _commit(self) -> None:
        # The driver only appends to the lines, so those counted here stay in place.
        if (count := len(self._lines)) == self._committed:
            return
        self._may_write()
        for start in range(0, count, _PAGE_LINES):
            page = self._ledger.folder / f"{self._run}-{self._page + start // _PAGE_LINES:06}{_ENDING}"
            page.write(b"".join(self._lines[start : min(count, start + _PAGE_LINES)]))
        full_pages, self._committed = divmod(count, _PAGE_LINES)
        self._page += full_pages
        del self._lines[: full_pages * _PAGE_LINES]
        self._then()

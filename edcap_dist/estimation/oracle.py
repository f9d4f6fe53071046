"""What a pilot asks the model, and a log of the answers, from which a later call fits the same proposal again."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from edcap_dist.estimation.labelling import are_among
from edcap_dist.estimation.progress import Answer
from edcap_dist.estimation.proposals import Mixture


class Oracle:
    """Tells which cells lie in one region. Cells that are counted exactly do not."""

    def __init__(
        self,
        ask: Callable[[np.ndarray], np.ndarray],
        wanted: np.ndarray,
        shape: np.ndarray,
        known: np.ndarray,
        rng: np.random.Generator,
        earlier: Sequence[Answer],
    ) -> None:
        """`ask` labels cells, `wanted` is true at the region's labels, and `known` has sorted keys."""
        self._ask, self._wanted, self._known, self._earlier = ask, wanted, known, earlier
        self.shape, self.rng, self.answers = shape, rng, list[Answer]()
        self.draws = self.evaluations = 0
        self.last_counts = np.zeros(len(wanted), np.int64)  # by label

    def hits(self, proposal: Mixture, draws: int) -> np.ndarray:
        """In the order of drawing."""
        return self.among(proposal.on_host(self.shape, draws, self.rng), draws)

    def among(self, cells: np.ndarray, draws: int) -> np.ndarray:
        self.draws += draws
        cells = cells.compress(~are_among(self._known, cells), axis=1)
        self.evaluations += cells.shape[1]
        labels = self._labels(np.ascontiguousarray(cells, "<i4"))
        self.last_counts = np.bincount(labels, minlength=len(self._wanted))
        return cells.compress(self._wanted[labels], axis=1)

    def _labels(self, cells: np.ndarray) -> np.ndarray:
        checksum, number = zlib.crc32(cells.data), len(self.answers)
        with suppress(IndexError, ValueError, zlib.error):
            answer = self._earlier[number]
            labels = np.frombuffer(zlib.decompressobj().decompress(answer.labels, 2 * cells.shape[1]), "<u2")
            fits = len(labels) == cells.shape[1] and labels.max(initial=0) < len(self._wanted)
            if answer.checksum == checksum and fits:
                self.answers.append(answer)
                return labels
        labels = self._ask(cells).astype("<u2")
        self.answers.append(Answer(checksum, zlib.compress(labels.data, 1)))
        return labels

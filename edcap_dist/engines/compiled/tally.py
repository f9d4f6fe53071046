"""What a kernel has cost so far, which decides whether the one with quantised layers takes its place."""

from dataclasses import dataclass

# A second kernel is built once the first has run for about as long as that takes.
_SECONDS_TO_COMPILE = 0.15
# Quantised layers put about ten times as many cells in doubt, so past this share they cannot pay.
_MOST_DOUBTED_SHARE = 0.015
# What settling a cell in float64 costs, in cells of the float32 kernel.
_SETTLING_COST = 2.5


@dataclass
class Tally:
    """Threads add to it without a lock. A lost update could only change which kernel runs, never a label."""

    cells: int = 0
    doubted: int = 0
    seconds: float = 0.0

    def add(self, cells: int, doubted: int, seconds: float) -> None:
        self.cells, self.doubted, self.seconds = (
            self.cells + cells,
            self.doubted + doubted,
            self.seconds + seconds,
        )

    @property
    def invites_quantising(self) -> bool:
        return self.seconds > _SECONDS_TO_COMPILE and self.doubted < _MOST_DOUBTED_SHARE * self.cells

    def beats(self, plain: "Tally") -> bool:
        """Whether this kernel is the cheaper, or has yet to have a fair trial. `plain` may pass over zeros."""
        cell_seconds = plain.seconds / plain.cells
        spent = self.seconds + self.doubted * _SETTLING_COST * cell_seconds
        return spent < self.cells * cell_seconds + _SECONDS_TO_COMPILE

"""What the kernels have cost so far, which decides whether a finer or a coarser arithmetic takes over.

Threads update these without a lock. A lost update could only change which kernel runs, never a label.
"""

from dataclasses import dataclass

# A second kernel is built once the first has run for about as long as that takes.
_SECONDS_TO_COMPILE = 0.15
# Quantised layers put about ten times as many cells in doubt, so past this share they cannot pay.
_MOST_DOUBTED_SHARE = 0.015
# What settling a cell in float64 costs, in cells of the float32 kernel.
_SETTLING_COST = 2.5
# Past this share of near-ties, and this many of them, a float32 pass costs more than it saves.
_HOPELESS_SHARE, _FEW_CELLS = 0.35, 256
# A detour lasts so many full launches, and that many times as long again whenever float32 fails once more.
_LAUNCHES_A_DETOUR = 8


@dataclass
class Float64Fallback:
    """Sends cells straight to float64 for a while, after float32 has doubted too many."""

    launch_cells: int  # in a full launch
    cells: int = 0  # that are still to go that way
    failures: int = 0  # of float32, in a row

    def record(self, cells: int, doubted: int, in_float64: bool) -> None:
        hopeless = doubted > max(_FEW_CELLS, _HOPELESS_SHARE * cells)
        if in_float64 and hopeless:
            # These are true ties, which no precision settles.
            self.cells = self.failures = 0
        elif in_float64:
            self.cells -= cells
        elif hopeless:
            self.failures += self.cells <= 0
            self.cells = max(cells, self.launch_cells) * _LAUNCHES_A_DETOUR**self.failures
        elif cells > _FEW_CELLS:
            self.failures = 0


@dataclass
class KernelCosts:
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

    def beats(self, plain: "KernelCosts") -> bool:
        """Whether this kernel is the cheaper, or has yet to have a fair trial. `plain` may pass over zeros."""
        cell_seconds = plain.seconds / plain.cells
        spent = self.seconds + self.doubted * _SETTLING_COST * cell_seconds
        return spent < self.cells * cell_seconds + _SECONDS_TO_COMPILE

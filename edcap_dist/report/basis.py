"""What two reports must share before their figures can be set side by side."""

from typing import Any, Self

from msgspec import Struct

from edcap_dist.core.grid import Grid, grid_difference

FORMAT, FORMAT_VERSION = "edcap-dist-report", 1


class Basis(Struct, frozen=True):
    grid: list[dict[str, Any]]
    data_fingerprint: str | None

    @classmethod
    def of(cls, grid: Grid, data_fingerprint: str | None) -> Self:
        return cls(grid.to_json_records(), data_fingerprint)

    def difference(self, other: "Basis") -> str | None:
        """Names do not count, since an array has none."""
        own, others = ([axis | {"name": ""} for axis in each.grid] for each in (self, other))
        differences = ["other rows"] if self.data_fingerprint != other.data_fingerprint else []
        if own != others:
            differences += [
                f"another grid ({grid_difference(*map(Grid.from_records, (other.grid, self.grid)))})"
            ]
        return " and ".join(differences) or None

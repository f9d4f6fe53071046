"""What the diagnostics find out about a model, as the records that stores keep and reports show."""

from typing import Any

from msgspec import Struct

from edcap_dist.core.advice import Fit

MOST_EXAMPLES, _FEWEST, _MOST_VALUES = 100, 10, 20_000
OTHER, REJECTED = 254, 255


class DeficitCauses(Struct, frozen=True):
    """By class, the training cells that have another label."""

    shared: list[int]  # went to another class that has rows there too
    missed_centres: list[int]  # hold only correctly classified rows of the class
    real_misses: list[int]  # hold a row that is wrong or rejected


class Outlier(Struct, frozen=True):
    feature: str
    rows: int
    value: float  # the furthest
    stretch: float  # the range, as a multiple of that of the other rows


class Checks(Struct, frozen=True):
    # Random points of the box by label. None for a model that cannot reject.
    off_centre: list[int] | None = None
    deficit_causes: DeficitCauses | None = None
    training_recall: float | None = None
    fit: Fit | None = None
    outliers: tuple[Outlier, ...] = ()


class Example(Struct, frozen=True):
    label: int
    island: int | None  # its place among the islands
    distance: float
    values: list[Any]
    nearest_label: int | None  # None for a row of no known class
    nearest: list[Any]


class Slices(Struct, frozen=True):
    """Through one point, a plane for each pair of the drawn features, the other features keeping its values."""

    label: int | None  # the class of the row; None for the middle of the box
    values: list[Any]  # of the drawn features
    place: bytes  # the same, as `places` gives them
    # Pair after pair, each row by row along the first feature. A byte is a place among the drawn classes.
    planes: bytes


class Volume(Struct, frozen=True):
    label: int
    points: bytes  # spread evenly over the class's region, as `pictures.places` gives them
    rows: bytes  # some of its rows
    walked: bool  # whether the points come from random walks, which cannot weigh separate parts


class Island(Struct, frozen=True):
    label: int
    share: float  # of the class's region


class Details(Struct, frozen=True):
    features: list[int]  # those that are drawn
    steps: list[int]  # of a slice, along each of them
    volumes: list[Volume]
    slices: list[Slices]
    islands: list[Island]
    examples: list[Example]
    spacing: float | None  # the distance within which nearly every row has another; None without rows
    image_shape: list[int] | None

"""What the diagnostics find out about a model, as the records that stores keep and reports show."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from edcap_dist.core.advice import Fit
from edcap_dist.core.grid import Grid
from edcap_dist.core.options import Share
from edcap_dist.store.changes import Change

MOST_EXAMPLES, _FEWEST, _MOST_VALUES = 100, 10, 20_000
OTHER, REJECTED = 254, 255
OUTLIERS, MISSING, UNSEEN = "outliers", "(missing)", "(unseen)"
# Below this, a grid's figures describe the grid and not the model. docs/report.md has the measurements.
LEAST_AGREEMENT = 0.25

RowCount = Annotated[int, Meta(ge=0, le=2**32)]


class DeficitCauses(Struct, frozen=True):
    """By class, the training cells that have another label."""

    shared: list[int]  # went to another class that has rows there too
    missed_centres: list[int]  # hold only correctly classified rows of the class
    real_misses: list[int]  # hold a row that is wrong or rejected


class Outlier(Struct, frozen=True):
    """A feature whose range a few far values stretch."""

    feature: str
    rows: int
    value: float  # the furthest
    stretch: float  # the range, as a multiple of that of the other rows


class Trial(Struct, frozen=True, omit_defaults=True):
    """What became of the rows with one fault, or of the user's outliers."""

    kind: str
    case: str  # such as "-999 in age"; empty where the kind has no cases
    rows: RowCount
    accepted: RowCount
    raised: RowCount = 0
    error: str | None = None  # the type of the first

    def __post_init__(self) -> None:
        require(self.accepted + self.raised <= self.rows)

    @property
    def share(self) -> float:
        """Of the rows that get an answer."""
        return self.accepted / max(1, self.rows)

    @property
    def rejected(self) -> int:
        return self.rows - self.accepted - self.raised


class Group(Struct, frozen=True):
    """The held-out rows that have one level in one column."""

    column: str
    level: str | bool | int | float
    rows: Annotated[int, Meta(ge=1, le=2**32)]
    rejected: RowCount

    def __post_init__(self) -> None:
        require(self.rejected <= self.rows)


class Confidence(Struct, frozen=True):
    """The medians of a model's largest probability."""

    random_points: Share
    real_rows: Share | None = None


class Checks(Struct, frozen=True):
    """What the verdict needs to know of the model and the rows, besides the counts of cells."""

    # Random points of the box by label. None for a model that cannot reject.
    off_centre: list[int] | None = None
    deficit_causes: DeficitCauses | None = None
    training_recall: float | None = None
    fit: Fit | None = None
    outliers: tuple[Outlier, ...] = ()
    # The share of training rows that get the same answer at their cell's point as at the row.
    agreement: Share | None = None
    answered_agreement: Share | None = None  # the same among the rows that it does not reject
    corruptions: tuple[Trial, ...] = ()
    given_outliers: Trial | None = None
    outliers_fingerprint: str | None = None
    confidence: Confidence | None = None  # only of a model that rejects no random point

    @property
    def lowest_agreement(self) -> float:
        """Rows that are rejected anyway must not make up for answers that the grid loses."""
        return min(1 if each is None else each for each in (self.agreement, self.answered_agreement))

    @property
    def is_carried(self) -> bool:
        """Whether the grid can carry the model, so far as is known."""
        return self.lowest_agreement >= LEAST_AGREEMENT


class Reason(Struct, frozen=True):
    """A point's strangest value, in the words of a guard that is fitted to the rows."""

    feature: int
    text: str
    is_rejected: bool  # by that guard


class Example(Struct, frozen=True):
    """A counter-example: an accepted point far from the rows, with the row nearest to it."""

    label: int
    island: int | None  # its place among the islands
    distance: float
    values: list[Any]
    nearest_label: int | None  # None for a row of no known class
    nearest: list[Any]
    reason: Reason | None = None


class Slices(Struct, frozen=True):
    """Through one point, a plane for each pair of the drawn features, the other features keeping its values."""

    label: int | None  # the class of the row; None for the middle of the box
    values: list[Any]  # of the drawn features
    place: bytes  # the same, as `places` gives them
    # Pair after pair, each row by row along the first feature. A byte is a place among the drawn classes.
    planes: bytes


class Volume(Struct, frozen=True):
    """A class's region, as a cloud of points to draw."""

    label: int
    points: bytes  # spread evenly over the class's region, as `pictures.places` gives them
    rows: bytes  # some of its rows
    walked: bool  # whether the points come from random walks, which cannot weigh separate parts


class Island(Struct, frozen=True):
    label: int
    share: float  # of the class's region


class OperatingPoint(Struct, frozen=True):
    """What a model costs and accepts at one setting of its guard."""

    setting: Share | None  # the guard's `recall`
    recall: Share | None  # held-out
    test_accepted: Share | None
    corrupted_share: Share | None
    log10_excess: tuple[float, float, float] | None  # between the ends of its interval


class RecallCurve(Struct, frozen=True):
    setting: Share  # the guard's own
    others: list[OperatingPoint]


class Details(Struct, frozen=True):
    """The counter-examples and pictures of a report's page."""

    features: list[int]  # those that are drawn
    steps: list[int]  # of a slice, along each of them
    volumes: list[Volume]
    slices: list[Slices]
    islands: list[Island]
    examples: list[Example]
    spacing: float | None  # the distance within which nearly every row has another; None without rows
    image_shape: list[int] | None
    curve: RecallCurve | None = None
    change: Change | None = None  # of a diff


def checked_details(stored: Any, grid: Grid, classes: int) -> Details | None:
    """The details in this JSON. Raises ValueError if they do not fit the grid and the classes."""
    if (details := msgspec.convert(stored, Details | None)) is not None:
        labels = [each.label for each in (*details.examples, *details.volumes, *details.islands)]
        labels += [each.nearest_label or 0 for each in details.examples]
        require(all(0 <= label < classes for label in labels))
        features = details.features + [each.reason.feature for each in details.examples if each.reason]
        require(all(0 <= feature < len(grid.axes) for feature in features))
        require(all(len(each.values) == len(each.nearest) == len(grid.axes) for each in details.examples))
        require(details.change is None or details.change.fits(len(grid.axes), classes))
    return details


def require(holds: bool) -> None:
    if not holds:
        raise ValueError("the record does not fit the store")

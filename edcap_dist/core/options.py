"""Each option, with its type, default and meaning, for Python calls, flags and job files alike."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta

from edcap_dist.core.errors import InputError

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Label = bool | int | float | str


def about(text: str) -> Meta:
    return Meta(description=text)


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of options, which `checked` makes from users' values."""


class TableOptions(Options, frozen=True, kw_only=True):
    target: Annotated[str | None, about("the label column, by name or number (default: the last)")] = None
    features: Annotated[
        list[str] | None, about("the feature columns, by name or number (default: the rest)")
    ] = None
    unlabelled: Annotated[bool, about("the table has no label column: all its rows are one class")] = False
    drop_missing: Annotated[bool, about("leave out rows with a missing or unreadable value")] = False
    sheet: Annotated[str | None, about("the sheet of a workbook")] = None


class ScanOptions(Options, frozen=True, kw_only=True):
    cells: Annotated[
        int | list[int] | None, about("cells an axis: one number, or one for each feature (default: advised)")
    ] = None
    step: Annotated[float | None, about("a cell's side as a share of the range, in place of cells")] = None
    spacing: Annotated[
        Literal["auto", "equal", "quantile"],
        about("equal cells, or cells cut at quantiles (default: advised, or equal if a size is given)"),
    ] = "auto"
    estimate: Annotated[bool, about("sample the grid, and give sizes with 95 percent intervals")] = False
    samples: Annotated[
        Annotated[int, Meta(ge=1000, le=10**12)], about("the most cells that an estimate evaluates")
    ] = 1_000_000
    precision: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        about("stop an estimate once each interval reaches only this share to either side, such as 0.01"),
    ] = None
    random_state: Annotated[
        Annotated[int, Meta(ge=0)] | None, about("the seed of an estimate (default: 0)")
    ] = 0
    input_shape: Annotated[
        list[Count] | None,
        about("the shape of one row for a module or function (default: that of the images)"),
    ] = None
    classes: Annotated[
        list[Label] | None, about("the labels of a model's scores or numbered classes, in order")
    ] = None
    reject_label: Annotated[Label | None, about("the label that means 'no class'")] = None
    threshold: Annotated[Finite | None, about("a single output means the last class above this")] = None
    confidence: Annotated[
        Share | None, about("reject where the model's largest probability is below this")
    ] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], about("where the model runs")] = "auto"
    threads: Annotated[Count | None, about("threads of the process, or of each actor on a cluster")] = None
    engine: Annotated[
        Literal["auto", "black-box"], about("black-box calls the model itself for every cell")
    ] = "auto"
    prune: Annotated[
        bool, about("count whole boxes at once, by merging cells or from sound bounds, where that pays")
    ] = True
    details: Annotated[
        bool, about("keep counter-examples and pictures in the store; they quote some real rows")
    ] = True
    disk_budget_gb: Annotated[
        float, Meta(ge=0), about("past this many GB of raw labels, store counts alone")
    ] = 50.0
    shard_cells: Annotated[Count | None, about("the most cells in a shard (default: by speed)")] = None


class GateOptions(Options, frozen=True, kw_only=True):
    max_excess: Annotated[
        Annotated[float, Meta(ge=0)] | None, about("fail above this Excess; needs a floor for recall too")
    ] = None
    min_recall: Annotated[Share | None, about("fail below this recall of the held-out rows")] = None
    max_accepted: Annotated[
        Share | None, about("fail above this accepted share of the grid; needs a floor for recall too")
    ] = None
    max_corrupted: Annotated[
        Share | None, about("fail if a larger share of corrupted rows, or of the outliers, gets an answer")
    ] = None
    baseline: Annotated[
        str | None,
        about("fail if Excess, recall or corruptions are worse than in this saved output of --json"),
    ] = None
    tolerance: Annotated[Share, about("the share by which each may be worse than in the baseline")] = 0.0


class DiffGateOptions(Options, frozen=True, kw_only=True):
    max_changed: Annotated[Share | None, about("fail if a greater share of the cells changes")] = None
    max_changed_rows: Annotated[Share | None, about("fail if a greater share of the real rows changes")] = (
        None
    )


class CheckOptions(Options, frozen=True, kw_only=True):
    max_rejected: Annotated[Share | None, about("fail if a greater share of the rows is rejected")] = None
    recall: Annotated[float | None, about("the share of usual rows to accept (default: the guard's own)")] = (
        None
    )


class ClusterOptions(Options, frozen=True, kw_only=True):
    address: Annotated[str | None, about("run on Ray: 'local', 'auto' or a head node's host:port")] = None
    workers: Annotated[Count | None, about("the number of Ray workers")] = None
    start_timeout: Annotated[float, Meta(gt=0), about("seconds to wait for Ray's first worker")] = 600.0
    pip: Annotated[
        list[str] | None,
        about("what the cluster's nodes lack: requirements, wheels or files of requirements"),
    ] = None


Checked = TypeVar("Checked", bound=Options)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)


def checked(kind: type[Checked], given: Mapping[str, Any], source: str = "The options") -> Checked:
    """The options, or an error that names the wrong key. Arrays count as lists, and 1e6 as a whole number."""
    try:
        return msgspec.convert(msgspec.to_builtins(dict(given), enc_hook=_plain), kind, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        message = f"{source}: {str(error).replace('$.', '')}."
        if unknown := re.fullmatch(r"Object contains unknown field `(.*?)`(?: - at `(.*)`)?", str(error)):
            message += f" {suggestion(unknown[1], _keys_at(kind, unknown[2] or ''))}"
        raise InputError(message) from None


def checks_keywords(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A decorator that answers a mistyped keyword with an InputError that names the nearest real one."""
    known = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    shown = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        for name in keywords:
            if name not in known:
                raise InputError(f"{shown} got an unknown field `{name}`. {suggestion(name, known)}")
        return function(*arguments, **keywords)

    return call


def checks_constructor(kind: _Class) -> _Class:
    """`checks_keywords` for a dataclass, whose constructor is generated."""
    kind.__init__ = checks_keywords(kind.__init__)  # type: ignore[misc]
    return kind


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence with the known name that is nearest to a wrong one, or else with all of them."""
    from difflib import get_close_matches

    close = get_close_matches(name, known, 1)
    return f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(sorted(known))}."


def _keys_at(kind: Any, path: str) -> Collection[str]:
    """The keys of the nested options at a path of msgspec's, such as `$.models[...]`."""
    for step in re.findall(r"\w+|\[", path):
        kind = get_args(kind)[-1] if step == "[" else get_type_hints(kind)[step]
    return kind.__struct_fields__


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} is not a value that an option takes")

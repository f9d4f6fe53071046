"""The errors that users see. Each message names the cause and, where there is one, the way out."""

from collections.abc import Iterator
from contextlib import contextmanager


class EdcapError(Exception):
    """The base of every error that the package raises on purpose.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> issubclass(ed.InputError, ed.EdcapError), issubclass(ed.RunError, ed.EdcapError)
    (True, True)
    """


class InputError(EdcapError, ValueError):
    """A table, model, option or store that cannot be used as given.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> ed.Grid([(1, 0)], cells=4)
    Traceback (most recent call last):
    edcap_dist.core.errors.InputError: The bounds of x1 must be finite and rising, not (1.0, 0.0).
    """


class RunError(EdcapError, RuntimeError):
    """Work that began with valid input and could not finish.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> def model(points):  # passes the first checks, and fails on a larger batch
    ...     assert len(points) <= 1024, "too many"
    ...     return points[:, 0] > 0.5
    >>> ed.scan(model, grid=ed.Grid([(0, 1)] * 2, cells=2000))
    Traceback (most recent call last):
    edcap_dist.core.errors.RunError: The model raised AssertionError: too many
    """


class WrongResultError(RunError):
    """A worker found one of its results wrong. Its task is not simply tried again, which could hide that."""


@contextmanager
def blaming(model: str | None, kind: type[EdcapError] = InputError) -> Iterator[None]:
    """Makes this kind of error one of bad input, under the model's name if it is one of several."""
    try:
        yield
    except kind as error:
        raise InputError(f"{model}: {error}" if model else str(error)) from error.__cause__

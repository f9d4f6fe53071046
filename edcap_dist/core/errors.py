"""The errors that users see. Each message names the cause and, where there is one, the way out."""


class EdcapError(Exception):
    """Base of every error raised on purpose."""


class InputError(EdcapError, ValueError):
    """A table, model, option or store that cannot be used as given."""


class RunError(EdcapError, RuntimeError):
    """Work that began with valid input and could not finish."""


class WrongResultError(RunError):
    """A worker found one of its results wrong. Its task is not simply tried again, which could hide that."""

"""Reads the TOML of recipes and jobs, in whatever encoding an editor saved it."""

import tomllib
from pathlib import Path
from typing import Any

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import decode, naming, read_contents
from edcap_dist.files.limits import SETTINGS_BYTES


def read_toml(path: Path) -> dict[str, Any]:
    with naming(path):
        text, _ = decode(read_contents(path, SETTINGS_BYTES))
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error

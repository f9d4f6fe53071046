"""The files that a report is written to. Each replaces only an earlier file of its own kind."""

import os
from dataclasses import dataclass

from edcap_dist.core.errors import InputError
from edcap_dist.files.grid_file import FORMAT as GRID_FORMAT
from edcap_dist.report.basis import FORMAT
from edcap_dist.store.locations import Location, store_path

PathLike = str | os.PathLike[str] | Location


@dataclass(frozen=True)
class Output:
    what: str
    mark: str  # that every such file contains

    def checked(self, path: PathLike) -> Location:
        """Refuses now what could not be written after a long scan."""
        file = store_path(path)
        if file.local and file.local.is_dir():
            raise InputError(f"{file} is a folder. Name a file for {self.what}.")
        if (content := file.read()) and self.mark.encode() not in content:
            raise InputError(f"{file} exists, and is not {self.what}. Choose another name, or delete it.")
        return file

    def write(self, path: PathLike, content: str) -> None:
        self.checked(path).update(content.encode(errors="backslashreplace"))


HTML = Output("an audit's page", '<meta name="generator" content="edcap-dist">')
CSV = Output("a table of counter-examples", "nearest.class")
JSON = Output("a saved report", f'"format": "{FORMAT}"')
GRID = Output("a saved grid", f'"format": "{GRID_FORMAT}"')

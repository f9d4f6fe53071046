"""A copy of a job's output on the user's machine, as far as that output is small.

Ray's Jobs API gives back only logs. So a second job runs this module on the head node, where it prints the files.
For an output on a disk it needs only the standard library.
"""

import base64
import io
import json
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

from edcap_dist.core.errors import EdcapError, InputError, RunError
from edcap_dist.store.locations import Location, store_path
from edcap_dist.store.locations.location import TRANSIENT

MOST_BYTES = 64 << 20
_RECORD, _LABELS = f"{TRANSIENT}fetched.json", "labels"
_PACKED = "results: "


@dataclass
class Results:
    files: dict[str, bytes] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    @staticmethod
    def of(output: Location) -> "Results":
        """The output's files, as many as fit. A model's labels come last, and whole or not at all."""
        results = Results()
        for name in sorted(_parts(output, ""), key=lambda name: name.endswith("/")):
            names = [name + each for each in (output / name).names()] if name.endswith("/") else [name]
            results._add(output, name, [each for each in names if f"/{TRANSIENT}" not in each])
        if not results.files:
            raise InputError(f"There are no results at {output}.")
        return results

    def _add(self, output: Location, part: str, names: list[str]) -> None:
        room, found = MOST_BYTES - sum(map(len, self.files.values())), {}
        for name in names:
            if (content := (output / name).read()) is not None:
                found[name], room = content, room - len(content)
            if room < 0:
                self.left_out.append(part)
                return
        self.files |= found

    def as_line(self) -> str:
        with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in self.files.items():
                archive.writestr(name, content)
        return _PACKED + json.dumps([self.left_out, base64.b64encode(packed.getvalue()).decode()])

    @staticmethod
    def from_log(log: str) -> "Results":
        lines = log.strip().splitlines() or ["The log is empty."]
        try:
            [line] = [line for line in lines if line.startswith(_PACKED)]
            left_out, text = json.loads(line.removeprefix(_PACKED))
            with zipfile.ZipFile(io.BytesIO(base64.b64decode(text))) as archive:
                return Results({name: archive.read(name) for name in archive.namelist()}, left_out)
        except (ValueError, zipfile.BadZipFile):
            raise RunError(f"The cluster did not send the results. {lines[-1][:500]}") from None


class Copy:
    """A folder that holds what was fetched from one output, with a record of which output and which files."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = store_path(folder)
        try:
            record = json.loads((self.folder / _RECORD).read() or b"")
            self.source: str | None = str(record["source"])
            self._files = set(filter(_stays_inside, record["files"]))
        except (ValueError, LookupError, TypeError):
            self.source, self._files = None, set()

    def require_free_for(self, source: str) -> None:
        """Fetching replaces files, which must not be anything else's."""
        if self.source != source and (self.folder.names() or self.folder.exists()):
            raise InputError(
                f"{self.folder} holds other files, which results must not replace. Choose another with -o."
            )

    def save(self, source: str, results: Results) -> str:
        """Returns what to tell the user."""
        self.require_free_for(source)
        if outside := [name for name in results.files if not _stays_inside(name)]:
            raise RunError(
                f"The results hold a file named {outside[0]!r}, which would lie outside {self.folder}."
            )
        self._record(source, self._files | set(results.files))
        self.folder.each(lambda name: (self.folder / name).update(results.files[name]), results.files)
        self.folder.each(lambda name: (self.folder / name).delete(), self._files - set(results.files))
        self._record(source, set(results.files))
        left = (
            f" These would pass {MOST_BYTES >> 20} MiB, and stay in {source}: {', '.join(results.left_out)}."
        )
        return f"Fetched {len(results.files):,} files to {self.folder}.{left * bool(results.left_out)}"

    def _record(self, source: str, files: set[str]) -> None:
        self.source, self._files = source, files
        (self.folder / _RECORD).update(json.dumps({"source": source, "files": sorted(files)}).encode())


def _parts(output: Location, prefix: str) -> Iterator[str]:
    """The names of the files, and of the folders of labels with a slash. Hidden ones are a running job's own."""
    for name in sorted((output / prefix).names()):
        if name.startswith("."):
            continue
        if (output / (prefix + name)).exists():
            yield prefix + name
        elif name == _LABELS:
            yield f"{prefix}{name}/"
        else:
            yield from _parts(output, f"{prefix}{name}/")


def _stays_inside(name: str) -> bool:
    paths = PurePosixPath(name), PureWindowsPath(name)
    return not any(path.anchor or ".." in path.parts for path in paths)


if __name__ == "__main__":
    try:
        print(Results.of(store_path(sys.argv[1])).as_line())
    except EdcapError as error:
        print(error)

"""Models named in Python code, as `module:name` or `file.py:name`."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from edcap_dist.core.errors import InputError
from edcap_dist.files.contents import user_path

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_REFERENCE = re.compile(rf"(.+\.py|{_DOTTED}):({_DOTTED})", re.DOTALL)
_INSTALLED = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
# The users' own modules that were imported here, and the folder that each came from.
_imported: dict[str, Path] = {}
# The folders that are on the search path only because a model came from them.
_appended: set[Path] = set()


def split_reference(name: str) -> tuple[str, str] | None:
    """The module or file, and the name within it; or None, if `name` is that of a model's file."""
    found = _REFERENCE.fullmatch(name)
    return (found[1], found[2]) if found and not Path(name).exists() else None


def source_of(module: str, folder: Path) -> Path | None:
    """The file of a module that lies in the folder, found without running any code."""
    if module.endswith(".py"):
        return (folder / user_path(module)).resolve()
    path = folder.joinpath(*module.split("."))
    candidates = path / "__init__.py", path.with_suffix(".py")
    return next((file.resolve() for file in candidates if file.is_file()), None)


def load(module: str, name: str) -> Any:
    """The named object of a module, which is looked for in the working folder and then on Python's search path."""
    file = source_of(module, Path.cwd())
    if file is not None and not file.is_file():
        raise InputError(f"Cannot read the model {module}: there is no such file.")
    loaded = imported(module, file, Path.cwd())
    try:
        return reduce(getattr, name.split("."), loaded)
    except AttributeError as error:
        raise InputError(f"{module} has nothing named {name}.") from error


def imported(module: str, file: Path | None, folder: Path) -> ModuleType:
    """The module, given its `source_of` in the folder."""
    try:
        # Standard output is for results.
        with contextlib.redirect_stdout(sys.stderr):
            return _import(module, file, folder.resolve())
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import {module}: {type(error).__name__}: {error}") from error


def _import(module: str, file: Path | None, folder: Path | None) -> ModuleType:
    if file is None:
        found = importlib.util.find_spec(_top(module))
        file = Path(found.origin) if found and found.origin and found.has_location else None
        folder = None if file is None else import_place(file)[0]
    elif module.endswith(".py"):
        folder, module = import_place(file)
    if folder is None or any(map(folder.is_relative_to, _INSTALLED)):
        return importlib.import_module(module)
    return _import_own(module, folder)


def import_place(file: Path) -> tuple[Path, str]:
    """The folder that a file is imported from, and its name from there, packages included."""
    folder, names = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (folder / "__init__.py").exists():
        folder, names = folder.parent, [folder.name, *names]
    return folder, ".".join(names)


def _import_own(module: str, folder: Path) -> ModuleType:
    """Imports a user's module. It and its imports from its folder pickle with their code, as Ray's workers need."""
    top = _top(module)
    importlib.invalidate_caches()
    with _namesakes_set_aside(folder):
        if top in sys.modules and not _lies_in(folder, top):
            raise ImportError(f"{top} is the name of another module, so give the file another")
        others = set(map(_top, sys.modules)) - {top, *_imported} | _installed_in(folder)
        if folder not in _search_path():
            # For imports within functions. At the end of the path, it hides nothing.
            sys.path.append(str(folder))
            _appended.add(folder)
        sys.path.insert(0, str(folder))
        try:
            return importlib.import_module(module)
        finally:
            sys.path.remove(str(folder))
            for name in [name for name in sys.modules if _top(name) not in others]:
                if _lies_in(folder, _top(name)):
                    _imported[name] = folder
                    cloudpickle.register_pickle_by_value(sys.modules[name])


@contextlib.contextmanager
def _namesakes_set_aside(folder: Path) -> Iterator[None]:
    """Hides earlier models' modules that are named like the folder's own. Those on the user's path then return."""
    origins = {
        name: origin
        for name, origin in _imported.items()
        if origin != folder and name in sys.modules and _has_module(folder, _top(name))
    }
    modules = {name: sys.modules.pop(name) for name in origins}
    try:
        yield
    finally:
        libraries = _search_path() - _appended
        returning = {
            _top(name)
            for name, origin in origins.items()
            if origin in libraries or _top(name) not in sys.modules
        }
        for name in [name for name in _imported if _top(name) in returning]:
            sys.modules.pop(name, None)
        for name in [name for name in origins if _top(name) in returning]:
            sys.modules[name], _imported[name] = modules[name], origins[name]


def _has_module(folder: Path, top: str) -> bool:
    """Whether the folder has a module or package of that name, and not just a folder of data."""
    return (folder / f"{top}.py").is_file() or any((folder / top).glob("*.py"))


def _installed_in(folder: Path) -> set[str]:
    """The top-level names that an installer put there, as `pip install --target` does."""
    return {
        _top(file.parts[0])
        for record in folder.glob("*.dist-info")
        for file in importlib.metadata.Distribution.at(record).files or ()
    }


def _search_path() -> set[Path]:
    return {Path(entry).resolve() for entry in sys.path}


def _top(module: str) -> str:
    return module.partition(".")[0]


def _lies_in(folder: Path, top: str) -> bool:
    """Whether the imported top-level module or package is Python source directly in the folder."""
    module = sys.modules.get(top)
    places = getattr(module, "__path__", None) or [getattr(module, "__file__", None) or ""]
    return any(Path(place).resolve() in (folder / top, folder / f"{top}.py") for place in places)

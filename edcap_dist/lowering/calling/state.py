"""Hashes of what a Python object computes with: its code, and all the data that the code can reach.

They are the same in any process. Comments, docstrings, line numbers and addresses take no part.
"""

import copyreg
import dis
import hashlib
import io
import marshal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.lowering.calling.labellers import Network
from edcap_dist.lowering.calling.library import home_package, package

# Their code is known by name alone, since it changes with their version while their models stay the same.
_LIBRARIES = sys.stdlib_module_names | {"edcap_dist", "numpy", "scipy", "pandas", "joblib", "numba", "ray"}
_LIBRARIES |= {"sklearn", "pyod", "xgboost", "lightgbm", "catboost"}
_LIBRARIES |= {"torch", "onnx", "onnxruntime", "jax", "keras", "tensorflow"}
_MOST_PARTS, _MOST_BYTES = 100_000, 1 << 30
# A longer container of plain values is one part.
_MOST_ITEMS, _MOST_NAMES = 64, 1024
# They hold how long a search's fits took.
_TIMINGS = ("cv_results_", "refit_time_")
_PLAIN = (type(None), bool, int, float, complex, str)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
# No label depends on these: a model that draws random numbers is refused.
_STATELESS = (*_LOCKS, threading.Thread, io.IOBase, np.random.RandomState, np.random.Generator)

Children = list[tuple[Any, Any]]  # names and values


class State:
    """The parts of an object, nearest first. A part's key is a hash of the path to it, so it quotes no data."""

    def __init__(self, root: Any) -> None:
        self.complete = True  # no part was too large or hidden in native code
        self._parts: dict[str, tuple[str, bytes]] = {}  # the key of the parent, and the part's own hash
        self._bytes_left = _MOST_BYTES
        # Holding the values keeps their ids from being used again.
        seen: dict[int, tuple[str, Any]] = {}
        waiting = deque([("", "", root)])
        while waiting and len(self._parts) < _MOST_PARTS:
            parent, name, value = waiting.popleft()
            key = _hash(f"{parent}/{name}").hex()[:16]
            if type(value) in _PLAIN:
                own: Any = hex(value) if type(value) is int else repr(value)
            elif id(value) in seen:
                own = seen[id(value)][0]
            else:
                # Whether equal constants are one object depends on how they were loaded.
                if not isinstance(value, tuple | bytes | np.generic | np.dtype):
                    seen[id(value)] = key, value
                own, children = self._opened(value)
                waiting += ((key, *child) for child in children)
            self._parts[key] = parent, _hash(own)
        self.complete &= not waiting

    def digest(self, without: Collection[str] = ()) -> str:
        """A hash of all parts, without these and those inside them."""
        left_out, digest = set(without), hashlib.sha256()
        for key, (parent, own) in self._parts.items():
            if key in left_out or parent in left_out:
                left_out.add(key)
            else:
                digest.update(key.encode() + own)
        return digest.hexdigest()

    def changed_since(self, earlier: "State") -> list[str]:
        """The keys of the outermost parts that differ."""
        inside, outermost = set(), []
        for key, part in self._parts.items():
            if part[0] in inside:
                inside.add(key)
            elif earlier._parts.get(key) != part:
                inside.add(key)
                outermost.append(key)
        return outermost

    def _opened(self, value: Any) -> tuple[Any, Children]:
        try:
            with warnings.catch_warnings(action="ignore"):
                own, children = _contents(value)
        except Exception:  # Asking a foreign object for its state can raise anything.
            own, children = "hidden", [("class", type(value)), *getattr(value, "__dict__", {}).items()]
            self.complete &= len(children) > 1
        if isinstance(own, np.ndarray):
            if own.nbytes > self._bytes_left:
                own, self.complete = own.flat[:: max(1, own.size >> 16)], False
            self._bytes_left -= own.nbytes
            own = np.ascontiguousarray(own).reshape(-1).view(np.uint8)
        return own, children


def _contents(value: Any) -> tuple[Any, Children]:
    """What is the value's own, as text, bytes or an array, and the values inside it."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (bytes, bytearray):
        return value, []
    if kind in (list, tuple, dict, set, frozenset):
        return _container(value)
    if isinstance(value, np.ndarray | np.generic):
        return _array(value)
    if isinstance(value, pd.DataFrame):
        return "frame", list(enumerate([value.columns, value.index, *(c.array for _, c in value.items())]))
    if isinstance(value, pd.Series):
        return "series", [("index", value.index), ("values", value.array)]
    if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        return str(value.dtype), [("values", np.asarray(value))]
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        return _array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
    if isinstance(value, Network):
        return value.digest, [("module", getattr(value, "module", None))]
    if isinstance(value, _STATELESS):
        return "stateless", []
    return _code(value) or _instance(value)


def _container(value: Any) -> tuple[Any, Children]:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    # Attributes go by name, so that one which changes as the model runs leaves the others as they were.
    if isinstance(value, dict) and len(value) <= _MOST_NAMES and all(map(_is_name, value)):
        return "names", [item for item in value.items() if item[0] not in _TIMINGS]
    if len(value) > _MOST_ITEMS:
        with suppress(ValueError):
            return marshal.dumps(value, 2), []  # Later versions of the format follow reference counts.
    return str(len(value)), list(enumerate(value.items() if isinstance(value, dict) else value))


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isidentifier()


def _array(value: Any) -> tuple[Any, Children]:
    array = np.asarray(value)
    about: Children = [("layout", f"{array.shape} {array.dtype}"), *getattr(value, "__dict__", {}).items()]
    if array.dtype.names:  # The padding between the fields is arbitrary.
        return "records", [*about, *((name, array[name]) for name in array.dtype.names)]
    if array.dtype.hasobject:
        return "objects", [*about, ("items", array.ravel().tolist())]
    return array, about


def _code(value: Any) -> tuple[str, Children] | None:
    """The contents of a function, class or module, and None for anything else."""
    match value:
        case FunctionType():
            held: Children = [("defaults", value.__defaults__), ("keywords", value.__kwdefaults__)]
            for position, cell in enumerate(value.__closure__ or ()):
                with suppress(ValueError):  # an empty cell
                    held.append((position, cell.cell_contents))
            held.append(("attributes", vars(value)))
            if _is_library(value):
                return value.__code__.co_qualname, held
            return "function", [*held, ("code", value.__code__), *_globals_read(value)]
        case CodeType():
            steps, constants, _ = _instructions(value)
            return steps, list(enumerate(constants))
        case MethodType():
            return "method", [("self", value.__self__), ("function", value.__func__)]
        case staticmethod() | classmethod():
            return "method", [("function", value.__func__)]
        case property():
            return "property", [("function", value.fget)]
        case cached_property():
            return "property", [("function", value.func)]
        case type():
            return value.__qualname__, [*enumerate(value.__bases__), *_class_attributes(value)]
        case ModuleType():
            members = {} if _is_library(value) else vars(value)
            return value.__name__, [item for item in members.items() if not item[0].startswith("__")]
    return None


def _class_attributes(kind: type) -> Iterator[tuple[str, Any]]:
    """A class's attributes. Of a library's class, only the functions that were patched into it count."""
    is_users = not _is_library(kind)
    for name, value in vars(kind).items():
        if isinstance(value, FunctionType):
            if is_users or not _is_library(value):
                yield name, value
        elif is_users and not name.startswith(("__", "_abc_")) and not name.endswith("_request"):
            yield name, value


def _instance(value: Any) -> tuple[str, Children]:
    """An object's contents as pickle sees them, which covers slots, partial functions and native models."""
    kind, attributes = type(value), getattr(value, "__dict__", None)
    reducer = copyreg.dispatch_table.get(kind)
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # It goes by name, as a built-in or a cached function does.
        return reduced, [("wrapped", getattr(value, "__wrapped__", None))]
    arguments, state, items, pairs = [*reduced, None, None, None][1:5]
    # A user's class may compute with more than it pickles.
    unpickled = None if state is attributes or _is_library(kind) else attributes
    parts = kind, arguments, state, unpickled, list(items or ()), dict(pairs or ())
    return "object", list(enumerate(parts))


def _globals_read(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals that a function reads. Of a user's module, only the members that it names count."""
    named, scope = _instructions(function.__code__)[2], function.__globals__
    found = [(name, scope.get(name)) for step, name in named if step in ("LOAD_GLOBAL", "LOAD_NAME")]
    found += [(f"import {name}", sys.modules.get(name)) for step, name in named if step == "IMPORT_NAME"]
    names, modules = dict.fromkeys(name for _, name in named), []
    for path, value in found:
        if not isinstance(value, ModuleType) or _is_library(value):
            yield f"global {path}", value
        elif value not in modules:
            modules.append(value)
            found += [(f"{path}.{name}", vars(value)[name]) for name in names if name in vars(value)]


@lru_cache(1024)
def _instructions(code: CodeType) -> tuple[str, list[Any], list[tuple[str, str]]]:
    """The steps as text, the constants, and the steps that use a name, here or in an inner function."""
    steps: list[Any] = [code.co_argcount, code.co_kwonlyargcount]
    constants, named = [], []
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasconst:
            constants.append(constant := code.co_consts[step.arg or 0])
            named += _instructions(constant)[2] if isinstance(constant, CodeType) else []
        elif step.opcode in dis.hasname:
            named.append((step.opname, step.argval))
        steps.append((step.opname, None if step.opcode in dis.hasconst else step.argval))
    return repr(steps), constants, list(dict.fromkeys(named))


def _is_library(code: FunctionType | type | ModuleType) -> bool:
    if isinstance(code, ModuleType):
        return code.__name__.partition(".")[0] in _LIBRARIES
    return (package(code) if isinstance(code, type) else home_package(code)) in _LIBRARIES


def _hash(content: Any) -> bytes:
    return hashlib.sha256(content.encode(errors="replace") if isinstance(content, str) else content).digest()

"""The calls that a torch module makes. A trace of one point stands for it only if every batch gets the same calls.

`len(x)` is a plain number, which cannot be followed, so the module is run on batches of several sizes.
"""

import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import dropwhile
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Forward = Callable[[torch.Tensor], Any]

# These give a tensor's kind, and these its size. Nothing else may turn a traced tensor into a Python value.
KINDS = {"dtype", "device", "layout", "dim", "ndim", "ndimension", "is_floating_point", "is_complex"}
KINDS |= {"is_cpu", "is_cuda", "is_nested", "is_sparse", "is_quantized", "is_meta", "requires_grad", "type"}
SIZES = {"size", "shape", "__len__", "numel", "nelement", "stride", "is_contiguous", "sym_size"}
# These change no value that float32 can hold.
_CASTS = {"to", "float", "double", "type", "type_as", "contiguous"}
# These may be given a multiple of the batch's size.
_SHAPING = re.compile("view|reshape|expand|broadcast|repeat|tile|unflatten|zeros|ones|empty|full|item|slice")
# Torch's modes see nothing that passes through these functions, or into another thread.
_UNSEEN = re.compile("dlpack|start_(new|joinable)_thread|_pop_torch_dispatch_stack")
_THREAD_POOLS = ("concurrent.futures", "multiprocessing")
_NOT_USERS = sys.stdlib_module_names | {"torch", "numpy", "edcap_dist"}
# The trace is compared with the module on a batch of about this size anyway.
_CHECKED_ROWS = 1000
_LARGE_BATCH, _LARGE_BATCH_VALUES, _MOST_BATCH_VALUES, _MOST_NUMBERS = 1 << 15, 1 << 21, 1 << 24, 16


class DispatchMode(TorchDispatchMode):
    """A mode that sees each ATen operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds


def leaves(nested: Any) -> list[Any]:
    """The items inside tuples, lists, dicts and slices. Torch's pytrees would add milliseconds to a scan."""
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


class _Call(NamedTuple):
    name: str
    arguments: list[Any]
    given: int  # the size of its first tensor
    made: list[int]  # and of each result

    @property
    def signature(self) -> tuple[str, int, int]:
        return self.name, len(self.arguments), len(self.made)


class CallLog:
    """The calls that `forward` makes for a batch of so many copies of a row."""

    def __init__(self, forward: Forward, row: torch.Tensor, rows: int = 1) -> None:
        self.rows, self.calls, self.reads_size, self._nested = rows, list[_Call](), False, False
        batch = row.repeat_interleave(rows, 0)
        # Holding each tensor keeps its id from being used again.
        self._names: dict[int, tuple[str, torch.Tensor]] = {id(batch): ("input", batch)}
        try:
            with torch.no_grad(), _Functions(self), _Operations(self):
                output = forward(batch)
            self.calls.append(_Call("return", [self._described(output)], 0, []))
        except Exception as error:
            self.calls.append(_Call("raise", [type(error)], 0, []))
        self._names.clear()

    def run(self, function: Any, args: Any, kwargs: Any, scripted: bool) -> Any:
        if self._nested:
            return function(*args, **kwargs)
        self._nested = True
        try:
            result = function(*args, **kwargs)
            self._note(name_of(function), leaves((args, kwargs)), result)
            # TorchScript reads sizes unseen.
            self.reads_size |= scripted
            return result
        finally:
            self._nested = False

    def repeats(self, single: "CallLog") -> bool:
        """Whether it does to each of its rows what `single` does to one."""

        def alike(one: _Call, many: _Call) -> bool:
            if one.signature != many.signature:
                return False
            factors = (1, self.rows) if _SHAPING.search(one.name) else (1,)
            # What is made from the batch has a part for each row.
            growths = (self.rows,) if one.given != many.given and "new" not in one.name else (1, self.rows)
            return _match(one.arguments, many.arguments, factors) and _match(one.made, many.made, growths)

        return len(single.calls) == len(self.calls) and all(map(alike, single.calls, self.calls))

    def _note(self, name: str, arguments: list[Any], result: Any) -> None:
        made = [each for each in leaves(result) if isinstance(each, torch.Tensor)]
        self.reads_size |= name in SIZES or isinstance(result, tuple | list)
        if name in SIZES | KINDS and not made:
            return
        if name in _CASTS and made:
            self._names[id(result)] = self._described(arguments[0]), result
            return
        given = next((each.numel() for each in arguments if isinstance(each, torch.Tensor)), 0)
        self.calls.append(_Call(name, [*map(self._described, arguments)], given, [t.numel() for t in made]))
        self._names |= {id(t): (f"result {place} of {len(self.calls)}", t) for place, t in enumerate(made)}

    def _described(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value if type(value) is int else None if type(value) is torch.dtype else repr(value)
        if id(value) in self._names:
            return self._names[id(value)][0]
        # A weight is known by some of its values, since its copy in float64 must pass for it.
        return repr(value.to_dense().flatten()[:: value.numel() // 16 + 1].tolist())


def _match(first: list[Any], second: list[Any], factors: tuple[int, ...]) -> bool:
    """Whether the second list is the first, with each whole number multiplied by one of the factors."""
    pairs = zip(first, second, strict=True)
    return all(b in [a * factor for factor in factors] if type(a) is int else a == b for a, b in pairs)


@dataclass(eq=False)
class _Functions(TorchFunctionMode):
    """Logs the calls of torch's Python functions."""

    log: CallLog

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.log.run(function, args, kwargs or {}, scripted=False)


class _Operations(DispatchMode):
    """Logs the ATen operations, which is all that TorchScript shows."""

    def __init__(self, log: CallLog) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._log.run(operation, args, kwargs or {}, scripted=True)


class BatchBehaviour:
    """What a module does with a `(1, features)` row: whether it `escapes` torch, and its `odd_sizes` of batch."""

    def __init__(self, module: torch.nn.Module, row: torch.Tensor) -> None:
        self.escapes, self._numbers = False, set[int]()
        # A thread has a profile function of its own, so the user's profiler is left alone.
        with ThreadPoolExecutor(1) as thread:
            self.single = thread.submit(self._profiled, module, row).result()
        sizes = sorted({3, *self._suspect_sizes(module)})
        # The first size that it treats otherwise, and those past it, which could take long to log.
        self.odd_sizes = tuple(dropwhile(lambda size: CallLog(module, row, size).repeats(self.single), sizes))

    def _profiled(self, forward: Forward, row: torch.Tensor) -> CallLog:
        def watched(batch: torch.Tensor) -> Any:
            sys.setprofile(self._watch)
            try:
                return forward(batch)
            finally:
                sys.setprofile(None)

        return CallLog(watched, row)

    def _watch(self, frame: FrameType, event: str, called: Any) -> None:
        if event not in ("call", "c_call"):
            return
        home = frame.f_globals.get("__name__") or ""
        if event == "c_call":
            self.escapes |= _UNSEEN.search(getattr(called, "__name__", "")) is not None
        elif home.startswith(_THREAD_POOLS):
            self.escapes = True
        elif home.partition(".")[0] not in _NOT_USERS:
            code, local = frame.f_code, frame.f_locals
            holders = [frame.f_globals, *(getattr(each, "__dict__", {}) for each in local.values())]
            named = [holder.get(name) for holder in holders for name in code.co_names]
            values = tree_leaves([code.co_consts, [*local.values()], named])
            self._numbers.update(value for value in values if type(value) is int)

    def _suspect_sizes(self, module: torch.nn.Module) -> Iterator[int]:
        """A large batch, and those on either side of the whole numbers that the module's code names."""
        calls = self.single.calls
        numbers = {2 * n for call in calls for n in call.arguments if type(n) is int and n > _CHECKED_ROWS}
        widest = max([1, *(size for call in calls for size in call.made)])
        if self.single.reads_size:
            yield from (2, max(_CHECKED_ROWS, min(_LARGE_BATCH, _LARGE_BATCH_VALUES // widest)))
            numbers |= self._numbers
            for part in module.modules():
                code = str(getattr(part, "graph", "")) if isinstance(part, torch.jit.ScriptModule) else ""
                numbers.update(map(int, re.findall(r"int = prim::Constant\[value=(\d+)\]", code)))
        for number in sorted(n for n in numbers if 1 < n < _MOST_BATCH_VALUES / widest)[-_MOST_NUMBERS:]:
            yield from (number, number + 1)

"""The interface of a device, and a kernel that has been compiled for one."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from llvmlite import binding, ir

from edcap_dist.engines.codegen.memory import MemoryLayout
from edcap_dist.engines.codegen.program import CodegenConfig, Program
from edcap_dist.engines.codegen.words import ByteLookup
from edcap_dist.graph import nodes
from edcap_dist.graph.folding import is_first_layer
from edcap_dist.graph.forests import Forest

# Takes the kernel's arguments: arrays on the device, and integers. The last is the number of tasks.
Launch = Callable[[Sequence[Any]], None]
# LLVM's context is shared by the process, and is not thread-safe.
_COMPILER_LOCK = threading.Lock()
_LIMITS = (
    "most_cells",
    "most_unsure",
    "most_table_entries",
    "most_boxes",
    "most_listed",
    "most_listed_indices",
)


class Device(ABC):
    """Hardware that compiles kernels, holds their arrays and launches them."""

    name: str
    arrays: ModuleType  # numpy or torch, for the operations that they spell alike
    place: str  # the `device=` of those operations
    # The most cells, and the most arithmetic, that one launch takes on.
    most_cells: int
    most_work: int
    most_unsure: int
    most_table_entries: int
    most_boxes: int
    # The most cells of a list, and the most of their indices.
    most_listed: int
    most_listed_indices: int
    # Of a task's stack: what a kernel is planned to stay within, by a rough count, and what it must never pass.
    most_stack_bytes: int
    stack_limit: int
    byte_lookup: ByteLookup | None = None

    @property
    def quantises(self) -> bool:
        """Whether it multiplies 16-bit whole numbers faster than floats."""
        return False

    @abstractmethod
    def config(self, bits: int, graph: nodes.Graph) -> CodegenConfig:
        """How to write this graph's kernel."""

    @abstractmethod
    def bounds_config(self, bits: int, graph: nodes.Graph) -> CodegenConfig:
        """How to write the kernel that bounds this graph, with a box in each lane."""

    @abstractmethod
    def segment(self, config: CodegenConfig, units: int, cells: int) -> int:
        """About how many of a launch's cells one task should take."""

    @abstractmethod
    def _compile(self, function: ir.Function) -> Launch: ...

    def compile(self, module: ir.Module) -> Launch:
        """The module's one kernel."""
        (function,) = (function for function in module.functions if not function.is_declaration)
        with _COMPILER_LOCK:
            return self._compile(function)

    @abstractmethod
    def to_host(self, array: Any) -> np.ndarray: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def packed(self, array: Any) -> Any:
        """The array without gaps, in C order."""

    def fit_to(self, share_of_memory: float) -> None:
        """Shrink the batches where there is less memory than the usual ones need."""
        share = min(1.0, max(share_of_memory, 1 / 64))
        for limit in _LIMITS:
            setattr(self, limit, max(1, int(share * getattr(self, limit))))

    def grouped(self, columns: Any) -> Any:
        """The columns, reordered so that those with the same last entry lie side by side."""
        return columns[:, columns[-1].argsort(stable=True)]

    def columns(self, array: Any, positions: Any) -> Any:
        return array[:, positions]

    def positions(self, truths: Any) -> Any:
        return self.arrays.where(truths)[0]

    def clock(self) -> float:
        return time.perf_counter()

    def queue(self) -> AbstractContextManager[object]:
        """Within this, a thread's operations do not wait for those of other threads."""
        return nullcontext()

    def finished(self, array: Any) -> Any:
        """The array, once other threads may read it."""
        return array

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> Any:
        return self.arrays.empty(shape, dtype=getattr(self.arrays, dtype), device=self.place)

    def zeros(self, shape: int | tuple[int, ...], dtype: str) -> Any:
        return self.arrays.zeros(shape, dtype=getattr(self.arrays, dtype), device=self.place)

    def upload(self, array: np.ndarray) -> Any:
        # A copy, since torch will not wrap the read-only arrays that Ray delivers.
        return self.arrays.asarray(np.array(array, order="C"), device=self.place)


class Workspace(threading.local):
    """Arrays that each thread keeps from one launch to the next, since fresh pages cost more than filling them."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str, Device], Any] = {}

    def array(self, name: str, size: int, device: Device, dtype: str = "int32") -> Any:
        if device.name != "cpu":
            return device.empty(size, dtype)  # torch keeps them, and knows which queue used them
        if len(self._kept.get((name, dtype, device), ())) < max(1, size):
            self._kept[name, dtype, device] = device.empty(size, dtype)
        return self._kept[name, dtype, device][:size]


@cache
def compiled_once(build: Callable[..., Program], device: Device, *settings: Hashable) -> Launch:
    """A kernel that serves every model. `build` is told whether it is for a GPU."""
    return device.compile(build(device.name == "cuda", *settings).module)


def widest_layer(graph: nodes.Graph) -> int:
    """Of the layers that are summed in registers, which the first is not."""
    layers = (node for node in graph.nodes if isinstance(node, nodes.Affine) and not is_first_layer(node))
    return max((layer.width for layer in layers), default=1)


def target_machine(triple: str, processor: str, features: str = "", **options: Any) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(processor, features, opt=2, **options)


def optimised(module: ir.Module, machine: binding.TargetMachine, fully: bool) -> binding.ModuleRef:
    """The module with its stack arrays in registers and, if `fully`, through LLVM's usual passes."""
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module))
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = binding.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager() if fully else binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, builder)
    return parsed


class Executable:
    """A compiled kernel, with the weights and arrays that it reads on the device."""

    def __init__(self, program: Program, layout: MemoryLayout, device: Device) -> None:
        self.launch, self._device = device.compile(program.module), device
        self.pool = device.upload(np.concatenate([*layout.pool, [0.0]]).astype(f"float{program.config.bits}"))
        self._arrays = [each if isinstance(each, Forest) else device.upload(each) for each in layout.arrays]
        self.forests = list(dict.fromkeys(each for each in layout.arrays if isinstance(each, Forest)))
        self._fixed_directory = None if self.forests else self._directory({})
        device.finished(self.pool)

    def directory(self, painted: Mapping[Forest, Any]) -> Any:
        """The address and the stride of each array."""
        return self._directory(painted) if self.forests else self._fixed_directory

    def _directory(self, painted: Mapping[Forest, Any]) -> Any:
        arrays = (painted[each] if isinstance(each, Forest) else each for each in self._arrays)
        entries = [(self._device.address(array), array.shape[-1]) for array in arrays]
        return self._device.upload(np.array([*entries, (0, 0)], np.int64))

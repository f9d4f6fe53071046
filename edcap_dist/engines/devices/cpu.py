"""Kernels as machine code for this processor, with a cell in each vector lane."""

import ctypes
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir

from edcap_dist.core.hardware import thread_seconds
from edcap_dist.engines.codegen.program import CodegenConfig
from edcap_dist.engines.codegen.words import ByteLookup
from edcap_dist.engines.devices.base import Device, Launch, optimised, target_machine, widest_layer
from edcap_dist.graph import members
from edcap_dist.graph.folding import is_painted
from edcap_dist.graph.forests import Forest
from edcap_dist.graph.nodes import Distances, Graph

_FIRST_LEVEL_CACHE = 24_000
_CACHE_LINE = 64
# A mask of the lanes fits in one integer.
_MOST_LANES = 64
_FEW_SUMS_OVER_POINTS = 6
# By the feature that brings it, the best first.
_BYTE_LOOKUPS = {
    "avx512bw": ByteLookup("llvm.x86.avx512.pshuf.b.512", 64),
    "avx2": ByteLookup("llvm.x86.avx2.pshuf.b", 32),
    "neon": ByteLookup("llvm.aarch64.neon.tbl1.v16i8", 16),
}


class Target(NamedTuple):
    triple: str
    processor: str
    features: dict[str, bool]

    def machine(self, **options: Any) -> binding.TargetMachine:
        features = ",".join(f"{'+' if present else '-'}{name}" for name, present in self.features.items())
        return target_machine(self.triple, self.processor, features, **options)


def this_processor(avx512: bool) -> Target:
    """Without `avx512`, one that has it is taken for one with AVX2 alone."""
    features = dict(binding.get_host_cpu_features())
    if not avx512:
        features |= {name: False for name in features if name.startswith(("avx512", "avx10", "amx", "evex"))}
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)


class Cpu(Device):
    name, arrays, place = "cpu", np, "cpu"
    most_cells = most_unsure = 1 << 22
    most_work = 1 << 33
    most_table_entries = 1 << 23
    most_boxes, most_stack_bytes = 1 << 14, 1 << 22
    most_listed, most_listed_indices = 1 << 17, 1 << 22
    stack_limit = 6 << 20  # of the 8 MB that a thread has

    def __init__(self, target: Target | None = None) -> None:
        self._target = target or this_processor(avx512=not os.environ.get("EDCAP_NO_AVX512"))
        self._features = self._target.features
        if sys.platform == "win32":  # where Python's threads have 2 MB
            self.most_stack_bytes, self.stack_limit = 1 << 20, 3 << 19
        lookups = (lookup for feature, lookup in _BYTE_LOOKUPS.items() if self._features.get(feature))
        self.byte_lookup = next(lookups, None)

    @property
    def quantises(self) -> bool:
        return all(self._features.get(name) for name in ("avx512vnni", "avx512bw", "avx512dq"))

    def config(self, bits: int, graph: Graph) -> CodegenConfig:
        avx512 = bool(self._features.get("avx512dq"))
        register_bits = 512 if avx512 else 256 if self._features.get("avx") else 128
        sums = 12 if self._features.get("sse2") and not avx512 else 24
        # Several registers a value hide the latency of each instruction, and share each weight's load.
        # Fewer suit the narrow layers behind a gate, or in float64.
        narrow = widest_layer(graph) <= 12 and (graph.gate is not None or bits == 64)
        registers = 4 if sums == 24 and not narrow else 2
        # A step of a walk through trees costs about the same however many lanes take it.
        walked = sum(node.work for node in graph.nodes if isinstance(node, Forest) and not is_painted(node))
        if 2 * walked > members.work(*graph.nodes):
            registers = min(_MOST_LANES * bits // register_bits, 8)
        lanes, accumulators = registers * register_bits // bits, max(1, sums // registers)
        # Writing steps out takes longer than it saves in float64, which mostly labels few cells, and for
        # many sums over points, which cannot share their instructions.
        many_sums = sum(isinstance(node, Distances) for node in graph.nodes) > _FEW_SUMS_OVER_POINTS
        unrolled = 16 if many_sums else 256 if bits == 32 else 64
        return CodegenConfig(
            False, bits, lanes, accumulators, unrolled, row_block=1, stripes=1, avx512=avx512
        )

    def bounds_config(self, bits: int, graph: Graph) -> CodegenConfig:
        # Forms are many to a unit, and loops over them run no slower and compile much sooner.
        config = self.config(bits, graph)
        return replace(config, unrolled=min(config.unrolled, 64))

    def segment(self, config: CodegenConfig, units: int, cells: int) -> int:
        # So many columns of a wide table would overflow the second-level cache.
        least = 256 if units <= 128 else config.lanes
        return max(least, _FIRST_LEVEL_CACHE // (max(1, units) * config.bits // 8))

    def _compile(self, kernel: ir.Function) -> Launch:
        machine = self._target.machine(jit=True)
        # The usual passes would hoist loads out of loops, only to spill them.
        jit = binding.create_mcjit_compiler(optimised(kernel.module, machine, fully=False), machine)
        jit.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(kernel.args))
        function = signature(jit.get_function_address(kernel.name))

        # The machine code lives as long as its JIT does.
        def launch(arguments: Sequence[Any], _jit: object = jit) -> None:
            function(*(value if isinstance(value, int) else value.ctypes.data for value in arguments))

        return launch

    def clock(self) -> float:
        # A short sample that another process interrupts must not pass for a slow kernel.
        return thread_seconds()

    def empty(self, shape: int | tuple[int, ...], dtype: str) -> Any:
        # A vector that straddles two cache lines loads at half the speed.
        size = (math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
        memory = np.empty(size + _CACHE_LINE, np.uint8)
        return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)

    def upload(self, array: np.ndarray) -> Any:
        aligned = self.empty(array.shape, array.dtype.str)
        aligned[...] = array
        return aligned

    def to_host(self, array: Any) -> np.ndarray:
        return array

    def grouped(self, columns: Any) -> Any:
        # Twice as fast: numpy sorts 16 bits by radix. Entries that differ only in their higher bits may mix.
        return columns.take(columns[-1].astype(np.int16).argsort(stable=True), axis=1)

    def columns(self, array: Any, positions: Any) -> Any:
        # Indexing would lay the result out by columns.
        return array.take(positions, axis=1)

    def packed(self, array: Any) -> Any:
        return np.ascontiguousarray(array)

    def address(self, array: Any) -> int:
        return array.ctypes.data


HOST = Cpu()

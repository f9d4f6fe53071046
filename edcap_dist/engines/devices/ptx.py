"""Kernels as PTX for NVIDIA GPUs. Writing them needs no GPU."""

from llvmlite import ir

from edcap_dist.engines.codegen.program import CodegenConfig
from edcap_dist.engines.devices.base import optimised, target_machine, widest_layer
from edcap_dist.graph import members
from edcap_dist.graph.nodes import Graph

# The oldest that CUDA 13 supports. The driver compiles PTX again for any card that is as new or newer.
_CAPABILITY = (7, 5)
# The driver sets a thread's stack aside for every thread that the card can hold: 270,000 on an H100.
_MOST_STACKED_UNITS = 2048
_REGISTERS_FOR_SUMS = 128
_WARP = 32


def config(bits: int, graph: Graph) -> CodegenConfig:
    """A thread labels several cells at once where its registers allow, so that they share each weight's load."""
    widest = widest_layer(graph)
    # Behind a gate, every lane of a warp waits for the few that pass.
    lanes = 1 if bits == 64 else 2 if graph.gate or widest > 32 else 4
    while lanes > 1 and lanes * members.working_units(graph) > _MOST_STACKED_UNITS:
        lanes //= 2
    accumulators = _REGISTERS_FOR_SUMS * 32 // (bits * lanes)
    row_block = _WARP if bits == 32 else 1
    return CodegenConfig(True, bits, lanes, accumulators, unrolled=800, row_block=row_block, stripes=1024)


def bounds_config(bits: int) -> CodegenConfig:
    """A box's forms take all of a thread's registers, and stay in them only if the layers are written out."""
    accumulators = _REGISTERS_FOR_SUMS * 32 // bits
    return CodegenConfig(True, bits, 1, accumulators, unrolled=2000, row_block=1, stripes=1024)


def assemble(module: ir.Module, capability: tuple[int, int] = _CAPABILITY) -> str:
    major, minor = min(capability, _CAPABILITY)
    machine = target_machine("nvptx64-nvidia-cuda", f"sm_{major}{minor}")
    return machine.emit_assembly(optimised(module, machine, fully=True))

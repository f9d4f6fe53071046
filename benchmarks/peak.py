"""The share of one core's float32 peak that the headline kernels reach, and where a painted forest's time goes.

python -m benchmarks.peak

Operations are counted as they run, by a copy of the kernel in which each block of instructions adds its own to a
counter. A multiply-add is two for each lane; a sum, product, quotient, root, power, minimum, maximum or comparison is
one. Work that a gate or a ReLU's zeros pass over is not counted, and nor is building the tables. The peak is that of
multiply-adds alone.
"""

import time
import timeit
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
from llvmlite import ir
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import minmax_scale
from sklearn.svm import SVC
from torch import nn

import edcap_dist as ed
from benchmarks import networks, side_by_side
from benchmarks.scan import SEEDS, make_case
from edcap_dist.core.box import Box, slab_shape
from edcap_dist.core.options import ScanOptions
from edcap_dist.engines.codegen import vectors
from edcap_dist.engines.codegen.program import I64, Program
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.compiled.engine import CompiledEngine
from edcap_dist.engines.devices import ptx
from edcap_dist.engines.devices.cpu import Cpu
from edcap_dist.engines.forests import painter
from edcap_dist.lowering.prepared import prepare

SINGLE = {"fadd", "fsub", "fmul", "fdiv", "fcmp", "maxnum", "minnum", "sqrt", "exp2", "scalef", "reduce"}
# Cells an axis in the H100's rows of docs/benchmarks.md.
GPU_CELLS = {"enae": 28, "mlp": 34, "rmaggnet": 24, "ensemble": 24}
GPU_SAMPLES, GPU_SAMPLE_CELLS = 300, 4096
REPEATS = 3


class Timing(Cpu):
    """Adds up each kernel's seconds. Wide layers stay in float32."""

    quantises = False

    def __init__(self):
        super().__init__()
        self.seconds = Counter()

    def _compile(self, kernel):
        launch, name = super()._compile(kernel), kernel.name

        def timed(arguments):
            began = time.thread_time()
            launch(arguments)
            self.seconds[name] += time.thread_time() - began

        return timed


class Counting(Timing):
    def __init__(self):
        super().__init__()
        self.operations = np.zeros(1, np.int64)

    def _compile(self, kernel):
        for block in kernel.blocks:
            count, builder = sum(map(operations_of, block.instructions)), ir.IRBuilder(block)
            builder.position_before(block.terminator)
            counter = builder.inttoptr(I64(self.operations.ctypes.data), I64.as_pointer())
            builder.store(builder.add(builder.load(counter), I64(count)), counter)
        return super()._compile(kernel)


class CountingAsGpu(Counting):
    """The GPU's kernel, run by the CPU."""

    def config(self, bits, graph):
        return replace(ptx.config(bits, graph), gpu=False)

    def segment(self, config, units, cells):
        return 2048


def operations_of(instruction):
    """Float32 ones."""
    words = set(instruction.callee.name.split(".") if instruction.opname == "call" else [instruction.opname])
    each = 2 if words & {"fmuladd", "fma"} else bool(words & SINGLE)
    if not each:
        return 0
    kind = instruction.operands[-1 if instruction.opname != "call" else 1].type
    return each * getattr(kind, "count", 1) * (getattr(kind, "element", kind) == ir.FloatType())


def one_instruction(program, name, x):
    if name == "rcp.approx":
        return program.builder.fdiv(program.real(1), x)
    return program.call("llvm.exp2.f32" if name == "ex2.approx" else "llvm.sqrt.f32", program.real, x)


def peak(graph):
    """Operations a second, in as many chains of multiply-adds as the registers hold."""
    device, steps = Timing(), 20_000_000
    config = device.config(32, graph)
    with Program.kernel("peak", config, [config.real], 1) as (program, (numbers, _), _):
        chains = [Vector.read(program, numbers, chain + 1) for chain in range(config.accumulators)]
        factor = Vector.read(program, numbers, 0)
        ends = program.reduce(steps, chains, lambda _, xs: [x.multiply_add(factor, factor) for x in xs], 8)
        program.builder.store(sum(ends[1:], ends[0]).total(), numbers)
    launch = device.compile(program.module)
    seconds = best_seconds(device, lambda: launch([np.full(64, 0.5, np.float32), 1]))["peak"]
    return 2 * steps * config.accumulators * config.lanes / seconds


def best_seconds(device, work):
    runs = []
    for _ in range(REPEATS):
        device.seconds = Counter()
        work()
        runs.append(device.seconds)
    return min(runs, key=Counter.total)


def labelling(prepared, device, boxes=None):
    """A function that labels the boxes or, by default, the whole grid."""
    engine = CompiledEngine(prepared.lowered.graph, prepared.lowered.features, prepared.labeller, device)
    # Only the float32 kernel is measured, so its near ties are left as they are.
    engine.settle = lambda *_: 0
    boxes = boxes or [box for box, _ in Box.whole(prepared.grid.shape).slabs(engine.batch_cells)]
    return lambda: [engine.label(box, keep_labels=False) for box in boxes]


def subject_of(model, grid):
    return prepare(model, grid, None, None, ScanOptions())[0]


def show_dense(data, X, y):
    enae, mlp = make_case("enae", data), make_case("mlp", data)
    subjects = {
        "EnAE": subject_of(enae.model, enae.grid(12)),
        "MLP 7-7-5-3-3": subject_of(mlp.model, mlp.grid(12)),
        "MLP 7-64-64-3, ReLU": subject_of(
            networks.trained([64, 64], nn.ReLU, X, y), ed.Grid.from_data(X, 10)
        ),
        "MLP 7-64-64-3, tanh": subject_of(
            networks.trained([64, 64], nn.Tanh, X, y), ed.Grid.from_data(X, 10)
        ),
        "RBF SVC": subject_of(SVC().fit(X, y), ed.Grid.from_data(X, 12)),
    }
    most = peak(subjects["MLP 7-64-64-3, tanh"].lowered.graph)
    print(f"One core's peak: {most / 1e9:.0f} billion operations a second. Models of {data}.\n")
    print(
        "| kernel | operations a cell | million cells a second | billion operations a second | of the peak |"
    )
    print("|---|---|---|---|---|")
    for name, prepared in subjects.items():
        timing, counting, cells = Timing(), Counting(), prepared.grid.cells
        seconds = best_seconds(timing, labelling(prepared, timing)).total()
        labelling(prepared, counting)()
        count = counting.operations[0]
        rates = f"{cells / seconds / 1e6:,.0f} | {count / seconds / 1e9:.0f} | {count / seconds / most:.0%}"
        print(f"| {name} | {count / cells:,.0f} | {rates} |", flush=True)


def show_forest(X, y):
    prepared, timing = (
        subject_of(RandomForestClassifier(random_state=0).fit(X, y), ed.Grid.from_data(X, 16)),
        Timing(),
    )
    with mock.patch.object(painter, "_HOST", timing):
        seconds = best_seconds(timing, labelling(prepared, timing))
    shares = ", ".join(f"{name} {each / seconds.total():.0%}" for name, each in seconds.most_common())
    rate, width = prepared.grid.cells / seconds.total(), prepared.lowered.graph.scores.width
    print(f"\nA forest of 100 trees: {rate / 1e6:,.0f} million cells a second. Time by kernel: {shares}.")
    swept = 4 * width * prepared.grid.cells / seconds["sweep_rows"]
    sums = np.ones(painter._CPU_SUMS, np.int32)
    filled = sums.nbytes / min(timeit.repeat(lambda: sums.fill(1), number=1, repeat=20))
    print(
        f"The sweep writes {swept / 1e9:.0f} GB of sums a second; merely filling their array, {filled / 1e9:.0f}."
    )


def show_gpu_counts(data):
    print("\nOperations a cell of the GPU's kernels, where a power, root or reciprocal is one instruction:")
    for kind, cells in GPU_CELLS.items():
        case, counting = make_case(kind, data), CountingAsGpu()
        prepared = subject_of(case.model, case.grid(cells))
        shape = slab_shape(prepared.grid.shape, GPU_SAMPLE_CELLS)
        starts = np.random.default_rng(0).integers(
            cells - np.array(shape) + 1, size=(GPU_SAMPLES, len(shape))
        )
        boxes = [Box(tuple(start.tolist()), tuple((start + shape).tolist())) for start in starts]
        with mock.patch.multiple(vectors, _has_special_functions=bool, _instruction=one_instruction):
            labelling(prepared, counting, boxes)()
        print(
            f"  {kind} at {cells}^7: {counting.operations[0] / sum(box.cells for box in boxes):,.0f}",
            flush=True,
        )


def main():
    data = "seeds" if SEEDS.is_dir() else "wine"
    X, y = side_by_side.load(data)
    show_dense(data, minmax_scale(X), y)
    show_forest(minmax_scale(X), y)
    show_gpu_counts(data)


if __name__ == "__main__":
    main()

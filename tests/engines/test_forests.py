import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edcap_dist.core.box import Box
from edcap_dist.engines.codegen.memory import Buffer, MemoryLayout, Operands
from edcap_dist.engines.codegen.program import I64, CodegenConfig, Program
from edcap_dist.engines.codegen.vectors import Vector
from edcap_dist.engines.compiled.engine import device_named
from edcap_dist.engines.devices import ptx
from edcap_dist.engines.devices.base import Executable
from edcap_dist.engines.forests import painter
from edcap_dist.engines.forests.indexing import fixed_point
from edcap_dist.engines.forests.kernels import build_sweep
from edcap_dist.engines.forests.painter import Painter
from edcap_dist.engines.forests.traversal import emit_forest_bounds, emit_forest_sums
from tests.random_forests import literal_bounds, random_features, random_forest

SHAPES = [(1,), (300,), (7, 1, 9), (40, 70), (5, 4, 3, 6, 5), (2,) * 12, (3, 2, 1, 4, 2, 3, 2, 2)]
CPU = device_named("cpu")


def random_box(rng, shape):
    ends = [sorted(rng.choice(length + 1, 2, replace=False).tolist()) for length in shape]
    return Box(
        *zip(
            *(pair if rng.random() < 0.5 else (0, n) for pair, n in zip(ends, shape, strict=True)),
            strict=True,
        )
    )


def assert_painted(brush, forest, features, box, first=0, device=CPU):
    expected = forest.evaluate(features.at(box.indices(np.arange(box.cells)))[:, first:])
    field, fixed = device.to_host(brush.paint(box)), fixed_point(forest)
    assert field.shape[1] >= box.cells + painter._SPARE
    assert np.all(abs(field[:, : box.cells].T / fixed.scale - expected) <= fixed.error + forest.error)
    assert np.all(fixed.error <= (0 if forest.grain else 1e-6))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_painting_gives_each_cell_its_sums_in_every_layout(shape, monkeypatch, device=CPU):
    rng = np.random.default_rng(len(shape))
    for split in range(len(shape) + 1):
        monkeypatch.setattr(painter, "cheapest_split", lambda *_, split=split: split)
        features, first = random_features(rng, shape), split % 3
        forest = random_forest(rng, features, boosted=split % 2, whole=rng.random() < 0.5, first=first)
        brush = Painter(forest, features, device)
        for box in (Box.whole(shape), random_box(rng, shape), random_box(rng, shape)):
            assert_painted(brush, forest, features, box, first, device)


def test_columns_may_fill_the_whole_word(monkeypatch):
    monkeypatch.setattr(painter, "cheapest_split", lambda *_: 0)
    rng, shape = np.random.default_rng(0), (2,) * 16
    features = random_features(rng, shape)
    forest = random_forest(rng, features, trees=3, depth=7)
    assert_painted(Painter(forest, features, CPU), forest, features, Box.whole(shape))


def test_trees_without_splits_are_painted():
    rng = np.random.default_rng(0)
    features = random_features(rng, (3, 4))
    forest = random_forest(rng, features, depth=0)
    assert_painted(Painter(forest, features, CPU), forest, features, Box.whole((3, 4)))


def test_a_box_with_too_many_patches_is_painted_in_parts(monkeypatch):
    monkeypatch.setattr(painter, "_RECORDS", 100)
    rng, shape = np.random.default_rng(0), (9, 8, 7, 6)
    features = random_features(rng, shape)
    forest = random_forest(rng, features, depth=8)
    assert_painted(Painter(forest, features, CPU), forest, features, Box.whole(shape))


def test_threads_share_a_painter_on_a_grid_of_many_axes():
    rng, shape = np.random.default_rng(0), (2,) * 70 + (3,) * 4
    features = random_features(rng, shape)
    forest = random_forest(rng, features, trees=30, depth=7, width=40, boosted=True)
    brush, boxes = Painter(forest, features, CPU), Box.whole(shape).slabs(3000)
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                lambda box: assert_painted(brush, forest, features, box), [next(boxes)[0] for _ in range(9)]
            )
        )


def bounds(program, forest, low, high, table):
    straddled = Buffer(program, forest.source.width)
    return emit_forest_bounds(program, forest, low.__getitem__, high.__getitem__, table, straddled)


def sums_and_doubts(program, forest, *ends_and_table):
    sums, doubtful = emit_forest_sums(program, forest, *ends_and_table)
    return sums, [doubtful.choose(1.0, 0.0)] * forest.width


def walking(forest, config, emit):
    """A kernel from `(2, features, lanes)` ends to `(2, width, lanes)` results, and what it needs on the device."""
    with Program.kernel("walk", config, [config.real] * 3 + [I64], 1) as (program, arguments, _):
        ends, results = (program.builder.bitcast(each, program.vector.as_pointer()) for each in arguments[:2])
        operands = Operands(program, MemoryLayout(), *arguments[2:4])
        low, high = (Buffer(program, width := forest.source.width), Buffer(program, width))
        for feature in range(width):
            low[feature], high[feature] = (
                Vector(program, program.load(ends, feature + at)) for at in (0, width)
            )
        for end, values in enumerate(emit(program, forest, low, high, operands.array)):
            for unit in range(forest.width):
                program.builder.store(values[unit].value, program.address(results, end * forest.width + unit))
    return program, operands.layout


@pytest.mark.parametrize(("bits", "lanes"), [(32, 64), (64, 4), (32, 1)])
@pytest.mark.parametrize("most_cuts", [1, 3])
def test_the_walks_agree_with_a_literal_one_in_each_lane(most_cuts, bits, lanes):
    rng = np.random.default_rng([most_cuts, bits, lanes])
    features = random_features(rng, (6, 5, 7))
    forest = random_forest(rng, features, 37, boosted=bits == 64, most_cuts=most_cuts)
    config, slack = (
        CodegenConfig(False, bits, lanes, 4, 256, 1, 1),
        forest.summing_error(2.0**-24 if bits == 32 else 2.0**-52),
    )
    kernels = [Executable(*walking(forest, config, emit), CPU) for emit in (bounds, sums_and_doubts)]
    for gaps in ([0.1], [0.1], [0, 0.3], [0, 0.3]):
        # In float32 some of these fall on either side of the cuts that lie 0.3 above a value.
        ends = [rng.choice(values, lanes) + rng.choice(gaps, (2, lanes)) for values in features.values]
        ends = CPU.upload(np.sort(ends, axis=1).swapaxes(0, 1).astype(f"float{bits}"))
        limits, walked = (CPU.empty((2, forest.width, lanes), ends.dtype.name) for _ in kernels)
        for kernel, results in zip(kernels, (limits, walked), strict=True):
            kernel.launch((ends, results, kernel.pool, kernel.directory({}), 1))
        for lane in range(lanes):
            low, high = ends[:, :, lane].astype(float)
            (least, greatest), (sums, near_ties) = literal_bounds(forest, low, high), walked[..., lane]
            assert np.all(abs(limits[..., lane] - (least, greatest)) <= slack)
            assert near_ties.all() or np.all(abs(sums - least) <= slack)
            assert near_ties.all() == (least != greatest).any()


@pytest.mark.parametrize(("kernel", "bits", "lanes"), [("sweep", 32, 1), ("walk", 32, 4), ("walk", 64, 1)])
def test_ptxas_accepts_the_gpu_kernels(kernel, bits, lanes, tmp_path):
    if shutil.which("ptxas") is None:
        pytest.skip("NVIDIA's ptxas is not installed")
    rng, config = np.random.default_rng(0), CodegenConfig(True, bits, lanes, 32, 800, 1, 1)
    forest = random_forest(rng, random_features(rng, (6, 5)))
    module = (
        build_sweep(True, lanes) if kernel == "sweep" else walking(forest, config, sums_and_doubts)[0].module
    )
    (tmp_path / "kernel.ptx").write_text(ptx.assemble(module))
    command = ["ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in report

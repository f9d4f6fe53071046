import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edcap_dist.box import Box
from edcap_dist.engines.compiled import ptx
from edcap_dist.engines.compiled.cpu import Cpu
from edcap_dist.engines.compiled.engine import device_named
from edcap_dist.engines.compiled.forests import layout, painter, sweep
from edcap_dist.engines.compiled.forests.indexed import fixed_point
from edcap_dist.engines.compiled.forests.painter import Painter
from edcap_dist.engines.compiled.forests.walk import emit_walk
from edcap_dist.engines.compiled.program import I32, Dialect, Program
from edcap_dist.engines.compiled.vectors import Vector
from tests.random_forests import literal_bounds, random_features, random_forest

SHAPES = [(1,), (300,), (7, 1, 9), (40, 70), (5, 4, 3, 6, 5), (2,) * 12, (3, 2, 1, 4, 2, 3, 2, 2)]


class ThreadsOnCpu(Cpu):
    """Runs the sweep as a GPU divides it, with a task for each column, though one after another."""

    name = "cuda"

    def compile(self, module):
        return super().compile(sweep.sweeping(gpu=False, lanes=1))


THREADS_ON_CPU = ThreadsOnCpu()


def random_box(rng, shape):
    ends = [sorted(rng.choice(length + 1, 2, replace=False).tolist()) for length in shape]
    return Box(
        *zip(
            *(pair if rng.random() < 0.5 else (0, n) for pair, n in zip(ends, shape, strict=True)),
            strict=True,
        )
    )


def assert_painted(brush, forest, features, box, first=0):
    expected = forest.evaluate(features.at(box.indices(np.arange(box.cells)))[:, first:])
    field, fixed = brush.paint(box), fixed_point(forest)
    assert field.shape[1] >= box.cells + painter.SPARE
    assert np.all(abs(field[:, : box.cells].T / fixed.scale - expected) <= fixed.error + forest.error)
    assert np.all(fixed.error <= (0 if forest.grain else 1e-6))


@pytest.mark.parametrize("device", [device_named("cpu"), THREADS_ON_CPU], ids=["cpu", "a task a column"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_painting_gives_each_cell_its_sums_in_every_layout(shape, device, monkeypatch):
    rng = np.random.default_rng(len(shape))
    for split in range(len(shape) + 1):
        monkeypatch.setattr(layout, "cheapest_split", lambda *_, split=split: split)
        features, first = random_features(rng, shape), split % 3
        forest = random_forest(rng, features, boosted=split % 2, whole=rng.random() < 0.5, first=first)
        brush = Painter(forest, features, device)
        for box in (Box.whole(shape), random_box(rng, shape), random_box(rng, shape)):
            assert_painted(brush, forest, features, box, first)


def test_columns_may_fill_the_whole_word(monkeypatch):
    monkeypatch.setattr(layout, "cheapest_split", lambda *_: 0)
    rng, shape = np.random.default_rng(0), (2,) * 16
    features = random_features(rng, shape)
    forest = random_forest(rng, features, trees=3, depth=7)
    assert_painted(Painter(forest, features, device_named("cpu")), forest, features, Box.whole(shape))


def test_trees_without_splits_are_painted():
    rng = np.random.default_rng(0)
    features = random_features(rng, (3, 4))
    forest = random_forest(rng, features, depth=0)
    assert_painted(Painter(forest, features, device_named("cpu")), forest, features, Box.whole((3, 4)))


def test_a_box_with_too_many_patches_is_painted_in_parts(monkeypatch):
    monkeypatch.setattr(painter, "_RECORDS", 100)
    rng, shape = np.random.default_rng(0), (9, 8, 7, 6)
    features = random_features(rng, shape)
    forest = random_forest(rng, features, depth=8)
    assert_painted(Painter(forest, features, device_named("cpu")), forest, features, Box.whole(shape))


def test_threads_share_a_painter_on_a_grid_of_many_axes():
    rng, shape = np.random.default_rng(0), (2,) * 70 + (3,) * 4
    features = random_features(rng, shape)
    forest = random_forest(rng, features, trees=30, depth=7, width=40, boosted=True)
    brush, boxes = Painter(forest, features, device_named("cpu")), Box.whole(shape).slabs(3000)
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                lambda box: assert_painted(brush, forest, features, box), [next(boxes)[0] for _ in range(9)]
            )
        )


def walking(forest, dialect):
    """A kernel from `(2, features, lanes)` ends to `(2, width, lanes)` sums, and the tables that it takes."""
    kinds, tables = [dialect.real] * 2 + [I32, I32] + [dialect.real] * 3, []
    with Program.kernel("walk", dialect, kinds, 1) as (program, arguments, _):

        def at(pointer, index):
            return program.address(program.builder.bitcast(pointer, program.vector.as_pointer()), index)

        def table(array):
            tables.append(np.ascontiguousarray(array))
            return arguments[1 + len(tables)]

        low, high = (
            lambda index, first=first: Vector(
                program, program.builder.load(at(arguments[0], index + first), align=4)
            )
            for first in (0, forest.source.width)
        )
        for end, sums in enumerate(emit_walk(program, forest, low, high, table)):
            for unit in range(forest.width):
                program.builder.store(sums[unit].value, at(arguments[1], end * forest.width + unit), align=4)
    return program.module, tables


@pytest.mark.parametrize(("bits", "lanes"), [(32, 32), (64, 4), (32, 1)])
@pytest.mark.parametrize("most_cuts", [1, 3])
def test_the_walk_bounds_each_lane_as_a_literal_walk_does(most_cuts, bits, lanes):
    rng = np.random.default_rng([most_cuts, bits, lanes])
    features = random_features(rng, (6, 5, 7))
    forest = random_forest(rng, features, boosted=bits == 64, most_cuts=most_cuts)
    module, tables = walking(forest, Dialect(False, bits, lanes, 4, 256, 1, 1))
    launch, slack = (
        device_named("cpu").compile(module),
        forest.summing_error(2.0**-24 if bits == 32 else 2.0**-52),
    )
    for _ in range(4):
        # In float32 these fall on either side of the cuts that lie 0.3 above a value.
        ends = [
            rng.choice(values, (2, lanes)) + rng.choice([0, 0.3], (2, lanes)) for values in features.values
        ]
        ends = np.ascontiguousarray(np.sort(ends, axis=1).swapaxes(0, 1), f"float{bits}")
        sums = np.empty((2, forest.width, lanes), ends.dtype)
        launch((ends, sums, *tables, 1))
        for lane in range(lanes):
            low, high = ends[:, :, lane].astype(float)
            assert np.all(abs(sums[..., lane] - literal_bounds(forest, low, high)) <= slack)


@pytest.mark.parametrize(("kernel", "bits", "lanes"), [("sweep", 32, 1), ("walk", 32, 4), ("walk", 64, 1)])
def test_ptxas_accepts_the_gpu_kernels(kernel, bits, lanes, tmp_path):
    if shutil.which("ptxas") is None:
        pytest.skip("NVIDIA's ptxas is not installed")
    rng, dialect = np.random.default_rng(0), Dialect(True, bits, lanes, 32, 800, 1, 1)
    forest = random_forest(rng, random_features(rng, (6, 5)))
    module = sweep.sweeping(True, lanes) if kernel == "sweep" else walking(forest, dialect)[0]
    (tmp_path / "kernel.ptx").write_text(ptx.assemble(module))
    command = ["ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in report

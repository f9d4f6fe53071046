"""Faults planted in each kind of kernel. The scan must notice, say so, and still give the model's own labels."""

import itertools
import pickle
from functools import partial

import cloudpickle
import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier

import edcap_dist as ed
from edcap_dist.engines import faults
from edcap_dist.engines.compiled import kernels, labelling
from edcap_dist.engines.compiled.engine import device_named
from edcap_dist.engines.devices.cpu import Cpu
from edcap_dist.engines.pruning import painting, prover
from edcap_dist.runtime.cluster import pool
from edcap_dist.scanning.worker import Worker
from tests import oracles
from tests.scanning.test_pruned_scans import counts
from tests.stores import stored_labels

pytestmark = pytest.mark.expects_kernel_faults

X, Y = load_iris(return_X_y=True)
X, CELLS = X[:, 1:], 48
POINTS = oracles.centres(list(zip(X.min(axis=0), X.max(axis=0), strict=True)), [CELLS] * 3)
MODEL = GaussianNB().fit(X, Y)


def forget_kernels():
    kernels.forget()
    painting._kernel.cache_clear()


@pytest.fixture(autouse=True)
def fresh_kernels():
    forget_kernels()
    yield
    forget_kernels()


def plant(patch, name, spoil):
    """Every CPU kernel of this name is launched through `spoil(launch, arguments)`."""
    compile_kernel = Cpu._compile

    def spoiled(device, function):
        launch = compile_kernel(device, function)
        return partial(spoil, launch) if function.name == name else launch

    patch.setattr(Cpu, "_compile", spoiled)


def is_dense_float32(arguments):
    return not isinstance(arguments.row_table, int) and arguments.pool.dtype == np.float32


def with_wrong_weights(applies, launch, arguments):
    """The kernel computes another model, with totals that add up and counts that are those of its labels."""
    if not isinstance(arguments.listed, int) and applies(arguments):
        arguments = arguments._replace(listed=arguments.listed // 2)
    elif applies(arguments) and isinstance(arguments.row_table, int):
        starts = arguments.boxes.copy()
        starts[0] //= 2
        arguments = arguments._replace(boxes=starts)
    elif applies(arguments):
        arguments = arguments._replace(row_table=device_named("cpu").upload(arguments.row_table * 0.8))
    launch(arguments)


def wrong_after(launches):
    number = itertools.count()
    return partial(with_wrong_weights, lambda given: is_dense_float32(given) and next(number) >= launches)


def assert_right(report, faulty, model=MODEL, store=None):
    expected = model.predict(POINTS) % 4  # -1 is "rejected".
    for each in (report, *([ed.open_scan(store)] if store else [])):
        assert counts(each) == np.bincount(expected, minlength=4).tolist()
        said = [note.split(" failed a check")[0] for note in each.notes if "failed a check" in note]
        assert said == [f"The {name}" for name in faulty]
    if store:
        np.testing.assert_array_equal(stored_labels(store), expected)


def test_kernels_that_do_nothing_give_way_to_the_model(monkeypatch, caplog):
    plant(monkeypatch, "label_cells", lambda launch, arguments: None)
    report = ed.scan(MODEL, X, Y, cells=CELLS)
    assert_right(report, ["float32 dense kernel on the CPU", "float64 dense kernel on the CPU"])
    assert report.engine == "black box (cpu)" and "do not add up" in caplog.text
    assert "failed a check" in str(report)


def test_a_wrong_float32_kernel_gives_way_to_float64_in_every_scan(monkeypatch, tmp_path):
    plant(monkeypatch, "label_cells", wrong_after(0))
    for store in (None, tmp_path / "s"):
        report = ed.scan(MODEL, X, Y, cells=CELLS, store=store)
        assert_right(report, ["float32 dense kernel on the CPU"], store=store)
        assert report.engine == "compiled (cpu)"


def test_a_kernel_that_miscounts_only_without_labels(monkeypatch):
    def miscount(launch, arguments):
        launch(arguments)
        if is_dense_float32(arguments) and isinstance(arguments.labels, int) and arguments.counts[1, 0]:
            arguments.counts[:2, 0] += [1, -1]

    plant(monkeypatch, "label_cells", miscount)
    assert_right(ed.scan(MODEL, X, Y, cells=CELLS), ["float32 dense kernel on the CPU"])


def test_a_kernel_that_rejects_all_of_a_small_region(monkeypatch):
    """Random cells would not show it, since the guard accepts few. The rows' cells do."""

    def reject_all(launch, arguments):
        launch(arguments)
        if is_dense_float32(arguments):
            arguments.counts[:3] = 0
            if not isinstance(arguments.labels, int):
                arguments.labels[:] = 3

    plant(monkeypatch, "label_cells", reject_all)
    guard, grid = ed.Guard(MODEL).fit(X, Y), ed.Grid([(-30, 40)] * 3, 200)
    report = ed.scan(guard, X, Y, grid=grid, prune=False)
    assert counts(report) == counts(ed.scan(guard, X, Y, grid=grid, engine="black-box", threads=1))
    assert 0 < grid.cells - report.rejected_cells < grid.cells / 1000
    assert "float32 dense kernel" in " ".join(report.notes)


@pytest.mark.parametrize("stored", [False, True])
def test_a_kernel_that_goes_wrong_later_has_its_shards_done_again(monkeypatch, tmp_path, stored):
    # A scan of milliseconds gets the checks of one that takes minutes.
    monkeypatch.setattr(faults, "_LEAST_CHECK_SECONDS", 0.0)
    monkeypatch.setattr(faults, "_SHARE_FOR_CHECKS", 2.0)
    plant(monkeypatch, "label_cells", wrong_after(80))
    run, shards, store = Worker.run, [], tmp_path / "s" if stored else None
    monkeypatch.setattr(Worker, "run", lambda *given: shards.append(given[1].box) or run(*given))
    report = ed.scan(MODEL, X, Y, cells=CELLS, store=store, shard_cells=CELLS * 12, threads=1)
    assert_right(report, ["float32 dense kernel on the CPU"], store=store)
    assert shards.count(shards[-report.shards]) == 2


def test_a_wrong_kernel_in_whole_numbers_gives_way_to_float32(monkeypatch):
    if not device_named("cpu").quantises:
        pytest.skip("this processor has no AVX-512 VNNI")
    monkeypatch.setattr(kernels, "_SECONDS_TO_COMPILE", 0.0)
    monkeypatch.setattr(kernels.KernelCosts, "beats", lambda *_: True)
    build = labelling.build

    def build_wrongly(spec, *others):
        for layer in spec.quantised.values():
            layer.weights[..., ::2] *= -1
        return build(spec, *others)

    monkeypatch.setattr(labelling, "build", build_wrongly)
    model = MLPClassifier((128, 128), "tanh", solver="lbfgs", max_iter=15, random_state=0)
    with pytest.warns(match="converge"):
        model.fit(X, Y)
    assert_right(ed.scan(model, X, Y, cells=CELLS), ["int16 dense kernel on the CPU"], model)


def test_a_wrong_list_kernel_does_not_change_an_estimate(monkeypatch):
    sound = ed.estimate(MODEL, X, Y, cells=1000, samples=300_000)
    forget_kernels()
    plant(monkeypatch, "label_cells", partial(with_wrong_weights, lambda _: True))
    report = ed.estimate(MODEL, X, Y, cells=1000, samples=300_000)
    assert counts(report) == counts(sound)
    assert all(f"float{bits} list kernel on the CPU" in " ".join(report.notes) for bits in (32, 64))


@pytest.mark.parametrize("share", [0.0, 0.8])
def test_a_prover_whose_boxes_are_too_small(monkeypatch, always_prune, share):
    emit_proof = prover.emit_proof

    def unsound(spec, operands, centres, radii, settled):
        return emit_proof(spec, operands, centres, lambda unit: radii(unit) * share, settled)

    monkeypatch.setattr(prover, "emit_proof", unsound)
    report = ed.scan(MODEL, X, Y, cells=CELLS)
    assert_right(report, ["float32 proving kernel on the CPU", "float64 proving kernel on the CPU"])
    assert report.engine == "compiled (cpu)"


def test_a_prover_that_does_nothing_in_float32_prunes_in_float64(monkeypatch, always_prune):
    plant(monkeypatch, "branch", lambda launch, given: given.pool.dtype == np.float32 or launch(given))
    report = ed.scan(MODEL, X, Y, cells=CELLS)
    assert_right(report, ["float32 proving kernel on the CPU"])
    assert report.engine == "compiled and pruned (cpu)"


def test_a_wrong_kernel_for_small_boxes(monkeypatch, always_prune):
    in_boxes = lambda given: isinstance(given.row_table, int) and isinstance(given.listed, int)  # noqa: E731
    plant(monkeypatch, "label_cells", partial(with_wrong_weights, in_boxes))
    report = ed.scan(MODEL, X, Y, cells=CELLS)
    assert_right(report, ["float32 box kernel on the CPU", "float64 box kernel on the CPU"])


def test_a_painter_that_misses_the_last_box(monkeypatch, always_prune, tmp_path):
    def miss_last(launch, arguments):
        fewer = np.ascontiguousarray(arguments[2][:, :-1])
        if fewer.size:
            launch([*arguments[:2], fewer, *arguments[3:-1], fewer.shape[1]])

    plant(monkeypatch, "paint", miss_last)
    report = ed.scan(MODEL, X, Y, cells=CELLS, store=tmp_path / "s")
    assert_right(report, ["integer painting kernel on the CPU"], store=tmp_path / "s")


def test_a_kernel_that_would_overflow_the_stack_is_never_launched(monkeypatch):
    monkeypatch.setattr(Cpu, "stack_limit", 100)
    plant(monkeypatch, "label_cells", lambda *_: pytest.fail("it was launched"))
    report = ed.scan(MODEL, X, Y, cells=CELLS)
    assert_right(report, ["float32 dense kernel on the CPU", "float64 dense kernel on the CPU"])


def test_wrong_gates_before_a_black_box(monkeypatch):
    class Opaque(GaussianNB):
        def predict(self, X):
            return super().predict(X)

    plant(monkeypatch, "label_cells", wrong_after(0))
    guard = ed.Guard(Opaque().fit(X, Y)).fit(X, Y)
    assert_right(ed.scan(guard, X, Y, cells=CELLS), ["float32 dense kernel on the CPU"], guard)


def test_wrong_gpu_kernels_give_way_to_the_cpu(emulator):
    emulator.patch_ptx("label_cells", lambda ptx: ptx.replace("add.rn.f", "sub.rn.f"))
    report = ed.scan(MODEL, X, Y, cells=CELLS, device="cuda")
    assert_right(report, ["float32 dense kernel on the GPU", "float64 dense kernel on the GPU"])
    assert report.engine == "compiled (cpu)"


def test_a_gpu_prover_that_does_nothing(emulator, always_prune):
    emulator.patch_ptx("branch", lambda ptx: ptx.replace("\tld.param", "\tret;\n\tld.param", 1))
    report = ed.scan(MODEL, X, Y, cells=CELLS, device="cuda")
    assert_right(report, ["float32 proving kernel on the GPU", "float64 proving kernel on the GPU"])
    assert report.engine == "compiled (cuda)"


def load_on_bad_hardware(pickled):
    if Cpu._compile.__name__ == "_compile":
        plant(pytest.MonkeyPatch(), "label_cells", wrong_after(0))
    return pickle.loads(pickled)


def test_a_fault_on_rays_actors_reaches_the_report(monkeypatch, cluster, tmp_path):
    class Parcel:
        def __init__(self, prepared):
            self.__reduce_ex__ = lambda _: (load_on_bad_hardware, (cloudpickle.dumps(prepared),))

    class Pickler:
        dumps = staticmethod(lambda prepared: cloudpickle.dumps(Parcel(prepared)))

    monkeypatch.setattr(pool, "cloudpickle", Pickler)
    report = ed.scan(MODEL, X, Y, cells=CELLS, cluster=cluster, store=tmp_path / "s")
    assert_right(report, ["float32 dense kernel on the CPU"], store=tmp_path / "s")


def test_totals_that_contradict_the_rows_are_an_error():
    def answers_only_small_batches(points):
        return MODEL.predict(points) * (len(points) <= 1024)

    with pytest.raises(ed.RunError, match="totals are impossible: 0 cells have the label 1"):
        ed.scan(answers_only_small_batches, X, Y, cells=CELLS, shard_cells=CELLS**3)

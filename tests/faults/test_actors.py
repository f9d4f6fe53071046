"""Scans on a real private Ray with two actors, which the tests make fail."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_info

import edcap_dist as ed
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import prepare
from edcap_dist.runtime.backend import Backend
from edcap_dist.runtime.cluster import dispatch, spare
from edcap_dist.runtime.cluster.pool import ActorPool
from edcap_dist.scanning.worker import labelling
from tests import oracles
from tests.faults.held import GRID, Held, assert_undisturbed, first_time, is_actor, stripes
from tests.processes import command_line, wait_for


def on_actors(act, above=0.5):
    """The stripes model, which also acts when an actor labels cells past this point of the first axis.

    At 0, it acts as the actor loads.
    """

    def model(points):
        if points[:, 0].min() > above and is_actor("run" if above else "load"):
            act()
        return stripes(points)

    return model


@pytest.fixture
def held_scan(cluster, tmp_path):
    """A scan under way in another thread, with both actors held. The test must leave its results undisturbed."""
    model = Held(tmp_path)
    with ThreadPoolExecutor() as pool:
        scan = pool.submit(ed.scan, model, grid=GRID, store=tmp_path / "s", cluster=cluster, shard_cells=2000)
        try:
            wait_for(lambda: len(model.actors()) == 2 or (scan.done() and scan.result()))
            yield model, scan
        finally:
            model.let_go()
    assert_undisturbed(scan.result().per_class.region_cells, tmp_path / "s")


def test_a_killed_actor_is_replaced_and_an_idle_one_released(held_scan, monkeypatch):
    monkeypatch.setattr(dispatch, "IDLE_SECONDS", 0.1)
    model, scan = held_scan
    killed, busy = model.actors()
    os.kill(killed[1], signal.SIGKILL)
    [replacement] = wait_for(lambda: set(model.actors()) - {killed, busy})
    model.let_go(replacement)
    wait_for(lambda: not psutil.pid_exists(replacement[1]))
    assert psutil.pid_exists(busy[1]) and not scan.done()


def test_a_silent_actor_is_given_up_on_and_its_late_write_changes_nothing(cluster, tmp_path, monkeypatch):
    """Ray's kill never reaches this actor, which wakes after the others have done its work, with wrong labels."""
    store, unreachable, dismiss = tmp_path / "s", [], ActorPool.dismiss

    def model(points):
        if points[:, 0].min() > 0.5 and is_actor() and first_time(tmp_path / "hung"):
            wait_for((tmp_path / "woken").exists)
            return np.zeros(len(points), int)
        return stripes(points)

    def lose_touch(pool, actor):
        if actor.tasks:
            unreachable.append(actor.handle)
            del pool.actors[actor]
        else:
            dismiss(pool, actor)

    monkeypatch.setattr(ActorPool, "dismiss", lose_touch)
    monkeypatch.setattr(dispatch, "SILENT_SECONDS", 2)
    report = ed.scan(model, grid=GRID, store=store, cluster=cluster, shard_cells=2000)
    (tmp_path / "woken").touch()
    # Its calls run in order, so this one is answered after the write.
    assert [handle.__ray_ready__.remote().future().result() for handle in unreachable] and unreachable.pop()
    assert_undisturbed(report.per_class.region_cells, store)


def test_actors_continue_a_scan_begun_in_process_through_passing_errors(cluster, tmp_path):
    class Model:
        scratch = None

        def __call__(self, points):
            self.scratch[0] += 1  # Ray would make this array read-only.
            if (
                points[:, 0].min() > 0.5
                and not is_actor()
                and (tmp_path / "s/labels").exists()
                and not first_time(tmp_path / "begun")
                and first_time(tmp_path / "a")
            ):
                raise KeyboardInterrupt
            if points[:, 0].min() > 0.9 and is_actor() and any(first_time(tmp_path / name) for name in "bcd"):
                raise OSError("for now")
            return stripes(points)

    (model := Model()).scratch = np.zeros(1000)
    with pytest.raises(KeyboardInterrupt):
        ed.scan(model, grid=GRID, store=tmp_path / "s", shard_cells=2000)
    assert ed.open_scan(tmp_path / "s").scanned_cells > 0
    report = ed.scan(model, grid=GRID, store=tmp_path / "s", cluster=cluster)
    assert_undisturbed(report.per_class.region_cells, tmp_path / "s")
    assert (tmp_path / "d").exists()


@pytest.mark.parametrize(
    ("act", "above", "attempts", "message"),
    [
        (lambda: 1 / 0, 0.95, 4, "A shard failed 4 times. The model raised ZeroDivisionError"),
        (lambda: sys.exit(1), 0.95, 2, "A shard failed 2 times. .*(died|SystemExit)"),
        (lambda: os._exit(1), 0, 2, "died 2 times as they started"),
    ],
    ids=["raises", "exits", "crashes at the start"],
)
def test_work_that_always_fails_stops_the_scan(act, above, attempts, message, cluster, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_ATTEMPTS", attempts)
    with pytest.raises(ed.RunError, match=message):
        ed.scan(on_actors(act, above), grid=GRID, cluster=ed.Cluster("local", 1), shard_cells=2000)


def test_a_replacement_must_prove_that_it_sees_the_store(cluster, tmp_path, monkeypatch):
    """It is sent a token that it cannot find, as on a node with a disk of its own."""
    admit = ActorPool.admit

    def admit_to_another_disk(pool, actor, labels):
        if (tmp_path / "died").exists():
            monkeypatch.setattr(
                type(labels), "with_fresh_token", lambda mine: replace(mine, token="elsewhere")
            )
        admit(pool, actor, labels)

    monkeypatch.setattr(ActorPool, "admit", admit_to_another_disk)
    model = on_actors(lambda: first_time(tmp_path / "died") and os._exit(1))
    with pytest.raises(ed.RunError, match=r"On node .* storage that all nodes share"):
        ed.scan(model, grid=GRID, store=tmp_path / "s", cluster=ed.Cluster("local", 1), shard_cells=2000)
    assert set(oracles.stored_labels(tmp_path / "s")[GRID.cells // 2 :]) == {255}


def test_the_models_of_one_call_share_their_actors_and_then_free_them(cluster):
    def ask(worker):
        return os.getpid(), worker.engine.label_cells(np.zeros((1, 3), int)).item()

    answers, options = [], ScanOptions(classes=[0, 1, 2])
    with Backend(ed.Cluster("local", 1)) as backend:
        for label in range(3):
            prepared, _ = prepare(lambda x, label=label: np.full(len(x), label), GRID, None, None, options)
            with backend.executor(labelling(prepared, options, 1)) as executor:
                answers += executor.map([ask])
    process = answers[0][0]
    assert answers == [(process, label) for label in range(3)]
    wait_for(lambda: not psutil.pid_exists(process))


def test_an_actors_threads_start_no_more_in_a_black_boxs_libraries(cluster):
    def ask(*_):
        return {(pool["user_api"], pool["num_threads"]) for pool in threadpool_info()}

    options = ScanOptions(engine="black-box", threads=2)
    prepared, _ = prepare(KNeighborsClassifier(1).fit(np.eye(3), [0, 1, 2]), GRID, None, None, options)
    with (
        Backend(ed.Cluster("local", 1)) as backend,
        backend.executor(labelling(prepared, options, 1)) as executor,
    ):
        assert set().union(*executor.map([ask] * 20)) == {("blas", 1), ("openmp", 1)}


def test_resources_that_never_come_end_at_the_deadline(cluster):
    with pytest.raises(ed.RunError, match="No Ray actor was ready within 1 s"):
        ed.scan(stripes, grid=GRID, threads=4096, cluster=ed.Cluster("auto", start_timeout=1))


def test_a_model_that_cannot_travel_is_named(cluster):
    lock = threading.Lock()
    with pytest.raises(ed.InputError, match="cannot be sent"):
        ed.scan(lambda x: lock and stripes(x), grid=GRID, cluster=cluster)


def test_actors_serve_the_next_compiled_scan_and_then_leave(cluster, monkeypatch):
    def actors():
        children = psutil.Process().children(recursive=True)
        return {each for each in children if command_line(each).startswith("ray::WorkerActor")}

    wait_for(lambda: spare.dismiss() or not actors())
    model, grid = RidgeClassifier().fit(np.eye(3), [0, 1, 2]), ed.Grid([(0, 1)] * 3, 20)
    expected = ed.scan(model, grid=grid).per_class
    assert ed.scan(model, grid=grid, cluster=cluster).per_class.equals(expected)
    first = actors()
    assert first
    monkeypatch.setattr(spare, "_KEPT_SECONDS", 3)
    assert ed.scan(model, grid=grid, cluster=cluster).per_class.equals(expected)
    assert all(each.is_running() for each in first)
    wait_for(lambda: not actors())

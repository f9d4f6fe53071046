"""Ray Train on a real private Ray with two workers."""

import signal

import numpy as np
import psutil
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn

import edcap_dist as ed
from edcap_dist.classifiers.members.tensor_file import read_tensors
from edcap_dist.runtime.cluster import training
from tests.processes import command_line

X, Y = load_wine(return_X_y=True)
# Long enough for progress to be reported between a checkpoint and the end.
LONG = {"epochs": 4000, "activation": "tanh"}


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    train_share = training._train_share

    def saving_often(config):
        from edcap_dist.classifiers.members import trainer

        trainer._SECONDS_BETWEEN_SAVES = 0.2
        train_share(config)

    monkeypatch.setattr(training, "_train_share", saving_often)


def workers():
    """The Ray Train workers of the Ray that this process started."""
    children = psutil.Process().children(recursive=True)
    return [process for process in children if command_line(process).startswith("ray::RayTrainWorker")]


def assert_same_members(model, other):
    np.testing.assert_allclose(model.member_outputs(X), other.member_outputs(X), atol=1e-3)


class Watcher:
    """Records progress, and acts once, as soon as every member has a checkpoint."""

    def __init__(self, folder, members, action):
        self.folder, self.members, self.action = folder, members, action
        self.saved_epochs, self.later = None, []

    def __call__(self, done, total):
        if self.saved_epochs is not None:
            self.later.append(done)
        elif len(files := list(self.folder.rglob("member-*"))) == self.members:
            self.saved_epochs = sum(read_tensors(file)[0]["epoch"] for file in files)
            assert self.saved_epochs < total
            self.action()


def test_a_killed_worker_costs_only_the_time_since_its_checkpoint(cluster, frequent_checkpoints, tmp_path):
    killed, settings = [], LONG | {"n_members": 5, "dropout": 0.2, "validation_fraction": 0.2}

    def kill():
        killed.extend(workers())
        killed[0].kill()

    watcher = Watcher(tmp_path, 5, kill)
    model = ed.Ensemble(**settings).fit(X, Y, cluster=cluster, checkpoints=tmp_path, progress=watcher)
    assert len(killed) == 2
    assert min(watcher.later) >= watcher.saved_epochs
    assert watcher.later[-1] == 5 * LONG["epochs"]
    assert_same_members(model, ed.Ensemble(**settings).fit(X, Y))


def test_an_interrupt_frees_the_workers_and_this_process_can_continue(
    cluster, frequent_checkpoints, tmp_path
):
    handler = signal.getsignal(signal.SIGINT)
    interrupt = Watcher(tmp_path, 16, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ed.RMAggNet(**LONG).fit(X, Y, cluster=cluster, checkpoints=tmp_path, progress=interrupt)
    assert signal.getsignal(signal.SIGINT) is handler
    assert not psutil.wait_procs(workers(), timeout=10)[1]

    seen = []
    resumed = ed.RMAggNet(**LONG).fit(X, Y, checkpoints=tmp_path, progress=lambda done, _: seen.append(done))
    assert interrupt.saved_epochs <= seen[15] < 16 * LONG["epochs"]
    # With nothing left to train, no Ray is asked for.
    assert_same_members(
        resumed, ed.RMAggNet(**LONG).fit(X, Y, cluster=ed.Cluster("local", 9), checkpoints=tmp_path)
    )


def test_a_diverged_member_is_reported_as_it_is_in_this_process(cluster):
    with pytest.raises(ed.RunError, match=r"^Member \d diverged"):
        ed.Ensemble(n_members=1, learning_rate=1e30).fit(X, Y, cluster=cluster)


def test_a_module_that_always_fails_gives_its_error(cluster, monkeypatch):
    class Broken(nn.Linear):
        def forward(self, rows):
            if "RayTrainWorker" in " ".join(psutil.Process().cmdline()):
                raise OSError("only works at home")
            return super().forward(rows)

    monkeypatch.setattr(training, "_RESTARTS", 0)
    with pytest.raises(ed.RunError, match=r"(?s)failed 1 times.*only works at home"):
        ed.CCAT(network=Broken(13, 3)).fit(X, Y, cluster=cluster)


def test_workers_that_never_come_are_an_error(cluster):
    too_many = ed.Cluster("local", workers=psutil.cpu_count() + 2, start_timeout=1)
    with pytest.raises(ed.RunError, match="did not start within 1 s"):
        ed.Ensemble(n_members=too_many.workers).fit(X, Y, cluster=too_many)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_this_machine_lacks_is_not_waited_for(cluster):
    with pytest.raises(ed.InputError, match="no GPU on this machine"):
        ed.Ensemble(device="cuda").fit(X, Y, cluster=cluster)

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn

import edcap_dist as ed
from edcap_dist.classifiers.members import trainer
from edcap_dist.classifiers.members.checkpoints import CheckpointStore, folder_for
from edcap_dist.classifiers.members.member_batch import Batches
from edcap_dist.classifiers.members.plan import Adversary, Architecture, Member, Training
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.store.locations import store_path

X, Y = load_wine(return_X_y=True)
INPUTS = ((X - X.min(0)) / np.ptp(X, axis=0)).astype(np.float32)
DENSE = Architecture("dense", (13,), 3, (6,), "tanh")


def module(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, outputs))


def plan(network=DENSE, members=4, **changes):
    same = (Member(network, (0, 1, 2)),) * members if isinstance(members, int) else members
    base = Training(INPUTS, Y, np.zeros(len(Y), bool), same, "cross_entropy", 40, 32, 0.01, "cosine", seed=0)
    return replace(base, **changes)


def train(training, shares=None, keeper=None):
    keeper, everyone = keeper or CheckpointStore(None), range(len(training.members))
    for share in shares or [everyone]:
        trainer.train_members(training, share, keeper, "cpu", resumable=True)
    return [keeper.load(index) for index in everyone]


def assert_same(first, second):
    for one, other in zip(first, second, strict=True):
        assert one.best_epoch == other.best_epoch
        for name, weights in one.best_weights.items():
            np.testing.assert_allclose(weights, other.best_weights[name], atol=1e-4)


PLANS = {
    "dense": plan(),
    "dropout-validated": plan(replace(DENSE, dropout=0.3), held_out=np.arange(len(Y)) % 5 == 0),
    "module": plan(Architecture(module, (13,), 3), members=2),
    "contrast": plan(
        members=tuple(Member(replace(DENSE, outputs=13), None, n % 3, blur=n / 9) for n in range(4)),
        loss="contrast",
    ),
    "adversarial": plan(members=1, loss="calibrated", adversary=Adversary(0.1, 2, 0.03)),
}


@pytest.mark.parametrize("loss", ["reconstruction", "bit", "cross_entropy"])
def test_a_stack_trains_as_torch_trains_each_member_alone(loss):
    network = replace(DENSE, outputs={"reconstruction": 13, "bit": 1, "cross_entropy": 3}[loss])
    members = (Member(network, (0, 1, 1)), Member(network, (1, 0, 1), only_class=2))
    training = plan(members=members, loss=loss, batch_size=len(Y), decay="none")
    starts = train(replace(training, learning_rate=0.0, epochs=1))
    for member, start, end in zip(members, starts, train(training), strict=True):
        alone = nn.Sequential(nn.Linear(13, 6), nn.Tanh(), nn.Linear(6, network.outputs))
        names = ["weights0", "bias0", "weights1", "bias1"]
        for parameter, name in zip(alone.parameters(), names, strict=True):
            parameter.data = torch.tensor(start.best_weights[name]).view_as(parameter)
        rows = slice(None) if member.only_class is None else member.only_class == Y
        x, wanted = torch.tensor(INPUTS[rows]), torch.tensor(member.targets)[Y[rows]]
        optimiser = torch.optim.Adam(alone.parameters(), 0.01)
        for _ in range(training.epochs):
            optimiser.zero_grad()
            if loss == "reconstruction":
                torch.linalg.norm(alone(x) - x, dim=1).mean().backward()
            elif loss == "bit":
                (alone(x)[:, 0].sigmoid() - wanted).square().mean().backward()
            else:
                nn.functional.cross_entropy(alone(x), wanted).backward()
            optimiser.step()
        for parameter, name in zip(alone.parameters(), names, strict=True):
            np.testing.assert_allclose(end.best_weights[name].ravel(), parameter.data.ravel(), atol=1e-4)


def test_an_epoch_shows_a_member_all_its_training_rows_and_no_others():
    held_out = np.arange(len(Y)) % 4 == 0
    training = plan(members=(Member(DENSE, (0, 1, 2)), Member(DENSE, (2, 1, 0), 2)), held_out=held_out)
    batches = Batches(training, [0, 1], torch.arange(len(Y))[:, None])
    batches.shuffle([torch.Generator(), torch.Generator()])
    inputs, targets, _ = zip(*(batches.next() for _ in range(training.steps_per_epoch)), strict=True)
    rows, targets = torch.cat(inputs, 1)[..., 0].numpy(), torch.cat(targets, 1).numpy()
    assert set(rows[0]) == set(np.flatnonzero(~held_out))
    assert set(rows[1]) == set(np.flatnonzero(~held_out & (Y == 2)))
    np.testing.assert_array_equal(targets, [Y[rows[0]], 2 - Y[rows[1]]])


@pytest.mark.parametrize("name", ["dense", "dropout-validated", "module", "contrast"])
def test_members_do_not_depend_on_how_they_are_shared_out(name):
    training = PLANS[name]
    together, everyone = train(training), range(len(training.members))
    assert_same(together, train(training, [everyone[1::2], everyone[::2]]))
    assert together[0].best_loss != together[1].best_loss


@pytest.mark.parametrize("name", PLANS)
def test_an_interrupted_training_ends_with_the_same_members(name, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(trainer, "_LARGEST_SHARE_OF_TIME_SAVING", np.inf)
    training, seen = PLANS[name], []

    def interrupt(done):
        if done > 0.6 * training.member_epochs:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(training, keeper=CheckpointStore(store_path(tmp_path), interrupt))
    resumed = train(training, keeper=CheckpointStore(store_path(tmp_path), seen.append))
    assert 0.6 * training.member_epochs < seen[len(training.members) - 1] < training.member_epochs
    assert_same(resumed, train(training))


def test_only_a_member_with_a_damaged_checkpoint_is_trained_again(tmp_path):
    first, seen = train(plan(), keeper=CheckpointStore(store_path(tmp_path))), []
    damaged = tmp_path / "member-2.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x01")
    assert_same(first, train(plan(), keeper=CheckpointStore(store_path(tmp_path), seen.append)))
    assert seen[:4] == [40, 80, 80, 120]


def test_any_change_of_data_or_settings_gets_other_checkpoints(tmp_path):
    class Doubled(nn.Linear):
        def forward(self, rows):
            return 2 * super().forward(rows)

    Doubled.__name__ = "Linear"  # Prints as the plain layer does.
    nudged = INPUTS.copy()
    nudged[100, 5] += 1e-6
    changes = [{"inputs": nudged}, {"labels": Y[::-1]}, {"held_out": Y == 0}, {"seed": 1}, {"epochs": 41}]
    changes += [
        {"batch_size": 33},
        {"learning_rate": 0.02},
        {"decay": "none"},
        {"loss": "bit"},
        {"members": 5},
    ]
    changes += [{"network": replace(DENSE, activation="relu")}, {"adversary": Adversary(1, 1, 1)}, {}]
    changes += [
        {"network": Architecture(kind, (13,), 3)} for kind in (module, nn.Linear(13, 3), Doubled(13, 3))
    ]
    folders = [folder_for(plan(**change), tmp_path) for change in changes]
    assert len(set(folders)) == len(changes)
    assert folder_for(plan(Architecture(nn.Linear(13, 3), (13,), 3)), tmp_path) == folders[-2]


def test_the_checkpoint_with_the_lowest_validation_loss_is_kept():
    noise, held_out = np.random.default_rng(0).integers(3, size=len(Y)), np.arange(len(Y)) % 3 == 0
    training = plan(
        replace(DENSE, hidden=(64,), activation="relu"), 1, labels=noise, held_out=held_out, epochs=300
    )
    [kept] = train(training)
    weights = kept.best_weights
    logits = weights["weights1"] @ np.maximum(weights["weights0"] @ INPUTS[held_out].T + weights["bias0"], 0)
    loss = nn.functional.cross_entropy(
        torch.tensor(logits + weights["bias1"]).T, torch.tensor(noise[held_out])
    )
    assert kept.best_epoch < 100  # Random labels can only be learnt by heart.
    assert kept.best_loss == pytest.approx(loss.item(), rel=1e-5)


def test_a_diverged_member_is_an_error():
    with pytest.raises(RunError, match=r"Member 0 diverged.*learning_rate below 1e\+30"):
        train(plan(replace(DENSE, activation="relu"), learning_rate=1e30))


@pytest.mark.parametrize("name", PLANS)
def test_the_callers_random_state_and_torch_settings_are_left_alone(name):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, np.random.get_state()[2], torch.get_num_threads(), torch.is_grad_enabled()

    with torch.inference_mode():
        before = state()
        train(replace(PLANS[name], epochs=2))
        assert state() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_an_error():
    with pytest.raises(InputError, match="no CUDA device"):
        trainer.train_members(plan(), [0], CheckpointStore(None), "cuda", resumable=False)


def test_checkpoint_folders_keep_the_names_that_earlier_versions_gave_them(tmp_path):
    rows = np.arange(12.0).reshape(6, 2)
    ed.CCAT(epochs=1, attack_steps=1).fit(rows, [0, 1] * 3, checkpoints=tmp_path)
    assert [folder.name for folder in tmp_path.iterdir()] == ["5ae72c10b086df07c1516510"]

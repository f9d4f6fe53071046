"""A torch module is compiled only if neither its values nor its batch's size can change what it does."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import edcap_dist as ed
from edcap_dist.core.options import ScanOptions
from edcap_dist.lowering.prepared import prepare
from tests import oracles
from tests.lowering.test_pytorch import BOUNDS, CELLS, GRID, Custom

pytestmark = pytest.mark.filterwarnings("ignore")
POINTS = torch.tensor(oracles.centres(BOUNDS, CELLS), dtype=torch.float32)
LIMIT = 2500


def prepared_for(module):
    return prepare(module, GRID, None, None, ScanOptions())[0]


def seeded(forward):
    torch.manual_seed(1)
    return Custom(forward)


def plain(m, x):
    return m.c(m.a(x).relu())


def rare(values):
    """1 at a few cells, and 0 at every point that a trace starts from."""
    values = np.asarray(values)
    return torch.tensor((values[:, :1] > 3.5) & (values[:, 1:2] < -3.5) & (values[:, 2:] > 3.5))


def caught(read):
    def found(x):
        with contextlib.suppress(BaseException):
            return read(x)
        return torch.zeros(len(x), 3)

    return found


def in_a_thread(x):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(x.tolist).result()


READERS = {
    "DLPack capsule": lambda x: from_dlpack(to_dlpack(x)),
    "DLPack protocol": np.from_dlpack,
    "caught numpy": caught(lambda x: x.numpy()),
    "caught operation": caught(lambda x: (x * 100).round() / 100),
    "caught item": caught(lambda x: [[each.item() for each in row] for row in x]),
    "storage": lambda x: x.new_empty(0).set_(x.untyped_storage().clone()).view(-1, 3),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "text": lambda x: [[float(f"{each}") for each in row] for row in x],
    "thread": in_a_thread,
}


@pytest.mark.parametrize("name", READERS)
def test_a_module_whose_values_leave_the_trace_is_a_black_box(name):
    module = seeded(lambda m, x: plain(m, x) + rare(READERS[name](x)) * torch.tensor([0, 0, 50]))
    prepared = prepared_for(module)
    assert prepared.lowered is None
    with torch.no_grad():
        expected, without = module(POINTS).argmax(1), plain(module, POINTS).argmax(1)
    np.testing.assert_array_equal(prepared.label_cells(np.indices(CELLS).reshape(3, -1).T), expected)
    assert (expected != without).any()


def negated_past(m, x):
    scores = plain(m, x)
    scores[5000:] *= -1
    return scores


class Scripted(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.layer, self.factor = nn.Linear(3, 3), factor

    def forward(self, x):
        scores = self.layer(x.view(x.size(0), -1))
        return scores * self.factor if x.size(0) == 777 else scores


BRANCHES = {
    "len": lambda x: len(x) > 5000,
    "size": lambda x: x.size(0) >= 20_000,
    "shape": lambda x: x.shape[0] == 777,
    "numel": lambda x: x.numel() > 9000,
    "window": lambda x: 40 < len(x) < 50,
    "global": lambda x: len(x) == LIMIT,
    "past any batch of a scan": lambda x: len(x) > 100_000,
    "remainder": lambda x: len(x) % 4 == 2,
    "pieces": lambda x: len(x.split(4096)) > 1,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_batch_is_a_black_box_or_refused_if_it_changes_labels(name):
    harmless = prepared_for(seeded(lambda m, x: plain(m, x) * (2 if BRANCHES[name](x) else 1)))
    assert harmless.lowered is None and "a batch of" in harmless.notes[0]
    with pytest.raises(ed.InputError, match="other cells in its batch"):
        prepared_for(seeded(lambda m, x: plain(m, x) * (-1 if BRANCHES[name](x) else 1)))


@pytest.mark.parametrize(
    "module",
    [
        lambda: seeded(lambda m, x: plain(m, x) * (-1 if len(x) == 1 else 1)),
        lambda: seeded(negated_past),
        lambda: seeded(lambda m, x: m.c(m.a(x) if len(x) < 5000 else m.a(-x))),
        lambda: torch.jit.script(Scripted(-1.0)),
    ],
)
def test_other_ways_to_depend_on_the_batch_are_refused(module):
    with pytest.raises(ed.InputError, match="other cells in its batch"):
        prepared_for(module())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: plain(m, x) - (torch.ones_like(x).sum(0) - 5000).relu() * 1e-9,
        lambda m, x: plain(m, x) * (2 if x.dtype == torch.float32 else 1),
    ],
)
def test_counting_rows_in_torch_or_branching_on_the_type_is_a_black_box(forward):
    assert prepared_for(seeded(forward)).lowered is None


def checked(m, x):
    assert x.dim() == 2 and x.shape[1] == 3
    if x.dtype != m.a.weight.dtype or x.dtype != torch.float32:
        x = x.float()
    return plain(m, x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: plain(m, x.view(x.size(0), -1)),
        lambda m, x: plain(m, x.reshape(len(x), x.shape[-1])[: len(x)]),
        lambda m, x: plain(m, x) + m.mean.expand(x.shape[0], -1) / x.size(1),
        lambda m, x: plain(m, x.T.contiguous().T) + x.new_zeros(x.shape) + torch.ones(len(x), 1),
        lambda m, x: plain(m, torch.cat(x.chunk(3, 1)[::-1], 1)),
        lambda m, x: plain(m, x.repeat(1, 2).view(2 * len(x), 3)).view(len(x), 2, 3).mean(1),
        checked,
    ],
)
def test_sizes_that_only_shape_tensors_still_compile(forward):
    prepared = prepared_for(seeded(forward))
    assert prepared.lowered is not None, prepared.notes

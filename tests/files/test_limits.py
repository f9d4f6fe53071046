"""Input past a limit of docs/limits.md is refused with that limit, before it takes much memory or time."""

import gzip
import re
import resource
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

import edcap_dist as ed
from edcap_dist.files import contents
from tests.files.oversized import CASES

ROOT = Path(__file__).parents[2]
LIMITS = {
    "2 GiB": [
        *("text", "workbook", "zip of a table", "Parquet text", "arrays of skops", "weights of ONNX"),
        *(".safetensors", ".onnx", ".json", ".txt", ".skops"),
    ],
    "4 GiB": ["npz", "zip of images"],
    "1 GiB": ["IDX"],
    "4 MiB": ["line"],
    "1 MiB": ["job"],
    "128 MiB": ["saved grid", "gzip", "bz2", "xz"],
    "50,000,000": ["rows", "Parquet rows"],
    "100,000": ["columns", "LIBSVM index", "booster's features"],
    "500,000,000": ["cells", "array", "sparse matrix", "LIBSVM cells", "sparse ARFF"],
    "1,073,741,824": ["array of images", "pictures"],
    "30,000": ["classes", "booster's classes"],
    "1,000,000": ["cells an axis"],
}
# In other words than the manual's.
MESSAGES = {"worksheet": "max 100000000", "picture": "exceeds limit", "cells of a scan": "the limit is 1e+24"}
EXPECTED = {name: limit for limit, names in LIMITS.items() for name in names} | MESSAGES


@pytest.fixture
def little_memory():
    """A gigabyte more than the process has now. Data, unlike address space, does not grow with the cores."""
    limits, pool = resource.getrlimit(resource.RLIMIT_DATA), pa.default_memory_pool()
    # Arrow's own allocator reserves a gigabyte at a time.
    pa.set_memory_pool(pa.system_memory_pool())
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    pa.set_memory_pool(pool)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused_in_little_memory_and_time(name, little_memory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ed.InputError, match=re.escape(EXPECTED[name])):
        CASES[name]()


def test_the_manual_states_these_limits():
    manual = (ROOT / "docs" / "limits.md").read_text()
    assert [limit for limit in LIMITS if limit not in manual] == []


def test_a_wide_table_is_matched_to_many_classes(tmp_path):
    X, classes = np.random.default_rng(0).integers(1000, size=(30, 2000)), [f"kind {n}" for n in range(1000)]
    lines = (",".join([*map(str, row), label]) for row, label in zip(X, classes, strict=False))
    (tmp_path / "wide.csv").write_text("\n".join(lines))
    table = ed.read_table(tmp_path / "wide.csv", classes=classes)
    np.testing.assert_array_equal(table.X, X)
    assert table.y.tolist() == classes[:30]


def test_gzip_is_read_whole_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(contents, "_PIECE", 100)
    data = bytes(range(250)) * 4
    assert contents.unpacked(gzip.compress(data), 1000) == data
    with pytest.raises(ed.InputError, match="which is the limit"):
        contents.unpacked(gzip.compress(data), 999)

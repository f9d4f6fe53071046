"""For each limit, a call with input that is past it and cheap to make. Files go in the working folder."""

import bz2
import gzip
import json
import lzma
import os
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import skops.io  # noqa: F401  (so that its import does not count against the cap)

import edcap_dist as ed
from edcap_dist.job.definition import load_job
from tests.files.mutations import archive_of

GIB = 2**30


def written(name, contents):
    Path(name).write_bytes(contents)
    return name


def hollow(name, size):
    """A file that takes no room on the disk."""
    os.truncate(written(name, b""), size)
    return name


def stating(name, member, size):
    """An archive whose one member says that it has this size."""
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr(member, b"")
        archive.getinfo(member).file_size = size
    return name


def parquet(column):
    pq.write_table(pa.table({"a": column}), "a.parquet", store_schema=False)
    return "a.parquet"


def sparse_arff(rows, columns):
    attributes = b"".join(b"@attribute a%d real\n" % n for n in range(columns))
    return b"@relation a\n" + attributes + b"@data\n" + b"{}\n" * rows


def far_corner():
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save("far.xlsx")
    return "far.xlsx"


def pictures(count, side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    return written("a.zip", archive_of({f"{n}/a.png": png for n in range(count)}))


def skops_with_one_member_read_often():
    schema = [{"__id__": n, "file": "a.npy"} for n in range(3000)]
    return written("a.skops", archive_of({"schema.json": json.dumps(schema), "a.npy": bytes(2**20)}))


def onnx_with_weights_beside_it():
    weights = onnx.TensorProto(name="w", data_location=onnx.TensorProto.EXTERNAL)
    weights.external_data.add(key="location", value=hollow("weights", 3 * GIB))
    return written(
        "a.onnx", onnx.ModelProto(graph=onnx.GraphProto(initializer=[weights])).SerializeToString()
    )


def xgboost_stating(features, classes):
    learner = {"learner_model_param": {"num_feature": features, "num_class": classes}, "gradient_booster": {}}
    return written("a.json", json.dumps({"learner": learner}).encode())


def scan(X=None, **options):
    return ed.scan(lambda points: points[:, 0] > 0, X, **options)


CASES = {
    "text": lambda: ed.read_table(hollow("a.csv", 3 * GIB)),
    "gzip": lambda: ed.load_grid(written("a.gz", gzip.compress(bytes(2**24)) * 1000)),
    "bz2": lambda: ed.load_grid(written("a.bz2", bz2.compress(bytes(2**22)) * 4000)),
    "xz": lambda: ed.load_grid(written("a.xz", lzma.compress(bytes(2**22), preset=0) * 4000)),
    "zip of a table": lambda: ed.read_table(stating("a.zip", "a.csv", 3 * GIB)),
    "LIBSVM index": lambda: ed.read_table(written("a", b"1 1:1\n2 2000000000:1\n")),
    "LIBSVM cells": lambda: ed.read_table(written("a", b"1 90000:1\n" * 10_000)),
    "sparse ARFF": lambda: ed.read_table(written("a", sparse_arff(10**6, 1000))),
    "line": lambda: ed.read_table(written("a.csv", b"1,2\n" * 2000 + b"1," * 2**22)),
    "rows": lambda: ed.read_table(written("a.csv", b"1,2" + b"\n" * 50_000_001)),
    "columns": lambda: ed.read_table(written("a.csv", (b"1," * 100_000 + b"1\n") * 2)),
    "cells": lambda: ed.read_table(written("a.csv", (b"1," * 999 + b"1\n") * 60 + b"1\n" * 600_000)),
    "workbook": lambda: ed.read_table(stating("a.xlsx", "xl/workbook.xml", 3 * GIB)),
    "worksheet": lambda: ed.read_table(far_corner()),
    "Parquet rows": lambda: ed.read_table(parquet(pa.chunked_array([pa.nulls(10**6)] * 51))),
    "Parquet text": lambda: ed.read_table(parquet(pa.DictionaryArray.from_arrays([0] * 3000, ["a" * 2**20]))),
    "array": lambda: scan(np.broadcast_to(0.0, (10**6, 1000)), cells=2),
    "sparse matrix": lambda: scan(scipy.sparse.coo_array((10**6, 10**4)), cells=2),
    "array of images": lambda: scan(np.broadcast_to(0.0, (10**6, 3, 32, 32)), cells=2),
    "IDX": lambda: ed.load_images(written("labels-idx1-ubyte", b"") and hollow("images-idx3-ubyte", 2 * GIB)),
    "npz": lambda: ed.load_images(stating("a.npz", "images.npy", 5 * GIB)),
    "zip of images": lambda: ed.load_images(stating("a.zip", "cat/a.png", 5 * GIB)),
    "pictures": lambda: ed.load_images(pictures(100, 4000)),
    "picture": lambda: ed.load_images(pictures(2, 50_000)),
    **{
        suffix: lambda suffix=suffix: ed.load_model(hollow(f"a{suffix}", 3 * GIB))
        for suffix in (".safetensors", ".onnx", ".json", ".txt")
    },
    ".skops": lambda: ed.load_model(stating("a.skops", "schema.json", 3 * GIB)),
    "arrays of skops": lambda: ed.load_model(skops_with_one_member_read_often()),
    "weights of ONNX": lambda: ed.load_model(onnx_with_weights_beside_it()),
    "booster's features": lambda: ed.load_model(xgboost_stating(2**31, 3)),
    "booster's classes": lambda: ed.load_model(xgboost_stating(3, 2**31)),
    "job": lambda: load_job(Path(hollow("a.toml", GIB))),
    "saved grid": lambda: ed.load_grid(hollow("grid.json", GIB)),
    "cells an axis": lambda: ed.Grid([(0, 1)], 10**12),
    "cells of a scan": lambda: scan(grid=ed.Grid([(0, 1)] * 30, 10)),
    "classes": lambda: scan(grid=ed.Grid([(0, 1)], 10), classes=range(30_001)),
}

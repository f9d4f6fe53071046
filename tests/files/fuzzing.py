"""For each reader, a case that damages a sound file as its seed says, reads it, and checks what comes back.

A case may raise `InputError`. Any other error is a fault.
"""

import bz2
import gzip
import io
import json
import lzma
import shutil
import struct
import tomllib
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w
from PIL import Image

import edcap_dist as ed
from edcap_dist.classifiers.members.tensor_file import read_tensors, write_tensors
from edcap_dist.files.recipes import build_estimator
from edcap_dist.job.definition import build_recipes, load_job
from edcap_dist.store import manifest
from tests.files import mutations
from tests.files.mutations import archive_of, of_archive, of_bytes, of_document, of_message, of_text

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "version1"
# Compiling takes many times as long as a whole case otherwise does.
ENGINE = "black-box"
_RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": range(1, 25),
        "length": _RANDOM.normal(5, 2, 24).round(2),
        "mass": _RANDOM.integers(500, 5000, 24),
        "soil": pd.Categorical(["sand", "clay"] * 12),
        "wet": [True, False, False] * 8,
        "class": ["oak", "elm", "ash"] * 8,
    }
)
ARFF = b"""% Five trees
@RELATION\t'old trees'
@attribute 'girth (m)' NUMERIC
@attribute\trings\tinteger
@attribute "soil" {'wet clay', NA }
@attribute wild{0,1}
@attribute seen date "yyyy-MM-dd"
@attribute kind {oak, elm}

@DATA
0.5,12,'wet clay',0,2024-01-31,oak
?, 30.5, NA, 1, 2024-02-01, elm
1.5,7,?,1,2024-02-02,oak
% Sparse rows
{0 2.5, 1 9, 4 2024-02-03, 5 elm}
{1 4, 2 NA, 4 2024-02-04}
"""
PIXELS, DIGITS = _RANDOM.integers(256, size=(6, 5, 4), dtype=np.uint8), np.arange(6, dtype=np.uint8) % 3
X = _RANDOM.random((60, 3))
Y = (X[:, 0] * 2 + X[:, 1]).astype(int)


def written(folder, name, contents):
    (folder / name).write_bytes(contents)
    return folder / name


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def read_table(path, random):
    options = random.choice(
        [{}, {"drop_missing": True}, {"labelled": False}, {"classes": ["ash", "elm", "oak"]}, {"target": "2"}]
    )
    table = ed.read_table(path, **options)
    assert len(table.X) and (table.y is None or (len(table.y) == len(table.X) and table.y.notna().all()))
    assert not np.isinf(table.X.select_dtypes("number")).any(axis=None)
    ed.Grid.from_data(table.X, 3)
    return table


@cache
def text_tables():
    forms = [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "header": False}, {"sep": " "}, {"quoting": 2}]
    return [FRAME.to_csv(index=False, **form).encode() for form in forms]


def text_table(random, folder):
    data = random.choice([of_text, of_text, of_text, of_bytes])(random.choice(text_tables()), random)
    data = of_bytes(gzip.compress(data, mtime=0), random) if random.random() < 0.05 else data
    table = read_table(written(folder, "a.csv", data), random)
    assert data.startswith(b"\x1f") or len(table.X) <= len(data.splitlines())


def arff(random, folder):
    read_table(written(folder, "a.arff", random.choice([of_text, of_text, of_bytes])(ARFF, random)), random)


def libsvm(random, folder):
    data = b"# Trees\n" + b"1 1:0.5 3:2\n-1 2:1e-3 # an elm\n1\n-1 qid:2 1:4 2:7\n" * 3
    read_table(written(folder, "a.txt", random.choice([of_text, of_text, of_bytes])(data, random)), random)


def compressed_table(random, folder):
    """Each format has a checksum, so what is read at all is whole."""
    pack = random.choice([bz2.compress, lzma.compress, lambda data: archive_of({"a.csv": data})])
    table = ed.read_table(written(folder, "a", of_bytes(pack(text_tables()[0]), random)))
    assert table.X["mass"].equals(FRAME["mass"])


@cache
def workbook_sample():
    return saved(lambda stream: FRAME.assign(seen=pd.Timestamp(2024, 1, 31)).to_excel(stream, index=False))


def workbook(random, folder):
    if random.random() < 0.2:
        data = of_bytes(workbook_sample(), random)
    else:
        data = of_archive(
            workbook_sample(), random, lambda _, xml: of_text(xml.replace(b"><", b">\n<"), random)
        )
    read_table(written(folder, "a.xlsx", data), random)


def parquet(random, folder):
    table = pa.Table.from_pandas(FRAME)
    if describes := random.random() < 0.3:
        table = table.replace_schema_metadata(
            {"pandas": json.dumps(of_document(table.schema.pandas_metadata, random))}
        )
    settings = {
        "compression": random.choice(["none", "snappy"]),
        "store_schema": describes or random.random() < 0.5,
    }
    data = saved(lambda stream: pq.write_table(table, stream, row_group_size=16, **settings))
    read_table(written(folder, "a.parquet", data if describes else of_bytes(data, random)), random)


def read_images(path):
    images, labels = ed.load_images(path)
    assert images.ndim == 4 and labels.shape == (len(images),) and 0 <= images.min() <= images.max() <= 1
    return images, labels


def idx(random, folder):
    pack = random.choice([bytes, lambda data: gzip.compress(data, mtime=0)])
    files = {
        f"train-{name}-ubyte": struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
        + array.tobytes()
        for name, array in (("images-idx3", PIXELS), ("labels-idx1", DIGITS))
    }
    victim, inside = random.choice(list(files)), random.random() < 0.5
    for name, data in files.items():
        damaged = pack(of_bytes(data, random)) if inside else of_bytes(pack(data), random)
        written(folder, name, damaged if name == victim else data)
    assert read_images(folder)[0].shape == (6, 1, 5, 4)


def npz(random, folder):
    data = saved(lambda stream: np.savez_compressed(stream, images=PIXELS, labels=DIGITS))

    def other_header(_, contents):
        header = {"descr": "|u1", "fortran_order": False, "shape": list(np.load(io.BytesIO(contents)).shape)}
        header = of_document(
            header, random, [*mutations.VALUES, "<f2", "<U0", "|S1", "|V1", "|O", "<M8[s]", "|b1"]
        )
        text = repr({key: tuple(v) if isinstance(v, list) else v for key, v in header.items()}).encode()
        return contents[:8] + struct.pack("<H", len(text)) + text + contents[128:]

    data = of_archive(data, random, other_header) if random.random() < 0.5 else of_bytes(data, random)
    read_images(written(folder, "a.npz", data))


def cifar(random, folder):
    data = of_bytes(bytes(range(7)) * 439 * 2, random)
    assert len(read_images(written(folder, "test_batch.bin", data))[0]) <= 2


def pictures(random, folder):
    form = random.choice(["png", "jpeg", "bmp", "gif", "tiff", "webp", "ppm"])
    picture = saved(lambda stream: Image.fromarray(PIXELS[0]).save(stream, form))
    data = archive_of({f"cat/a.{form}": picture, f"dog/b.{form}": picture})
    inside = random.random() < 0.7
    data = (
        of_archive(data, random, lambda _, each: of_bytes(each, random)) if inside else of_bytes(data, random)
    )
    assert len(read_images(written(folder, "a.zip", data))[0]) == 2


def use_model(path):
    """What loads must scan, or say why it cannot."""
    model, grid = ed.load_model(path), ed.Grid([(0, 1)] * 3, 3)
    with suppress(ed.RunError):
        report = ed.scan(model, grid=grid, engine=ENGINE, threads=1)
        assert sum(report.per_class.region_cells) + report.rejected_cells == grid.cells


def own_model(random, folder):
    """With a checksum that holds, as if another program had written the file."""
    header, arrays = read_tensors(random.choice(sorted(FIXTURES.glob("models/*.safetensors"))))
    if random.random() < 0.6:
        header = of_document(header, random)
    else:
        array = arrays.pop(name := random.choice(sorted(arrays)))
        others = [
            array[None],
            array.ravel()[:0],
            array.ravel()[1:],
            array.T,
            array * 0,
            array != 0,
            array + 1e30,
        ]
        arrays |= (
            {name: random.choice([*others, array.astype(np.int8), array - 5.0])}
            if random.random() < 0.9
            else {}
        )
    write_tensors(folder / "a.safetensors", header, arrays)
    use_model(folder / "a.safetensors")


@cache
def skops_samples():
    import skops.io
    from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing, svm

    models = [
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        ensemble.RandomForestClassifier(2, max_depth=2, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=1, max_depth=1, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=1),
        neighbors.KNeighborsClassifier(leaf_size=5),
        svm.SVC(),
    ]
    return [skops.io.dumps(model.fit(X, Y)) for model in models]


def skops_model(random, folder):
    def change(name, contents):
        if name == "schema.json":
            return json.dumps(of_document(json.loads(contents), random))
        return of_bytes(contents, random)

    use_model(written(folder, "a.skops", of_archive(random.choice(skops_samples()), random, change)))


@cache
def onnx_samples():
    from skl2onnx import to_onnx
    from sklearn import ensemble, linear_model, neural_network, svm

    models = [
        linear_model.LogisticRegression(),
        neural_network.MLPClassifier((3,), max_iter=5, random_state=0),
        ensemble.RandomForestClassifier(2, max_depth=2, random_state=0),
        svm.SVC(),
    ]
    return [to_onnx(model.fit(X, Y), X[:1].astype(np.float32)) for model in models]


def onnx_model(random, folder):
    data = of_message(random.choice(onnx_samples()), random).SerializeToString()
    use_model(written(folder, "a.onnx", of_bytes(data, random) if random.random() < 0.1 else data))


@cache
def xgboost_sample(form):
    import xgboost

    return bytes(
        xgboost.XGBClassifier(n_estimators=1, max_depth=2, n_jobs=1).fit(X, Y).get_booster().save_raw(form)
    )


def xgboost_json(random, folder):
    document = of_document(json.loads(xgboost_sample("json")), random)
    use_model(written(folder, "a.json", json.dumps(document).encode()))


def xgboost_ubjson(random, folder):
    use_model(written(folder, "a.ubj", of_bytes(xgboost_sample("ubj"), random)))


@cache
def lightgbm_sample():
    import lightgbm

    model = lightgbm.LGBMClassifier(n_estimators=1, min_child_samples=5, n_jobs=1, verbose=-1).fit(X, Y)
    return model.booster_.model_to_string()


def lightgbm_text(random, folder):
    head, *rest = lightgbm_sample().partition("end of trees\n")
    if random.random() < 0.2:
        text = head + of_text("".join(rest).encode(), random).decode()
    else:
        # The sizes of the trees are made to hold, or nearly every change would be refused for them alone.
        first, *trees = of_text(head.encode(), random).decode().split("Tree=")
        sizes = " ".join(str(len(f"Tree={tree}".encode())) for tree in trees)
        old = head.partition("tree_sizes=")[2].partition("\n")[0]
        text = "Tree=".join([first.replace(old, sizes), *trees]) + "".join(rest)
    use_model(written(folder, "a.txt", text.encode()))


def changed_toml(paths, random):
    data = random.choice(sorted(paths)).read_bytes()
    if random.random() < 0.3:
        return of_text(data, random)
    values = [value for value in mutations.VALUES if value is not None]
    return tomli_w.dumps(
        of_document(tomllib.loads(data.decode()), random, [*values, "a\0b", "~x/y"])
    ).encode()


def recipe(random, folder):
    build_estimator(written(folder, "a.toml", changed_toml(ROOT.glob("models/*.toml"), random)))


def job(random, folder):
    (folder / "jobs" / "papers").mkdir(parents=True)
    (folder / "models").symlink_to(ROOT / "models")
    source = random.choice(sorted(ROOT.glob("jobs/**/*.toml")))
    path = written(folder, source.relative_to(ROOT), changed_toml([source], random))
    build_recipes(load_job(path, quick=random.random() < 0.3))


def changed_json(name, random):
    data = (FIXTURES / name).read_bytes()
    if random.random() < 0.2:
        return of_text(data, random)
    document = json.loads(data)
    # Most of a report is for people, and no gate reads it.
    unread = {
        key: document.pop(key) for key in ("per_class", "any_class", "checks", "verdict") if key in document
    }
    return json.dumps(of_document(document, random) | unread).encode()


def saved_grid(random, folder):
    grid = ed.load_grid(written(folder, "grid.json", changed_json("grid.json", random)))
    assert grid.cells > 0 and all(len(axis.centres) == axis.cells for axis in grid.axes)


@cache
def kept_report():
    return ed.open_scan(FIXTURES / "stores" / "single")


def saved_report(random, folder):
    str(kept_report().gate(baseline=written(folder, "report.json", changed_json("report.json", random))))


def store_copy(random, folder, names=("single", "several", "counts", "unfinished", "estimate")):
    return Path(shutil.copytree(FIXTURES / "stores" / random.choice(names), folder / "store"))


def reports_in(store, verify=False):
    opened = ed.open_scan(store, verify)
    str(opened)
    reports = list(opened.values()) if isinstance(opened, ed.Comparison) else [opened]
    json.dumps([report.to_dict() for report in reports])
    return reports


def damaged_store(random, folder):
    """Whatever happens to one file, a figure is right or is marked as unfinished."""
    store = store_copy(random, folder)
    expected = [report.per_class for report in reports_in(store)]
    file = random.choice(sorted(path for path in store.rglob("*") if path.is_file()))
    if random.random() < 0.1:
        file.unlink()
    else:
        file.write_bytes(random.choice([of_bytes, of_text])(file.read_bytes(), random))
    for report, right in zip(reports_in(store, random.random() < 0.5), expected, strict=True):
        assert not report.finished or report.per_class.equals(right)


def resealed_store(random, folder):
    """With checksums that hold, as if another program had written the store."""
    store = store_copy(random, folder)
    records = [path for name in ("context", "estimate", "details") for path in store.rglob(f"{name}.json")]
    file = random.choice(sorted([*records, *store.glob("zarr.json"), *store.rglob("ledger/*.txt")]))
    if file.suffix == ".txt":
        seed = zlib.crc32(
            json.loads((file.parents[2] / "zarr.json").read_text())["attributes"]["id"].encode()
        )
        entries = of_document([json.loads(line[9:]) for line in file.read_text().splitlines()], random)
        texts = [json.dumps(entry).encode() for entry in entries]
        file.write_bytes(b"".join(b"%08x %b\n" % (zlib.crc32(text, seed), text) for text in texts))
    else:
        stored = json.loads(file.read_text())
        fields = manifest.sealed(of_document(manifest.unsealed(stored.get("attributes", stored)), random))
        file.write_text(json.dumps(stored | {"attributes": fields} if "attributes" in stored else fields))
    for report in reports_in(store, random.random() < 0.5):
        if file.name == "details.json":
            report.counterexamples()
        if report.exact and report.finished:
            assert sum(report.per_class.region_cells) + report.rejected_cells == report.cells

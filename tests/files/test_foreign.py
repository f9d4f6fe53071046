import json
import re
import subprocess
import sys
import zipfile

import cloudpickle
import numpy as np
import pytest
import skops.io
import torch
from sklearn import compose, ensemble, impute, neighbors, preprocessing, svm
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline

import edcap_dist as ed
from edcap_dist.files.models import files_of, located, model_name
from tests.files import fuzzing

X, Y = load_iris(return_X_y=True)
TABLE = load_iris(as_frame=True).data.assign(soil=np.where(X[:, 1] > 3, "sand", "clay"))
TABLE = TABLE.astype({"soil": "category"})


def through_skops(model, tmp_path, trust=False):
    skops.io.dump(model, tmp_path / "model.skops")
    return ed.load_model(tmp_path / "model.skops", trust)


def encoded(*steps):
    text = compose.make_column_selector(dtype_exclude=np.number)
    columns = compose.make_column_transformer((preprocessing.OneHotEncoder(), text), remainder="passthrough")
    return make_pipeline(columns, *steps)


@pytest.mark.parametrize(
    "model",
    [
        encoded(impute.SimpleImputer(), preprocessing.SplineTransformer(), svm.NuSVC(kernel="poly")),
        encoded(preprocessing.KBinsDiscretizer(strategy="uniform"), svm.SVC()),
        encoded(svm.OneClassSVM()),
        encoded(neighbors.KNeighborsClassifier(algorithm="brute")),
        ensemble.HistGradientBoostingClassifier(max_iter=2),
    ],
)
def test_pipelines_over_tables_load_from_skops_without_trust(model, tmp_path):
    np.testing.assert_array_equal(
        through_skops(model.fit(TABLE, Y), tmp_path).predict(TABLE), model.predict(TABLE)
    )


@pytest.mark.parametrize(
    ("model", "damage"),
    [
        (svm.SVC(), lambda model: vars(model).update(_dual_coef_=model._dual_coef_[:, :3].copy())),
        (svm.SVC(), lambda model: vars(model).update(_intercept_=np.zeros(1))),
        (svm.SVC(), lambda model: model._n_support.__iadd__([-99, 99, 0])),
        (neighbors.KNeighborsClassifier(algorithm="brute"), lambda model: model._y.fill(3)),
        (
            ensemble.GradientBoostingClassifier(n_estimators=1),
            lambda model: vars(model[0][0]).update(n_features_in_=99),
        ),
    ],
)
def test_arrays_that_native_code_would_overrun_are_refused(model, damage, tmp_path):
    damage(model.fit(X, Y))
    with pytest.raises(ed.InputError, match="points outside"):
        through_skops(model, tmp_path)


def xgboost_model(y=Y, **settings):
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, n_jobs=1, **settings).fit(X, y)


def lightgbm_model(rows=X, y=Y, **settings):
    kind = pytest.importorskip("lightgbm").LGBMClassifier
    return kind(n_estimators=3, n_jobs=1, verbose=-1, **settings).fit(rows, y)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("a.json", xgboost_model),
        ("a.ubj", lambda: xgboost_model(Y == 1, tree_method="exact", gamma=3)),
        ("a.json", lambda: xgboost_model(booster="dart")),
        ("a.txt", lightgbm_model),
        ("a.txt", lambda: lightgbm_model(y=Y == 1, min_child_samples=99)),
    ],
)
def test_boosters_load_from_their_own_files_and_from_skops(name, build, tmp_path):
    model = build()
    getattr(model, "booster_", model).save_model(tmp_path / name)
    for loaded in (ed.load_model(tmp_path / name), through_skops(model, tmp_path)):
        np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
        report, expected = (ed.scan(each, grid=ed.Grid([(0, 8)] * 4, 5)) for each in (loaded, model))
        assert report.engine == expected.engine
        assert list(report.per_class.region_cells) == list(expected.per_class.region_cells)


def test_lightgbms_file_keeps_its_columns_and_categories(tmp_path):
    y = (TABLE.soil == "sand") ^ (Y == 1)
    model = lightgbm_model(TABLE, y, min_data_per_group=1)
    model.booster_.save_model(tmp_path / "a.txt")
    loaded = ed.load_model(tmp_path / "a.txt")
    assert "cat_threshold" in (tmp_path / "a.txt").read_text()
    assert list(loaded.feature_names_in_) == list(model.feature_names_in_)
    np.testing.assert_array_equal(loaded.predict(TABLE), model.predict(TABLE))


@pytest.mark.parametrize(
    ("field", "wrong"),
    [("left_children", 0), ("right_children", 999), ("split_indices", 4), ("split_type", 1)],
)
def test_an_xgboost_tree_that_points_astray_is_refused(field, wrong, tmp_path):
    document = json.loads(xgboost_model().get_booster().save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["trees"][1][field][0] = wrong
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(ed.InputError, match="points outside"):
        ed.load_model(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('"size_leaf_vector":"1"', '"size_leaf_vector":"-1"', "points outside"),
        ('"feature_segments":[]', '"feature_segments":[2]', "not checked"),
    ],
)
def test_xgboost_settings_that_native_code_would_trust_are_checked(right, wrong, message, tmp_path):
    (tmp_path / "a.json").write_text(
        xgboost_model().get_booster().save_raw("json").decode().replace(right, wrong)
    )
    with pytest.raises(ed.InputError, match=message):
        ed.load_model(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("pattern", "wrong"),
    [(r"left_child=\d", "left_child=0"), (r"split_feature=\d", "split_feature=4")],
)
def test_a_lightgbm_tree_that_points_astray_is_refused_in_either_format(pattern, wrong, tmp_path):
    model = lightgbm_model()
    (tmp_path / "a.txt").write_text(re.sub(pattern, wrong, model.booster_.model_to_string()))
    skops.io.dump(model, tmp_path / "sound.skops")
    with (
        zipfile.ZipFile(tmp_path / "sound.skops") as sound,
        zipfile.ZipFile(tmp_path / "a.skops", "w") as damaged,
    ):
        for name in sound.namelist():
            damaged.writestr(name, re.sub(pattern.encode(), wrong.encode(), sound.read(name)))
    for name in ("a.txt", "a.skops"):
        with pytest.raises(ed.InputError, match="points outside"):
            ed.load_model(tmp_path / name)


@pytest.mark.parametrize(
    ("pattern", "wrong", "message"),
    [
        (r"split_gain=\d", "split_gain==", "tree 0 is not as LightGBM writes one"),
        (r"leaf_weight=", "leaf_weight:", "tree 0 is not as LightGBM writes one"),
        (r"(internal_count=\d+) ", r"\g<1>0", "damaged"),
        (r"end of trees", "", "incomplete"),
        (r"(?s)end of parameters.*", "", "incomplete"),
    ],
)
def test_lightgbm_text_that_would_end_the_process_is_refused(pattern, wrong, message, tmp_path):
    (tmp_path / "a.txt").write_text(re.sub(pattern, wrong, lightgbm_model().booster_.model_to_string()))
    with pytest.raises(ed.InputError, match=message):
        ed.load_model(tmp_path / "a.txt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_boosters_load_after_an_editor_has_saved_them(encoding, tmp_path):
    table = TABLE.iloc[:, :4].set_axis(["größe", "b", "c", "d"], axis=1)
    xgboost, lightgbm = xgboost_model().fit(table, Y), lightgbm_model(table)
    for name, model, text in (
        ("a.json", xgboost, json.dumps(json.loads(xgboost.get_booster().save_raw("json")), indent=1)),
        ("a.txt", lightgbm, lightgbm.booster_.model_to_string().replace("[boosting:", "[boosting")),
    ):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        loaded = ed.load_model(tmp_path / name)
        assert list(loaded.feature_names_in_) == list(table)
        np.testing.assert_array_equal(loaded.predict_proba(table), model.predict_proba(table))


def test_boosters_with_unchecked_parts_need_trust(tmp_path):
    for model in (xgboost_model(booster="gblinear"), lightgbm_model(linear_tree=True)):
        with pytest.raises(ed.InputError, match=r"not checked.*--trust"):
            through_skops(model, tmp_path)
        np.testing.assert_array_equal(through_skops(model, tmp_path, True).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.json", '{"a": 1}', "not an XGBoost model"),
        ("a.ubj", "{L", "Cannot load"),
        ("a.txt", "1 2 3", "not a LightGBM model"),
        ("a.onnx", "1 2 3", "as an ONNX model"),
        ("a.onnx", "", "ONNX model must take"),
        ("a.py", "", "a.py:predict"),
    ],
)
def test_a_file_that_is_no_model_is_named_as_such(name, contents, message, tmp_path):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    (tmp_path / name).write_text(contents)
    with pytest.raises(ed.InputError, match=message):
        ed.load_model(tmp_path / name)


@pytest.fixture
def split_onnx(tmp_path):
    """An ONNX file that reverses three scores, with its weights in another file."""
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]> g (float[N,3] x) => (float[N,3] y) { y = MatMul(x, W) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(3, dtype=np.float32)[::-1], "W"))
    path = tmp_path / "inner" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_onnx_weights_may_lie_beside_the_file(split_onnx):
    assert files_of(str(split_onnx)) == [split_onnx, split_onnx.with_name("weights")]
    assert ed.load_model(split_onnx)(np.array([[1.0, 2, 3]])).tolist() == [[3, 2, 1]]
    with pytest.raises(ed.InputError, match="Give the path"):
        ed.scan(sys.modules["onnx"].load(split_onnx, load_external_data=False), grid=ed.Grid([(0, 1)] * 3, 2))
    split_onnx.with_name("weights").write_bytes(b"short")
    with pytest.raises(ed.InputError, match="Cannot load"):
        ed.load_model(split_onnx)


@pytest.mark.parametrize("location", ["../weights", "{}/weights", "link"])
def test_onnx_weights_outside_the_folder_are_refused(location, split_onnx, tmp_path):
    model = sys.modules["onnx"].load(split_onnx, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    split_onnx.write_bytes(model.SerializeToString())
    split_onnx.with_name("link").symlink_to(split_onnx.with_name("weights").rename(tmp_path / "weights"))
    with pytest.raises(ed.InputError, match="outside its folder"):
        ed.load_model(split_onnx)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["script.pt", "program.pt2"])
def test_scripted_and_exported_files_scan_as_their_module_does(name, tmp_path):
    torch.manual_seed(0)
    module, grid = torch.nn.Linear(3, 3), ed.Grid([(-4, 4)] * 3, 6)
    if name == "script.pt":
        torch.jit.script(module).save(tmp_path / name)
    else:
        torch.export.save(torch.export.export(module, (torch.zeros(5, 3),)), tmp_path / name)
    with pytest.raises(ed.InputError, match="--trust"):
        ed.load_model(tmp_path / name)
    report, expected = (ed.scan(each, grid=grid) for each in (ed.load_model(tmp_path / name, True), module))
    assert report.engine.startswith("compiled"), report.notes
    assert list(report.per_class.region_cells) == list(expected.per_class.region_cells)


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Two folders whose modules have the same names, and answer with their folder's."""
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "my_answers.py").write_text(f"def answer(): return {folder!r}")
        (tmp_path / folder / "my_model.py").write_text(
            "import my_answers\nprint('loading')\n"
            "class Model:\n    def predict(self, x): return my_answers.answer()\nmodel = Model()"
        )
    monkeypatch.chdir(tmp_path / "one")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_python_models_are_found_and_travel_with_their_code(code, capsys):
    names = ["my_model:model", "../two/my_model.py:model", located("my_model:model", code / "one")]
    models = [ed.load_model(name) for name in names]
    assert [model.predict(None) for model in models] == ["one", "two", "one"]
    assert capsys.readouterr().out == ""
    assert (model_name(names[1]), files_of(names[1])) == ("model", [code / "two" / "my_model.py"])
    script = "import pickle, sys; print(*(each.predict(None) for each in pickle.load(sys.stdin.buffer)))"
    printed = subprocess.check_output([sys.executable, "-I", "-c", script], input=cloudpickle.dumps(models))
    assert printed.split() == [b"one", b"two", b"one"]


def test_installed_modules_and_packages_are_found(code):
    assert ed.load_model(located("numpy:linalg.norm", code)) is np.linalg.norm
    package = code / "two" / "my_package"
    package.mkdir()
    (package / "__init__.py").write_text("limit = 3")
    (package / "rules.py").write_text("from . import limit\ndef rule(x): return x > limit")
    assert ed.load_model(located("my_package.rules:rule", code / "two"))(4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:model", "No module named 'absent'"),
        ("absent.py:model", "no such file"),
        ("my_model:other", "nothing named other"),
        ("stops.py:model", "SystemExit"),
        ("json.py:model", "name of another module"),
    ],
)
def test_a_python_model_that_cannot_be_had_says_why(name, message, code):
    (code / "one" / "stops.py").write_text("raise SystemExit(2)")
    (code / "one" / "json.py").write_text("model = 1")
    with pytest.raises(ed.InputError, match=message):
        ed.load_model(name)


@pytest.mark.parametrize("name", ["model", "model.lgb", "model.json", "model.safetensors", "model.pkl"])
def test_a_booster_is_known_by_its_content(tmp_path, name):
    samples = fuzzing.lightgbm_sample().encode(), *map(fuzzing.xgboost_sample, ("json", "ubj"))
    for contents, ending in zip(samples, ("txt", "json", "ubj"), strict=True):
        odd, usual = (
            ed.load_model(fuzzing.written(tmp_path, each, contents)) for each in (name, f"a.{ending}")
        )
        np.testing.assert_array_equal(odd.predict_proba(fuzzing.X), usual.predict_proba(fuzzing.X))


@pytest.mark.parametrize(
    ("name", "contents", "kind"),
    [
        ("a.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "Keras"),
        ("a.keras", fuzzing.archive_of({"metadata.json": "{}", "config.json": "{}"}), "Keras"),
        ("a.json", b'{"module": "keras", "class_name": "Sequential"}', "Keras"),
        ("a.xml", b'<?xml version="1.0"?>\n<PMML xmlns="http://www.dmg.org/PMML-4_4"/>', "PMML"),
        ("a.txt", b'<PMML version="4.4"/>', "PMML"),
        ("a.json", b'{"name": "tree", "version": "v4"}', "LightGBM's dump_model"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, contents, kind):
    with pytest.raises(ed.InputError, match=f"{name} is .*{kind}"):
        ed.load_model(fuzzing.written(tmp_path, name, contents))

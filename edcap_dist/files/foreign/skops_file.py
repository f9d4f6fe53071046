"""skops files, through an allow-list and with their sizes and indices checked."""

import json
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import skops.io

from edcap_dist.files.contents import naming, open_archive
from edcap_dist.files.foreign import lightgbm_file, xgboost_file
from edcap_dist.files.foreign.indices import require_sound
from edcap_dist.files.foreign.scikit_indices import indices_hold
from edcap_dist.files.foreign.trust import require_trust
from edcap_dist.files.limits import MODEL_BYTES, check_bytes

Entry = dict[str, Any]

# What ordinary fitted models hold beyond the types that skops trusts by itself. None of it runs other code.
_ALLOWED = (
    "collections.OrderedDict",
    # skops checks the function inside.
    "functools.partial",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "numpy.dtype",
    "numpy.number",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",
    "scipy.interpolate._bsplines.BSpline",
    "scipy.sparse._cs[rc].cs[rc]_matrix",
    "scipy.sparse._cs[rc].cs[rc]_array",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._mutual_info.mutual_info_classif",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
    "sklearn.gaussian_process.kernels.[A-Z]*",
    "sklearn.metrics._classification.*_score",
    "sklearn.metrics._dist_metrics.*Distance64",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.*KFold",
    "sklearn.model_selection._split.*Split",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.*Optimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
    "xgboost.core.Booster",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRFClassifier",
)


def load(path: Path, trust: bool) -> Any:
    with naming(path), open_archive(path, MODEL_BYTES) as archive:
        entries = _entries(archive)
        # Many entries may read one member of the archive.
        members = {
            (entry.get("__id__", id(entry)), entry["file"])
            for entry in entries
            if isinstance(entry.get("file"), str)
        }
        check_bytes(sum(archive.getinfo(name).file_size for _, name in members), MODEL_BYTES)
    types = skops.io.get_untrusted_types(file=path)
    unknown = [name for name in types if not any(_is_allowed(name, pattern) for pattern in _ALLOWED)]
    if unknown:
        require_trust(path, trust, f"refers to {', '.join(unknown)}")
    if any(name.endswith(".Booster") for name in types):
        _check_boosters(entries, path, trust)
    model = skops.io.load(path, trusted=types)
    require_sound(path, indices_hold(model))
    return model


def _is_allowed(name: str, pattern: str) -> bool:
    """A wildcard stays within one name, so that it reaches no method or other module."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def _entries(archive: zipfile.ZipFile) -> list[Entry]:
    """Every mapping in the schema, at any depth."""
    entries: list[Entry] = []

    def noted(entry: Entry) -> Entry:
        entries.append(entry)
        return entry

    json.loads(archive.read("schema.json"), object_hook=noted)
    return entries


def _check_boosters(entries: list[Entry], path: Path, trust: bool) -> None:
    """A booster's state goes to its library's parser as the file loads, so it is checked in the archive."""

    def aliases(entry: Entry) -> list[Entry]:
        # skops loads only the first of the entries that share an id.
        return [other for other in entries if other.get("__id__") == entry["__id__"]]

    with zipfile.ZipFile(path) as archive:
        for booster in (entry for entry in entries if entry.get("__class__") == "Booster"):
            require_sound(path, booster["__loader__"] == "ObjectNode")
            states = [state["content"] for state in aliases(booster["content"])]
            handles = [state[key] for state in states for key in ("handle", "_handle") if key in state]
            for handle in (alias for each in handles for alias in aliases(each)):
                if booster["__module__"].startswith("xgboost"):
                    xgboost_file.check(xgboost_file.parsed(archive.read(handle["file"])), path, trust)
                else:
                    lightgbm_file.check(json.loads(handle["content"]), path, trust)

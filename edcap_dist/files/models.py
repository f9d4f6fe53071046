"""Saving our classifiers, and loading them and other libraries' models."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edcap_dist.classifiers.members.tensor_file import is_ours, read_tensors, write_tensors
from edcap_dist.core.errors import InputError, RunError
from edcap_dist.core.options import checks_keywords
from edcap_dist.files.contents import naming, user_path
from edcap_dist.files.foreign import loading, python_models
from edcap_dist.files.foreign.formats import true_ending
from edcap_dist.files.foreign.pickled_modules import import_own_modules
from edcap_dist.files.limits import MODEL_BYTES, check_bytes

# Our classifiers import scikit-learn, which takes most of a second, so other models are loaded without them.
if TYPE_CHECKING:
    from edcap_dist.classifiers.estimator import Classifier


@checks_keywords
def save_model(model: "Classifier", path: str | Path, overwrite: bool | None = None) -> None:
    """Write one of edcap-dist's fitted classifiers to a safetensors file.

    Parameters
    ----------
    model : Guard, EnAE, MLP, Ensemble, RMAggNet or CCAT
        The fitted classifier.
    path : str or Path
        The file to write. A failure leaves any earlier file as it was.
    overwrite : bool, optional
        Whether an existing file is replaced. By default it is, only if it is a model that edcap-dist saved.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn.datasets import load_iris
    >>> model = ed.EnAE(member="gaussian").fit(*load_iris(return_X_y=True))
    >>> ed.save_model(model, "iris.safetensors")
    >>> ed.load_model("iris.safetensors").classes_.tolist()
    [0, 1, 2]
    """
    from edcap_dist.classifiers.estimator import Classifier
    from edcap_dist.files import model_format

    if not isinstance(model, Classifier):
        raise InputError(
            f"save_model takes edcap-dist's own classifiers, not a {type(model).__name__}."
            " Save a scikit-learn model with skops.io.dump, to a file ending in .skops."
        )
    header, arrays = model_format.encode(model)
    target = check_destination(path, overwrite)
    try:
        write_tensors(target, header, arrays)
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror}.") from error


def check_destination(path: str | Path, overwrite: bool | None = None) -> Path:
    """Refuses a path that `save_model` would refuse, and makes its folder. Call it before a long fit."""
    target = user_path(path).resolve()
    if target.suffix.lower() in loading.SUFFIXES:
        raise InputError(f"{path} would be read as another format. Let the name end in .safetensors.")
    if target.exists():
        if not target.is_file():
            raise InputError(f"{path} is not a file. Give a file name, such as model.safetensors.")
        if not (is_ours(target) if overwrite is None else overwrite):
            raise InputError(
                f"{path} exists already. Choose another name, or pass --overwrite (overwrite=True)."
            )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder of {path}: {error.strerror}.") from error
    return target


@checks_keywords
def load_model(path: str | Path, trust: bool = False) -> Any:
    """Load a model from a file or from Python code.

    Parameters
    ----------
    path : str or Path
        A file from `save_model`, another library's model file, or a name in Python code, as `module:name`
        or `file.py:name`.
    trust : bool, default False
        Whether to load files that can run any code as they load, as all pickle formats can.

    Returns
    -------
    object
        The model, in a form that `scan` takes.

    Examples
    --------
    >>> import joblib
    >>> import edcap_dist as ed
    >>> from sklearn.svm import SVC
    >>> _ = joblib.dump(SVC().fit([[0], [1]], [0, 1]), "svm.joblib")
    >>> ed.load_model("svm.joblib", trust=True)
    SVC()
    """
    return load_from(path, trust, Path.cwd())


def load_from(path: str | Path, trust: bool, folder: Path) -> Any:
    """As `load_model`. The modules that a pickle needs may lie beside it, or in the folder."""
    if reference := python_models.split_reference(str(path)):
        return python_models.load(*reference)
    source = user_path(path)
    try:
        suffix = true_ending(source)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from error
    if suffix == ".toml":
        raise InputError(f"{path} is a recipe, not a trained model. Run `edcap-dist train` with it first.")
    if suffix == ".py":
        raise InputError(f"Say which name in {path} is the model, as in {path}:predict.")
    if suffix in loading.SUFFIXES:
        if trust:
            import_own_modules(source, folder)
        return loading.load(source, trust, suffix)
    with naming(path):
        check_bytes(source.stat().st_size, MODEL_BYTES)
    try:
        header, arrays = read_tensors(source)
    except InputError as error:
        if suffix == ".safetensors":
            raise
        raise InputError(
            f"{error} Other formats are known by their ending: {', '.join(loading.SUFFIXES)}."
        ) from error
    from edcap_dist.files import model_format

    return model_format.decode(header, arrays, source, trust)


def load_with_network(path: Path, network: Any) -> "Classifier":
    """One of our classifiers, with this network in place of the one that is pickled in its file. It needs no trust."""
    from edcap_dist.files import embedded, model_format

    (header, arrays), (suffix, content) = read_tensors(path), embedded.pack(network)
    arrays["embedded/network"] = np.frombuffer(content, np.uint8)
    return model_format.decode(header | {"embedded": {"network": suffix}}, arrays, path, trust=True)


def model_name(name: str) -> str:
    """What a report calls the model that `load_model` finds under this name."""
    reference = python_models.split_reference(name)
    return reference[1] if reference else Path(name).stem


def located(name: str, folder: Path) -> str:
    """The name as seen from the folder, in a form that means the same in any working folder."""
    if reference := python_models.split_reference(name):
        return f"{python_models.source_of(reference[0], folder) or reference[0]}:{reference[1]}"
    return str((folder / user_path(name)).resolve())


def files_of(name: str) -> list[Path]:
    """The files that hold a model, found without running any code. An installed module has none."""
    if reference := python_models.split_reference(name):
        return list(filter(None, [python_models.source_of(reference[0], Path.cwd())]))
    path = user_path(name)
    if path.suffix.lower() != ".onnx":
        return [path]
    from edcap_dist.files.foreign import onnx_file

    return [path, *onnx_file.read(path)[1]]

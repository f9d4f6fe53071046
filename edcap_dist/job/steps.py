"""The steps that commands and jobs share: reading rows and models, building a guard, and training into a file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from edcap_dist.audit.outliers import columns_like
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ClusterOptions, TableOptions
from edcap_dist.files.datasets import load_table
from edcap_dist.files.images import is_image_source, load_images
from edcap_dist.files.models import check_destination, load_from, load_with_network, save_model
from edcap_dist.files.tables import ImageTable, Table, image_table
from edcap_dist.report.progress import Meter, say
from edcap_dist.runtime.cluster.connection import Cluster
from edcap_dist.runtime.cluster.shipping import is_in_job_folder, pip_lines
from edcap_dist.store.locations import Location, is_url, store_path
from edcap_dist.store.locations.lease import held


def cluster_from(options: ClusterOptions, dry_run: bool = False) -> Cluster | None:
    """A dry run never connects, so it forecasts for workers without an address too."""
    if dry_run and options.address is None and options.workers is not None:
        return Cluster(workers=options.workers)
    if options.address is not None:
        # A private Ray has this process's own libraries.
        runtime_env = {"pip": pip_lines(options.pip)} if options.pip and options.address != "local" else None
        return Cluster(options.address, options.workers, options.start_timeout, runtime_env)
    if options.workers is not None:
        raise InputError("workers counts Ray's workers, so it needs an address, such as 'local'.")
    return None


def read_rows(
    source: str,
    options: TableOptions,
    models: Iterable[Any] = (),
    part: str | None = None,
    classes: list[Any] | None = None,
    needed: set[str] | None = None,
) -> Table:
    """Read images (the "train" or "test" part), or the table that these models expect, and say what was read."""
    with on_disk(source) as path:
        if is_image_source(path):
            images = image_table(*load_images(path, split=part))
            say(f"Read {len(images.X):,} images of {' x '.join(map(str, images.shape))}.")
            return images
        if part is not None:
            raise InputError(f"Only images have a {part} part, and {source} is a table.")
        table = load_table(path, options, list(models), classes, needed)
    say("\n".join(table.notes))
    return replace(table, notes=())


def read_outside_rows(source: str, like: Table) -> Table:
    """Rows of no class, to set against these."""
    return replace(read_rows(source, columns_like(like)), y=None)


def open_model(name: str, trust: bool, folder: Path | None = None) -> Any:
    """A pickle's own modules may lie in the folder, which by default is the working one."""
    with on_disk(name) as path:
        return load_from(path, trust, folder or Path.cwd())


def open_with_network(name: str, network: Any) -> Any:
    with on_disk(name) as path:
        return load_with_network(Path(path), network)


def output_at(name: str) -> Location:
    output = store_path(name)
    if output.local and is_in_job_folder(output.local):
        raise InputError(
            f"{output} is in the Ray job's temporary folder, and would be lost with it. "
            "Give an s3:// URL, or an absolute path on a disk that all nodes share."
        )
    return output


def check_model_file(file: Location, overwrite: bool) -> None:
    """Refuses now what could not be saved after a long fit."""
    if file.local:
        check_destination(file.local, overwrite)
    elif not file.name.endswith(".safetensors"):
        raise InputError(f"Let the name of {file} end in .safetensors.")
    elif file.exists() and not overwrite:
        raise InputError(f"{file} exists already. Choose another name, or pass --overwrite.")


def train_into(
    file: Location,
    estimator: Any,
    rows: Table,
    cluster: Cluster | None,
    overwrite: bool = False,
    before_saving: Callable[[], object] = lambda: None,
) -> None:
    """Fit and save. An interrupted fit continues from a folder beside the file, which is removed at the end."""
    if rows.y is None and estimator.__sklearn_tags__().target_tags.required:
        raise InputError(f"{type(estimator).__name__} needs labels. EnAE can learn a table that has none.")
    X = rows.X.to_numpy().reshape(-1, *rows.shape) if isinstance(rows, ImageTable) else rows.X
    checkpoints = file.parent / f".{file.name}.checkpoints"
    with held(checkpoints), TemporaryDirectory(prefix="edcap-dist-") as scratch:
        check_model_file(file, overwrite)
        with closing(Meter(f"Training {Path(file.name).stem}", "epochs")) as meter:
            estimator.fit(X, rows.y, cluster=cluster, checkpoints=checkpoints, progress=meter.update)
        before_saving()
        save_model(estimator, path := file.local or Path(scratch, file.name), overwrite=overwrite)
        if not file.local:
            file.write(path.read_bytes())
    checkpoints.delete_all()


@contextmanager
def on_disk(name: str) -> Iterator[str]:
    """The name itself or, for a URL, that of a temporary copy."""
    if not is_url(name):
        yield name
        return
    source = store_path(name)
    if (content := source.read()) is None:
        raise InputError(f"There is no file at {source}.")
    with TemporaryDirectory(prefix="edcap-dist-") as scratch:
        Path(scratch, source.name).write_bytes(content)
        yield str(Path(scratch, source.name))


def build_guard(model: Any, parameters: Mapping[str, Any]) -> Any:
    """An unfitted Guard, or an error that names the wrong parameter."""
    # Imported here, since scikit-learn is slow to load and most commands do without it.
    from edcap_dist.classifiers.guard import Guard
    from edcap_dist.classifiers.parameters import check_parameters

    if "estimator" in parameters:
        raise InputError("estimator is no parameter here: `guard` names the model.")
    check_parameters(Guard, parameters)
    guard = Guard(model, **parameters)
    guard.check_parameters()
    return guard

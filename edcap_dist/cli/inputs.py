"""The models and rows that a command line names."""

from argparse import Namespace
from functools import partial
from typing import Any

from edcap_dist.cli.flags import options_from
from edcap_dist.core.options import TableOptions
from edcap_dist.files.models import model_name
from edcap_dist.files.tables import Table
from edcap_dist.job.steps import open_model, read_rows


def open_models(arguments: Namespace) -> dict[str, Any]:
    stems = [model_name(path) for path in arguments.models]
    names = stems if len(set(stems)) == len(stems) else arguments.models
    return {
        name: open_model(path, arguments.trust) for name, path in zip(names, arguments.models, strict=True)
    }


def read_both(arguments: Namespace, models: dict[str, Any]) -> tuple[Table, Table | None]:
    """The training rows and the held-out ones."""
    read = partial(read_rows, options=options_from(arguments, TableOptions), models=models.values())
    return read(arguments.data), read(arguments.test) if arguments.test else None

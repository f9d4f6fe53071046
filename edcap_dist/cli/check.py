"""The `check` command. It has a module of its own, so that it imports nothing that only scans need."""

from argparse import Namespace
from pathlib import Path

from edcap_dist.classifiers.guard import Guard
from edcap_dist.cli.parser import options_from
from edcap_dist.cli.results import CHECK_FAILED, CommandResult
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import CheckOptions, TableOptions
from edcap_dist.core.values import json_lines
from edcap_dist.files.tables.new_rows import read_new_rows
from edcap_dist.job import steps
from edcap_dist.report import outputs
from edcap_dist.report.progress import say
from edcap_dist.report.rejected import CheckedRows


def check(arguments: Namespace) -> CommandResult:
    options, reading = options_from(arguments, CheckOptions), options_from(arguments, TableOptions)
    file = arguments.output and outputs.REJECTED.checked(steps.output_at(arguments.output))
    if file and file.local and file.local.resolve() == Path(arguments.data).resolve():
        raise InputError(f"{file} is the table to check. Choose another name for the rejected rows.")
    guard = steps.open_model(arguments.guard, arguments.trust)
    if not isinstance(guard, Guard) or not hasattr(guard, "gates_"):
        raise InputError(f"{arguments.guard} is not a fitted guard. Make one with `edcap-dist guard`.")
    guard = guard if options.recall is None else guard.at(options.recall)
    names = list(guard.feature_names_in_) if hasattr(guard, "feature_names_in_") else None
    with steps.on_disk(arguments.data) as path:
        rows = read_new_rows(
            Path(path), names, guard.n_features_in_, guard.feature_levels_, reading.features, reading.sheet
        )
    say("\n".join(rows.notes))
    checked = CheckedRows.of(guard, rows)
    if file:
        outputs.REJECTED.write(file, outputs.as_csv(checked.table()))
        say(f"Saved {arguments.output}.")
    failed = options.max_rejected is not None and checked.share > options.max_rejected
    if failed:
        say(
            f"Failed: {checked.share:.2%} of the rows are rejected, and at most {options.max_rejected:.2%} may be."
        )
    results = json_lines([checked.to_dict()]) if arguments.json else checked.summary()
    return CommandResult(results, CHECK_FAILED * failed)

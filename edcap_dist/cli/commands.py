"""A function for each command that takes tables, models or a store. `jobs` has those that take a job file.

What is slow to import, and is needed by only one command, is imported by that command.
"""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from edcap_dist.api.scans import open_scan, save_grid
from edcap_dist.attacks.options import AttackOptions
from edcap_dist.audit.diff import run_diff
from edcap_dist.audit.ignored import needed_columns
from edcap_dist.audit.outliers import with_outliers
from edcap_dist.audit.request import ScanRequest, advice_for, asked_spacing, grid_over, scan_request
from edcap_dist.audit.run import run_scans
from edcap_dist.audit.sweep import RECALLS, at_recalls, curve_table, run_sweep
from edcap_dist.cli.parser import options_from
from edcap_dist.cli.results import CHECK_FAILED, CommandResult, DiffOutputs, ReportOutputs, attack_lines
from edcap_dist.core.errors import InputError
from edcap_dist.core.options import ClusterOptions, DiffGateOptions, ScanOptions, TableOptions
from edcap_dist.core.values import json_lines
from edcap_dist.files.datasets import with_names_of
from edcap_dist.files.models import model_name
from edcap_dist.files.tables import Table
from edcap_dist.job import steps
from edcap_dist.report.diffs.diff import Diff
from edcap_dist.report.formatting import markdown
from edcap_dist.report.gate import QualityGate
from edcap_dist.report.progress import say
from edcap_dist.report.report import Report
from edcap_dist.runtime.cluster.connection import Cluster

_COMPARED_ROWS = 5000
_GUARD_PARAMETERS = ("recall", "gate", "log_scale", "threshold", "reject_label")


def scan(arguments: Namespace) -> CommandResult:
    outputs, models = ReportOutputs.of(arguments), _open_models(arguments)
    reports = run_scans(_request(arguments, models, outputs.gate), models, subgroups=len(models) > 1)
    return CommandResult() if arguments.dry_run else outputs.write(reports)


def diff(arguments: Namespace) -> CommandResult:
    outputs, paths = DiffOutputs.of(arguments), arguments.models
    models = {
        side: steps.open_model(path, arguments.trust)
        for side, path in zip(("old", "new"), paths, strict=True)
    }
    old, new = map(model_name, paths)
    names = (old, new) if old != new else (Path(paths[0]).name, Path(paths[1]).name)
    found = run_diff(_request(arguments, models, takes_names=True), names, list(models.values()))
    return outputs.write(found) if found else CommandResult()


def sweep(arguments: Namespace) -> CommandResult:
    options, models = options_from(arguments, ScanOptions), _open_models(arguments)
    needed = needed_columns(models.values(), options) if arguments.steps is None else None
    cluster, tables = _cluster(arguments), _read_tables(arguments, models, needed)
    outliers = _outliers(arguments, tables[0])
    swept = run_sweep(models, *tables, options, arguments.steps, cluster, progress=True, outliers=outliers)
    if arguments.json:
        say(swept.conclusion)
        return CommandResult(json_lines(line for each in swept.values() for line in each.to_dicts()))
    return CommandResult(repr(swept))


def report(arguments: Namespace) -> CommandResult:
    outputs, stored = ReportOutputs.of(arguments), open_scan(arguments.store, verify=arguments.verify)
    reports: list[Any] = [stored] if isinstance(stored, Report | Diff) else list(stored.values())
    if isinstance(stored, Diff):
        if outputs.gate or outputs.csv or outputs.attacks:
            raise InputError(f"{arguments.store} holds a diff, which takes --max-changed and --examples.")
        results, code = DiffOutputs.of(arguments).write(stored)
    elif arguments.examples or options_from(arguments, DiffGateOptions) != DiffGateOptions():
        raise InputError(f"--max-changed and --examples are for a diff, and {arguments.store} holds a scan.")
    else:
        results, code = outputs.write(reports)
    return CommandResult(results, CHECK_FAILED if any(each.damaged_shards for each in reports) else code)


def grid(arguments: Namespace) -> CommandResult:
    options = options_from(arguments, ScanOptions)
    table = steps.read_rows(arguments.data, options_from(arguments, TableOptions))
    if options.cells is None and options.step is None:
        advice = advice_for(table, asked_spacing(options))
        chosen, reasons = advice.grid, f"{advice!r}\n\n"
        if advice.spacing == "equal":
            reasons += f"{markdown(advice.table.reset_index())}\n\n"
    else:
        chosen, reasons = grid_over(table, options.cells, asked_spacing(options) or "equal", options.step), ""
    if arguments.output:
        save_grid(chosen, arguments.output)
        say(f"Saved {arguments.output}.")
    return CommandResult(reasons + chosen.describe())


def train(arguments: Namespace) -> CommandResult:
    from edcap_dist.files.recipes import build_estimator

    estimator, file = build_estimator(arguments.recipe), steps.output_at(arguments.output)
    cluster = _cluster(arguments)
    steps.check_model_file(file, arguments.overwrite)
    rows = steps.read_rows(arguments.data, options_from(arguments, TableOptions))
    steps.train_into(file, estimator, rows, cluster, arguments.overwrite)
    say(f"Saved {arguments.output}.")
    return CommandResult()


def guard(arguments: Namespace) -> CommandResult:
    if not arguments.curve and (arguments.test or "cells" in arguments or "step" in arguments):
        raise InputError("--test, --cells and --step are for --curve.")
    model, file = steps.open_model(arguments.model, arguments.trust), steps.output_at(arguments.output)
    parameters = {name: value for name, value in vars(arguments).items() if name in _GUARD_PARAMETERS}
    guarded = steps.build_guard(model, parameters)
    cluster = _cluster(arguments)
    steps.check_model_file(file, arguments.overwrite)
    if arguments.onnx:
        from edcap_dist.classifiers.export.writing import destination

        destination(steps.output_at(arguments.onnx))
    rows, test = _read_tables(arguments, {arguments.model: model})
    size = ScanOptions(cells=getattr(arguments, "cells", None), step=getattr(arguments, "step", None))
    request = scan_request(rows, test, size, cluster=cluster) if arguments.curve else None
    steps.train_into(file, guarded, rows, cluster, arguments.overwrite)
    say(f"Saved {arguments.output}, with gates that accept {guarded.recall:.1%} of rows like these.")
    if arguments.onnx:
        exported = guarded.to_onnx(arguments.onnx, rows.X[:: 1 + len(rows.X) // _COMPARED_ROWS])
        if exported.has_model:  # Otherwise it has warned.
            say(str(exported))
    if request is None:
        return CommandResult()
    reports = run_scans(request, at_recalls(guarded, {*RECALLS, guarded.recall}), subgroups=True)
    return CommandResult(
        curve_table(reports).reset_index().to_string(index=False, float_format="{:.4g}".format)
    )


def attack(arguments: Namespace) -> CommandResult:
    from edcap_dist.audit.attack import AttackRequest

    options, columns = options_from(arguments, AttackOptions), options_from(arguments, TableOptions)
    file, models = steps.output_at(arguments.output) if arguments.output else None, _open_models(arguments)
    surrogate = steps.open_model(arguments.surrogate, arguments.trust) if arguments.surrogate else None
    reading = options_from(arguments, ScanOptions)
    read = partial(steps.read_rows, options=columns, models=models.values(), classes=reading.classes)
    table = AttackRequest(
        table=read(arguments.data, part=arguments.part),
        train=read(arguments.train) if arguments.train else None,
        options=options,
        reading=reading,
        cluster=_cluster(arguments),
        progress=True,
    ).run(models, surrogate, file, arguments.overwrite)
    return CommandResult(attack_lines(table, options.method) if arguments.json else markdown(table))


def _request(
    arguments: Namespace, models: dict[str, Any], gate: QualityGate | None = None, takes_names: bool = False
) -> ScanRequest:
    """With `takes_names`, a table without a header gets the models'. A scan keeps x1, x2, ..., as its stores do."""
    options, store = (
        options_from(arguments, ScanOptions),
        steps.output_at(arguments.output) if arguments.output else None,
    )
    needed = needed_columns(models.values(), options, arguments.grid or None, [store], gate)
    table, test = _read_tables(arguments, models, needed)
    outliers = _outliers(arguments, table)
    if takes_names:
        named = partial(with_names_of, list(models.values()))
        table, test, outliers = named(table), test and named(test), outliers and named(outliers)
    request = scan_request(
        table,
        test,
        options,
        arguments.grid or None,
        store=store,
        cluster=_cluster(arguments),
        progress=True,
        dry_run=arguments.dry_run,
        gate=gate,
    )
    return with_outliers(request, outliers)


def _open_models(arguments: Namespace) -> dict[str, Any]:
    paths, stems = arguments.models, [model_name(path) for path in arguments.models]
    names = stems if len(set(stems)) == len(stems) else paths
    return {name: steps.open_model(path, arguments.trust) for name, path in zip(names, paths, strict=True)}


def _read_tables(
    arguments: Namespace, models: dict[str, Any], needed: set[str] | None = None
) -> tuple[Table, Table | None]:
    """The training rows and the held-out ones."""
    columns, classes = options_from(arguments, TableOptions), options_from(arguments, ScanOptions).classes
    read = partial(steps.read_rows, options=columns, models=models.values(), classes=classes, needed=needed)
    return read(arguments.data), read(arguments.test) if arguments.test else None


def _outliers(arguments: Namespace, like: Table) -> Table | None:
    return steps.read_outside_rows(arguments.outliers, like) if arguments.outliers else None


def _cluster(arguments: Namespace) -> Cluster | None:
    return steps.cluster_from(options_from(arguments, ClusterOptions), getattr(arguments, "dry_run", False))

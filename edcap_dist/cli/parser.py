"""The command line's grammar, with flags made from the options. It imports no large library, so --help is quick."""

import argparse
from argparse import ArgumentParser
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from msgspec import inspect, structs

import edcap_dist
from edcap_dist.attacks.options import MODEL_OPTIONS, AttackOptions
from edcap_dist.core.options import (
    Checked,
    CheckOptions,
    ClusterOptions,
    DiffGateOptions,
    GateOptions,
    Options,
    ScanOptions,
    TableOptions,
    checked,
)

_DATA = (
    "a table (CSV, TSV, spaced text, Excel, Parquet, ARFF or LIBSVM), sklearn:wine, sklearn:iris, or images"
)
_MODEL = "a model's file, or module:function; a pickle needs --trust"
_DASHBOARD = (
    "the cluster's dashboard (default: RAY_API_SERVER_ADDRESS, RAY_ADDRESS, or a Ray on this machine)"
)
_SUBJECT = "a job's id, name, file or output; or a store"
_ATTACKS = "show this output of attack --json on the page"


class _Version(argparse.Action):
    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        print(edcap_dist.__version__)
        parser.exit()


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="edcap-dist",
        description="Audit classifiers: label every cell of a grid over the input space, and report EDCAP.",
        epilog="Exit codes: 0 done, 1 a check failed, 2 bad input, 3 a run failed, 130 interrupted.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    scan = command("scan", "label every cell of a grid with each model, and report EDCAP")
    attack = command("attack", "attack each model, and report the shares correct, rejected and incorrect")
    diff = command("diff", "find where two models give different labels")
    sweep = command("sweep", "scan the models on grids of several sizes, and say whether their ranking holds")
    grid = command("grid", "advise a grid for the rows, and save it or one of a given size")
    train = command("train", "fit a classifier, and save it")
    guard = command("guard", "put gates before a model, so that it rejects what is unlike the rows")
    check = command("check", "say which rows of a table a saved guard rejects, and why")
    report = command("report", "show the results of a stored scan, or how far it got")
    run = command("run", "train, scan and attack as a job file says; flags override the file")
    submit = command("submit", "run a job file on a cluster, through Ray's Jobs API; flags override the file")
    status = command("status", "show how far a job or a store has got, or list the cluster's jobs")
    stop = command("stop", "stop a job, or the run that writes to a store; its finished work is kept")
    fetch = command("fetch", "copy a job's results to this machine")

    for each in (scan, diff, sweep, attack, grid, train, guard):
        each.add_argument("data", help=_DATA)
    for each in (scan, sweep, attack):
        each.add_argument("models", nargs="+", metavar="model", help=_MODEL)

    diff.add_argument("models", nargs=2, metavar="model", help=f"the old and the new one: {_MODEL}")
    _value(diff, "--html", "FILE", "write the diff as a page; it quotes some real rows")

    for each in (scan, diff):
        _output(each, "STORE", "a folder or s3:// URL to keep the scan in, and resume from")
    for each in (diff, report):
        _value(each, "--examples", "FILE", "write cells that a diff found changed as CSV")
        _add_flags(each, DiffGateOptions, "gate of a diff")

    sweep.add_argument("--steps", type=_numbers, metavar="A,B,...", help="the grids' steps; or list --cells")
    _add_flags(sweep, ScanOptions, "scan", without=("step", "details", "disk_budget_gb"))

    _output(grid, "FILE", "a JSON file for the grid, which --grid takes")
    _add_flags(grid, ScanOptions, "size", only=("cells", "step", "spacing"))
    _add_flags(grid, TableOptions, "table")

    _value(attack, "--surrogate", "MODEL", "attack this one, and try its rows on the others")
    _value(attack, "--train", "TABLE", "the training rows, which count towards the ranges")
    attack.add_argument("--part", choices=("train", "test"), help="the part of a set of images")
    _output(attack, "FILE", "a .parquet file for the attacked rows")
    _add_flags(attack, AttackOptions, "attack")
    _add_flags(attack, ScanOptions, "model", only=MODEL_OPTIONS)

    train.add_argument("recipe", help="a recipe file, or enae, mlp, rmaggnet, ensemble or ccat")

    guard.add_argument("model", help=_MODEL)
    _switch(guard, "--curve", "also scan it at several recalls")
    _value(guard, "--onnx", "FILE", "also write it as one ONNX file, which needs only onnxruntime")
    gates = guard.add_argument_group("gates", argument_default=argparse.SUPPRESS)
    gates.add_argument("--recall", type=float, help="the share of new rows, like these, that they accept")
    gates.add_argument("--gate", metavar="TYPE", help="auto, table, gaussian, autoencoder or svm")
    gates.add_argument("--no-log-scale", dest="log_scale", action="store_false", help="keep features linear")
    _add_flags(guard, ScanOptions, "model and curve", only=("cells", "step", "threshold", "reject_label"))

    check.add_argument("data", help="a table of new rows")
    check.add_argument("guard", help="a file that the guard command or save_model wrote")
    _output(check, "FILE", "a CSV file for the rejected rows and their reasons")
    _switch(check, "--json", "print a line of JSON")
    _add_flags(check, CheckOptions, "check")
    _add_flags(check, TableOptions, "table", only=("features", "sheet"))

    report.add_argument("store", help="a store or a job's output, as a folder or s3:// URL")
    _switch(report, "--verify", "check all stored labels, and have the next run redo damaged shards")

    _switch(run, "--fenced", argparse.SUPPRESS)

    _switch(submit, "--no-wait", "print the job's id, and leave it running")

    _switch(status, "--json", "print a line of JSON")
    _output(fetch, "FOLDER", "where to put them (default: a folder named after the job)")
    for each in (status, stop, fetch):
        each.add_argument(
            "subject", metavar="job-or-store", nargs="?" if each is status else None, help=_SUBJECT
        )
    for each in (submit, status, stop, fetch):
        each.add_argument("--address", dest="dashboard", metavar="URL", help=_DASHBOARD)

    for each in (train, guard):
        _output(each, "FILE", "the .safetensors file to write", required=True)
    for each in (attack, train, guard):
        _switch(each, "--overwrite", "replace that file if it exists")
    for each in (scan, diff, sweep, guard):
        _value(each, "--test", "TABLE", "held-out rows, for precision, recall and F-score")
    for each in (run, submit):
        each.add_argument("job", help="a TOML job file")
        each.add_argument("--data", help="the table")
        _switch(each, "--quick", "use the file's [quick] settings")
        each.add_argument("--splits", type=int, help="how many random splits to repeat the job on")
        _output(each, "FOLDER", "a folder or s3:// URL for models and the store")
    for each in (scan, report):
        _value(each, "--html", "FILE", "write the audit as a page; it quotes some real rows")
        each.add_argument("--attacks", metavar="FILE", action="append", default=[], help=_ATTACKS)
        _value(each, "--counterexamples", "FILE", "write accepted points far from the data as CSV")
    for each in (scan, report, run, submit):
        _add_flags(each, GateOptions, "gate")
    for each in (scan, diff, run, submit):
        _value(each, "--grid", "FILE", "a saved grid, in place of --cells and --step")
        _switch(each, "--dry-run", "show the plan, and stop")
        _add_flags(each, ScanOptions, "scan")
    for each in (scan, diff, sweep, run, submit):
        _value(each, "--outliers", "TABLE", "your own rows that should be rejected")
    for each in (scan, diff, sweep, attack, guard, check, run, submit):
        _switch(each, "--trust", "load models that can run code, such as pickles")
    for each in (scan, diff, sweep, attack, report, run, submit):
        _switch(each, "--json", "print a line of JSON for each model")
    for each in (scan, diff, sweep, attack, train, guard, run, submit):
        _add_flags(each, TableOptions, "table")
        _add_flags(each, ClusterOptions, "cluster", without=["address"] * (each is submit))
    return parser


def options_from(arguments: argparse.Namespace, kind: type[Checked], base: Checked | None = None) -> Checked:
    """The flags that were given, over `base` or the defaults."""
    given = {name: value for name, value in vars(arguments).items() if name in kind.__struct_fields__}
    return checked(kind, ({} if base is None else structs.asdict(base)) | given, "The flags")


def _switch(parser: ArgumentParser, flag: str, text: str) -> None:
    parser.add_argument(flag, action="store_true", help=text)


def _value(parser: ArgumentParser, flag: str, metavar: str, text: str) -> None:
    parser.add_argument(flag, metavar=metavar, help=text)


def _output(parser: ArgumentParser, metavar: str, text: str, required: bool = False) -> None:
    parser.add_argument("-o", "--output", metavar=metavar, help=text, required=required)


def _numbers(text: str) -> list[float]:
    return list(map(float, text.split(",")))


def _add_flags(
    parser: ArgumentParser,
    kind: type[Options],
    title: str,
    without: Container[str] = (),
    only: Container[str] = (),
) -> None:
    """A flag for each option of a kind."""
    group = parser.add_argument_group(title)
    for field in inspect.type_info(kind).fields:  # type: ignore[attr-defined]
        if field.name in without or (only and field.name not in only):
            continue
        types = _types(field.type.type)
        text = field.type.extra_json_schema["description"]
        settings: dict[str, Any] = {"help": text, "default": argparse.SUPPRESS}
        if isinstance(field.default, bool):
            settings["action"] = argparse.BooleanOptionalAction if field.default else "store_true"
        elif isinstance(types[0], inspect.LiteralType):
            settings["choices"] = types[0].values
        else:
            settings["type"] = _parser(types)
            settings["metavar"] = "A,B,..." if isinstance(types[0], inspect.ListType) else None
        if field.default and field.default is not True:
            settings["help"] += f" (default: {field.default})"
        group.add_argument(f"--{field.name.replace('_', '-')}", **settings)


def _types(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _types(kind.type)
    members = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return [member for member in members if not isinstance(member, inspect.NoneType)]


def _parser(types: list[inspect.Type]) -> Callable[[str], Any]:
    """Reads numbers as numbers and lists at commas. What is wrong is left for `checked` to name."""
    lists = [kind for kind in types if isinstance(kind, inspect.ListType)]
    items = _parser(_types(lists[0].item_type)) if lists else None

    def parse(text: str) -> Any:
        if items is not None and ("," in text or len(types) == 1):
            return [items(item.strip()) for item in text.split(",")]
        if all(isinstance(kind, inspect.StrType) for kind in types):
            return text
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
        return {"true": True, "false": False}.get(text.lower(), text)

    return parse

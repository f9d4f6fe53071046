"""The command line's grammar. It imports no large library, so that --help is quick."""

import argparse

import edcap_dist
from edcap_dist.attacks.options import MODEL_OPTIONS, AttackOptions
from edcap_dist.cli.flags import add_flags
from edcap_dist.core.options import ClusterOptions, GateOptions, ScanOptions, TableOptions

_DATA = "a table (CSV, TSV, spaced text, Excel or Parquet), sklearn:wine, sklearn:iris, or images"
_MODEL = "a model's file, or module:function; a pickle needs --trust"


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(edcap_dist.__version__)
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="edcap-dist",
        description="Audit classifiers: label every cell of a grid over the input space, and report EDCAP.",
        epilog="Exit codes: 0 done, 1 a check failed, 2 bad input, 3 a run failed, 130 interrupted.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    scan = command("scan", "label every cell of a grid with each model, and report EDCAP")
    attack = command("attack", "attack each model, and report the shares correct, rejected and incorrect")
    sweep = command("sweep", "scan the models on grids of several sizes, and say whether their ranking holds")
    for each in (scan, sweep, attack):
        each.add_argument("data", help=_DATA)
        each.add_argument("models", nargs="+", metavar="model", help=_MODEL)
    scan.add_argument(
        "-o", "--output", metavar="STORE", help="a folder or s3:// URL to keep the scan in, and resume from"
    )
    sweep.add_argument(
        "--steps", type=_numbers, metavar="A,B,...", help="the grids' steps; or list their --cells"
    )
    add_flags(sweep, ScanOptions, "scan", without=("step", "details", "disk_budget_gb"))

    grid = command("grid", "advise a grid for the rows, and save it or one of a given size")
    grid.add_argument("data", help=_DATA)
    grid.add_argument("-o", "--output", metavar="FILE", help="a JSON file for the grid, which --grid takes")
    add_flags(grid, ScanOptions, "size", without=set(ScanOptions.__struct_fields__) - {"cells", "step"})
    add_flags(grid, TableOptions, "table")

    attack.add_argument(
        "--surrogate", metavar="MODEL", help="attack this one, and try its rows on the others"
    )
    attack.add_argument("--train", metavar="TABLE", help="the training rows, which count towards the ranges")
    attack.add_argument("--part", choices=("train", "test"), help="the part of a set of images")
    attack.add_argument("-o", "--output", metavar="FILE", help="a .parquet file for the attacked rows")
    attack.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    add_flags(attack, AttackOptions, "attack")
    add_flags(attack, ScanOptions, "model", without=set(ScanOptions.__struct_fields__) - set(MODEL_OPTIONS))

    train = command("train", "fit a classifier, and save it")
    train.add_argument("data", help=_DATA)
    train.add_argument("recipe", help="a recipe file, or enae, mlp, rmaggnet, ensemble or ccat")

    guard = command("guard", "put gates before a model, so that it rejects what is unlike the rows")
    guard.add_argument("data", help=_DATA)
    guard.add_argument("model", help=_MODEL)
    guard.add_argument("--curve", action="store_true", help="also scan it at several recalls")
    gates = guard.add_argument_group("gates", argument_default=argparse.SUPPRESS)
    gates.add_argument("--recall", type=float, help="the share of new rows, like these, that they accept")
    gates.add_argument("--gate", metavar="TYPE", help="gaussian, autoencoder or svm")
    gates.add_argument("--no-log-scale", dest="log_scale", action="store_false", help="keep features linear")
    taken = {"cells", "step", "threshold", "reject_label"}
    add_flags(guard, ScanOptions, "model and curve", without=set(ScanOptions.__struct_fields__) - taken)
    for each in (train, guard):
        each.add_argument(
            "-o", "--output", metavar="FILE", required=True, help="the .safetensors file to write"
        )
        each.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    for each in (scan, sweep, guard):
        each.add_argument("--test", metavar="TABLE", help="held-out rows, for precision, recall and F-score")

    report = command("report", "show the results of a stored scan, or how far it got")
    report.add_argument("store", help="a folder or s3:// URL")
    report.add_argument(
        "--verify",
        action="store_true",
        help="check all stored labels, and have the next run redo damaged shards",
    )

    run = command("run", "train, scan and attack as a job file says; flags override the file")
    run.add_argument("--fenced", action="store_true", help=argparse.SUPPRESS)

    submit = command("submit", "run a job file on a cluster, through Ray's Jobs API; flags override the file")
    submit.add_argument(
        "--address",
        dest="dashboard",
        metavar="URL",
        help="the cluster's dashboard (default: RAY_API_SERVER_ADDRESS, RAY_ADDRESS, or a Ray on this machine)",
    )
    submit.add_argument("--no-wait", action="store_true", help="print the job's id, and leave it running")

    for each in (run, submit):
        each.add_argument("job", help="a TOML job file")
        each.add_argument("--data", help="the table")
        each.add_argument("--quick", action="store_true", help="use the file's [quick] settings")
        each.add_argument("--splits", type=int, help="how many random splits to repeat the job on")
        each.add_argument(
            "-o", "--output", metavar="FOLDER", help="a folder or s3:// URL for models and the store"
        )
    for each in (scan, report):
        each.add_argument(
            "--html", metavar="FILE", help="write the audit as a page; it quotes some real rows"
        )
        each.add_argument(
            "--attacks",
            metavar="FILE",
            action="append",
            default=[],
            help="show this output of attack --json on the page",
        )
        each.add_argument(
            "--counterexamples", metavar="FILE", help="write accepted points far from the data as CSV"
        )
    for each in (scan, report, run, submit):
        add_flags(each, GateOptions, "gate")
    for each in (scan, run, submit):
        each.add_argument("--grid", metavar="FILE", help="a saved grid, in place of --cells and --step")
        each.add_argument("--dry-run", action="store_true", help="show the plan, and stop")
        add_flags(each, ScanOptions, "scan")
    for each in (scan, sweep, attack, guard, run, submit):
        each.add_argument(
            "--trust", action="store_true", help="load models that can run code, such as pickles"
        )
    for each in (scan, sweep, attack, report, run, submit):
        each.add_argument("--json", action="store_true", help="print a line of JSON for each model")
    for each in (scan, sweep, attack, train, guard, run, submit):
        add_flags(each, TableOptions, "table")
        add_flags(each, ClusterOptions, "cluster", without=["address"] * (each is submit))
    return parser


def _numbers(text: str) -> list[float]:
    return list(map(float, text.split(",")))

"""Parses the command line, and turns errors into messages and exit codes."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from edcap_dist.cli.flags import add_flags
from edcap_dist.errors import EdcapError, InputError
from edcap_dist.options import ClusterOptions, ScanOptions, TableOptions

BAD_INPUT, FAILED, INTERRUPTED = 2, 3, 130
_TABLE = "a table: CSV, TSV, spaced text, Excel or Parquet; or sklearn:wine, sklearn:iris"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        # Imported late, so that --help does not wait for the libraries.
        from edcap_dist.cli import commands

        # Ray's warnings, and whatever a model prints, must not end up among the results.
        with redirect_stdout(sys.stderr):
            reports = getattr(commands, arguments.command)(arguments)
        if reports and not getattr(arguments, "dry_run", False):
            print(commands.render(reports, arguments.json))
    except EdcapError as error:
        from edcap_dist.report.progress import say

        say(f"edcap-dist: {error}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    return 0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="edcap-dist",
        description="Audit classifiers: label every cell of a grid over the input space, and report EDCAP.",
        epilog="Exit codes: 0 done, 2 bad input, 3 a run failed, 130 interrupted.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")

    scan = command("scan", "label every cell of a grid with each model, and report EDCAP")
    scan.add_argument("data", help=_TABLE)
    scan.add_argument(
        "models", nargs="+", metavar="model", help="a .safetensors or .skops file; others with --trust"
    )
    scan.add_argument(
        "-o", "--output", metavar="STORE", help="keep labels and results here, and resume from here"
    )
    scan.add_argument("--test", metavar="TABLE", help="held-out rows, for precision, recall and F-score")

    train = command("train", "fit a classifier, and save it")
    train.add_argument("data", help=f"{_TABLE}; or images")
    train.add_argument("recipe", help="a recipe file, or enae, mlp, rmaggnet, ensemble or ccat")
    train.add_argument("-o", "--output", metavar="FILE", required=True, help="the .safetensors file to write")
    train.add_argument("--overwrite", action="store_true", help="replace that file if it exists")

    report = command("report", "show the results of a stored scan, or how far it got")
    report.add_argument("store")

    run = command("run", "train and scan as a job file says; flags override the file")
    run.add_argument("job", help="a TOML job file")
    run.add_argument("--data", help="the table")
    run.add_argument("-o", "--output", metavar="FOLDER", help="the folder for models and the store")

    for each in (scan, run):
        each.add_argument("--dry-run", action="store_true", help="show the plan, and stop")
        each.add_argument(
            "--trust", action="store_true", help="load model files that can run code, such as pickles"
        )
        add_flags(each, ScanOptions, "scan")
    for each in (scan, report, run):
        each.add_argument("--json", action="store_true", help="print a line of JSON for each model")
    for each in (scan, train, run):
        add_flags(each, TableOptions, "table")
        add_flags(each, ClusterOptions, "cluster")
    return parser

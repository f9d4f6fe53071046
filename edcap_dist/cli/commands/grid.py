"""`edcap-dist grid` advises and saves a grid."""

from argparse import Namespace

from edcap_dist.api import save_grid
from edcap_dist.audit.request import advice_for, grid_over
from edcap_dist.cli.delivery import Ending
from edcap_dist.cli.flags import options_from
from edcap_dist.core.options import ScanOptions, TableOptions
from edcap_dist.job.steps import read_rows
from edcap_dist.report.frames import markdown
from edcap_dist.report.progress import say


def perform(arguments: Namespace) -> Ending:
    options, table = (
        options_from(arguments, ScanOptions),
        read_rows(arguments.data, options_from(arguments, TableOptions)),
    )
    if options.cells is None and options.step is None:
        advice = advice_for(table)
        chosen, reasons = advice.grid, f"{advice!r}\n\n{markdown(advice.table.reset_index())}\n\n"
    else:
        chosen, reasons = grid_over(table, options.cells, options.step), ""
    if arguments.output:
        save_grid(chosen, arguments.output)
        say(f"Saved {arguments.output}.")
    return Ending(reasons + chosen.describe())

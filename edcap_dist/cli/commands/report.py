"""`edcap-dist report` shows a stored scan."""

from argparse import Namespace

from edcap_dist.api import open_scan
from edcap_dist.cli.delivery import CHECK_FAILED, Delivery, Ending
from edcap_dist.report.report import Report


def perform(arguments: Namespace) -> Ending:
    delivery, stored = Delivery.of(arguments), open_scan(arguments.store, verify=arguments.verify)
    reports = [stored] if isinstance(stored, Report) else list(stored.values())
    results, code = delivery.deliver(reports)
    return Ending(results, CHECK_FAILED if any(each.damaged_shards for each in reports) else code)

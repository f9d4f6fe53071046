"""A job's diffs between its models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edcap_dist.audit.diff import run_diff
from edcap_dist.audit.request import ScanRequest
from edcap_dist.job.definition import DiffEntry
from edcap_dist.report.diffs.diff import Diff
from edcap_dist.report.progress import say
from edcap_dist.store.locations import Location


def run_diffs(
    entries: Mapping[str, DiffEntry], request: ScanRequest, folder: Location, models: Mapping[str, Any]
) -> dict[str, Diff]:
    """Each on the request's grid, with a store and a page of its own in the folder."""
    diffs = {}
    for name, entry in entries.items():
        page, names = folder / f"{name}.html", (entry.old, entry.new)
        own = replace(request, store=folder / f"{name}.zarr", estimate_store=folder / f"{name}.estimate")
        # In a dry run, some models may not be trained yet.
        if set(names) <= set(models) and (diff := run_diff(own, names, [models[each] for each in names])):
            diffs[name] = diff
            if request.options.details:
                diff.to_html(page)
                say(f"Wrote {page}.")
            else:
                page.delete()
    return diffs

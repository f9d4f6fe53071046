"""Audit classifiers: label every cell of a grid over the input space and report the EDCAP criterion."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edcap_dist.core import old_pickles as _old_pickles  # noqa: F401  (it installs an import hook)

# Here and not in the metadata, which does not travel to a cluster with the package.
__version__ = "0.1.0"

# Resolved on first use, so that `--help` and the workers start without torch, Ray or Zarr.
_MODULE_OF = {
    "CCAT": "classifiers.ccat",
    "Cluster": "runtime.cluster.connection",
    "Comparison": "report.comparison",
    "Diff": "report.diffs.diff",
    "EdcapError": "core.errors",
    "EnAE": "classifiers.enae",
    "Ensemble": "classifiers.ensemble",
    "Grid": "core.grid",
    "Guard": "classifiers.guard",
    "InputError": "core.errors",
    "MLP": "classifiers.mlp",
    "RMAggNet": "classifiers.rmaggnet",
    "Report": "report.report",
    "RunError": "core.errors",
    "advise": "api.scans",
    "attack": "api.attacks",
    "compare": "api.comparisons",
    "diff": "api.diffs",
    "estimate": "api.scans",
    "load_grid": "files.grid_file",
    "load_images": "files.images",
    "load_model": "files.models",
    "open_scan": "api.scans",
    "read_table": "files.tables",
    "recall_curve": "api.comparisons",
    "save_grid": "api.scans",
    "save_model": "files.models",
    "scan": "api.scans",
    "sweep": "api.comparisons",
}


def _export(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_OF)


# Type checkers see the same names as plain imports, and no `__getattr__`, which would let any name pass.
if TYPE_CHECKING:
    from edcap_dist.api.attacks import attack as attack
    from edcap_dist.api.comparisons import compare as compare
    from edcap_dist.api.comparisons import recall_curve as recall_curve
    from edcap_dist.api.comparisons import sweep as sweep
    from edcap_dist.api.diffs import diff as diff
    from edcap_dist.api.scans import advise as advise
    from edcap_dist.api.scans import estimate as estimate
    from edcap_dist.api.scans import open_scan as open_scan
    from edcap_dist.api.scans import save_grid as save_grid
    from edcap_dist.api.scans import scan as scan
    from edcap_dist.classifiers.ccat import CCAT as CCAT
    from edcap_dist.classifiers.enae import EnAE as EnAE
    from edcap_dist.classifiers.ensemble import Ensemble as Ensemble
    from edcap_dist.classifiers.guard import Guard as Guard
    from edcap_dist.classifiers.mlp import MLP as MLP
    from edcap_dist.classifiers.rmaggnet import RMAggNet as RMAggNet
    from edcap_dist.core.errors import EdcapError as EdcapError
    from edcap_dist.core.errors import InputError as InputError
    from edcap_dist.core.errors import RunError as RunError
    from edcap_dist.core.grid import Grid as Grid
    from edcap_dist.files.grid_file import load_grid as load_grid
    from edcap_dist.files.images import load_images as load_images
    from edcap_dist.files.models import load_model as load_model
    from edcap_dist.files.models import save_model as save_model
    from edcap_dist.files.tables import read_table as read_table
    from edcap_dist.report.comparison import Comparison as Comparison
    from edcap_dist.report.diffs.diff import Diff as Diff
    from edcap_dist.report.report import Report as Report
    from edcap_dist.runtime.cluster.connection import Cluster as Cluster
else:
    __all__, __getattr__ = sorted(_MODULE_OF), _export

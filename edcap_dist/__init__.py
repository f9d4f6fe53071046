"""Audit classifiers: label every cell of a grid over the input space and report the EDCAP criterion."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that `--help` and the workers start without torch, Ray or Zarr.
_MODULE_OF = {
    "CCAT": "classifiers.ccat",
    "Cluster": "runtime.cluster.connection",
    "Comparison": "report.comparison",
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
    "advise": "api",
    "attack": "api",
    "compare": "api",
    "estimate": "api",
    "load_grid": "files.grid_file",
    "load_images": "files.images",
    "load_model": "files.models",
    "open_scan": "api",
    "read_table": "files.tables",
    "recall_curve": "api",
    "save_grid": "api",
    "save_model": "files.models",
    "scan": "api",
    "sweep": "api",
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("edcap-dist")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__

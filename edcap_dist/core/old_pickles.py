"""An import hook that lets pickle and joblib find the classes that have been moved or renamed.

A pickle names the module of each class in it, and loads the class from there. Importing the package installs the
hook, which gives each module of `MOVED` its old names back and makes an empty module for one that is gone.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_PACKAGE = "edcap_dist."
# For each old module, where its pickled classes and functions are now. A package that is gone needs an empty row.
MOVED: dict[str, dict[str, str]] = {
    "grid": {"Axis": "core.axis.Axis", "Grid": "core.grid.Grid"},
    "members": {},
    "members.plan": {
        "FittedMember": "classifiers.members.plan.FittedMember",
        "Network": "classifiers.members.plan.Architecture",
    },
    "classifiers.gates.bending": {"Bend": "classifiers.gates.coordinates.LogTransform"},
    "classifiers.gates.frames": {"Frame": "classifiers.gates.coordinates.Whitening"},
    "lowering.adapters": {
        "_on_shaped_rows": "lowering.calling.adapters._on_shaped_rows",
        "_with_transform_output": "lowering.calling.adapters._with_transform_output",
    },
    "lowering.inputs": {"Feed": "lowering.calling.inputs.Feed"},
    "lowering.labellers": {"ModelLabeller": "lowering.calling.labellers.ModelLabeller"},
    "lowering.outputs": {"Decoder": "lowering.calling.outputs.Decoder"},
    "lowering.replica": {
        "Replica": "lowering.pytorch.network.TorchNetwork",
        "ReplicaLabeller": "lowering.pytorch.network.TorchLabeller",
    },
    "lowering.onnx.signature": {"Port": "lowering.onnx.protos.Port"},
    "lowering.onnx.runtime": {"Runtime": "lowering.onnx.runtime.OnnxSession"},
}


class _OldModules:
    """The finder and the loader of the modules in `MOVED`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE) or name.removeprefix(_PACKAGE) not in MOVED:
            return None
        spec: Any = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        spec.loader_state, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the usual empty module."""

    def exec_module(self, module: ModuleType) -> None:
        moved = MOVED[module.__name__.removeprefix(_PACKAGE)]

        def find_moved(name: str) -> Any:
            if name not in moved:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            place, _, new_name = moved[name].rpartition(".")
            return getattr(import_module(_PACKAGE + place), new_name)

        vars(module)["__getattr__"] = find_moved
        if (spec := module.__spec__) and spec.loader_state:  # The module still exists.
            module.__loader__ = spec.loader = spec.loader_state
            spec.loader_state.exec_module(module)


sys.meta_path.insert(0, _OldModules())

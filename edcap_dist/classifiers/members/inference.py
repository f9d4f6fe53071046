"""Running fitted members that are torch modules."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from edcap_dist.classifiers.members.devices import choose_device
from edcap_dist.classifiers.members.plan import Device, FittedMember
from edcap_dist.classifiers.members.stacks import Single

_BATCH_ROWS = 500
# Modules stay on their device between calls. Held here, they are not pickled with the classifier.
_LOADED: WeakKeyDictionary[FittedMember, Single] = WeakKeyDictionary()


@torch.no_grad()
def module_outputs(members: list[FittedMember], inputs: np.ndarray, wanted: Device) -> np.ndarray:
    """The `(rows, members, outputs)` results for `(rows, features)` float32 inputs."""
    # A model trained on a GPU must still predict on a machine without one.
    device = choose_device("cpu" if wanted == "cpu" else "auto", worthwhile=True)
    modules = [module_of(member).to(device) for member in members]
    results = []
    for rows in torch.from_numpy(inputs).split(_BATCH_ROWS):
        batch = rows.to(device).reshape(1, -1, *members[0].network.input_shape)
        results.append(torch.stack([module(batch)[0] for module in modules], 1).cpu())
    return torch.cat(results).double().numpy()


def module_of(member: FittedMember) -> Single:
    if member not in _LOADED:
        module = Single(member.network, 0, bfloat16=False)
        module.load_state_dict({name: torch.tensor(array) for name, array in member.weights.items()})
        _LOADED[member] = module.eval()
    return _LOADED[member]

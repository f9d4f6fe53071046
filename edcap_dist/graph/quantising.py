"""A dense layer in 16-bit whole numbers, which some processors multiply twice as fast as floats."""

from dataclasses import dataclass

import numpy as np

from edcap_dist.graph import nodes

# Inputs that are summed in 32 bits before the sum becomes a float. They come in pairs.
_MOST_IN_A_RUN = 128
# For a full run, the rounding of inputs up to this size matches that of the weights.
_LARGEST_INPUT, _LARGEST_WEIGHT, _LARGEST_SUM = 6000, 2**15 - 2, 2**31 - 1
# A narrow range far from 0 is widened, so that its offset is still a whole number in float32.
_LEAST_RELATIVE_RADIUS, _LEAST_RADIUS = 2.0**-8, 1e-15
# In a smaller layer, rounding the inputs costs what the products save.
_FEWEST_INPUTS, _FEWEST_OUTPUTS = 32, 24


@dataclass(frozen=True)
class Quantised:
    """A quantised layer: `bias` plus, for each run, `steps * (round(x * scales - offsets) @ weights)`."""

    scales: np.ndarray  # (inputs,)
    offsets: np.ndarray  # (inputs,) whole numbers
    weights: np.ndarray  # (runs, run, outputs) int16, with zeros past the last input
    steps: np.ndarray  # (runs, outputs)
    bias: np.ndarray  # (outputs,)
    error: np.ndarray  # (outputs,) the most that this differs from the true layer, in float32


def is_worth_quantising(node: nodes.Node) -> bool:
    return (
        isinstance(node, nodes.Affine)
        and isinstance(node.source, nodes.Activation | nodes.Sum | nodes.Normalise | nodes.Product)
        and node.source.width >= _FEWEST_INPUTS
        and node.width >= _FEWEST_OUTPUTS
    )


def quantised(node: nodes.Affine, low: np.ndarray, high: np.ndarray) -> Quantised:
    """For inputs within these `(inputs,)` limits, no sum of a run can overflow."""
    middle = (high + low) / 2
    radius = np.maximum((high - low) / 2, _LEAST_RELATIVE_RADIUS * abs(middle) + _LEAST_RADIUS)
    scales = _float32((_LARGEST_INPUT - 2) / radius)
    offsets = np.rint(middle * scales)
    for_one = node.weights / scales[:, None]

    runs = -(-len(scales) // _MOST_IN_A_RUN)
    run = 2 * -(-len(scales) // (2 * runs))
    exact = np.pad(for_one, ((0, runs * run - len(scales)), (0, 0))).reshape(runs, run, node.width)
    # Rounding adds up to a half to each weight, and `run` leaves room for that and for the steps' own.
    room = _LARGEST_SUM / _LARGEST_INPUT - run
    least_steps = np.maximum(abs(exact).sum(axis=1) / room, abs(exact).max(axis=1) / _LARGEST_WEIGHT)
    steps = _float32(np.maximum(least_steps, np.finfo(np.float32).tiny))
    weights = np.rint(exact / steps[:, None])

    bias, total = node.bias + offsets @ for_one, abs(for_one).sum(axis=0)
    of_weights = _LARGEST_INPUT * abs(exact - weights * steps[:, None]).sum(axis=(0, 1))
    of_floats = (runs + 3) * 2.0**-24 * (abs(bias) + _LARGEST_INPUT * total + of_weights)
    error = total / 2 + of_weights + of_floats
    return Quantised(scales, offsets, weights.astype(np.int16), steps, bias, error)


def _float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).astype(np.float64)

"""Products of two nodes. Exporters spell out SiLU, GELU and mish as products, which are put together again here.

One activation is cheaper than a product, and its bounds are far tighter.
"""

from math import sqrt

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.lowering.heads import scaled

# Rescalings that are the same on paper differ by less than this.
_SAME = 1e-15


def product(a: nodes.Node, b: nodes.Node) -> nodes.Node:
    return _gated(a, b) or _gated(b, a) or nodes.Product((a, b))


def _gated(x: nodes.Node, gate: nodes.Node) -> nodes.Node | None:
    """The product as one activation, if `gate` is the right function of a multiple of `x`."""
    function, height, offset = _unscaled(gate)
    match function:
        case nodes.Activation(z, "sigmoid") if not offset.any():
            whole = nodes.Activation(z, "silu")
        case nodes.Activation(nodes.Activation(z, "softplus"), "tanh") if not offset.any():
            whole = nodes.Activation(z, "mish")
        case nodes.Activation(z, "erf") if np.array_equal(offset, height):
            whole, height = nodes.Activation(scaled(z, sqrt(2)), "gelu"), height * sqrt(2)
        case _:
            return None
    (x_base, x_scale, x_offset), (z_base, z_scale, z_offset) = _unscaled(x), _unscaled(z)
    if x_base is z_base and z_scale.all() and np.allclose(x_offset * z_scale, z_offset * x_scale, _SAME, 0):
        return scaled(whole, height * x_scale / z_scale)
    return None


def _unscaled(node: nodes.Node) -> tuple[nodes.Node, np.ndarray, np.ndarray]:
    """The base, scale and offset that make the node `base * scale + offset`."""
    scale, offset = np.ones(node.width), np.zeros(node.width)
    while isinstance(node, nodes.Rescale):
        scale = scale * node.scale
        offset, node = offset - node.shift * scale, node.source
    return node, scale, offset

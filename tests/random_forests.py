"""Random forests with every form of split, and a literal walk of them."""

import numpy as np

from edcap_dist.graph import nodes
from edcap_dist.graph.features import Features
from edcap_dist.graph.forests import Forest


def random_features(rng, shape):
    """A rising feature for each axis, and then some that jump about, like a one-hot column."""
    extra = rng.integers(len(shape), size=3).tolist()
    values = [np.cumsum(rng.integers(0, 3, length)) - 2.0 for length in shape]
    values += [rng.integers(-2, 4, shape[axis]).astype(float) for axis in extra]
    return Features((*range(len(shape)), *extra), tuple(values))


def random_forest(
    rng,
    features,
    trees=6,
    depth=5,
    width=3,
    boosted=False,
    whole=False,
    most_cuts=3,
    first=0,
    symmetric=False,
):
    """It reads the features from `first` on. Cuts fall on their values, between them, and at infinity."""
    splits, values, roots, starts, by_level = [], [], [], [0], {}

    def grow(levels):
        if not levels or (rng.random() < 0.1 and not symmetric):
            leaf = rng.normal(size=1 if boosted else width)
            values.append(np.rint(2 * leaf) / 2 if whole else leaf)
            return ~(len(values) - 1)
        feature = rng.integers(first, len(features.values))
        choices = [*features.values[feature], *features.values[feature] + 0.3, -np.inf, np.inf]
        cuts = np.unique(rng.choice(choices, rng.integers(1, most_cuts + 1)))
        if symmetric:
            feature, cuts = by_level.setdefault((len(roots), levels), (feature, cuts))
        children = [grow(levels - 1), grow(levels - 1)]
        splits.append((feature - first, children, cuts))
        return len(splits) - 1

    for _ in range(trees):
        roots.append(grow(depth))
        starts.append(len(values))
    source = nodes.Input(len(features.values))
    return Forest(
        nodes.Slice(source, first, source.width) if first else source,
        roots=np.array(roots),
        units=rng.integers(width if boosted else 1, size=trees),
        leaf_starts=np.array(starts),
        features=np.array([split[0] for split in splits], int),
        children=np.array([split[1] for split in splits], int).reshape(-1, 2),
        cut_starts=np.cumsum([0, *(len(split[2]) for split in splits)]),
        cuts=np.concatenate([[], *(split[2] for split in splits)]),
        values=np.array(values),
        bias=np.zeros(width) if whole else rng.normal(size=width),
    )


def literal_bounds(forest, low, high):
    """The least and greatest sums of one interval of points, tree by tree and split by split."""

    def reached(node):
        if node < 0:
            return [forest.values[~node]]
        cuts, feature = (
            forest.cuts[forest.cut_starts[node] : forest.cut_starts[node + 1]],
            forest.features[node],
        )
        passed = range(sum(cuts < low[feature]), sum(cuts < high[feature]) + 1)
        return [
            leaf for side in {count % 2 for count in passed} for leaf in reached(forest.children[node, side])
        ]

    least, greatest = forest.bias.copy(), forest.bias.copy()
    for root, unit in zip(forest.roots, forest.units, strict=True):
        leaves = np.array(reached(root))
        least[unit : unit + leaves.shape[1]] += leaves.min(axis=0)
        greatest[unit : unit + leaves.shape[1]] += leaves.max(axis=0)
    return least, greatest

"""An SVC, a k-NN and the paper's vote as batched float32 tensor code, which is how a user would put them on a GPU."""

import itertools

import numpy as np
import torch

from edcap_dist.graph import coupling

# Smaller kernel values are denormal in float32, and slow.
_LEAST_EXPONENT = -80


def predictor(model, device):
    scores = {"SVC": _votes, "KNeighborsClassifier": _neighbours, "VotingClassifier": _soft_vote}
    score = scores[type(model).__name__](
        model, lambda a, kind=torch.float32: torch.tensor(a).to(device, kind)
    )
    return lambda points: score(points).argmax(1)


def _leads(svc, tensor):
    """For each pair of classes, how far the first is ahead."""
    classes = len(svc.classes_)
    owners, dual = np.repeat(np.arange(classes), svc.n_support_), svc.dual_coef_
    pairs = itertools.combinations(range(classes), 2)
    weights = np.transpose([dual[j - 1] * (owners == i) + dual[i] * (owners == j) for i, j in pairs])
    bias, vectors, gamma = tensor(svc.intercept_), svc.support_vectors_, svc._gamma
    if svc.kernel == "linear":
        planes = tensor(vectors.T @ weights)
        return lambda x: torch.addmm(bias, x, planes)
    # One product gives the whole exponent, from the point, its squared length and 1.
    terms = tensor(
        gamma * np.vstack([2 * vectors.T, -np.ones(len(vectors)), -np.square(vectors).sum(axis=1)])
    )
    weights = tensor(weights)

    def leads(x):
        extended = torch.cat([x, (x * x).sum(1, keepdim=True), torch.ones_like(x[:, :1])], 1)
        return torch.addmm(bias, (extended @ terms).clamp_min_(_LEAST_EXPONENT).exp_(), weights)

    return leads


def _votes(svc, tensor):
    leads, classes = _leads(svc, tensor), len(svc.classes_)
    first, second = np.eye(classes)[np.transpose(list(itertools.combinations(range(classes), 2)))]
    swing, losing_all = tensor(first - second), tensor(second.sum(axis=0))
    return lambda x: torch.addmm(losing_all, (leads(x) > 0).float(), swing)


def _coupled(svc, tensor):
    leads, classes = _leads(svc, tensor), len(svc.classes_)
    slopes, offsets = tensor(-svc._probA), tensor(-svc._probB)

    def probabilities(x):
        pairs = torch.sigmoid(leads(x) * slopes + offsets).clamp_(1e-7, 1 - 1e-7)
        q = coupling.matrix(list(pairs.T.contiguous()), classes)
        shares = x.new_full((classes, len(x)), 1 / classes)
        for _ in range(coupling.MOST_SWEEPS):
            qp, pqp = coupling.slopes(q, list(shares))
            going = (torch.stack(qp) - pqp).abs().amax(0) >= coupling.tolerance(classes)
            if not going.any():
                break
            shares = torch.where(going, torch.stack(coupling.sweep(q, list(shares), qp, pqp)), shares)
        return shares.T

    return probabilities


def _neighbours(knn, tensor):
    points, lengths = tensor(-2 * knn._fit_X.T), tensor(np.square(knn._fit_X).sum(axis=1))
    owners, classes = tensor(knn._y, torch.int64), len(knn.classes_)

    def shares(x):
        nearest = torch.addmm(lengths, x, points).topk(knn.n_neighbors, largest=False, sorted=False).indices
        ballots = x.new_ones(1).expand(nearest.shape)
        return x.new_zeros(len(x), classes).scatter_add_(1, owners[nearest], ballots) / knn.n_neighbors

    return shares


def _leaves(classifier, tensor):
    tree = classifier.tree_
    children = np.column_stack([tree.children_left, tree.children_right])
    children = tensor(
        np.where(children < 0, np.arange(tree.node_count)[:, None], children).ravel(), torch.int64
    )
    features, thresholds = tensor(np.maximum(tree.feature, 0), torch.int64), tensor(tree.threshold)
    values = tensor(tree.value[:, 0])

    def probabilities(x):
        at = features.new_zeros(len(x), 1)
        for _ in range(tree.max_depth):
            at = children[2 * at + (x.gather(1, features[at]) > thresholds[at])]
        return values[at[:, 0]]

    return probabilities


def _soft_vote(vote, tensor):
    svc, tree, knn = vote.estimators_
    members = _coupled(svc, tensor), _leaves(tree, tensor), _neighbours(knn, tensor)
    return lambda x: sum(member(x) for member in members)

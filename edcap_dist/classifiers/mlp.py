"""A plain dense classifier, to compare the rejecting ones with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax

from edcap_dist.classifiers.neural import MemberClassifier
from edcap_dist.core.options import checks_constructor
from edcap_dist.graph import nodes


@checks_constructor
@dataclass(kw_only=True, eq=False, repr=False)
class MLP(MemberClassifier):
    """One dense network with an output for each class. It never rejects.

    Parameters
    ----------
    layers : tuple of int, optional
        The hidden widths; by default one layer of two units a class, and at least 8.
    activation : {"relu", "tanh", "sigmoid", "leaky_relu", "elu", "silu"}, default "relu"
    dropout : float, default 0
        The share of each hidden layer's units that a training step leaves out.
    epochs : int, optional
        By default enough for 2,000 steps, and at least 10.
    batch_size : int or None, default 64
        None takes all rows at once.
    learning_rate : float, optional
        Adam's; by default 0.01 for dense networks and 0.001 for others.
    decay : {"cosine", "none"}, default "cosine"
        "cosine" lowers the learning rate to zero over the epochs.
    validation_fraction : float, default 0
        The share of each class that is held out to choose the best checkpoint.
    device : {"auto", "cpu", "cuda"}, default "auto"
        "auto" takes a GPU if there is one, unless the networks are small and dense.
    random_state : int, RandomState, Generator or None, default 0

    Attributes
    ----------
    classes_ : ndarray
    members_ : list
        For each network, its weights, the epoch that they are from and its loss.
    feature_levels_ : dict
        The known levels of each text column, by the column's position.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import edcap_dist as ed
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> ed.MLP(epochs=50).fit(X, y).predict(X[[0, 149]])
    array([0, 2])
    """

    kind: ClassVar[str] = "mlp"

    def predict_proba(self, X: Any) -> np.ndarray:
        """The `(rows, classes)` probabilities."""
        return softmax(self.member_outputs(X)[:, 0], axis=1)

    def _rule(self, outputs: Sequence[nodes.Node]) -> nodes.Graph:
        return nodes.Graph(outputs[0], len(self.classes_))

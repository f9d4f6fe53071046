"""Times whole scans of an RBF SVC, a k-NN, the paper's vote and some black boxes beside their peers.

python -m benchmarks.models                          # the CPU; needs the bench extra
python -m benchmarks.models --models knn --data wine
python -m benchmarks.models --device cuda --cells 24
"""

import copy
import sys
import warnings

import numpy as np
import torch
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, RadiusNeighborsClassifier
from sklearn.preprocessing import minmax_scale
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import edcap_dist as ed
from benchmarks import side_by_side, tensor_models
from benchmarks.side_by_side import Peer

MODELS = {
    "svc": SVC(),
    "paper-svc": SVC(gamma=100, C=10),
    "knn": KNeighborsClassifier(),
    "vote": VotingClassifier(
        [
            ("svc", SVC(kernel="linear", probability=True, random_state=0)),
            ("tree", DecisionTreeClassifier(random_state=0)),
            ("knn", KNeighborsClassifier()),
        ],
        voting="soft",
    ),
}
TARGETS = {"svc": 50, "paper-svc": 50, "knn": 10, "vote": 10}
# On a GPU, and for the larger models and the other data sets.
LOWER_TARGET, BLACK_BOX_TARGET = 2, 0.9
DATA = ("seeds", "seeds-x10", "wine", "pendigits")


def load(name):
    """In the unit cube, so that no peer has to scale. "-x10" has ten noisy copies of each row."""
    X, y = side_by_side.load(name.removesuffix("-x10"))
    if name.endswith("-x10"):
        X, y = np.tile(X, (10, 1)), np.tile(y, 10)
        X = X + np.random.default_rng(0).normal(0, 0.5, X.shape) * X.std(axis=0)
    return minmax_scale(X), y


def exported(model, X):
    from skl2onnx import to_onnx

    options = None if isinstance(model, SVC) else {id(model): {"zipmap": False}}
    model.flatten_transform = False
    return side_by_side.onnx_runtime(
        to_onnx(model, X[:1].astype(np.float32), options=options).SerializeToString()
    )


def intel(model, X, y):
    """scikit-learn-intelex has its own SVC and k-NN, which are fitted to the same rows."""
    from sklearnex import neighbors, svm

    def build(threads):
        if isinstance(model, SVC):
            return svm.SVC(gamma=model.gamma, C=model.C, n_jobs=threads).fit(X, y).predict
        knn = neighbors.KNeighborsClassifier(n_jobs=threads).fit(X, y)
        if isinstance(model, KNeighborsClassifier):
            return knn.predict
        vote = copy.deepcopy(model)
        vote.estimators_[-1] = knn
        return vote.predict

    # Its pool of threads is the process's, so one caller has them all.
    return Peer("sklearn-intelex", build, torch.float64, (1 << 14, 1 << 16), one_caller=True)


def faiss(knn, X, y):
    import faiss

    index, votes = faiss.IndexFlatL2(X.shape[1]), np.eye(len(knn.classes_), dtype=np.uint8)[y]
    index.add(X.astype(np.float32))

    def predict(points):
        return sum(votes.take(rank, axis=0) for rank in index.search(points, knn.n_neighbors)[1].T).argmax(1)

    return Peer("faiss", lambda threads: predict)


def rivals(model, X, y, device):
    predict = tensor_models.predictor(model, device)
    if device == "cuda":
        return [
            Peer("torch eager", lambda _: predict),
            Peer("torch.compile", lambda _: torch.compile(predict)),
        ]
    by_hand = Peer("torch, by hand", lambda _: lambda points: predict(torch.from_numpy(points)))
    peers = [side_by_side.own_predict(model), exported(model, X), intel(model, X, y), by_hand]
    return [*peers, faiss(model, X, y)] if isinstance(model, KNeighborsClassifier) else peers


def black_boxes(X, y):
    """Each with the cells an axis that make a scan of about a second, and with its own way to predict."""
    logistic = LogisticRegression().fit(X, y)
    layers = torch.nn.Linear(7, 64), torch.nn.ReLU(), torch.nn.Linear(64, len(logistic.classes_))
    module = torch.nn.Sequential(*layers).requires_grad_(False)

    def function(points):
        return (np.sin(3 * points) @ logistic.coef_.T).argmax(axis=1)

    def scores(points):
        return module(torch.from_numpy(points)).argmax(1)

    for model, cells, batches in [
        (RadiusNeighborsClassifier(0.4, outlier_label=0).fit(X, y), 6, None),
        (RandomForestClassifier(random_state=0).fit(X, y), 8, (1 << 15, 1 << 18)),
        (logistic, 13, (1 << 15, 1 << 17)),
    ]:
        yield type(model).__name__, model, cells, side_by_side.own_predict(model, batches=batches)
    yield "numpy function", function, 10, Peer("itself", lambda _: function, torch.float64, one_caller=True)
    yield "torch module", module, 11, Peer("itself", lambda _: scores, one_caller=True)


def main():
    parser = side_by_side.command_line(__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "black-box"], default=[*MODELS, "black-box"])
    parser.add_argument("--data", nargs="+", choices=DATA, default=DATA[:3])
    parser.add_argument("--cells", type=int, default=12)
    arguments, met = parser.parse_args(), []
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", "'Threading' parallel backend")
    for data in arguments.data:
        X, y = load(data)
        for name in (name for name in arguments.models if name in MODELS):
            model, grid = clone(MODELS[name]).fit(X, y), ed.Grid.from_data(X, arguments.cells)
            target = TARGETS[name] if (data, arguments.device) == ("seeds", "cpu") else LOWER_TARGET
            kept = f" with {len(model.support_):,} vectors" if isinstance(model, SVC) else ""
            peers = rivals(model, X, y, arguments.device)
            met.append(
                side_by_side.compare(f"{name}{kept} on {data}", model, grid, peers, target, arguments, X, y)
            )
    if "black-box" in arguments.models and arguments.device == "cpu":
        X, y = load(arguments.data[0])
        for name, model, cells, peer in black_boxes(X, y):
            title, grid = f"{name} as a black box", ed.Grid.from_data(X, cells)
            met.append(
                side_by_side.compare(
                    title, model, grid, [peer], BLACK_BOX_TARGET, arguments, X, y, engine="black-box"
                )
            )
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()

"""Seeded random compositions of every transformer, estimator and wrapper that compiles, with rows to fit them."""

import re

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.base import clone
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.pipeline import make_pipeline
from sklearn.utils import all_estimators

import edcap_dist as ed
from tests.lowering import zoo

DEPTH = 3
CLASSES = {
    **dict(all_estimators()),
    **{
        kind.__name__: kind
        for kind in (
            xgboost.XGBClassifier,
            xgboost.XGBRFClassifier,
            lightgbm.LGBMClassifier,
            catboost.CatBoostClassifier,
        )
    },
    **{kind.__name__: kind for kind in (ed.CCAT, ed.EnAE, ed.Ensemble, ed.Guard, ed.MLP, ed.RMAggNet)},
}

# By class, the settings to fit it with. Of a list, one is drawn.
_BOTH = [False, True]
_TREE = {"max_depth": [2, 4, None], "class_weight": [None, "balanced"]}
_FOREST = _TREE | {"n_estimators": [2, 3, 4]}
_KERNEL = {
    "kernel": ["rbf", "rbf", "linear", "poly", "sigmoid"],
    "degree": [2, 3],
    "coef0": [0, 1],
    "max_iter": 2000,
}
_MACHINE = _KERNEL | {"probability": _BOTH, "break_ties": _BOTH}
_XGBOOST = {"n_estimators": 3, "max_depth": 3, "min_child_weight": 0.1, "n_jobs": 1, "missing": [np.nan, 0]}
ESTIMATORS = {
    "AdaBoostClassifier": {"n_estimators": 3},
    "BernoulliNB": {"binarize": [0.0, 0.5, 2.0]},
    "ComplementNB": {"norm": _BOTH},
    "DecisionTreeClassifier": _TREE,
    "ExtraTreeClassifier": _TREE,
    "ExtraTreesClassifier": _FOREST,
    "GaussianNB": {"var_smoothing": [1e-9, 1e-2]},
    "GradientBoostingClassifier": {"n_estimators": 2, "max_depth": 2, "init": [None, "zero"]},
    "HistGradientBoostingClassifier": {"max_iter": 2, "min_samples_leaf": 3, "learning_rate": 0.7},
    "KNeighborsClassifier": {
        "n_neighbors": [1, 2, 3, 4],
        "p": [1, 2],
        "weights": ["uniform", "distance"],
        "algorithm": ["auto", "brute"],
    },
    "LGBMClassifier": {
        "n_estimators": 3,
        "learning_rate": 0.7,
        "min_child_samples": 3,
        "zero_as_missing": _BOTH,
        "n_jobs": 1,
        "verbose": -1,
    },
    "LinearDiscriminantAnalysis": {"solver": ["svd", "lsqr"]},
    "LinearSVC": {"max_iter": 50},
    "LogisticRegression": {"max_iter": 15, "C": [1, 100], "fit_intercept": [True, True, False]},
    "LogisticRegressionCV": {"max_iter": 10, "Cs": 2, "cv": 2},
    "MLPClassifier": {
        "hidden_layer_sizes": [(5,), (6, 4), (20,)],
        "activation": ["relu", "tanh", "logistic", "identity"],
        "solver": "lbfgs",
        "max_iter": 12,
    },
    "MultinomialNB": {"fit_prior": _BOTH},
    "NearestCentroid": {
        "metric": ["euclidean", "euclidean", "manhattan"],
        "priors": ["uniform", "empirical"],
    },
    "NuSVC": _MACHINE | {"nu": 0.3},
    "PassiveAggressiveClassifier": {"max_iter": 20},
    "Perceptron": {"max_iter": 20},
    "QuadraticDiscriminantAnalysis": {"reg_param": [0.01, 0.3]},
    "RandomForestClassifier": _FOREST,
    "RidgeClassifier": {},
    "RidgeClassifierCV": {},
    "SGDClassifier": {"loss": ["hinge", "log_loss", "modified_huber"], "alpha": [1e-4, 0.1], "max_iter": 20},
    "SVC": _MACHINE | {"C": [1, 30]},
    "XGBClassifier": _XGBOOST | {"booster": ["gbtree", "gbtree", "dart"]},
    "XGBRFClassifier": _XGBOOST,
}
DETECTORS = {
    "EllipticEnvelope": {"contamination": 0.3, "support_fraction": 1},
    "IsolationForest": {"n_estimators": 3, "max_features": [1.0, 0.7], "contamination": ["auto", 0.3]},
    "OneClassSVM": _KERNEL | {"nu": 0.3},
    "SGDOneClassSVM": {"max_iter": 20},
}
_TRAINING = {"epochs": 6, "learning_rate": 0.1, "device": "cpu", "activation": ["relu", "tanh"]}
OURS = {
    "CCAT": _TRAINING | {"attack_steps": 1, "confidence": 0.45},
    "EnAE": {"epochs": 6, "device": "cpu", "member": ["gaussian", "svm", "autoencoder"]},
    "Ensemble": _TRAINING | {"n_members": [3, 7]},
    "MLP": _TRAINING,
    "RMAggNet": _TRAINING | {"m": 3},
}
_JUDGE = {"estimator": zoo.LDA()}
# These compile wherever they stand.
LATE_STEPS = {
    "GenericUnivariateSelect": {"mode": "percentile", "param": 70},
    "MaxAbsScaler": {"clip": _BOTH},
    "MinMaxScaler": {"clip": _BOTH, "feature_range": [(0, 1), (-1, 2)]},
    "RFE": _JUDGE | {"n_features_to_select": 2},
    "RFECV": _JUDGE | {"cv": 2, "min_features_to_select": 2, "step": 0.5},
    "RobustScaler": {"with_centering": _BOTH},
    "SelectFdr": {"alpha": 0.9},
    "SelectFpr": {"alpha": 0.9},
    "SelectFromModel": _JUDGE | {"threshold": "median"},
    "SelectFwe": {"alpha": 0.9},
    "SelectKBest": {"k": 2},
    "SelectPercentile": {"percentile": 70},
    "SequentialFeatureSelector": _JUDGE | {"n_features_to_select": 1, "cv": 2},
    "StandardScaler": {"with_mean": _BOTH, "with_std": [True, True, False]},
    "VarianceThreshold": {},
}
_TWO = {"n_components": 2}
MIXING_STEPS = {
    "FastICA": _TWO | {"max_iter": 10},
    "GaussianRandomProjection": {"n_components": [2, 5]},
    "IncrementalPCA": {"whiten": _BOTH},
    "LinearDiscriminantAnalysis": {"solver": ["svd", "eigen"]},
    "NeighborhoodComponentsAnalysis": {"max_iter": 2},
    "Nystroem": {"n_components": [4, 12, 20], "gamma": [None, 0.2]},
    "PCA": {"n_components": [2, None], "whiten": _BOTH},
    "PolynomialFeatures": {"degree": 2, "include_bias": _BOTH, "interaction_only": _BOTH},
    "SparseRandomProjection": {"n_components": 3, "density": 0.7},
    "TruncatedSVD": _TWO,
}
# These compile only before the first step that mixes columns.
EARLY_STEPS = {
    "AdditiveChi2Sampler": {},
    "Binarizer": {"threshold": 2.0},
    "FunctionTransformer": {"func": [None, np.tanh, np.cbrt, np.square]},
    "KBinsDiscretizer": {
        "n_bins": 3,
        "encode": ["ordinal", "onehot-dense"],
        "strategy": ["uniform", "quantile"],
    },
    "MissingIndicator": {"features": "all", "missing_values": 2.0},
    "OneHotEncoder": {"handle_unknown": "ignore", "max_categories": 4, "sparse_output": [False, False, True]},
    "OrdinalEncoder": {"handle_unknown": "use_encoded_value", "unknown_value": -1},
    "PowerTransformer": {"standardize": _BOTH},
    "QuantileTransformer": {"n_quantiles": 8, "output_distribution": ["uniform", "normal"]},
    "SimpleImputer": {"missing_values": [np.nan, 2.0], "add_indicator": _BOTH},
    "SplineTransformer": {"n_knots": 2, "degree": 2},
    "StandardScaler": {},
    "TargetEncoder": {"cv": 2},
}
UNIONS = "ColumnTransformer", "FeatureUnion"
_FOLDS = {"cv": 2, "error_score": "raise"}
_HALVING = _FOLDS | {"min_resources": 16}
SEARCHES = {
    "GridSearchCV": _FOLDS | {"param_grid": {}},
    "HalvingGridSearchCV": _HALVING | {"param_grid": {}},
    "HalvingRandomSearchCV": _HALVING | {"param_distributions": {}, "n_candidates": 1},
    "RandomizedSearchCV": _FOLDS | {"param_distributions": {}, "n_iter": 1},
}
WRAPPERS = {
    "BaggingClassifier": {"n_estimators": [2, 3], "max_features": [1.0, 1.0, 0.8], "bootstrap": _BOTH},
    "CalibratedClassifierCV": {"cv": 2, "ensemble": _BOTH, "method": ["sigmoid", "sigmoid", "temperature"]},
    "OneVsRestClassifier": {},
    "StackingClassifier": {"cv": 2, "passthrough": _BOTH},
    "VotingClassifier": {"voting": ["hard", "soft"]},
}
BINARY_WRAPPERS = {
    "FixedThresholdClassifier": {"threshold": ["auto", 0.3, 0.5]},
    "TunedThresholdClassifierCV": {"cv": 0.3, "thresholds": 5},
}
MULTICLASS_WRAPPERS = {"OneVsOneClassifier": {}}
# These take missing values, or hand them on.
_NAN_ESTIMATORS = {name: each for name, each in ESTIMATORS.items() if re.search("Tree|Forest|Hist|GB", name)}
_NAN_ESTIMATORS["CatBoostClassifier"] = {
    "iterations": 3,
    "depth": 3,
    "learning_rate": 0.7,
    "nan_mode": ["Min", "Max"],
    "thread_count": 1,
    "verbose": 0,
    "allow_writing_files": False,
}
_NAN_STEPS = {
    name: each
    for name, each in (LATE_STEPS | EARLY_STEPS).items()
    if re.search("Scaler|Encoder|Imputer|Variance|Function|Power|Quantile", name)
}
_KINDS = {"classifier": 30, "guard": 5, "detector": 2, "ours": 2, "frozen": 1, "booster": 1}
_SCORES = "predict_proba", "decision_function"
_NEED_POSITIVES = "AdditiveChi2Sampler", "ComplementNB", "MultinomialNB"


class Composition:
    """The rows, grid, unfitted model and options of one seed. `names` are the classes that were drawn."""

    def __init__(self, seed):
        self.random, self.names, self.options = np.random.default_rng(seed), set(), {}
        self.classes = self._one_of([2, 2, 3, 3, 3, 4])
        rows, self.y, self.grid = self._rows()
        self.has_gaps = seed % 3 == 2
        self._keeps_nan = self.has_gaps and self._one_of(_BOTH)
        if self.has_gaps:
            rows, self.grid = self._ragged(rows)
        self._has_names = self.random.random() < 0.15
        self.X = self.table(rows.astype(np.float32) if self.random.random() < 0.1 else rows)
        self.model = self._whole()
        if self.has_gaps and not self._keeps_nan and "Booster" not in self.names:
            self.model = make_pipeline(
                CLASSES["SimpleImputer"](add_indicator=self._one_of(_BOTH)), self.model
            )

    def __str__(self):
        shown = make_pipeline(self.model).__repr__(N_CHAR_MAX=10**5)
        return " ".join(f"{shown} {self.options} on {self.grid.shape}".split())

    def table(self, points):
        return (
            pd.DataFrame(points, columns=[axis.name for axis in self.grid.axes])
            if self._has_names
            else points
        )

    def fitted(self):
        model = self.model.fit(self.X, self.y)
        if "FrozenEstimator" in self.names:
            return CLASSES["CalibratedClassifierCV"](CLASSES["FrozenEstimator"](model), cv=2).fit(
                self.X, self.y
            )
        return model.booster_ if "Booster" in self.names else model

    def _rows(self):
        """Overlapping clouds: as drawn, as whole numbers with centres on every tie, or far from the origin."""
        axes, kind = (
            self._one_of([2, 3, 3, 4]),
            self._one_of(["plain", "plain", "plain", "whole", "whole", "far"]),
        )
        y, cells = np.arange(16 * self.classes) % self.classes, {2: 44, 3: 12, 4: 6}[axes]
        X = self.random.uniform(1, 4, (self.classes, axes))[y] + self.random.normal(0, 0.6, (len(y), axes))
        if kind == "whole":
            return X.round().clip(0, 5), y, ed.Grid([(-0.25, 5.75)] * axes, [12, 12, 12, 2][:axes])
        X = X * self.random.choice([0.3, 1, 1, 4], axes) + 1000 * (kind == "far")
        return X, y, ed.Grid.from_data(X, self.random.integers(cells - 1, cells + 2, axes).tolist())

    def _ragged(self, X):
        """A spike and missing values, on cells cut at quantiles. Some axes are missing only in the grid."""
        X[self.random.random(len(X)) < 0.4, -1] = self._one_of([0.0, 2.0])
        chances = np.where(self.y[:, None] == self.random.integers(self.classes, size=X.shape[1]), 0.4, 0.05)
        X[self.random.random(X.shape) < chances * (self.random.random(X.shape[1]) < 0.7)] = np.nan
        grid = ed.Grid.from_data(
            X, list(self.grid.shape), spacing=self._one_of(["quantile", "quantile", "equal"])
        )
        return X, ed.Grid.from_axes([axis.with_missing() for axis in grid.axes])

    def _whole(self):
        kinds = [kind for kind, times in _KINDS.items() for _ in range(times)]
        kind = self._one_of(
            [each for each in kinds if not (self._keeps_nan and each in ("ours", "detector"))]
        )
        if kind == "booster":
            self.names.add("Booster")
            self.options = {"threshold": self._one_of([0.3, 0.5])} if self.classes == 2 else {}
            return self._made("LGBMClassifier", ESTIMATORS)
        if kind == "frozen":
            self.names.add("FrozenEstimator")
            return self._classifier(DEPTH - 1, False, self.classes, _SCORES)
        if kind == "classifier":
            model = self._after_steps(
                lambda mixed: self._classifier(DEPTH, mixed, self.classes), False, DEPTH
            )
        elif kind == "guard":
            model = self._after_steps(self._guard, False, 1)
        else:
            table = DETECTORS if kind == "detector" else OURS
            model = self._after_steps(lambda _: self._drawn(table), False, DEPTH)
        if hasattr(model, "predict_proba") and self.random.random() < 0.3:
            self.options = {"confidence": self._one_of([0.5, 0.6, 0.75, 0.9])}
        return model

    def _guard(self, mixed):
        gate = self._drawn(DETECTORS) if self.random.random() < 0.3 else "gaussian"
        settings = {"Guard": {"recall": [0.8, 0.97], "log_scale": _BOTH, "gate": gate}}
        return self._made("Guard", settings, estimator=self._classifier(DEPTH - 1, mixed, self.classes))

    def _classifier(self, depth, mixed, classes, needs=("predict",)):
        """`mixed`: whether an earlier step mixes columns. `needs`: methods, of which its wrapper calls one."""
        while True:
            before, model = set(self.names), self._any_classifier(depth, mixed, classes)
            if any(hasattr(model, method) for method in needs):
                return model
            self.names = before

    def _any_classifier(self, depth, mixed, classes):
        if depth == 0 or self.random.random() < 0.15:
            return self._drawn(_NAN_ESTIMATORS if self._keeps_nan and not mixed else ESTIMATORS)
        if self.random.random() < 0.3:
            return self._after_steps(lambda now: self._classifier(depth - 1, now, classes), mixed, depth)
        wrappers = WRAPPERS | (BINARY_WRAPPERS if classes == 2 else MULTICLASS_WRAPPERS)
        name = self._one_of([*wrappers, "VotingClassifier", self._one_of(list(SEARCHES))])
        if name in ("StackingClassifier", "VotingClassifier"):
            return self._committee(name, depth, mixed, classes)
        needs = ("predict",) if name in ("BaggingClassifier", *SEARCHES) else _SCORES
        member = self._classifier(depth - 1, mixed, 2 if name.startswith("OneVs") else classes, needs)
        if name == "CalibratedClassifierCV" and not hasattr(member, "decision_function"):
            wrappers[name] = wrappers[name] | {"method": "sigmoid"}
        return self._made(name, wrappers | SEARCHES, estimator=member)

    def _committee(self, name, depth, mixed, classes):
        model = self._made(name, WRAPPERS, estimators=[])
        needs = {"soft": ("predict_proba",), "hard": ("predict",)}.get(
            getattr(model, "voting", None), _SCORES
        )
        depths = self.random.permutation(
            [depth - 1, *self.random.integers(depth, size=self._one_of([1, 1, 2])) // 2]
        )
        members = [self._classifier(each, mixed, classes, needs) for each in depths]
        if self.random.random() < 0.3:
            # Like members share a loop in the kernel.
            members[1] = clone(members[0])
        model.set_params(estimators=zoo.named(*members))
        if name == "StackingClassifier":
            return model.set_params(final_estimator=self._classifier((depth - 1) // 2, True, classes))
        return model.set_params(
            weights=self._one_of([None, [2, 1, 1], [0.5, 1.2, 2]]) if len(members) == 3 else None
        )

    def _after_steps(self, last, mixed, depth):
        steps, mixed = self._steps(self._one_of([0, 1, 1, 2, 3]), mixed, depth)
        return make_pipeline(*steps, last(mixed)) if steps else last(mixed)

    def _steps(self, count, mixed, depth):
        steps = []
        for _ in range(count):
            table = self._one_of(
                [LATE_STEPS, MIXING_STEPS, MIXING_STEPS, None] + [EARLY_STEPS] * 2 * (not mixed)
            )
            if table is None and depth > 0:
                step, mixed = self._union(mixed, depth)
            elif self._keeps_nan and not mixed:
                step = self._drawn(_NAN_STEPS)
            else:
                step, mixed = self._drawn(table or LATE_STEPS), mixed or table is MIXING_STEPS
            steps.append(step)
        return steps, mixed

    def _union(self, mixed, depth):
        chains, mixings = zip(
            *(self._steps(self._one_of([1, 2]), mixed, depth - 1) for _ in "ab"), strict=True
        )
        parts = zoo.named(*(make_pipeline(*chain) for chain in chains))
        name, weights = self._one_of(UNIONS), {"transformer_weights": [None, {"member0": 0.5}]}
        if name == "FeatureUnion":
            parts += [("rest", self._one_of(["drop", "passthrough"]))]
            return self._made(name, {name: weights}, transformer_list=parts), any(mixings)
        columns = [[1, 0], slice(0, 3)]
        parts = [(*part, each) for part, each in zip(parts, columns, strict=True)]
        settings = {name: weights | {"remainder": ["drop", "passthrough"]}}
        return self._made(name, settings, transformers=parts), any(mixings)

    def _drawn(self, table):
        name = self._one_of(list(table))
        model = self._made(name, table)
        if name == "MissingIndicator":
            return CLASSES["FeatureUnion"](zoo.named(model, "passthrough"))
        return make_pipeline(CLASSES["MinMaxScaler"](clip=True), model) if name in _NEED_POSITIVES else model

    def _made(self, name, table, **given):
        self.names.add(name)
        settings = {
            key: self._one_of(each) if isinstance(each, list) else each for key, each in table[name].items()
        }
        model = CLASSES[name](**settings, **given)
        seeded = "random_state" in model.get_params(deep=False)
        return model.set_params(random_state=int(self.random.integers(1000))) if seeded else model

    def _one_of(self, choices):
        return choices[self.random.integers(len(choices))]

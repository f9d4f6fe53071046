"""Small fitted trees of each library and setting, and the values at which their comparisons turn."""

from functools import cache

import lightgbm
import numpy as np
import xgboost
from sklearn import ensemble, tree
from sklearn.base import clone

# Two measurements, a count that is often 0, and a code with gaps.
CODE = 3


def data(classes, rows=300):
    rng = np.random.default_rng(classes)
    code = rng.choice([0, 1, 2, 4, 5, 7, 40], rows)
    X = np.column_stack([rng.normal(size=(rows, 2)) * [1, 1e4], rng.integers(-2, 3, rows), code])
    signal = (X[:, 0] > 0.3) * 1 + (X[:, 1] > -2e3) + (X[:, 2] == 0) + np.isin(code, [0, 4, 40])
    return X, np.where(rng.random(rows) < 0.15, rng.integers(classes, size=rows), signal % classes)


def xgb(kind=xgboost.XGBClassifier, **settings):
    return kind(n_estimators=8, max_depth=4, n_jobs=1, **settings)


def lgbm(**settings):
    small = {"num_leaves": 9, "min_child_samples": 5, "min_data_per_group": 5, "cat_smooth": 1}
    return lightgbm.LGBMClassifier(n_estimators=8, n_jobs=1, verbose=-1, **small | settings)


_CODED = {"enable_categorical": True, "feature_types": ["q", "q", "q", "c"]}
_STOPPING = {"learning_rate": 1.5, "early_stopping_rounds": 2}
MODELS = {
    "tree": tree.DecisionTreeClassifier(),
    "extra tree": tree.ExtraTreeClassifier(max_depth=6),
    "random forest": ensemble.RandomForestClassifier(6),
    "shallow forest": ensemble.RandomForestClassifier(6, min_samples_leaf=3, class_weight="balanced"),
    "nearly pure forest": ensemble.RandomForestClassifier(6, max_depth=11),
    "extra trees": ensemble.ExtraTreesClassifier(4),
    "bagging": ensemble.BaggingClassifier(n_estimators=6, max_features=3, max_samples=20),
    "AdaBoost": ensemble.AdaBoostClassifier(tree.DecisionTreeClassifier(max_depth=3), n_estimators=8),
    "isolation forest": ensemble.IsolationForest(n_estimators=6, max_samples=40),
    "isolation of a share": ensemble.IsolationForest(n_estimators=6, max_features=2, contamination=0.3),
    "gradient boosting": ensemble.GradientBoostingClassifier(n_estimators=8),
    "boosting from zero": ensemble.GradientBoostingClassifier(
        n_estimators=8, init="zero", n_iter_no_change=1
    ),
    "histogram boosting": ensemble.HistGradientBoostingClassifier(max_iter=6),
    "histogram categories": ensemble.HistGradientBoostingClassifier(max_iter=6, categorical_features=[CODE]),
    "XGBoost": xgb(),
    "XGBoost pruned": xgb(tree_method="exact", gamma=3, base_score=0.3),
    "XGBoost dart": xgb(booster="dart", rate_drop=0.4),
    "XGBoost forest": xgb(xgboost.XGBRFClassifier),
    "XGBoost stopped early": xgb(**_STOPPING, num_parallel_tree=2, subsample=0.8),
    "XGBoost missing 0": xgb(missing=0),
    "XGBoost categories": xgb(**_CODED),
    "XGBoost missing category": xgb(**_CODED, missing=4),
    "XGBoost vector leaves": xgb(multi_strategy="multi_output_tree"),
    "LightGBM": lgbm(sigmoid=0.7),
    "LightGBM dart": lgbm(boosting_type="dart", drop_rate=0.5, skip_drop=0),
    "LightGBM forest": lgbm(boosting_type="rf", subsample=0.7, subsample_freq=1),
    "LightGBM stopped early": lgbm(**_STOPPING),
    "LightGBM missing 0": lgbm(zero_as_missing=True),
    "LightGBM categories": lgbm(),
    "LightGBM without splits": lgbm(min_child_samples=1000),
}
ONLY = {
    2: {
        "exponential boosting": ensemble.GradientBoostingClassifier(n_estimators=8, loss="exponential"),
        "XGBoost hinge": xgb(objective="binary:hinge"),
        "XGBoost raw logits": xgb(objective="binary:logitraw"),
        "LightGBM cross entropy": lgbm(objective="cross_entropy"),
    },
    3: {"XGBoost softmax": xgb(objective="multi:softmax"), "LightGBM one against all": lgbm(objective="ova")},
}
CASES = [(name, classes) for classes in ONLY for name in MODELS | ONLY[classes]]


@cache
def fitted(name, classes):
    model, (X, y) = clone((MODELS | ONLY[classes])[name]).set_params(random_state=0), data(classes)
    held_out = X[:60], np.roll(y[:60], 1)
    settings = {
        "XGBoost stopped early": {"eval_set": [held_out], "verbose": False},
        "LightGBM stopped early": {"eval_X": held_out[0], "eval_y": held_out[1]},
        "LightGBM categories": {"categorical_feature": [CODE]},
    }
    return model.fit(X, y, **settings.get(name, {}))


def thresholds(model):
    """Those of all features together, by each library's own account."""
    if isinstance(model, xgboost.XGBModel):
        lines = "".join(model.get_booster().get_dump()).splitlines()
        return [float(line.partition("<")[2].partition("]")[0]) for line in lines if "<" in line]
    if isinstance(model, lightgbm.LGBMModel):
        found = model.booster_.trees_to_dataframe()
        return found.threshold[found.decision_type == "<="].tolist()
    if hasattr(model, "_predictors"):
        return [t for trees in model._predictors for each in trees for t in each.nodes["num_threshold"]]
    members = np.ravel(np.array(getattr(model, "estimators_", [model]), object))
    return [t for member in members for t in member.tree_.threshold[member.tree_.feature >= 0]]


def around(values):
    """Each value, its neighbours in float32, the points where rounding turns, and all their neighbours in float64."""
    single = np.array(values, np.float32)
    steps = [np.nextafter(single, np.float32(side)).astype(float) for side in (-np.inf, np.inf)]
    marks = np.concatenate([values, single, *steps, *((single + step) / 2 for step in steps)])
    return np.unique([marks, np.nextafter(marks, -np.inf), np.nextafter(marks, np.inf)])

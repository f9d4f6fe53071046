"""Unfitted models of each kind that has a fast path."""

import numpy as np
from sklearn import (
    calibration,
    compose,
    covariance,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    impute,
    kernel_approximation,
    linear_model,
    model_selection,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    svm,
)
from sklearn.pipeline import make_pipeline

KNN, LDA = neighbors.KNeighborsClassifier, discriminant_analysis.LinearDiscriminantAnalysis
SVC, Standard = svm.SVC, preprocessing.StandardScaler


def logistic():
    return linear_model.LogisticRegression(max_iter=300)


def scaled(*steps):
    return make_pipeline(Standard(), *steps)


def named(*members):
    return [(f"member{position}", member) for position, member in enumerate(members)]


def platt(kernel="rbf"):
    return SVC(kernel=kernel, probability=True, random_state=0)


CLASSIFIERS = {
    "RBF SVC": SVC(gamma=0.5, C=10),
    "narrow RBF SVC": make_pipeline(preprocessing.MinMaxScaler(), SVC(gamma=100, C=10)),
    "SVC with probabilities": scaled(platt()),
    "SVC that breaks ties": scaled(SVC(break_ties=True)),
    "linear SVC": SVC(kernel="linear", decision_function_shape="ovo"),
    "polynomial NuSVC": scaled(svm.NuSVC(nu=0.3, kernel="poly", coef0=1)),
    "sigmoid SVC": scaled(SVC(kernel="sigmoid", gamma=0.1)),
    "4 neighbours": KNN(4),
    "Manhattan neighbours": KNN(5, p=1),
    "neighbours by distance": scaled(KNN(6, weights="distance")),
    "neighbours by brute force": KNN(3, algorithm="brute"),
    "nearest centroid": neighbors.NearestCentroid(),
    "centroid with priors": neighbors.NearestCentroid(priors="empirical"),
    "Manhattan centroid": neighbors.NearestCentroid(metric="manhattan"),
    "LDA": LDA(),
    "QDA": discriminant_analysis.QuadraticDiscriminantAnalysis(),
    "Gaussian Bayes": naive_bayes.GaussianNB(),
    "multinomial Bayes": naive_bayes.MultinomialNB(),
    "complement Bayes": naive_bayes.ComplementNB(),
    "Bernoulli Bayes": naive_bayes.BernoulliNB(binarize=4.0),
    "SGD with log loss": linear_model.SGDClassifier("log_loss", random_state=0),
    "SGD with Huber's loss": scaled(linear_model.SGDClassifier("modified_huber", random_state=0)),
    "MLP": scaled(neural_network.MLPClassifier((12,), max_iter=50, learning_rate_init=0.05, random_state=0)),
    "PCA": scaled(decomposition.PCA(3, whiten=True), preprocessing.MinMaxScaler(clip=True), SVC()),
    "discriminants": make_pipeline(LDA(n_components=1), KNN(3)),
    "selection after ICA": make_pipeline(
        decomposition.FastICA(random_state=0), feature_selection.SelectKBest(k=2), logistic()
    ),
    "polynomial features": scaled(preprocessing.PolynomialFeatures(3), logistic()),
    "Nystroem": scaled(kernel_approximation.Nystroem(n_components=20, random_state=0), logistic()),
    "bins": make_pipeline(preprocessing.KBinsDiscretizer(4, strategy="uniform"), logistic()),
    "splines": make_pipeline(impute.SimpleImputer(), preprocessing.SplineTransformer(), logistic()),
    "quantiles": make_pipeline(preprocessing.QuantileTransformer(n_quantiles=20), SVC()),
    "logarithms": make_pipeline(
        preprocessing.FunctionTransformer(np.log1p), preprocessing.PowerTransformer(), LDA()
    ),
    "columns": make_pipeline(
        compose.make_column_transformer((Standard(), [3, 0]), ("drop", [1]), remainder="passthrough"), KNN()
    ),
    "columns with PCA": make_pipeline(
        compose.ColumnTransformer(
            [("mixed", scaled(decomposition.PCA(2)), [0, 1, 3])],
            remainder=preprocessing.RobustScaler(),
            transformer_weights={"mixed": 0.5},
        ),
        logistic(),
    ),
    "union": make_pipeline(
        pipeline.FeatureUnion([("a", decomposition.TruncatedSVD(2)), ("b", "passthrough")]), logistic()
    ),
    "hard vote": ensemble.VotingClassifier(
        named(scaled(SVC()), KNN(2), naive_bayes.GaussianNB(), "drop"), weights=[2, 1, 1, 5]
    ),
    "soft vote": ensemble.VotingClassifier(
        named(platt("linear"), scaled(KNN()), make_pipeline(preprocessing.MinMaxScaler(), logistic())),
        voting="soft",
        weights=[0.5, 1.2, 2],
    ),
    "bagged SVCs": ensemble.BaggingClassifier(SVC(), 4, max_features=3, random_state=0),
    "bagging on few rows": ensemble.BaggingClassifier(KNN(1), 6, max_samples=4, random_state=0),
    "stack": ensemble.StackingClassifier(
        named(SVC(), naive_bayes.GaussianNB()), LDA(solver="lsqr", shrinkage=0.1), cv=2, passthrough=True
    ),
    "one against the rest": multiclass.OneVsRestClassifier(scaled(logistic())),
    "neighbours against the rest": multiclass.OneVsRestClassifier(KNN(4)),
    "calibrated SVC": calibration.CalibratedClassifierCV(SVC(), cv=2, ensemble=False),
    "calibrated folds": calibration.CalibratedClassifierCV(naive_bayes.GaussianNB(), cv=3),
    "temperature": calibration.CalibratedClassifierCV(svm.LinearSVC(), method="temperature", cv=2),
}
MULTICLASS = {"all pairs": multiclass.OneVsOneClassifier(logistic())}
BINARY = {
    "fixed threshold": model_selection.FixedThresholdClassifier(KNN(), threshold=0.6, pos_label=0),
    "threshold on a decision": model_selection.FixedThresholdClassifier(SVC(), threshold=0.4),
    "tuned threshold": model_selection.TunedThresholdClassifierCV(logistic(), cv=2, thresholds=9),
}
DETECTORS = {
    "one-class SVM": scaled(svm.OneClassSVM(nu=0.1)),
    "one-class SGD": scaled(
        kernel_approximation.Nystroem(n_components=30, random_state=0),
        linear_model.SGDOneClassSVM(nu=0.2, random_state=0),
    ),
    "elliptic envelope": covariance.EllipticEnvelope(random_state=0),
}

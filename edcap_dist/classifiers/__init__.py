"""Classifiers that can reject, as scikit-learn estimators."""

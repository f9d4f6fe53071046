"""The package's own classifiers: scikit-learn estimators that hand out their graph."""

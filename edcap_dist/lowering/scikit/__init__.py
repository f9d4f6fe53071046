"""The front end for scikit-learn's estimators and transformers. A new one is a row of a table."""

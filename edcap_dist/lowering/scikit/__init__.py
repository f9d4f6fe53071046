"""scikit-learn's estimators and transformers as graphs. A new one is a row of a table."""

"""Ten tables of the kind that users bring, and the models that they would fit to them."""

import os
from pathlib import Path

import pandas as pd
from scipy.io.arff import loadarff
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

SHARED = Path(os.environ.get("EDCAP_SHARED_DATA", Path(__file__).parents[2] / "shared" / "data"))
LABELS = {
    "adult": "income",
    "attrition": "Attrition",
    "credit_data": "Status",
    "hpc_data": "class",
    "hypothyroid": "Class",
    "lending_club": "Class",
    "mlc_churn": "churn",
    "satellite": "classes",
    "spam": "type",
    "vehicle": "Class",
}
_ADULT_COLUMNS = (
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex"
    " capital_gain capital_loss hours_per_week native_country income"
)


def file_of(name):
    return SHARED / "real" / (f"{name}.arff" if name == "hypothyroid" else f"{name}.csv.gz")


def load(name):
    """The features, with text as categories, and the labels. None of the package's readers is used."""
    if name == "hypothyroid":
        table = pd.DataFrame(loadarff(file_of(name))[0])
        for column in table.select_dtypes(object):
            table[column] = table[column].str.decode("ascii").replace("?", None)
    elif name == "adult":
        table = pd.read_csv(file_of(name), names=_ADULT_COLUMNS.split(), na_values="?", skipinitialspace=True)
    else:
        table = pd.read_csv(file_of(name))
    # scikit-learn's histogram boosting fails on a column without any value.
    labels, table = table.pop(LABELS[name]), table.dropna(axis=1, how="all")
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category")), labels


def split(name, seed=0, most_rows=7500):
    """X, X_test, y and y_test. A quarter of the rows is held out."""
    X, X_test, y, y_test = train_test_split(*load(name), test_size=0.25, random_state=seed)
    return X[:most_rows], X_test, y[:most_rows], y_test


def booster():
    return HistGradientBoostingClassifier(early_stopping=False, random_state=0)


def one_hot(classifier):
    """The classifier behind the usual preparation: numbers filled in and scaled, and text one-hot."""
    numbers = make_pipeline(SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler())
    text = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (text, make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(columns, classifier)

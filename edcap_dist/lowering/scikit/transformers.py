"""The steps before an estimator. Those that work column by column become tables; the others, nodes."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from edcap_dist.graph import nodes
from edcap_dist.lowering.blocks.basics import NotLowered, affine, floats, picked, scaled
from edcap_dist.lowering.blocks.columns import Columns, Source, as_node
from edcap_dist.lowering.blocks.lookups import are_many, require_room
from edcap_dist.lowering.calling.library import described, library_name, stages
from edcap_dist.lowering.scikit import kernels


def transformed(x: Source, steps: list[Any], may_be_sparse: bool = False) -> Source:
    """With `may_be_sparse`, thousands of one-hot columns from the last step are sparse whatever it would give."""
    for position, step in enumerate(steps, 1):
        name = library_name(step) or ""
        if isinstance(x, Columns) and _is_per_column(step):
            x = _through(x, step, may_be_sparse and position == len(steps))
        elif name == "FunctionTransformer" and step.func is None:
            continue  # What a fitted union makes of "passthrough".
        elif name in UNIONS:
            parts = [_part_node(as_fitted(x, step), *part) for part in union_parts(step)]
            # A selector may keep no column.
            x = nodes.Concat(tuple(part for part in parts if part.width))
        elif name in _RULES:
            x = _RULES[name](step, as_node(x))
        else:
            late = " after a step that mixes columns" * _is_per_column(step)
            raise NotLowered(f"{described(step)} has no compiled form{late}")
    return x


def taking(x: Source, columns: Any) -> Source:
    return x.taking(columns) if isinstance(x, Columns) else picked(x, columns)


def _through(x: Columns, step: Any, may_be_sparse: bool) -> Columns:
    if are_many(_one_hot_columns(step)):
        sample = replace(x, table=x.table[:1]).through(step)
        kinds = sample.table.dtypes if isinstance(sample.table, pd.DataFrame) else [sample.table.dtype]
        if may_be_sparse and not sample.is_sparse and all(kind == np.float64 for kind in kinds):
            return Columns(_sparse_output(x, [step]), x.tracer, stands_for_dense=True)
        require_room(0 if sample.is_sparse else x.table.shape[0] * sample.table.shape[1])
    return x.through(step)


def _one_hot_columns(step: Any) -> int:
    if library_name(step) in UNIONS:
        return sum(_one_hot_columns(stage) for steps, _, _ in union_parts(step) for stage in steps)
    return sum(step._n_features_outs) if library_name(step) == "OneHotEncoder" else 0


def _sparse_output(x: Any, steps: list[Any]) -> Any:
    """What steps that work column by column give, as a sparse matrix. A last encoder makes no dense one."""
    from scipy import sparse

    name = library_name(steps[-1]) if steps else None
    if name in UNIONS:
        x = as_fitted(transformed(x, steps[:-1]), steps[-1])
        parts = [
            _sparse_output(x.taking(columns), inner) * (1 if weight is None else weight)
            for inner, columns, weight in union_parts(steps[-1])
        ]
        return sparse.hstack(parts, "csr")
    if name == "OneHotEncoder":
        x, encoder = transformed(x, steps[:-1]), copy.copy(steps[-1])
        encoder.sparse_output, encoder._sklearn_output_config = True, {"transform": "default"}
        x = x.through(encoder)
    else:
        x = transformed(x, steps)
    return sparse.csr_array(x.table if x.is_sparse else floats(x.table), dtype=np.float64)


def _is_per_column(step: Any) -> bool:
    name = library_name(step)
    if name in UNIONS:
        return all(_is_per_column(stage) for steps, _, _ in union_parts(step) for stage in steps)
    if name == "FunctionTransformer":
        # Nothing can show that a function written in Python treats every row alike.
        return step.func is None or (isinstance(step.func, np.ufunc) and step.func.signature is None)
    return name in _PER_COLUMN


def union_parts(union: Any) -> list[tuple[list[Any], Any, float | None]]:
    """The steps, the columns and the weight of each part that adds to the output."""
    if hasattr(union, "transformer_list"):
        parts = [(name, part, slice(None)) for name, part in union.transformer_list]
    else:
        columns = union._transformer_to_input_indices
        parts = [(name, part, columns[name]) for name, part, _ in union.transformers_ if len(columns[name])]
    weights = union.transformer_weights or {}
    return [
        ([] if part == "passthrough" else stages(part), columns, weights.get(name))
        for name, part, columns in parts
        if part != "drop"
    ]


def as_fitted(x: Source, union: Any) -> Source:
    """The source with its columns where the union had them. It may lack those that the union drops."""
    names = getattr(union, "feature_names_in_", None) if hasattr(union, "transformers_") else None
    if names is None or not isinstance(x, Columns) or not isinstance(x.table, pd.DataFrame):
        return x
    return replace(x, table=x.table.reindex(columns=names))


def _part_node(x: Source, steps: list[Any], columns: Any, weight: float | None) -> nodes.Node:
    node = as_node(transformed(taking(x, columns), steps))
    return node if weight is None else scaled(node, weight)


def _standardise(x: nodes.Node, centre: Any, spread: Any) -> nodes.Node:
    return scaled(x, 1 if spread is None else 1 / floats(spread), 0 if centre is None else centre)


def _min_max(scaler: Any, x: nodes.Node) -> nodes.Node:
    unit = scaled(x, scaler.scale_, -floats(scaler.min_) / floats(scaler.scale_))
    return nodes.Activation(unit, "clip", tuple(map(float, scaler.feature_range))) if scaler.clip else unit


def _max_abs(scaler: Any, x: nodes.Node) -> nodes.Node:
    unit = _standardise(x, None, scaler.scale_)
    return nodes.Activation(unit, "clip", (-1.0, 1.0)) if getattr(scaler, "clip", False) else unit


def _projection(step: Any, x: nodes.Node) -> nodes.Node:
    return affine(x, step.components_.T)


def _principal_components(pca: Any, x: nodes.Node) -> nodes.Node:
    # The constants are worked out in the model's own type, which is float32 if its rows were.
    projected = affine(x, pca.components_.T, -(pca.mean_[None] @ pca.components_.T)[0])
    spread = np.sqrt(pca.explained_variance_)
    spread = np.maximum(spread, np.finfo(spread.dtype).eps)
    return _standardise(projected, None, spread if pca.whiten else None)


def _discriminants(lda: Any, x: nodes.Node) -> nodes.Node:
    centred = scaled(x, 1, lda.xbar_) if lda.solver == "svd" else x
    return affine(centred, lda.scalings_[:, : lda._max_components])


def _polynomial(step: Any, x: nodes.Node) -> nodes.Node:
    """Each term is a product of as many factors as the highest degree, of which the spare ones are 1."""
    left, factors = np.array(step.powers_), []
    while left.any():
        chosen = (left > 0) & (np.cumsum(left > 0, axis=1) == 1)
        factors.append(affine(x, chosen.T, ~chosen.any(axis=1)))
        left -= chosen
    return nodes.Product(tuple(factors))


UNIONS = ("ColumnTransformer", "FeatureUnion")
_SELECTORS = {"SelectFdr", "SelectFpr", "SelectFwe", "SelectKBest", "SelectPercentile", "SelectFromModel"}
_SELECTORS |= {"GenericUnivariateSelect", "RFE", "RFECV", "SequentialFeatureSelector", "VarianceThreshold"}
_SCALERS = {"MaxAbsScaler", "MinMaxScaler", "RobustScaler", "StandardScaler"}
_ENCODERS = {"Binarizer", "KBinsDiscretizer", "OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
_CURVES = {"AdditiveChi2Sampler", "PowerTransformer", "QuantileTransformer", "SplineTransformer"}
_PER_COLUMN = _SELECTORS | _SCALERS | _ENCODERS | _CURVES | {"MissingIndicator", "SimpleImputer"}
# For the steps that mix columns, and those that may come after one.
_RULES: dict[str, Callable[[Any, nodes.Node], nodes.Node]] = {
    "StandardScaler": lambda step, x: _standardise(x, step.mean_ if step.with_mean else None, step.scale_),
    "RobustScaler": lambda step, x: _standardise(x, step.center_, step.scale_),
    "MinMaxScaler": _min_max,
    "MaxAbsScaler": _max_abs,
    "PolynomialFeatures": _polynomial,
    "Nystroem": kernels.nystroem,
    "LinearDiscriminantAnalysis": _discriminants,
    "FastICA": lambda step, x: _projection(step, scaled(x, 1, step.mean_) if step.whiten else x),
    **dict.fromkeys(("PCA", "IncrementalPCA"), _principal_components),
    **dict.fromkeys(("TruncatedSVD", "NeighborhoodComponentsAnalysis"), _projection),
    **dict.fromkeys(("GaussianRandomProjection", "SparseRandomProjection"), _projection),
    **dict.fromkeys(_SELECTORS, lambda step, x: picked(x, step.get_support())),
}

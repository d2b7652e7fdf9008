"""Means, spreads and quantiles, and the reductions that leave out NaN."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tapekit.arrays.functions import lengths
from tapekit.arrays.functions.arithmetic import conjugated
from tapekit.arrays.functions.reductions import total
from tapekit.arrays.functions.support import (
    as_lines,
    axes_of,
    cast,
    mask_of,
    pick,
    reduced_shape,
    reshaped,
)
from tapekit.arrays.lifting import lift
from tapekit.arrays.registry import implements
from tapekit.errors import InputError


def _count(a: Any, axis: Any, keepdims: Any, where: Any) -> Any:
    if where is True:
        return prod(a.shape[i] for i in axes_of(axis, a.ndim))
    return np.sum(np.broadcast_to(mask_of(where), a.shape), axis, keepdims=keepdims)


@implements(np.mean)
def average_of(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False, where: Any = True
) -> Any:
    a = lift(a)
    summed = total(a, axis, dtype, keepdims=keepdims, where=where)
    return cast(summed / _count(a, axis, keepdims, where), dtype)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: Any = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Any:
    a = cast(a, dtype)
    if correction is not None and ddof:
        raise InputError("ddof and correction can't be provided simultaneously.")
    deviation = a - (average_of(a, axis, keepdims=True, where=where) if mean is None else mean)
    if where is not True:
        deviation = np.where(where, deviation, 0.0)
    freedom = np.maximum(_count(a, axis, keepdims, where) - (correction or ddof), 0)
    return total(lengths.squared_size(deviation), axis, keepdims=keepdims) / freedom


@implements(np.std)
def std(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return lengths.root(var(a, axis, dtype, **options))


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False
) -> Any:
    a = lift(a)
    if weights is None:
        result, scale = np.mean(a, axis, keepdims=keepdims), float(_count(a, axis, False, True))
    else:
        weights = lift(weights)
        if weights.shape != a.shape:
            if axis is None:
                raise TypeError("Axis must be specified when shapes of a and weights differ.")
            axes = np.lib.array_utils.normalize_axis_tuple(axis, a.ndim)
            if weights.shape != tuple(a.shape[i] for i in axes):
                raise InputError("The shape of weights must be that of a along the given axis.")
            shape = tuple(n if i in axes else 1 for i, n in enumerate(a.shape))
            weights = reshaped(np.transpose(weights, np.argsort(axes).tolist()), shape)
        scale = np.sum(1.0 * weights, axis, keepdims=keepdims)
        if np.any(scale == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        result = np.sum(a * weights, axis, keepdims=keepdims) / scale
    return (result, scale + np.zeros(result.shape, result.dtype)) if returned else result


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [cast(x, dtype) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise InputError("cov takes arrays of at most 2 dimensions.")
    rows = np.concatenate([x.T if x.ndim == 2 and not rowvar else np.atleast_2d(x) for x in given])
    relative = 1.0 if aweights is None else lift(aweights)
    weights = np.ones(rows.shape[1]) * (1 if fweights is None else lift(fweights)) * relative
    scale = np.sum(weights)
    freedom = scale - ((not bias) if ddof is None else ddof) * np.sum(weights * relative) / scale
    deviation = rows - (rows @ weights)[:, None] / scale
    return np.squeeze(deviation @ conjugated(deviation * weights).T / np.maximum(freedom, 0))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.real(np.diagonal(covariance)))
    return covariance / spread[:, None] / spread


def _ranked(a: Any, ranks: Any, axis: Any, keepdims: Any) -> Any:
    """The sorted entries at `ranks(count)`, which may lie between two of them."""
    a = lift(a)
    axes = axes_of(axis, a.ndim)
    lines, shape = np.moveaxis(np.sort(as_lines(a, axes)), -1, 0), reduced_shape(a.shape, axes, 0)
    if not len(lines):
        raise InputError("An empty array has no median or quantile.")
    rank = ranks(len(lines))
    below = np.astype(np.floor(rank), np.intp)
    above = np.minimum(below + 1, len(lines) - 1)
    weight = np.reshape(rank - below, rank.shape + (1,) * len(shape))
    low, high = pick(lines, below), pick(lines, above)
    # An infinite neighbour that has no weight must not spoil the result.
    high = np.where((weight == 0) & np.isinf(high), 0.0, high)
    result = np.where(np.isnan(lines[-1]), np.nan, (1 - weight) * low + weight * high)
    return reshaped(result, rank.shape + reduced_shape(a.shape, axes, keepdims))


@implements(np.median)
def median(
    a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: Any = False
) -> Any:
    return _ranked(a, lambda count: np.float64(count - 1) / 2, axis, keepdims)


def _quantile(function: Any, whole: int) -> None:
    @implements(function)
    def quantile(
        a: Any,
        q: Any,
        axis: Any = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: Any = False,
    ) -> Any:
        def ranks(count: int) -> Any:
            if method != "linear":
                return function(np.arange(1.0 * count), np.asarray(q), method=method)
            if not np.all((lift(q) >= 0) & (lift(q) <= whole)):
                raise InputError(f"q must be in the range [0, {whole}].")
            return lift(q) / whole * (count - 1)

        return _ranked(a, ranks, axis, keepdims)


_quantile(np.quantile, 1)
_quantile(np.percentile, 100)


def _with_nan_as(function: Any, plain: Any, neutral: float) -> None:
    @implements(function)
    def replacing(a: Any, *args: Any, **kwargs: Any) -> Any:
        return plain(
            np.where(np.isnan(a), np.astype(np.float64(neutral), a.dtype), a), *args, **kwargs
        )


def _with_nan_left_out(function: Any, plain: Any) -> None:
    @implements(function)
    def leaving_out(a: Any, *args: Any, where: Any = True, **kwargs: Any) -> Any:
        return plain(a, *args, where=~np.isnan(a) & where, **kwargs)


def _nan_extremum(function: Any, ufunc: np.ufunc) -> None:
    @implements(function)
    def extremum(a: Any, axis: Any = None, **options: Any) -> Any:
        return ufunc.reduce(a, axis, **options)


_with_nan_as(np.nancumsum, np.cumsum, 0)
_with_nan_as(np.nancumprod, np.cumprod, 1)
for _name in ("sum", "prod", "mean", "var", "std"):
    _with_nan_left_out(getattr(np, f"nan{_name}"), getattr(np, _name))
_nan_extremum(np.nanmax, np.fmax)
_nan_extremum(np.nanmin, np.fmin)

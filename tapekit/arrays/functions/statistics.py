"""Means and spreads, and the reductions that leave out NaN."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapekit.arrays.functions import lengths
from tapekit.arrays.functions.reductions import total
from tapekit.arrays.functions.support import (
    axes_of,
    cast,
    conjugated,
    mask_of,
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
            axes = normalize_axis_tuple(axis, a.ndim)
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
    first, *second = map(np.atleast_2d, given)
    if not rowvar:  # NumPy reads a `y` of one row as one variable, and an `m` as one observation.
        first = first.T if given[0].ndim == 2 else first
        second = [x if len(x) == 1 else x.T for x in second]
    rows = np.concatenate([first, *second])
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
    ratios = covariance / spread[:, None] / spread
    # Rounding must not take them past 1, where `arccos` or `sqrt(1 - r**2)` would be NaN.
    if ratios.dtype.kind == "c":
        return np.clip(ratios.real, -1, 1) + 1j * np.clip(ratios.imag, -1, 1)
    return np.clip(ratios, -1, 1)


def _with_nan_as(function: Any, plain: Any, neutral: float) -> None:
    @implements(function)
    def replacing(a: Any, *args: Any, **kwargs: Any) -> Any:
        return plain(np.where(np.isnan(a), np.full((), neutral, a.dtype), a), *args, **kwargs)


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

"""Medians and quantiles: sorted entries, weighted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.arrays.functions.support import as_lines, axes_of, pick, reduced_shape, reshaped
from tapekit.arrays.lifting import lift
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError


def _ranked(a: Any, ranks: Callable[[Any], Any], axis: Any, keepdims: Any, skips_nan: bool) -> Any:
    """The sorted entries at `ranks(last)`, which may lie between two of them.

    `last` is the highest rank of each line. The result's leading axes are those of the quantiles.
    """
    axes = axes_of(axis, a.ndim)
    lines = np.sort(as_lines(a, axes))
    lines = reshaped(lines, (int(np.prod(lines.shape[:-1])), lines.shape[-1]))
    count, length = lines.shape
    if not length:
        raise InputError("An empty array has no median or quantile.")
    last = np.maximum(np.sum(~np.isnan(lines), 1) - 1, 0) if skips_nan else length - 1
    rank = ranks(last)
    below = np.astype(np.floor(rank), np.intp)
    low, high = (pick(lines, np.arange(count), np.minimum(i, last)) for i in (below, below + 1))
    weight = rank - below
    # An infinite neighbour that has no weight must not spoil the result.
    result = (1 - weight) * low + weight * np.where((weight == 0) & np.isinf(high), 0.0, high)
    if not skips_nan:
        result = np.where(np.isnan(lines[:, -1]), np.nan, result)
    return reshaped(result, result.shape[:-1] + reduced_shape(a.shape, axes, keepdims))


def _median(function: Any, skips_nan: bool) -> None:
    @implements(function)
    def median(
        a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: Any = False
    ) -> Any:
        return _ranked(lift(a), lambda last: lift(last) / 2, axis, keepdims, skips_nan)


def _quantile(function: Any, whole: int, skips_nan: bool) -> None:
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
        def ranks(last: Any) -> Any:
            if method == "linear":
                return fractions * last
            if skips_nan:
                raise UnsupportedError(f"np.{function.__name__} records method='linear' only.")
            return np.quantile(np.arange(last + 1.0), np.asarray(fractions), method=method)  # type: ignore[call-overload]

        fractions = np.expand_dims(lift(q) / whole, -1)
        if not np.all((fractions >= 0) & (fractions <= 1)):
            raise InputError(f"q must be in the range [0, {whole}].")
        return _ranked(lift(a), ranks, axis, keepdims, skips_nan)


_median(np.median, skips_nan=False)
_median(np.nanmedian, skips_nan=True)
_quantile(np.quantile, 1, skips_nan=False)
_quantile(np.nanquantile, 1, skips_nan=True)
_quantile(np.percentile, 100, skips_nan=False)
_quantile(np.nanpercentile, 100, skips_nan=True)

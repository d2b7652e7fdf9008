"""A filter is an extension past the boundary, and then a correlation that stays inside.

Apart, both have plain transposes. That of a filter with reflecting edges is no filter.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import frexp, prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.base import Matrix, along, batch_of, numbered, sparse_map
from tapekit.ops.linear import Linear
from tapekit.ops.multilinear import Bilinear

Widths = tuple[tuple[int, int], ...]

_SMALL_KERNEL = 400
"""ndimage builds a table of the square of a kernel's size."""


def _zero_padded(x: Value, widths: Widths) -> Value:
    shape = x.shape[x.ndim - len(widths) :]
    wide = tuple(n + before + after for n, (before, after) in zip(shape, widths))
    result: Value = np.zeros(batch_of(x, shape) + wide, x.dtype)
    result[(..., *[slice(before, before + n) for n, (before, _) in zip(shape, widths)])] = x
    return result


class Extend(Linear):
    """`np.pad` in a mode that repeats entries, or with zeros."""

    name = "extend"

    def __init__(self, operand_shape: Shape, widths: Widths, mode: str) -> None:
        self.operand_shape, self.widths = operand_shape, widths
        self.inside = (..., *[slice(w[0], w[0] + n) for n, w in zip(operand_shape, widths)])
        self.copies = []
        """The indices of the layers outside, and of those that they repeat."""
        for axis, n, width in zip(range(-len(widths), 0), operand_shape, widths):
            if mode != "constant" and any(width):
                sources = width[0] + np.pad(np.arange(n), width, mode)  # type: ignore[call-overload]
                outside = np.flatnonzero(sources != np.arange(len(sources)))
                while outside.size:  # One round, unless an entry repeats several times.
                    once = np.unique(sources[outside], return_index=True)[1]
                    layers = outside[once]
                    self.copies.append((along(axis, layers), along(axis, sources[layers])))
                    outside = np.delete(outside, once)

    def forward(self, x: Value) -> Value:
        result = _zero_padded(x, self.widths)
        for outside, source in self.copies:
            result[outside] = result[source]
        return result

    def transpose(self, g: Value) -> Value:
        if self.copies:
            g = np.array(g)
        for outside, source in reversed(self.copies):
            g[source] += g[outside]
        return g[self.inside]

    def jacobian(self, position: int, xs: Values) -> Matrix:
        sources = self.forward(numbered(self.operand_shape) + 1).ravel()
        rows = np.flatnonzero(sources)
        return sparse_map(rows, sources[rows] - 1, 1.0, (sources.size, prod(self.operand_shape)))


def _windows(x: Value, shape: Shape) -> Value:
    axes: Value = tuple(range(-len(shape), 0))  # Some of NumPy's stubs know only one axis.
    return sliding_window_view(x, shape, axes)


def _correlate(x: Value, kernel: Value, rank: int, full: bool = False) -> Value:
    """Along the last `rank` axes, where the kernel fits. With `full`, wherever it overlaps."""
    shape = kernel.shape[kernel.ndim - rank :]
    if full:
        x = _zero_padded(x, tuple((n - 1, n - 1) for n in shape))
    if x.ndim == kernel.ndim == 1:
        return np.correlate(x, kernel.conj())
    long_axes = [axis for axis in range(-rank, 0) if shape[axis] > 1]
    kept = tuple(n - k + 1 for n, k in zip(x.shape[x.ndim - rank :], shape))
    suits_ndimage = kernel.ndim == rank and (len(long_axes) == 1 or kernel.size <= _SMALL_KERNEL)
    if not (suits_ndimage and kernel.size <= prod(kept) and np.isfinite(kernel).all()):
        places, taps = list(range(rank)), list(range(rank, 2 * rank))
        return np.einsum(_windows(x, shape), [..., *places, *taps], kernel, [..., *taps])
    # ndimage takes weights below the machine's epsilon for zero. A power of two is exact.
    scale = 2.0 ** frexp(np.abs(kernel).max())[1] if np.abs(kernel).min() < 1e-8 else 1.0
    weights = kernel.conj() / scale
    if len(long_axes) == 1:
        result = ndimage.correlate1d(x, weights.ravel(), long_axes[0])
    else:
        result = ndimage.correlate(x, weights[(None,) * (x.ndim - rank)])
    result = result[(..., *[slice(k // 2, k // 2 + n) for n, k in zip(kept, shape)])]
    return result if scale == 1 else result * scale


class Correlate(Bilinear):
    """Of an array and a kernel of the same rank, where the kernel fits, and without conjugation."""

    name = "correlate"

    def __init__(self, operand_shape: Shape, kernel_shape: Shape) -> None:
        self.shapes, self.rank = (operand_shape, kernel_shape), len(kernel_shape)
        self.reverse = (..., *[slice(None, None, -1)] * self.rank)

    def product(self, xs: Values) -> Value:
        return _correlate(xs[0], xs[1], self.rank)

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        if position:
            return _correlate(xs[0], g, self.rank)
        if prod(self.shapes[1]) ** 2 > prod(self.shapes[0]) * prod(g.shape[-self.rank :]):
            return _correlate(xs[1], g[self.reverse], self.rank, full=True)
        return _correlate(g, xs[1][self.reverse], self.rank, full=True)

    def terms(self) -> Sequence[Value]:
        operand, kernel = self.shapes
        output = numbered(tuple(n - k + 1 for n, k in zip(operand, kernel)))
        return (
            _windows(numbered(operand), kernel),
            numbered(kernel),
            output[(..., *[None] * self.rank)],
        )


extend = lru_cache(maxsize=256)(Extend)
correlate = lru_cache(maxsize=256)(Correlate)

"""The linear filters of `scipy.ndimage`, for taped inputs, weights, widths and `cval`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import scipy.ndimage as _scipy
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tapekit.arrays.array import Array
from tapekit.arrays.escapes import into_plain_array
from tapekit.arrays.functions.support import conjugated, in_doubles
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, record
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops import stencils
from tapekit.scipy import _resampling
from tapekit.scipy._edges import extended
from tapekit.scipy._mirror import Mirror

_taped = Mirror(_scipy, globals()).taped
map_coordinates = _taped(_resampling.map_coordinates)

_PAD_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}


def _image(x: Any) -> Any:
    x = lift(x)
    if x.dtype.kind not in "fc":
        raise UnsupportedError("ndimage rounds the result for integers. Pass input.astype(float).")
    return in_doubles(x)


def _axes(axes: Any, x: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim)


def _each(option: Any, axes: tuple[int, ...]) -> list[Any]:
    """An option that is given once, or for each axis."""
    if isinstance(option, str) or not (isinstance(option, list | tuple) or np.ndim(option)):
        return [option] * len(axes)
    if len(option) != len(axes):
        raise InputError(f"{len(option)} values were given for {len(axes)} axes.")
    return list(option)


def _delivered(result: Any, output: Any) -> Any:
    if isinstance(output, Array):
        if output.shape != result.shape:
            raise InputError(f"output has the shape {output.shape}, and not {result.shape}.")
        output[...] = result
        return output
    if isinstance(output, np.ndarray):
        raise into_plain_array()
    if output is not None and np.dtype(output).kind not in "fc":
        raise UnsupportedError(f"A filter cannot be recorded with output={output}. Use float.")
    return result if output is None else result.astype(output)


def _filtered(
    x: Any,
    weights: Any,
    axes: tuple[int, ...],
    mode: str,
    cval: Any,
    origin: Any,
    flip: bool,
    skips_zeros: bool = False,
) -> Any:
    """The correlation with `weights` along `axes`, or with `flip` the convolution. SciPy's filters
    of several axes skip the weights that are zero, so NaN does not spread through those."""
    weights, cval = in_doubles(weights), lift(cval)
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise InputError(f"The mode is one of {', '.join(_PAD_MODES)}, and not {mode!r}.")
    if weights.ndim != len(axes) or not weights.size:
        raise InputError(f"Weights of shape {weights.shape} do not fit {len(axes)} axes.")
    if not x.size or not axes:
        return x * np.sum(weights)
    if weights.ndim > 1 and list(axes) != sorted(axes):
        raise UnsupportedError("Give the axes of a filter in ascending order.")
    weights = weights[(slice(None, None, -1),) * len(axes)] if flip else conjugated(weights)
    shape, widths = [1] * x.ndim, [(0, 0)] * x.ndim
    for axis, n, shift in zip(axes, weights.shape, map(operator.index, _each(origin, axes))):
        before = (n - 1) // 2 - shift if flip else n // 2 + shift
        if not 0 <= before < n:
            raise InputError(f"The origin {shift} lies outside weights of length {n}.")
        shape[axis], widths[axis] = n, (before, n - 1 - before)
    wide = extended(x, widths, _PAD_MODES[mode], cval)
    weights = np.reshape(weights, shape)
    if skips_zeros and not (data_of(weights).all() or np.isfinite(data_of(wide)).all()):
        terms = (
            weights[place] * wide[tuple(slice(i, i + n) for i, n in zip(place, x.shape))]
            for place in zip(*np.nonzero(weights))
        )
        return sum(terms, np.zeros(x.shape))
    return record(stencils.correlate(wide.shape, tuple(shape)), wide, weights)


def _along(x: Any, weights: Any, axis: int, mode: str, cval: Any, origin: int = 0) -> Any:
    return _filtered(x, weights, (normalize_axis_index(axis, x.ndim),), mode, cval, origin, False)


def _gaussian_weights(sigma: Any, order: int, truncate: float, radius: Any) -> Any:
    """A taped `sigma` sets the radius through a guard, unless that is given."""
    radius = int(truncate * sigma + 0.5) if radius is None else operator.index(radius)
    if order < 0 or radius < 0:
        raise InputError("The order and the radius of a Gaussian must not be negative.")
    z = np.arange(-radius, radius + 1) / lift(sigma)
    bell = np.exp(-0.5 * z**2)
    previous, weights = 0.0, bell / np.sum(bell)
    for k in range(order):  # The recurrence of Hermite's polynomials.
        previous, weights = weights, (z * weights - k * previous / sigma) / sigma
    return weights


def _sum_over_axes(x: Any, axes: tuple[int, ...], term: Callable[[int], Any]) -> Any:
    return reduce(operator.add, map(term, range(len(axes)))) if axes else np.copy(x)


# fmt: off
def _register_correlation(name: str, flip: bool) -> None:
    def of_many(input: Any, weights: Any, output: Any = None, mode: str = "reflect",
                cval: Any = 0.0, origin: Any = 0, *, axes: Any = None) -> Any:
        x = _image(input)
        result = _filtered(x, weights, _axes(axes, x), mode, cval, origin, flip, skips_zeros=True)
        return _delivered(result, output)

    def of_one(input: Any, weights: Any, axis: int = -1, output: Any = None, mode: str = "reflect",
               cval: Any = 0.0, origin: int = 0) -> Any:
        x = _image(input)
        result = _filtered(x, weights, _axes(axis, x), mode, cval, origin, flip)
        return _delivered(result, output)

    _taped(of_many, name)
    _taped(of_one, name + "1d")


def _register_edge_filter(name: str, smoothing: list[int]) -> None:
    def edges(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect",
              cval: Any = 0.0) -> Any:
        x = _image(input)
        axis, modes = normalize_axis_index(axis, x.ndim), _each(mode, _axes(None, x))
        x = _along(x, [-1, 0, 1], axis, modes[axis], cval)
        for other in range(x.ndim):
            x = x if other == axis else _along(x, smoothing, other, modes[other], cval)
        return _delivered(x, output)

    _taped(edges, name)


@_taped
def gaussian_filter1d(input: Any, sigma: Any, axis: int = -1, order: int = 0, output: Any = None,
                      mode: str = "reflect", cval: Any = 0.0, truncate: float = 4.0, *,
                      radius: Any = None) -> Any:
    weights = _gaussian_weights(sigma, order, truncate, radius)
    return _delivered(_along(_image(input), weights, axis, mode, cval), output)


@_taped
def gaussian_filter(input: Any, sigma: Any, order: Any = 0, output: Any = None,
                    mode: Any = "reflect", cval: Any = 0.0, truncate: float = 4.0, *,
                    radius: Any = None, axes: Any = None) -> Any:
    x = given = _image(input)
    axes = _axes(axes, x)
    options = [_each(option, axes) for option in (sigma, order, mode, radius)]
    for axis, width, k, edge, reach in zip(axes, *options):
        if width > 1e-15:
            x = _along(x, _gaussian_weights(width, k, truncate, reach), axis, edge, cval)
    return _delivered(np.copy(x) if x is given else x, output)


@_taped
def uniform_filter1d(input: Any, size: int, axis: int = -1, output: Any = None,
                     mode: str = "reflect", cval: Any = 0.0, origin: int = 0) -> Any:
    return _delivered(_along(_image(input), np.ones(size) / size, axis, mode, cval, origin), output)


@_taped
def uniform_filter(input: Any, size: Any = 3, output: Any = None, mode: Any = "reflect",
                   cval: Any = 0.0, origin: Any = 0, *, axes: Any = None) -> Any:
    x = given = _image(input)
    axes = _axes(axes, x)
    for axis, n, edge, shift in zip(axes, *[_each(each, axes) for each in (size, mode, origin)]):
        if n > 1:
            x = _along(x, np.ones(int(n)) / int(n), axis, edge, cval, shift)
    return _delivered(np.copy(x) if x is given else x, output)


@_taped
def laplace(input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *,
            axes: Any = None) -> Any:
    x = _image(input)
    axes = _axes(axes, x)
    modes = _each(mode, axes)
    if len(set(modes)) == 1:  # One stencil is then faster than one for each axis.
        cross = _scipy.laplace(np.pad(np.ones([1] * len(axes)), 1), mode="constant")
        axes = tuple(sorted(axes))
        result = _filtered(x, cross, axes, modes[0], cval, 0, False, skips_zeros=True)
    else:
        result = _sum_over_axes(x, axes, lambda i: _along(x, [1, -2, 1], axes[i], modes[i], cval))
    return _delivered(result, output)


@_taped
def gaussian_laplace(input: Any, sigma: Any, output: Any = None, mode: Any = "reflect",
                     cval: Any = 0.0, *, axes: Any = None, truncate: float = 4.0,
                     radius: Any = None) -> Any:
    x = _image(input)
    axes = _axes(axes, x)

    def second_derivative(i: int) -> Any:
        order, edge = [2 * (axis == axes[i]) for axis in axes], _each(mode, axes)[i]
        return gaussian_filter(x, sigma, order, None, edge, cval, truncate, radius=radius,
                               axes=axes)

    return _delivered(_sum_over_axes(x, axes, second_derivative), output)
# fmt: on


_register_correlation("correlate", False)
_register_correlation("convolve", True)
_register_edge_filter("sobel", [1, 2, 1])
_register_edge_filter("prewitt", [1, 1, 1])

"""`scipy.ndimage.map_coordinates`, for a taped image and taped coordinates."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import scipy.ndimage as _scipy

from tapekit.arrays.functions.support import in_doubles, take_flat
from tapekit.arrays.lifting import lift
from tapekit.errors import InputError, UnsupportedError
from tapekit.scipy._edges import extended

_MODES = "constant grid-constant nearest mirror reflect grid-mirror wrap grid-wrap"
_MARGIN = 12
"""SciPy pads an image by so much, in the modes for which its spline filter has no exact edge."""


def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    image, points, cval = lift(input), in_doubles(coordinates), lift(cval)
    if output is not None or image.dtype.kind not in "fc":
        raise UnsupportedError("map_coordinates is recorded for float input, without output=.")
    if order not in range(6) or mode not in _MODES.split():
        raise InputError(f"The order is 0 to 5, and the mode is one of: {_MODES}.")
    if not image.ndim or points.ndim < 2 or len(points) != image.ndim:
        raise InputError("coordinates must hold one array for each axis of the input.")
    if prefilter and order > 1:
        if mode in ("nearest", "grid-constant"):
            edge = "edge" if mode == "nearest" else "constant"
            image = extended(image, [(_MARGIN, _MARGIN)] * image.ndim, edge, cval)
            points = points + _MARGIN
        for length in image.shape:  # Each product moves the first axis to the end.
            image = np.tensordot(image, _spline_filter(length, order, mode), (0, 1))
    if mode == "grid-constant":
        # Every index outside is then folded onto this frame.
        image, points = extended(image, [(1, 1)] * image.ndim, "constant", cval), points + 1
    axes = [_stencil(x, length, order, mode) for x, length in zip(points, image.shape)]
    result = _gathered(image, axes, np.int64(0))
    if mode == "constant":
        inside = [(x >= 0) & (x <= length - 1) for x, length in zip(points, image.shape)]
        return np.where(np.all(np.stack(inside), 0), result, cval)
    return result


@lru_cache(maxsize=8)
def _spline_filter(length: int, order: int, mode: str) -> Any:
    return _scipy.spline_filter1d(np.eye(length), order, 0, mode=mode)


def _gathered(image: Any, axes: list[list[tuple[Any, Any]]], position: Any) -> Any:
    if not axes:
        return take_flat(image, position)
    start = position * image.shape[-len(axes)]
    first, *rest = (weight * _gathered(image, axes[1:], start + i) for i, weight in axes[0])
    return sum(rest, first)


def _stencil(x: Any, length: int, order: int, mode: str) -> list[tuple[Any, Any]]:
    """The indices around `x` on one axis, each with the value of its B-spline."""
    if mode == "wrap" and length > 1:
        x = np.where((x < 0) | (x > length - 1), x % (length - 1), x)
    shifted = x if order % 2 else x + 0.5
    cell = np.floor(shifted)
    t, weights = shifted - cell, [1.0]
    for degree in range(1, order + 1):
        rising = [0.0, *((t + (degree - 1 - j)) * w for j, w in enumerate(weights))]
        falling = [*((j + 1 - t) * w for j, w in enumerate(weights)), 0.0]
        weights = [(up + down) / degree for up, down in zip(rising, falling)]
    indices = [cell.astype(int) + (j - order // 2) for j in range(order + 1)]
    return [(_folded(i, length, mode), w) for i, w in zip(indices, weights)]


def _folded(index: Any, length: int, mode: str) -> Any:
    if mode in ("nearest", "grid-constant") or length == 1:
        return np.clip(index, 0, length - 1)
    if mode == "grid-wrap":
        return index % length
    if mode in ("reflect", "grid-mirror"):
        index = index % (2 * length)
        return np.minimum(index, 2 * length - 1 - index)
    index = index % (2 * length - 2)
    return np.minimum(index, 2 * length - 2 - index)

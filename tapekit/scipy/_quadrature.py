"""The rules of `scipy.integrate` for samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.lifting import lift
from tapekit.errors import InputError


def _samples(y: Any, x: Any, dx: Any, axis: int) -> tuple[Any, Any]:
    """The samples and the widths between them, along the last axis."""
    y = np.moveaxis(given := in_doubles(y), axis, -1)
    if not y.shape[-1]:
        raise InputError("At least one point is required along `axis`.")
    if x is None:
        shape = list(given.shape)
        shape[axis] -= 1
        dx = lift(dx)
        if dx.ndim:
            return y, np.moveaxis(np.broadcast_to(dx, shape), axis, -1)
        return y, dx * np.ones(shape[axis])
    x = lift(x)
    if x.ndim not in (1, y.ndim) or x.shape[axis if x.ndim > 1 else 0] != y.shape[-1]:
        raise InputError("x must be a vector or have the axes of y, and be as long along `axis`.")
    return y, in_doubles(np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1)))


def _trapezoids(y: Any, widths: Any) -> Any:
    return widths * (y[..., 1:] + y[..., :-1]) / 2.0


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = lift(y)
    if x is not None and (x := lift(x)).ndim != 1:
        x = np.broadcast_to(x, y.shape)
    return np.trapezoid(y, x, dx, axis)


def cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    if initial not in (None, 0):
        raise InputError("`initial` must be `None` or `0`.")
    sums = np.cumsum(_trapezoids(*_samples(y, x, dx, axis)), -1)
    if initial is not None:
        sums = np.concatenate([np.zeros((*sums.shape[:-1], 1)), sums], -1)
    return np.moveaxis(sums, -1, axis)


def _ratio(a: Any, b: Any) -> Any:
    """Zero where `b` is, as SciPy has it where a point repeats."""
    return np.where(b == 0, 0.0, a / (b + (b == 0)))


def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is None:
        return lift(dx) * _simpson(*_samples(y, None, 1.0, axis))
    return _simpson(*_samples(y, x, dx, axis))


def _simpson(y: Any, widths: Any) -> Any:
    count = y.shape[-1]
    if count < 3:
        return np.sum(_trapezoids(y, widths), -1)
    end = count - 2 + count % 2
    a, b = widths[..., 0:end:2], widths[..., 1:end:2]
    left, middle, right = (y[..., start : end + start - 1 : 2] for start in range(3))
    means = (2 - _ratio(b, a)) * left + _ratio((a + b) ** 2, a * b) * middle
    means = means + (2 - _ratio(a, b)) * right
    total = np.sum((a + b) / 6 * means, -1)
    if count % 2:
        return total
    # One interval is left. It takes the parabola through the last three points.
    a, b = widths[..., -2], widths[..., -1]
    last = _ratio(2 * b + 3 * a, a + b) * y[..., -1] + _ratio(b + 3 * a, a) * y[..., -2]
    return total + b / 6 * (last - _ratio(b * b, a * (a + b)) * y[..., -3])

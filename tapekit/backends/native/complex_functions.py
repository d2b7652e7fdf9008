"""The functions of complex numbers, as formulas in their real and imaginary parts.

Arithmetic takes NumPy's steps, with a real operand as `x + 0j`. So zeros get NumPy's signs, and
those choose the side of a branch cut.
"""

from __future__ import annotations

from collections.abc import Callable
from math import log
from typing import Any

import numpy as np

Pair = tuple[Any, Any]

_SATURATED = 22.0
"""From here on, the real part of a `tanh` is one."""


def multiply(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def _slope(z: Pair) -> tuple[Any, Any, Any]:
    """For Smith's way to divide, which squares nothing and so stays in range."""
    is_steep: Any = abs(z[0]) < abs(z[1])
    large, small = np.where(is_steep, z[1], z[0]), np.where(is_steep, z[0], z[1])
    ratio = np.divide(small, large)
    return is_steep, ratio, large + small * ratio


def divide(z: Pair, w: Pair) -> Pair:
    (a, b), (is_steep, ratio, size) = z, _slope(w)
    scale = 1 / size
    return (
        np.where(is_steep, a * ratio + b, a + b * ratio) * scale,
        np.where(is_steep, b * ratio - a, b - a * ratio) * scale,
    )


def _reciprocal(z: Pair) -> Pair:
    is_steep, ratio, size = _slope(z)
    return np.where(is_steep, ratio, 1.0) / size, -np.where(is_steep, 1.0, ratio) / size


def whole_power(z: Pair, exponent: int) -> Pair:
    if exponent < 0:
        return divide((1.0, 0.0), whole_power(z, -exponent))
    if exponent < 2:
        return z if exponent else (1.0, 0.0)
    if exponent % 2:
        return multiply(z, whole_power(z, exponent - 1))
    return whole_power(multiply(z, z), exponent // 2)


def _power(z: Pair, w: Pair) -> Pair:
    is_zero, is_one = (z[0] == 0) & (z[1] == 0), (w[0] == 0) & (w[1] == 0)
    at_zero = np.where(w[0] > 0, 0.0, np.nan)
    real, imaginary = (np.where(is_zero, at_zero, x) for x in _exp(multiply(w, _log(z))))
    return np.where(is_one, 1.0, real), np.where(is_one, 0.0, imaginary)


def _times_sine(size: Any, angle: Any) -> Any:
    return np.where(angle == 0, angle, size * np.sin(angle))


def _exp(z: Pair) -> Pair:
    size = np.exp(z[0])
    return size * np.cos(z[1]), _times_sine(size, z[1])


def _expm1(z: Pair) -> Pair:
    a, b = z
    return np.expm1(a) * np.cos(b) - 2 * np.sin(0.5 * b) ** 2, _times_sine(np.exp(a), b)


def _log(z: Pair) -> Pair:
    return np.log(np.hypot(*z)), np.arctan2(z[1], z[0])


def _sqrt(z: Pair) -> Pair:
    a, b = z
    large = np.sqrt(0.5 * abs(a) + 0.5 * np.hypot(a, b))
    small = np.where(b == 0, 0.0, 0.5 * abs(b) / large)
    return np.where(a < 0, small, large), np.copysign(np.where(a < 0, large, small), b)


def _sinh(z: Pair) -> Pair:
    return np.sinh(z[0]) * np.cos(z[1]), _times_sine(np.cosh(z[0]), z[1])


def _cosh(z: Pair) -> Pair:
    return np.cosh(z[0]) * np.cos(z[1]), np.sinh(z[0]) * np.sin(z[1])


def _tanh(z: Pair) -> Pair:
    """No term of the denominator is negative, so the poles keep their digits."""
    a, b = z
    held = np.minimum(np.maximum(a, -_SATURATED), _SATURATED)
    rise, cosine = np.sinh(held), np.cos(b)
    size, tail = rise * rise + cosine * cosine, np.exp(2 * (abs(held) - abs(a)))
    return rise * np.cosh(held) / size, tail * np.sin(b) * cosine / size


def _circular(hyperbolic: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    def function(z: Pair) -> Pair:
        a, b = hyperbolic((-z[1], z[0]))
        return b, -a

    return function


def _scaled(z: Pair, factor: float) -> Pair:
    return z[0] * factor, z[1] * factor


COMPLEX_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda z, w: (z[0] + w[0], z[1] + w[1]),
    "subtract": lambda z, w: (z[0] - w[0], z[1] - w[1]),
    "multiply": multiply,
    "divide": divide,
    "negative": lambda z: (-z[0], -z[1]),
    "positive": lambda z: z,
    "conjugate": lambda z: (z[0], -z[1]),
    "square": lambda z: multiply(z, z),
    "reciprocal": _reciprocal,
    "power": _power,
    "float_power": _power,
    "sqrt": _sqrt,
    "exp": _exp,
    "exp2": lambda z: _exp(_scaled(z, log(2))),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda z: _scaled(_log(z), 1 / log(2)),
    "log10": lambda z: _scaled(_log(z), 1 / log(10)),
    "log1p": lambda z: _log((1 + z[0], z[1])),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _circular(_sinh),
    "cos": lambda z: _cosh((-z[1], z[0])),
    "tan": _circular(_tanh),
    "rint": lambda z: (np.rint(z[0]), np.rint(z[1])),
    "absolute": lambda z: np.hypot(*z),
    "equal": lambda z, w: (z[0] == w[0]) & (z[1] == w[1]),
    "not_equal": lambda z, w: (z[0] != w[0]) | (z[1] != w[1]),
    "isnan": lambda z: np.isnan(z[0]) | np.isnan(z[1]),
    "isinf": lambda z: np.isinf(z[0]) | np.isinf(z[1]),
    "isfinite": lambda z: np.isfinite(z[0]) & np.isfinite(z[1]),
}
"""Each gives a pair, or else one real value."""

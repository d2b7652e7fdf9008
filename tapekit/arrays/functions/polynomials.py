"""Polynomials, as vectors of coefficients with the highest power first."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.lifting import lift
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError


def _operand(value: Any) -> Any:
    if isinstance(value, np.poly1d):
        raise UnsupportedError(
            "The result would be an np.poly1d, which cannot hold taped values. Pass p.coeffs, and "
            "evaluate the result with np.polyval."
        )
    return lift(value)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = _operand(x)
    return reduce(lambda y, coefficient: y * x + coefficient, lift(p), np.zeros(x.shape, x.dtype))


def _aligned(*polynomials: Any) -> list[Any]:
    vectors = [np.atleast_1d(_operand(p)) for p in polynomials]
    return [np.pad(p, (max(map(len, vectors)) - len(p), 0)) for p in vectors]


implements(np.polyadd)(lambda a1, a2: np.add(*_aligned(a1, a2)))
implements(np.polysub)(lambda a1, a2: np.subtract(*_aligned(a1, a2)))


@implements(np.polymul)
def polymul(a1: Any, a2: Any) -> Any:
    trimmed = [np.trim_zeros(np.atleast_1d(_operand(p)), "f") for p in (a1, a2)]
    first, second = (p if p.size else np.zeros(1, p.dtype) for p in trimmed)
    return np.convolve(first, second)


@implements(np.polydiv)
def polydiv(u: Any, v: Any) -> Any:
    rest, v = 1.0 * np.atleast_1d(_operand(u)), np.atleast_1d(_operand(v))
    quotient = []
    while len(rest) >= len(v):
        quotient.append(rest[0] / v[0])
        rest = rest[1:] - quotient[-1] * np.pad(v[1:], (0, len(rest) - len(v)))
    while len(rest) > 1 and np.allclose(rest[0], 0, rtol=1e-14):
        rest = rest[1:]
    return np.stack(quotient) if quotient else np.zeros(1), rest if len(rest) else np.zeros(1)


@implements(np.poly)
def poly(seq_of_zeros: Any) -> Any:
    roots = np.atleast_1d(lift(seq_of_zeros))
    if roots.ndim > 1 or roots.dtype.kind == "c":
        raise UnsupportedError("np.poly is recorded for a vector of real roots only.")
    one: Any = np.float64(1)
    return reduce(lambda p, root: np.convolve(p, np.stack([1, -root])), roots, one)


@implements(np.polyder)
def polyder(p: Any, m: int = 1) -> Any:
    if m < 0:
        raise InputError("Order of derivative must be positive (see polyint)")
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements(np.polyint)
def polyint(p: Any, m: int = 1, k: Any = None) -> Any:
    if m < 0:
        raise InputError("Order of integral must be positive (see polyder)")
    p, constants = _operand(p), np.atleast_1d(lift(0.0 if k is None else k))
    if 1 != len(constants) < m:
        raise InputError("k must be a scalar or a rank-1 array of length 1 or >m.")
    for i in range(m):
        p = np.append(p / np.arange(len(p), 0, -1), constants[i % len(constants)])
    return p


@implements(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    if (x := lift(x)).ndim != 1:
        raise InputError("x must be a one-dimensional array or sequence.")
    powers = np.arange(len(x) if N is None else N)
    return x[:, None] ** (powers if increasing else powers[::-1])


@implements(np.polyfit)
def polyfit(x: Any, y: Any, deg: int, *, w: Any = None) -> Any:
    x, y = lift(x), lift(y)
    if x.ndim != 1 or y.ndim not in (1, 2) or len(x) != len(y):
        raise TypeError("polyfit takes a vector x, and a vector or matrix y of its length.")
    if not 0 <= deg < len(x):
        raise UnsupportedError("A recorded fit needs a degree from 0 to one below len(x).")
    weights = np.ones(len(x)) if w is None else lift(w)
    powers = np.vander(in_doubles(x), int(deg) + 1) * weights[:, None]
    scale = np.linalg.norm(powers, axis=0)
    inverse = np.linalg.pinv(powers / scale, rtol=len(x) * np.finfo(float).eps)
    return (inverse * weights / scale[:, None]) @ y

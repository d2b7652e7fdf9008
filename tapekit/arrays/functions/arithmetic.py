"""Elementwise functions that are more than one row of the table of ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array, wrap
from tapekit.arrays.functions import lengths
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import apply_rule, record, view
from tapekit.arrays.registry import implements
from tapekit.ops.complex_parts import CONJUGATE, IMAGINARY, REAL
from tapekit.ops.discrete import STOP_GRADIENT, Query
from tapekit.ops.rules import RULES
from tapekit.ops.ufuncs import ROOT, SINC


def stop_gradient(x: Any) -> Any:
    """`x`, replayed but not differentiated.

    Args:
        x: A taped or plain value.

    Returns:
        The same numbers, through which no derivative passes.

    >>> import tapekit as tk
    >>> f = tk.trace(lambda x: x * tk.stop_gradient(x), 2.0)
    >>> f(3.0), f.derivative()
    (9.0, 3.0)
    """
    x = lift(x)
    return record(STOP_GRADIENT, x) if isinstance(x, Array) else wrap(x.copy(), taped=False)


@implements(np.power)
def power(a: Any, b: Any) -> Any:
    if isinstance(b, np.integer | np.floating) and a.dtype.kind in "fc":
        if b < 1 and b != 0:
            return apply_rule(ROOT, a, b)
        if b >= 2 and (squared := lengths.square_of(a)) is not None:
            return squared if b == 2 else power(squared, b / 2)
        if b == 2:
            return apply_rule(RULES[np.square], a)
    return apply_rule(RULES[np.power], a, b)


@implements(np.square)
def square(x: Any) -> Any:
    squared = lengths.square_of(x)
    return apply_rule(RULES[np.square], x) if squared is None else squared


def _part(op: Any, value: Array) -> Any:
    return view(op, value, value.shape) if value.shape else record(op, value)


@implements(np.real, aliasing=True)
def real(val: Array) -> Any:
    return _part(REAL, val) if val.dtype.kind == "c" else val


@implements(np.imag, aliasing=True)
def imag(val: Array) -> Any:
    return _part(IMAGINARY, val) if val.dtype.kind == "c" else np.zeros_like(val)


@implements(np.conjugate)
def conjugate(x: Any) -> Any:
    return record(CONJUGATE, x) if x.dtype.kind == "c" else np.copy(x)


@implements(np.absolute)
def absolute(x: Any) -> Any:
    if x.dtype.kind == "c":
        return lengths.hypot(np.real(x), np.imag(x))
    return apply_rule(RULES[np.absolute], x)


@implements(np.sign)
def sign(x: Any) -> Any:
    if x.dtype.kind == "c":
        size = absolute(x)
        return x / (size + (size == 0))
    return apply_rule(RULES[np.sign], x)


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(np.imag(z), np.real(z))
    return np.degrees(radians) if deg else radians


@implements(np.sinc)
def sinc(x: Any) -> Any:
    return apply_rule(SINC, lift(x))


@implements(np.i0)
def i0(x: Any) -> Any:
    from scipy import special

    return special.i0(x)


def _into_the_complex_plane(function: Any, ufunc: np.ufunc) -> None:
    """Whether any entry is negative sets the type, so a replay checks it."""
    implements(function)(lambda x: ufunc(x + 0j if x.dtype.kind != "c" and np.any(x < 0) else x))


_into_the_complex_plane(np.emath.sqrt, np.sqrt)
_into_the_complex_plane(np.emath.log, np.log)


@implements(np.divmod)
def quotient_and_remainder(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


@implements(np.modf)
def modf(x: Any) -> Any:
    whole = np.trunc(x)
    return x - whole, whole


@implements(np.frexp)
def frexp(x: Any) -> Any:
    exponent = record(Query(lambda value: np.frexp(value)[1], "frexp"), x)
    return np.ldexp(x, -exponent), exponent


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    def turns(phase: Any, period: Any) -> Any:
        return np.rint((np.unwrap(phase, largest, axis, period=period) - phase) / period)

    p, period, largest = lift(p), lift(period), None if discont is None else float(discont)
    return p + period * record(Query(turns, "unwrap"), p, period)


@implements(np.real_if_close)
def real_if_close(a: Any, tol: float = 100) -> Any:
    bound = tol * np.finfo(float).eps if tol > 1 else tol
    return np.real(a) if a.dtype.kind == "c" and np.all(np.abs(np.imag(a)) < bound) else a

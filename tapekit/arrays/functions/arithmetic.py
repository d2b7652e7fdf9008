"""Elementwise functions that are more than one row of the table of ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_live, wrap
from tapekit.arrays.dispatch import apply_rule
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record, view
from tapekit.arrays.registry import implements
from tapekit.errors import UnsupportedError
from tapekit.ops.complex_parts import CONJUGATE, IMAGINARY, REAL
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.ops.ufuncs import RULES, WHERE


def stop_gradient(x: Any) -> Any:
    """`x`, replayed but not differentiated."""
    x = lift(x)
    return record(STOP_GRADIENT, x) if isinstance(x, Array) else wrap(x.copy(), taped=False)


@implements(np.power)
def power(a: Any, b: Any) -> Any:
    if isinstance(b, np.generic) and b == 2 and a.dtype.kind in "fc" and b.dtype.kind != "c":
        return apply_rule(RULES[np.square], a)
    return apply_rule(RULES[np.power], a, b)


@implements(np.where)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return np.nonzero(condition)
    condition = lift(condition)
    mask = condition if condition.dtype == bool else condition != 0
    return apply_rule(WHERE, mask, lift(x), lift(y))


def _part(op: Any, value: Array) -> Any:
    return view(op, value, value.shape, writable=False) if value.shape else record(op, value)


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
        return np.hypot(np.real(x), np.imag(x))
    return apply_rule(RULES[np.absolute], x)


def check_dtype(x: Any, dtype: Any) -> None:
    if dtype is not None and np.dtype(dtype).kind != x.dtype.kind and is_live(x):
        raise UnsupportedError(
            f"dtype={dtype} cannot be recorded here. Convert with x.astype first."
        )

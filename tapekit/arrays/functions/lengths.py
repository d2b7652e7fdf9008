"""Norms and other roots of sums of squares.

A length has no derivative at zero, but its square has: `norm(r)**2` at a perfect fit, or
`abs(z)**2` in a field at rest. The chain rule cannot find that derivative. So a length remembers
how to make its square without the root, and a power asks it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapekit.arrays.array import Flaw, carrier, is_live
from tapekit.arrays.functions.support import as_lines, axes_of, in_doubles, reduced_shape, reshaped
from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import depends_on_taped
from tapekit.arrays.recording import apply_rule, data_of
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ops.rules import RULES
from tapekit.ops.ufuncs import LENGTH
from tapekit.tape.working import working_tape

_BYPASSED = (
    "is a length whose power was recorded from its square, before the control was made. Make the "
    "control first."
)


def _with_square(length: Any, square: Callable[[], Any]) -> Any:
    if is_live(length):
        vars(length)["_square"] = length._variable, square
    return length


def square_of(length: Any) -> Any:
    """The square of a length, without its root. None unless it is a length of the working tape that
    is unchanged and is no control."""
    variable, square = vars(length).get("_square", (None, None))
    if square is None or variable is not length._variable or variable.owner:
        return None
    if length._tape is not working_tape():
        return None
    variable.flaw = Flaw(_BYPASSED, (variable.home,))
    return square()


def root(squares: Any) -> Any:
    """The square root of a sum of squares, as a length that remembers its square."""
    return _with_square(apply_rule(LENGTH, squares), lambda: np.copy(squares))


def squared_size(x: Any) -> Any:
    return np.square(x.real) + np.square(x.imag) if x.dtype.kind == "c" else np.square(x)


def _as_it_is_now(x: Any) -> Any:
    """A snapshot of `x`, which later writes do not reach. A taped value needs no copy for that."""
    if not is_live(x):
        return np.copy(x) if depends_on_taped(x) else np.array(data_of(x))[()]
    if x._placeholder is not None:
        return np.copy(x)
    snapshot = carrier(x._variable, data_of(x))
    snapshot._tape = x._tape
    return snapshot


@implements(np.hypot)
def hypot(a: Any, b: Any) -> Any:
    length = apply_rule(RULES[np.hypot], a, b)
    first, second = (_as_it_is_now(in_doubles(x)) for x in (a, b))
    return _with_square(length, lambda: np.square(first) + np.square(second))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = lift(x)
    x = x if x.dtype.kind in "fc" else 1.0 * x
    axes = axes_of(None, x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise InputError("Improper number of dimensions to norm.")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        if x.ndim == 1 and x.dtype.kind == "f" and not keepdims:
            return root(x @ x)
        return root(np.sum(squared_size(x), axes, keepdims=keepdims))
    result = _vector_norm(x, ord, axes[0]) if len(axes) == 1 else _matrix_norm(x, ord, axes)
    return reshaped(result, reduced_shape(x.shape, axes, keepdims))


def _largest(sizes: Any, axis: int) -> Any:
    """An `initial` would take its share of a tie at zero, so only an empty array gets one."""
    return np.max(sizes, axis) if sizes.size else np.max(sizes, axis, initial=0.0)


def _vector_norm(x: Any, ord: Any, axis: int) -> Any:
    if isinstance(ord, str):
        raise InputError(f"Invalid norm order '{ord}' for vectors")
    if ord == 0:
        return np.sum(x != 0, axis, float)
    if ord == np.inf:
        return _largest(np.abs(x), axis)
    if ord == -np.inf:
        return np.min(np.abs(x), axis)
    return np.sum(np.abs(x), axis) if ord == 1 else np.sum(np.abs(x) ** ord, axis) ** (1 / ord)


def _matrix_norm(x: Any, ord: Any, axes: tuple[int, ...]) -> Any:
    x = np.moveaxis(x, axes, (-2, -1))
    if ord in ("nuc", 2, -2):
        sizes = np.linalg.svdvals(x)
    elif ord in (1, -1, np.inf, -np.inf):
        sizes = np.sum(np.abs(x), -2 if abs(ord) == 1 else -1)
    else:
        raise InputError("Invalid norm order for matrices.")
    if ord == "nuc":
        return np.sum(sizes, -1)
    return _largest(sizes, -1) if ord > 0 else np.min(sizes, -1)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = axes_of(axis, x.ndim)
    result = norm(as_lines(x, axes), ord, -1)
    return reshaped(result, reduced_shape(x.shape, axes, keepdims))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)

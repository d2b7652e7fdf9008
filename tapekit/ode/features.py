"""The values on the way through a right-hand side that tell what lies within a step.

A *margin* is zero where a switch changes side, or at the tip of a cone. A *phase* changes by about
one over the narrowest feature of the function that reads it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapekit.ir.op import Op
from tapekit.ir.types import Value
from tapekit.ode.expressions import Expression
from tapekit.ode.switches import INEQUALITIES
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.indexing import taking
from tapekit.ops.moves import concatenate

SATURATING = "tanh", "expit", "erf", "erfc", "ndtr", "arctan"
"""The functions that users smooth a switch with."""
_PERIODIC = "sin", "cos", "tan", "cosm1", "j0", "j1", "y0", "y1", "jv", "yv"
_BLAND = "square", "sqrt", "cbrt", "hypot", "log", "log2", "log10", "log1p", "arctan2"
_POWERS = "power", "float_power"
_SHARP_POWER = 4


def exits(
    op: Any, xs: Sequence[Expression], mode: Expression, now: Expression
) -> tuple[Any, list[Any]]:
    """Where a switch whose value is `now` has left its `mode`, and its margins."""
    if op.name == "searchsorted" and len(xs) == 2:  # Two comparisons cost less than a search.
        low, high = _neighbours(xs[0], mode)
        is_right = op.options.get("side") == "right"
        has_left = (xs[1] < low) | (xs[1] >= high) if is_right else (xs[1] <= low) | (xs[1] > high)
        return has_left, [xs[1] - low, high - xs[1]]
    has_left = abs(now - mode) > 0 if mode.dtype.kind == "f" else now != mode  # NaN is no change.
    if op.name in INEQUALITIES:
        return has_left, [xs[0] - xs[1]]
    if op.name in ("floor", "trunc", "floor_divide"):
        rest = (xs[0] / xs[1] if xs[1:] else xs[0]) - mode
        return has_left, [rest, 1 - rest]
    return has_left, [xs[0]] * (op.name in ("sign", "signbit"))


def _neighbours(knots: Expression, position: Expression) -> list[Expression]:
    low, high = (Expression(knots.var.builder.constant([sign * np.inf])) for sign in (-1, 1))
    join = concatenate(((1,), knots.shape, (1,)), 0)
    padded = low.through(join, join.shape, float, knots, high)
    take = taking(padded.shape, position.shape)
    return [padded.through(take, position.shape, None, at) for at in (position, position + 1)]


def tips(op: Op, xs: Sequence[Expression], constants: Mapping[int, Value]) -> list[Any]:
    """The margins of a length, by which a program may divide."""
    if not isinstance(op, Elementwise):
        return []
    if op.name == "hypot":
        return [xs[0] * xs[0] + xs[1] * xs[1]]
    is_root = op.name in _POWERS and np.all(constants.get(xs[1].slot, 0) % 1)
    return [xs[0].real] if op.name == "sqrt" or is_root else []


def phases(op: Op, xs: Sequence[Expression], moves: Sequence[bool], exponent: Value) -> list[Any]:
    """`moves` says which operands do. `exponent` is the last one, if that is a constant."""
    if not isinstance(op, Elementwise) or op.name in _BLAND:
        return []
    if op.name in ("divide", "reciprocal"):
        return [_magnitude(xs[-1])] if moves[-1] else []
    if op.name in _POWERS:
        if exponent is None or np.any(np.real(exponent) > _SHARP_POWER):
            return _of_argument(xs[1] * _magnitude(xs[0]))
        return [_magnitude(xs[0])] if np.any(np.real(exponent) < 0) else []
    if op.name in (*_PERIODIC, "sinc"):
        return [xs[-1].real * (np.pi if op.name == "sinc" else 1.0)] if moves[-1] else []
    curved = (xs[i] for i, j in op.rule.second if i == j and moves[i])
    return [phase for x in curved for phase in _of_argument(x)]


def _magnitude(x: Expression) -> Any:
    return np.log((x * x.conj()).real) / 2 if x.dtype.kind == "c" else np.log(abs(x))


def _of_argument(x: Any) -> list[Any]:
    """Functions such as `exp` and `tanh` have their features within about 1 of zero. On this
    scale the way there is short, and samples on both sides of a narrow pulse close in on it."""
    return [np.arcsinh(x.real), (-1j * x).real] if x.dtype.kind == "c" else [np.arcsinh(x)]

"""The nodes at which a right-hand side may jump or have a kink.

Each is written as a *switch*, whose value is constant on either side, and smooth operations that
read it: `abs(x)` is `sign(x) * x`. That value is the switch's *mode*.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapekit.ir.function import Node
from tapekit.ir.op import Op
from tapekit.ir.types import Spec, Value, Values
from tapekit.ode.expressions import Expression, where
from tapekit.ops.base import numbered, unbroadcast
from tapekit.ops.discrete import Query
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.extremes import reaching
from tapekit.ops.linear import Flat

Mark = Callable[[Any], Expression]
"""Says that the latest node, which computed this term, is a switch."""

INEQUALITIES = "less", "less_equal", "greater", "greater_equal"
_ROUNDINGS = "round", "around", "fix", "unwrap"
_OF_ONE = "sign", "signbit", "floor", "ceil", "trunc", "rint", "round", "around", "fix", "astype"


class Switch(NamedTuple):
    node: Node
    is_kink: bool
    """Whether the right-hand side is continuous there by construction."""
    reads: frozenset[int]
    """The inputs of the right-hand side by which its operands have derivatives."""


def numpy_name(op: Op) -> str:
    """That of the function that `op` stands for. A user's primitive may borrow any name."""
    return op.name if isinstance(op, Elementwise | Query | Flat) else ""


def is_switch(op: Op, output: Spec) -> bool:
    """A matrix's factors carry no derivative either, and yet change all the time."""
    if isinstance(op, Query):
        return output.dtype.kind in "biu" or op.name in _ROUNDINGS
    return isinstance(op, Elementwise) and not op.differentiable


def is_extreme(op: Op) -> bool:
    return isinstance(op, Query) and op.function is reaching


def _choice(op: Any, mark: Mark, a: Expression, b: Expression) -> Any:
    """At a tie that lasts, each side has the share that the operation gives it."""
    side = mark(np.sign(a - b if "max" in op.name else b - a))
    tie = 0.5 if op.splits else float(op.rule.first[0].of([np.float64(0)] * 2))
    share = where(side == 0, tie, side > 0)
    if op.name in ("fmax", "fmin"):
        share = where(mark(np.isnan(a)), 0.0, where(mark(np.isnan(b)), 1.0, share))
        return where(share > 0, share * a, 0.0) + where(share < 1, (1 - share) * b, 0.0)
    return share * a + (1 - share) * b


def _absolute(op: Op, mark: Mark, a: Expression) -> Any:
    return mark(np.sign(a)) * a


def _heaviside(op: Op, mark: Mark, a: Expression, b: Expression) -> Any:
    side = mark(np.sign(a))
    return (side > 0) + (side == 0) * b


def _copysign(op: Op, mark: Mark, a: Expression, b: Expression) -> Any:
    return mark(np.sign(a)) * (1.0 - 2.0 * mark(np.signbit(b))) * a


def _angle(op: Op, mark: Mark, a: Any, b: Any) -> Any:
    """It goes on smoothly past its cut."""
    turns = 1.0 * np.signbit(a) - mark(np.signbit(a))
    return np.arctan2(a, b) + 2 * np.pi * turns * (b < 0)


def _is_close(op: Any, mark: Mark, a: Expression, b: Expression) -> Any:
    limit = op.options.get("atol", 1e-8) + op.options.get("rtol", 1e-5) * abs(b)
    return mark((a - b) * (a - b) <= limit * limit)


KINKS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["absolute", "fabs"], _absolute),
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], _choice),
}
JUMPS: dict[str, Callable[..., Any]] = {
    "arctan2": _angle,
    "copysign": _copysign,
    "fmod": lambda op, mark, a, b: a - mark(np.trunc(a / b)) * b,
    "heaviside": _heaviside,
    "isclose": _is_close,
    "remainder": lambda op, mark, a, b: a - mark(np.floor_divide(a, b)) * b,
}
"""Each takes the operation, a `Mark` and the operands."""


def normal(op: Any, xs: Values, old: Value, new: Value, entry: int) -> list[Value] | None:
    """Where this entry of a mode changes from `old` to `new`, the operands `xs` cross a plane.

    It gives that plane's normal, as a weight for each entry of each operand, if that is known.
    """
    unit = (numbered(np.shape(old)) == entry) * 1.0

    def entrywise(*weights: Value) -> list[Value]:
        return [unbroadcast(unit * w, unit.shape, np.shape(x)) for w, x in zip(weights, xs)]

    if op.name in (*INEQUALITIES, "equal", "not_equal"):
        return entrywise(1, -1)
    if op.name in _OF_ONE:
        return entrywise(1, 0)
    if op.name == "floor_divide":
        return entrywise(1, -np.maximum(old, new))
    if op.name in ("searchsorted", "digitize") and len(xs) == 2:
        order = slice(None, None, 1 if op.name == "searchsorted" else -1)
        knots, x = xs[order]
        nearest = np.argmin(abs(knots - np.ravel(x)[entry]))
        return [-1.0 * (np.arange(len(knots)) == nearest), unit][order]
    if op.name in ("argmax", "argmin", "argsort"):
        first, second = _rivals(op, np.shape(xs[0]), old, new, entry)
        places = numbered(np.shape(xs[0]))
        return [1.0 * (places == first) - (places == second)]
    return None


def _rivals(op: Any, shape: Any, old: Value, new: Value, entry: int) -> Sequence[Any]:
    """The flat positions of two entries that trade places."""
    places = numbered(shape)
    if is_extreme(op):
        in_row = (places == entry).any(op.options["axes"], keepdims=True) & (places != entry)
        return entry, places[in_row & (new if old.flat[entry] else old)][:1].sum()
    axis = op.options.get("axis", -1 if op.name == "argsort" else None)
    if axis is None:
        return np.ravel(old)[entry], np.ravel(new)[entry]
    indices = (x if np.ndim(x) == len(shape) else np.expand_dims(x, axis) for x in (old, new))
    return [np.take_along_axis(places, index, axis).flat[entry] for index in indices]

"""The tests of a recording, and what their margins were."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import numpy as np

from tapekit.errors import SolveError
from tapekit.graph.graph import Graph
from tapekit.graph.logs import Sides
from tapekit.graph.place import file_and_line
from tapekit.graph.wiring import LEAF
from tapekit.ir.op import Op
from tapekit.ir.types import Value, Values
from tapekit.ops.base import Discrete
from tapekit.ops.opaque import Opaque
from tapekit.sweeps.point import Lookup

INEQUALITIES = {"less", "less_equal", "greater", "greater_equal"}
_EQUALITIES = {"equal", "not_equal", "array_equal", "array_equiv", "isclose", "allclose"}
_AGAINST_ZERO = {"sign", "signbit", "any", "all", "count_nonzero"}
_TESTS = INEQUALITIES | _EQUALITIES | _AGAINST_ZERO
_SIGN_OF = {"heaviside": 0, "copysign": 1}
_WINNERS = {"argmin", "argmax", "nanargmin", "nanargmax"}
CHOICES = {*_SIGN_OF, *_WINNERS}
"""These have a test inside, and can bisect as one does."""
_INNER = "inner guards"
WATCHED = _TESTS | CHOICES | {_INNER}
_SIZES = {"absolute", "fabs", "sqrt", "square", "hypot"}
_WHOLE = {"allclose": True, "array_equal": True, "array_equiv": True, "any": False}

SLIVER = 1e-6
"""A path that ends within this relative change of the controls, on both sides, is a sliver."""
TOLERANCE = 3e-3
"""So is a band up to this width, if a change of the controls by their own size leaves it."""
NEGLIGIBLE = 1e-4
"""Beside its own terms, a residual whose slope is so small is within the error of its loop."""


Guards = dict[int, tuple[list[int], set[int]]]
"""By the node of each: its `tests_of`."""


class Suspect(Protocol):
    """Tests that one time step has, or that end in it."""

    node: int
    reads: set[int]
    """The slots whose values or tangents it looks at."""

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        """Raise for a sliver. False says that the tangents could not tell, since all were zero."""


class InnerGuards(Discrete):
    """Stands on a tape for suspect guards that an operation checks at points of its own."""

    name, is_guard = _INNER, True

    def apply(self, *xs: Value) -> Value:
        return np.True_

    @abstractmethod
    def refuse_slivers(self, xs: Values, ts: Values) -> None:
        """From its operands and their tangents, where None is zero."""


def sides(op: Op, operands: Values, result: Value) -> tuple[Sides, ...]:
    """The two sides of a test, at up to three of its entries. Recording keeps no more than this."""
    if op.name in _SIGN_OF:
        operands = [operands[_SIGN_OF[op.name]]]
    elif op.name in _WINNERS and operands[0] is not None:
        operands = _neighbours(operands[0], result, getattr(op, "options", {}).get("axis"))
    left, right = operands[0], operands[1] if len(operands) > 1 else None
    if left is not None and right is not None and () != left.shape != right.shape != ():
        with suppress(ValueError):  # `array_equal` takes any two shapes.
            left, right = np.broadcast_arrays(left, right)
    if (left is None or not left.ndim) and (right is None or not right.ndim):
        return ((_entry(left, 0), _entry(right, 0)),)
    return tuple((_entry(left, part), _entry(right, part)) for part in (0.5, 0.15, 0.85))


def _neighbours(values: Value, index: Value, axis: int | None) -> Values:
    """The entries beside a winner. Their difference says on which side of it the best point is."""
    if axis is None or not values.ndim:
        values, axis = np.ravel(values), 0
    shape = list(values.shape)
    last, shape[axis] = shape[axis] - 1, 1
    index = np.reshape(index, shape)
    beside = np.maximum(index - 1, 0), np.minimum(index + 1, last)
    return [np.take_along_axis(values, side, axis) for side in beside]


def _entry(operand: Value, part: float) -> float:
    if operand is None or not operand.size:
        return 0.0
    return float((operand.flat[int(part * operand.size)] if operand.ndim else operand).real)


def has_sides(op: Op, result: Value) -> bool:
    """A whole array that has failed a test of equality is on no sliver of it."""
    if isinstance(op, Opaque):  # A user's primitive may have any name.
        return False
    if (name := op.name) in _WINNERS:  # The mask of a `max` has this name too.
        return bool(result.dtype != bool)
    return not (name in _WHOLE and result.shape == () and result != _WHOLE[name])


def samples(graph: Graph, node: int) -> tuple[Sides, ...]:
    """Empty unless the node is a test or a choice."""
    return graph.sides[node]


def recorded_sides(graph: Graph, node: int) -> Sides:
    return samples(graph, node)[0]


def is_size(graph: Graph, slot: int) -> bool:
    """Whether a value is plainly a norm, or an absolute value."""
    if (node := graph.wiring.producer[slot]) == LEAF:
        return False
    name, operands = graph.label(node), graph.wiring.inputs[node]
    if name in ("max", "sum", "divide"):
        return is_size(graph, operands[0])
    return name in _SIZES or (name in ("multiply", "matmul") and len(set(operands)) == 1)


def producer_in_step(graph: Graph, slot: int, beside: int) -> int | None:
    """The operation of a slot, if it is in the time step of another. Checkpointing has only one."""
    node, other = graph.wiring.producer[slot], graph.wiring.producer[beside]
    is_here = node != LEAF and graph.places[node].timestep == graph.places[other].timestep
    return node if is_here and graph.ops[node] is not None else None


def tests_of(graph: Graph, guard: int) -> tuple[list[int], set[int]]:
    """The tests that a guard's condition is made of, and all nodes from those to the guard."""
    wiring, nodes = graph.wiring, {guard}
    todo = [wiring.inputs[guard][0]]
    for slot in todo:
        node = producer_in_step(graph, slot, wiring.outputs[guard][0])
        if node is None or node in nodes:
            continue
        if not graph.spec(slot).continuous or graph.op(node).name == "sign":
            nodes.add(node)
            todo += wiring.inputs[node]
    return [node for node in nodes if graph.label(node) in _TESTS and samples(graph, node)], nodes


def largest(*values: Value) -> float:
    """The largest magnitude. None is zero, and a NaN says nothing."""
    sizes = (np.abs(value) for value in values if value is not None)
    return max((float(np.max(s, initial=0, where=s == s)) for s in sizes), default=0.0)


_line = lru_cache(maxsize=4096)(file_and_line)


def line_of(graph: Graph, node: int) -> Hashable:
    """Python compiles the test of a `while` twice, so offsets would not do."""
    source = graph.sources[node]
    return source and _line(source)


def refusal(graph: Graph, node: int, cause: str, remedy: str) -> SolveError:
    return SolveError(
        f"The recorded path holds only on a sliver around this point, so its derivative is not the "
        f"program's: {cause}. {remedy} If the test only reports, or a constant is "
        f"meant, test `.value`.\n"
        f"  in {graph.describe(node)}"
    )


def flipping(graph: Graph, guard: int) -> SolveError:
    cause = (
        "this test flips whichever way the controls move, as `if a != 0` does at zero, or that of "
        "a loop which starts converged"
    )
    remedy = getattr(graph.op(guard), "remedy", "") or (
        "For a loop, use tapekit.solve_nonlinear or tapekit.scipy.optimize.brentq, or a fixed "
        "number of iterations. Leave a shortcut out, and choose a series with np.where."
    )
    return refusal(graph, guard, cause, remedy)

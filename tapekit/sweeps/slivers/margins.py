"""The tests of a recording, and what their margins were."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

import numpy as np

from tapekit.errors import SolveError
from tapekit.graph.graph import Graph
from tapekit.graph.place import file_and_line
from tapekit.ops.base import Value, Values

INEQUALITIES = {"less", "less_equal", "greater", "greater_equal"}
EQUALITIES = {"equal", "not_equal", "array_equal", "array_equiv", "isclose", "allclose"}
AGAINST_ZERO = {"sign", "signbit", "any", "all", "count_nonzero"}
TESTS = INEQUALITIES | EQUALITIES | AGAINST_ZERO

Lookup = Callable[[int], Value]


class Suspect(Protocol):
    """Tests that one time step has, or that end in it."""

    node: int
    reads: set[int]
    """The slots whose values or tangents it looks at."""

    def judge(self, value: Lookup, tangent: Lookup) -> bool:
        """Raise for a sliver. False says that the tangents could not tell, since all were zero."""


def sides(operands: Values) -> tuple[float, float]:
    """The two sides of a test, at one of its entries. Recording keeps no more than this."""
    if len(operands) == 1:
        return _middle(operands[0]), 0.0
    left, right = operands[:2]
    if left is not None and right is not None and () != left.shape != right.shape != ():
        with suppress(ValueError):  # `array_equal` takes any two shapes.
            left, right = np.broadcast_arrays(left, right)
    return _middle(left), _middle(right)


def _middle(operand: Value) -> float:
    if operand is None or not operand.size:
        return 0.0
    return float((operand.flat[operand.size // 2] if operand.ndim else operand).real)


def recorded_sides(graph: Graph, node: int) -> tuple[float, float] | None:
    """None unless the node is a test."""
    return getattr(graph.variables[graph.wiring.outputs[node][0]], "sides", None)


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
        f"program's: {cause}. {remedy} If a constant is meant, test `.value`.\n"
        f"  in {graph.describe(node)}"
    )

"""Finds the jumps that no switch shows: those inside a primitive, a root finder or a functional.

The error control closes in on a jump, so that it is most of the slope's change over its step. Half
of that step then changes as much as the whole, however often it is halved.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from tapekit.errors import SolveError
from tapekit.graph.graph import Graph
from tapekit.ir.function import memoised
from tapekit.ir.types import Value
from tapekit.ode.switches import JUMPS, KINKS
from tapekit.ops.custom import Custom
from tapekit.ops.elementwise import Elementwise

if TYPE_CHECKING:
    from tapekit.ode.history import Leg

_HALVINGS, _MOST = 24, 0.3
NOISE = 1e-6
"""A root finder's result is rough, but less than this."""


@memoised
def hiding_nodes(graph: Graph) -> list[int]:
    ops = enumerate(graph.ops)
    return [
        k for k, op in ops if isinstance(op, Custom) or (op and op.inner and _may_jump(op.inner))
    ]


def _may_jump(graph: Graph) -> bool:
    """A kink counts, since a derivative of it may be what is read."""
    return (
        graph.has_tests
        or bool(hiding_nodes(graph))
        or any(
            isinstance(op, Elementwise) and (op.name in {*JUMPS, *KINKS} or not op.differentiable)
            for op in graph.ops.table
        )
    )


def refuse_hidden_jumps(legs: Iterable[Leg], negligible: Value) -> None:
    """`negligible` is a jump of each entry that the tolerances would not feel."""
    for leg in legs:
        graph = leg.regime.form.closure.graph
        if nodes := hiding_nodes(graph):
            slopes = [_slope(leg, t) for t in leg.nodes]
            for k in range(len(leg.widths)):
                if _has_jump(leg, leg.nodes[k : k + 2], slopes[k : k + 2], negligible):
                    raise SolveError(
                        f"The right-hand side jumps near t = {leg.nodes[k]:.6g}, probably inside "
                        f"the {graph.describe(nodes[0])}, and a derivative would miss the shift of "
                        f"that time. Write the switch in the right-hand side itself, as with "
                        f"np.where, and pass its result in."
                    )


def _slope(leg: Leg, t: float) -> Value:
    return leg.regime.slope(t, leg.at(np.array([t]))[0])


def _has_jump(leg: Leg, times: Value, slopes: list[Value], negligible: Value) -> bool:
    (start, stop), (first, last) = times, slopes
    least = np.maximum(_MOST * abs(last - first), NOISE * (abs(first) + abs(last)) + negligible)
    for _ in range(_HALVINGS):
        if not np.any(abs(last - first) > least):
            return False
        middle = (start + stop) / 2
        slope = _slope(leg, middle)
        if np.max(abs(slope - first) / least) > np.max(abs(last - slope) / least):
            stop, last = middle, slope
        else:
            start, first = middle, slope
    return bool(np.any(abs(last - first) > least))

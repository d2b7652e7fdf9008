"""The nodes at which a right-hand side may jump or have a kink, and which side a point is on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ops.base import Active, Op, Value, Values
from tapekit.ops.discrete import Query
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.function import RecordedFunction
from tapekit.sweeps.plan import Plan

Side = Callable[..., Value]
"""A function of some values that changes only where a node switches."""


def _is_negative(a: Value, *others: Value) -> Value:
    return a < 0


_JUMPS: dict[str, Side] = {
    "arctan2": _is_negative,
    "copysign": lambda a, b: np.signbit(b),
    "fmod": lambda a, b: np.trunc(a / b),
    "heaviside": lambda a, b: np.sign(a),
    "remainder": np.floor_divide,
}
_KINKS: dict[str, Side] = {
    **dict.fromkeys(["absolute", "fabs"], _is_negative),
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin"], np.less),
}
"""Both tables have functions of the operands."""
_LENGTHS = "absolute", "fabs", "hypot", "sqrt", "power"


def may_switch(op: Op) -> bool:
    return not op.differentiable or op.name == "where" or op.name in _JUMPS or op.name in _KINKS


class Switch(NamedTuple):
    slots: tuple[int, ...]
    side: Side


class Switches:
    """Those of one recording that move with its `varying` inputs."""

    def __init__(self, function: RecordedFunction, varying: Active, with_kinks: bool) -> None:
        self._function = function
        self._switches = list(_found(function, varying, _JUMPS | _KINKS if with_kinks else _JUMPS))
        self._all = self._reading([slot for switch in self._switches for slot in switch.slots])

    def __len__(self) -> int:
        return len(self._switches)

    def _reading(self, slots: Values) -> RecordedFunction:
        return RecordedFunction(self._function.store, self._function.inputs, slots)

    def sides(self, inputs: Values) -> list[int]:
        """A number for each switch, which is the same at two points if they lie on one side."""
        values = iter(self._all.values_at(inputs))
        return [_digest(side, [*islice(values, len(slots))]) for slots, side in self._switches]

    def side(self, index: int, inputs: Values) -> int:
        slots, side = self._switches[index]
        return _digest(side, self._reading(slots).values_at(inputs))


def _digest(side: Side, values: Values) -> int:
    return hash(side(*values).tobytes())


def _found(function: RecordedFunction, varying: Active, table: dict[str, Side]) -> Iterator[Switch]:
    graph, wiring = function.graph, function.graph.wiring
    moving = Plan(graph, [s for s, varies in zip(function.inputs, varying) if varies], None).active
    for node in sorted(wiring.upstream(function.outputs + function.guards)):
        op, operands, output = graph.op(node), wiring.inputs[node], wiring.outputs[node]
        if moving.isdisjoint(operands):
            continue
        if _is_stepped(op) or graph.spec(output[0]).dtype.kind in "biu":
            yield Switch(output, np.asarray)
        elif op.name in table:
            yield Switch(operands, table[op.name])
        elif op.name == "divide" and any(s in moving and _is_length(graph, s) for s in operands):
            yield Switch(output, _is_negative)  # As v / abs(v).


def _is_stepped(op: Op) -> bool:
    return isinstance(op, Query | Elementwise) and not op.differentiable


def _is_length(graph: Graph, slot: int) -> bool:
    node = graph.wiring.producer[slot]
    return node != LEAF and graph.op(node).name in _LENGTHS

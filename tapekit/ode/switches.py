"""The nodes at which a right-hand side may jump or have a kink, and which side a point is on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.discrete import Query
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.subgraph import Subgraph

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
_ROUNDINGS = "round", "around", "fix", "unwrap"


def may_switch(op: Op) -> bool:
    return not op.differentiable or op.name == "where" or op.name in _JUMPS or op.name in _KINKS


class Switch(NamedTuple):
    node: int
    size: int
    """How many entries switch, each on its own."""
    slots: tuple[int, ...]
    side: Side


class Switches:
    """Those of one recording that move with its `varying` inputs."""

    def __init__(self, function: Closure, varying: Mask, with_kinks: bool) -> None:
        self._function = function
        graph, wiring = function.graph, function.graph.wiring
        moving = Subgraph(graph, list(compress(function.inputs, varying)), None).active
        nodes = sorted(wiring.upstream(function.outputs + function.guards))
        self._switches = list(_found(graph, nodes, moving, with_kinks))
        of_state = wiring.downstream(function.inputs[1:2])
        self.read_state = [switch.node in of_state for switch in self._switches]
        self._all = tuple([slot for switch in self._switches for slot in switch.slots])

    def __len__(self) -> int:
        return len(self._switches)

    def sides(self, inputs: Values) -> list[int]:
        """A number for each switch, which is the same at two points if they lie on one side."""
        values = iter(self._function.values_at(inputs, self._all))
        return [digest(s.side(*islice(values, len(s.slots)))) for s in self._switches]

    def side(self, index: int, inputs: Values) -> int:
        switch = self._switches[index]
        return digest(switch.side(*self._function.values_at(inputs, switch.slots)))


def digest(side: Value) -> int:
    return hash(side.tobytes())


def switches_among(function: Closure, nodes: list[int], slots: set[int]) -> list[Switch]:
    """The jumps and kinks of `nodes` that move with these `slots`."""
    graph = function.graph
    moving = {slot for slot in slots if graph.spec(slot).continuous}
    return [s for s in _found(graph, nodes, moving, True) if not _is_decomposition(graph, s.node)]


def _is_decomposition(graph: Graph, node: int) -> bool:
    """Such as a matrix's factors, which carry no derivative and yet change all the time."""
    op, kind = graph.op(node), graph.spec(graph.wiring.outputs[node][0]).dtype.kind
    return isinstance(op, Query) and kind not in "biu" and op.name not in _ROUNDINGS


def _found(graph: Graph, nodes: list[int], moving: set[int], with_kinks: bool) -> Iterator[Switch]:
    wiring, table = graph.wiring, _JUMPS | _KINKS if with_kinks else _JUMPS
    for node in nodes:
        op, operands, output = graph.op(node), wiring.inputs[node], wiring.outputs[node]
        if op.is_guard or moving.isdisjoint(operands):
            continue
        size = graph.spec(output[0]).size
        if _is_stepped(op) or graph.spec(output[0]).dtype.kind in "biu":
            yield Switch(node, size, output, np.asarray)
        elif op.name in table:
            yield Switch(node, size, operands, table[op.name])
        elif op.name == "divide" and any(s in moving and _is_length(graph, s) for s in operands):
            yield Switch(node, size, output, _is_negative)  # As v / abs(v).


def _is_stepped(op: Op) -> bool:
    return isinstance(op, Query | Elementwise) and not op.differentiable


def _is_length(graph: Graph, slot: int) -> bool:
    node = graph.wiring.producer[slot]
    return node != LEAF and graph.op(node).name in _LENGTHS

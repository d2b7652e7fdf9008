"""Excuses a loop whose last pass has made its tangent converge, as a step of Newton's method does.

Picard's iteration with a nonlinear coefficient of zero ends after two passes. Nearby it would make
a third, which changes nothing to first order. One more pass of the recorded body shows that.
"""

from __future__ import annotations

from collections.abc import Hashable

from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value
from tapekit.ops.moves import Copy
from tapekit.sweeps.nearby import FAILURES, Nearby, between
from tapekit.sweeps.slivers.margins import largest, line_of
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph

_STEP, _CONTRACTION = 1e-9, 1e-3
_DEPTH = 7
"""How many operations may lie between a guard and the change that it tests."""


class Passes:
    """Judges each line once, at its first guard that is a sliver."""

    def __init__(self, store: Store, subgraph: Subgraph) -> None:
        self.store, self.subgraph = store, subgraph
        self._verdicts: dict[Hashable, bool] = {}

    def excuse(self, guard: int) -> bool:
        if (line := line_of(self.subgraph.graph, guard)) not in self._verdicts:
            pairs = self._iterates(guard)
            self._verdicts[line] = any(self._has_converged(*pair) for pair in pairs[:2])
        return self._verdicts[line]

    def _iterates(self, guard: int) -> list[tuple[int, int]]:
        """Pairs of old and new iterates: from `new - old`, or from `new = old + step`."""
        graph, wiring = self.subgraph.graph, self.subgraph.graph.wiring
        nodes, pairs = [guard], []
        for _ in range(_DEPTH):
            slots = wiring.read_by(nodes)
            for node in nodes:
                if graph.label(node) in ("subtract", "allclose", "isclose"):
                    pairs.append(sorted(_uncopied(graph, s) for s in wiring.inputs[node][:2]))
            for slot in slots:
                for node in wiring.consumers[slot] if graph.variables[slot] else ():
                    if graph.label(node) in ("add", "subtract") and node not in nodes:
                        olds = [_uncopied(graph, s) for s in wiring.inputs[node] if s != slot]
                        pairs += [[old, wiring.outputs[node][0]] for old in olds]
            nodes = sorted({wiring.producer[slot] for slot in slots} - {LEAF})
        active = self.subgraph.active
        return [
            (old, new)
            for old, new in pairs
            if graph.variables[old] and new in active and graph.specs[old] == graph.specs[new]
        ]

    def _has_converged(self, old: int, new: int) -> bool:
        graph, wiring = self.subgraph.graph, self.subgraph.graph.wiring
        body = wiring.upstream([new], [old]) & wiring.downstream([old], [new])
        nodes = between(self.subgraph, [new])
        if not body or nodes is None or old in self.subgraph.free:
            return False
        wanted = wiring.read_by(body) - wiring.written_by(body) | {new}
        nearby = Nearby(self.store, self.subgraph, nodes | body)
        values = {slot: value for slot, value in nearby.start(_STEP).items() if slot in wanted}
        try:
            for node, value in nearby.run(_STEP):
                if (slot := wiring.outputs[node][0]) in wanted:
                    values[slot] = _own(value)
            before, values[old] = values[old], values[new]
            for node in sorted(body):
                first, *rest = (values[slot] for slot in wiring.inputs[node])
                values[wiring.outputs[node][0]] = graph.op(node).apply(_own(first), *rest)
        except FAILURES:
            return False
        return largest(values[new] - values[old]) < _CONTRACTION * largest(values[old] - before)


def _uncopied(graph: Graph, slot: int) -> int:
    while (node := graph.wiring.producer[slot]) != LEAF and isinstance(graph.ops[node], Copy):
        (slot,) = graph.wiring.inputs[node]
    return slot


def _own(value: Value) -> Value:
    """A copy of an array, which a later node may write into."""
    return value.copy() if hasattr(value, "flags") else value

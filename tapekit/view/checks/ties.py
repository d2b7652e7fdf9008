"""Finds the ties at which the gradient is not the function's: of comparisons, and nested ones.

Masks may share a tie between them, as `u > 0` and `u <= 0` do, so none is flipped by itself. The
controls take a small step, and the gradient there is compared with that for the old choices.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable
from itertools import accumulate
from typing import Any

import numpy as np

from tapekit.ir.types import Slots, Value, Values
from tapekit.ops.elementwise import Elementwise
from tapekit.sweeps.point import Point
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.checks import sandbox
from tapekit.view.checks.differences import largest
from tapekit.view.checks.trial import Product
from tapekit.view.spaces import Vector, random_seeds
from tapekit.view.words import position

_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
_SIGNS = np.sign, np.signbit, np.heaviside
_LONG_STEP, _SHORT_STEP, _NEGLIGIBLE = 1e-5, 1e-7, 1e-6
_DIRECTIONS = 12
_ROOM = 2**28
"""The bytes that a checkpointed run may take without its checkpoints."""


def is_comparison(op: Any) -> bool:
    return isinstance(op, Elementwise) and op.rule.function in _COMPARISONS + _SIGNS


def tied_entries(comparison: Any, operands: Values) -> Value:
    """The flat positions at which a comparison's two sides are equal."""
    other = 0.0 if comparison.rule.function in _SIGNS else operands[1]
    return np.flatnonzero(np.broadcast_to(operands[0] == other, comparison.shape))


def nested_tie(point: Point) -> int | None:
    """The node whose tie feeds on another, if that spoils the slope of a smooth function.

    The one-sided slopes of such a function are linear in the direction, and the means at its ties
    give other slopes.
    """
    store, path = point.store, point.function
    kinks = tuple([node.outputs[0] for node in path.nodes if node.op.splits])
    if not kinks or not path.is_stored_throughout:
        return None
    controls, rng = Product(store, path.inputs), np.random.default_rng(0)
    directions = [controls.random(rng) for _ in range(_DIRECTIONS)]

    def one_sided(direction: Vector, slots: Slots) -> Vector:
        return Product(store, slots).vector(point.one_sided(controls.seeds(direction), slots))

    def differing(slots: Slots) -> Vector:
        """The entries whose tangent is not the mean of their slopes to both sides."""
        ahead, behind = (one_sided(sign * directions[0], slots) for sign in (1, -1))
        tangents = point.tangent(controls.seeds(directions[0]), None, slots)
        tangent = Product(store, slots).vector(tangents)
        size = max(map(largest, (ahead, behind, tangent)))
        return np.flatnonzero(np.abs((ahead - behind) / 2 - tangent) > _NEGLIGIBLE * size)

    if not differing(path.outputs).size:
        return None
    slopes = [one_sided(v, path.outputs) for v in (*directions, -np.sum(directions, 0))]
    if largest(np.sum(slopes, 0)) > _NEGLIGIBLE * max(map(largest, slopes)):
        return None
    entries = [] if store.checkpointing else differing(kinks).tolist()
    ends = list(accumulate(path.graph.spec(slot).size for slot in kinks))
    first = bisect(ends, entries[0]) if entries else -1
    return path.graph.wiring.producer[kinks[first]]


class Ties:
    """The tied comparisons among `nodes`, which compute the outputs. Use it inside a sandbox."""

    def __init__(self, store: Store, subgraph: Subgraph, nodes: list[int]) -> None:
        graph, wiring = store.graph, store.graph.wiring
        self.store, self.subgraph = store, subgraph
        skipped = set(graph.guards).union(wiring.producer[slot] for slot in subgraph.free)
        self.nodes = [node for node in nodes if node not in skipped]
        self._moving = wiring.upstream(subgraph.outputs) & wiring.downstream(subgraph.inputs)
        self.found: dict[int, tuple[Value, Value]] = {}
        """By node: the flat positions of its ties, and its choices there."""

    def note(self, node: int) -> None:
        """Look at a node that has its operands and its output."""
        graph, op, values = self.store.graph, self.store.graph.ops[node], self.store.values
        if node not in self._moving or not is_comparison(op):
            return
        operands = graph.wiring.inputs[node]
        if any(graph.spec(slot).continuous and graph.variables[slot] for slot in operands):
            tied = tied_entries(op, [values[slot] for slot in operands])
            if tied.size:
                self.found[node] = tied, np.take(values[graph.wiring.outputs[node][0]], tied)

    @property
    def fit_in_memory(self) -> bool:
        graph = self.store.graph
        specs = (graph.specs[slot] for slot in graph.wiring.written_by(self.nodes))
        return self.store.checkpointing is None or 8 * sum(s.size for s in specs if s) <= _ROOM

    def faults(self, saved: sandbox.Saved) -> dict[int, float]:
        """The nodes whose choice matters, each with the relative change of the gradient."""
        probe, lines = _Probe(self, saved), defaultdict[Hashable, list[int]](list)
        changes: dict[int, float] = {}
        for node in self.found:
            lines[position(self.store.graph.sources[node])].append(node)
        try:
            for sign in (1, -1):
                if whole := probe.change(sign, self.found):
                    each = [(nodes, probe.change(sign, nodes)) for nodes in lines.values()]
                    for nodes, change in [p for p in each if p[1]] or [(each[0][0], whole)]:
                        changes.update(dict.fromkeys(nodes, change))
            return changes
        finally:
            if self.store.graph.foreign:  # Their blocks may hold the other point in their state.
                probe.gradient(0.0)


class _Probe:
    def __init__(self, ties: Ties, saved: sandbox.Saved) -> None:
        self.ties, self.saved, store, subgraph = ties, saved, ties.store, ties.subgraph
        saved.restore()
        self.controls = Product(store, subgraph.inputs)
        self.point = self.controls.get()
        self.direction = self.controls.in_proportion(self.point, np.random.default_rng(0))
        wiring = store.graph.wiring
        self.last_reader = {slot: node for node in ties.nodes for slot in wiring.inputs[node]}
        self.free: dict[float, Vector] = {}

    def change(self, sign: int, frozen: Collection[int]) -> float:
        """The gradient's relative change if the `frozen` nodes keep their choices a step away.

        It is zero if that is negligible, or vanishes with the step as at a smooth join.
        """
        gaps = []
        for step in (sign * _SHORT_STEP, sign * _LONG_STEP):
            if step not in self.free:
                self.free[step] = self.gradient(step)
            old, new = self.gradient(step, frozen), self.free[step]
            gap, size = largest(new - old), max(largest(old), largest(new))
            if gap <= _NEGLIGIBLE * size:
                return 0.0
            gaps.append(gap)
        return gap / size if 3 * gaps[0] > gaps[1] else 0.0

    def gradient(self, step: float, frozen: Collection[int] = ()) -> Vector:
        """A step away, where the `frozen` nodes choose at their ties as they do here."""
        store, subgraph = self.ties.store, self.ties.subgraph
        self.saved.restore()
        moved = map(self.controls.split, (self.point, step * self.direction))
        for (space, x), (_, displacement) in zip(*moved):
            space.shift(x, displacement)
        sandbox.changed(store)
        wiring, frozen = store.graph.wiring, set(frozen)
        for node in self.ties.nodes:
            sandbox.run(store, node)
            if node in frozen:
                output = np.array(store.values[wiring.outputs[node][0]])
                output.put(*self.ties.found[node])
                store.values[wiring.outputs[node][0]] = output[()]
            if store.checkpointing is None:
                store.drop(s for s in wiring.inputs[node] if self._is_spent(s, node))
        weights = random_seeds(store, subgraph.outputs, dual=True)
        return self.controls.vector(Point(store, subgraph).gradient(weights))

    def _is_spent(self, slot: int, node: int) -> bool:
        subgraph = self.ties.subgraph
        return self.last_reader[slot] == node and slot not in (*subgraph.inputs, *subgraph.outputs)

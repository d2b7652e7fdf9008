"""Private replays at points beside the store's, which leave the store as it is."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from copy import copy

import numpy as np

from tapekit.errors import TapeError
from tapekit.ir.ownership import take
from tapekit.ir.types import Value
from tapekit.sweeps.replay import lacking, outdated, read, refresh
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph

FAILURES = TapeError, ArithmeticError, ValueError, LookupError
"""What a model raises at a point where it cannot be run."""


def sizes_of(point: Value) -> Value:
    """The magnitude of each entry. A zero gets that of the largest entry, or else 1."""
    size = np.nan_to_num(np.abs(point), posinf=0)
    return np.where(size > 0, size, np.max(size, initial=0) or 1)


def random_direction(point: Value, random: np.random.Generator) -> Value:
    size = sizes_of(point)
    return (size * random.uniform(0.5, 1, size.shape) * random.choice((-1, 1), size.shape))[()]


def between(
    subgraph: Subgraph, slots: Collection[int], constant: Collection[int] = ()
) -> set[int] | None:
    """The nodes from the inputs to `slots`, not crossing `constant`. None if one is foreign."""
    graph, wiring, stop = subgraph.graph, subgraph.graph.wiring, subgraph.free.union(constant)
    nodes = wiring.upstream(slots, stop) & wiring.downstream(subgraph.inputs, stop)
    return nodes if all(graph.ops[node] for node in nodes) else None


class Nearby:
    """Runs `nodes` at steps along one random direction."""

    def __init__(self, store: Store, subgraph: Subgraph, nodes: set[int]) -> None:
        self.graph = graph = store.graph
        wiring = graph.wiring
        outside = wiring.read_by(nodes) - wiring.written_by(nodes)
        refresh(store, outside & subgraph.free)
        # What was dropped is computed on the way: all of it at once would break a memory budget.
        nodes = nodes | {
            node for node in outdated(store, lacking(store, outside)) if graph.ops[node]
        }
        self.nodes = sorted(nodes)
        self.given = {s: read(store, s) for s in wiring.read_by(nodes) - wiring.written_by(nodes)}
        self.values: dict[int, Value] = {}
        """During a run, these include the operands of the node that it has just given."""
        random = np.random.default_rng(0)
        self.direction = {
            slot: random_direction(self.given[slot], random)
            for slot in subgraph.inputs
            if slot in self.given
        }

    def start(self, step: float) -> dict[int, Value]:
        """The values that the nodes read from outside, a `step` away from the point."""
        return self.given | {s: self.given[s] + step * d for s, d in self.direction.items()}

    def run(self, step: float) -> Iterator[tuple[int, Value]]:
        """Yield each node with its value.

        Copy an array to keep it: later nodes may write into it.
        """
        graph = self.graph
        self.values = values = self.start(step)
        inputs, outputs = graph.wiring.inputs, graph.wiring.outputs
        last_reader = {slot: node for node in self.nodes for slot in inputs[node]}
        for node in self.nodes:
            op, (out,) = graph.op(node), outputs[node]
            first, rest = inputs[node][0], [values[slot] for slot in inputs[node][1:]]
            if op.in_place and last_reader[first] == node:
                values[out] = op.apply(take(values, first), *rest)
            elif op.in_place:
                values[out] = op.apply(values[first].copy(), *rest)
            else:
                values[out] = (op if op.repeatable else copy(op)).apply(values[first], *rest)
            yield node, values[out]
            for slot in (*inputs[node], out):
                if last_reader.get(slot, node) == node:
                    values[slot] = None

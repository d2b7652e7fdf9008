"""The nodes that some outputs need, by time step, and which values pass between the steps."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Container, Iterable

import numpy as np

from tapekit.ad.checkpointing import SET_UP
from tapekit.errors import CheckpointError
from tapekit.graph.columns import gathered
from tapekit.graph.flow import Flow, Selection
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import LEAF
from tapekit.ir.op import OUTPUT
from tapekit.ir.types import Indices, Slots
from tapekit.sweeps.store import Store

_LONG = 8
"""A value is kept if it lives for more steps than this, from the first step or to the last. Some
snapshot would hold it most of the time anyway, and copying many such references is slow."""

_SET_UP_READERS = 3
"""A value of the first step that this many steps read is set-up, such as a factorisation."""


class Lifetimes:
    """For the `targets`, or for all nodes if that is None. It may make the store keep more."""

    def __init__(self, store: Store, count: int, targets: Collection[int] | None) -> None:
        self.graph = graph = store.graph
        self.count = count
        needed = _needed(store, targets)
        self.needed = Selection(0, needed)
        self.foreign = [node for node in graph.foreign if needed[node]]
        _check_repeatable(graph, np.asarray(self.needed))
        steps = np.maximum.accumulate([0, *(place.timestep for place in graph.places.items)])[1:]
        starts = np.append(graph.places.starts, len(needed))
        self.starts = array("i", starts[steps.searchsorted(range(1, count))].astype(int).tolist())
        """The first node of each step but the first."""
        self.last_read: dict[int, int] = {}
        """For each value that snapshots may hold, the last step that reads it."""
        lasting, set_up = self._find_lifetimes(store.held)
        self.lasting = lasting
        """Values that pass between steps, but are kept."""
        self.set_up = self._with_earlier_effects(graph.wiring.upstream(set_up, store.held), store)
        """Nodes of the first step that run once at each point."""
        self.set_up_slots = graph.wiring.written_by(self.set_up)
        _keep(store, {*lasting, *(targets or ()), *self._read_around_set_up()})
        self.handed_on: list[Slots] = [()] * count
        self.expiring: list[Slots] = [()] * count
        for slot, last in self.last_read.items():
            self.handed_on[self.step_of_slot(slot)] += (slot,)
            self.expiring[last] += (slot,)

    def _with_earlier_effects(self, nodes: set[int], store: Store) -> set[int]:
        """Adds the earlier foreign blocks, since one may read what another has left behind."""
        last = max(nodes.intersection(self.foreign), default=-1)
        earlier = [node for node in self.foreign if node < last]
        wiring = self.graph.wiring
        return nodes.union(earlier, wiring.upstream(wiring.read_by(earlier), store.held))

    def step_of(self, node: int) -> int:
        return SET_UP if node in self.set_up else bisect_right(self.starts, node)

    def step_of_slot(self, slot: int) -> int:
        return bisect_right(self.starts, self.graph.wiring.producer[slot])

    def by_step(self) -> list[Indices]:
        numbers = np.asarray(self.needed)
        return np.split(numbers, numbers.searchsorted(self.starts))

    def _find_lifetimes(self, held: Container[int]) -> tuple[set[int], set[int]]:
        wiring, starts, readers = self.graph.wiring, np.array(self.starts), Counter[int]()
        slots, nodes = wiring.inputs.flat(np.asarray(self.needed))
        makers, steps = gathered(wiring.producer, slots), starts.searchsorted(nodes, "right")
        passes = (makers != LEAF) & (starts.searchsorted(makers, "right") < steps)
        for slot, step in dict.fromkeys(zip(slots[passes].tolist(), steps[passes].tolist())):
            if slot not in held:
                self.last_read[slot] = step
                readers[slot] += 1
        set_up = {
            slot
            for slot, last in self.last_read.items()
            if (readers[slot] >= _SET_UP_READERS or last > _LONG) and not self.step_of_slot(slot)
        }
        lasting = set_up.union(
            slot
            for slot, last in self.last_read.items()
            if last == self.count - 1 and self.step_of_slot(slot) + _LONG < last
        )
        for slot in lasting:
            del self.last_read[slot]
        return lasting, set_up

    def _read_around_set_up(self) -> set[int]:
        first = self.by_step()[0].tolist()
        others = self.graph.wiring.read_by(set(first) - self.set_up)
        others |= read_by_derivatives(self.graph, first)
        return self.set_up_slots.intersection([*others, *self.last_read])


def _needed(store: Store, targets: Collection[int] | None) -> Indices:
    graph, held = store.graph, store.held
    flow = Flow(graph.wiring, 0, len(graph.ops), held)
    if targets is None:
        makers = set(map(graph.wiring.producer.__getitem__, held))
        return ~flow.mask(node for node in makers if graph.wiring.is_overruled(node, held))
    roots = [node for node in store.side_effects if not graph.wiring.is_overruled(node, held)]
    return flow.before(flow.making(targets) | flow.mask(roots))


def _check_repeatable(graph: Graph, nodes: Indices) -> None:
    if graph.placeholders:
        raise CheckpointError(
            "A Placeholder changes with each replay, so a step that reads one cannot be computed "
            "again. Use a control in its place, or record without checkpointing."
        )
    kinds = [kind for kind, op in enumerate(graph.ops.table) if op and not op.repeatable]
    for node in nodes[np.isin(gathered(graph.kinds.codes, nodes), kinds)].tolist():
        raise CheckpointError(
            f"The {graph.describe(node)} starts from its last result, so it cannot be "
            f"computed again. Record it without warm_start, or without checkpointing."
        )


def read_by_derivatives(graph: Graph, nodes: Iterable[int]) -> set[int]:
    wiring, slots = graph.wiring, set[int]()
    for node in nodes:
        op, ins, outs = graph.ops[node], wiring.inputs[node], wiring.outputs[node]
        if op is None:
            slots.update(ins + outs)
        else:
            active = [not graph.is_constant(s) and graph.spec(s).continuous for s in ins]
            slots.update(outs[0] if i == OUTPUT else ins[i] for i in op.kept(tuple(active)))
    return slots


def _keep(store: Store, slots: Collection[int]) -> None:
    missing = [slot for slot in slots if store.values[slot] is None and not store.stale[slot]]
    if missing:
        store.invalidate({store.graph.wiring.producer[slot] for slot in missing})
    for slot in slots:
        store.kept[slot] = True

"""The nodes that some outputs need, by time step, and which values pass between the steps."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import accumulate, pairwise

from tapekit.ad.checkpointing import SET_UP
from tapekit.errors import CheckpointError
from tapekit.graph.graph import Graph
from tapekit.graph.wiring import Slots
from tapekit.ir.op import OUTPUT
from tapekit.sweeps.store import Store

_LONG = 8
"""A value that passes more steps, from the first or to the last, is kept: one snapshot or another
would hold it most of the time, and copying many such references would cost more than the steps."""

_SET_UP_READERS = 3
"""A value of the first step that so many others read is set-up, such as a factorisation."""


class Lifetimes:
    """`targets` of None stands for every node. Building one may make the store keep more."""

    def __init__(self, store: Store, count: int, targets: Collection[int] | None) -> None:
        self.graph = graph = store.graph
        self.count = count
        nodes = _needed(store, targets)
        _check_repeatable(graph, nodes)
        steps = accumulate((place.timestep for place in graph.places), max)
        self._step_of = [min(step, count - 1) for step in steps]
        self.nodes = [nodes[start:stop] for start, stop in self.ranges(nodes)]
        self.foreign = [node for node in nodes if graph.ops[node] is None]
        self.needs = [tuple(_read_by_derivatives(graph, step)) for step in self.nodes]
        """By step: the values that its derivatives read."""
        self.last_read: dict[int, int] = {}
        """For each value that snapshots may hold, the last step that reads it."""
        lasting, set_up = self._find_lifetimes(graph.wiring.written_by(nodes) - store.held.keys())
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
        """Foreign blocks keep their order, since one may read what another has left."""
        last = max(nodes.intersection(self.foreign), default=-1)
        earlier = [node for node in self.foreign if node < last]
        wiring = self.graph.wiring
        return nodes.union(earlier, wiring.upstream(wiring.read_by(earlier), store.held))

    def step_of(self, node: int) -> int:
        return SET_UP if node in self.set_up else self._step_of[node]

    def step_of_slot(self, slot: int) -> int:
        return self._step_of[self.graph.wiring.producer[slot]]

    def ranges(self, nodes: list[int]) -> list[tuple[int, int]]:
        """The positions of each step in a sorted list of nodes."""
        step_of = self._step_of.__getitem__
        return list(pairwise(bisect_left(nodes, n, key=step_of) for n in range(self.count + 1)))

    def _find_lifetimes(self, computed: set[int]) -> tuple[set[int], set[int]]:
        readers: dict[int, int] = defaultdict(int)
        for step, nodes in enumerate(self.nodes):
            for slot in self.graph.wiring.read_by(nodes) & computed:
                if self.step_of_slot(slot) < step:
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
        others = self.graph.wiring.read_by(set(self.nodes[0]) - self.set_up)
        return self.set_up_slots.intersection([*others, *self.needs[0], *self.last_read])


def _needed(store: Store, targets: Collection[int] | None) -> list[int]:
    wiring, held = store.graph.wiring, store.held
    roots = {
        node
        for node in (range(len(store.graph.ops)) if targets is None else store.side_effects)
        if not wiring.outputs[node] or any(slot not in held for slot in wiring.outputs[node])
    }
    return sorted(roots | wiring.upstream([*(targets or ()), *wiring.read_by(roots)], held))


def _check_repeatable(graph: Graph, nodes: Iterable[int]) -> None:
    if graph.placeholders:
        raise CheckpointError(
            "A Placeholder changes with each replay, so a step that reads one cannot be computed "
            "again. Use a control in its place, or record without checkpointing."
        )
    for node in nodes:
        if (op := graph.ops[node]) is not None and not op.repeatable:
            raise CheckpointError(
                f"The {graph.describe(node)} starts from its last result, so it cannot be "
                f"computed again. Record it without warm_start, or without checkpointing."
            )


def _read_by_derivatives(graph: Graph, nodes: Iterable[int]) -> set[int]:
    wiring, variables, slots = graph.wiring, graph.variables, set[int]()
    for node in nodes:
        op, ins, outs = graph.ops[node], wiring.inputs[node], wiring.outputs[node]
        if op is None:
            slots.update(ins + outs)
        else:
            active = [variables[s] is not None and graph.spec(s).continuous for s in ins]
            slots.update(outs[0] if i == OUTPUT else ins[i] for i in op.kept(tuple(active)))
    return slots


def _keep(store: Store, slots: Collection[int]) -> None:
    missing = [slot for slot in slots if store.values[slot] is None and not store.stale[slot]]
    if missing:
        store.invalidate({store.graph.wiring.producer[slot] for slot in missing})
    for slot in slots:
        store.kept[slot] = True

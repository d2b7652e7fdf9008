"""Runs nodes through the interpreter between kernels, and leaves the store as it was."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import NoneType
from typing import Any

from tapekit.compile.linking.alarm import Alarm
from tapekit.compile.linking.memory import Buffer, Cell
from tapekit.compile.segments.layout import Layout, Unit
from tapekit.ops.base import OUTPUT, Value
from tapekit.ops.ownership import add_into
from tapekit.sweeps import adjoint, hessian, tangent
from tapekit.sweeps.foreign_values import summed
from tapekit.sweeps.needless_nan import has_nan
from tapekit.sweeps.plan import Keep, Plan, State
from tapekit.sweeps.replay import Program
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.sweeps.tie_sides import has_ties

Places = Sequence[tuple[int, Buffer | Cell]]
"""Where the values, or the tangents, of some slots are."""


def new_state(entries: Any = ()) -> State:
    return defaultdict(NoneType, entries)


@contextmanager
def lent(
    store: Store, values: Iterable[tuple[int, Value]], written: Sequence[int] = ()
) -> Iterator[None]:
    """For a while, the store has these values as fresh ones, and may compute `written`."""
    graph, given = store.graph, dict(values)
    before = [
        (s, store.values[s], store.stale[s]) for s in (*given, *written) if s not in store.held
    ]
    # A foreign block may read, and so refresh, any other slot.
    flags = bytes(store.stale) if graph.foreign else None
    try:
        for slot, value in given.items():
            if graph.specs[slot] is None:
                graph.variables[slot].raw, value = value, ELSEWHERE
            store.values[slot], store.stale[slot] = value, False
        yield
    finally:
        for slot, value, stale in before:
            store.values[slot], store.stale[slot] = value, stale
            if value is None and graph.specs[slot] is None:
                graph.variables[slot].raw = None
        if flags is not None:
            store.stale[: len(flags)] = flags


class Stretch:
    """`needs` are the slots inside the replay whose values its derivatives read."""

    def __init__(self, store: Store, layout: Layout, unit: Unit, plan: Plan) -> None:
        self.store, self.written = store, layout.written(unit)
        nodes = layout.nodes[unit.start : unit.stop]
        span = bisect_left(plan.nodes, nodes[0]), bisect_left(plan.nodes, nodes[-1] + 1)
        self.plan = part = plan.part(*span, frozenset(unit.outputs).__contains__)
        self.needs = sorted(slot for slot in set(_read_by_rules(part)) if slot in layout.made_at)
        self.program = Program(store, nodes, {*unit.outputs, *self.needs})
        computed = part.active - part.free
        self.active_written = [slot for slot in self.written if slot in computed]
        self._active_read = part.active.difference(self.active_written)
        self.prepared: State = None
        """Its first-order adjoints, which spare further Hessian actions their solves."""

    def _fetched(self, places: Places) -> list[tuple[int, Value]]:
        specs: list[Any] = self.store.graph.specs
        return [(slot, place.get(specs[slot])) for slot, place in places]

    def replay(self, inputs: Places, outputs: Places) -> None:
        store = self.store
        with lent(store, self._fetched(inputs), self.written):
            self.program.run(store)
            for slot, place in outputs:
                value = store.values[slot]
                place.put(store.graph.variables[slot].raw if value is ELSEWHERE else value)

    def push(self, needs: Places, inputs: Places, outputs: Places, keep: Keep) -> None:
        state = new_state(self._fetched(inputs))
        with lent(self.store, self._fetched(needs)):
            tangent.run(self.store, self.plan, {}, keep, state=state)
        for slot, place in outputs:
            place.put(state[slot])

    def pull(self, needs: Places, states: Sequence[State]) -> None:
        with lent(self.store, self._fetched(needs)):
            adjoint.run(self.store, self.plan, {}, state=states[0])
        self._finish(states)

    def pull_twice(self, needs: Places, tangents: Places, states: Sequence[State]) -> None:
        store, plan, (first, second) = self.store, self.plan, states
        with lent(store, self._fetched(needs)):
            arrived = (second[slot] for slot in self.active_written if store.graph.specs[slot])
            if has_ties(store, plan) or has_nan(arrived):  # No solver must be handed a NaN.
                raise Alarm
            prepared = self.prepared
            if prepared is None:
                prepared = new_state((slot, first.pop(slot, None)) for slot in self.active_written)
                adjoint.run(store, plan, {}, Keep.SECOND_ORDER, state=prepared)
                hessian.prepare(store, plan, prepared)
            # Foreign blocks remember their last adjoint, so theirs cannot be skipped.
            self.prepared = None if plan.foreign or store.checkpointing else prepared
            hessian.run(store, plan, prepared, new_state(self._fetched(tangents)), {}, state=second)
        for slot in self._active_read:
            if prepared[slot] is not None and store.graph.specs[slot] is None:
                first[slot] = summed(first[slot], prepared[slot])
            elif prepared[slot] is not None:
                add_into(first, slot, prepared[slot])
        self._finish(states)

    def _finish(self, states: Sequence[State]) -> None:
        for state in states:
            for slot in self.active_written:
                state.pop(slot, None)
        if self.store.checkpointing is not None:
            for node in self.plan.foreign:
                self.store.graph.blocks[node].reset_adjoint_state()


def _read_by_rules(plan: Plan) -> Iterator[int]:
    wiring = plan.graph.wiring
    for node, kind in zip(plan.nodes, plan.kinds):
        ins, outs = wiring.inputs[node], wiring.outputs[node]
        if kind.op is None:
            yield from ins + outs
        else:
            yield from (outs[0] if i == OUTPUT else ins[i] for i in kind.op.kept(kind.active))

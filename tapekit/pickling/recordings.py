"""A functional's path with its constants and its point, apart from the rest of its tape."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from pyadjoint import Control

from tapekit.arrays.array import carrier
from tapekit.context import THREAD
from tapekit.errors import InputError, PicklingError
from tapekit.graph.graph import Graph
from tapekit.graph.place import Scope
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value
from tapekit.pickling.graphs import FlatGraph
from tapekit.sweeps.turns import Turns
from tapekit.tape.functional import ReducedFunctional
from tapekit.tape.tape import Tape
from tapekit.tape.tape_block import TapeBlock
from tapekit.tape.variables import Anchor, FloatVariable
from tapekit.tape.working import recorder_of

IN_EACH_WORKER = "record the model in each worker, as in the pool's initializer"


class Recording(NamedTuple):
    """All that the copy computes is stale at first, so it holds no intermediate array."""

    graph: FlatGraph
    kept: bytes
    leaves: dict[int, Value]
    """By slot, at the point."""
    scalars: dict[int, float]
    """By slot, as last computed. The search for slivers looks at them before any replay."""
    own_values: dict[int, Value]
    """By slot: those of the user's objects, for the controls and the outputs."""
    controls: Any
    """The slot and the Riesz map of one, or a list of those."""
    outputs: Any
    """A slot, or a list of them."""
    steps: int
    checkpointing: Any

    @staticmethod
    def of(functional: ReducedFunctional) -> Recording:
        """It only reads, since a pool pickles in a thread of its own while the program goes on."""
        path, store = functional._path, functional._path.store
        graph, wiring = store.graph, store.graph.wiring
        if recorder_of(functional.tape) is not functional._recorder:
            raise InputError("The tape of this functional was cleared. Record the model again.")
        given = _given(functional)
        moving = wiring.downstream([*path.inputs, *given])
        guards = [s for s in path.guards() if store.stale[s] or wiring.producer[s] in moving]
        ends = [*path.inputs, *functional._outputs]
        nodes = sorted(wiring.upstream([*ends, *guards], given))
        old = sorted(wiring.read_by(nodes).union(wiring.written_by(nodes), ends))
        _refuse_foreign(graph, nodes, old)
        slots = {slot: new for new, slot in enumerate(old)}
        leaves = {s: store.values[s] for s in old if wiring.producer[s] == LEAF} | given
        scalars = (s for s in old if graph.has_tests and isinstance(store.values[s], float))
        controls = zip(path.inputs, functional.controls)
        return Recording(
            FlatGraph.of(graph, nodes, slots),
            bytes([store.kept[slot] for slot in old]),
            {slots[slot]: value for slot, value in leaves.items() if slot in slots},
            {slots[slot]: float(store.values[slot]) for slot in scalars},
            {slots[slot]: graph.variables[slot].own_value() for slot in ends},
            functional.controls.delist([(slots[slot], c.riesz_map) for slot, c in controls]),
            functional._functionals.delist([slots[slot] for slot in functional._outputs]),
            len(functional.tape.timesteps),
            store.checkpointing and store.checkpointing.for_a_copy(store, slots),
        )

    def functional(self, tape: Tape) -> ReducedFunctional:
        """One with default options, on a new tape."""
        recorder, store = tape._recorder, tape._recorder.store
        self.graph.fill(store.graph)
        self._fill_store(tape)
        _fill_tape(tape, store.graph, self.steps)
        if self.checkpointing is not None:
            self.checkpointing.take_over(store, tape.latest_timestep + 1)
        taped = {
            slot: _taped(store.graph.variables[slot], value, tape)
            for slot, value in self.own_values.items()
        }
        for slot in taped.keys() & self.leaves.keys():
            if not np.array_equal(self.leaves[slot], self.own_values[slot], equal_nan=True):
                store.graph.variables[slot].move(self.leaves[slot])
        recorder.place = recorder.place._replace(timestep=tape.latest_timestep)
        return ReducedFunctional(
            _each(taped.get, self.outputs),
            _each(lambda control: Control(taped[control[0]], control[1]), self.controls),
            tape=tape,
        )

    def _fill_store(self, tape: Tape) -> None:
        recorder, store, anchor = tape._recorder, tape._recorder.store, Anchor(tape)
        store.moved, store.kept = True, bytearray(self.kept)
        for slot, variable in enumerate(store.graph.variables):
            value = self.leaves.get(slot)
            if value is None:
                variable.home, variable.slot = recorder.home, slot
                variable.anchor(anchor)
            elif variable is not None:
                variable.raw, recorder.leaves[variable] = value, slot
                variable.read_by(recorder.home, slot)
            elif type(value) is np.ndarray:
                value = store.constants.frozen(value)
            store.values.append(self.scalars.get(slot) if value is None else value)
            store.stale.append(value is None)
            store.kept[slot] |= value is not None


def _given(functional: ReducedFunctional) -> dict[int, Value]:
    """The controls that stand in place of their blocks, and the moves that wait for this thread."""
    store, given = functional._path.store, dict[int, Value]()
    wiring = store.graph.wiring
    if missed := store.turns.missed:
        given = missed.get(Turns, {}) | missed.get(THREAD.context, {})
    following = wiring.downstream(functional._path.inputs) if functional._inner else set()
    for slot in functional._inner:
        if not store.moved and wiring.producer[slot] not in following:
            given[slot] = store.graph.variables[slot].own_value()
    return given | functional._held_controls()


def _refuse_foreign(graph: Graph, nodes: list[int], slots: list[int]) -> None:
    for slot in slots:
        if slot in graph.placeholders:
            raise PicklingError(
                f"A functional that reads a Placeholder cannot be pickled or copied. Make that "
                f"value a control, or {IN_EACH_WORKER}."
            )
    for node in nodes:
        if graph.ops[node] is None:
            raise PicklingError(
                f"This functional cannot be pickled or copied, since its {graph.describe(node)} is "
                f"not one of tapekit's operations. Give its rules to tapekit.primitive, or "
                f"{IN_EACH_WORKER}."
            )
    for slot in slots:
        if graph.specs[slot] is None:
            raise PicklingError(
                f"This functional cannot be pickled or copied, since it holds a "
                f"{type(graph.variables[slot].output).__name__}, which is no array and no float. "
                f"Leave that out of its controls and outputs, or {IN_EACH_WORKER}."
            )


def _each(function: Any, given: Any) -> Any:
    return list(map(function, given)) if isinstance(given, list) else function(given)


def _taped(variable: Any, value: Value, tape: Tape) -> Any:
    """What the user holds for a control or an output."""
    variable.raw = value
    if isinstance(variable, FloatVariable):
        return variable.output
    array = carrier(variable, value)
    array._name, variable.owner = variable.tf_name, ref(array)
    array._tape = tape if variable.home else None
    return array


def _fill_tape(tape: Tape, graph: Graph, steps: int) -> None:
    """List the blocks by time step, and in their sub-tapes."""
    members: dict[Scope | None, list[Any]] = {None: tape._top}

    def members_of(scope: Scope | None) -> list[Any]:
        if scope not in members:
            assert scope is not None
            members[scope] = members_of(scope.parent)
            if scope.is_sub_tape:
                members[scope].append(group := TapeBlock(name=scope.name))
                members[scope] = group._members
        return members[scope]

    begun = tape.timesteps
    for block, place in zip(graph.blocks, graph.places):
        while len(begun) <= place.timestep:
            tape._begin_step()
        tape._leaves.append(block)
        members_of(place.scope).append(block)
    while len(begun) < steps:
        tape._begin_step()

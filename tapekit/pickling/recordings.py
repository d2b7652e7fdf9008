"""A path with its constants and its point, apart from the rest of its tape."""

from __future__ import annotations

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tapekit.errors import PicklingError
from tapekit.graph.graph import Graph
from tapekit.graph.place import Scope
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Slots, Value
from tapekit.pickling.graphs import FlatGraph
from tapekit.tape.compiling import CompiledPath
from tapekit.tape.path import Path
from tapekit.tape.tape import Tape
from tapekit.tape.tape_block import TapeBlock
from tapekit.tape.variables import Anchor

IN_EACH_WORKER = "record the model in each worker, as in the pool's initializer"


class SavedPath(NamedTuple):
    """What a pickle holds of a path. It has no intermediate array, so a copy starts stale."""

    graph: FlatGraph
    kept: bytes
    leaves: dict[int, Value]
    """By slot, at the point."""
    scalars: dict[int, float]
    """By slot, as last computed. The search for slivers looks at them before any replay."""
    inputs: Slots
    outputs: Slots
    others: Slots
    steps: int
    checkpointing: Any
    is_compiled: bool

    @staticmethod
    def of(tape: Any, path: Path, given: dict[int, Value], others: Slots = ()) -> SavedPath:
        """The `given` slots become leaves with these values. `others` may move too.

        It only reads, since a pool pickles in a thread of its own while the program goes on.
        """
        store, graph, wiring = path.store, path.store.graph, path.store.graph.wiring
        moving = wiring.downstream([*path.inputs, *given, *others])
        guards = [s for s in path.guards() if store.stale[s] or wiring.producer[s] in moving]
        ends = path.inputs, path.outputs or (), others
        nodes = sorted(wiring.upstream(chain(*ends, guards), given))
        old = sorted(wiring.read_by(nodes).union(wiring.written_by(nodes), *ends))
        _refuse_foreign(graph, nodes, old)
        slots = {slot: new for new, slot in enumerate(old)}
        leaves = {s: store.values[s] for s in old if wiring.producer[s] == LEAF} | given
        scalars = (s for s in old if graph.has_tests and isinstance(store.values[s], float))
        inputs, outputs, others = (tuple([slots[slot] for slot in each]) for each in ends)
        return SavedPath(
            FlatGraph.of(graph, nodes, slots),
            bytes([store.kept[slot] for slot in old]),
            {slots[slot]: value for slot, value in leaves.items() if slot in slots},
            {slots[slot]: float(store.values[slot]) for slot in scalars},
            inputs,
            outputs,
            others,
            tape._count_steps() if isinstance(tape, Tape) else len(tape.timesteps),
            store.checkpointing and store.checkpointing.for_a_copy(store, slots),
            isinstance(path, CompiledPath),
        )

    def fill(self, tape: Tape) -> None:
        """Give a new tape these blocks."""
        recorder, store = tape._recorder, tape._recorder.store
        tape._list_blocks()
        self.graph.fill(store.graph)
        self._fill_store(tape)
        _fill_tape(tape, store.graph, self.steps)
        recorder.place = recorder.place._replace(timestep=tape.latest_timestep)
        if self.checkpointing is not None:
            self.checkpointing.take_over(store, tape.latest_timestep + 1)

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

"""Moves a whole recording to the end of another, for a tape that becomes a block of that one."""

from __future__ import annotations

from typing import Any

from tapekit.errors import InputError
from tapekit.graph.origins import Recorded
from tapekit.graph.place import Iteration, Place, Scope
from tapekit.graph.wiring import LEAF
from tapekit.tape.internals import BlockBase
from tapekit.tape.recorder import Recorder
from tapekit.tape.variables import Anchor, ForeignVariable


def merge(inner: Recorder, outer: Recorder, tape: Any, name: str) -> None:
    """Give `outer`, the recorder of `tape`, all nodes of `inner`, in a scope called `name`."""
    _check(inner, outer)
    old, new, anchor = inner.store, outer.store, Anchor(tape)
    graph, places = old.graph, _Places(outer.place, name)
    nodes, refusals = len(new.graph.ops), len(new.graph.refusals)
    new.moved |= old.moved
    slots = {
        slot: _leaf(inner, outer, slot)
        for slot, node in enumerate(graph.wiring.producer)
        if node == LEAF
    }
    for node, (op, block) in enumerate(zip(graph.ops, graph.blocks)):
        number, written = len(new.graph.ops), graph.wiring.outputs[node]
        for slot in written:
            variable, value = graph.variables[slot], old.values[slot] if old.kept[slot] else None
            slots[slot] = new.add_slot(variable, graph.specs[slot], value, number)
            variable.home, variable.slot = outer.home, slots[slot]
            variable.anchor(anchor)
            if variable._origin is not None:
                variable._origin.recorded = Recorded(outer.home.wiring, (variable.slot,))
                outer.home.wiring.has_exports = True
        ins = tuple([slots[slot] for slot in graph.wiring.inputs[node]])
        outs = tuple([slots[slot] for slot in written])
        if isinstance(block, BlockBase):
            BlockBase.__init__(block, new.graph.variables, ins, outs[0])
        where = places.of(graph.places[node]), graph.sources[node], graph.calls[node]
        new.graph.add_node(op, block, ins, outs, *where)
        new.graph.sides.add(number, graph.sides[node])
        if op is None:
            new.tape = tape
        if node in old.recorded and new.checkpointing is None:
            new.recorded[number] = old.recorded[node]
    inner.home.handed_over = graph.variables.made
    inner.settle(final=True)
    new.graph.refusals += [(len(new.graph.ops), text, None) for _, text, _ in graph.refusals]
    new.graph.conversions += [(nodes + n, slots[s], line) for n, s, line in graph.conversions]
    outer.homes += inner.homes
    for functional in list(inner.functionals):
        end = functional._path.end
        functional._bind(outer, (nodes + end[0], refusals + end[1]))


def _check(inner: Recorder, outer: Recorder) -> None:
    if inner.store.checkpointing is not None:
        raise InputError(
            "A tape with checkpointing cannot become a block. Enable it on the outer tape instead."
        )
    variables, wiring = inner.store.graph.variables, inner.home.wiring
    if any(variables[slot] in outer.leaves for outs in wiring.outputs for slot in outs):
        raise InputError(
            "This tape has already read a result of the TapeBlock, as a constant. Add the block "
            "before you use what it computed."
        )


def _leaf(inner: Recorder, outer: Recorder, slot: int) -> int:
    """The slot in `outer` of what `inner` read from outside. `outer` may have computed it."""
    variable, value = inner.store.graph.variables[slot], inner.store.values[slot]
    if variable is None:
        return outer.store.constant(value)
    recorded = None if inner.store.moved else value
    is_new = outer.find(variable) is None
    there = outer.slot_of(variable, recorded)
    if is_new and slot in inner.store.aside:
        outer.store.aside[there] = inner.store.aside[slot]
    elif is_new and isinstance(variable, ForeignVariable) and variable.moved:
        variable.start_afresh(outer)
    if not outer.store.kept[there]:
        outer.keep(there, recorded)
    if hasattr(variable, "readers"):
        variable.readers = tuple(r for r in variable.readers if r[0] is not inner.home)
    return there


class _Places:
    """The places of the inner recording, as seen from the outer one."""

    def __init__(self, outer: Place, name: str) -> None:
        self.timestep = outer.timestep
        self.scopes: dict[Scope | None, Scope] = {None: Scope(name, outer.scope, is_sub_tape=True)}
        self.turns: dict[Iteration | None, Iteration | None] = {None: outer.iteration}

    def of(self, place: Place) -> Place:
        return Place(self._scope(place.scope), self._turn(place.iteration), self.timestep)

    def _scope(self, scope: Scope | None) -> Scope:
        if scope is not None and scope not in self.scopes:
            for step in scope.path():
                moved = Scope(step.name, self.scopes[step.parent], step.is_sub_tape, step.anchor)
                self.scopes.setdefault(step, moved)
        return self.scopes[scope]

    def _turn(self, turn: Iteration | None) -> Iteration | None:
        if turn is not None and turn not in self.turns:
            self.turns[turn] = Iteration(
                turn.number, self._scope(turn.scope), self._turn(turn.outer), turn.anchor
            )
        return self.turns[turn]

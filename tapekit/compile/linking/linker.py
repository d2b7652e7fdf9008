"""Walks through a sweep once, with leases in place of values, and notes the calls in a script.

It is a stepper as the checkpoint executor knows them, so a whole schedule can be linked too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tapekit.compile.linking.alarm import Alarm
from tapekit.compile.linking.memory import Buffer, Lease
from tapekit.compile.linking.program import CompiledProgram
from tapekit.compile.linking.scripts import Script
from tapekit.compile.linking.stretches import Places, Stretch
from tapekit.compile.segments.layout import Unit
from tapekit.compile.segments.templates import Template
from tapekit.graph.graph import Spec
from tapekit.ops.base import Value
from tapekit.ops.ownership import add_into
from tapekit.sweeps.plan import Keep, State

Leases = dict[int, Lease]

_MANY = 8


def _places(leases: Mapping[int, Lease]) -> Places:
    return [(slot, lease.place) for slot, lease in leases.items()]


class Lane:
    """The values that later units read, or their tangents."""

    def __init__(self, program: CompiledProgram) -> None:
        self.layout, self._lasts = program.layout, program.lasting
        self.live: Leases = {}
        self.lasting: Leases = {}

    def read(self, slots: Iterable[int]) -> Leases:
        found = ((slot, self.live.get(slot) or self.lasting.get(slot)) for slot in slots)
        return {slot: lease.share() for slot, lease in found if lease is not None}

    def retire(self, unit: Unit) -> None:
        for slot in unit.inputs:
            if slot in self.live and not self.layout.outlives(slot, unit):
                del self.live[slot]

    def write(self, unit: Unit | None, leases: Iterable[tuple[int, Lease]]) -> None:
        for slot, lease in leases:
            if slot in self._lasts:
                self.lasting.setdefault(slot, lease)
            elif unit is None or self.layout.outlives(slot, unit):
                self.live[slot] = lease


class Adjoints:
    """An adjoint is the sum of a buffer, which kernels add to, and an entry of `state`."""

    def __init__(self, program: CompiledProgram, state: State) -> None:
        self.graph, self.state = program.store.graph, state
        self.buffers: Leases = {}
        self.in_state = set(program.plan.outputs)

    def for_kernel(self, script: Script, slot: int) -> Lease:
        return self.buffers.pop(slot, None) or script.zeros(self.graph.spec(slot).size)

    def to_buffers(self, script: Script, slots: Iterable[int]) -> None:
        moves = []
        for slot in sorted(self.in_state.intersection(slots)):
            self.in_state.remove(slot)
            lease, size = self.buffers.pop(slot, None), self.graph.spec(slot).size
            own = script.memory.buffer(size) if lease is None else script.owned(lease)
            self.buffers[slot] = own
            moves.append((slot, own.place, lease is not None))
        if moves:
            script.python(_into_buffers, self.state, moves)

    def to_state(self, script: Script, slots: Iterable[int]) -> None:
        for slot in slots:
            if (lease := self.buffers.pop(slot, None)) is not None:
                script.python(_into_state, self.state, slot, lease.place, self.graph.spec(slot))


def _into_buffers(state: State, moves: Iterable[tuple[int, Buffer, bool]]) -> None:
    for slot, buffer, adds in moves:
        term = state.pop(slot, None)
        if not adds:
            buffer.put(term)
        elif term is not None:
            buffer.data.reshape(term.shape)[...] += term


def _into_state(state: State, slot: int, buffer: Buffer, spec: Spec) -> None:
    add_into(state, slot, buffer.get(spec))


def _check(alarm: Buffer) -> None:
    if alarm.data[0]:
        raise Alarm


def _from_dict(values: Mapping[int, Value], places: Places) -> None:
    for slot, place in places:
        place.put(values.get(slot))


def _to_dict(values: dict[int, Value], places: Places, specs: Sequence[Any]) -> None:
    values.update((slot, place.get(specs[slot])) for slot, place in places)


class Linker:
    """With `keep`, tangents move forward beside the values. Going back, it takes as many orders
    of adjoints as there are `states`. `external` has the buffers that are filled from the store."""

    def __init__(
        self,
        program: CompiledProgram,
        script: Script,
        external: Leases,
        keep: Keep | None = None,
        states: Sequence[State] = (),
    ) -> None:
        self.program, self.script, self.external, self.keep = program, script, external, keep
        self.graph = program.store.graph
        self.values, self.tangents = Lane(program), Lane(program)
        self.adjoints = [Adjoints(program, state) for state in states]
        self._alarm: Lease | None = None

    def take_directions(self, directions: Mapping[int, Value]) -> None:
        """`directions` is read when the script runs, as results are written then."""
        leases = {slot: self._new_place(slot) for slot in self.program.plan.inputs}
        self.script.python(_from_dict, directions, _places(leases))
        self.tangents.write(None, leases.items())

    def hand_out(self, lane: Lane, results: dict[int, Value]) -> None:
        self.check()
        leases = lane.read(self.program.plan.outputs)
        self.script.python(_to_dict, results, _places(leases), self.graph.specs)

    def hand_out_adjoints(self) -> None:
        self.check()
        for adjoints in self.adjoints:
            adjoints.to_state(self.script, self.program.plan.inputs)

    def check(self) -> None:
        if self._alarm is not None:
            self.script.python(_check, self._alarm.place)
            self._alarm = None

    def _new_place(self, slot: int) -> Lease:
        if slot in self.program.read_by_kernels:
            return self.script.memory.buffer(self.graph.spec(slot).size)
        return self.script.memory.cell()

    # The stepper. A snapshot of needs has the values and the tangents of each unit in turn.

    def advance(self, step: int, for_reverse: bool = False) -> list[Leases]:
        needs = []
        for unit in self.program.steps[step]:
            saved = self.forward(unit, for_reverse or self.keep is not None)
            tangents = {} if self.keep is None else self.push(unit, saved)
            if for_reverse:
                needs += [saved, tangents]
            del saved, tangents
        return needs

    def reverse(self, step: int, needs: list[Leases]) -> None:
        self.clear()
        for unit in reversed(self.program.steps[step]):
            self.pull(unit, tangents=needs.pop(), saved=needs.pop())

    def save(self) -> list[Leases]:
        return [lane.read(lane.live) for lane in (self.values, self.tangents)]

    def load(self, snapshot: list[Leases]) -> None:
        for lane, leases in zip((self.values, self.tangents), snapshot):
            lane.live = {slot: lease.share() for slot, lease in leases.items()}

    def clear(self) -> None:
        self.values.live, self.tangents.live = {}, {}

    # One unit at a time

    def forward(self, unit: Unit, saving: bool) -> Leases:
        """Gives what the unit's derivatives read."""
        given, template = self.values.read(unit.inputs), unit.template
        self.values.retire(unit)
        if template is None:
            return self._replay(unit, self.program.stretches[unit], given, saving)
        leases = [
            given[slot].share() if slot in given else self._from_store(slot, order)
            for slot, order in zip(unit.inputs, template.orders)
        ]
        leases += map(self.script.memory.constant, template.tables)
        del given
        if template.watches:
            leases.insert(0, self._alarm or self.script.zeros(1))
        results = self.script.call(template.forward, leases, unit.parameters)
        if template.watches:
            self._alarm = results.pop(0)
        self.values.write(unit, zip(unit.outputs, results))
        return dict(enumerate(results[len(unit.outputs) :])) if saving else {}

    def _from_store(self, slot: int, order: tuple[int, ...] | None) -> Lease:
        if slot in self.external:
            return self.external[slot].share()
        return self.script.memory.constant(self.program.store.values[slot], order)

    def _replay(self, unit: Unit, stretch: Stretch, given: Leases, saving: bool) -> Leases:
        self.check()
        needs = stretch.needs if saving else ()
        made = {
            s: self._new_place(s) for s in dict.fromkeys((*unit.outputs, *needs)) if s not in given
        }
        self.script.python(stretch.replay, _places(given), _places(made))
        self.values.write(unit, made.items())
        return {slot: (given.get(slot) or made[slot]).share() for slot in needs}

    def push(self, unit: Unit, saved: Leases) -> Leases:
        """Gives the tangents that the unit's curvature reads."""
        given, template = self.tangents.read(unit.inputs), unit.template
        self.tangents.retire(unit)
        if template is None:
            return self._interpret_push(unit, self.program.stretches[unit], saved, given)
        if not template.active_outputs:
            return {}
        leases = [lease.share() for lease in saved.values()]
        for slot in (unit.inputs[k] for k in template.active_inputs):
            size = self.graph.spec(slot).size
            leases.append(given[slot].share() if slot in given else self.script.zeros(size))
        del given
        results = self.script.call(template.tangent, leases, unit.parameters)
        outputs = [unit.outputs[k] for k in template.active_outputs]
        active = self.program.plan.active
        self.tangents.write(unit, (pair for pair in zip(outputs, results) if pair[0] in active))
        return dict(enumerate(results[len(outputs) :]))

    def _interpret_push(self, unit: Unit, stretch: Stretch, saved: Leases, given: Leases) -> Leases:
        plan = stretch.plan
        if not plan.nodes:
            return {}
        kept = plan.second_order_tangents if self.keep is Keep.SECOND_ORDER else ()
        wanted = (s for s in stretch.active_written if s in kept or s in plan.outputs)
        made = {slot: self._new_place(slot) for slot in wanted}
        self.script.python(stretch.push, _places(saved), _places(given), _places(made), self.keep)
        self.tangents.write(unit, made.items())
        return {slot: lease.share() for slot, lease in (given | made).items() if slot in kept}

    def pull(self, unit: Unit, saved: Leases, tangents: Leases) -> None:
        if unit.template is None:
            self._interpret_pull(self.program.stretches[unit], saved, tangents)
        elif unit.template.reached:
            self._call_pull(unit, unit.template, [*saved.values(), *tangents.values()])

    def _call_pull(self, unit: Unit, template: Template, needs: list[Lease]) -> None:
        script, leases = self.script, [lease.share() for lease in needs]
        for adjoints in self.adjoints:
            adjoints.to_buffers(script, [unit.outputs[k] for k in template.active_outputs])
            for k in template.active_outputs:
                leases.append(adjoints.for_kernel(script, unit.outputs[k]))
            for k in template.accumulating:
                leases.append(adjoints.for_kernel(script, unit.inputs[k]))
        routine = template.hessian if len(self.adjoints) > 1 else template.adjoint
        results = iter(script.call(routine, leases, unit.parameters))
        for adjoints in self.adjoints:
            for k in template.reached:
                slot, lease = unit.inputs[k], next(results)
                if slot in self.program.plan.active:
                    assert slot not in adjoints.buffers
                    adjoints.buffers[slot] = lease

    def _interpret_pull(self, stretch: Stretch, saved: Leases, tangents: Leases) -> None:
        if not stretch.plan.nodes:
            return
        for adjoints in self.adjoints:
            adjoints.to_state(self.script, stretch.active_written)
            adjoints.in_state |= stretch.plan.active
        states = [adjoints.state for adjoints in self.adjoints]
        if len(states) > 1:
            self.script.python(stretch.pull_twice, _places(saved), _places(tangents), states)
        else:
            self.script.python(stretch.pull, _places(saved), states)
        # What collects a value from each step would otherwise break up the pass back at each.
        if len(collected := self.program.made_by_kernels & stretch.plan.active) > _MANY:
            for adjoints in self.adjoints:
                adjoints.to_buffers(self.script, collected)

"""Records a Python function once, for an operation to run inside itself.

What depends on the function's arguments goes on a tape of its own. All else goes on the enclosing
tape, as if it stood before the call: it is computed once, and its results become operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyadjoint

from tapekit.arrays.array import Array, carrier, is_taped, root_of, wrap
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import Node
from tapekit.arrays.variable import ArrayVariable
from tapekit.context import LOCK, THREAD
from tapekit.errors import UnsupportedError
from tapekit.graph.place import Place, Scope
from tapekit.graph.repeats import first_copies
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value, Values, make_spec
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.store import Store
from tapekit.tape.blocks import OpBlock
from tapekit.tape.recorder import Recorder
from tapekit.tape.tape import Tape
from tapekit.tape.working import recorder_of, working_tape


def capture(
    function: Callable[..., Sequence[Any]], arguments: Values, what: str
) -> tuple[Closure, list[Array]]:
    """Call `function`, which returns a list, on taped copies of plain `arguments`.

    It gives the recording, and the taped values that it closed over: its inputs after the
    arguments. Recording must be on. `what` names the function in errors, as in "the residual".
    """
    enclosing = working_tape()
    tape = _InnerTape(enclosing, what)
    recorder = tape.inner
    try:
        with pyadjoint.set_working_tape(tape):
            THREAD.context._annotation_enabled = True  # A worker's flag comes back on exit.
            arrays = [recorder.argument(value) for value in arguments]
            inputs = [array._variable.slot for array in arrays]
            results = [lift(result) for result in function(*arrays)]
            # An operand of this tape draws the others in, wherever they were computed.
            outputs = Node([arrays[0], *results]).slots[1:]
        recorder.settle(final=True)
        for _, text, _ in recorder.store.graph.refusals:
            raise UnsupportedError(text)
        with LOCK:
            recorder_of(enclosing, final=True)
            return recorder.extracted(inputs, outputs)
    finally:
        recorder.close()


class _InnerRecorder(Recorder):
    """Its leaves are not tied to their variables: the operation hands it their values."""

    def __init__(self, enclosing: Recorder, what: str) -> None:
        self.enclosing = Recorder.__new__(Recorder)  # It takes the first place.
        super().__init__()
        self.enclosing, self._start = enclosing, enclosing.place.scope
        self.homes = (self.home, *enclosing.homes)
        self.store.constants = enclosing.store.constants
        self._hoisted_from = len(enclosing.store.graph.ops)
        self._closed_over: dict[int, Array] | None = {}
        self.home.wiring.refusal = (
            f"This value depends on the argument of {what}, and is used outside it or by a "
            f"pyadjoint Block. That function is recorded only once, at a trial point. Compute the "
            f"value again from the result; let the function write into a copy of an array from "
            f"outside; and give a Block's rules to tapekit.primitive."
        )

    @property
    def place(self) -> Place:
        """Shared, so that a scope opened on either tape labels the nodes of both."""
        return self.enclosing.place

    @place.setter
    def place(self, place: Place) -> None:
        self.enclosing.place = place

    def argument(self, value: Value) -> Array:
        array = wrap(np.array(value))
        array._variable = variable = ArrayVariable(make_spec(array.shape, array.dtype))
        variable.home = self.home
        variable.slot = self.store.add_slot(variable, variable.spec, array._held)
        return array

    def slot_of(self, variable: Any, value: Value = None, as_left: bool = False) -> int:
        if self._closed_over is None:
            raise UnsupportedError(self.home.wiring.refusal)
        slot = self.find(variable)
        if slot is None:
            home = variable.home
            if home is not None and home.wiring.refusal and home not in self.homes:
                raise UnsupportedError(home.wiring.refusal)
            slot = self.leaves[variable] = self.store.add_slot(variable, variable.spec, value)
            self._closed_over[slot] = carrier(variable, value)
        return slot

    def close(self) -> None:
        """A value that has leaked may keep this recorder alive, but not what it computed."""
        self._closed_over = None
        self.store.values[:] = [None] * len(self.store.values)

    def extracted(self, arguments: list[int], outputs: list[int]) -> tuple[Closure, list[Array]]:
        """The recording without repeats and dead ends, and the values that it closes over."""
        assert self._closed_over is not None
        old, new = self.store, Store()
        graph, wiring, relative = old.graph, old.graph.wiring, _RelativeScopes(self._start)
        first = first_copies(graph, range(len(graph.ops)), self._equal_leaves())
        wanted = {first.get(s, s) for s in (*outputs, *wiring.written_by(graph.guards))}
        for node in reversed(range(len(graph.ops))):
            if wiring.outputs[node][0] in wanted:
                wanted.update(first.get(slot, slot) for slot in wiring.inputs[node])
        slots: dict[int, int] = {}
        for slot in sorted(wanted.union(arguments)):
            variable, node = graph.variables[slot], wiring.producer[slot]
            constant = old.values[slot] if variable is None else None
            producer = LEAF if node == LEAF else len(new.graph.ops)
            slots[slot] = new.add_slot(variable, graph.specs[slot], constant, producer)
            if node != LEAF:
                ins = tuple([slots[first.get(s, s)] for s in wiring.inputs[node]])
                place = Place(relative[graph.places[node].scope])
                block = OpBlock(new.graph.variables, ins, slots[slot])
                block.op = graph.op(node)
                new.graph.add_node(block.op, block, ins, (slots[slot],), place, graph.sources[node])
        for slot, kept in enumerate(old.kept):
            if kept and first.get(slot, slot) in slots:
                new.kept[slots[first.get(slot, slot)]] = True
        closed_over = [slot for slot in self._closed_over if slot in slots]
        function = Closure(
            new,
            [slots[slot] for slot in (*arguments, *closed_over)],
            [slots[first.get(slot, slot)] for slot in outputs],
        )
        return function, [self._closed_over[slot] for slot in closed_over]

    def _equal_leaves(self) -> dict[int, int]:
        """The leaves that the function itself computed more than once, on the enclosing tape."""
        graph = self.enclosing.store.graph
        first = first_copies(graph, range(self._hoisted_from, len(graph.ops)), {})
        seen: dict[int, int] = {}
        equal = {}
        for variable, slot in self.leaves.items():
            if variable.home is self.enclosing.home:
                equal[slot] = seen.setdefault(first.get(variable.slot, variable.slot), slot)
        return equal


class _RelativeScopes(dict[Scope | None, Scope | None]):
    """Each scope, as seen from inside `start`."""

    def __init__(self, start: Scope | None) -> None:
        super().__init__({start: None, None: None})

    def __missing__(self, scope: Scope) -> Scope:
        relative = self[scope] = Scope(scope.name, self[scope.parent], scope.is_sub_tape)
        return relative


class _InnerTape(Tape):
    def __init__(self, enclosing: Any, what: str) -> None:
        super().__init__()
        self.enclosing = enclosing
        self._is_of_worker = THREAD.context._annotation_enabled is None
        """Then `enclosing` is only a guess, and the operands say whose work this is."""
        self._recorder = self.inner = _InnerRecorder(recorder_of(enclosing), what)

    def tape_for(self, operands: Sequence[Any]) -> Any:
        """The tape for a node with these operands."""
        for operand in filter(is_taped, operands) if self._is_of_worker else ():
            root = root_of(operand)
            if not isinstance(root._tape, _InnerTape) and root._thread != THREAD.context.key:
                THREAD.context.joins(root._tape, root._thread)
        for operand in operands:
            if isinstance(operand, Array):
                variable = root_of(operand)._variable
                if getattr(variable, "home", None) is self.inner.home:
                    return self
        enclosing = self.enclosing
        if isinstance(enclosing, _InnerTape):
            return enclosing.tape_for(operands)
        return (self._is_of_worker and THREAD.context.borrowed_tape()) or enclosing

    def add_block(self, block: Any) -> int:
        for variable in block.get_dependencies():
            if getattr(variable, "home", None) is self.inner.home:
                raise UnsupportedError(self.inner.home.wiring.refusal)
        index: int = self.enclosing.add_block(block)
        return index

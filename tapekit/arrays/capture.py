"""Records a Python function once, such as a residual, for an operation that runs it many times.

What depends on the function's arguments goes on an inner tape. All else is *hoisted* to the
enclosing tape, as if it stood before the call: it is computed once, and its results become
operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyadjoint

from tapekit.arrays.array import Array, carrier, is_taped, root_of, wrap
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import Node
from tapekit.arrays.scan_steps import Step
from tapekit.arrays.variable import ArrayVariable
from tapekit.context import LOCK, THREAD
from tapekit.errors import UnsupportedError
from tapekit.graph.place import Place
from tapekit.graph.repeats import first_copies
from tapekit.ir.types import Value, Values, make_spec
from tapekit.sweeps.closure import Closure
from tapekit.tape.extraction import extracted
from tapekit.tape.recorder import Recorder
from tapekit.tape.tape import Tape
from tapekit.tape.working import recorder_of, working_tape


def capture(
    function: Callable[..., Sequence[Any]], arguments: Values, what: str, step: Step | None = None
) -> tuple[Closure, list[Array]]:
    """Record `function`, which returns a list, on taped copies of the plain `arguments`.

    Gives the recording, and the taped values that it closed over, which are its inputs after the
    arguments. Recording must be on. `what` names the function in errors, as in "the residual".
    `step` is given for the step of a scan.
    """
    enclosing = working_tape()
    tape = _InnerTape(enclosing, what)
    recorder, tape.step = tape.inner, step or tape.step
    try:
        with pyadjoint.set_working_tape(tape):
            THREAD.context._annotation_enabled = True  # A worker's flag comes back on exit.
            arrays = [argument(recorder, value) for value in arguments]
            for array in arrays if tape.step else ():
                array._tape = tape
            inputs = [array._variable.slot for array in arrays]
            results = [lift(result) for result in function(*arrays)]
            # With an argument as its first operand, the node reads all results on this tape.
            outputs = Node([arrays[0], *results]).slots[1:]
        recorder.settle(final=True)
        for _, text, _ in recorder.store.graph.refusals:
            raise UnsupportedError(text)
        with LOCK:
            recorder_of(enclosing, final=True)
            return recorder.extracted(inputs, outputs)
    finally:
        recorder.close()


def argument(recorder: Recorder, value: Value) -> Array:
    """A taped copy of `value`, which only this recording knows."""
    array = wrap(np.array(value))
    array._variable = variable = ArrayVariable(make_spec(array.shape, array.dtype))
    variable.home = recorder.home
    variable.slot = recorder.store.add_slot(variable, variable.spec, array._held)
    return array


class _InnerRecorder(Recorder):
    """Records a captured function. A value from outside becomes an input of the recording, and is
    not tied to its block variable, since the operation passes it in on each run."""

    def __init__(self, enclosing: Recorder, what: str) -> None:
        self.enclosing = Recorder.__new__(Recorder)  # Absorbs the first write to `place`.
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

    def slot_of(self, variable: Any, value: Value = None, as_left: bool = False) -> int:
        if self._closed_over is None:
            raise UnsupportedError(self.home.wiring.refusal)
        slot = self.find(variable)
        if slot is None:
            home = variable.home
            if home is not None and home.wiring.refusal and home not in self.homes:
                raise UnsupportedError(home.wiring.refusal)
            if value is None:  # No operation reads it: a functional has it as a control.
                raise UnsupportedError(
                    "A function that is recorded once, such as a residual, cannot have a control "
                    "from outside it. Take that derivative with tapekit.grad."
                )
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
        graph, wiring, nodes = self.store.graph, self.store.graph.wiring, []
        first = first_copies(graph, range(len(graph.ops)), self._equal_leaves())
        checked = wiring.written_by([*graph.guards, *graph.tried])
        wanted = {first.get(s, s) for s in (*outputs, *checked)}
        for node in reversed(range(len(graph.ops))):
            if wiring.outputs[node][0] in wanted:
                nodes.append(node)
                wanted.update(first.get(slot, slot) for slot in wiring.inputs[node])
        closed_over = [slot for slot in self._closed_over if slot in wanted]
        inputs = [*arguments, *closed_over]
        function, _ = extracted(self.store, nodes, inputs, outputs, first, self._start)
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


class HoistingTape(Tape):
    """A tape that takes the nodes which depend on its own values, and leaves the rest to
    `enclosing`."""

    def __init__(self, enclosing: Any) -> None:
        super().__init__()
        self.enclosing = enclosing
        self.step: Step | None = getattr(enclosing, "step", None)
        self._is_of_worker = THREAD.context._annotation_enabled is None
        """Whether the thread has no tape of its own. Then the operands tell the enclosing tape."""

    def tape_for(self, operands: Sequence[Any]) -> Any:
        """The tape for a node with these operands."""
        for operand in filter(is_taped, operands) if self._is_of_worker else ():
            root = root_of(operand)
            if not isinstance(root._tape, HoistingTape) and root._thread != THREAD.context.key:
                THREAD.context.joins(root._tape, root._thread)
        enclosing = self.enclosing
        if self._is_of_worker and not isinstance(enclosing, HoistingTape):
            enclosing = THREAD.context.borrowed_tape() or enclosing
        if enclosing is None:
            return self
        home = recorder_of(self).home  # The outputs of foreign blocks get theirs now.
        for operand in operands:
            variable = root_of(operand)._variable if isinstance(operand, Array) else None
            if getattr(variable, "home", None) is home:
                return self
        is_nested = isinstance(enclosing, HoistingTape) and enclosing is not self
        return enclosing.tape_for(operands) if is_nested else enclosing


class _InnerTape(HoistingTape):
    def __init__(self, enclosing: Any, what: str) -> None:
        super().__init__(enclosing)
        self._recorder = self.inner = _InnerRecorder(recorder_of(enclosing), what)

    def add_block(self, block: Any) -> int:
        for variable in block.get_dependencies():
            if getattr(variable, "home", None) is self.inner.home:
                raise UnsupportedError(self.inner.home.wiring.refusal)
        index: int = self.enclosing.add_block(block)
        return index

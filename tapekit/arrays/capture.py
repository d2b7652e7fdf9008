"""Records a Python function once, for an operation to run inside itself.

What depends on the function's arguments goes on a tape of its own. All else goes on the enclosing
tape, as if it stood before the call: it is computed once, and its results become operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyadjoint

from tapekit.arrays.array import Array, root_of, wrap
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import Node
from tapekit.arrays.variable import ArrayVariable
from tapekit.errors import UnsupportedError
from tapekit.graph.graph import make_spec
from tapekit.graph.place import Place, Scope
from tapekit.ops.base import Value, Values
from tapekit.sweeps.function import RecordedFunction
from tapekit.tape.recorder import Recorder
from tapekit.tape.tape import Tape
from tapekit.tape.working import recorder_of, working_tape


def capture(
    function: Callable[..., Sequence[Any]], arguments: Values, what: str
) -> tuple[RecordedFunction, list[Array]]:
    """Call `function`, which returns a list, on taped copies of plain `arguments`.

    It gives the recording, and the taped values that it closed over: its inputs after the
    arguments. Recording must be on. `what` names the function in errors, as in "the residual".
    """
    enclosing = working_tape()
    tape = _InnerTape(enclosing, what)
    recorder = tape.inner
    try:
        with pyadjoint.set_working_tape(tape):
            arrays = [recorder.argument(value) for value in arguments]
            inputs = [array._variable.slot for array in arrays]
            results = [lift(result) for result in function(*arrays)]
            # An operand of this tape draws the others in, wherever they were computed.
            outputs = Node([arrays[0], *results]).slots[1:]
        recorder_of(enclosing, final=True)
    finally:
        closed_over = recorder.close()
    recorded = RecordedFunction(recorder.store, [*inputs, *closed_over], outputs)
    return recorded, list(closed_over.values())


class _InnerRecorder(Recorder):
    """Its leaves are not tied to their variables: the operation hands it their values."""

    def __init__(self, enclosing: Recorder, what: str) -> None:
        self.enclosing = Recorder.__new__(Recorder)  # It takes the first place.
        super().__init__()
        self.enclosing, self._start = enclosing, enclosing.place.scope
        self.homes = (self.home, *enclosing.homes)
        self.store.constants = enclosing.store.constants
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
        variable.slot = self.store.add_slot(variable, variable.spec, array._data)
        return array

    def slot_of(self, variable: Any, value: Value = None) -> int:
        if self._closed_over is None:
            raise UnsupportedError(self.home.wiring.refusal)
        slot = self.find(variable)
        if slot is None:
            home = variable.home
            if home is not None and home.wiring.refusal and home not in self.homes:
                raise UnsupportedError(home.wiring.refusal)
            slot = self.leaves[variable] = self.store.add_slot(variable, variable.spec, value)
            self._closed_over[slot] = carrier = object.__new__(Array)
            carrier._data, carrier._shape, carrier._variable = value, variable.spec.shape, variable
        return slot

    def close(self) -> dict[int, Array]:
        """End the recording, and give what it closed over, by slot."""
        closed_over, self._closed_over = self._closed_over, None
        assert closed_over is not None
        scopes: dict[Scope | None, Scope | None] = {self._start: None, None: None}

        def relative(scope: Scope | None) -> Scope | None:
            if scope is not None and scope not in scopes:
                scopes[scope] = Scope(scope.name, relative(scope.parent), scope.is_sub_tape)
            return scopes[scope]

        graph = self.store.graph
        graph.places[:] = [Place(relative(place.scope)) for place in graph.places]
        return closed_over


class _InnerTape(Tape):
    def __init__(self, enclosing: Any, what: str) -> None:
        super().__init__()
        self.enclosing = enclosing
        self._recorder = self.inner = _InnerRecorder(recorder_of(enclosing), what)

    def tape_for(self, operands: Sequence[Any]) -> Any:
        """The tape for a node with these operands."""
        for operand in operands:
            if isinstance(operand, Array):
                variable = root_of(operand)._variable
                if getattr(variable, "home", None) is self.inner.home:
                    return self
        enclosing = self.enclosing
        return enclosing.tape_for(operands) if isinstance(enclosing, _InnerTape) else enclosing

    def add_block(self, block: Any) -> int:
        for variable in block.get_dependencies():
            if getattr(variable, "home", None) is self.inner.home:
                raise UnsupportedError(self.inner.home.wiring.refusal)
        index: int = self.enclosing.add_block(block)
        return index

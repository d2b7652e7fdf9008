"""A functional's recording at its point, with new controls and outputs for the user to hold."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from pyadjoint import Control

from tapekit.arrays.array import carrier
from tapekit.context import THREAD
from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.pickling.recordings import SavedPath
from tapekit.sweeps.turns import Turns
from tapekit.tape.compiling import compiled
from tapekit.tape.functional import ReducedFunctional
from tapekit.tape.tape import Tape
from tapekit.tape.variables import FloatVariable
from tapekit.tape.working import recorder_of


class SavedFunctional(NamedTuple):
    recording: SavedPath
    own_values: list[Value]
    """The values of the user's objects: the controls, and then the outputs."""
    riesz_maps: list[Any]
    has_listed_controls: bool
    has_listed_outputs: bool

    @staticmethod
    def of(functional: ReducedFunctional) -> SavedFunctional:
        if recorder_of(functional.tape) is not functional._recorder:
            raise InputError("The tape of this functional was cleared. Record the model again.")
        return SavedFunctional(
            SavedPath.of(functional.tape, functional._path, _given(functional)),
            [v.own_value() for v in functional._control_variables + functional._output_variables],
            [control.riesz_map for control in functional.controls],
            functional.controls.listed,
            functional._functionals.listed,
        )

    def functional(self, tape: Tape) -> ReducedFunctional:
        """A functional with default options, on the new `tape`."""
        recording, variables = self.recording, tape._recorder.store.graph.variables
        recording.fill(tape)
        own = dict(zip(recording.inputs + recording.outputs, self.own_values))
        taped = {slot: _taped(variables[slot], value, tape) for slot, value in own.items()}
        for slot in own.keys() & recording.leaves.keys():
            if not np.array_equal(recording.leaves[slot], own[slot], equal_nan=True):
                variables[slot].move(recording.leaves[slot])
        outputs = [taped[slot] for slot in recording.outputs]
        controls = list(map(Control, map(taped.get, recording.inputs), self.riesz_maps))
        functional = ReducedFunctional(
            outputs if self.has_listed_outputs else outputs[0],
            controls if self.has_listed_controls else controls[0],
            tape=tape,
        )
        if recording.is_compiled:
            functional._path = compiled(functional._path)
        return functional


def _given(functional: ReducedFunctional) -> dict[int, Value]:
    """The controls that stand in place of their blocks, and the moves that wait for this thread."""
    store, given = functional._path.store, dict[int, Value]()
    wiring = store.graph.wiring
    if missed := store.turns.missed:
        given = missed.get(Turns, {}) | missed.get(THREAD.context, {})
    following = wiring.downstream(functional._path.inputs) if functional._inner else set()
    for slot in functional._inner:
        if store.graph.specs[slot] and not store.moved and wiring.producer[slot] not in following:
            given[slot] = store.graph.variables[slot].own_value()
    return given | functional._held_controls()


def _taped(variable: Any, value: Value, tape: Tape) -> Any:
    """What the user holds for a control or an output."""
    variable.raw = value
    if isinstance(variable, FloatVariable):
        return variable.output
    array = carrier(variable, value)
    array._name, variable.owner = variable.tf_name, ref(array)
    array._tape = tape if variable.home else None
    return array

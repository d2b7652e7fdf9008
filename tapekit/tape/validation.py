"""Finds the tape of a functional, and refuses one whose derivative would mislead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyadjoint
from pyadjoint.placeholder import Placeholder

from tapekit.errors import InputError, UnsupportedError
from tapekit.tape.lost_paths import NOT_RECORDED
from tapekit.tape.recorder import Recorder, recorder_of_variable
from tapekit.tape.results import Origins
from tapekit.tape.tape import Tape
from tapekit.tape.variables import settle_all, variable_of
from tapekit.tape.working import recorder_of


def check_types(outputs: Sequence[Any], controls: Sequence[Any]) -> None:
    if not outputs or not controls:
        raise InputError("A functional needs at least one output and one control.")
    for output in outputs:
        if not isinstance(output, pyadjoint.OverloadedType):
            raise UnsupportedError(
                f"The output is a plain {type(output).__name__}, so it was not recorded. Compute "
                f"it from tapekit.array values inside `with tapekit.push_tape():`."
            )
    for control in controls:
        if not isinstance(control, pyadjoint.Control):
            raise UnsupportedError(
                f"Expected a Control and got a {type(control).__name__}. Pass tapekit.Control(x)."
            )


def find_tape(outputs: Sequence[Any], controls: Sequence[Any], tape: Any) -> Any:
    """The tape that recorded `outputs`, which must be `tape` if that is given."""
    settle_all()
    variables = [variable_of(output) for output in outputs]
    computed = [variable for variable in variables if variable not in controls]
    anchors = (getattr(output, "_tapekit_anchor", None) for output in outputs)
    candidates = [anchor.tape for anchor in anchors if anchor is not None]
    candidates = [*candidates, pyadjoint.get_working_tape()] if tape is None else [tape]
    for candidate in candidates:
        if candidate is not None:
            recorder = recorder_of(candidate, final=True)
            if all(recorder_of_variable(variable) is recorder for variable in computed):
                return candidate
    if not computed:
        return Tape()
    homes = {recorder_of_variable(variable) for variable in computed}
    if None in homes:
        if calls := [origin.result_of for origin in Origins.of([*outputs]) if origin.result_of]:
            raise InputError(f"An output is on no tape: it follows from {calls[0]}. {NOT_RECORDED}")
        raise InputError(
            "An output of this functional is on no tape: it was computed while recording was off, "
            "or from no taped value, or its tape was cleared. Compute it from tapekit.array "
            "values inside `with tapekit.push_tape():`, and make those in the thread that records. "
            "For a tape of pyadjoint's own that is no longer the working one, pass tape=."
        )
    if tape is None and len(homes) == 1 and (home := homes.pop()):
        return Tape(list(home.store.graph.blocks))
    raise InputError(
        "The outputs of this functional were not all recorded on "
        + ("one tape. Record them on one." if tape is None else "the tape given. Leave out tape=.")
    )


def check_controls(recorder: Recorder, controls: Sequence[Any]) -> None:
    if len(set(controls)) < len(controls):
        raise InputError("The same value is a control twice. Name each control once.")
    for variable in controls:
        if isinstance(variable, Placeholder):
            raise InputError("A Placeholder cannot be a control: make it of the value it holds.")
        if variable.spec is not None and variable.spec.dtype.kind != "f":
            raise UnsupportedError(
                f"Controls must be real, and {variable.label} is of type {variable.spec.dtype}. "
                f"Build a complex value from two real controls, as a + 1j * b."
            )
        flaw = getattr(variable, "flaw", None)
        if flaw is not None and (
            flaw.homes is None or any(h in flaw.homes for h in recorder.homes)
        ):
            raise InputError(f"The control, {variable.label}, {flaw.text}")


def check_outputs(outputs: Sequence[Any]) -> None:
    for variable in outputs:
        spec = getattr(variable, "spec", None)
        if spec is not None and spec.dtype.kind == "c":
            raise UnsupportedError(
                "Outputs must be real, and this one is complex. Use its .real and .imag: for "
                "residuals, both side by side."
            )

"""A functional that records its model again when a branch flips."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from pyadjoint import Control, OverloadedType, stop_annotating
from pyadjoint.enlisting import Enlist

from tapekit.arrays import lifting, recording
from tapekit.arrays.array import Array, carrier, is_taped
from tapekit.errors import BranchError, InputError, UnsupportedError
from tapekit.ops.moves import Copy
from tapekit.tape.functional import ReducedFunctional
from tapekit.tape.variables import StoredVariable, variable_of
from tapekit.tape.working import push_tape

_OPTIONS = ["derivative_components", "scale"] + [
    f"{sweep}_cb_{when}"
    for sweep in ("eval", "derivative", "hessian", "tlm")
    for when in ("pre", "post")
]


def trace(function: Callable[..., Any], controls: Any, **options: Any) -> ReducedFunctional:
    """`function` as a functional, which records it again wherever it would take another path.

    `controls` is a `Control` or a first value, or a list of them: one for each argument.
    `function` gets each as an `Array`, and returns a value or a list of them. `options` are
    those of `ReducedFunctional`.
    """
    if "tape" in options:
        raise InputError("trace makes its own tapes. Leave out tape=.")
    given = Enlist(controls)
    if not given:
        raise InputError("A functional needs at least one control.")
    return _Traced(function, given.delist(list(map(_control, given))), options)


def _control(given: Any) -> Control:
    """A control that no tape computes, so that every recording can share it."""
    control = given if isinstance(given, Control) else None
    if control is None and isinstance(given, OverloadedType):
        control = Control(given)
    if control is not None:
        variable = variable_of(control)
        if not isinstance(variable, StoredVariable):
            raise UnsupportedError(
                f"trace takes arrays and floats as controls, and got a "
                f"{type(control.control).__name__}. Record it with push_tape()."
            )
        if variable.home is None:
            return control
        given = variable.value()
    with stop_annotating():
        return Control(lifting.array(given))


def _recording_again(method: Callable[..., Any]) -> Any:
    def attempt(self: _Traced, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except BranchError:
            pass  # Recording in here would keep the old tape alive, through the traceback.
        self._record()
        return method(self, *arguments, **options)

    attempt.__doc__ = method.__doc__
    return attempt


class _Traced(ReducedFunctional):
    _is_compiled = False

    def __init__(self, function: Callable[..., Any], controls: Any, options: Any) -> None:
        self._function, self._given = function, controls
        self._start(options)

    def _start(self, options: dict[str, Any]) -> None:
        with push_tape() as tape:
            result = self._function(*map(_argument, Enlist(self._given)))
            outputs = Enlist(result)
            functional = outputs.delist(list(map(_output, outputs)))
        super().__init__(functional, self._given, tape=tape, **options)

    def _record(self) -> None:
        remembered = self._last_weights, self._last_direction
        options = {name: getattr(self, name) for name in _OPTIONS}
        self._start({**options, "prune_replay": self._prune_replay})
        self._last_weights, self._last_direction = remembered
        if self._is_compiled:
            self.compile()

    def compile(self) -> Self:
        """Compile this recording, and each later one."""
        super().compile()
        self._is_compiled = True
        return self

    _replay = _recording_again(ReducedFunctional._replay)
    _refresh = _recording_again(ReducedFunctional._refresh)
    derivative = _recording_again(ReducedFunctional.derivative)
    tlm = _recording_again(ReducedFunctional.tlm)
    hessian = _recording_again(ReducedFunctional.hessian)
    jacobian = _recording_again(ReducedFunctional.jacobian)


def _argument(control: Control) -> Array:
    """A copy of the control at the point, which the function is free to write into.

    An `AdjFloat` becomes an `Array` too, because its own branches leave no guards.
    """
    variable = variable_of(control)
    source = carrier(variable, np.asarray(variable.value())[()])
    argument: Array = recording.record(Copy(source.shape, source.dtype, name="array"), source)
    return argument


def _output(value: Any) -> Any:
    """A last node, so that all guards come before it, even if `value` is an early one or plain."""
    if value is None:
        raise InputError("The traced function returned None. Return the value to differentiate.")
    value = lifting.lift(value)
    if not is_taped(value):
        value = lifting.array(value)
    dtype = lifting.working_type(value.dtype)
    return recording.record(Copy(value.shape, dtype, name="output"), value)

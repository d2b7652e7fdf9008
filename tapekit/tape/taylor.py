"""The Taylor test, also for plain arrays and floats."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyadjoint
from pyadjoint.enlisting import Enlist

from tapekit.errors import InputError
from tapekit.tape.arguments import one_each
from tapekit.tape.variables import StoredVariable, variable_of


def taylor_test(J: Any, m: Any, h: Any, dJdm: Any = None, Hm: Any = 0) -> float:
    """The lowest rate at which the remainder of `J` at `m` falls, in ever smaller steps along `h`.

    It is 2 for a right gradient, and 3 with `Hm`, the second derivative along `h`. `dJdm` is the
    first one, and defaults to that of `J.derivative()`. The tape is left at `m`.
    """
    with pyadjoint.stop_annotating():
        if hasattr(J, "controls"):
            m, h = _as_controls(J, m), _as_controls(J, h)
        if np.ndim(J(m)):
            raise InputError("A Taylor test needs one scalar output. Sum the outputs on the tape.")
        try:
            return float(pyadjoint.taylor_test(J, m, h, dJdm, Hm))
        finally:
            J(m)


def _as_controls(functional: Any, given: Any) -> Any:
    controls = Enlist(functional.controls)
    variables = [variable_of(control) for control in controls]
    values = [
        variable.wrapped(variable.as_value(value))
        if isinstance(variable, StoredVariable)
        else value
        for variable, value in zip(variables, one_each(given, variables, "control"))
    ]
    return values if getattr(functional.controls, "listed", True) else values[0]

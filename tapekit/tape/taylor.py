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
    """The rate at which the remainder of `J` at `m` falls, in ever smaller steps along `h`.

    Args:
        J: A functional with one scalar output.
        m: The point. The tape is left there.
        h: The direction.
        dJdm: The first derivative along `h`. It defaults to that of `J.derivative()`.
        Hm: The second derivative along `h`.

    Returns:
        The lowest rate: 2 for a right gradient, and 3 with a right `Hm`.

    >>> import tapekit as tk
    >>> f = tk.trace(lambda x: x**3, 2.0)
    >>> round(tk.taylor_test(f, 2.0, 1.0), 1)  # doctest: +ELLIPSIS
    Running Taylor test...
    2.0
    """
    with pyadjoint.stop_annotating():
        if hasattr(J, "controls"):
            m, h = _as_controls(J, m), _as_controls(J, h)
        if np.ndim(J(m)):
            raise InputError("A Taylor test needs one scalar output. Sum the outputs on the tape.")
        try:
            with np.printoptions(legacy="1.25"):  # It prints 2.0, and not np.float64(2.0).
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

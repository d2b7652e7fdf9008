"""SciPy's older `ode`, which a program advances from one output time to the next."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
import scipy.integrate as _scipy
from pyadjoint import annotate_tape

from tapekit.arrays.buffers import as_buffer
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import UnsupportedError
from tapekit.scipy._plain import call_scipy, has_taped
from tapekit.tape.working import push_tape

_METHODS = {"dopri5": "RK45", "dop853": "DOP853"}


class ode(_scipy.ode):
    """As SciPy's. Once a taped value enters, each call of `integrate` is one of `solve_ivp`."""

    def set_initial_value(self, y: Any, t: Any = 0.0) -> Any:
        if not has_taped([y, t]):
            return super().set_initial_value(y, t)
        y = np.atleast_1d(lift(y))
        super().set_initial_value(data_of(y), data_of(lift(t)))
        self._y, self.t = y * self._integrator.scalar(1), t
        return self

    def integrate(self, t: Any, step: bool = False, relax: bool = False) -> Any:
        if not (has_taped([self._y, self.t, t, self.f_params]) or self._closes_over_taped()):
            return call_scipy(super().integrate, (t, step, relax), {})
        own = self._integrator
        if step or relax or getattr(own, "solout", None) is not None:
            raise UnsupportedError(
                "ode cannot be recorded with step, relax or set_solout. Leave that out, or use "
                "solve_ivp with events."
            )
        found = import_module("tapekit.scipy.integrate").solve_ivp(
            lambda t, y: self.f(t, y, *self.f_params),
            (self.t, t),
            self._y,
            _METHODS.get(type(own).__name__, "LSODA"),
            rtol=own.rtol,
            atol=own.atol,
            max_step=own.max_step or np.inf,
        )
        own.success, own.istate = 1, 2  # A failure has raised.
        self._y, self.t = found.y[:, -1], t
        return self._y

    def _closes_over_taped(self) -> bool:
        if not annotate_tape():
            return False
        with push_tape():
            return has_taped(self.f(self.t, as_buffer(np.array(self._y)), *self.f_params))

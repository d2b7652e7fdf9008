"""The recorded right-hand side `f(t, y, parameters)`, with a recording for each of its branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tapekit.backends.interpreter import Executable
from tapekit.errors import BranchError, UnsupportedError
from tapekit.ir.function import take_origin
from tapekit.ir.types import Value, Values
from tapekit.ode.smooth import Policy, Smooth, smooth
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.replay import locate_in

_MOST_PATHS = 32


class Branch(NamedTuple):
    function: Closure
    """Its outputs are the slope, and then the value of each event."""
    parameters: slice
    """Which of all parameters are its own."""


class Regime:
    """A branch with a mode for each of its switches, in which the right-hand side is smooth."""

    def __init__(self, form: Smooth, own: slice, parameters: Values, modes: Values) -> None:
        self.form, self.own, self.parameters, self.modes = form, own, parameters, modes
        self.fixed = [*parameters, *_run_located(form, form.settings_of, modes)]
        """The inputs of the functions of `form` that follow the state."""

    def with_modes(self, modes: Values) -> Regime:
        return Regime(self.form, self.own, self.parameters, modes)

    def run(self, function: Executable, t: float, y: Value, *others: Value) -> Values:
        return _run_located(self.form, function, [np.float64(t), y, *self.fixed, *others])

    def slope(self, t: float, y: Value) -> Value:
        return self.run(self.form.slope_at, t, y)[0]

    @property
    def is_at_a_kink(self) -> bool:
        """Whether it stays at a tie, where higher derivatives have to choose a side."""
        pairs = zip(self.form.switches, self.modes)
        return any(s.is_kink and mode.dtype != bool and not mode.all() for s, mode in pairs)

    @property
    def signs(self) -> Values:
        """Of the events."""
        return self.modes[len(self.form.switches) :]

    def flipped(self, modes: Values) -> list[int]:
        """The switches whose modes differ from these."""
        pairs = enumerate(zip(self.modes[: len(self.form.switches)], modes))
        return [k for k, (old, new) in pairs if _has_changed(old, new)]

    def padded(self, per_parameter: Sequence[Any], blank: Any = None) -> list[Any]:
        """An entry for each of `fixed`, from one for each of all parameters."""
        return [*per_parameter[self.own], *[blank] * (len(self.fixed) - len(self.parameters))]


def differs(old: Value, new: Value) -> Value:
    """Where two modes differ. A NaN does not count: it is in an unused part of the function."""
    return (old < new) | (old > new)


def _has_changed(old: Value, new: Value) -> Any:
    return differs(old, new).any() if old.ndim else old != new and differs(old, new)


def _run_located(form: Smooth, function: Executable, inputs: Values) -> Values:
    """Calls `function`. An error gets the source line of the node that raised it."""
    try:
        return function(list(inputs))
    except Exception as error:
        locate_in(form.closure.graph, error, take_origin(error), "functional")
        raise


class RightSide:
    """The right-hand side for given parameters. While recording, `discover` adds a new branch."""

    def __init__(
        self,
        branches: list[Branch],
        parameters: Values,
        discover: Callable[[float, Value], None] | None = None,
    ) -> None:
        self.branches, self.parameters, self.discover = branches, parameters, discover
        self.new_paths = len(branches)
        """How many were recorded since the last switch in time."""
        self._last = 0

    def regime_at(self, t: float, y: Value, policy: Policy) -> Regime:
        time = np.float64(t)
        self._last = self._branch_of(time, y)
        function, own = self.branches[self._last]
        form, parameters = smooth(function, policy), self.parameters[own]
        return Regime(
            form, own, parameters, _run_located(form, form.modes_at, [time, y, *parameters])
        )

    def _branch_of(self, time: Value, y: Value) -> int:
        count = len(self.branches)
        # Neighbours first: those of a table in time were recorded in order.
        # To record a path again costs less than to try every entry of a long table.
        for i in range(count if self.discover is None else min(count, 2 * _MOST_PATHS)):
            index = (self._last + ((i + 1) // 2 if i % 2 else -i // 2)) % count
            function, own = self.branches[index]
            with suppress(BranchError):
                function.check_guards([time, y, *self.parameters[own]])
                return index
        if self.discover is None:
            function, own = self.branches[self._last]
            function.check_guards([time, y, *self.parameters[own]])
        elif self.new_paths == _MOST_PATHS:
            raise UnsupportedError(
                f"The state leads the right-hand side on over {_MOST_PATHS} paths through its "
                f"branches, masks and integers. Use np.where, and np.interp for a table."
            )
        else:
            self.new_paths += 1
            self.discover(float(time), y)
        return count

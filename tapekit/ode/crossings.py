"""Finds the time at which a switch leaves its mode, on the polynomial of a step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tapekit.ir.types import Value, Values
from tapekit.ode.right_side import Regime
from tapekit.ode.stepping import EPSILON, Stepper
from tapekit.ode.switches import Switch

_RESOLUTION, _WIDEST_TIE = 1e-14, 1e-9
"""Relative to the step."""


class Crossing(NamedTuple):
    """A time at which switches change, and so the regime goes from `old` to `new`.

    `modes` are those of `old` with the switches that crossed changed, but not those that follow
    from them.
    """

    t: float
    old: Regime
    new: Regime
    modes: Values
    before: Value
    after: Value
    """The state on each side."""
    velocity: Value
    """That of the step's polynomial. All three are None if the time is fixed."""
    is_stiff: bool
    switches: list[Switch]
    """Those that made it."""


class LastStep:
    """The step that `run` has just taken from the time `start`."""

    def __init__(self, run: Stepper, start: float) -> None:
        self._monitor, self._rows, self._last = run.monitor, run.rows[run.count - 1], run.x
        self.start, self.end, self.width = start, run.t, run.t - start
        self._powers, self._direction = np.arange(len(self._rows), dtype=float), run.direction
        self._is_stiff = run.scheme.method.is_implicit
        self._gap = max(_RESOLUTION * abs(self.width), 4 * EPSILON * max(abs(start), abs(run.t)))

    def at(self, t: float) -> Value:
        if t == self.end:
            return self._last.copy()
        return ((t - self.start) / self.width) ** self._powers @ self._rows

    def crossing(
        self, before: float, t: float, old: Regime, new: Regime, modes: Values
    ) -> Crossing:
        switches = [old.form.switches[k] for k in old.flipped(modes)]
        if all(switch.reads <= {0} for switch in switches):
            return Crossing(t, old, new, modes, None, None, None, self._is_stiff, switches)
        powers = self._powers[1:]
        slopes = powers * ((t - self.start) / self.width) ** (powers - 1) / self.width
        motion = self.at(before), self.at(t), slopes @ self._rows[1:]
        return Crossing(t, old, new, modes, *motion, self._is_stiff, switches)

    def _probe(self, t: float) -> tuple[bool, Value]:
        """Whether a switch has left its mode by then, and the margins."""
        monitor, y = self._monitor, self.at(t)
        monitor.program(t, y, y, found := np.empty(len(monitor.last)))
        return bool(found[: monitor.flags].any()), found[monitor.flags :][: monitor.margins]

    def first_exit(self, low: float) -> tuple[float, float, bool] | None:
        """Brackets the first time from `low` on at which a switch leaves its mode, if there is one.

        It returns a time just before, one just after, and whether the switch only left a tie at the
        start of the step.
        """
        has_left, first = self._probe(low)
        if has_left:
            return low, self._past(low, first), True
        start, margins = low, first
        for high in (self.start + self.end) / 2, self.end:
            if self._direction * (high - low) > 0:
                has_left, later = self._probe(high)
                if has_left:
                    low, high = self._narrowed(low, margins, high, later)
                    reach = 4 * self._gap if first.all() else 1e-6 * abs(self.width)
                    return low, self._past(high, later), abs(high - start) <= max(reach, self._gap)
                low, margins = high, later
        return None

    def _narrowed(self, low: float, below: Value, high: float, above: Value) -> tuple[float, float]:
        """The Illinois method on the margin that comes first, with bisection as a safeguard."""
        lengths, side = [np.inf] * 3, None
        while (length := abs(high - low)) > 1.5 * self._gap:
            roots = below / (below - above)
            fraction = roots.min(initial=2.0, where=(roots >= 0) & (roots <= 1))
            if fraction > 1 or length > lengths[-3] / 2:
                fraction = 0.5
            least = self._gap / 2 / length
            t = low + min(max(fraction, least), 1 - least) * (high - low)
            has_left, margins = self._probe(t)
            weight, side = 0.5 if has_left == side else 1.0, has_left
            if has_left:
                high, above, below = t, margins, weight * below
            else:
                low, below, above = t, margins, weight * above
            lengths.append(length)
        return low, high

    def _past(self, t: float, later: Value) -> float:
        """A time just after `t`, at which simultaneous switches have all changed and left their
        ties.
        """
        nudge = self._gap
        while nudge < _WIDEST_TIE * abs(self.width):
            if not np.any((self._probe(t + self._direction * nudge)[1] == 0) & (later != 0)):
                break
            nudge *= 8
        return t + self._direction * nudge

"""Takes the solution from switch to switch, and past the events, to its end."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Value, Values
from tapekit.ode.crossings import Crossing, LastStep
from tapekit.ode.history import History
from tapekit.ode.integrator import Integrator, System
from tapekit.ode.methods import METHODS, method
from tapekit.ode.right_side import Regime, RightSide
from tapekit.ode.smooth import STATE, Policy
from tapekit.ode.stepping import CROSSED, EPSILON, STIFF, Stepper
from tapekit.ode.switches import Switch

_PATIENCE, _STALLED = 100, 1e-6
"""So many crossings, beside two for each entry of a switch, have to cover this part of the run."""
_MOST_ROUNDS = 1000
"""Of so many crossings."""
_WORTH_AIMING, _NEARLY_ALL = 0.01, 0.9
"""The error of a step relative to the tolerance, and the part of it that lies before a switch."""


class Segment(NamedTuple):
    """The run from one crossing to the next. `crossing` is None at the end, or at a first tie."""

    start: float
    stop: float
    regime: Regime
    crossing: Crossing | None


class Occurrence(NamedTuple):
    """One occurrence of the event `number`. It has a `crossing` if the event jumps across zero."""

    t: float
    y: Value
    regime: Regime
    crossing: Crossing | None = None
    number: int = 0


class IdleSwitches(Exception):
    """Raised with the recorded nodes that switch back and forth without changing the slope."""


def _is_scheduled(switch: Switch) -> bool:
    """Whether its time is set by the parameters alone."""
    return STATE not in switch.reads and max(switch.reads, default=0) > STATE


class March:
    """The forward integration. It fills `history` up to the time `bound` or a terminal event."""

    def __init__(
        self, system: System, f: RightSide, policy: Policy, history: History, bound: float
    ) -> None:
        self._f, self._policy, self._history, self._bound = f, policy, history, bound
        self._problem, self._direction = system.problem, system.direction
        self._system, self._aiming = system, replace(system, mesh=np.empty(0))
        self.segments: list[Segment] = []
        self.occurrences: list[list[Occurrence]] = [[] for _ in self._problem.events]
        self.terminal: int | None = None
        """The event that ended it."""
        self.end = self._start = self._mark = history.start
        self._is_settling, self._crossings, self._rounds = True, 0, 0
        self.first_regime = self._first_regime()
        self._run()

    @property
    def integrators(self) -> list[Integrator]:
        return [*self._system.integrators.values(), *self._aiming.integrators.values()]

    def _first_regime(self) -> Regime:
        """A switch that the parameters put at the start lies inside the run, and one at its end
        outside. So of two runs in a row, one has its shift."""
        t, y, f = self._start, self._history.first, self._f
        regime = f.regime_at(t, y, self._policy)
        if not any(map(_is_scheduled, switches := regime.form.switches)):
            return regime
        earlier = t - self._direction * 16 * EPSILON * (abs(t) or 1e-3 * min(abs(self._bound), 1))
        with suppress(Exception):  # The function need not have a value there.
            flipped = regime.flipped(regime.run(regime.form.next_modes, earlier, y))
            if any(_is_scheduled(switches[k]) for k in flipped):
                other = f.regime_at(earlier, y, self._policy)
                if np.isfinite(other.slope(t, y)).all():
                    return other.with_modes(
                        [*other.modes[: len(other.form.switches)], *regime.signs]
                    )
        return regime

    def _run(self) -> None:
        direction, problem, regime = self._direction, self._problem, self.first_regime
        critical = sorted(
            {direction * t for t in problem.critical if direction * t < direction * self._bound}
        )
        chosen, h = method(METHODS[problem.method][0]), problem.first_step
        while self._history.first.size and self.end != self._bound and self.terminal is None:
            integrator = self._system.entering(regime)
            integrator.run.origin = self._start
            integrator.start(self.end, self._history.last, h or 0.0, chosen)
            stops = [direction * t for t in critical if t > direction * self.end]
            integrator.aim(np.array([*stops, self._bound]))
            integrator.run.h = h or integrator.first_step()
            regime, h = self._segment(integrator)
            chosen = integrator.method

    def _segment(self, integrator: Integrator) -> tuple[Regime, float]:
        """Runs up to the next crossing or the end, and returns the next regime and step size."""
        history, run, start = self._history, integrator.run, self.end
        while True:
            status = history.advance(integrator, len(self.segments))
            assert history.open is not None
            if status == CROSSED:
                step = LastStep(run, float(history.open.nodes[run.count - 1]))
                if (regime := self._cut(integrator, step)) is not None:
                    # The next entry of a table is likely to be as long.
                    likely = max(1.02 * abs(self.end - start), abs(step.width) / 30)
                    return regime, min(run.h, likely)
            if status == STIFF or run.count == run.allowed or run.t == self._bound:
                history.close(run.count, run.x.copy())
            if run.t == self._bound:
                self._end_segment(run.t, integrator.regime, None)
                return integrator.regime, run.h
            if status == STIFF:
                integrator.use(integrator.stiff_method)

    def _end_segment(self, t: float, regime: Regime, crossing: Crossing | None) -> None:
        self.segments.append(Segment(self.end, t, regime, crossing))
        self.end = t

    def _cut(self, integrator: Integrator, step: LastStep) -> Regime | None:
        """End the segment within this step, if a switch or a terminal event asks for that."""
        t = step.start
        while found := step.first_exit(t):
            before, t, is_at_once = found
            is_at_start = self._is_settling and is_at_once and step.start == self.end
            is_at_end = self._direction * (t - self._bound) >= 0
            t = self._bound if is_at_end else t
            old, y = integrator.regime, step.at(t)
            modes = old.run(old.form.next_modes, t, y)
            signs, new, crossing = modes[len(old.form.switches) :], old, None
            place = (self._start, self._history.first) if is_at_start else (t, y)
            self._note_events(old.signs, signs, seen := Occurrence(place[0], place[1], old))
            if self.terminal is None and not is_at_end:
                new = self._f.regime_at(t, y, self._policy)
                if new.form is not old.form or old.flipped(new.modes):
                    crossing = step.crossing(before, t, old, new, modes)
                    self._note_events(signs, new.signs, seen._replace(crossing=crossing))
            if is_at_start and self.terminal is not None:
                return old
            if self.terminal is not None or crossing:
                self._is_settling = is_at_start and not any(map(_is_scheduled, _switches(crossing)))
                self.first_regime = new if self._is_settling else self.first_regime
                crossing = self._close(integrator.run, step, t, crossing)
                self._end_segment(t, old, None if self._is_settling else crossing)
                self._check_progress(crossing, abs(step.width))
                return new
            integrator.reload(new)
            if is_at_end or self._direction * (t - step.end) >= 0:
                break
        return None

    def _close(
        self, run: Stepper, step: LastStep, t: float, crossing: Crossing | None
    ) -> Crossing | None:
        """Ends the leg at `t`.

        At a switch in time it repeats the step, which beats the polynomial.
        """
        switches, share = _switches(crossing), (t - step.start) / step.width
        is_in_time = switches and all(STATE not in switch.reads for switch in switches)
        if is_in_time:
            self._f.new_paths = 0
        if not (
            crossing and is_in_time and run.error > _WORTH_AIMING and 1e-6 < share < _NEARLY_ALL
        ):
            self._history.close(run.count, step.at(t), t)
            return crossing
        self._history.step_again(self._aiming, run.count, t)
        y = None if crossing.after is None else self._history.last
        return crossing._replace(before=y, after=y)

    def _note_events(self, old: Values, new: Values, occurrence: Occurrence) -> None:
        """As in SciPy, a function that starts at zero counts when it leaves."""
        for k, (event, a, b) in enumerate(zip(self._problem.events, old, new)):
            has_crossed = (a < b or a > b) and (a != 0 or not self.occurrences[k])
            if has_crossed and event.direction * (b - a) >= 0:
                self.occurrences[k].append(occurrence._replace(number=k))
                if len(self.occurrences[k]) >= event.terminal and self.terminal is None:
                    self.terminal = k

    def _check_progress(self, crossing: Crossing | None, h: float) -> None:
        self._crossings += 1
        if crossing is None or self._crossings < _PATIENCE:
            return
        if self._crossings < _PATIENCE + 2 * sum(mode.size for mode in crossing.old.modes):
            return
        covered, self._mark, self._crossings = abs(self.end - self._mark), self.end, 0
        self._rounds += crossing.after is not None
        if covered > _STALLED * max(abs(self.end - self._start), h) and self._rounds < _MOST_ROUNDS:
            return
        old, new, y, problem = crossing.old, crossing.new, self._history.last, self._problem
        switches = crossing.switches or old.form.switches
        nodes = {switch.node.origin for switch in switches} - set(old.form.guarded)
        jump = abs(new.slope(self.end, y) - old.slope(self.end, y))
        if nodes and np.all(jump * h <= 1e-3 * (problem.atol + problem.rtol * abs(y))):
            raise IdleSwitches(nodes)
        raise SolveError(
            f"Near t = {self.end:.6g} the solution slides along a switch of the right-hand side, "
            f"or crosses it without end: {old.form.describe(switches)}. Smooth the switch, as "
            f"with np.tanh; give it a dead band; or stop there with a terminal event."
        )


def _switches(crossing: Crossing | None) -> list[Switch]:
    return [] if crossing is None else crossing.switches

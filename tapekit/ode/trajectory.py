"""The forward run: from switch to switch, and past the events, to the end."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.crossings import Crossing, LastStep
from tapekit.ode.history import History, Leg
from tapekit.ode.integrator import Integrator, System
from tapekit.ode.loose import JUMPS, SMOOTH, roughness
from tapekit.ode.methods import METHODS, method
from tapekit.ode.problem import Problem
from tapekit.ode.right_side import Regime, RightSide
from tapekit.ode.smooth import STATE, Policy
from tapekit.ode.stepping import CROSSED, EPSILON, STIFF, Stepper, Tolerance

_PATIENCE, _STALLED = 100, 1e-6
"""So many crossings, beside two for each entry of a switch, have to cover this part of the run."""
_MOST_ROUNDS = 1000
_WORTH_AIMING = 0.01
"""The error of a step, beside the tolerance."""
MOST_NATIVE_BRANCHES = 32
_SPARE_BYTES = 2**28
_WORKING_STATES = 40
"""Those that a sweep back holds for a step."""


class Segment(NamedTuple):
    """From one crossing to the next. Those that only leave the start have none."""

    start: float
    stop: float
    regime: Regime
    crossing: Crossing | None


class Occurrence(NamedTuple):
    """Of an event. It has a `crossing` if its function jumps across zero there."""

    t: float
    y: Value
    regime: Regime
    crossing: Crossing | None = None
    number: int = 0


class _Restless(Exception):
    """These recorded nodes switch back and forth, and change nothing."""


class Trajectory:
    """A tape stores it as a value, so it has a shape, a dtype and a size in bytes.

    It passes the outputs at `times` on its way. With a `limit`, it keeps about so many states.
    """

    dtype = np.dtype(object)
    shape = (1,)

    def __init__(
        self,
        problem: Problem,
        f: RightSide,
        operands: Values,
        limit: int | None,
        policy: Policy = Policy(),  # noqa: B008
    ) -> None:
        self.problem, self.f, self.limit, self.policy = problem, f, limit, policy
        self.y0, self.times = np.array(operands[0]), operands[2]
        self.start, self.bound = map(float, operands[1])
        self.direction = -1.0 if self.bound < self.start else 1.0
        self._resolved: dict[Any, Any] = {}
        with np.errstate(all="ignore"):
            while True:
                try:
                    return self._run()
                except _Restless as error:
                    self.policy = self.policy._replace(
                        restless=self.policy.restless | error.args[0]
                    )

    @property
    def nbytes(self) -> int:
        return int(self.history.nbytes + _WORKING_STATES * self.y0.nbytes)

    @property
    def duration(self) -> float:
        return abs(self.end - self.start)

    @cached_property
    def nodes(self) -> Value:
        return self.history.nodes

    @property
    def is_native(self) -> bool:
        return self.problem.compiling.is_on and len(self.f.branches) <= MOST_NATIVE_BRANCHES

    @property
    def system(self) -> System:
        problem, n = self.problem, self.y0.size
        rtol = float(np.min(problem.rtol))
        return System(
            problem,
            n,
            self.direction,
            self.is_native,
            lambda _: Tolerance(n, problem.rtol, problem.atol),
            newton=max(10 * EPSILON / rtol, min(0.03, rtol**0.5)),
            room=_SPARE_BYTES if self.limit is None else 0,
        )

    def at(self, times: Value) -> Value:
        history = self.history
        if np.array_equal(times, history.times[: history.reached]):
            return history.samples[: history.reached]
        with np.errstate(all="ignore"):
            return history.at(times, self.system)

    # The run

    def _run(self) -> None:
        self.history = History(self.start, self.y0, self.direction, self.limit, self.times)
        self.history.peak = abs(self.y0)
        self.segments: list[Segment] = []
        self.occurrences: list[list[Occurrence]] = [[] for _ in self.problem.events]
        self.terminal: int | None = None
        """The event that ended it."""
        self.end, self._is_settling = self.start, True
        self._crossings, self._rounds, self._mark = 0, 0, self.start
        system, chosen = self.system, method(METHODS[self.problem.method][0])
        self._aiming = replace(system, mesh=np.empty(0))
        regime = self.first_regime = self.f.regime_at(self.start, self.y0, self.policy)
        critical = np.unique(self.direction * np.append(self.problem.critical, self.bound))
        h = self.problem.first_step
        while self.y0.size and self.end != self.bound and self.terminal is None:
            integrator = system.entering(regime)
            integrator.run.origin = self.start
            integrator.start(self.end, self.history.last, h or 0.0, chosen)
            is_ahead = (critical > self.direction * self.end) & (
                critical <= self.direction * self.bound
            )
            integrator.aim(self.direction * critical[is_ahead])
            integrator.run.h = h or integrator.first_step()
            regime, h = self._segment(integrator)
            chosen = integrator.method
        integrators = [*system.integrators.values(), *self._aiming.integrators.values()]
        del self._aiming
        self.counts = sum((each.counts for each in integrators), np.zeros(3, int)).tolist()
        lookouts = [(each.regime, each.run.lookout) for each in integrators]
        self.leaps = [(regime, x.leaps, x.leap_time) for regime, x in lookouts if x and x.leap]

    def _segment(self, integrator: Integrator) -> tuple[Regime, float]:
        """Run up to the next crossing or the end. It gives the next regime and step size."""
        history, run, start = self.history, integrator.run, self.end
        while True:
            status = history.advance(integrator, len(self.segments))
            assert history.open is not None
            if status == CROSSED:
                step = LastStep(run, float(history.open.nodes[run.count - 1]))
                if (regime := self._cut(integrator, step)) is not None:
                    # The next entry of a table is likely to be as short.
                    likely = max(4 * abs(self.end - start), abs(step.width) / 30)
                    return regime, min(run.h, likely)
            if status == STIFF or run.count == run.allowed or run.t == self.bound:
                history.close(run.count, run.x.copy())
            if run.t == self.bound:
                self._end_segment(run.t, integrator.regime, None)
                return integrator.regime, run.h
            if status == STIFF:
                integrator.use(integrator.stiff_method)

    def _end_segment(self, t: float, regime: Regime, crossing: Crossing | None) -> None:
        self.segments.append(Segment(self.end, t, regime, crossing))
        self.end = t

    def _cut(self, integrator: Integrator, step: LastStep) -> Regime | None:
        """End the segment within this step, if a switch or a terminal event asks for that."""
        t, run = step.start, integrator.run
        while found := step.first_exit(t):
            before, t, is_at_once = found
            is_settling = self._is_settling and is_at_once and step.start == self.end
            is_at_end = self.direction * (t - self.bound) >= 0
            t = self.bound if is_at_end else t
            old, y = integrator.regime, step.at(t)
            modes = old.run(old.form.next_modes, t, y)
            signs, new, crossing = modes[len(old.form.switches) :], old, None
            seen = Occurrence(self.start, self.y0, old) if is_settling else Occurrence(t, y, old)
            self._note_events(old.signs, signs, seen)
            if self.terminal is None and not is_at_end:
                new = self.f.regime_at(t, y, self.policy)
                if new.form is not old.form or old.flipped(new.modes):
                    motion = step.at(before), y, step.velocity(t), integrator.method.is_implicit
                    crossing = self._crossing(Crossing(t, old, new, modes, *motion))
                    self._note_events(signs, new.signs, seen._replace(crossing=crossing))
            if self.terminal is not None or crossing:
                self._is_settling = is_settling
                self.first_regime = new if is_settling else self.first_regime
                if is_settling and self.terminal is not None:
                    return old
                crossing = self._close(run, t, y, crossing)
                self._end_segment(t, old, None if is_settling else crossing)
                self._check_progress(crossing, abs(step.width))
                return new
            integrator.reload(new)
            if is_at_end or self.direction * (t - step.end) >= 0:
                break
        return None

    def _close(self, run: Stepper, t: float, y: Value, crossing: Crossing | None) -> Any:
        """A step is more accurate than its polynomial, and can be aimed at a switch in time."""
        switches = crossing.switches if crossing and not self._is_settling else []
        if run.error < _WORTH_AIMING or not switches or any(STATE in s.reads for s in switches):
            self.history.close(run.count, y, t)
            return crossing
        assert crossing is not None
        self.history.step_again(self._aiming, run.count, t)
        y = None if crossing.after is None else self.history.last
        return crossing._replace(before=y, after=y)

    def _note_events(self, old: Values, new: Values, occurrence: Occurrence) -> None:
        """As in SciPy, a function that starts at zero counts when it leaves."""
        for k, (event, a, b) in enumerate(zip(self.problem.events, old, new)):
            has_crossed = (a < b or a > b) and (a != 0 or not self.occurrences[k])
            if has_crossed and event.direction * (b - a) >= 0:
                self.occurrences[k].append(occurrence._replace(number=k))
                if len(self.occurrences[k]) >= event.terminal and self.terminal is None:
                    self.terminal = k

    def _crossing(self, crossing: Crossing) -> Crossing:
        reads = frozenset().union(*[switch.reads for switch in crossing.switches])
        if reads and STATE not in reads:
            self.f.new_paths = 0
        return (
            crossing if reads - {0} else crossing._replace(before=None, after=None, velocity=None)
        )

    def _check_progress(self, crossing: Crossing | None, h: float) -> None:
        if crossing is None:
            return
        self._crossings += 1
        if self._crossings < _PATIENCE + 2 * sum(map(np.size, crossing.modes)):
            return
        covered, self._mark, self._crossings = abs(self.end - self._mark), self.end, 0
        self._rounds += crossing.after is not None
        if covered > _STALLED * max(abs(self.end - self.start), h) and self._rounds < _MOST_ROUNDS:
            return
        old, new, y = crossing.old, crossing.new, self.history.last
        switches = crossing.switches or old.form.switches
        nodes = {switch.node.origin for switch in switches} - set(old.form.guarded)
        jump = abs(new.slope(self.end, y) - old.slope(self.end, y))
        if nodes and np.all(jump * h <= 1e-3 * (self.problem.atol + self.problem.rtol * abs(y))):
            raise _Restless(nodes)
        raise SolveError(
            f"Near t = {self.end:.6g} the solution slides along a switch of the right-hand side, "
            f"or crosses it without end: {old.form.describe(switches)}. Smooth the switch, as "
            f"with np.tanh; give it a dead band; or stop there with a terminal event."
        )

    # For derivatives

    @cached_property
    def _ends(self) -> Value:
        return self.direction * np.array([leg.nodes[-1] for leg in self.history.legs])

    def step_at(self, t: float, is_before: bool) -> tuple[Leg, float]:
        """The leg and the width of the step that has this time. At a node it is the one before,
        or else the one after."""
        side: Any = "left" if is_before else "right"
        leg = self.history.legs[self._ends[:-1].searchsorted(self.direction * t, side)]
        step = (self.direction * leg.nodes[1:-1]).searchsorted(self.direction * t, side)
        return leg, abs(leg.widths[step])

    def regime_at(self, t: float) -> Regime:
        return self.first_regime if t == self.start else self.step_at(t, True)[0].regime

    @property
    def runs_natively(self) -> bool:
        if not self.is_native:
            return False
        from tapekit.ode.native import obstacle

        return not obstacle(self.first_regime.form.slope)

    def resolved(self, order: int, varying: Mask) -> tuple[Trajectory, bool]:
        """One in which all switches are located that a derivative of this order feels, and whether
        it still passes kinks in its steps."""
        if not any(segment.regime.form.loose for segment in self.segments):
            return self, False
        if varying not in self._resolved:
            legs = self.history.backwards(self.system, self.end)
            self._resolved[varying] = roughness(legs, varying)
        if (found := self._resolved[varying]) == SMOOTH or (found != JUMPS and order == 1):
            return self, found != SMOOTH
        if None not in self._resolved:
            endless = tuple([event._replace(terminal=np.inf) for event in self.problem.events])
            self._resolved[None] = Trajectory(
                replace(self.problem, events=endless),
                self.f,
                (self.y0, (self.start, self.end), self.times[:0]),
                self.limit,
                self.policy._replace(every=True),
            )
        return self._resolved[None], False

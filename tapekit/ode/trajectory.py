"""The forward run, as replays and derivatives read it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tapekit.ir.function import memoised
from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.hidden_jumps import NOISE, hiding_nodes, refuse_hidden_jumps
from tapekit.ode.history import History, Leg
from tapekit.ode.integrator import System
from tapekit.ode.loose import roughness
from tapekit.ode.marching import IdleSwitches, March
from tapekit.ode.problem import Problem
from tapekit.ode.right_side import Regime, RightSide
from tapekit.ode.smooth import Policy
from tapekit.ode.stepping import EPSILON, Tolerance

MOST_NATIVE_BRANCHES = 32
_SPARE_BYTES = 2**28
_WORKING_STATES = 40
"""Those that a sweep back holds for a step."""


class Trajectory:
    """Integrates `f` from the `operands`: the first state, the span and the output times.

    With a `limit`, it keeps about so many states. A tape stores it as a value, so it has a shape, a
    dtype and a size in bytes.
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
            march = self._run()
        self.segments, self.first_regime, self.end = march.segments, march.first_regime, march.end
        self.occurrences, self.terminal = march.occurrences, march.terminal
        self.counts = list(map(sum, zip((0, 0, 0), *[each.counts for each in march.integrators])))
        """Of evaluations, Jacobians and factorisations."""
        monitors = [(each.regime, each.run.monitor) for each in march.integrators]
        self.unresolved_jumps = [
            (regime, x.jumps, x.jump_time) for regime, x in monitors if x and x.jump
        ]

    def _run(self) -> March:
        while True:
            self.history = History(self.start, self.y0, self.direction, self.limit, self.times)
            self.history.peak = abs(self.y0)
            try:
                return March(self.system, self.f, self.policy, self.history, self.bound)
            except IdleSwitches as error:
                self.policy = self.policy._replace(idle=self.policy.idle | error.args[0])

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
        rtol = problem.least_rtol
        return System(
            problem,
            n,
            self.direction,
            self.is_native,
            lambda _: Tolerance(n, problem.rtol, problem.atol, is_complex=problem.is_complex),
            newton=max(10 * EPSILON / rtol, min(0.03, rtol**0.5)),
            room=_SPARE_BYTES if self.limit is None else 0,
        )

    def at(self, times: Value) -> Value:
        history = self.history
        if np.array_equal(times, history.times[: history.reached]):
            return history.samples[: history.reached]
        with np.errstate(all="ignore"):
            return history.at(times, self.system)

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

    @memoised
    def _refuse_hidden_jumps(self) -> None:
        forms = {segment.regime.form for segment in self.segments}
        if any(hiding_nodes(form.closure.graph) for form in forms):
            with np.errstate(all="ignore"):
                error = self.problem.atol + np.maximum(self.problem.rtol, NOISE) * self.history.peak
                legs = self.history.backwards(self.system, self.end)
                refuse_hidden_jumps(legs, error / self.duration + np.finfo(float).tiny)

    def resolved(self, order: int, varying: Mask) -> tuple[Trajectory, bool]:
        """A trajectory in which every switch is located that a derivative of this order depends on.

        It also returns whether most steps still pass over kinks.
        """
        self._refuse_hidden_jumps()
        if not any(segment.regime.form.loose for segment in self.segments):
            return self, False
        many = len(self.nodes) // 2
        if varying not in self._resolved:
            legs = self.history.backwards(self.system, self.end)
            self._resolved[varying] = roughness(legs, varying, many)
        if not (kinks := self._resolved[varying]) or (kinks < np.inf and order == 1):
            return self, kinks > many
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

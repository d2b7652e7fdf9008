"""Whether a step is short enough for a derivative.

The steps were chosen for the solution. At a state of rest they are arbitrarily long. An explicit
method lets rounding errors grow until they reach its tolerance, and would let an adjoint grow as
much. So each sweep estimates its own error.

A NaN passes every test: no step is short enough for it, and the result shows it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from tapekit.ode.methods import NullRules
from tapekit.ode.right_side import Shares
from tapekit.ode.steps import Pulled, Pushed, Step, mix
from tapekit.ode.switches import may_switch
from tapekit.ode.trajectory import Trajectory
from tapekit.ops.base import Active, Value, Values

_NOISE = 1e-10
"""A derivative this far below its natural size may be all rounding errors, which have no order."""
_STRICT, _LENIENT = 1.5, 4.0
"""How much longer a derivative's steps may be than those of a solution that varies as fast.

The estimates are pessimistic. So they are taken strictly only where nothing else holds the error
down: at rest, in an explicit method's modes that are faster than the solution, and where a kink
may make the error as large as its estimate.
"""
_UNCHECKED = 3
"""Steps in a row, where a check costs another adjoint step and the size was just found good."""


def norm(x: Value) -> Value:
    """One for each member of a batch."""
    return np.sqrt(np.vecdot(x, x).real)


def _norm_over_rules(errors: Value) -> Value:
    return np.sqrt(np.vecdot(errors, errors).real.sum(0))


class Judge:
    """Of one sweep. `index` says which step of the trajectory a step is, or is a part of."""

    def __init__(self, trajectory: Trajectory, ts: Values, active: Active) -> None:
        self.trajectory, self.ts, self.active = trajectory, ts, active
        self._unchecked, self._good_size = 0, 0.0
        graphs = [branch.function.graph for branch in trajectory.f.branches]
        self._has_kinks = any(may_switch(op) for graph in graphs for op in graph.ops if op)

    @cached_property
    def _parameter_sizes(self) -> dict[int, float]:
        """Of those that vary. One that is zero has no natural size, and counts as infinite."""
        varying = self.active or [t is not None for t in self.ts]
        pairs = enumerate(zip(self.trajectory.f.parameters, varying))
        return {i: float(norm(np.ravel(p))) or np.inf for i, (p, on) in pairs if on}

    @cached_property
    def _relative_direction(self) -> Value:
        total = 0.0
        for i, t in enumerate(self.ts):
            if t is not None:
                batch = t.shape[: t.ndim - self.trajectory.f.parameters[i].ndim]
                total = total + norm(t.reshape(*batch, -1)) / self._parameter_sizes[i]
        return total

    def second_order_floor(self, first_size: Value, y: Value, dy: Value) -> Value:
        """A second-order adjoint that is smaller than this needs no relative accuracy."""
        return 1e-3 * first_size * (self._relative_direction + norm(dy) / (norm(y) or np.inf))

    def _smooths(self, index: int, step: Step) -> bool:
        """At rest nothing shows whether what a long step damps would decay or oscillate."""
        return step.method.is_implicit and index >= self.trajectory.resting

    def _tolerance(self, index: int, step: Step, rules: NullRules, leniency: float) -> float:
        if index < self.trajectory.resting:
            return step.method.tolerance(rules, self.trajectory.rtol, _STRICT)
        leniency = _STRICT if self._has_kinks else leniency
        return step.method.tolerance(rules, self.trajectory.accuracy, leniency)

    def _is_small(
        self,
        index: int,
        step: Step,
        rules: NullRules,
        errors: Value,
        size: Value,
        noise: Value,
        by_jacobian: Callable[[Value], Value],
    ) -> bool:
        error = _norm_over_rules(errors) - noise
        strict, lenient = (self._tolerance(index, step, rules, x) for x in (_STRICT, _LENIENT))
        if (error > lenient * size).any():
            return False
        is_doubtful = error > strict * size
        if step.method.is_implicit or not is_doubtful.any():
            return True
        # Twice, since the modes of a wave come in pairs that trade their sizes.
        twice = step.h**2 * norm(by_jacobian(by_jacobian(errors[0])))
        return not (is_doubtful & (twice > strict ** (2 / rules.order) * norm(errors[0]))).any()

    def accepts_tangent(self, index: int, step: Step, dy: Value, pushed: Pushed) -> bool:
        rules, stage = step.method.of_tangent, step.stages[0]
        errors = mix(rules.weights, pushed.slopes[: len(step.method.b)])
        if self._smooths(index, step):
            errors = step.smoothed(errors, False)
        # The first slopes stand in for the end, which an unstable step would make large.
        size = norm(dy) + np.minimum(norm(pushed.ends[-1]), norm(pushed.slopes[:2]).max(0))
        noise = _NOISE * norm(step.y) * self._relative_direction
        return self._is_small(
            index, step, rules, errors, size, noise, lambda x: stage.push(x, None)
        )

    def accepts_adjoint(
        self, index: int, step: Step, seeds: Value, pulled: Pulled, size: Value, so_far: Shares
    ) -> bool:
        """`size` is that of the seeds, and `so_far` has those of the parameters' shares."""
        smooths, is_at_end = self._smooths(index, step), len(seeds) == 1
        if not (is_at_end and self._is_resolved(index, step, pulled, size, so_far)):
            if is_at_end and not smooths:
                return False
            self._unchecked += 1
            if (
                not smooths
                and self._unchecked <= _UNCHECKED
                and abs(step.h) <= 1.3 * self._good_size
            ):
                return True
            # The estimate holds for seeds at the end, so those inside are moved there.
            moved = step.smoothed(seeds.sum(0), True) if smooths else seeds.sum(0)
            if not self._is_resolved(
                index, step, step.pull(moved[None], self.active), size, so_far
            ):
                return False
        self._unchecked, self._good_size = 0, abs(step.h)
        return True

    def _is_resolved(
        self, index: int, step: Step, pulled: Pulled, size: Value, so_far: Shares
    ) -> bool:
        rules, count, stage = step.method.of_adjoint, len(step.method.b), step.stages[0]
        tolerance = self._tolerance(index, step, rules, _LENIENT)
        for i, parts in pulled.shares.items():
            errors = mix(rules.weights, parts[:count].reshape(count, *size.shape, -1))
            noise = _NOISE * size * (norm(step.y) / self._parameter_sizes[i] + abs(step.h) / 100)
            if (_norm_over_rules(errors) > tolerance * so_far[i] + noise).any():
                return False
        errors = mix(rules.weights, pulled.parts[:count])
        return self._is_small(index, step, rules, errors, size, 0, lambda x: stage.pull(x, None)[0])

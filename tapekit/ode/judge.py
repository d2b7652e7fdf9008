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

from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.methods import NullRules
from tapekit.ode.right_side import Shares
from tapekit.ode.steps import Bend, Pulled, Pushed, Step, mix
from tapekit.ode.switches import may_switch
from tapekit.ode.trajectory import Trajectory
from tapekit.ops.base import batch_of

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


def _knows_time(trajectory: Trajectory) -> bool:
    """Whether the right-hand side reads `t`, or the state has a clock in it."""
    if any(f.graph.wiring.consumers[f.inputs[0]] for f, _ in trajectory.f.branches):
        return True
    start, y0 = trajectory.nodes[0], trajectory.snapshots.states[0]
    steady = (trajectory.nodes[-1] - start) * trajectory.f.at(start, y0).value
    return bool(np.any(abs(trajectory.last - y0 - steady) < _NOISE * abs(steady)))


class Judge:
    """Of one sweep. `index` says which step of the trajectory a step is, or is a part of."""

    def __init__(self, trajectory: Trajectory, ts: Values, active: Mask) -> None:
        self.trajectory, self.ts, self.active = trajectory, ts, active
        self._unchecked, self._good_size = 0, 0.0
        self._has_kinks = any(
            may_switch(f.graph.op(node))
            for f, _ in trajectory.f.branches
            for node in f.graph.wiring.downstream(f.inputs[1:2])
        )
        """Switches in time alone are at the ends of steps."""
        self._duration = trajectory.duration
        self._has_shape = bool(trajectory.methods) and _knows_time(trajectory)
        """Whether a control may have a shape in time, of which the solution need show nothing."""

    @cached_property
    def _parameter_sizes(self) -> dict[int, float]:
        """Of those that vary. One that is zero has no natural size, and counts as infinite."""
        varying = self.active or [t is not None for t in self.ts]
        pairs = enumerate(zip(self.trajectory.f.parameters, varying))
        sizes = {i: float(norm(np.ravel(p))) or np.inf for i, (p, on) in pairs if on}
        # Nor has one that is nearly zero, as the higher coefficients of a flat spline are.
        return {i: max(size, 1 / self._duration) for i, size in sizes.items()}

    @cached_property
    def _directions(self) -> dict[int, Value]:
        """The size of each parameter's tangent."""
        pairs = enumerate(zip(self.ts, self.trajectory.f.parameters))
        return {
            i: norm(t.reshape(*batch_of(t, p.shape), -1)) for i, (t, p) in pairs if t is not None
        }

    @cached_property
    def _relative_direction(self) -> Value:
        return sum(size / self._parameter_sizes[i] for i, size in self._directions.items())

    def second_order_floor(self, first_size: Value, y: Value, dy: Value) -> Value:
        """A second-order adjoint that is smaller than this needs no relative accuracy."""
        return 1e-3 * first_size * (self._relative_direction + norm(dy) / (norm(y) or np.inf))

    def _smooths(self, index: int, step: Step) -> bool:
        """At rest nothing shows whether what a long step damps would decay or oscillate."""
        return step.method.is_implicit and index >= self.trajectory.resting

    def _largest_z(self, index: int, step: Step, leniency: float) -> float:
        is_resting = index < self.trajectory.resting
        rtol = self.trajectory.rtol if is_resting else self.trajectory.accuracy
        if self._has_shape:
            # Radau's order is two above that of its estimate.
            is_pessimistic = step.method.is_implicit and not self._has_kinks
            z = step.method.largest_z(rtol, 2.5 if is_pessimistic else 1.0)
            return min(z, step.method.reach / _STRICT)
        return step.method.largest_z(rtol, _STRICT if is_resting or self._has_kinks else leniency)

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
        error = _norm_over_rules(errors) - rules.gain * noise
        strict, lenient = (
            self._largest_z(index, step, x) ** rules.order for x in (_STRICT, _LENIENT)
        )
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
        if self._has_shape:  # Far from a pulse, or at a zero of its shape, all may be rounding.
            noise = noise + _NOISE * self._duration / 1000 * sum(self._directions.values())
        return self._is_small(
            index, step, rules, errors, size, noise, lambda x: stage.push(x, None)
        )

    def accepts_adjoint(
        self,
        index: int,
        step: Step,
        seeds: Value,
        pulled: Pulled,
        size: Value,
        so_far: Shares,
        bend: Bend | None,
    ) -> bool:
        """`size` is that of the seeds, and `so_far` has those of the parameters' shares."""
        if not self._accepts_seeds(index, step, seeds, pulled, size, so_far):
            return False
        if not self._has_shape or step.method.sees_quadrature:
            return True
        # The adjoint multiplies what the stages give. An exponential as fast stands in for it.
        rate = norm(pulled.parts.sum(0)) / np.maximum(size, np.finfo(float).tiny)
        growth = np.exp(np.multiply.outer(0.5 - step.method.c, np.minimum(rate, step.method.reach)))
        along = growth[: len(step.method.b), ..., None]
        found = step.integrands(along * seeds.sum(0), self.active, bend)
        return self._is_resolved(index, step, step.method.of_tangent, found, size, so_far)

    def _accepts_seeds(
        self, index: int, step: Step, seeds: Value, pulled: Pulled, size: Value, so_far: Shares
    ) -> bool:
        smooths, is_at_end = self._smooths(index, step), len(seeds) == 1
        rules = step.method.of_adjoint
        if not (is_at_end and self._is_resolved(index, step, rules, pulled, size, so_far)):
            if is_at_end and not smooths:
                return False
            self._unchecked += 1
            if (
                not (smooths or self._has_shape)
                and self._unchecked <= _UNCHECKED
                and abs(step.h) <= 1.3 * self._good_size
            ):
                return True
            # The estimate holds for seeds at the end, so those inside are moved there.
            moved = step.smoothed(seeds.sum(0), True) if smooths else seeds.sum(0)
            pulled = step.pull(moved[None], self.active)
            if not self._is_resolved(index, step, rules, pulled, size, so_far):
                return False
        self._unchecked, self._good_size = 0, abs(step.h)
        return True

    def _is_resolved(
        self, index: int, step: Step, rules: NullRules, pulled: Pulled, size: Value, so_far: Shares
    ) -> bool:
        count, stage = len(step.method.b), step.stages[0]
        z = self._largest_z(index, step, _LENIENT)
        is_local = self._has_shape and (
            step.method.sees_quadrature or rules is step.method.of_tangent
        )
        for i, parts in pulled.shares.items():
            parts = parts[:count].reshape(count, *size.shape, -1)
            noise = _NOISE * size * (norm(step.y) / self._parameter_sizes[i] + abs(step.h) / 100)
            allowed = so_far.get(i, 0.0)
            if is_local:
                # Each entry of a control may have only a few steps, or their shares may cancel.
                own = norm(parts).sum(0) if step.method.sees_quadrature else norm(parts).max(0)
                allowed = (own + allowed * abs(step.h) / self._duration) / z
            if (
                _norm_over_rules(mix(rules.weights, parts))
                > z**rules.order * allowed + rules.gain * noise
            ).any():
                return False
        errors = mix(rules.weights, pulled.parts[:count])
        return self._is_small(index, step, rules, errors, size, 0, lambda x: stage.pull(x, None)[0])

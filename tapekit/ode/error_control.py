"""Whether a step is short enough for a derivative.

The steps were chosen for the solution. At a state of rest they are arbitrarily long. An explicit
method lets rounding errors grow until they reach its tolerance, and would let a cotangent grow as
much. So each sweep estimates its own error.

A NaN passes every test: no step is short enough for it, and the result shows it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from tapekit.ir.types import Mask, Value
from tapekit.ode.methods import Method, NullRules
from tapekit.ode.step_ops import mix
from tapekit.ode.steps import Contributions, Cotangent, Derivatives, Jet, Step, Tangent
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
"""Steps in a row, where a check costs another VJP and the size was just found good."""
_SECOND_FLOOR, _HIGHER_FLOOR = 1e-3, 1e-7
"""Beside the size that the lower orders suggest for a derivative of that order."""


class Scales(NamedTuple):
    """What the error of one component of a step's cotangent is measured against."""

    seeds: Value
    """The cotangents of the outputs inside the step, and of its end."""
    size: Value
    by_stage: Value
    """What the stages add to the cotangent of the state."""
    so_far: Contributions
    """The sizes of the contributions to the parameters."""


def norm(x: Value) -> Value:
    """One for each member of a batch."""
    return np.sqrt(np.vecdot(x, x).real)


def _norm_over_rules(errors: Value) -> Value:
    return np.sqrt(np.vecdot(errors, errors).real.sum(0))


def _bits(component: int) -> list[int]:
    return [d for d in range(component.bit_length()) if component >> d & 1]


def _knows_time(trajectory: Trajectory) -> bool:
    """Whether the right-hand side reads `t`, or the state has a clock in it."""
    if any(f.graph.wiring.consumers[f.inputs[0]] for f, _ in trajectory.f.branches):
        return True
    start, y0 = trajectory.nodes[0], trajectory.snapshots.states[0]
    steady = (trajectory.nodes[-1] - start) * trajectory.f.at(start, y0).value
    return bool(np.any(abs(trajectory.last - y0 - steady) < _NOISE * abs(steady)))


class ErrorControl:
    """Of one sweep. `index` says which step of the trajectory a step is, or is a part of."""

    def __init__(self, trajectory: Trajectory, derivatives: Derivatives, varying: Mask) -> None:
        self.trajectory, self.derivatives, self.varying = trajectory, derivatives, varying
        self._limits: dict[tuple[Method, bool], tuple[float, float]] = {}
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
        pairs = enumerate(zip(self.trajectory.f.parameters, self.varying))
        sizes = {i: float(norm(np.ravel(p))) or np.inf for i, (p, on) in pairs if on}
        # Nor has one that is nearly zero, as the higher coefficients of a flat spline are.
        return {i: max(size, 1 / self._duration) for i, size in sizes.items()}

    @cached_property
    def _directions(self) -> list[tuple[Value, Value]]:
        """The size of each in the parameters, and the same beside their own sizes."""
        found = []
        for ts in self.derivatives.directions:
            pairs = enumerate(zip(ts, self.trajectory.f.parameters))
            sizes = {
                i: norm(t.reshape(*batch_of(t, p.shape), -1))
                for i, (t, p) in pairs
                if t is not None
            }
            relative = sum(size / self._parameter_sizes[i] for i, size in sizes.items())
            found.append((sum(sizes.values()), relative))
        return found

    def _floor(self, y: Jet, component: int, lower: Sequence[Value]) -> Value:
        """A component that is smaller needs no relative accuracy. `lower` are the others' sizes."""

        def growth(directions: int, unit: Value) -> Value:
            """What these would multiply a size by, in a state of the size `unit`."""
            return prod(self._directions[d][1] + norm(y[1 << d]) / unit for d in _bits(directions))

        if component.bit_count() == 1:
            return _SECOND_FLOOR * lower[0] * growth(component, norm(y[0]) or np.inf)
        unit = norm(y[0]) if np.any(abs(y[0]) > self.trajectory.atol) else 1.0
        parts = [part for part in range(component) if part & component == part]
        return _HIGHER_FLOOR * sum(lower[part] * growth(component - part, unit) for part in parts)

    def _smoothed(self, index: int, step: Step, x: Value, transposed: bool) -> Value:
        """At rest nothing shows whether what a long step damps would decay or oscillate."""
        if step.iteration is None or index < self.trajectory.resting:
            return x
        return step.iteration.smoothed(x, step.h, transposed)

    def _largest_z(self, index: int, step: Step) -> tuple[float, float]:
        """A strict limit, and a lenient one."""
        method, is_resting = key = step.method, index < self.trajectory.resting
        if key not in self._limits:
            rtol = self.trajectory.rtol if is_resting else self.trajectory.accuracy
            strict = lenient = method.largest_z(rtol, _STRICT)
            if self._has_shape:
                # Radau's order is two above that of its estimate.
                z = method.largest_z(rtol, 2.5 if method.is_implicit and not self._has_kinks else 1)
                strict = lenient = min(z, method.reach / _STRICT)
            elif not (is_resting or self._has_kinks):
                lenient = method.largest_z(rtol, _LENIENT)
            self._limits[key] = strict, lenient
        return self._limits[key]

    def _is_small(
        self,
        index: int,
        step: Step,
        rules: NullRules,
        errors: Value,
        size: Value,
        noise: Value,
        transposed: bool,
    ) -> bool:
        error = _norm_over_rules(errors) - rules.gain * noise
        strict, lenient = self._largest_z(index, step)
        is_doubtful = error > strict**rules.order * size
        if not is_doubtful.any():
            return True
        if (error > lenient**rules.order * size).any():
            return False
        if step.method.is_implicit:
            return True
        # Twice, since the modes of a wave come in pairs that trade their sizes.
        times = step.stages[0].times_jacobian
        twice = step.h**2 * norm(times(times(errors[0], transposed), transposed))
        return not (is_doubtful & (twice > strict**2 * norm(errors[0]))).any()

    def accepts_tangent(
        self, index: int, step: Step, y: Jet, component: int, tangent: Tangent
    ) -> bool:
        rules, (ends, slopes) = step.method.of_tangent, tangent
        errors = mix(step.h * rules.weights, slopes[: len(step.method.b)])
        errors = self._smoothed(index, step, errors, False)
        # The first slopes stand in for the end, which an unstable step would make large.
        size = norm(y[component]) + np.minimum(
            norm(ends[-1]), abs(step.h) * norm(slopes[:2]).max(0)
        )
        if component.bit_count() > 1:
            size = np.maximum(size, self._floor(y, component, list(map(norm, y))))
        own = [self._directions[d] for d in _bits(component)]
        absolute, relative = map(prod, zip(*own))
        noise = _NOISE * norm(step.y) * relative
        if self._has_shape:  # Far from a pulse, or at a zero of its shape, all may be rounding.
            noise = noise + _NOISE * self._duration / 1000 * absolute
        return self._is_small(index, step, rules, errors, size, noise, False)

    def scales(
        self, y: Jet, seeds: Value, found: Cotangent, so_far: Contributions, lower: list[Scales]
    ) -> Scales:
        """Those of the component after the `lower` ones."""
        size = norm(seeds).max(0)
        if lower:
            size = np.maximum(size, self._floor(y, len(lower), [each.size for each in lower]))
        return Scales(seeds, size, found.state, so_far)

    def accepts_cotangent(self, index: int, step: Step, found: Cotangent, scales: Scales) -> bool:
        smooths = step.method.is_implicit and index >= self.trajectory.resting
        rules, is_at_end = step.method.of_cotangent, len(scales.seeds) == 1
        if not (is_at_end and self._is_resolved(index, step, rules, found, scales)):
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
            moved = self._smoothed(index, step, scales.seeds.sum(0), True)
            (found,) = self.derivatives.of_step(step.to_end(), [step.y], [moved[None]])
            if not self._is_resolved(index, step, rules, found, scales):
                return False
        self._unchecked, self._good_size = 0, abs(step.h)
        return True

    def accepts_quadrature(
        self, index: int, step: Step, y: Jet, tangents: list[Tangent], scales: list[Scales]
    ) -> bool:
        """Looks at what each stage with a weight hands on from a seed of its own."""
        method = step.method
        if not self._has_shape or method.sees_quadrature:
            return True
        used, seeds = np.flatnonzero(method.b).tolist(), []
        for each in scales:
            # The cotangent multiplies what the stages give. An exponential as fast stands in.
            rate = norm(each.by_stage.sum(0)) / np.maximum(each.size, np.finfo(float).tiny)
            growth = np.exp(np.multiply.outer(0.5 - method.c[used], np.minimum(rate, method.reach)))
            seeds.append(step.h * growth[..., None] * each.seeds.sum(0))
        a = step.h * method.a[used, : len(step.stages)]
        states = [dy + mix(a, tangent.slopes) for dy, tangent in zip(y[1:], tangents)]
        found = self.derivatives.of_stages(
            [step.stages[i] for i in used], [[step.y] * len(used), *states], seeds
        )
        return all(
            self._is_resolved(index, step, method.of_quadrature, *pair)
            for pair in zip(found, scales)
        )

    def _is_resolved(
        self, index: int, step: Step, rules: NullRules, found: Cotangent, scales: Scales
    ) -> bool:
        method, size, count = step.method, scales.size, rules.weights.shape[1]
        z = self._largest_z(index, step)[1]
        is_local = self._has_shape and (method.sees_quadrature or rules is method.of_quadrature)
        for i, parts in found.parameters.items():
            parts = parts[:count].reshape(count, *size.shape, -1)
            noise = _NOISE * size * (norm(step.y) / self._parameter_sizes[i] + abs(step.h) / 100)
            allowed = scales.so_far.get(i, 0.0)
            if is_local:
                # Each entry of a control may have only a few steps, or their terms may cancel.
                own = norm(parts).sum(0) if method.sees_quadrature else norm(parts).max(0)
                allowed = (own + allowed * abs(step.h) / self._duration) / z
            if (
                _norm_over_rules(mix(rules.weights, parts))
                > z**rules.order * allowed + rules.gain * noise
            ).any():
                return False
        errors = mix(rules.weights, found.state[:count])
        return self._is_small(index, step, rules, errors, size, 0, True)

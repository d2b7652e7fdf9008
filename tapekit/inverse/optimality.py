"""The conditions that hold at a minimum, and solves with their Jacobian, the KKT matrix.

Bounds and constraints are numbered together: first the entries of the controls, and then those of
the constraints. The *side* of each is 1 if it is held at its upper limit, -1 if at its lower, and
else 0. Its multiplier has the sign of its side.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.linalg import norm

from tapekit.inverse.conjugate import TIED_PEAKS, ConjugateDirections, refusal
from tapekit.inverse.problem import Problem
from tapekit.ir.types import Value
from tapekit.sweeps.jacobians.dense import spans

_NEAR = 1e-3
"""Relative to the size of the controls: how far a result may lie from the exact minimum."""
_SETTLED, _NOISE = 1e-7, 1e-5
"""After a Newton step of the first length, the next is at rounding level. Steps below the second
that no longer shrink come from the model's own tolerances."""
_ROUNDS = 12
_ACCURACY = 1e-11


def refined(problem: Problem, scale: float, x: Value) -> Minimum:
    """The exact minimum beside an optimiser's result `x`, by Newton's method on an active set."""
    y = problem.metric.whiten(x)
    length = max(float(norm(y)), float(norm(problem.start))) or 1.0
    here, before, is_settled = Minimum(problem, scale, y, None, length), np.inf, False
    for _ in range(_ROUNDS):
        if np.array_equal(sides := here.next_sides(), here.sides):
            if is_settled:
                return here
            sides = here.sides_after(step := here.newton_step())
        if not np.array_equal(sides, here.sides):
            here, before, is_settled = Minimum(problem, scale, here.y, sides, length), np.inf, False
            continue
        if norm(here.y + step - y) > _NEAR * length:
            raise refusal(
                "minimize stopped too far from the minimum, or there is a kink. Leave out tol and "
                "the other tolerances, and make the objective smooth, as np.sqrt(x**2 + 1e-6) does "
                f"for abs(x). {TIED_PEAKS}"
            )
        distance = float(norm(step)) / length
        is_stalled = distance >= 0.9 * before and (distance <= _NOISE or norm(step) <= 1e-14)
        is_settled, before = distance <= _SETTLED or bool(is_stalled), distance
        here = Minimum(problem, scale, here.y + step, sides, length) if distance else here
    raise refusal(
        "the objective is not quadratic around it, as at a kink or where its Hessian is singular. "
        f"Add a small quadratic term to the objective. {TIED_PEAKS}"
    )


class Minimum:
    """A point `y` of a problem, with these `sides` held. `length` is the size of the controls.

    Without sides, those that lie at `y` are held. It moves the problem's functions as it needs.
    """

    def __init__(
        self, problem: Problem, scale: float, y: Value, sides: Value | None, length: float
    ) -> None:
        self.problem, self.scale, self.length, self._size = problem, scale, length, y.size
        constraints = problem.constraints
        self._spans = spans([y.shape, *(c.lower.shape for c in constraints)])[1:]
        self._lower = np.concatenate([problem.lower, *(c.lower for c in constraints)])
        self._upper = np.concatenate([problem.upper, *(c.upper for c in constraints)])
        self.y, self.sides = y, self._sides_at(y) if sides is None else sides
        self._free = self.sides[: y.size] == 0
        self.y = np.where(self._free, y, self._limits[: y.size])
        self._held = y.size + np.flatnonzero(self.sides[y.size :])
        self._hessian = ConjugateDirections(self._reduced_hessian, y.size)
        self._is_regular = False

    @property
    def x(self) -> Value:
        """The controls. Those at a bound are exactly on it."""
        sides, box = self.sides[: self._size], self.problem.box
        return np.select([sides < 0, sides > 0], box, self.problem.controls(self.y))

    @property
    def _limits(self) -> Value:
        return np.where(self.sides > 0, self._upper, self._lower)

    def _values(self, y: Value) -> Value:
        problem = self.problem
        return np.concatenate([y, *(problem.value(c.function, y) for c in problem.constraints)])

    def _units(self, y: Value) -> Value:
        """How much each entry of `_values` changes over a step of the controls' size."""
        problem = self.problem
        slopes = [problem.slopes(c, y) for c in problem.constraints]
        return self.length * np.concatenate([np.ones(y.size), *slopes])

    def _sides_at(self, y: Value) -> Value:
        values, margin = self._values(y), 1e-7 * self._units(y)
        return np.select([values >= self._upper - margin, values <= self._lower + margin], [1, -1])

    def next_sides(self) -> Value:
        """Without those that pull the wrong way."""
        stays = (self.sides * self._multipliers > 0) | (self._lower == self._upper)
        return self.sides * stays

    def sides_after(self, step: Value) -> Value:
        """With those nearby that `step` would cross. An interior-point method stops before them."""
        problem, values, units = self.problem, self._values(self.y), self._units(self.y)
        changes = (problem.tangent(c.function, self.y, step) for c in problem.constraints)
        after = values + np.concatenate([step, *changes])
        above = (after > self._upper + 1e-12 * units) & (values > self._upper - _NEAR * units)
        below = (after < self._lower - 1e-12 * units) & (values < self._lower + _NEAR * units)
        return np.select([self.sides != 0, above, below], [self.sides, 1, -1])

    def _gradient_at(self, y: Value, multipliers: Value) -> Value:
        """That of the objective and of the constraints, without the bounds."""
        problem = self.problem
        gradient = self.scale * problem.gradient(problem.objective, y)
        for constraint, span in zip(problem.constraints, self._spans):
            if multipliers[span].any():
                gradient = gradient + problem.gradient(constraint.function, y, multipliers[span])
        return gradient

    @cached_property
    def _gradient(self) -> Value:
        return self._gradient_at(self.y, np.zeros(self.sides.shape))

    @cached_property
    def _normals(self) -> Value:
        """The gradient of each held entry of a constraint, as a row."""
        rows = [
            self.problem.gradient(c.function, self.y, np.eye(1, c.lower.size, entry)[0])
            for c, span in zip(self.problem.constraints, self._spans)
            for entry in np.flatnonzero(self.sides[span]).tolist()
        ]
        return np.reshape(rows, (len(rows), self._size))

    @cached_property
    def _inverse(self) -> Value:
        """The shortest step of the free entries that changes each held constraint by one."""
        units = norm(self._normals, axis=1, keepdims=True)
        units[units == 0] = 1.0
        return np.linalg.pinv(self._normals * self._free / units, 1e-10) / units.T

    def _balance(self, force: Value) -> Value:
        """The multipliers that come nearest to exerting `force`."""
        multipliers = np.zeros(self.sides.shape)
        multipliers[self._held] = weights = force @ self._inverse
        multipliers[: self._size] = np.where(self._free, 0.0, force - weights @ self._normals)
        return multipliers

    @cached_property
    def _multipliers(self) -> Value:
        return self._balance(-self._gradient)

    def unknowns(self) -> Value:
        """The controls and then all multipliers. None of a side that is held is exactly zero."""
        multipliers = self._uncoloured(self._multipliers)
        tiny = np.finfo(float).tiny * self.sides
        return np.concatenate([self.x, np.where(multipliers == 0, tiny, multipliers)])

    def _uncoloured(self, multipliers: Value) -> Value:
        """Those of the bounds, as forces on the controls. The metric is diagonal if any is held."""
        bounds, others = np.split(multipliers, [self._size])
        return np.concatenate([self.problem.metric.whiten(bounds), others])

    def _hessian_action(self, direction: Value) -> Value:
        problem, y = self.problem, self.y
        if not direction.any():
            return direction
        action = self.scale * problem.hessian(problem.objective, y, direction)
        for constraint, span in zip(problem.constraints, self._spans):
            if (weights := self._multipliers[span]).any():
                action = action + problem.hessian(constraint.function, y, direction, weights)
        return action

    def _along(self, vector: Value) -> Value:
        """Its part that moves nothing that is held."""
        vector = vector * self._free
        return vector - self._inverse @ (self._normals @ vector)

    def _reduced_hessian(self, direction: Value) -> Value:
        return self._along(self._hessian_action(direction))

    def _step(self, force: Value, shifts: Value, accuracy: float) -> Value:
        """The move of the minimum, if `force` pulls it and the held limits move by `shifts`."""
        step = np.where(self._free, 0.0, shifts[: self._size])
        step = step + self._inverse @ (shifts[self._held] - self._normals @ step)
        load = force - self._hessian_action(step)
        return step + self._hessian.solve(load, self._along, accuracy)

    def newton_step(self) -> Value:
        shifts = np.where(self.sides == 0, 0.0, self._limits - self._values(self.y))
        force = -self._gradient - self._multipliers[self._held] @ self._normals
        return self._step(force, shifts, 1e-4)

    def solve(self, load: Value) -> Value:
        """With the Jacobian of the optimality conditions by `unknowns`, which is symmetric."""
        force, bounds, others = np.split(load, [self._size, 2 * self._size])
        metric, held = self.problem.metric, len(self._held)
        units = norm(self._normals, axis=1, keepdims=True) + np.finfo(float).tiny
        if not np.allclose(
            self._normals / units @ (self._inverse * units.T), np.eye(held), 0, 1e-6
        ):
            raise refusal(
                "the bounds and constraints that hold there depend on each other. Leave out those "
                "that follow from the rest."
            )
        force, shifts = metric.whiten_gradient(force), np.append(metric.whiten(bounds), others)
        step = self._step(force, shifts, _ACCURACY)
        rest = force - self._hessian_action(step) if self.sides.any() else force
        return np.concatenate([metric.colour(step), self._uncoloured(self._balance(rest))])

    def _random_direction(self) -> Value:
        return self._along(np.random.default_rng(0).standard_normal(self._size))

    def check_regular(self) -> None:
        """Raise unless the minimum is isolated. A load need not feel a flat direction."""
        if not self._is_regular:
            self._hessian.solve(self._random_direction(), self._along, 1e-6)
            self._is_regular = True

    def check_smooth(self) -> None:
        """Raise if the gradient jumps here, as it does exactly on a kink, where it can be zero."""
        if (size := norm(direction := self._random_direction())) < 1e-8:
            return
        direction, multipliers = direction / size, self._multipliers
        slope, first = (
            norm(self._reduced_hessian(direction)),
            self._gradient_at(self.y, multipliers),
        )
        for length in dict.fromkeys([1e-5 * self.length, 1e-5 * max(self.length, 1.0)]):
            there = self.problem.clipped(self.y + length * direction)
            if (
                norm(self._along(self._gradient_at(there, multipliers) - first))
                <= 10 * slope * length
            ):
                return
        raise refusal(
            "the objective has a kink there, or no curvature. Make it smooth, as "
            f"np.sqrt(x**2 + 1e-6) does for abs(x), or add a small quadratic term. {TIED_PEAKS}"
        )

"""Constraints for the methods that take none: a sequence of augmented Lagrangians.

It needs one adjoint sweep for all entries of a constraint, and no matrix, so it suits fields.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.inverse.descent import EXHAUSTED, Descent, Iterate, Merit, Outcome
from tapekit.inverse.methods import Method
from tapekit.inverse.problem import Problem
from tapekit.ir.types import Value

_ROUNDS = 40


class Lagrangian(Merit):
    def __init__(self, problem: Problem, scale: float) -> None:
        super().__init__(problem, scale)
        y, constraints = problem.start, problem.constraints
        self.force = float(np.linalg.norm(super().__call__(y)[1])) or 1.0
        """The size of the objective's gradient."""
        self.length = float(np.linalg.norm(y)) or 1.0
        self.slopes = [problem.slopes(constraint, y) for constraint in constraints]
        self.penalties = [10 * self.force / self.length / slope**2 for slope in self.slopes]
        self.multipliers = [np.zeros(constraint.lower.size) for constraint in constraints]

    def _estimates(self, y: Value) -> list[Value]:
        """The next multipliers."""
        estimates = []
        for c, multiplier, penalty in zip(
            self.problem.constraints, self.multipliers, self.penalties
        ):
            shifted = self.problem.value(c.function, y) + multiplier / penalty
            estimates.append(penalty * (shifted - np.clip(shifted, c.lower, c.upper)))
        return estimates

    def __call__(self, y: Value) -> tuple[float, Value]:
        value, gradient = super().__call__(y)
        for c, estimate, penalty in zip(
            self.problem.constraints, self._estimates(y), self.penalties
        ):
            value += float(estimate @ (estimate / penalty)) / 2
            if estimate.any():
                gradient = gradient + self.problem.gradient(c.function, y, estimate)
        return value, gradient

    def hessian(self, y: Value, direction: Value) -> Value:
        problem, action = self.problem, super().hessian(y, direction)
        for c, estimate, penalty in zip(problem.constraints, self._estimates(y), self.penalties):
            if estimate.any():
                change = penalty * (estimate != 0) * problem.tangent(c.function, y, direction)
                action = action + problem.hessian(c.function, y, direction, estimate)
                action += problem.gradient(c.function, y, change)
        return action

    def update(self, y: Value) -> float:
        """Take the next multipliers. Gives how far `y` is from the constraints, relatively."""
        estimates = self._estimates(y)
        rows = zip(estimates, self.multipliers, self.penalties, self.slopes)
        distance = max(
            np.max(np.abs(new - old) / penalty / slope) for new, old, penalty, slope in rows
        )
        self.multipliers = estimates
        # A start near the objective's own minimum says nothing of the force that holds it back.
        force = float(np.linalg.norm(super().__call__(y)[1]))
        if force > 2 * self.force:
            self.penalties = [penalty * force / self.force for penalty in self.penalties]
            self.force = force
        return float(distance) / max(self.length, float(np.linalg.norm(y)))


def descend_with_constraints(
    merit: Lagrangian,
    method: Method,
    tolerance: float,
    options: dict[str, Any],
    report: Callable[[Iterate], None],
    done: int,
) -> Outcome:
    """`done` iterations have been used up already."""
    y, before, left = merit.problem.start, np.inf, options.get("maxiter", 15_000) - done
    for number in range(_ROUNDS):
        accuracy = max(tolerance, 0.1 ** (number + 1))
        descent = Descent(merit, y, report)
        outcome = descent.run(
            method, accuracy * merit.force, accuracy, {**options, "maxiter": left}
        )
        y, left = descent.current.y, left - descent.iterations
        distance = merit.update(y)
        if distance <= tolerance and accuracy == tolerance:
            return outcome
        if left <= 0:
            return EXHAUSTED
        if distance > max(before / 4, tolerance):
            merit.penalties = [5 * penalty for penalty in merit.penalties]
        before = distance
    return Outcome(False, "it found no point that meets the constraints")

"""Says which constraint a point fails."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tapekit.inverse.problem import Constraint, Problem
from tapekit.ir.types import Value

_ROUNDING, _SHORT = 1e-12, 1e-3
_ENTRIES = 20
"""Of a constraint's failing entries, the worst so many are each measured by their own gradient."""


class Violation(NamedTuple):
    number: int
    """The constraint's place in the user's list."""
    constraint: Constraint
    entry: int
    value: float

    @property
    def limit(self) -> float:
        _, lower, upper = self.constraint
        return float(lower[self.entry] if self.value < lower[self.entry] else upper[self.entry])

    @property
    def excess(self) -> float:
        return abs(self.value - self.limit)

    def __str__(self) -> str:
        _, lower, upper = self.constraint
        part = f"entry {self.entry} of " if lower.size > 1 else ""
        side = "at least " if self.value < self.limit else "at most "
        return (
            f"{part}constraints[{self.number}] is {self.value:.9g}, and must be "
            f"{'' if lower[self.entry] == upper[self.entry] else side}{self.limit:.9g}"
        )


def violations(problem: Problem, y: Value) -> list[Violation]:
    """The entries that miss their limits by more than rounding, each constraint's worst first."""
    found = []
    for number, constraint in enumerate(problem.constraints):
        values = problem.value(constraint.function, y)
        excess = np.abs(values - np.clip(values, constraint.lower, constraint.upper))
        failing = np.flatnonzero(~(excess <= _ROUNDING * np.abs(values)))
        worst = failing[np.argsort(-excess[failing])][:_ENTRIES]
        found += [Violation(number, constraint, int(i), float(values[i])) for i in worst]
    return found


def is_any_near(problem: Problem, y: Value) -> bool:
    """Whether a constraint fails at `y`, or would after a short step."""
    for constraint in problem.constraints:
        values = problem.value(constraint.function, y)
        margins = _SHORT * np.linalg.norm(y) * problem.slopes(constraint, y)
        if not np.all(
            (constraint.lower + margins < values) & (values < constraint.upper - margins)
        ):
            return True
    return False


def beyond(
    tol: float, length: float, problem: Problem, y: Value, found: list[Violation]
) -> list[Violation]:
    """Those that no step of `tol * length` from `y` would mend, whatever units they are in."""

    def slope(violation: Violation) -> float:
        function, lower, _ = violation.constraint
        weights = np.eye(1, lower.size, violation.entry)[0]
        return float(np.linalg.norm(problem.gradient(function, y, weights)))

    return [
        v
        for v in found
        if not (v.excess <= tol * abs(v.limit) or v.excess <= tol * length * slope(v))
    ]


def described(found: list[Violation]) -> str:
    """One entry for each constraint."""
    worst = {violation.number: violation for violation in reversed(found)}
    return "; ".join(str(worst[number]) for number in sorted(worst))

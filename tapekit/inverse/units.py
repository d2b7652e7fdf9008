"""Units for the controls in which each has the same curvature, as a stiffness of 2e11 and a ratio
of 0.3 have not. Tests on the length of a step or of a gradient then see them all."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tapekit.errors import TapeError
from tapekit.inverse.problem import FEW, UNEVEN, Problem
from tapekit.ir.types import Value


def _groups(problem: Problem) -> list[slice]:
    """A few entries have a unit each. Beyond that, each control has one."""
    size = problem.start.size
    groups = [slice(k, k + 1) for k in range(size)] if size <= FEW else problem.spans
    return [group for group in groups if problem.varies[group].any()]


def even_factors(problem: Problem, y: Value) -> Value:
    """What to multiply the coordinates by, from one Hessian action for each unit."""
    groups, rng = _groups(problem), np.random.default_rng(0)
    if len(groups) < 2:
        return np.ones(y.size)
    roots, sizes = np.zeros(len(groups)), np.array([np.abs(y[group]).max() for group in groups])
    for number, group in enumerate(groups):
        signs = np.zeros(y.size)
        signs[group] = rng.choice([-1.0, 1.0], signs[group].size)
        curvature = signs @ problem.hessian(problem.objective, y, signs) / (signs @ signs)
        roots[number] = np.sqrt(abs(curvature))
    # A control on which the objective depends linearly has only its own size to go by.
    is_flat = ~((roots > 0) & np.isfinite(roots))
    largest = np.max(roots * sizes, where=~is_flat, initial=0) or 1.0
    roots[is_flat] = largest / np.where(sizes > 0, sizes, 1.0)[is_flat]
    factors = np.ones(y.size)
    for group, root in zip(groups, roots / np.exp(np.mean(np.log(roots)))):
        factors[group] = root
    return factors


def needed_factors(problem: Problem, y: Value) -> Value | None:
    """`even_factors`, if the sizes of the controls and their curvatures both differ widely."""
    sizes = [np.abs(y[group]).max() for group in _groups(problem)]
    if sizes and max(sizes) > UNEVEN * min(sizes):
        with suppress(TapeError, NotImplementedError):  # The objective may have no Hessian.
            factors = even_factors(problem, y)
            return factors if factors.max() > UNEVEN * factors.min() else None
    return None

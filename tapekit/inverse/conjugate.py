"""Conjugate gradients that keep their directions, for the Hessian at a minimum."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.linalg import norm

from tapekit.errors import SolveError
from tapekit.ir.types import Value

Product = Callable[[Value], Value]

FLAT = 1e-13
"""A curvature, relative to the largest, that cannot be told from zero."""
_KEPT_BYTES = 2**28
TIED_PEAKS = "A limit on np.max(T) has a kink where two peaks reach it: put the limit on all of T."


def refusal(reason: str) -> SolveError:
    return SolveError(f"The optimum has no derivative: {reason}")


class ConjugateDirections:
    """Solves with a positive definite operator, and keeps the directions that it has explored.

    So it ends within the operator's size at any condition, and later solves take few products. It
    raises at a curvature below `flat` times the largest.
    """

    def __init__(self, product: Product, size: int, flat: float = FLAT) -> None:
        self._product, self._most = product, max(_KEPT_BYTES // (16 * size), 50)
        self._directions = self._images = np.zeros((0, size))
        self._steepest, self._flat = 0.0, flat

    def solve(self, load: Value, projected: Product, accuracy: float) -> Value:
        """In the range of `projected`."""
        solution, residual = np.zeros(load.shape), projected(load)
        goal = max(accuracy * norm(residual), 1e-15 * norm(load))
        for _ in range(2 * load.size + 100):
            for _ in range(2):  # The products may be inexact, as through an iterative solver.
                shares = self._directions @ residual
                solution, residual = (
                    solution + shares @ self._directions,
                    projected(residual - shares @ self._images),
                )
            if norm(residual) <= goal:
                return solution
            if not self._explore(residual, projected):
                return solution
        raise refusal("its Hessian could not be solved with. Give minimize an inner_product.")

    def _explore(self, residual: Value, projected: Product) -> bool:
        """Add a direction, unless there is none left."""
        direction = residual / norm(residual)
        for _ in range(2):
            direction = projected(direction - (self._images @ direction) @ self._directions)
        if norm(direction) < 1e-4:  # It would be at least 1, but for rounding.
            return False
        direction = direction / norm(direction)
        image = self._product(direction)
        if not self._steepest:  # The first direction may be a flat one.
            probe = projected(np.random.default_rng(1).standard_normal(direction.size))
            self._steepest = float(norm(self._product(probe)) / norm(probe))
        self._steepest = max(self._steepest, float(norm(image)))
        if not (curvature := direction @ image) > self._flat * self._steepest:
            raise refusal(
                "it is not an isolated minimum, since its Hessian is not positive definite. Add a "
                "prior or a small quadratic term to the objective. If the entries of one control "
                f"are in very different units, give minimize an inner_product. {TIED_PEAKS}"
            )
        first = -(self._most - 1)  # Without the oldest, it goes on as conjugate gradients do.
        self._directions = np.vstack([self._directions[first:], direction / np.sqrt(curvature)])
        self._images = np.vstack([self._images[first:], image / np.sqrt(curvature)])
        return True

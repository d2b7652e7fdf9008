"""Runge-Kutta methods as tables: SciPy's own, and the error estimates of their derivatives."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any

import numpy as np
from scipy import integrate, linalg

from tapekit.ir.types import Value


class NullRules:
    """Rows of `weights` for a step's slopes, whose sums vanish to as high an order as any can.

    They estimate the error of a tangent or a cotangent without another evaluation. For
    `y' = z y / h` their norm is about `|z|**order |y|`. One alone would be blind to some `z`.
    """

    def __init__(self, start: Value, a: Value, c: Value) -> None:
        known, newest, linear, self.order = start[None], start[None], a @ start, 2
        while True:
            newest = np.concatenate([newest * c, newest @ a.T])
            if not linalg.null_space(wider := np.concatenate([known, newest]), 1e-11).size:
                break
            known, linear, self.order = wider, a @ linear, self.order + 1
        rules = linalg.null_space(known, 1e-11).T
        self.weights = rules / np.linalg.norm(rules @ linear)
        self.gain = max(1.0, float(np.linalg.norm(self.weights * start)) / 30)
        """How much more than those of a low order they magnify rounding errors."""


class Method:
    """Stages past those of `b` serve only for output inside a step.

    `inside(θ)` gives the weights of all stages for such fractions of a step. SciPy's estimate of
    the error is about `error[0] * |z|**error[1]`, and `reach` is the largest `|z|` to be trusted.
    """

    def __init__(
        self,
        solver: Any,
        tableau: tuple[Value, Value, Value],
        inside: Callable[[Value], Value],
        error: tuple[float, int],
        reach: float,
    ) -> None:
        self.solver, (self.a, self.b, self.c), self.inside = solver, tableau, inside
        self.is_implicit = bool(self.a.diagonal().any())
        self._error, self.reach, count = error, reach, len(self.b)
        a, c = self.a[:count, :count], self.c[:count]
        self.of_tangent = NullRules(np.ones(count), a, c)
        self.of_cotangent = NullRules(self.b, a.T, c)
        self.of_quadrature = copy(self.of_tangent)
        """For the stages that have a weight."""
        self.of_quadrature.weights = self.of_tangent.weights[:, self.b != 0]
        is_blind = np.allclose(self.of_cotangent.weights * self.b, 0)
        self.sees_quadrature = not is_blind and self.of_cotangent.order == self.of_tangent.order
        """Whether `of_cotangent` sees the error of an integral over the step. That of DOP853 reads
        only stages without a weight, and that of RK23 takes a straight line for an error."""
        self._table = np.append(1.0, np.linalg.inv(self.a) if self.is_implicit else self.a)
        self._to_end = np.append(1.0, self.b)[None]

    def __reduce__(self) -> tuple[Any, ...]:
        return method, (self.solver.__name__,)

    def table(self, h: float) -> Value:
        """A one, and then the entries of `h * a`, or of its inverse if the method is implicit."""
        table = self._table * (1 / h if self.is_implicit else h)
        table[0] = 1
        return table

    def entries(self, row: int) -> list[tuple[int, int]]:
        """Of that matrix: the column of each that is not zero, and its place in the table."""
        return [(j, 1 + row * len(self.c) + j) for j in np.flatnonzero(self.a[row]).tolist()]

    def weights(self, fractions: Value, h: float) -> Value:
        """Of the first state and the slopes that are needed: by fraction, and then for the end."""
        if not len(fractions) or fractions[0] == 1:
            rows = h * self._to_end.repeat(len(fractions) + 1, 0)
        else:
            rows = np.zeros((len(fractions) + 1, 1 + len(self.c)))
            rows[:-1, 1:] = h * self.inside(fractions[:, None])
            rows[-1, 1 : 1 + len(self.b)] = h * self.b
        rows[:, 0] = 1
        return rows

    def largest_z(self, rtol: float, leniency: float) -> float:
        """For steps `leniency` times as long as SciPy would take for a solution that varies so."""
        return float(min(leniency * (rtol / self._error[0]) ** (1 / self._error[1]), self.reach))


def _with_last_stage(solver: Any, count: int) -> tuple[Value, Value, Value]:
    """The tableau with the slope at the step's end, and room for `count` stages in all."""
    a, c, own = np.zeros((count, count)), np.ones(count), solver.n_stages
    a[:own, : solver.A.shape[1]], a[own, :own], c[:own] = solver.A, solver.B, solver.C
    return a, solver.B, c


def _embedded(solver: Any, error: tuple[float, int], reach: float) -> Method:
    powers = np.arange(1, solver.P.shape[1] + 1)
    tableau = _with_last_stage(solver, solver.n_stages + 1)
    return Method(solver, tableau, lambda theta: theta**powers @ solver.P.T, error, reach)


def _dop853() -> Method:
    solver = integrate.DOP853
    a, b, c = _with_last_stage(solver, 16)
    a[13:], c[13:] = solver.A_EXTRA, solver.C_EXTRA
    whole, (first, last) = a[12], np.eye(16)[[0, 12]]
    terms = np.vstack([whole, first - whole, 2 * whole - first - last, solver.D])

    def inside(theta: Value) -> Value:
        return np.cumprod(np.where(np.arange(7) % 2, 1 - theta, theta), axis=1) @ terms

    return Method(solver, (a, b, c), inside, (1e-7, 8), 3.0)


def _radau() -> Method:
    c, powers = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1]), np.arange(1, 4)
    lagrange = np.linalg.inv(np.vander(c, increasing=True))

    def integrals(theta: Value) -> Value:
        return theta**powers / powers @ lagrange

    a = integrals(c[:, None])
    return Method(integrate.Radau, (a, a[-1], c), integrals, (1 / 200, 4), 0.8)


@cache
def method(name: str) -> Method:
    if name == "RK23":
        return _embedded(integrate.RK23, (1 / 48, 3), 0.45)
    if name == "RK45":
        return _embedded(integrate.RK45, (8e-4, 5), 1.4)
    return _dop853() if name == "DOP853" else _radau()

"""A step of the Radau IIA method. Its unknowns `Z` are the stages' states minus the first.

They solve `A⁻¹ Z / h = f(y + Z)`. That, and the linear equations of the derivatives, are all solved
by one iteration, with factors from a single Jacobian that serve for as long as it converges fast.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Value, Values
from tapekit.ode.methods import Method
from tapekit.ode.right_side import Stage
from tapekit.ode.schedule import Stretch
from tapekit.ode.steps import Bend, Pulled, Pushed, Step, by_parameter, mix
from tapekit.ops.base import Matrix
from tapekit.ops.dense_systems import GENERAL
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.solvers.factor import Factor

Loads = Callable[[Value], Value]
"""The right side of the stages' equations, for their unknowns. None stands for zeros."""

_ITERATIONS = 25
_FAST, _STALLED = 0.1, 0.7
"""Rates of convergence: past the first the factors are renewed, past the second given up on."""
_ROUNDING = 1e-9
"""An iteration that stalls below this has reached the level of rounding errors."""


class NotConverged(Exception):
    """The step has to be shorter."""


def is_dense(jacobian: Matrix) -> bool:
    return bool(jacobian.shape[0] <= 100 or jacobian.nnz > 0.2 * jacobian.shape[0] ** 2)


class Iteration:
    """What the steps of one sweep share. `A⁻¹` has a real eigenvalue and a complex pair."""

    def __init__(self, method: Method, rtol: float) -> None:
        self.inverse = np.linalg.inv(method.a)
        values, vectors = np.linalg.eig(self.inverse)
        order = np.argsort(values.imag)[[1, 2, 0]]
        self.shifts = values[order[0]].real, values[order[1]]
        self._from_modes, self._to_modes = vectors[:, order], np.linalg.inv(vectors[:, order])
        self.tolerance = float(np.clip(1e-2 * rtol, 1e-14, 1e-7))
        self._factors: list[Any] = []
        self._pattern: Pattern | None = None
        self._h = 0.0

    def _renew(self, h: float, stage: Stage) -> None:
        jacobian, self._factors, self._h = stage.jacobian(), [], 0.0
        try:
            for shift in self.shifts:
                if is_dense(jacobian):
                    matrix = shift / h * np.eye(jacobian.shape[0]) - jacobian.toarray()
                    self._factors.append(GENERAL.factorise(matrix))
                else:
                    identity = sparse.eye_array(jacobian.shape[0], format="csr")
                    self._pattern, data = split(shift / h * identity - jacobian)
                    self._factors.append(Factor(self._pattern, data))
        except SolveError:
            raise NotConverged from None
        self._h = h

    def divide(self, mode: int, rows: Value, transposed: bool) -> Value:
        """By `shift / h - J`."""
        factor = self._factors[mode]
        if not isinstance(factor, Factor):
            return GENERAL.solve(factor, rows, transposed)
        columns = rows if rows.ndim == 1 else rows.reshape(-1, rows.shape[-1]).T
        x = factor.solve_transposed(columns) if transposed else factor.solve(columns)
        return x.T.reshape(rows.shape)

    def _correction(self, residual: Value, transposed: bool) -> Value:
        into, out = self._to_modes, self._from_modes
        into, out = (out.T, into.T) if transposed else (into, out)
        loads = mix(np.stack([into[0].real, into[1].real, into[1].imag]), residual)
        real = self.divide(0, loads[0], transposed)
        pair = self.divide(1, loads[1] + 1j * loads[2], transposed)
        back = np.stack([out[:, 0].real, 2 * out[:, 1].real, -2 * out[:, 1].imag], 1)
        return mix(back, np.stack([real, pair.real, pair.imag]))

    def solve(self, loads: Loads, h: float, stage: Stage, transposed: bool, size: Value) -> Value:
        """The `x` with `A⁻¹ x / h == loads(x)`, or with the transpose, to be added to `size`."""
        if abs(self._h / h - 1) <= _FAST / 2:
            with suppress(NotConverged):
                return self._iterate(loads, h, transposed, size, _FAST)
        self._renew(h, stage)
        return self._iterate(loads, h, transposed, size, _STALLED)

    def _iterate(self, loads: Loads, h: float, back: bool, size: Value, slowest: float) -> Value:
        matrix = (self.inverse.T if back else self.inverse) / h
        x = self._correction(loads(None), back)
        scale = np.maximum(_sizes(x) + size, np.finfo(float).tiny)
        last = np.max(_sizes(x) / scale)
        for _ in range(_ITERATIONS):
            if last <= self.tolerance:
                return x
            change = self._correction(loads(x) - mix(matrix, x), back)
            x += change
            now = np.max(_sizes(change) / scale)
            rate, last = now / last, now
            if now * rate <= self.tolerance * (1 - rate) or (rate > _FAST and now < _ROUNDING):
                return x
            if not rate <= slowest:
                break
        raise NotConverged


def _sizes(x: Value) -> Value:
    """One for each member of a batch."""
    return np.abs(x).max(axis=(0, -1))


class RadauStep(Step):
    """`z` spares it the nonlinear solve."""

    def __init__(
        self,
        iteration: Iteration,
        method: Method,
        f: Stretch,
        t: float,
        h: float,
        y: Value,
        rows: Value,
        z: Value = None,
    ) -> None:
        super().__init__(method, h, y, rows @ iteration.inverse)
        self.iteration, times = iteration, t + method.c * h

        def slopes(z: Value) -> Value:
            states = [y] * 3 if z is None else y + z
            return np.stack([f.at(time, state).value for time, state in zip(times, states)])

        self.z = iteration.solve(slopes, h, f.at(t, y), False, abs(y).max()) if z is None else z
        self.stages = [f.at(time, state) for time, state in zip(times, y + self.z)]

    def end(self) -> Value:
        return self.y + self.z[-1]

    def _solve(self, loads: Loads, transposed: bool, size: Value) -> Value:
        return self.iteration.solve(loads, self.h, self.stages[1], transposed, size)

    def push(self, dy: Value, ts: Values) -> Pushed:
        def slopes(dz: Value) -> Value:
            points = [dy] * 3 if dz is None else dy + dz
            return np.stack([stage.push(point, ts) for stage, point in zip(self.stages, points)])

        dz = self._solve(slopes, False, abs(dy).max(-1))
        return Pushed(dy + mix(self.rows, dz), dy + dz, mix(self.iteration.inverse, dz))

    def pull(self, seeds: Value, active: Mask, bend: Bend | None = None) -> Pulled:
        direct = fixed = mix(self.rows[-len(seeds) :].T, seeds)
        if bend is not None:
            firsts = zip(self.stages, bend.weights, bend.points)
            bent = [stage.curvature(w, dy, bend.ts, active, None) for stage, w, dy in firsts]
            fixed = direct + np.stack([to_state for to_state, _ in bent])

        def loads(w: Value) -> Value:
            if w is None:
                return fixed
            return fixed + np.stack([stage.pull(g, None)[0] for stage, g in zip(self.stages, w)])

        w = self._solve(loads, True, 0.0)
        shares = [
            stage.pull(g, active)[1] if any(active) else {} for stage, g in zip(self.stages, w)
        ]
        if bend is not None:
            for own, (_, more) in zip(shares, bent):
                own.update({i: own.get(i, 0.0) + share for i, share in more.items()})
        # The equation gives Jᵀw without the cancellation that a stiff J would bring.
        return Pulled(w, mix(self.iteration.inverse.T / self.h, w) - direct, by_parameter(shares))

    def smoothed(self, x: Value, transposed: bool) -> Value:
        for _ in range(2):
            x = self.iteration.divide(0, self.iteration.shifts[0] / self.h * x, transposed)
        return x

"""Newton's method with a line search, on plain vectors.

Its tests look at corrections and at single rows. The norm of a residual would depend on the units
of the equations, and on how good the first guess was.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.linalg.blas import dnrm2

from tapekit.errors import SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import with_data

_EPSILON = float(np.finfo(float).eps)
_HALVINGS, _TRIALS = 30, 150
_CHORD_STEPS = 2
"""So many steps with the old Jacobian cost less than a new one, if they end the iteration."""
_OVERSHOOT = 1e3
"""A step that raises the residual by this factor is cut faster, and not counted as a halving."""
_DESCENT = 1e-4
"""The share of the predicted decrease that a step must achieve."""
_NOISE, _NOISE_AT_ZERO = 1e-6, 1e-12
"""The longest step, relative and absolute, that may be put down to rounding."""
_SOLVE_ERROR = 1e-13
"""What a linear solve may leave in an entry that should be zero, beside the largest one."""
_ROW_POWER = 0.8
"""Rows may lag behind `rtol` by a little, since the last correction is still to come."""
_ROUNDING = 16 * _EPSILON
_STRAIGHT = 1e-4
"""By how much a Jacobian may change along such a step."""


class Trial(Protocol):
    """What the iteration asks of the system at `u`."""

    u: Value

    @property
    def residual(self) -> Value: ...

    def jacobian(self) -> Matrix: ...


class NotConvergedError(SolveError):
    """`last` is where the iteration ended, and `residuals` has the norm at each iterate."""

    last: Value
    residuals: list[float]
    evaluated: Any = None
    """The recorded residual with its inputs at `last`, in which `check()` looks for a NaN."""

    def __reduce__(self) -> Any:
        return type(self), self.args, {**vars(self), "evaluated": None}


class _Stuck(Exception): ...


@dataclass(frozen=True)
class Newton:
    rtol: float
    atol: float
    max_iterations: int

    def solve(
        self, at: Callable[[Value], Trial], setup: Callable[[Matrix], Any], u: Value
    ) -> Value:
        """The root of `at(u).residual`. `setup` makes a linear solver of a Jacobian."""
        # Trial points may lie outside the residual's domain.
        with np.errstate(all="ignore"):
            run = _Run(self, at, setup, u)
            try:
                return run.finish()
            except (_Stuck, np.linalg.LinAlgError) as cause:
                raise run.failure(str(cause)) from None


class _Run:
    def __init__(
        self,
        options: Newton,
        at: Callable[[Value], Trial],
        setup: Callable[[Matrix], Any],
        u: Value,
    ) -> None:
        self.options, self.at, self.setup = options, at, setup
        self.point = at(u)
        self.history = [_norm(self.point.residual)]
        self.reach = np.abs(u)
        """How large each unknown has been."""
        # No iterate comes close to a root at zero, relative to itself.
        self.least_scale = _EPSILON * largest(u)

    def finish(self) -> Value:
        if not np.isfinite(self.point.residual).all():
            raise _Stuck("The residual is not finite at the first guess. Start inside its domain.")
        while self.point.residual.any():
            if len(self.history) > self.options.max_iterations:
                raise _Stuck(
                    f"It reached max_iterations={self.options.max_iterations}. Start closer to a "
                    f"solution, or allow more iterations or a larger rtol."
                )
            if (root := self._iterate()) is not None:
                return root
        return self.point.u

    def failure(self, reason: str) -> NotConvergedError:
        norms = ", ".join(f"{norm:.3e}" for norm in self.history)
        error = NotConvergedError(
            f"Newton's method did not converge. {reason}\nNorms of the residuals: {norms}"
        )
        error.last, error.residuals = self.point.u, self.history
        return error

    def _iterate(self) -> Value:
        """Take one step. It gives the root if that is reached, and None otherwise."""
        old = self.point
        jacobian = self._jacobian(old)
        solve = self.setup(jacobian).solve
        step = -solve(old.residual)
        length, scale = largest(step), max(largest(old.u), self.least_scale)
        floor = max(_NOISE_AT_ZERO, self.options.atol)
        is_tiny = length <= _NOISE * scale + floor
        full = self._trial(old.u + step)
        if is_tiny and full is not None and self._is_rounding(old, full, step, jacobian, solve):
            return full.u
        new = self._search(old.u, old.residual, step, full, solve)
        new = new or self._search_above_rounding(old, jacobian, solve)
        if new is None:
            is_short = length <= self.options.rtol * scale + floor
            if is_short and self._has_fallen(old, jacobian):
                return old.u  # Rounding at a kink, where the system is not linear along any step.
            raise _Stuck(
                "No step reduces the residual. There may be no solution near the first guess: "
                f"start from the solution of an easier problem. If a step of {length:.1g} is mere "
                "rounding, pass an atol above it."
            )
        self.point = new
        self.history.append(_norm(new.residual))
        self.reach = np.maximum(self.reach, np.abs(new.u))
        return self._ending(old, new, length, jacobian, solve)

    def _ending(self, old: Trial, new: Trial, length: float, jacobian: Matrix, solve: Any) -> Value:
        """The root, if the old factorisation is enough to reach it from `new`, and else None."""
        options = self.options
        allowed = options.atol + options.rtol * max(largest(new.u), self.least_scale)
        for steps_left in reversed(range(_CHORD_STEPS + 1)):
            correction = -solve(new.residual)
            last, length = length, largest(correction)
            if not length <= last / 2:
                break
            if length <= allowed:
                if self._unsettled(old, new, jacobian, options.rtol**_ROW_POWER).any():
                    break
                return new.u + correction
            # The corrections shrink by this factor, or by twice that after a full step.
            if length * (2 * length / last) ** steps_left > allowed:
                break
            if (further := self._trial(new.u + correction)) is None:
                break
            old, new = new, further
        return None

    def _jacobian(self, point: Trial) -> Matrix:
        """Where it is not finite, as that of a norm is at zero, one from nearby will do."""
        jacobian = point.jacobian()
        if not np.isfinite(jacobian.data).all():
            nudge = np.random.default_rng(0).uniform(0, _NOISE, point.u.shape)
            jacobian = self.at(point.u + nudge * (largest(point.u) or 1)).jacobian()
        if not np.isfinite(jacobian.data).all():
            raise _Stuck("The Jacobian is not finite. Start elsewhere, or smooth the residual.")
        return jacobian

    def _unsettled(self, old: Trial, new: Trial, jacobian: Matrix, rtol: float) -> Value:
        """The rows whose residual is not small beside their own terms."""
        step, sizes, left = new.u - old.u, _sizes(jacobian), np.abs(new.residual)
        slack = rtol * np.abs(new.u) + self.options.atol
        rows = left > sizes @ slack
        if not rows.any():
            return rows
        # The linear solve's error excuses a row only if the row was linear along the step. Else
        # one huge unknown would excuse all the small ones.
        rounding = _SOLVE_ERROR * max(largest(step), self.least_scale)
        excused = rows & (left <= sizes @ (slack + rounding))
        if (excused == rows).all():
            bend = np.abs(new.residual - old.residual - jacobian @ step)
            is_linear = bend <= sizes @ (slack + rtol * np.abs(step))
            if not is_linear[rows].all():  # That may be rounding inside a term.
                excused &= is_linear | _is_straight(new, step, jacobian)
        return rows & ~excused

    def _has_fallen(self, point: Trial, jacobian: Matrix) -> bool:
        """Whether each row is small beside what its terms have been."""
        slack = _NOISE * self.reach + _NOISE_AT_ZERO + self.options.atol
        return bool((np.abs(point.residual) <= _sizes(jacobian) @ slack).all())

    def _is_rounding(
        self, old: Trial, new: Trial, step: Value, jacobian: Matrix, solve: Any
    ) -> bool:
        """Whether the steps have ceased to shrink although the system is linear along them."""
        if _norm(solve(new.residual)) < _norm(step) / 2:
            return False
        rows = self._unsettled(old, new, jacobian, self.options.rtol)
        return not rows.any() or bool(_is_straight(new, step, jacobian)[rows].all())

    def _search_above_rounding(self, old: Trial, jacobian: Matrix, solve: Any) -> Trial | None:
        """The rounding errors of large equations can hide all progress in small ones."""
        if self._has_fallen(old, jacobian):
            return None
        noise = _ROUNDING * (_sizes(jacobian) @ np.abs(old.u))
        residual = _above(old.residual, noise)
        step = -solve(residual)
        return self._search(old.u, residual, step, self._trial(old.u + step), solve, noise)

    def _search(
        self,
        u: Value,
        residual: Value,
        step: Value,
        new: Trial | None,
        solve: Any,
        noise: Value = None,
    ) -> Trial | None:
        """A point along `step` where the residual is smaller, or else the next step is shorter.

        `new` is at the end of `step`.
        """
        share, halvings, before = 1.0, 0, _norm(residual)
        for _ in range(_TRIALS):
            after = np.inf
            if new is not None:
                after = _norm(left := _above(new.residual, noise))
                if after < (1 - _DESCENT * share) * before:
                    return new
                if _norm(solve(left)) < (1 - share / 2) * _norm(step):
                    return new
            overshoots = after > _OVERSHOOT * before
            share, halvings = share / (4 if overshoots else 2), halvings + (not overshoots)
            if halvings > _HALVINGS:
                break
            new = self._trial(u + share * step)
        return None

    def _trial(self, u: Value) -> Trial | None:
        """None outside the residual's domain."""
        try:
            point = self.at(u)
        except np.linalg.LinAlgError:
            return None
        return point if np.isfinite(_norm(point.residual)) else None


def _is_straight(new: Trial, step: Value, jacobian: Matrix) -> Value:
    """The rows of `jacobian` that have hardly changed along the step to `new`."""
    bend, slope = (abs(j) @ np.abs(step) for j in (new.jacobian() - jacobian, jacobian))
    return bend <= _STRAIGHT * slope


def _sizes(jacobian: Matrix) -> Matrix:
    return with_data(jacobian, np.abs(jacobian.data))


def _above(residual: Value, noise: Value) -> Value:
    return residual if noise is None else np.where(np.abs(residual) > noise, residual, 0.0)


def largest(vector: Value) -> float:
    return float(np.abs(vector).max(initial=0.0))


def _norm(vector: Value) -> float:
    """Unlike NumPy's, it neither overflows nor underflows."""
    return float(dnrm2(vector)) if vector.size else 0.0

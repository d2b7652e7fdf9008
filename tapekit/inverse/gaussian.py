"""A Gaussian whose precision is a prior's plus a Hessian of low rank, on flat vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NoReturn

import numpy as np

from tapekit.errors import InputError, SolveError, TooLargeError
from tapekit.inverse import spectrum
from tapekit.inverse.matrices import Matrix
from tapekit.inverse.metric import DenseMetric, Metric, units_at
from tapekit.ir.types import Value

Action = Callable[[Value], Value]
"""The misfit's Hessian times columns."""

_NEGLIGIBLE, _TOLERABLE = 0.01, 0.05
"""An eigenvalue that is left out makes any variance too large by at most that share of it. The
first is the aim without a rank, and the second the limit for a rank that is given."""
_MOST_WITHOUT_PRIOR = 2000
_UNDETERMINED = 1e-12
"""An eigenvalue of the Hessian with a unit diagonal that may be mere rounding error."""
_STAND_IN = 1e-6
"""An entry without a prior is whitened by this share of its curvature, which is taken off again."""
_CANCELLED = 1e-7
"""A variance below this share of the prior's is not found by subtracting from that."""


class Gaussian:
    """Its precision is L (I + V diag(updates) Vᵀ) Lᵀ, with the L of `metric` and orthonormal V."""

    def __init__(self, metric: Metric, updates: Value, vectors: Value) -> None:
        self.metric, self.updates, self.vectors = metric, updates, vectors

    def eigenpairs(self) -> tuple[Value, Value]:
        return self.updates, self.metric.colour(self.vectors)

    def shrunk(self, columns: Value) -> Value:
        """The inverse square root of the middle factor, times `columns`."""
        parts = self.vectors.T @ columns
        informed = self.vectors / np.sqrt(1 + self.updates) @ parts
        # Kept apart, that part survives where the data outweighs the prior by 16 digits.
        if len(self.updates) == self.metric.size:
            return informed
        rest = columns - self.vectors @ parts
        return informed + (rest - self.vectors @ (self.vectors.T @ rest))

    def error(self, whitened: Action) -> float:
        """By what share its precision misses the true one along V, from a few random products."""
        probes = self.vectors @ np.random.default_rng(0).standard_normal((len(self.updates), 4))
        steps = self.shrunk(probes)
        return float(np.linalg.norm(self.shrunk(steps + whitened(steps)) - probes) / 2)

    def root(self, noise: Value) -> Value:
        """Makes draws of white noise."""
        return self.metric.colour(self.shrunk(noise))

    def transposed_root(self, gradients: Value) -> Value:
        return self.shrunk(self.metric.whiten_gradient(gradients))

    def times(self, columns: Value) -> Value:
        """The covariance's action. In two halves it loses half as many digits."""
        return self.root(self.transposed_root(columns))

    @cached_property
    def variance(self) -> Value:
        informed = self.metric.colour(self.vectors) ** 2
        variance = informed @ (1 / (1 + self.updates))
        if len(self.updates) < len(variance):
            prior = self.metric.inverse_diagonal()
            variance += prior - informed.sum(axis=1)
            for entries, units in units_at(variance < _CANCELLED * prior):
                variance[entries] = np.sum(self.transposed_root(units) ** 2, axis=0)
        return variance


class _Likelihood(Gaussian):
    """Without a prior, the metric is the Hessian itself."""

    def __init__(self, hessian: Value) -> None:
        metric = DenseMetric(hessian.copy(), "The Hessian")
        super().__init__(metric, np.zeros(0), np.zeros((metric.size, 0)))
        self._hessian = hessian

    def eigenpairs(self) -> tuple[Value, Value]:
        values, vectors = np.linalg.eigh(self._hessian)
        return values[::-1], vectors[:, ::-1]


def with_prior(
    action: Action, precision: Matrix, rank: int | None, name_of: Callable[[int], str]
) -> Gaussian:
    stand_in = _STAND_IN * _curvatures(action, precision.flat, name_of)
    prior = precision.metric(stand_in)

    def whitened(columns: Value) -> Value:
        steps = prior.colour(columns)
        return prior.whiten_gradient(action(steps) - stand_in[:, None] * steps)

    small = _NEGLIGIBLE if rank is None else _TOLERABLE
    values, vectors = spectrum.dominant(whitened, prior.size, small, rank)
    if stand_in.any() and abs(1 + values.min()) < _UNDETERMINED / _STAND_IN:
        _refuse_undetermined(precision.flat * vectors[:, values.argmin()], name_of)
    if values.min(initial=0) <= -1:
        raise SolveError(
            f"The posterior has no minimum here: relative to the prior, the misfit's Hessian has "
            f"the eigenvalue {values.min():.3g}, which is not above -1. Minimise first, or pass a "
            f"functional of the residuals, whose Gauss-Newton Hessian is never negative. If you "
            f"have done that, it is a rounding error. {_SHARPER}"
        )
    if rank is None:  # Those at rounding level say nothing, unless they complete the basis.
        count = int(np.count_nonzero(abs(values) > np.minimum(1e-12 * abs(values[:1]), 1e-6)))
        rank = len(values) if len(values) == prior.size else count
    elif rank < len(values) and abs(values[rank]) > _TOLERABLE:
        raise InputError(
            f"rank={rank} is too low: the next eigenvalue is {values[rank]:.3g} or beyond, and a "
            f"variance could be off by that share of it. Leave out rank, and laplace finds it."
        )
    order = np.argsort(-values[:rank])
    gaussian = Gaussian(prior, values[order], vectors[:, order])
    if not (error := gaussian.error(whitened)) <= small:
        raise SolveError(
            f"The data outweighs the prior by a factor of {values.max():.1g}, and beside that the "
            f"Hessian's products are too inexact: variances could be off by {error:.0%}. {_SHARPER}"
        )
    return gaussian


_SHARPER = (
    "Give a precision of 0, and not a tiny one, to a parameter that needs no prior, and tighten "
    "the tolerances of iterative solvers."
)


def _curvatures(action: Action, flat: Value, name_of: Callable[[int], str]) -> Value:
    """The Hessian's diagonal at the `flat` entries, and zero elsewhere."""
    _require_few(int(flat.sum()))
    found = np.zeros(len(flat))
    for entries, units in units_at(flat):
        found[entries] = np.abs(action(units)[entries].diagonal())
    if (is_unfelt := flat & (found == 0)).any():
        _refuse_undetermined(np.eye(1, len(flat), is_unfelt.argmax())[0], name_of)
    return found


def _require_few(count: int) -> None:
    if count > _MOST_WITHOUT_PRIOR:
        raise TooLargeError(
            f"Without a prior, laplace takes up to {_MOST_WITHOUT_PRIOR:,} parameters, and this "
            f"misfit has {count:,}. Give prior_precision."
        )


def _main_entries(direction: Value, name_of: Callable[[int], str]) -> list[str]:
    shares = np.abs(direction)
    entries = [k for k in np.argsort(-shares)[:4] if shares[k] > 0.1 * shares.max()]
    return list(map(name_of, sorted(entries)))


def _refuse_undetermined(direction: Value, name_of: Callable[[int], str]) -> NoReturn:
    names = _main_entries(direction, name_of)
    what = f"a combination of {', '.join(names)}" if len(names) > 1 else names[0]
    raise SolveError(
        f"The data does not determine {what}, so its variance is infinite. Give "
        f"prior_precision, or hold that parameter fixed."
    )


def without_prior(action: Action, size: int, name_of: Callable[[int], str]) -> Gaussian:
    _require_few(size)
    hessian = action(np.eye(size))
    values, vectors, _, asymmetry = spectrum.in_own_units(hessian)
    if values[0] <= max(_UNDETERMINED * values[-1], 10 * asymmetry):
        if values[0] < -np.sqrt(_UNDETERMINED) * abs(values[-1]):
            names = ", ".join(_main_entries(vectors[:, 0], name_of))
            raise SolveError(
                f"The misfit has no minimum here: it curves downwards along {names}. Minimise "
                f"first, or pass a functional of the residuals."
            )
        _refuse_undetermined(vectors[:, 0], name_of)
    return _Likelihood((hessian + hessian.T) / 2)

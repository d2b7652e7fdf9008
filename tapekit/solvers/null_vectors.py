"""Finds out whether a solver that shows no pivots is choosing among many solutions.

An iteration converges on a singular system whose load is balanced. Which solution it finds depends
on its guess and its preconditioner, and derivatives do not follow those. So under a `Variation` it
has to give another, as a pinned factor does.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm
from scipy.linalg import orth
from scipy.sparse import csgraph, issparse

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.null_spaces import LEAST_NOISE, MOST_NOISE, VARIATION
from tapekit.ops.sparse_pattern import split
from tapekit.solvers.direct import singular_error
from tapekit.solvers.refinement import Residuals, row_sums
from tapekit.solvers.singular import pinned

_VANISHED = 1e-4
"""Of a vector of standard normal entries, about 1 or more lies in any null space."""
_ROUNDING, _BALANCED, _STRICT = 1e-14, 1e-12, 1e-8
_ROUNDS, _DIMENSIONS, _RETREAT, _LOOSEST = 8, 8, 30, 1e-11


class NullVector(NamedTuple):
    """A random one, of size one. `noise` is about the relative error of the solver."""

    vector: Value
    noise: float


Known = dict[tuple[bool, int], NullVector]
"""The null vectors of an earlier matrix and its transpose, by seed. Most null spaces never move."""


class Unpivoted(ABC):
    """Solves with a matrix or its transpose, by a method that cannot tell if that is singular."""

    @abstractmethod
    def _operator(self, transposed: bool) -> Matrix: ...

    @abstractmethod
    def _solve(self, b: Value, transposed: bool) -> Value: ...

    def _assembled(self) -> Matrix:
        return self._operator(False)

    @cached_property
    def _null(self) -> dict[tuple[bool, int], NullVector | None]:
        return {}

    def null_vector(self, transposed: bool, known: Known, seed: int = 0) -> NullVector | None:
        if (key := (transposed, seed)) not in self._null:
            solve = partial(self._solve, transposed=transposed)
            try:
                self._null[key] = _search(self._operator(transposed), solve, known.get(key), seed)
            except _Undecided:
                self._null[key] = _by_pivots(self._assembled(), transposed)
        if found := self._null[key]:
            known.setdefault(key, found)
        return found

    def check_regular(self) -> None:
        """For a solve that was recorded as regular, and so has no audit.

        An adjoint needs no check: its load is out of balance if the output feels a null space.
        """
        if self.null_vector(False, {}):
            raise singular_error("it has a null vector here, and had none when it was recorded")

    def _null_basis(self, transposed: bool, known: Known) -> Value:
        """Orthonormal columns, for at most `_DIMENSIONS` of the null space."""
        vectors = []
        for seed in range(_DIMENSIONS):
            if null := self.null_vector(transposed, known, seed):
                vectors.append(null.vector)
                basis = orth(np.transpose(vectors), _VANISHED)
                if basis.shape[1] < len(vectors):
                    break
        return basis

    def any_solution(self, b: Value, transposed: bool, known: Known) -> Value:
        """For a derivative's load. Rounding may have unbalanced it, which no iteration survives."""
        if left := self.null_vector(not transposed, known):
            b = _balanced(b, left.vector)
        return self.varied(self._solve(b, transposed), transposed, known)

    def varied(self, x: Value, transposed: bool, known: Known) -> Value:
        """Under a `Variation`, another solution than the vector `x` or each of its columns."""
        if not ((variation := VARIATION.get()) and (null := self.null_vector(transposed, known))):
            return x
        x, phase = x.copy(), np.exp(1j) if x.dtype.kind == "c" else 1.0
        if not variation.shifts:  # Rounding may decide the solver's choice, and pass for noise.
            basis = self._null_basis(transposed, known)
            x -= basis @ (basis.conj().T @ x)
        for column in np.atleast_2d(x.T):
            if variation.noise:
                random, size = variation.random_for(column), np.abs(column).max() or 1.0
                column += phase * null.noise * size * random.uniform(-1, 1, len(x))
            else:
                column += phase * variation.shift_of(column) * null.vector
        return x

    def unshifted(self, guess: Value, known: Known) -> Value:
        """A first guess without the shift of an earlier solve, which a loop would compound."""
        variation = VARIATION.get()
        if not (variation and variation.shifts and (null := self.null_vector(False, known))):
            return guess
        return guess - null.vector * np.vdot(null.vector, guess) / norm(null.vector) ** 2


def _balanced(b: Value, left: Value) -> Value:
    """Without what no solution meets. That comes from all equations, or as a variation from one."""
    if np.iscomplexobj(b) and np.isrealobj(left):  # The parts are solved for apart.
        return _balanced(b.real, left) + 1j * _balanced(b.imag, left)
    bearing, variation, excess = left.conj(), VARIATION.get(), left @ b
    if variation and variation.spreads:
        bearing = bearing * (np.arange(len(b)) == np.abs(left).argmax())
    excess *= np.abs(excess) > _BALANCED * (np.abs(left) @ np.abs(b))
    return b - np.multiply.outer(bearing, excess) / (left @ bearing)


def _of_size_one(vector: Value, noise: float) -> NullVector:
    return NullVector(vector / vector[np.abs(vector).argmax()], noise)


def _by_pivots(matrix: Matrix, transposed: bool) -> NullVector | None:
    factor = pinned(*split(matrix))
    return _of_size_one(factor.null(transposed), MOST_NOISE) if factor else None


class _Undecided(Exception):
    """The solver has failed, and only pivots can tell."""


@np.errstate(all="ignore")
def _search(
    matrix: Matrix, solve: Callable[[Value], Value], old: NullVector | None, seed: int
) -> NullVector | None:
    """What `solve` cannot recover of a random vector from its product. None if that is nothing.

    A regular matrix takes one solve at a tight tolerance, and two or three at a loose one.
    """
    if not old and issparse(matrix) and _is_dominant(matrix):
        return None
    scales = Residuals(matrix).scales
    if old and norm(scales * (matrix @ old.vector)) <= _ROUNDING * norm(old.vector / scales):
        return old
    start = scales * np.random.default_rng(seed).standard_normal(len(scales)).astype(matrix.dtype)
    vector, filler, tolerance = start, 0.0, _ROUNDING
    for _ in range(_ROUNDS):
        # Rounding errors are out of balance, so a load has to stay well above them.
        trial = vector + filler * tolerance * start
        load = matrix @ trial
        try:
            vector = trial - solve(load) if load.any() else trial
        except Exception:  # The solver may be the user's, and their program has no such load.
            tolerance *= _RETREAT
            if not filler or tolerance > _LOOSEST:
                break
            continue
        size, residual = norm(vector / scales), norm(scales * (matrix @ vector))
        if size <= _VANISHED:
            return None
        gain = residual and residual / norm(scales * load)
        if residual <= tolerance * size < np.inf:
            noise = float(np.clip(gain * tolerance / _ROUNDING, LEAST_NOISE, MOST_NOISE))
            return _of_size_one(vector, noise)
        filler = 0.1 * size / (gain * norm(start / scales))
    raise _Undecided


def _is_dominant(matrix: Matrix) -> bool:
    """Whether it is weakly chained diagonally dominant, and so regular without any solve."""
    sums = row_sums(matrix)
    excess = 2 * np.abs(matrix.diagonal()) - sums
    strict = np.flatnonzero(excess > _STRICT * sums)
    if len(strict) == len(sums):
        return True
    if not strict.size or (excess < -_ROUNDING * sums).any():
        return False
    steps = csgraph.dijkstra((matrix != 0).T, indices=strict, unweighted=True, min_only=True)
    return bool(np.isfinite(steps).all())

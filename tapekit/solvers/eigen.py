"""Some eigenpairs of sparse Hermitian matrices, by ARPACK, and the solves for their derivatives."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from math import frexp
from typing import Any
from weakref import finalize

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh, splu

from tapekit.errors import SolveError
from tapekit.ir.types import Value, Values
from tapekit.ops.base import Matrix
from tapekit.ops.matrices import dagger
from tapekit.ops.pencils import Pencil, unpack
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.ops.sparse_products import Action
from tapekit.solvers.factor import Factor

_ASYMMETRY = 1e-7


@dataclass(frozen=True)
class Choice:
    """Which eigenvalues are wanted, in the words of `eigsh`."""

    k: int
    which: str
    sigma: float | None

    def among(self, values: Value, count: int) -> Value:
        """The ascending positions of the `count` best."""
        with np.errstate(divide="ignore"):
            keys = values if self.sigma is None else 1 / (values - self.sigma)
        order = np.argsort(abs(keys) if self.which[1] == "M" else keys, kind="stable")
        low = {"S": count, "L": 0, "B": count // 2}[self.which[0]]
        return np.sort(np.concatenate([order[:low], order[len(order) - (count - low) :]]))

    def positions(self, spectrum: Value) -> Value:
        return self.among(unpack(spectrum)[0], self.k)


def _unit(matrix: Matrix) -> float:
    """A power of two near the size of a typical entry."""
    sizes = abs(matrix.data[matrix.data != 0])
    return 2.0 ** frexp(np.median(sizes))[1] if sizes.size else 1.0


class SparsePencil(Pencil):
    """Its spectrum goes one eigenvalue past the chosen ones, to see whether the last is repeated.

    Derivatives treat a matrix's data as that of its Hermitian part.
    """

    name = "eigsh"

    def __init__(self, patterns: list[Pattern], choice: Choice, ncv: Any, maxiter: Any) -> None:
        self.patterns, self.choice, self.maxiter = patterns, choice, maxiter
        self.shapes = tuple((pattern.nnz,) for pattern in patterns)
        self.size = patterns[0].shape[0]
        self.count = min(choice.k + 1 + (choice.which == "BE"), self.size)
        self.ncv = None if ncv is None else min(max(ncv, 2 * self.count + 1), self.size)
        self._start = np.random.default_rng(0).uniform(-0.5, 1.0, self.size)
        self._shifted_pattern: Pattern | None = None
        """Held, because the ordering for a factorisation lives as long as its pattern."""
        self._factors: dict[int, dict[float, _Pinned]] = {}
        """By the id of a living spectrum, and then by eigenvalue."""

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_shifted_pattern": None, "_factors": {}}

    def _matrices(self, stored: Values) -> tuple[Matrix, Matrix]:
        dtype = np.result_type(*stored)
        a, *mass = (
            p.matrix(data.astype(dtype, copy=False)) for p, data in zip(self.patterns, stored)
        )
        return a, mass[0] if mass else sparse.eye_array(self.size, dtype=dtype, format="csr")

    def decompose(self, *matrices: Value) -> Value:
        a, mass = self._matrices(matrices)
        for name, matrix in zip("AM"[: len(matrices)], (a, mass)):
            self._check(name, matrix)
        try:
            values, vectors = self._eigenpairs(a, mass, len(matrices) > 1)
        except (ArpackError, RuntimeError, np.linalg.LinAlgError) as error:
            raise SolveError(
                f"eigsh failed: {error}. Give a sigma near the wanted eigenvalues but not on one, "
                f"and check that M is positive definite."
            ) from None
        kept = np.argsort(values)
        kept = kept[self.choice.among(values[kept], self.count)]
        values, vectors = values[kept], vectors[:, kept]
        vectors *= np.sign(self._start @ vectors).conj()
        return self.settled(values, vectors, self.errors(values, vectors, matrices[0]))

    def _check(self, name: str, matrix: Matrix) -> None:
        if not np.isfinite(matrix.data).all():
            raise SolveError(f"{name} is not finite. Check the values that it is assembled from.")
        skew = abs(matrix @ self._start - (matrix.T @ self._start).conj())
        sizes = abs(matrix) @ abs(self._start)
        if np.any(wrong := skew > _ASYMMETRY * (sizes + 1e-6 * np.median(sizes))):
            raise SolveError(
                f"eigsh needs a symmetric {name}, and its row {np.argmax(wrong)} differs from its "
                f"column. Remove constrained unknowns from both the rows and the columns."
            )

    def _eigenpairs(self, a: Matrix, mass: Matrix, has_mass: bool) -> tuple[Value, Value]:
        if self.count + 2 > self.size:
            values, vectors = linalg.eigh(a.toarray(), mass.toarray())
            return values, vectors
        # ARPACK's test of convergence is absolute for small values, so units would matter to it.
        of_a, of_mass, inverse = _unit(a), _unit(mass) if has_mass else 1.0, None
        a, mass, sigma = a / of_a, mass / of_mass, self.choice.sigma
        if sigma is not None:
            sigma = sigma * of_mass / of_a
            # A shift onto an eigenvalue, as for a free body, is for SciPy's less wary factors.
            with suppress(SolveError):
                self._shifted_pattern, data = split(a - sigma * mass)
                solve = Factor(self._shifted_pattern, data).solve
                inverse = LinearOperator(a.shape, solve, dtype=a.dtype)
        # Only at full accuracy does Lanczos's method find every copy of a repeated eigenvalue.
        values, vectors = eigsh(
            a,
            self.count,
            mass if has_mass else None,
            sigma,
            self.choice.which,
            self._start.astype(a.dtype),
            self.ncv,
            self.maxiter,
            OPinv=inverse,
        )
        if a.dtype.kind == "c":  # Arnoldi's method leaves these vectors oblique.
            values, turn = linalg.eigh(*(dagger(vectors) @ (m @ vectors) for m in (a, mass)))
            vectors = vectors @ turn
        return values * of_a / of_mass, vectors / np.sqrt(of_mass)

    def _actions(self, position: int, columns: Value) -> list[Action]:
        return [Action(self.patterns[position], columns.shape[-1:], back) for back in (False, True)]

    def times(self, position: int, matrix: Value, columns: Value) -> Value:
        if matrix.ndim > 1:
            each = np.broadcast_to(columns, (len(matrix), *columns.shape[-2:]))
            return np.stack([self.times(position, *pair) for pair in zip(matrix, each)])
        ahead, back = self._actions(position, columns)
        return (ahead.times(matrix, columns) + back.times(matrix.conj(), columns)) / 2

    def outer(self, position: int, left: Value, right: Value) -> Value:
        pattern = self.patterns[position]
        shape = (*max(left.shape[:-2], right.shape[:-2]), pattern.nnz)
        result = np.zeros(shape, np.result_type(left, right))
        for column in np.flatnonzero(left.reshape(-1, left.shape[-1]).any(0)):
            u, v = left[..., column] / 2, np.conjugate(right[..., column])
            result += u.take(pattern.rows, -1) * v.take(pattern.columns, -1)
            result += v.conj().take(pattern.rows, -1) * u.conj().take(pattern.columns, -1)
        return result

    def unseen(self, values: Value) -> Value:
        return np.isin(values, np.delete(values, self.choice.among(values, self.choice.k)))

    def resolve(self, spectrum: Value, matrices: Values, loads: Value) -> Value:
        values, vectors = unpack(spectrum)
        if id(spectrum) not in self._factors:
            self._factors[id(spectrum)] = {}
            finalize(spectrum, self._factors.pop, id(spectrum))
        factors, result = self._factors[id(spectrum)], np.zeros(loads.shape, spectrum.dtype)
        is_loaded = loads.reshape(-1, len(values)).any(0) & ~self.unseen(values)
        for column in np.flatnonzero(is_loaded):
            value = values[column]
            if value not in factors:
                a, mass = self._matrices(matrices)
                factors[value] = _Pinned(value * mass - a, mass, vectors[:, values == value])
            result[..., column] = factors[value].solve(loads[..., column].T).T
        return result


class _Pinned:
    """Solves with a matrix whose null space is known, by holding one unknown for each null vector.

    That is Nelson's method. Unlike a border of dense rows, it keeps the matrix sparse.
    """

    def __init__(self, matrix: Matrix, mass: Matrix, null: Value) -> None:
        self.null, self.weighted = null, mass @ null
        pins = linalg.qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]
        self.free = np.delete(np.arange(len(null)), pins)
        regular = sparse.csc_array(matrix[self.free][:, self.free])
        self.lu = splu(regular, "MMD_AT_PLUS_A", 0.01, options={"SymmetricMode": True})

    def solve(self, loads: Value) -> Value:
        loads = loads - self.weighted @ (dagger(self.null) @ loads)
        x = np.zeros_like(loads)
        x[self.free] = self.lu.solve(loads[self.free])
        return x - self.null @ (dagger(self.weighted) @ x)

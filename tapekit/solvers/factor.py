"""A matrix that is ready to be solved with, whichever solver does it."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tapekit.errors import InputError, MissingRuleError, SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.sparse_sharing import frozen, shared
from tapekit.solvers.amg import AMG
from tapekit.solvers.direct import Direct, SingularError, factorise
from tapekit.solvers.krylov import Krylov
from tapekit.solvers.null_vectors import Known, NullVector, Unpivoted
from tapekit.solvers.protocol import Solver, check_solver
from tapekit.solvers.refinement import Residuals
from tapekit.solvers.singular import Pinned, Pins, pinned
from tapekit.solvers.substitution import Substitution, substitution_of

_GROSS_RESIDUAL = 1e-2
"""A solver chooses its own tolerance. Past this one, it has solved some other system."""
_FINE, _ROUNDS = 1e-8, 4

_owners: WeakValueDictionary[int, Factor] = WeakValueDictionary()
"""The latest factor for each object that a solver's `setup` returned, by that object's id."""


class Factor(Unpivoted):
    """Solves for a vector or for columns, real or complex. The default solver is `Direct`.

    A tape stores it as a value, so it has a shape, a dtype and a size in bytes.
    """

    dtype = np.dtype(object)

    def __init__(self, pattern: Pattern, data: Value, solver: Solver | None = None) -> None:
        check_solver(solver)
        _check_matrix(pattern, data)
        self.shape = pattern.shape[:1]
        self._pattern, self._solver = pattern, solver
        self._is_direct = solver is None or type(solver) is Direct
        self._type = np.result_type(data, float)
        self._prepared: Any
        if self._is_direct:
            self._prepared = factorise(pattern, data.astype(self._type, copy=False))
        else:
            self._data = data.astype(self._type, copy=False)
            self._residuals: dict[bool, Residuals] = {}
            self._set_up()

    def _set_up(self) -> None:
        assert self._solver is not None
        matrix = self._pattern.matrix(self._data)
        # A user's solver may write into it.
        self._prepared = self._solver.setup(matrix if type(self._solver) is AMG else matrix.copy())
        _owners[id(self._prepared)] = self

    @property
    def nbytes(self) -> int:
        own = 0 if self._is_direct else self._data.nbytes
        return int(own + getattr(self._prepared, "nbytes", 2 * own))

    def null_vector(self, transposed: bool, known: Known, seed: int = 0) -> NullVector | None:
        """None for the direct solver, whose pivots tell, and whose solves vary themselves."""
        return None if self._is_direct else super().null_vector(transposed, known, seed)

    def _operator(self, transposed: bool) -> Matrix:
        return self._pattern.matrix(self._data, transposed)

    def as_substitution(self) -> Substitution | None:
        """None unless a solve is nothing but a substitution in real triangles."""
        is_plain = self._is_direct and self._type.kind == "f"
        return substitution_of(self._prepared) if is_plain else None

    def solve(self, b: Value) -> Value:
        return self._solve(b, False)

    def solve_transposed(self, b: Value) -> Value:
        return self._solve(b, True)

    def _solve(self, b: Value, transposed: bool) -> Value:
        if b.dtype.kind == "c" and self._type.kind != "c":
            return self._solve(b.real, transposed) + 1j * self._solve(b.imag, transposed)
        b = b.astype(self._type, copy=False)
        if not b.size:
            return b.copy()
        if self._is_direct:
            return self._prepared.solve_transposed(b) if transposed else self._prepared.solve(b)
        if b.ndim == 1:
            return self._checked(b, transposed)
        x = np.empty(b.shape, self._type)
        for column in range(b.shape[1]):
            x[:, column] = self._checked(b[:, column], transposed)
        return x

    def _checked(self, b: Value, transposed: bool) -> Value:
        """One solve by a solver that may iterate, keep buffers, or be wrong."""
        largest = np.abs(b).max()
        if not 0 < largest < np.inf:
            return np.full(b.shape, 0 if largest == 0 else np.nan, self._type)
        if _owners.get(id(self._prepared)) is not self:
            self._set_up()  # `setup` returns the solver itself, which has since had another matrix.
        method = "solve_transposed" if transposed else "solve"
        name = f"{type(self._prepared).__name__}.{method}"
        if not hasattr(self._prepared, method):
            raise MissingRuleError(
                f"There is no {name}. The solver's setup(matrix) must return an object with the "
                f"methods solve(b) and solve_transposed(b)."
            )

        def solve(load: Value) -> Value:
            x = getattr(self._prepared, method)(load.copy())
            if isinstance(x, tuple) or np.shape(x) != b.shape:
                raise InputError(f"{name} must return the solution alone, of shape {b.shape}.")
            return np.array(x, self._type)

        x = solve(b)
        matrix = self._operator(transposed)
        residual = np.linalg.norm((b - matrix @ x) / largest) / np.linalg.norm(b / largest)
        if not residual <= _GROSS_RESIDUAL:
            raise SolveError(
                f"{name} left a relative residual of {residual:.2g}, so it did not solve "
                f"{'A.T' if transposed else 'A'} @ x = b. Check it, or tighten its tolerance."
            )
        if isinstance(self._solver, AMG | Krylov):
            return x
        if transposed not in self._residuals:
            self._residuals[transposed] = Residuals(matrix)
        # The solver's tolerance is unknown, but the residual that it left tells.
        rounds, rtol = iter(range(_ROUNDS)), min(max(10 * residual, _FINE), _GROSS_RESIDUAL)
        x, error = self._residuals[transposed].refined(
            b, rtol, lambda load, _: None if next(rounds, None) is None else solve(load), x
        )
        if not error <= _GROSS_RESIDUAL:
            raise SolveError(
                f"{name} left a relative residual of {error:.2g} in the rows that are small beside "
                f"others. Scale the rows, tighten its tolerance, or use the direct solver."
            )
        return x


class SingularFactor(Factor):
    """Solves with a generalised inverse. It does not check that a load is consistent."""

    def __init__(self, pinned: Pinned, data: Value) -> None:
        self.shape, self._type = pinned.pins.pattern.shape[:1], data.dtype
        self._is_direct, self._prepared, self.pinned = True, pinned, pinned
        self._key = frozen(data)

    @property
    def nbytes(self) -> int:
        return int(self.pinned.nbytes + self._key.array.nbytes)


def any_factor(pattern: Pattern, data: Value, pins: Pins | None = None) -> Factor:
    """The direct solver's factor, even of a singular matrix. `pins` are tried first, if given."""
    data = data.astype(np.result_type(data, float), copy=False)

    def build() -> Factor:
        found = pinned(pattern, data, pins) if pins and np.isfinite(data).all() else None
        try:
            return SingularFactor(found, data) if found else Factor(pattern, data)
        except SingularError:
            if found := pinned(pattern, data):
                return SingularFactor(found, data)
            raise

    # Each result is computed twice, and needs no second factorisation for that.
    return shared((pins, frozen(data)), build) if pins else build()


def _check_matrix(pattern: Pattern, data: Value) -> None:
    if pattern.shape[0] != pattern.shape[1]:
        raise InputError(f"A solve needs a square matrix, and this one has shape {pattern.shape}.")
    finite = np.isfinite(data)
    if not finite.all():
        first = np.argmin(finite)
        raise SolveError(
            f"The matrix is not finite: entry ({pattern.rows[first]}, {pattern.indices[first]}) is "
            f"{data[first]}. Check the values that it is assembled from, or take a shorter step."
        )

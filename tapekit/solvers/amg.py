"""SciPy's Krylov methods, preconditioned by a PyAMG hierarchy that both directions share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array, linalg, safely_cast_index_arrays

from tapekit.errors import InputError, SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.solvers.direct import singular_error
from tapekit.solvers.protocol import Prepared
from tapekit.solvers.refinement import Residuals, is_symmetric, row_sums

_METHODS = {
    "cg": linalg.cg,
    "bicgstab": linalg.bicgstab,
    # "legacy" makes maxiter count iterations, and not restarts.
    "gmres": partial(linalg.gmres, restart=30, callback_type="legacy"),
}
_GROSS = 1e-2
_SMOOTHER = "gauss_seidel", {"sweep": "symmetric"}


@dataclass(frozen=True)
class AMG:
    """A Krylov method with algebraic multigrid, for large elliptic problems.

    Args:
        method: "cg", "gmres" or "bicgstab". The default is CG for a real symmetric matrix, and
            GMRES for others.
        rtol: The relative residual that a solve has to reach, or it raises.
        maxiter: How many iterations it has for that.
        hierarchy: A function from a CSR array to a `pyamg.MultilevelSolver`. The default is
            smoothed aggregation.
        modes: A column for each vector that the matrix nearly annihilates, such as the rigid
            motions of an elastic body. `hierarchy` gets them as `B=`. `fem.solve` drops the rows of
            fixed degrees of freedom, and supplies the modes of a vector element by itself.

    >>> import tapekit as tk
    >>> from tapekit.scipy import sparse
    >>> A = sparse.diags_array([2.0, 4.0], format="csr")
    >>> sparse.linalg.spsolve(A, tk.array([1.0, 1.0]), solver=tk.solvers.AMG())
    Array([0.5 , 0.25])
    """

    method: str | None = None
    rtol: float = 1e-10
    maxiter: int = 500
    hierarchy: Callable[..., Any] | None = None
    modes: Any = field(default=None, compare=False, repr=False)
    _digest: bytes = field(default=b"", init=False, repr=False)
    """Stands for `modes` in comparisons."""

    def __post_init__(self) -> None:
        if self.method not in (None, *_METHODS):
            raise InputError(f"method is one of {', '.join(_METHODS)}, and not {self.method!r}.")
        if not (1e-15 <= self.rtol < 1 and self.maxiter >= 1):
            raise InputError("AMG needs 1e-15 <= rtol < 1, and a maxiter of at least 1.")
        if self.modes is not None:
            modes = _checked_modes(self.modes)
            vars(self).update(modes=modes, _digest=blake2b(modes.data).digest())

    def setup(self, matrix: Matrix) -> Prepared:
        return _Multigrid(self, matrix)


def _checked_modes(given: Any) -> Value:
    # They only precondition, so taped ones lose no derivative as constants.
    modes = np.asarray(getattr(given, "value", given))
    if modes.dtype.kind not in "biufc" or modes.ndim not in (1, 2) or not modes.size:
        raise InputError("modes must be an array with a row for each unknown.")
    if not np.isfinite(modes).all():
        raise InputError("modes must be finite.")
    return np.array(modes.reshape(len(modes), -1), np.result_type(modes, float), order="C")


def on_free_rows(solver: AMG, free: Value, size: int) -> AMG:
    """`solver`, for the rows and columns `free` of a system of this size."""
    if solver.modes is not None:
        return replace(solver, modes=solver.modes[free]) if len(solver.modes) == size else solver
    if solver.hierarchy is None:
        return solver
    rows = free.astype(np.intp).tobytes()
    return replace(solver, hierarchy=_EitherSize(solver.hierarchy, rows, size))


@dataclass(frozen=True)
class _EitherSize:
    """Wraps a user's hierarchy, whose own modes may have the free rows only, or all rows."""

    build: Callable[[Matrix], Any]
    free: bytes
    size: int

    def __call__(self, matrix: Matrix) -> Any:
        try:
            return self.build(matrix)
        except ValueError:  # PyAMG finds that the modes are too long.
            free = np.frombuffer(self.free, np.intp)
        count = len(free)
        placing = csr_array((np.ones(count), (free, np.arange(count))), (self.size, count))
        padding = np.full(self.size, matrix.diagonal().mean())
        padding[free] = 0
        whole = (placing @ matrix @ placing.T + diags_array(padding)).tocsr()
        whole.indices, whole.indptr = safely_cast_index_arrays(whole, np.int32)
        cycle = self.build(whole)
        cycle.placing = placing
        return cycle


def _smoothed_aggregation(matrix: Matrix, symmetric: bool, modes: Value) -> Any:
    try:
        import pyamg
    except ImportError as error:
        error.add_note("Install it with: pip install 'tapekit[amg]'")
        raise
    relaxing = [(_SMOOTHER[0], {"sweep": "symmetric", "iterations": 4}), None]
    # Local weights need no random estimate of a spectral radius, so each replay is repeatable.
    # They overestimate that of a system of equations, which therefore takes a longer step.
    is_system = modes is not None and modes.shape[1] > 1
    cycle = pyamg.smoothed_aggregation_solver(
        matrix,
        modes,
        symmetry="symmetric" if symmetric else "nonsymmetric",
        smooth=("jacobi", {"omega": 2 if is_system else 4 / 3, "weighting": "local"}),
        presmoother=_SMOOTHER,
        postsmoother=_SMOOTHER,
        improve_candidates=None if is_system else relaxing,
        max_coarse=200,
        max_levels=25,
        coarse_solver="pinv",
    )
    for level in cycle.levels[:-1]:  # Products and sweeps are slower on small blocks.
        level.A, level.P, level.R = level.A.tocsr(), level.P.tocsr(), level.R.tocsr()
    return cycle


class _Multigrid:
    def __init__(self, settings: AMG, matrix: Matrix) -> None:
        self.settings, self.matrix = settings, matrix
        sums = row_sums(matrix)
        if not sums.all():
            raise singular_error(f"its row {np.argmin(sums)} is zero")
        self.is_symmetric = is_symmetric(matrix)
        is_real_symmetric = self.is_symmetric and matrix.dtype.kind == "f"
        self.method = settings.method or ("cg" if is_real_symmetric else "gmres")
        modes = settings.modes
        if modes is not None and len(modes) != len(sums):
            raise InputError(
                f"modes has {len(modes)} rows, and the matrix has {len(sums)}. Give it a row for "
                f"each unknown, and a column for each mode."
            )
        own = matrix.copy()
        own.eliminate_zeros()  # PyAMG would take a stored zero for a connection.
        if settings.hierarchy is None:
            self.cycle = _smoothed_aggregation(own, self.is_symmetric, modes)
        else:
            self.cycle = settings.hierarchy(own, **({} if modes is None else {"B": modes.copy()}))

    @property
    def nbytes(self) -> int:
        # Each entry has an index, and the transfers take about as much as the operators.
        entries = self.matrix.nnz * (2 + 2 * self.cycle.operator_complexity())
        return int(entries * (self.matrix.dtype.itemsize + 4))

    @cached_property
    def _transposed_cycle(self) -> Any:
        """The same aggregates and coarse operators, so nothing is coarsened again."""
        from pyamg.multilevel import MultilevelSolver
        from pyamg.relaxation.smoothing import change_smoothers

        levels = []
        for level in self.cycle.levels:
            mirrored = MultilevelSolver.Level()
            mirrored.A = level.A.T.tocsr()
            if hasattr(level, "P"):
                mirrored.P, mirrored.R = level.R.T, level.P.T
            levels.append(mirrored)
        cycle = MultilevelSolver(levels, self.cycle.coarse_solver.name().strip("'"))
        change_smoothers(cycle, _SMOOTHER, _SMOOTHER)
        return cycle

    @cached_property
    def _residuals(self) -> Residuals:
        return Residuals(self.matrix)

    @cached_property
    def _transposed_residuals(self) -> Residuals:
        return Residuals(self.matrix.T)

    def solve(self, b: Value) -> Value:
        return self._solve(self._residuals, self.cycle, b)

    def solve_transposed(self, b: Value) -> Value:
        if self.is_symmetric:
            return self.solve(b)
        return self._solve(self._transposed_residuals, self._transposed_cycle, b)

    def _solve(self, residuals: Residuals, cycle: Any, b: Value) -> Value:
        settings, matrix, steps = self.settings, residuals.matrix, list[None]()
        preconditioner = cycle.aspreconditioner()
        if hasattr(self.cycle, "placing"):
            placing = linalg.aslinearoperator(self.cycle.placing)
            preconditioner = placing.T @ preconditioner @ placing

        def correct(load: Value, rtol: float) -> Value:
            if (done := len(steps)) >= settings.maxiter:
                return None
            x, _ = _METHODS[self.method](
                matrix,
                load,
                rtol=rtol,
                maxiter=settings.maxiter - done,
                M=preconditioner,
                callback=lambda _: steps.append(None),
            )
            if len(steps) == done:
                steps.append(None)
            return x

        x, error = residuals.refined(b, settings.rtol, correct)
        if not error <= settings.rtol:
            raise SolveError(
                f"{self.method} with AMG missed its tolerance: after {len(steps)} iterations the "
                f"relative residual is {error:.2g}, and rtol is {settings.rtol:g}. Raise maxiter "
                f"or rtol, choose another method or hierarchy, or use the direct solver. The "
                f"matrix may also be singular or indefinite."
            )
        if np.linalg.norm(b - matrix @ x) > max(_GROSS, settings.rtol) * np.linalg.norm(b):
            raise singular_error("rounding errors decide its solutions")
        return x

"""SciPy's Krylov methods, preconditioned by a PyAMG hierarchy that both directions share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import linalg

from tapekit.errors import InputError, SolveError
from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.solvers.direct import singular
from tapekit.solvers.protocol import Prepared
from tapekit.solvers.refinement import Gauge, is_symmetric, row_sums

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

    >>> import tapekit as tk
    >>> from tapekit.scipy import sparse
    >>> A = sparse.diags_array([2.0, 4.0], format="csr")
    >>> sparse.linalg.spsolve(A, tk.array([1.0, 1.0]), solver=tk.solvers.AMG())
    Array([0.5 , 0.25])
    """

    method: str | None = None
    rtol: float = 1e-10
    maxiter: int = 500
    hierarchy: Callable[[Matrix], Any] | None = None

    def __post_init__(self) -> None:
        if self.method not in (None, *_METHODS):
            raise InputError(f"method is one of {', '.join(_METHODS)}, and not {self.method!r}.")
        if not (1e-15 <= self.rtol < 1 and self.maxiter >= 1):
            raise InputError("AMG needs 1e-15 <= rtol < 1, and a maxiter of at least 1.")

    def setup(self, matrix: Matrix) -> Prepared:
        return _Multigrid(self, matrix)


def _smoothed_aggregation(matrix: Matrix, symmetric: bool) -> Any:
    try:
        import pyamg
    except ImportError as error:
        error.add_note("Install it with: pip install 'tapekit[amg]'")
        raise
    # Local weights need no random estimate of a spectral radius, so each replay is repeatable.
    return pyamg.smoothed_aggregation_solver(
        matrix,
        symmetry="symmetric" if symmetric else "nonsymmetric",
        smooth=("jacobi", {"omega": 4 / 3, "weighting": "local"}),
        presmoother=_SMOOTHER,
        postsmoother=_SMOOTHER,
        improve_candidates=[(_SMOOTHER[0], {"sweep": "symmetric", "iterations": 4}), None],
        max_coarse=200,
        max_levels=25,
        coarse_solver="pinv",
    )


class _Multigrid:
    def __init__(self, settings: AMG, matrix: Matrix) -> None:
        self.settings, self.matrix = settings, matrix
        sums = row_sums(matrix)
        if not sums.all():
            raise singular(f"its row {np.argmin(sums)} is zero")
        self.is_symmetric = is_symmetric(matrix)
        is_real_symmetric = self.is_symmetric and matrix.dtype.kind == "f"
        self.method = settings.method or ("cg" if is_real_symmetric else "gmres")
        own = matrix.copy()
        own.eliminate_zeros()  # PyAMG would take a stored zero for a connection.
        if settings.hierarchy is None:
            self.cycle = _smoothed_aggregation(own, self.is_symmetric)
        else:
            self.cycle = settings.hierarchy(own)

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
    def _gauge(self) -> Gauge:
        return Gauge(self.matrix)

    @cached_property
    def _transposed_gauge(self) -> Gauge:
        return Gauge(self.matrix.T)

    def solve(self, b: Value) -> Value:
        return self._solve(self._gauge, self.cycle, b)

    def solve_transposed(self, b: Value) -> Value:
        if self.is_symmetric:
            return self.solve(b)
        return self._solve(self._transposed_gauge, self._transposed_cycle, b)

    def _solve(self, gauge: Gauge, cycle: Any, b: Value) -> Value:
        settings, matrix, steps = self.settings, gauge.matrix, list[None]()

        def correct(load: Value, rtol: float) -> Value:
            if (done := len(steps)) >= settings.maxiter:
                return None
            x, _ = _METHODS[self.method](
                matrix,
                load,
                rtol=rtol,
                maxiter=settings.maxiter - done,
                M=cycle.aspreconditioner(),
                callback=lambda _: steps.append(None),
            )
            if len(steps) == done:
                steps.append(None)
            return x

        x, error = gauge.refined(b, settings.rtol, correct)
        if not error <= settings.rtol:
            raise SolveError(
                f"{self.method} with AMG missed its tolerance: after {len(steps)} iterations the "
                f"relative residual is {error:.2g}, and rtol is {settings.rtol:g}. Raise maxiter "
                f"or rtol, choose another method or hierarchy, or use the direct solver. The "
                f"matrix may also be singular or indefinite."
            )
        if np.linalg.norm(b - matrix @ x) > max(_GROSS, settings.rtol) * np.linalg.norm(b):
            raise singular("rounding errors decide its solutions")
        return x

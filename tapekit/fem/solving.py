"""Solves assembled systems: linear ones, and eigenproblems."""

# scikit-fem calls the free degrees of freedom I.
# ruff: noqa: E741

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from tapekit.arrays.origins import depends_on_taped
from tapekit.arrays.sparse import solving
from tapekit.arrays.sparse.operands import as_stored, is_sparse, part_of
from tapekit.errors import InputError
from tapekit.fem import skfem_solvers
from tapekit.fem.constraints import condense, dofs_of, like_load, vector_of
from tapekit.fem.mesh_uses import check_system
from tapekit.fem.rigid_modes import rigid_modes
from tapekit.scipy.sparse._eigen import eigsh
from tapekit.solvers.amg import AMG, on_free_rows
from tapekit.tape.tape_block import record_tape_block


def solve(
    A: Any,
    b: Any,
    x: Any = None,
    I: Any = None,
    solver: Any = None,
    *,
    D: Any = None,
    **options: Any,
) -> Any:
    """The `u` of `A @ u == b` that equals `x`, or zero, at `D` or outside `I`.

    It also takes what `condense`, `enforce`, `penalize` and `skfem.mpc` return.

    Args:
        A, b: The matrix and the right-hand side, which may have a column for each load. A sparse
            `b` makes it an eigenproblem of the symmetric pair.
        x: The values at `D`, in a vector of full length. The default is zero.
        I, D: The free degrees of freedom, or else the fixed ones.
        solver: One of `tapekit.solvers`, or of scikit-fem's. For a vector element, `AMG` gets the
            rigid modes.
        options: For a solver of scikit-fem's, or else for `eigsh`. The default is the `k=5`
            eigenvalues that are nearest to `sigma=10`, as in scikit-fem.

    Returns:
        `u`, or the eigenvalues and the eigenvectors.

    >>> import numpy as np
    >>> import tapekit as tk
    >>> from scipy import sparse
    >>> from tapekit import fem
    >>> A, b = sparse.csr_array([[2.0, -1.0], [-1.0, 2.0]]), tk.array([1.0, 1.0])
    >>> fem.solve(A, b, D=np.array([0]))
    Array([0. , 0.5])
    """
    is_function = skfem_solvers.is_function(solver)
    if not (is_sparse(A) or is_function):
        raise InputError(f"Expected a sparse matrix, and got a {type(A).__name__}.")
    if options and not (is_sparse(b) or is_function):
        raise InputError(f"A linear solve has no option {min(options)!r}. Set it on the solver.")
    if x is not None and I is None and D is None:
        raise InputError("x gives values for fixed degrees of freedom. Name those with D=.")
    check_system(A, b)
    given = I if D is None else D
    with record_tape_block("solve"):
        if D is not None or not (I is None or _is_condensed(A, x, I)):
            A, b, x, I = condense(A, b, x, I, D)
        if is_sparse(b):
            values, vectors = _eigenpairs(A, b, solver, options)
            return values, vectors if I is None else _expanded(vectors, x, I)
        if is_function:
            u = skfem_solvers.run(solver, A, b, options)
            return u if I is None else _expanded(u, x, I)
        if isinstance(solver, AMG) and not isinstance(I, tuple):
            solver = _with_modes(solver, A.shape[0] if I is None else len(x), I, given)
        entries, transposed = as_stored(A)
        u = solving.solve(entries, vector_of(b, A.shape[0], "b", columns=True), solver, transposed)
        return u if I is None else _expanded(u, x, I)


def _with_modes(solver: AMG, size: int, free: Any, dofs: Any) -> AMG:
    if solver.modes is None and solver.hierarchy is None:
        solver = replace(solver, modes=rigid_modes(size, dofs))
    return solver if free is None else on_free_rows(solver, dofs_of(free, size), size)


def _is_condensed(A: Any, x: Any, free: Any) -> bool:
    if x is None:
        return False
    return isinstance(free, tuple) or len(dofs_of(free, len(x))) == A.shape[0]


def _expanded(u: Any, x: Any, free: Any) -> Any:
    """`x`, or a column like it for each of `u`, with the rows `free` from `u`."""
    x = vector_of(x, len(x), "x")
    if isinstance(free, tuple):
        # Multipoint constraints give the places to add at, and a function for what to add.
        free, spread = dofs_of(free[0], len(x)), free[1]
        u = spread(u) if u.ndim == 1 else np.stack([spread(column) for column in u.T], axis=1)
    else:
        free = dofs_of(free, len(x))
        x = np.where(np.bincount(free, minlength=len(x)), 0.0, x)
    placing = csr_array((np.ones(len(free)), (free, np.arange(len(free)))), (len(x), len(free)))
    u = placing @ u
    return u + like_load(x, u) if depends_on_taped(x) or x.any() else u


def _eigenpairs(K: Any, M: Any, solver: Any, options: dict[str, Any]) -> Any:
    if solver is not None and not skfem_solvers.is_function(solver):
        raise InputError("An eigenproblem takes no linear solver. Pass k= and sigma= to solve.")

    def pairs(K: Any, M: Any) -> Any:
        if solver is None:
            return eigsh(K, M=M, **{"k": 5, "sigma": 10} | options)
        return skfem_solvers.run(solver, K, M, options)

    stiffness, mass = part_of(K).entries.pattern, part_of(M).entries.pattern
    alone = np.zeros(K.shape[0], bool)
    alone[stiffness.rows[stiffness.rows == stiffness.indices]] = True
    # Rows that `enforce` has cleared make the pair unsymmetric, and say that the mode is zero.
    enforced = alone & (np.diff(stiffness.indptr) == 1) & (np.diff(mass.indptr) == 0)
    if not enforced.any():
        return pairs(K, M)
    K, M, x, free = condense(K, M, D=enforced)
    values, vectors = pairs(K, M)
    return values, _expanded(vectors, x, free)

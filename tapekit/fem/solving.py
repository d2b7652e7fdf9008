"""Solves assembled systems, and projects functions onto a basis."""

# scikit-fem calls the free degrees of freedom I.
# ruff: noqa: E741

from __future__ import annotations

from typing import Any

import numpy as np
import skfem
from scipy.sparse import csr_array
from skfem.assembly.basis import AbstractBasis
from skfem.helpers import inner

from tapekit.arrays.array import is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.sparse import solving
from tapekit.arrays.sparse.operators import as_stored, is_sparse, part_of
from tapekit.errors import InputError
from tapekit.fem.assembly import assemble, check_basis, interpolate
from tapekit.fem.constraints import condense, dofs_of, like_load, vector_of
from tapekit.fem.fields import plain
from tapekit.scipy.sparse._eigen import eigsh
from tapekit.solvers.protocol import Solver
from tapekit.tape.working import record_tape_block


def solve(
    A: Any,
    b: Any,
    x: Any = None,
    I: Any = None,
    solver: Solver | None = None,
    *,
    D: Any = None,
    **options: Any,
) -> Any:
    """The `u` of `A @ u == b` that equals `x`, or zero, at `D` or outside `I`.

    It also takes what `condense`, `enforce`, `penalize` and `skfem.mpc` return. A dense `b` may
    have a column for each load. For a sparse `b` it gives eigenvalues and eigenvectors of the
    symmetric pair, and `options` go to `eigsh`: by default the `k=5` that are nearest to
    `sigma=10`, as in scikit-fem.
    """
    if not is_sparse(A):
        raise InputError(f"Expected a sparse matrix, and got a {type(A).__name__}.")
    if options and not is_sparse(b):
        raise InputError(f"A linear solve has no option {min(options)!r}. Set it on the solver.")
    if x is not None and I is None and D is None:
        raise InputError("x gives values for fixed degrees of freedom. Name those with D=.")
    with record_tape_block("solve"):
        if D is not None or not (I is None or _is_condensed(A, x, I)):
            A, b, x, I = condense(A, b, x, I, D)
        if is_sparse(b):
            values, vectors = _eigenpairs(A, b, solver, options)
            return values, vectors if I is None else _expanded(vectors, x, I)
        entries, transposed = as_stored(A)
        u = solving.solve(entries, vector_of(b, A.shape[0], "b", columns=True), solver, transposed)
        return u if I is None else _expanded(u, x, I)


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
    return u + like_load(x, u) if is_taped(x) or x.any() else u


def _eigenpairs(K: Any, M: Any, solver: Solver | None, options: dict[str, Any]) -> Any:
    if solver is not None:
        raise InputError("An eigenproblem takes no solver=. Pass k= and sigma= to solve itself.")
    options = {"k": 5, "sigma": 10} | options
    stiffness, mass = part_of(K).entries.pattern, part_of(M).entries.pattern
    alone = np.zeros(K.shape[0], bool)
    alone[stiffness.rows[stiffness.rows == stiffness.indices]] = True
    # Rows that `enforce` has cleared make the pair unsymmetric, and say that the mode is zero.
    enforced = alone & (np.diff(stiffness.indptr) == 1) & (np.diff(mass.indptr) == 0)
    if not enforced.any():
        return eigsh(K, M=M, **options)
    K, M, x, free = condense(K, M, D=enforced)
    values, vectors = eigsh(K, M=M, **options)
    return values, _expanded(vectors, x, free)


def project(*args: Any, **kwargs: Any) -> Any:
    """The coefficients of an L² projection, in either of scikit-fem's two forms.

    - `project(basis, interp, elements=None)` is `basis.project(interp, elements)`. A facet basis
      takes `facets`.
    - `project(fun, basis_from=None, basis_to=None, diff=None, I=None, expand=False)` is
      `skfem.project`.
    """
    onto_first = isinstance(args[0], AbstractBasis) if args else "basis" in kwargs
    with record_tape_block("project"):
        return (_project_onto if onto_first else _project_between)(*args, **kwargs)


def _project_onto(
    basis: Any, interp: Any, elements: Any = None, dtype: Any = None, *, facets: Any = None
) -> Any:
    mass, load = _projection(basis, interp)
    if isinstance(basis, skfem.FacetBasis):
        facets = elements if facets is None else facets
        return solve(mass, load, I=basis.get_dofs(basis.find if facets is None else facets))
    elements = basis.tind if elements is None else elements
    return solve(mass, load, I=None if elements is None else basis.get_dofs(elements=elements))


def _project_between(
    fun: Any,
    basis_from: Any = None,
    basis_to: Any = None,
    diff: int | None = None,
    I: Any = None,
    expand: bool = False,
) -> Any:
    if not callable(fun):
        fun = interpolate(basis_from, fun)
        fun = fun if diff is None else fun.grad[diff]
    mass, load = _projection(basis_to, fun)
    return solve(mass, load) if I is None else solve(*condense(mass, load, I=I, expand=expand))


def _projection(basis: Any, target: Any) -> tuple[Any, Any]:
    check_basis(basis)
    count = len(basis.basis[0])

    def mass(*arguments: Any) -> Any:
        return inner(arguments[:count], arguments[count:-1])

    def load(*arguments: Any) -> Any:
        return inner(arguments[:-1], parts)

    if not isinstance(target, skfem.LinearForm):
        parts = _at_quadrature_points(basis, target)
        target = skfem.LinearForm(load)
    return assemble(skfem.BilinearForm(mass), basis), assemble(target, basis)


def _at_quadrature_points(basis: Any, target: Any) -> tuple[Any, ...]:
    """A function of `x`, a number or a field, for each part of the element."""

    def called(part: Any) -> Any:
        return part(basis.default_parameters()["x"]) if callable(part) else part

    target, examples = called(target), basis.basis[0]
    parts = target if len(examples) > 1 and isinstance(target, tuple | list) else [target]
    values = [lift(called(part)) for part in parts]
    shapes, wanted = [value.shape for value in values], [example.shape for example in examples]
    if len(shapes) != len(wanted) or not all(map(_fits, shapes, wanted)):
        raise InputError(
            f"A projection onto this basis needs values of shapes {wanted}, and got {shapes}. "
            f"Turn coefficients into a field with interpolate, on a basis of the same quadrature."
        )
    values = [value if is_taped(value) else plain(value) for value in values]
    return tuple(map(np.broadcast_to, values, wanted))


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    same_rank = len(shape) == len(wanted)
    return not shape or (same_rank and all(n in (1, m) for n, m in zip(shape, wanted)))

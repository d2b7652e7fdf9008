"""3-D solves against adjoints by hand: on CHOLMOD with the extra `sparse`, on SuperLU without."""

import gc
import sys
from contextlib import contextmanager
from functools import partial, reduce
from itertools import cycle
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import scipy.sparse as sp
import skfem
from skfem.models.elasticity import linear_elasticity

from benchmarks.harness import Row, best_of, milliseconds
from benchmarks.recording import on_tapekit
from tapekit.scipy import sparse
from tapekit.solvers import supernodal


class Problem(NamedTuple):
    """The output is the sum of the squares of `u`, for `matrix(sparse, m) @ u == load`."""

    matrix: Any
    load: np.ndarray
    gradient: Any
    """From `m`, `u` and the adjoint."""
    start: np.ndarray


def elasticity():
    """A cantilever of trilinear bricks, 12,000 unknowns, by the densities of its cells."""

    def bricks(*shape):
        mesh = skfem.MeshHex.init_tensor(*(np.arange(k + 1.0) for k in shape))
        return skfem.Basis(mesh, skfem.ElementVector(skfem.ElementHex1()), intorder=2)

    cell, V = bricks(1, 1, 1), bricks(24, 12, 12)
    local, dofs = cell.element_dofs[:, 0], V.element_dofs.T
    Ke = linear_elasticity(0.58, 0.38).assemble(cell).toarray()[np.ix_(local, local)]
    rows, columns = np.repeat(dofs, 24, 1).ravel(), np.tile(dofs, 24).ravel()
    free = V.complement_dofs(V.get_dofs(lambda x: x[0] == 0))

    def matrix(sparse, rho):
        entries = (rho[:, None] ** 3 * Ke.ravel()).ravel()
        return sparse.coo_matrix((entries, (rows, columns))).tocsc()[free][:, free]

    def gradient(rho, u, adjoint):
        whole = np.zeros((2, V.N))
        whole[:, free] = u, adjoint
        return -3 * rho**2 * np.sum(whole[1][dofs] @ Ke * whole[0][dofs], axis=1)

    start = 0.6 + 0.05 * np.random.default_rng(0).standard_normal(len(dofs))
    return Problem(matrix, 1e-3 * (free % 3 == 2), gradient, start)


def poisson_3d(n=37):
    """50,000 unknowns, by the logarithm of the conductivity of each face."""
    line, same = sp.diags_array([1.0, -1.0], offsets=[0, -1], shape=(n + 1, n)), sp.eye_array(n)
    axes = [[line if k == axis else same for k in range(3)] for axis in range(3)]
    G = (n + 1) * sp.vstack([reduce(partial(sp.kron, format="csr"), a) for a in axes], format="csr")
    return Problem(
        lambda sparse, m: (G.T @ sparse.diags_array(np.exp(m)) @ G).tocsc(),
        np.ones(n**3),
        lambda m, u, adjoint: -np.exp(m) * (G @ u) * (G @ adjoint),
        0.1 * np.sin(0.01 * np.arange(G.shape[0])),
    )


def cholmod():
    """It analyses the pattern once."""
    from cvxopt import cholmod, matrix, spmatrix

    kept = []

    def factorise(A):
        lower = sp.tril(A).tocsc().tocoo()
        if not kept:
            K = spmatrix(lower.data, lower.row.astype(int), lower.col.astype(int))
            kept.extend([K, cholmod.symbolic(K)])
        kept[0].V = matrix(lower.data)
        cholmod.numeric(*kept)

        def solve(b):
            cholmod.solve(kept[1], x := matrix(b))
            return np.ravel(x)

        return solve

    return factorise


def superlu(**panels):
    options = {"SymmetricMode": True}
    return lambda A: sp.linalg.splu(A, "MMD_AT_PLUS_A", 0.0, options=options, **panels).solve


def by_hand(problem, factorise, m):
    solve = factorise(problem.matrix(sp, m))
    u = solve(problem.load)
    return problem.gradient(m, u, solve(2 * u))


def race(problem, peers, repeats):
    """The times of tapekit's replay and gradient, and of the best of the `peers`."""
    f = on_tapekit(
        lambda m: np.sum(sparse.linalg.spsolve(problem.matrix(sparse, m), problem.load) ** 2),
        problem.start,
    )
    found = []

    def at_new_points(gradient):
        points = cycle([problem.start * (1 + 1e-4 * k) for k in range(1, 8)])
        return lambda: found.append(gradient(next(points)))

    ways = [lambda m: (f(m), f.derivative())[1], *[partial(by_hand, problem, p) for p in peers]]
    ours, *theirs = best_of(*map(at_new_points, ways), repeats=repeats)
    np.testing.assert_allclose(found[0], found[1], atol=1e-8 * np.abs(found[1]).max())
    return ours, min(theirs)


def has_extra():
    if not (is_installed := any(library.is_installed() for library in supernodal.LIBRARIES)):
        print("The rows of the extra are left out: pip install 'tapekit[sparse]'", file=sys.stderr)
    return is_installed


@contextmanager
def without_extra():
    gc.collect()  # A pattern that still lived would keep its library.
    with patch.object(supernodal, "LIBRARIES", ()):
        yield
    gc.collect()


def rows():
    problems = {"`elasticity`": elasticity(), "Poisson on 37³": poisson_3d()}
    for name, problem in problems.items() if has_extra() else ():
        ours, theirs = race(problem, [cholmod()], 5)
        work = f"{name}, with the extra: replay and gradient"
        detail = milliseconds(tapekit=ours, CHOLMOD=theirs)
        yield Row(work, theirs / ours, "× CHOLMOD's speed", at_least=1.5, detail=detail)
    for name, problem in problems.items():
        with without_extra():
            ours, theirs = race(problem, [superlu(), superlu(relax=1, panel_size=16)], 2)
        detail = milliseconds(tapekit=ours, SuperLU=theirs)
        work = f"{name}, without the extra: replay and gradient"
        yield Row(work, ours / theirs, "× SuperLU", 1.0, detail=detail)

"""Near-null-space modes for `AMG`: given, or supplied by `fem.solve` for a vector element."""

import pickle
from functools import partial

import numpy as np
import pyamg
import pytest
import skfem
from numpy.testing import assert_allclose
from skfem.helpers import ddot, div, sym_grad

import tapekit as tk
from tapekit import fem
from tapekit.errors import InputError, SolveError
from tapekit.fem.rigid_modes import rigid_modes
from tapekit.scipy.sparse import linalg
from tapekit.solvers import AMG

MESH = skfem.MeshQuad.init_tensor(np.arange(97.0), np.arange(9.0))
BASIS = skfem.Basis(MESH, skfem.ElementVector(skfem.ElementQuad1()))
FIXED = BASIS.get_dofs(lambda x: x[0] == 0)
FREE = BASIS.complement_dofs(FIXED)
LOAD = 1e-3 * (np.arange(BASIS.N) % 2)
MODES = np.zeros((BASIS.N, 3))
MODES[::2, 0] = MODES[1::2, 1] = 1
MODES[::2, 2], MODES[1::2, 2] = -MESH.p[1], MESH.p[0]
FEW = 30
"""Iterations. They are enough for this beam only with its rigid modes."""


@skfem.BilinearForm
def elastic(u, v, w):
    return w.E * (ddot(sym_grad(u), sym_grad(v)) + div(u) * div(v))


def check(solve):
    """The compliance is inversely proportional to the modulus."""
    exact = LOAD @ skfem.solve(*skfem.condense(elastic.assemble(BASIS, E=1.0), LOAD, D=FIXED))
    f = tk.trace(lambda E: LOAD @ solve(fem.assemble(elastic, BASIS, E=E)), 1.0)
    assert_allclose([f(2.0), f.derivative(), f.hessian(1.0)], exact / np.array([2, -4, 4]), 1e-6)


@pytest.mark.parametrize(
    "solve",
    [
        lambda K, solver: fem.solve(K, LOAD, D=FIXED, solver=solver),
        lambda K, solver: fem.solve(K, LOAD, D=FIXED.flatten(), solver=solver),
        lambda K, solver: fem.solve(K, LOAD, I=FREE[::-1], solver=solver),
        lambda K, solver: fem.solve(*fem.condense(K, LOAD, D=FIXED), solver=solver),
    ],
)
def test_a_vector_element_gets_its_rigid_modes(solve):
    check(partial(solve, solver=AMG(rtol=1e-7, maxiter=FEW)))


def test_the_beam_needs_them():
    with pytest.raises(SolveError, match="missed its tolerance"):
        check(lambda K: linalg.spsolve(K[FREE][:, FREE], LOAD[FREE], solver=AMG("cg", 1e-7, FEW)))


@pytest.mark.parametrize("modes", [MODES, MODES[FREE]], ids=["all rows", "free rows"])
@pytest.mark.parametrize(
    "options",
    [
        lambda B: {"modes": B.tolist()},
        lambda B: {"modes": B, "hierarchy": pyamg.smoothed_aggregation_solver},
        lambda B: {"hierarchy": partial(pyamg.smoothed_aggregation_solver, B=B)},
    ],
)
def test_the_users_modes_with_fixed_degrees_of_freedom(options, modes):
    solver = AMG(rtol=1e-7, maxiter=FEW, **options(modes))
    check(lambda K: fem.solve(K, LOAD, D=FIXED, solver=solver))


@pytest.mark.parametrize(
    ("mesh", "element", "count"),
    [
        (skfem.MeshTri(), skfem.ElementTriP2(), 3),
        (skfem.MeshTri(), skfem.ElementTriMini(), 3),
        (skfem.MeshTet(), skfem.ElementTetP2(), 6),
        (skfem.MeshHex(), skfem.ElementHex1(), 6),
    ],
)
def test_rigid_modes_span_the_motions_without_strain(mesh, element, count):
    basis = skfem.Basis(mesh.refined(), skfem.ElementVector(element))
    modes = rigid_modes(basis.N, basis.get_dofs())
    assert np.linalg.matrix_rank(modes) == modes.shape[1] == count
    assert_allclose(elastic.assemble(basis, E=1.0) @ modes, 0, atol=1e-12)


def test_solvers_with_equal_modes_are_equal():
    assert AMG(modes=MODES) == pickle.loads(pickle.dumps(AMG(modes=MODES.copy())))
    assert len({AMG(modes=MODES), AMG(modes=MODES), AMG(modes=2 * MODES), AMG()}) == 3


def test_modes_that_do_not_fit():
    with pytest.raises(InputError, match="a row for each unknown"):
        check(lambda K: fem.solve(K, LOAD, D=FIXED, solver=AMG(modes=MODES.T)))
    with pytest.raises(InputError, match="a row for each unknown"):
        AMG(modes="rigid")
    with pytest.raises(InputError, match="finite"):
        AMG(modes=[np.nan])

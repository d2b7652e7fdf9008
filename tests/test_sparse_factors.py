"""The factorisations of a plain matrix are SciPy's own, and take taped right-hand sides."""

from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as spla
from numpy.testing import assert_allclose, assert_array_equal
from solve_checks import recorded

import tapekit as tk
from tapekit.scipy import sparse
from tapekit.scipy.sparse import linalg

LINE = sp.diags_array([-1.0, 4.0, -2.0], offsets=[-1, 0, 1], shape=(5, 5))
A, LOAD = sp.csc_array(sp.kronsum(LINE, LINE)), np.linspace(1, 2, 25)
CALLS = [
    ("splu", {}),
    ("splu", {"permc_spec": "NATURAL", "diag_pivot_thresh": 0}),
    ("splu", {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}),
    ("spilu", {"drop_tol": 0.1, "fill_factor": 2}),
]


@pytest.mark.parametrize("context", [nullcontext, tk.push_tape])
@pytest.mark.parametrize("dtype", [np.float32, float, complex])
@pytest.mark.parametrize(("name", "options"), CALLS)
def test_with_nothing_taped_all_is_scipys(name, options, dtype, context):
    matrix, load = A.astype(dtype), LOAD.astype(dtype)
    own = getattr(spla, name)(matrix, **options)
    with context():
        ours = getattr(linalg, name)(matrix, **options)
        matrix.data[:] = 1
        assert (ours.shape, ours.nnz) == (own.shape, own.nnz)
        assert (ours.L != own.L).nnz == (ours.U != own.U).nnz == 0
        assert_array_equal([ours.perm_r, ours.perm_c], [own.perm_r, own.perm_c])
        for trans in "NTH":
            assert_array_equal(ours.solve(load, trans), own.solve(load, trans), strict=True)


@pytest.mark.parametrize("context", [nullcontext, tk.push_tape])
def test_so_are_the_errors(context):
    neumann = sp.csc_array([[0.1 + 0.2, -0.3], [-0.3, 0.3]])
    with context():
        with pytest.raises(RuntimeError, match="exactly singular"):
            linalg.factorized(sp.csc_array(np.ones((2, 2))))
        with pytest.raises(ValueError, match="ColPerm"):
            linalg.splu(A, "NO_SUCH_ORDER")
        found = linalg.factorized(neumann)(np.array([1.0, -1.0]))
    assert_array_equal(found, spla.factorized(neumann)(np.array([1.0, -1.0])))


@pytest.mark.parametrize("trans", "NTH")
@pytest.mark.parametrize("shift", [0, 1j])
@pytest.mark.parametrize(("name", "options"), CALLS[1::2])
def test_taped_right_hand_sides(name, options, shift, trans):
    matrix = sp.csc_array(A + shift * sp.eye_array(25))
    ours, own = (getattr(lib, name)(matrix, **options) for lib in (linalg, spla))
    expected = ((1 + 2j) * own.solve(np.eye(25), trans)).imag
    f = recorded(lambda b: ours.solve((1 + 2j) * b, trans).imag, np.zeros(25))
    assert_allclose([f(LOAD), f.tlm(LOAD)], [expected @ LOAD] * 2)
    assert_allclose(f.derivative(adj_input=LOAD), LOAD @ expected)
    assert_allclose(f.jacobian(), expected, atol=1e-14)
    assert_allclose(f.jacobian(sparse=True).toarray(), expected, atol=1e-14)


@pytest.mark.parametrize("name", ["spsolve", "splu", "spilu"])
def test_a_solve_sorts_a_taped_matrix_as_scipy_does(name):
    def entries(x, lib=sparse):
        matrix = A @ lib.diags_array(x, format="csc") @ A
        getattr(lib.linalg, name)(matrix, *[LOAD] * (name == "spsolve"))
        return matrix.data

    assert_allclose(recorded(entries, LOAD)(LOAD**2), entries(LOAD**2, sp))


@pytest.mark.parametrize(
    "use", [lambda lu, m: lu.solve(m * m), lambda lu, m: m * lu.solve(np.ones(25))]
)
def test_factors_of_a_control_from_before_the_recording_are_no_constant(use):
    m = tk.array(LOAD)
    lu = linalg.splu(sparse.diags_array(m, format="csc"))
    with tk.push_tape():
        output = np.sum(use(lu, m))
    with pytest.raises(tk.TapeError, match="computed from the control"):
        tk.ReducedFunctional(output, tk.Control(m))

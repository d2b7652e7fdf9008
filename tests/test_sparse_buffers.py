"""Plain matrices that are made while recording, and then given taped values."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose
from sparse_checks import CLASSES, START, P, assert_as_scipy

import tapekit as tk
from tapekit.errors import UnsupportedError
from tapekit.scipy import sparse

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")


def line(sp):
    return sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(3, 3))


BUILDS = [
    lambda sp: line(sp).tolil(),
    lambda sp: (sp.eye(3) + line(sp) / 0.1**2).tolil(),
    lambda sp: (line(sp).T @ line(sp)).tocsc(),
    lambda sp: sp.kron(sp.eye_array(2), line(sp)).tocsr()[:3, :3],
    lambda sp: sp.eye(3, format="lil"),
    lambda sp: sp.diags_array([1.0, 2, 3], format="dok"),
    lambda sp: sp.lil_matrix(sp.csr_matrix(P)).copy(),
    lambda sp: sp.csr_matrix(P),
    lambda sp: sp.csr_array((3, 3)),
    lambda sp: sp.coo_array(([1.0, 2, 3], ([0, 0, 2], [1, 1, 2]))).tocsr(),
    lambda sp: copy.deepcopy(sp.csc_array(P)),
]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(
    "write",
    [
        "A[0, 0] = x[0] * x[1]; A[2, 0] += x[2]",
        "A[0, :] = 0; A[0, 0] = 1; A[[1, 2], [2, 2]] = x[:2]",
        "A.setdiag(A.diagonal() + x)",
        "A[1:, :] *= x[0]",
        "A *= x[0]; A /= x[1]",
    ],
)
def test_a_taped_value_is_written_into_a_plain_matrix(build, write):
    def model(sp, x):
        A = build(sp)
        exec(write, {"A": A, "x": x})
        return A

    assert_as_scipy(model)


def test_diagonals_are_set_in_their_own_format():
    def model(sp, x):
        A = line(sp)
        A.setdiag(x[:2], 1)
        return sp.linalg.spsolve(A.tocsc(), START)

    assert_as_scipy(model)


def test_positions_in_the_data_stay_valid():
    def model(sp, x):
        A = sp.csr_array(([1.0, 0, 3, 4], [2, 0, 1, 0], [0, 2, 4]))
        in_first_column = A.indices == 0
        A[0, 2] = x[0]
        A.data[in_first_column] += x[1:]
        return A

    assert_as_scipy(model)


@pytest.mark.parametrize(
    "alias", [lambda A: A.T, lambda A: A.data, lambda A: A.data[1:], sparse.csr_array, copy.copy]
)
def test_a_write_that_an_alias_would_miss_is_refused(alias):
    with tk.push_tape():
        A, k = sparse.csr_array(P), tk.array(2.0)
        other = alias(A)
        with pytest.raises(UnsupportedError, match=r"A = A\.copy\(\)"):
            A[0, 0] = k
        assert_allclose(A.toarray(), P)
    del other
    with tk.push_tape():
        A[0, 0] = k
        assert tk.compute_gradient(A.sum(), tk.Control(k)) == 1


def test_a_taped_dok_matrix_does_not_pass_for_an_empty_dictionary():
    with tk.push_tape():
        A = sparse.dok_array((2, 2))
        A[0, 0] = tk.array(0.5)
        with pytest.raises(UnsupportedError, match="tocoo"):
            A.items()


def test_a_matrix_of_integers_is_refused():
    with tk.push_tape(), pytest.raises(UnsupportedError, match=r"astype\(float\)"):
        sparse.lil_array((2, 2), dtype=int)[0, 0] = tk.array(0.5)


@pytest.mark.parametrize("format", ["lil", "csr", "dok"])
@pytest.mark.parametrize("write", ["A[0, 0] = x[0]", "A.setdiag(x)", "A[0, :] = x"])
def test_a_matrix_from_before_the_recording_names_the_remedy(format, write):
    A = line(sparse).asformat(format)
    with tk.push_tape(), pytest.raises(UnsupportedError, match=r"sparse\.lil_matrix\(A\)"):
        exec(write, {"A": A, "x": tk.array(START)})


@pytest.mark.parametrize("name", CLASSES)
def test_scipy_takes_a_buffer_as_its_own(name):
    with tk.push_tape():
        A = getattr(sparse, name)(P)
        assert isinstance(A, getattr(scipy.sparse, name))
        assert_allclose(scipy.sparse.linalg.spsolve(A.tocsc(), P @ START), START)
        assert_allclose(scipy.sparse.hstack([A, A @ A]).toarray(), np.hstack([P, P @ P]))
        restored = pickle.loads(pickle.dumps(A))
    assert type(restored) is getattr(scipy.sparse, name)
    assert_allclose(restored.toarray(), P)

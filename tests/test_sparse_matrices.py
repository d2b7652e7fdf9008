"""Taped sparse matrices, and SciPy's own beside taped arrays. The rules are in cases/sparse.py."""

import gc
import operator
import weakref

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose
from sparse_checks import CLASSES, FORMATS, POINT, START, P, assert_as_scipy, functional, names

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import BranchError, InputError, UnsupportedError
from tapekit.ops import sparse_sharing
from tapekit.ops.sparse_pattern import Pattern
from tapekit.scipy import sparse


@pytest.mark.parametrize("name", CLASSES)
def test_scipy_hands_each_operator_over(name):
    """This rests on the private names of SciPy's operator dispatch."""
    A = getattr(scipy.sparse, name)(P)
    for symbol in (operator.matmul, operator.mul, operator.add, operator.sub):
        for other in (lambda sp, x: x, lambda sp, x: x * P, lambda sp, x: sp.diags(x)):
            assert_as_scipy(lambda sp, x, s=symbol, other=other: s(A, other(sp, x)))
            assert_as_scipy(lambda sp, x, s=symbol, other=other: s(other(sp, x), A))
    assert_as_scipy(lambda sp, x: x[0] * A * x[1] / x[2])
    assert_as_scipy(lambda sp, x: A.dot(x) + A.dot(sp.diags_array(x)).dot(x))


@pytest.mark.parametrize("name", CLASSES)
def test_classes_stand_for_scipys(name):
    ours, theirs = getattr(sparse, name), getattr(scipy.sparse, name)
    assert type(ours(P)) is theirs
    assert isinstance(theirs(P), ours)
    with tk.push_tape():
        assert isinstance(ours(P), theirs)
        A = ours(tk.array(P))
        assert isinstance(A, ours) and sparse.issparse(A) and A.format == name[:3]
        assert sparse.isspmatrix(A) == name.endswith("matrix")
        assert not isinstance(A, sparse.coo_array if name != "coo_array" else sparse.csr_array)
        assert isinstance(A, theirs) and scipy.sparse.issparse(A)
        assert scipy.sparse.isspmatrix_csr(A) == (name == "csr_matrix")
        assert type(A.value) is theirs
        assert_allclose(A.value.toarray(), P)


def test_plain_input_gives_scipys_objects():
    with tk.push_tape():
        assert isinstance(sparse.diags_array(tnp.ones(3)), scipy.sparse.dia_array)
        triplets = tnp.ones(2), (tnp.zeros(2), tnp.ones(2))
        assert sparse.csr_matrix(triplets, shape=(2, 2))[0, 1] == 2
        assert scipy.sparse.isspmatrix_csr(sparse.bmat([[sparse.eye(2), None]], format="csr"))
        assert type(sparse.linalg.spsolve(sparse.csc_array(P), START)) is np.ndarray
    assert type(sparse.diags(tk.array(START).value)) is scipy.sparse.dia_matrix
    assert sparse.linalg.lsqr is scipy.sparse.linalg.lsqr


@pytest.mark.parametrize(
    "build",
    [
        lambda sp, x: sp.diags_array(x).tocsr(),
        lambda sp, x: sp.csr_array(P) @ sp.diags_array(x) @ sp.csr_array(P.T),
        lambda sp, x: sp.csr_array(P) - sp.diags_array(x + np.diag(P)),
        lambda sp, x: sp.csr_matrix(x[:, None] * P),
        lambda sp, x: sp.bmat([[sp.diags(x), x[:, None]]]),
        lambda sp, x: sp.kron(sp.diags(x), P),
    ],
)
def test_entries_that_are_zero_when_recorded(build):
    assert_as_scipy(build, start=np.zeros(3))


def test_eliminating_zeros_keeps_those_that_are_taped():
    def model(sp, x):
        A = sp.diags_array(x).tocsr()
        A.eliminate_zeros()
        return A

    assert_as_scipy(model, start=np.zeros(3))


def test_what_reads_the_non_zeros_is_guarded():
    f = functional(lambda sp, x: sp.find(sp.diags_array(x))[2], np.array([1.0, 0, 2]))
    assert_allclose(f([3.0, 0, 4]), [3, 4])
    with pytest.raises(BranchError):
        f(POINT)


@pytest.mark.parametrize("format", FORMATS)
def test_a_plain_matrix_replays_as_it_was_then(format):
    def model(sp, x):
        A = scipy.sparse.csr_array(P).asformat(format)
        for _ in range(3):
            x = A @ x + (A + sp.diags_array(x)) @ START / 9
            if format in ("lil", "dok"):
                A[0, 0] *= 0.5
            else:
                A.data *= 0.5
        return x

    assert_as_scipy(model)


def test_a_change_in_one_entry_of_a_large_matrix_is_seen():
    def model(sp, x):
        A, u = scipy.sparse.eye_array(999, format="csr"), x[0] * np.ones(999)
        for i in range(12):
            A.data[i] = 2.0
            u = A @ u
        return u[:14]

    assert_as_scipy(model)


def test_later_writes_reach_a_matrix_only_where_scipy_shares_the_data():
    def model(sp, x):
        data, rows, columns = 2 * x, np.array([2, 0, 1]), np.array([0, 1, 1])
        triplets = data, (rows, columns)
        copies = sp.csr_array(triplets), sp.coo_array(triplets, copy=True), sp.diags_array(data)
        sharing = sp.coo_array(triplets), sp.csr_array((data, [1, 0, 1], [0, 2, 2, 3]))
        data[0] = x[1] * x[2]
        return np.concatenate([A.toarray().ravel() for A in copies + sharing])

    assert_as_scipy(model)


def test_a_scipy_matrix_whose_data_was_replaced():
    def model(sp, x):
        A = scipy.sparse.csc_array(np.eye(3)[::-1])
        A.data = x * x
        return A @ x + sp.linalg.spsolve(A, START)

    assert_as_scipy(model)


@pytest.mark.parametrize("dtype", [int, bool, np.float32, complex])
def test_plain_matrices_of_any_type(dtype):
    A = scipy.sparse.coo_array(P.astype(dtype))
    assert_as_scipy(lambda sp, x: np.real((A @ sp.diags_array(x) + A) @ x + A @ x))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_dense_operands_as_scipy_takes_them():
    for other in (P.tolist(), np.matrix(P), np.asfortranarray(P), np.arange(3)):
        assert_as_scipy(lambda sp, x, other=other: sp.diags(x).tocsr() * other)
        assert_as_scipy(lambda sp, x, other=other: other @ sp.diags_array(x))
    assert_as_scipy(lambda sp, x: (sp.diags(x) + P) * P)
    assert_as_scipy(lambda sp, x: sp.diags(x).todense() * sp.csr_matrix(P).sum(axis=1))
    assert_as_scipy(lambda sp, x: sp.diags([[x[0], 1, x[1]], [2, x[2]]], [0, 1], dtype=float))
    assert_as_scipy(lambda sp, x: sp.coo_array(([x[0], 2, x[1]], ([0, 1, 1], [1, 0, 0]))))
    assert_as_scipy(lambda sp, x: sp.csr_array(P[0]) @ x + sp.coo_array(x) @ P)


@pytest.mark.parametrize("name", ["csr_array", "csc_matrix"])
@pytest.mark.parametrize(
    "use",
    [
        lambda A: np.abs(A).sum(1),
        lambda A: np.sqrt(np.abs(np.negative(A))),
        lambda A: np.tanh(np.conj(A)),
        lambda A: np.float64(2) * A + (P - A) + (P + A) + P @ A,
        lambda A: P * A,
        lambda A: A.multiply(np.float64(0) < A),
    ],
)
def test_numpys_functions_and_operators_on_a_taped_matrix(name, use):
    def model(sp, x):
        return use(getattr(sp, name)(sp.diags_array(x) @ sp.csr_array(P)))

    assert_as_scipy(model, start=2 * POINT)


@pytest.mark.parametrize("use", [np.exp, lambda A: np.add(A, A), lambda A: np.sqrt(A, out=P + 0)])
def test_other_ufuncs_name_the_remedy(use):
    with tk.push_tape(), pytest.raises(UnsupportedError, match=r"A\.data or A\.toarray"):
        use(sparse.diags_array(tk.array(START)))


def test_an_adjfloat_scales_a_taped_matrix():
    with tk.push_tape():
        a, x = tk.AdjFloat(2.0), tk.array(START)
        A = a * sparse.diags_array(x) * a + sparse.diags([a], [1], shape=(3, 3))
        f = tk.ReducedFunctional(A.sum(), tk.Control(a))
    assert f(3.0) == pytest.approx(9 * 6 + 2 * 3)
    assert f.derivative() == pytest.approx(6 * 6 + 2)


@pytest.mark.parametrize("name", ["lil_matrix", "lil_array", "dok_matrix", "dok_array"])
def test_assembly_entry_by_entry_is_one_operation_on_the_matrix(name):
    def model(sp, x):
        A = getattr(sp, name)((5, 5))
        A[0, 0] = 3.0
        A[np.ix_([0, 2], [0, 3])] += x[:2] * P[::2, ::2]
        for e in range(4):
            for i, j in np.ndindex(2, 2):
                A[e + i, e + j] += x[e % 3] * (1 if i == j else -1)
        A[4, :] = 0
        A[4, 4] = 1
        return A.tocsr() @ np.arange(5.0) ** 2

    assert names(assert_as_scipy(model)).count("assign") <= 2


def random_edit(rng, A, x):
    def index():
        start = int(rng.integers(-4, 3))
        return [start, slice(None), slice(start, None, 2), rng.permutation(4)[:2]][rng.integers(4)]

    where = index(), index()
    source = [0, 1.5, x[rng.integers(3)], None, "block"][rng.integers(5)]
    if source is None:
        A[where] = A[where] * x[0]
    elif isinstance(source, str):
        A[np.ix_([3, 1], [0, 1, 2])] += x * rng.random((2, 3))
    else:
        A[where] = source


@pytest.mark.parametrize("seed", range(25))
def test_random_assignments(seed):
    def model(sp, x):
        rng = np.random.default_rng(seed)
        full = np.concatenate([x, x[:1]]) * (rng.random((4, 4)) < 0.5)
        A = full if sp is scipy.sparse else sp.csr_array(full.T).T.asformat(FORMATS[seed % 7])
        for _ in range(8):
            random_edit(rng, A, x)
        return A

    assert_as_scipy(model)


def test_looking_while_recording_is_off_changes_nothing():
    def model(sp, x):
        A = sp.diags_array(x).tolil()
        A[0, 2] = x[0] * x[1]
        B = A.tocsr()
        A[1, 0] = x[2]
        with tk.stop_annotating():
            assert A.toarray()[1, 0] == x[2] and B.data.size == 4
            B.T @ B
        B.data *= 2
        return A + B.T @ B

    assert_as_scipy(model)


def test_a_loop_of_writes_into_the_data_assembles_once():
    def model(sp, x):
        A = sp.csr_array(x * (1 + P))
        for row in (0, 2):
            A.data[A.indptr[row] : A.indptr[row + 1]] = row + 1
        A *= x[0]
        return A @ x

    assert names(assert_as_scipy(model)).count("sparse") == 2


def test_pattern_work_is_done_once(monkeypatch):
    G, calls = scipy.sparse.csr_array(P), []
    of_triplets = Pattern.of_triplets
    monkeypatch.setattr(Pattern, "of_triplets", lambda *a: calls.append(1) or of_triplets(*a))

    def model(sp, x):
        for _ in range(5):
            A = sp.eye_array(3) + G.T @ sp.diags_array(np.exp(x)) @ G
            x = sp.linalg.spsolve(A[[0, 1, 2]].tocsc(), x)
            counts.append(len(calls))
        return x

    counts = []
    f = functional(model)
    f(POINT), f.jacobian()
    assert set(counts) == {len(calls)} and calls


def test_nothing_outlives_its_tape():
    gc.collect()
    before = len(sparse_sharing._results)
    A = scipy.sparse.csr_array(P)
    f = functional(lambda sp, x: sp.linalg.spsolve(A @ sp.diags(x), sp.linalg.spsolve(A, A @ x)))
    tape = weakref.ref(f.tape)
    assert len(sparse_sharing._results) > before
    del f
    while gc.collect():
        pass
    assert tape() is None and len(sparse_sharing._results) <= before


@pytest.mark.parametrize("name", CLASSES)
def test_a_plain_matrix_is_not_scaled_in_place(name):
    A = getattr(scipy.sparse, name)(P)
    with tk.push_tape():
        with pytest.raises(UnsupportedError, match="in place"):
            A *= tk.array(2.0)
        with pytest.raises(UnsupportedError, match="in place"):
            A /= tk.array(2.0)
    assert_allclose(A.toarray(), P)


def assign(A, index, source):
    A[index] = source


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda A, x: A @ x[:2], InputError, "mismatch"),
        (lambda A, x: A + A[:2], InputError, "inconsistent shapes"),
        (lambda A, x: A + 1, UnsupportedError, "identity"),
        (lambda A, x: A[3, 0], IndexError, "length 3"),
        (
            lambda A, x: sparse.coo_array((x, ([0] * 3,) * 2), (10**6,) * 2).toarray(),
            MemoryError,
            "GB",
        ),
        (lambda A, x: sparse.linalg.lsqr(A, START), UnsupportedError, "no taped version"),
        (lambda A, x: A.max(axis=0), UnsupportedError, "toarray"),
        (lambda A, x: A.maximum(1), UnsupportedError, "toarray"),
        (lambda A, x: A.tolil().rows, UnsupportedError, "setdiag"),
        (lambda A, x: setattr(A, "indices", A.indices[::-1]), UnsupportedError, "new matrix"),
        (lambda A, x: A.astype(int), UnsupportedError, "no derivative"),
        (lambda A, x: assign(A, (0, 0), 1j), UnsupportedError, "astype"),
        (lambda A, x: assign(A, 0, x[:2]), InputError, "do not fit"),
        (lambda A, x: sparse.diags([x, x[:1], x[:1]], [0, 1]), InputError, "diagonals"),
        (lambda A, x: sparse.coo_array((x, ([0, 1, 5], [0, 1, 2])), (3, 3)), InputError, "index"),
        (lambda A, x: sparse.coo_array((x, ([0, 1, 0.5], [0, 1, 2]))), InputError, "whole"),
        (lambda A, x: sparse.csr_array((x, [0, 1, 7], [0, 3]), (1, 3)), InputError, "indices"),
        (lambda A, x: sparse.bmat([[A, A[:2]]]), InputError, "dimensions"),
        (lambda A, x: np.asarray(A), UnsupportedError, "A.toarray"),
        (lambda A, x: scipy.sparse.csr_array(A), ValueError, "taped"),
        (lambda A, x: scipy.sparse.diags([x], [0]), UnsupportedError, "tapekit.scipy.sparse"),
        (lambda A, x: scipy.sparse.linalg.spsolve(A.value, x), UnsupportedError, "tapekit.scipy"),
        (lambda A, x: A.value.multiply(A), UnsupportedError, "on the taped"),
        (lambda A, x: A.value.multiply(x), UnsupportedError, "csr_array"),
        (lambda A, x: assign(A.value.tolil(), (0, 0), x[0]), UnsupportedError, "while recording"),
    ],
)
def test_misuse_is_refused_and_loses_nothing(misuse, error, words):
    with tk.push_tape():
        x = tk.array(START)
        A = sparse.diags_array(x).tocsr()
        with pytest.raises(error, match=words):
            misuse(A, x)
        assert_allclose((A @ x).value, START**2)


def test_upwinding_with_maximum_and_masks():
    def model(x, sparse=sparse):
        A = sparse.csr_matrix(sparse.diags(x) @ sparse.csr_matrix(P - 1))
        parts = A.maximum(0), A.minimum(A.T), A.maximum(sparse.eye(3)), (A * A).multiply(A != A.T)
        return np.concatenate([*(B @ x for B in parts), A.max() * A.getnnz(0), A.min() * x])

    with tk.push_tape():
        x = tk.array(START)
        f = tk.ReducedFunctional(model(x), tk.Control(x))
        g = tk.ReducedFunctional((sparse.diags(x) > 0) @ x, tk.Control(x))
    assert_allclose(f(POINT), model(POINT, scipy.sparse))
    change = model(POINT + 1e-6 * START, scipy.sparse) - model(POINT - 1e-6 * START, scipy.sparse)
    assert_allclose(f.tlm(START), change / 2e-6, atol=1e-6)
    with pytest.raises(BranchError):
        g(POINT)


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_assignments_between_writes_into_the_data_do_not_assemble(format, monkeypatch):
    monkeypatch.delattr("tapekit.arrays.sparse.edits.Edits.applied")
    with tk.push_tape():
        x = tk.array(START)
        rows, columns = np.indices((3, 3)).reshape(2, -1)
        A = sparse.coo_array((np.ravel(x[:, None] * P), (rows, columns))).asformat(format)
        for i in range(2):
            A.data[:] *= 2
            A[i, :] = 0
            A[i, i] = x[2]
        f = tk.ReducedFunctional(A.toarray(), tk.Control(x))
    assert_allclose(f(POINT), POINT[2] * np.array([[2, 0, 0], [0, 1, 0], 4 * P[2]]))


def test_data_keeps_its_order_where_scipy_keeps_it():
    def model(sp, x):
        C = sp.coo_array((x, ([2, 0, 1], [0, 1, 0])))
        G = scipy.sparse.csr_array(([1.0, 0, 3, 4], [2, 0, 1, 0], [0, 2, 4]))
        alike = 2 * C, -C, C.T / x[0], C.real.copy(), x[0] * G, G.T * x[1], (x[2] * G).tocoo()
        return np.concatenate([np.append(x[0] * A.nnz, A.data) for A in alike])

    assert_as_scipy(model)


@pytest.mark.parametrize("format", ["csr", "csc"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_triplets_of_a_compressed_matrix_line_up_with_its_data(format, transposed):
    def model(sp, x):
        A = sp.diags_array(x) @ sp.csr_array(P)
        A = (A.T if transposed else A).asformat(format).sorted_indices()
        rows = A.tocoo().row
        A.data[rows == 0] = 0
        return A

    assert_as_scipy(model)


@pytest.mark.parametrize("name", ["csr_array", "csc_matrix"])
@pytest.mark.parametrize(
    "use",
    [
        lambda A, x: A[[0, 2], 1],
        lambda A, x: A[2, [0, 2]].toarray(),
        lambda A, x: A[np.array([[0], [2]]), 2],
        lambda A, x: A[P > 0],
        lambda A, x: A[A > 0],
        lambda A, x: A.count_nonzero(axis=0) * x + A.count_nonzero(),
        lambda A, x: A.multiply(A >= 0.1),
        lambda A, x: A[:1].multiply(A[:, :1]),
        lambda A, x: A[[0]].multiply(P),
        lambda A, x: (1j * A).conj().T.imag,
        lambda A, x: sum(row @ x for row in A),
    ],
)
def test_parts_masks_and_broadcasts(name, use):
    assert_as_scipy(lambda sp, x: use(getattr(sp, name)(x[:, None] * P), x), point=abs(POINT))


def test_a_sparse_vector():
    def model(sp, x):
        v, A = sp.csr_array(x), sp.csr_array(P) @ sp.diags_array(x)
        v[1] = x[0] ** 2
        products = (A @ v).toarray() + (v @ A).toarray() + P @ v + v @ v
        return np.concatenate([products, v.nonzero()[0] * v[2], sp.linalg.spsolve(A, v)])

    assert_as_scipy(model)


def test_assignments_reach_the_data_that_is_held():
    def model(sp, x):
        A = sp.csr_array(x * (1 + P * P))
        data = A.data
        A[[0, 2], :] = A[[1, 0], :] * x[0]
        A.sum_duplicates()
        return data

    assert_as_scipy(model)


def test_the_norm_of_a_column_of_zeros_has_a_slope_of_zero():
    f = functional(lambda sp, x: sp.linalg.norm(sp.diags_array(x), axis=0), np.array([1.0, 0, -2]))
    assert_allclose(f.jacobian(), np.diag([1, 0, -1]))

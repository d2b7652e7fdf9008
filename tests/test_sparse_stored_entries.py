"""A program sees the entries that SciPy would store, and shares them where SciPy would."""

import copy
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sparse_checks import POINT, START, P, assert_as_scipy, functional
from sparse_programs import random_program, run

import tapekit as tk
from tapekit.errors import BranchError, SolveError, UnsupportedError
from tapekit.scipy import sparse

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")

G = scipy.sparse.csr_array(P)
ZERO, HOLED = np.zeros(3), np.array([0.7, 0, -1.25])
DROPPING = [
    "sp.csr_matrix(np.diag(x))",
    "sp.csc_array(x[:, None] * P)",
    "sp.diags_array(x).tocsr()",
    "sp.diags_array(x) @ G",
    "sp.bmat([[sp.diags(x), None], [None, sp.diags(x) @ G]], format='csr')",
]


def program(build, lines):
    def model(sp, x):
        names = {"sp": sp, "x": x, "np": np, "P": P, "G": G, "copy": copy}
        exec(f"A = {build}; {lines}", names)
        return names["y" if "y" in names else "A"]

    return model


@pytest.mark.parametrize("build", DROPPING)
@pytest.mark.parametrize(
    "use",
    [
        "A.data = np.exp(A.data)",
        "A.data += 1",
        "y = A.data.mean()",
        "y = A.sum() / A.nnz",
        "y = A.sum() / len(A.data)",
        "y = A.sum() * np.diff(A.indptr)",
        "y = A.data * A.indices",
        "y = x * np.all(A.data != 0) + np.sum(A.data > -9) + np.sum(A.indices > 0)",
    ],
)
def test_what_depends_on_the_stored_entries_holds_while_they_stay(build, use):
    f = assert_as_scipy(program(build, use))
    with pytest.raises(BranchError, match="sparse matrix"):
        f(HOLED)
    assert_allclose(
        functional(program(build, use), HOLED)(2 * HOLED),
        functional_of_scipy(program(build, use), 2 * HOLED),
    )


def functional_of_scipy(model, x):
    result = model(scipy.sparse, x)
    return result.toarray() if scipy.sparse.issparse(result) else result


@pytest.mark.parametrize("build", DROPPING)
@pytest.mark.parametrize(
    "use",
    [
        "A.data *= 2",
        "A.data /= 2 + x[0]",
        "A.data[:] *= x[1]",
        "A.data = -np.sin(A.data * 3) ** 3",
        "A.data -= A.data * np.nan_to_num(A.data) / 2",
        "y = np.sum(A.data**2) + A.data @ A.data + A.data.sum()",
        "A.data[(A.indices == 1) | np.isin(A.indices, [0])] = 0",
        "A = A.tocoo(); A.data[A.row != A.col] = 0",
        "A.data[abs(A.data) > 3] = 0",
        "A.data[A.indptr[-2] : A.indptr[-1]] = 0",
        "assert np.isfinite(A.data).all() and not np.any(np.isnan(A.data))",
        "B = A.copy(); B.data = 2 * A.data; y = A + 3 * B",
        "A.data[A.indptr[1] : A.indptr[2]] = 0; A[1, 1] = 1; A.eliminate_zeros()",
        "C = A.tocoo(); y = sp.csr_array((x[0] * C.data, (C.col, C.row)), shape=A.shape)",
        "y = getattr(sp, A.format + '_array')((A.data**3, A.indices, A.indptr), shape=A.shape)",
        "repr(A), str(A.data), f'{A.nnz} {A.count_nonzero()}', A.data.dtype",
    ],
)
def test_what_does_not_holds_from_zero_and_back(build, use):
    f = assert_as_scipy(program(build, use), start=ZERO)
    g = assert_as_scipy(program(build, use), point=ZERO)
    f(ZERO)
    assert_allclose(f.jacobian(), g.jacobian())


@pytest.mark.parametrize("build", DROPPING)
def test_a_zero_that_is_not_listed_and_would_move_has_no_derivative(build):
    f = functional(program(build, "y = A.data @ np.cos(A.indices) + x @ x"), HOLED)
    with pytest.raises(SolveError, match="from triplets"):
        f.derivative()


def test_triplets_keep_their_zeros():
    build = "sp.csr_array((x[[0, 1, 2, 0]], ([2, 0, 1, 2], [0, 1, 1, 0])))"
    assert_as_scipy(program(build, "A.data = np.exp(A.data) / A.nnz"), start=ZERO)


def test_the_data_of_a_product_lines_up_with_that_of_a_plain_one():
    def model(sp, x):
        observed = G.T @ scipy.sparse.diags_array(START) @ G
        assert not observed.has_sorted_indices
        return (G.T @ sp.diags_array(x) @ G).data - observed.data

    assert_as_scipy(model, start=2 * START)


def test_a_long_loop_of_sums_lists_its_entries():
    def model(sp, x):
        A = sp.diags_array(x) @ G
        for _ in range(400):
            A = A / 2 + G @ G
        return A.data

    assert_as_scipy(model)


@pytest.mark.parametrize(
    "lines",
    [
        "y = A.T; A[0, 0] = x[2]",
        "y = copy.copy(A); A *= x[0]",
        "y = sp.csr_matrix(A); A.data[0] = 5",
        "B = A.T; A[0, 1] = x[2]",
        "y = A.T.copy(); A[0, 1] = x[2]",
        "y = sp.diags(x) + sp.diags(x[:2], 1); B = y.tocsr(); B[0, 0] = 1",
        "A = A.tocsc(); y = A.data; A.sum_duplicates(); A *= 2",
    ],
)
def test_writes_reach_what_they_reach_in_scipy(lines):
    assert_as_scipy(program("sp.diags_array(x) @ G", lines))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("y = A.T; A[0, 1] = x[2]", "added entries"),
        ("y = sp.csr_array(A); A[0, :] = 0", "added entries"),
        ("y = A.real; A *= 2", "not followed"),
        ("y = A.real; A *= 2; A.real", "not followed"),
        ("y = A.reshape(1, 9); A.data[0] = 2", "not followed"),
        ("B = A.asformat('coo'); B.data *= 2", "not followed"),
        ("A.data[0] = 1; B = A.tocoo(); A.data[1] = 2; y = B.data", "not followed"),
        ("A = A.tolil(); sp.lil_array(A)[0, 0] = 1", "not followed"),
        ("d = 2 * x; y = sp.dia_array((d, 0), shape=(3, 3)); d[0] = 1", "not followed"),
        ("y = sp.hstack([sp.coo_array((x, ([0, 0, 2], [1, 1, 2])))] * 2).data[0]", "sum_duplic"),
    ],
)
def test_what_scipy_would_give_otherwise_is_refused(lines, words):
    with pytest.raises(UnsupportedError, match=words):
        functional(program("sp.diags_array(x) @ G", lines))


def test_random_programs_give_scipys_numbers_or_raise():
    points, outcomes = [START, HOLED, ZERO, POINT], Counter()
    for seed in range(100):
        lines, start = random_program(seed), points[seed % 3]
        try:
            f = functional(lambda sp, x, lines=lines: run(lines, sp, x), start)
        except UnsupportedError:
            continue
        for point in points:
            try:
                found = f(point)
            except BranchError:
                assert point is not start
                continue
            assert_allclose(found, run(lines, scipy.sparse, point.copy()), atol=1e-12)
            outcomes[point is start] += 1
    assert outcomes[True] >= 90 and outcomes[False] >= 50


def test_the_data_is_a_control():
    with tk.push_tape():
        A = sparse.csr_array(np.diag(tk.array(START)))
        control = tk.Control(A.data)
        f = tk.ReducedFunctional(A @ START, control)
    assert_allclose(f(POINT), POINT * START)

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg

import tapekit as tk
from tapekit.errors import InputError, SolveError, UnsupportedError
from tapekit.scipy import sparse
from tapekit.scipy.sparse.linalg import eigsh

RNG = np.random.default_rng(0)


def functional(function, at):
    with tk.push_tape():
        x = tk.array(at)
        return tk.ReducedFunctional(function(x), tk.Control(x))


def laplacian(nx, ny):
    def line(n):
        return sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n))

    return sparse.kronsum(line(nx), line(ny), format="csr")


def plate(density, shape, k, **options):
    """Simply supported, with a stiffness that goes with the cube of the density."""
    curvature = laplacian(*shape)
    stiffness = curvature @ sparse.diags_array(density**3) @ curvature
    return eigsh(stiffness, k, M=sparse.diags_array(density), sigma=0, **options)


def taylor_rates(f, at):
    direction = np.random.default_rng(1).exponential(1, at.shape) - 0.5
    value, slope = f(at), np.sum(f.derivative() * direction)
    assert f.tlm(direction) == pytest.approx(slope, rel=1e-8)
    bend = np.sum(f.hessian(direction) * direction)
    steps = 0.008 / 2 ** np.arange(3)
    first = np.array([f(at + h * direction) - value - h * slope for h in steps])
    return [-np.diff(np.log2(abs(rest))) for rest in (first, first - steps**2 * bend / 2)]


def assert_taylor_rates(f, at):
    first, second = taylor_rates(f, at)
    assert first == pytest.approx(2, abs=0.1) and second == pytest.approx(3, abs=0.15)


def test_the_lowest_frequencies_of_a_plate():
    f = functional(lambda x: np.sqrt(plate(x, (12, 9), 4)[0]) @ [4, 3, 2, 1], np.ones(108))
    assert_taylor_rates(f, RNG.uniform(0.7, 1.3, 108))


def test_the_modes_of_a_plate():
    weights = RNG.normal(size=(108, 3))
    f = functional(lambda x: np.sum(weights * plate(x, (12, 9), 3)[1]), np.ones(108))
    assert_taylor_rates(f, RNG.uniform(0.9, 1.1, 108))


@pytest.mark.parametrize(
    "function",
    [
        lambda values, vectors: values[1] + values[2],
        lambda values, vectors: np.sum(values[1:] ** -2.0),
        lambda values, vectors: np.sum(np.sum(vectors[:, 1:] ** 2, axis=1) ** 2),
        lambda values, vectors: vectors[17, 0],
    ],
)
def test_symmetric_functions_of_a_double_eigenvalue_on_a_square(function):
    f = functional(lambda x: function(*plate(x, (10, 10), 3)), np.ones(100))
    assert_taylor_rates(f, np.ones(100))


@pytest.mark.parametrize(
    ("k", "function"),
    [
        (3, lambda values, vectors: values[1]),
        (3, lambda values, vectors: vectors[17, 2]),
        (2, lambda values, vectors: np.sum(values)),
        (2, lambda values, vectors: np.sum(vectors**4)),
    ],
)
def test_anything_else_raises_there(k, function):
    f = functional(lambda x: function(*plate(x, (10, 10), k)), np.ones(100))
    direction = RNG.random(100)
    for sweep in (f.derivative, lambda: f.tlm(direction), lambda: f.hessian(direction)):
        with pytest.raises(SolveError, match="is repeated"):
            sweep()
    f(1 + np.sin(np.arange(100) / 20) / 3)
    assert f.tlm(direction) == pytest.approx(f.derivative() @ direction)


def test_a_cluster_that_is_cut_does_no_harm_unless_it_is_used():
    at = np.array([1.0, 3, 3, 3, 3, 5, 6, 7, 8, 9])

    def lowest(x):
        coupling = sparse.coo_array(([0.5, 0.5], ([0, 9], [9, 0])))
        return eigsh(sparse.diags_array(x) + coupling, 2, which="SA")[1][9, 0]

    assert_taylor_rates(functional(lowest, at), at)


@pytest.mark.parametrize("sigma", [None, 2.0])
@pytest.mark.parametrize("which", ["LM", "SM", "LA", "SA", "BE"])
def test_the_same_eigenvalues_as_scipy_in_the_same_order(which, sigma):
    def both(x):
        a = sparse.diags_array(x).tocsc()
        options = {"which": which, "sigma": sigma}
        return [eigsh(a, 3, **options)[0], eigsh(a, 3, return_eigenvectors=False, **options)]

    at = np.arange(-10.3, 11)
    assert np.array(functional(both, at + 4)(at)) == pytest.approx(np.array(both(at)))


def test_signs_stay_across_recordings_and_replays():
    f, g = (functional(lambda x: plate(x, (12, 9), 4)[1], np.ones(108)) for _ in range(2))
    recorded = f(np.ones(108))
    assert np.array_equal(recorded, g(np.ones(108)))
    for _ in range(5):
        assert np.all(np.sum(recorded * f(RNG.uniform(0.9, 1.1, 108)), axis=0) > 0.5)


def test_the_rigid_mode_of_a_free_chain():
    def lowest(springs):
        strain = sparse.csr_array(np.diff(np.eye(20), axis=0))
        return eigsh(strain.T @ sparse.diags_array(springs) @ strain, 3, sigma=-0.1)[0][1]

    assert_taylor_rates(functional(lowest, np.ones(19)), RNG.uniform(1, 2, 19))


@pytest.mark.parametrize("convert", [lambda a: a.tocoo(), sparse.csc_matrix, lambda a: a.toarray()])
def test_any_format_and_a_constant_stiffness(convert):
    stiffness, at = laplacian(3, 2).astype(int), RNG.uniform(1, 2, 6)
    f = functional(lambda x: eigsh(convert(stiffness), 5, np.diag(x), which="SA")[0], at)
    values, vectors = scipy.linalg.eigh(stiffness.toarray(), np.diag(at))
    assert f.jacobian() == pytest.approx(-(values * vectors**2).T[:5])


def test_an_eigenvalue_needs_no_solve_and_its_vector_one_factor(monkeypatch):
    from tapekit.solvers import eigen

    calls, splu = [], eigen.splu
    monkeypatch.setattr(eigen, "splu", lambda *a, **k: calls.append(1) or splu(*a, **k))
    functional(lambda x: plate(x, (6, 5), 3)[0][0], np.ones(30)).derivative()
    assert not calls
    f = functional(lambda x: plate(x, (6, 5), 1)[1][3, 0], np.ones(30))
    f.derivative(), f.tlm(np.ones(30)), f.hessian(np.ones(30))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: eigsh(sparse.triu(a), 2), SolveError, "symmetric A"),
        (lambda a: eigsh(a * np.nan, 2), SolveError, "not finite"),
        (lambda a: eigsh(a, 30), InputError, "from 1 to 29"),
        (lambda a: eigsh(a, 2, laplacian(2, 2)), InputError, "one size"),
        (lambda a: eigsh(a, 2, which="LR"), InputError, "which"),
        (lambda a: eigsh(a, 2, sigma=1.0, mode="buckling"), UnsupportedError, "swap"),
        (lambda a: eigsh(a, 2, sigma=a[0, 0]), UnsupportedError, "sigma.value"),
        (lambda a: eigsh(a, 2, sigma=0, OPinv=np.eye(30)), UnsupportedError, "OPinv"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        functional(lambda x: call(x * laplacian(6, 5))[0], 1.0)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_units_do_not_matter(unit):
    def mode(x, unit):
        return eigsh(unit * laplacian(12, 9), 3, sparse.diags_array(x), sigma=0)[1][17, 2]

    at = RNG.uniform(1, 2, 108)
    expected, found = (functional(lambda x, u=u: mode(x, u), at).derivative() for u in (1, unit))
    assert found == pytest.approx(expected, rel=1e-9)

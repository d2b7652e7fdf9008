"""Unsymmetric eigenvalues, filters, exponentials, distances and masked arrays, at their edges."""

import operator

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.signal
import scipy.sparse
import scipy.sparse.linalg
import scipy.stats

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import BranchError, SolveError, UnsupportedError
from tapekit.scipy import interpolate, linalg, optimize, signal, stats
from tapekit.scipy.sparse.linalg import eigs, expm_multiply
from tapekit.scipy.spatial.distance import cdist

RNG = np.random.default_rng(0)


def functional(model, at):
    with tk.push_tape():
        x = tk.array(at)
        return tk.ReducedFunctional(model(x), tk.Control(x))


def agrees(f, plain, x, h=1e-4):
    below, at, above = (plain(x + step) for step in (-h, 0, h))
    assert f(x) == pytest.approx(at, rel=1e-9)
    assert f.derivative() == pytest.approx((above - below) / (2 * h), rel=1e-5, abs=1e-7)
    assert f.tlm(1.0) == pytest.approx(f.derivative(), rel=1e-8, abs=1e-12)
    assert f.hessian(1.0) == pytest.approx((above - 2 * at + below) / h**2, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    "others", [np.zeros((3, 3)), np.eye(3, k=1)], ids=["repeated", "defective"]
)
def test_eigenvalues_that_are_not_used_need_not_be_simple(others):
    mixing = RNG.random((5, 5)) + np.eye(5)

    def matrix(a):
        core = linalg.block_diag(tnp.array([[0, 1], [a, 0]]), others)
        return mixing @ core @ np.linalg.inv(mixing)

    agrees(functional(lambda a: linalg.eigvals(matrix(a)).real.max(), 9.0), np.sqrt, 4.0)
    f = functional(lambda a: linalg.eigvals(matrix(a)).real, 4.0)
    for sweep in (lambda: f.derivative(np.ones(5)), lambda: f.tlm(1.0), f.jacobian):
        with pytest.raises(SolveError, match="is repeated"):
            sweep()


def test_a_singular_pencil_gives_its_finite_eigenvalues():
    n = 12
    second = n**2 * (np.eye(n, k=1) + np.eye(n, k=-1) - 2 * np.eye(n))
    second[[0, -1]], mass = np.eye(n)[[0, -1]], np.diag([0.0, *np.ones(n - 2), 0.0])

    def growth(speed):
        values = linalg.eigvals(second + speed * n * mass @ np.eye(n, k=1), mass)
        return values[np.isfinite(values)].real.max()

    agrees(functional(growth, 0.0), growth, 0.5, 1e-3)


def test_eigs_refuses_a_repeated_eigenvalue_of_which_it_found_one_copy():
    line = scipy.sparse.diags_array([-1.2, 2.0, -0.8], offsets=[-1, 0, 1], shape=(6, 6))
    square = scipy.sparse.kronsum(line, line)
    f = functional(lambda a: np.sort(eigs(a * square, 2, sigma=0)[0].real), 1.0)
    assert f.derivative([1, 0]) == pytest.approx(4 - 4 * 0.96**0.5 * np.cos(np.pi / 7))
    with pytest.raises(SolveError, match="is repeated"):
        f.derivative([0, 1])


def test_a_large_spectrum_has_numpys_order():
    a = RNG.standard_normal((150, 150))
    f = functional(lambda x: np.linalg.eigvals(x).imag, a)
    assert f(a.T) == pytest.approx(np.linalg.eigvals(a.T).imag, abs=1e-9)


def test_a_real_spectrum_that_turns_complex_is_guarded():
    f = functional(lambda a: np.linalg.eigvals(tnp.array([[0, 1], [a, 0]])).max(), 4.0)
    assert f.derivative() == pytest.approx(0.25)
    with pytest.raises(BranchError, match=r"astype\(complex\)"):
        f(-4.0)


def test_a_long_filter_is_scipys_and_its_own_adjoint_reversed():
    (b, a), x = scipy.signal.butter(4, 0.2), RNG.standard_normal(5000)
    f = functional(lambda x: signal.lfilter(b, a, x), np.zeros(5000))
    assert f(x) == pytest.approx(scipy.signal.lfilter(b, a, x), abs=1e-12)
    assert f.derivative(x) == pytest.approx(scipy.signal.lfilter(b, a, x[::-1])[::-1], abs=1e-12)


def test_an_exponential_takes_the_steps_that_each_point_needs():
    laplacian = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(40, 40))
    start = RNG.random(40)

    def heat(time):
        return expm_multiply(time * laplacian, start)[3]

    f = functional(heat, 0.0)
    assert (f.derivative(), f.hessian(1.0)) == pytest.approx(
        ((laplacian @ start)[3], (laplacian @ laplacian @ start)[3])
    )
    agrees(f, heat, 30.0, 1e-2)


def test_distances_of_points_to_themselves_have_a_hessian():
    points = RNG.random((3, 2))

    def spread(s):
        moved = points * tnp.array([s, 1.0])
        return np.sum(np.exp(-cdist(moved, moved)))

    agrees(functional(spread, 1.0), spread, 2.0)


def test_a_function_as_the_metric():
    f = functional(lambda x: cdist(x, np.eye(2), lambda u, v: u @ v), np.ones((1, 2)))
    assert f([[3, 4]]).tolist() == [[3, 4]]


@pytest.mark.parametrize("degree", [1, 3, 5])
def test_a_surface_is_scipys_on_its_knots_and_beyond(degree):
    x, y, z = np.arange(7.0), np.arange(8.0) ** 1.5, RNG.random((7, 8))
    options = {"kx": degree, "ky": degree, "bbox": [-1, 7, None, None]}
    places = np.arange(-2.0, 9), np.append(y, 30)
    f = functional(lambda z: interpolate.RectBivariateSpline(x, y, z, **options)(*places), 0 * z)
    assert f(z) == pytest.approx(scipy.interpolate.RectBivariateSpline(x, y, z, **options)(*places))


def test_a_scale_that_is_not_positive_gives_nan_as_in_scipy():
    f = functional(lambda scale: stats.norm.cdf(1, scale=scale), 1.0)
    assert np.isnan(f(-1.0))
    assert stats.norm.fit([1, 3]) == (2, 1)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda a: linalg.eig(a, left=True), "left eigenvectors"),
        (lambda a: cdist(a, a, "hamming"), "for the metrics"),
        (lambda a: cdist(a, a, w=np.ones(4)), "without weights"),
        (lambda a: interpolate.RectBivariateSpline(range(4), range(4), a, s=1), "s=0"),
        (
            lambda a: expm_multiply(scipy.sparse.linalg.aslinearoperator(np.eye(4)), a),
            "matrix itself",
        ),
        (lambda a: scipy.stats.norm.pdf(a), r"Use tapekit\.scipy\.stats\.norm"),
        (lambda a: stats.gamma.pdf(a, 2), "tapekit.primitive"),
        (lambda a: a + tnp.ma.masked_less(a, 0), "not recorded"),
        (lambda a: (operator.iadd(b := 2 * a, tnp.ma.array(a)), b)[1], "np.where"),
        (lambda a: (operator.setitem(b := 2 * a, 0, tnp.ma.array(a)[0]), b)[1], "np.where"),
        (lambda a: a * float(tnp.ma.masked_less(a, 0).mean()), "np.where"),
        (lambda a: np.asarray(tnp.ma.array(a).filled(0)), "np.where"),
        (lambda a: np.ma.sum(tnp.ma.array(a)) * a, "np.where|Expected numbers"),
        (lambda a: np.add(1, tnp.ma.array(a), out=np.zeros((4, 4))), "np.where"),
    ],
)
def test_refusals(model, words):
    with pytest.raises(UnsupportedError, match=words):
        functional(model, np.eye(4))


@pytest.mark.filterwarnings("ignore:Warning. converting a masked element")
def test_a_masked_array_is_drawn_with_its_mask():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes, hidden = figure.subplots(), np.eye(3, dtype=bool)

    def model(x):
        field = x * np.arange(9.0).reshape(3, 3)
        masked = tnp.ma.array(field, mask=hidden)
        for drawn in (axes.imshow(masked.T, vmax=masked.max()), axes.pcolormesh(2 * masked)):
            assert np.array_equal(drawn.get_array().mask, hidden)
        assert axes.contourf(tnp.ma.masked_where(field > 7, field)).zmax == 7
        axes.quiver(masked, masked)
        (line,) = axes.plot(masked[0])
        assert np.isnan(line.get_xydata()[0, 1])
        return field.sum()

    f = functional(model, 1.0)
    figure.draw_without_rendering()
    assert (f(2.0), f.derivative()) == (72, 36)
    assert type(tnp.ma.array(tnp.ones(2))) is np.ma.MaskedArray


def test_root_scalar_with_a_bracket():
    def root(a):
        return optimize.root_scalar(lambda t: t**3 - a, bracket=(0, 3), xtol=1e-14).root

    agrees(functional(root, 1.0), np.cbrt, 8.0)

"""`tapekit.numpy`: its arrays take in taped values, and pass for ndarrays until then."""

import copy
import io
import pickle
from collections import deque

import numpy as np
import pytest
import scipy
import scipy.sparse as sp
from plainly import agrees

import tapekit as tk
import tapekit.numpy as tnp

BUFFERS = """
np.zeros(4); np.ones((2, 2)); np.full(4, 2.0); np.zeros((2, 2), order="F"); np.zeros(4, "f8")
np.array([1.0, 2, 3, 4]); np.array([1, 2, 3, 4], float); np.asarray([[1.0, 2], [3, 4]])
np.array([1.0, 2], ndmin=2); np.ascontiguousarray([1.0, 2]); np.asfortranarray(np.eye(2))
np.zeros_like([1.0, 2]); np.ones_like(np.arange(4), dtype=float); np.full_like([1.0, 2], 3)
np.linspace(0, 1, 4); np.linspace(0, 1, 4, retstep=True)[0]; np.logspace(0, 1, 4)
np.arange(4.0); np.arange(0, 1, 0.25); np.arange(4) * 0.5; np.sin((np.arange(4) + 0.5) / 4)
np.arange(4).astype(float); np.arange(4).reshape(2, 2) / 2; np.exp(np.arange(4))
np.meshgrid([1.0, 2], [3.0, 4])[1]; np.meshgrid(np.arange(2), np.arange(2))[0] * 0.5
np.mgrid[0:1:2j, 0:1:2j][0]; np.mgrid[:2, :2][1] * 0.5; np.indices((2, 2))[0] / 2
np.eye(2); np.identity(2); np.diag([1.0, 2]); np.tri(2); np.outer([1.0, 2], [1, 2])
np.where(np.linspace(0, 1, 4) < 0.5, 2.0, 1.0); 1.0 * (np.linspace(0, 1, 4) < 0.5)
(np.linspace(0, 1, 4) < 0.5).astype(float); np.where(np.arange(4) < 2, 2.0, 1.0)
np.concatenate(([0.0], [1, 2])); np.hstack([1.0, 2.0]); np.tile([1.0, 2], 2); np.r_[0.0, 1:3]
np.repeat(0.5, 3); np.pad([1.0, 2], 1); np.copy([1.0, 2]); np.fromiter(range(3), float)
np.fromfunction(lambda i, j: i + j, (2, 2)); np.loadtxt(["1 2", "3 4"])
np.random.default_rng(1).normal(size=4); np.random.RandomState(1).rand(2, 2)
(np.random.seed(1), np.random.randn(4))[1]; np.ones(4).copy(); np.ones(6)[1:-1]
np.ones(4)[[0, 0, 1]]; np.cumsum(np.ones(4)); np.ones((2, 2)) @ np.ones(2); -np.ones(3)
sp.eye(3) @ np.ones(3); np.fft.irfft(np.fft.rfft(np.ones(4))); copy.deepcopy(np.ones(3))
np.zeros(3, like=np.ones(2)); np.array([np.ones(2), np.zeros(2)]); np.ones((2, 3)).T.flatten()
np.array([np.ones(2), np.zeros(2)]).sum(axis=0); np.array(np.ones(3)); np.ones(3).astype(float)
"""


@pytest.mark.parametrize("text", BUFFERS.strip().replace("\n", "; ").split("; "))
def test_a_buffer_takes_in_taped_values(text):
    def model(x, np):
        buffer = eval(text, {"np": np, "sp": sp, "copy": copy})
        alias = buffer[::-1]
        buffer[0] = x[0] * x[1]
        buffer += x[2]
        return alias

    agrees(model)


@pytest.mark.parametrize(
    "build",
    [
        lambda x, np: np.array([[x[0], 1], [x[1] * x[2], x[3]]]),
        lambda x, np: np.array([x, 2 * x], dtype=np.float64).T,
        lambda x, np: np.array((x[:2], [1, x[0]]), ndmin=3),
        lambda x, np: np.full((2, 4), x) * np.full(4, x[0]),
        lambda x, np: np.full_like([1.0, 2.0], x[1]),
        lambda x, np: np.fromiter((entry**2 for entry in x), float),
        lambda x, np: np.concatenate(([x[0]], [x[1], 2])),
        lambda x, np: np.sum([x, x**2], 0) * np.max([x[0], x[2]]) + np.dot([1, 2], [x[0], x[1]]),
        lambda x, np: np.array(deque([x, x**2])),
        lambda x, np: np.r_[x[0], x, 0:2],
        lambda x, np: np.r_[x.reshape(2, 2), np.eye(2)],
        lambda x, np: np.r_[np.ones((2, 4)), np.eye(4)[:2]] * x,
        lambda x, np: np.c_[x, x**2],
        lambda x, np: np.c_[x[0], 1, x[1:3][None]],
        lambda x, np: np.c_[x.reshape(1, 2, 2), np.ones((1, 2, 2))],
        lambda x, np: np.full_like(x[0], 2.7, dtype=int) * np.full_like(1, 2.7) * x,
        lambda x, np: np.diag([x[0], x[1]]),
        lambda x, np: np.where([True, False], [x[0], x[1]], 0),
        lambda x, np: x if np.isscalar(x[0]) and not np.isscalar(x) else -x,
    ],
)
def test_arrays_from_taped_values(build):
    agrees(build)


def test_like_works_on_numpy_itself():
    def model(x, _):
        buffer = np.zeros(3, like=x) + np.full(3, x[0], like=x) + np.arange(3.0, like=x)
        buffer[1:] = np.array([x[1], x[2]], like=x)
        return np.asarray(buffer, like=x)

    agrees(model)


def test_asarray_aliases_and_array_copies():
    def model(x, np):
        buffer = np.zeros(4)
        same, other = np.asarray(buffer), np.array(buffer)
        buffer[:] = x
        later = np.array(buffer)
        np.asarray(buffer, float)[0] = 5
        return same + 2 * other + 3 * later

    agrees(model)


def test_real_and_imaginary_parts_are_views():
    def model(x, np):
        z = np.zeros((2, 2), complex)
        real, turned = z.real, z.T.imag
        real[0, 0] = 3
        turned[0] = x[:2]
        z *= np.exp(1j * x[2])
        z.real *= 2
        z[1].imag[[0, 0]] = x[2:]
        real[real > 1] = x[3]
        turned[np.argmax(x[:2]), 1] += 1
        return np.stack([real, turned])

    agrees(model)


def test_shuffling_a_buffer():
    rows, expected = tnp.eye(5), np.eye(5)
    tnp.random.default_rng(0).shuffle(rows)
    np.random.default_rng(0).shuffle(expected)
    tnp.random.default_rng(1).shuffle(x=rows)
    np.random.default_rng(1).shuffle(x=expected)
    assert np.array_equal(rows, expected)


def test_a_buffer_from_before_the_recording():
    buffer = tnp.zeros(3)
    inner = buffer[1:]
    with tk.push_tape() as tape:
        buffer[0] = 2 * np.sum(np.cos(inner))
        assert not tape.get_blocks()
        x = tk.array([1.0, 2.0])
        inner[:] = x
        f = tk.ReducedFunctional(buffer @ buffer, tk.Control(x))
    assert f([3, 4]) == 41
    assert f.derivative().tolist() == [6, 8]


def test_the_rest_is_numpy():
    from tapekit.numpy.fft import rfft
    from tapekit.numpy.random import default_rng

    assert (tnp.sin, tnp.roll, tnp.float64, tnp.linalg) == (np.sin, np.roll, np.float64, np.linalg)
    assert rfft is np.fft.rfft
    assert isinstance(default_rng(0), np.random.Generator)
    assert default_rng(3).integers(10**9) == np.random.default_rng(3).integers(10**9)
    for plain in (tnp.zeros(2, int), tnp.array([True]), tnp.array(["a"]), tnp.full(2, 1)):
        assert type(plain) is np.ndarray
    assert repr(tnp.arange(3)) == "array([0, 1, 2])"
    assert type(pickle.loads(pickle.dumps(tnp.arange(3)))) is np.ndarray
    assert (tnp.ones(2, np.float32) * 2.0).dtype == np.float32
    assert type(tnp.ones(2)[0]) is type(tnp.ones(2).sum()) is np.float64
    with pytest.raises(AttributeError):
        tnp.no_such_function  # noqa: B018


MODULES = "fft integrate interpolate linalg ndimage optimize signal spatial stats"
SCIPY = {name: getattr(scipy, name) for name in MODULES.split()}


def saved_and_loaded(a):
    file = io.BytesIO()
    np.save(file, a)
    return np.load(io.BytesIO(file.getvalue()))


USES = """
linalg.solve(a, v); linalg.expm(a); linalg.toeplitz(v); linalg.eigh(a)[0]; linalg.norm(a)
linalg.solve_banded((1, 1), a, v); linalg.lu_solve(linalg.lu_factor(a), v); fft.dct(v)
linalg.block_diag(a, a); linalg.circulant(v); linalg.lstsq(a, v)[0]; linalg.sqrtm(a)
interpolate.interp1d(v, v)(v); interpolate.CubicSpline(v, a)(v); spatial.cKDTree(a).query(a)[0]
interpolate.RegularGridInterpolator((v, v), a)((v, v)); spatial.distance.cdist(a, a)
integrate.solve_ivp(lambda t, y: -a @ y, (0, 1), v).y; integrate.odeint(lambda y, t: -v * y, v, v)
integrate.simpson(v, x=v); integrate.cumulative_trapezoid(v, v); stats.norm.pdf(v)
optimize.minimize(lambda y: (y - v) @ (y - v), 0 * v).x; optimize.fsolve(lambda y: a @ y - v, v)
optimize.least_squares(lambda y: a @ y - v, v).x; ndimage.gaussian_filter(a, 1); ndimage.zoom(a, 2)
signal.convolve2d(a, a); signal.fftconvolve(v, v); signal.lfilter(v, v, a); stats.zscore(v)
sp.csr_matrix(a).toarray(); sp.diags([v, v[1:]], [0, 1]).toarray(); sp.kron(a, a).toarray()
sp.coo_matrix((v, (v - 1, v - 1)), shape=(3, 3)).toarray(); sp.spdiags(a, [-1, 0, 1]).toarray()
sp.linalg.spsolve(sp.csc_matrix(a), v); sp.linalg.cg(sp.csr_matrix(a), v)[0]
sp.linalg.gmres(sp.csc_matrix(a), v)[0]; v * sp.csr_matrix(a)
sp.csr_matrix(a).multiply(v).toarray(); sp.csr_matrix(a) + a; sp.csr_matrix(a).dot(v)
np.arange(4)[v.astype(int)]; np.arange(3)[v > 1]; np.polyfit(v, v, 1); np.histogram(v)[0]
np.ma.masked_less(v, 2).sum(); np.unique(a); np.vectorize(float)(v); np.matrix(a) * a; v.tolist()
np.polynomial.Polynomial(v)(v); saved_and_loaded(a); pickle.loads(pickle.dumps(a)); sorted(v)
np.testing.assert_allclose(a, a) is None; v.view(np.int64); a.astype(np.float32); max(v); a.item(1)
np.lib.stride_tricks.sliding_window_view(v, 2); np.apply_along_axis(np.sum, 0, a); a.flat[4]
sp.linalg.aslinearoperator(sp.eye(3)) @ v; sp.coo_array(a).dot(v); np.ma.ones(3) * v
np.ones(3).dot(v); np.result_type(v) == float; [int(i) for i in v]; a.argsort(); v.base is None
"""


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("text", USES.strip().replace("\n", "; ").split("; "))
def test_a_constant_passes_for_an_ndarray(text):
    def run(module):
        a = module.array([[4.0, 1, 0], [1, 5, 2], [0, 2, 6]])
        v = module.array([1.0, 2, 3])
        return np.asarray(eval(text, {**globals(), **SCIPY, "a": a, "v": v}))

    with tk.push_tape() as tape:
        found, expected = run(tnp), run(np)
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert found.dtype == expected.dtype
    assert not tape.get_blocks()


def test_a_plain_alias_of_a_constant_follows_it_and_refuses_taped_values():
    with tk.push_tape():
        x, buffer = tk.array(2.0), tnp.linspace(0, 1, 3)
        plain = np.asarray(buffer)[1:]
        buffer[1] = 7
        assert plain[0] == 7
        with pytest.raises(tk.TapeError, match="shares this array's memory"):
            buffer[1] = x
        mine = np.zeros(3)
        with pytest.raises(tk.TapeError, match="shares this array's memory"):
            tnp.asarray(mine)[0] = x
        del plain
        buffer[1] = x
    assert buffer.value.tolist() == [0, 2, 1]


def test_a_range_of_taped_bounds_has_the_type_of_a_plain_one():
    with tk.push_tape():
        three, half = tk.array(3.0), tk.array(0.5)
        assert tnp.arange(three).dtype == float
        assert tnp.arange(0, 2, half, dtype=int).tolist() == [0, 0, 0, 0]
        assert tnp.arange(half, three, 1.5, dtype=int).tolist() == [0, 2]


def test_a_cast_that_has_to_keep_the_values():
    with tk.push_tape():
        assert tk.array([1.0, 2.0]).astype(int, casting="same_value").tolist() == [1, 2]
        with pytest.raises(ValueError, match="could not cast 'same_value'"):
            tk.array([1.5]).astype(int, casting="same_value")

"""Complex values and Fourier transforms in kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from checkpoint_schedules import Revolve
from comparing import assert_close, assert_same_sweeps, build, check, functional
from emulation import emulate

import tapekit as tk
import tapekit.scipy.fft
import tapekit.scipy.ndimage
import tapekit.scipy.sparse
from tapekit.backends.native import fourier
from tapekit.backends.native.complex_functions import COMPLEX_FUNCTIONS


def waves(*shape):
    return np.sin(1.3 * np.arange(1, np.prod(shape) + 1) ** 1.1).reshape(shape)


def turned(x):
    """Complex, with parts that are unrelated."""
    return x * (0.6 + 0.3j) + 1j * x * x * waves(*x.shape)[::-1]


def misfit(z, np):
    """Both parts of each entry count, and differently."""
    weights = np.asarray(waves(z.size).reshape(z.shape))
    return np.sum(weights * z.real + (z.imag + weights) ** 2 + z.real * z.imag) / z.size


def check_fused(model, x0, **options):
    f = check(model, x0, **options)
    assert "not fused" not in f.summary()
    return f


TRANSFORMS = [
    ("fft", (1,), {}),
    ("fft", (8,), {"norm": "ortho"}),
    ("ifft", (60,), {}),
    ("fft", (18,), {"norm": "forward"}),
    ("ifft", (17,), {}),
    ("fft", (9, 26), {}),
    ("ifft", (77, 5), {"axis": 0}),
    ("fft", (2, 20, 3), {"axis": 1, "n": 32}),
    ("fft", (19, 9), {"axis": 0}),
    ("ifft2", (3, 6, 16), {"s": (4, 16), "norm": "ortho"}),
    ("fftn", (4, 3, 5), {"axes": (2, 0)}),
    ("rfft", (2,), {}),
    ("rfft", (48,), {}),
    ("rfft", (34,), {"norm": "forward"}),
    ("rfft", (12, 9), {"axis": 0}),
    ("rfft2", (9, 16), {}),
    ("rfftn", (3, 4, 7), {"norm": "ortho"}),
    ("irfft", (17,), {}),
    ("irfft", (5, 8), {"n": 19}),
    ("irfft", (4, 10), {"axis": 0, "norm": "forward"}),
    ("irfft2", (10, 9), {}),
    ("irfftn", (2, 5, 3), {"s": (4, 6, 2), "axes": (1, 2, 0)}),
    ("hfft", (5, 7), {}),
    ("ihfft", (5, 12), {}),
]


@pytest.mark.parametrize(("name", "shape", "options"), TRANSFORMS, ids=str)
def test_a_transform_is_numpy_s(emulated, name, shape, options):
    def model(x, np, steps):
        given = x * x if name.startswith(("r", "ih")) else turned(x)
        return misfit(getattr(np.fft, name)(given, **options), np)

    check_fused(model, waves(*shape))


@pytest.mark.parametrize("kind", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["dct", "dst"])
def test_a_cosine_or_sine_transform_is_scipy_s(emulated, name, kind):
    def model(x, np, steps):
        fft = tk.scipy.fft if isinstance(x, tk.Array) else scipy.fft
        y = getattr(fft, name)(x * x, kind, axis=0) + getattr(fft, f"i{name}n")(
            x, kind, norm="ortho"
        )
        z = getattr(fft, name)(turned(x[0]), kind, norm="forward")
        return misfit(y + z + getattr(fft, name)(x[1], kind, orthogonalize=True), np)

    check_fused(model, waves(2, 5))


@pytest.mark.parametrize("width", [2, 4, 8])
def test_transforms_in_any_lanes_and_shares(monkeypatch, width):
    emulate(monkeypatch, as_if_large=True)
    monkeypatch.setattr(fourier, "processor", lambda: SimpleNamespace(lanes=width))
    monkeypatch.setattr(fourier, "_CACHE_PERIOD", 11)
    monkeypatch.setattr(fourier, "_SHARED", 1)

    def model(x, np, steps):
        spectrum = np.fft.fftshift(np.fft.rfft2(x)) * np.fft.fft(x)[:, :11]
        return np.sum(np.fft.irfft2(spectrum) * np.fft.irfft(x[:, 9:]))

    check_fused(model, waves(11, 20))


def test_a_spectral_model_in_machine_code():
    k = np.fft.rfftfreq(16, 1 / 16) + 1j * np.fft.fftfreq(12, 1 / 12)[:, None]

    def model(x, np, steps):
        fft = tk.scipy.fft if isinstance(x, tk.Array) else scipy.fft
        w = fft.rfft2(x)
        for _ in steps(range(4)):
            w = np.exp(-0.01j * abs(k) ** 2) * w - 0.01 * k * fft.rfft2(fft.irfft2(w) ** 2)
        return misfit(fft.ifft(w.ravel()), np)

    check_fused(model, waves(12, 16))


@pytest.mark.parametrize("length", [6, 15, 18, 34, 40, 64])
@pytest.mark.parametrize("rows", [1, 5])
def test_the_phase_of_a_negative_mean_is_pi(emulated, length, rows):
    def model(x, np, steps):
        return np.sum(np.angle(np.fft.rfft(x))[:, :: length // 2])

    x0 = 0.1 * waves(rows, length) - 2 - (-1.0) ** np.arange(length)
    check_fused(model, x0, second_order=False)


def test_one_line_does_not_disturb_another(emulated):
    x0 = waves(8, 8) * np.array([1, 1e200, np.inf, 1, 1, 1, 1, 1])[:, None]
    with np.errstate(all="ignore"):
        f = functional(lambda x, np, steps: np.fft.rfft(x)[0].real, x0).compile()
        assert_close(f(2 * x0), np.fft.rfft(2 * x0[0]).real)
    assert "not fused" not in f.summary()


def test_a_masked_division_by_the_zero_wave_number_does_not_spoil_a_kernel(emulated):
    k = np.fft.rfftfreq(12, 1 / 12)

    def model(x, np, steps):
        spectrum = np.fft.rfft(x * x)
        return np.sum(np.fft.irfft(np.where(k > 0, spectrum / (1j * k) + spectrum / k**2, 0)) ** 3)

    with np.errstate(all="ignore"):
        check_fused(model, waves(12))


def written(z, np):
    y = np.zeros((3, 4), complex)
    y[1:] = z[:2]
    y[0, ::2] = z[2, 1::2].real
    y[[2, 0], [1, 3]] += z[0, :2] * z[1, :2]
    np.add.at(y, ([0, 0], [1, 1]), z[0, 2:])
    y.imag[1] *= 2
    return y


M = waves(4, 4) + 1j * waves(4, 4).T ** 2
WIDE = (waves(12, 90) + 1j * waves(90, 12).T) / 9
SPARSE = scipy.sparse.random_array((12, 12), density=0.2, format="csr", rng=0)
TURNING = SPARSE + 1j * SPARSE.T


def diagonal(z, np):
    library = tapekit.scipy.sparse if isinstance(z, tk.Array) else scipy.sparse
    return library.diags_array(z)


COMPLEX = {
    "mixed arithmetic": lambda z, x, np: (
        (x - z) * x / (2 + x) + 1 / (z + 3j) - x / (2 - z) + (x > 0)
    ),
    "powers": lambda z, x, np: (
        z**2 + z**3 + (z + 2) ** -2 + z**0.5 + z**1.7 + 2**z + z**0.5j + z**z
    ),
    "parts": lambda z, x, np: z.conj() * z.real + z.imag + abs(z) + abs(z) ** 2 + np.angle(z) * 1j,
    "signs": lambda z, x, np: np.sign(z) + np.linalg.norm(z) + x.astype(complex),
    "choices": lambda z, x, np: np.where(x > 0, z, x) * np.where(z == 0, 1j, z) + np.isfinite(z),
    "moves": lambda z, x, np: np.roll(z, 1, 1)[::-1] * z.T.reshape(3, 4) + z[[1, 1, 0]] * z[0],
    "joins": lambda z, x, np: np.stack([z[0], x[1], M[0]]) * np.pad(z, 1)[2:, :4],
    "empty parts": lambda z, x, np: np.concatenate([z[:0], x * x]) + np.sum(z[:0]) + z,
    "sums": lambda z, x, np: z * np.mean(z) + z.sum(0) + np.cumsum(z, 1) + np.vdot(z, z * x),
    "writes": lambda z, x, np: written(z, np),
    "products": lambda z, x, np: z @ M + x @ M + z @ M.real + np.outer(z[:, 0], z[0]),
    "BLAS": lambda z, x, np: ((WIDE.T * z.ravel()) @ (x[0, 0] * WIDE))[:3, :4],
    "convolve": lambda z, x, np: np.convolve(z.ravel(), z[0, :3], "same").reshape(3, 4),
    "sparse": lambda z, x, np: (SPARSE @ z.ravel()).reshape(3, 4),
    "complex sparse": lambda z, x, np: (TURNING @ z.ravel() + TURNING @ x.ravel()).reshape(3, 4),
    "taped sparse": lambda z, x, np: (diagonal(z.ravel(), np) @ z.ravel()[::-1]).reshape(3, 4),
    "filters": lambda z, x, np: tapekit.scipy.ndimage.convolve(z, M[:2, :3], mode="wrap"),
    "taped indices": lambda z, x, np: z.ravel()[(5.3 * x).astype(int)],
    "single precision": lambda z, x, np: z * M[:3].astype(np.complex64),
    "of real spectra": lambda z, x, np: np.fft.fft(x) * np.fft.irfft(x[:, :3]),
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_operations_are_fused_whole(emulated, name):
    def model(x, np, steps):
        z = turned(x)
        for _ in steps(range(4)):
            z = 0.3 * z + 0.05 * COMPLEX[name](z, x, np)
        return misfit(z, np)

    check_fused(model, waves(3, 4))


SMOOTH = [
    name
    for name in COMPLEX_FUNCTIONS
    if "D->D" in getattr(np, name).types and name not in ("conjugate", "rint")
]


@pytest.mark.parametrize("name", SMOOTH)
def test_each_complex_function_and_its_derivatives(emulated, name):
    check_fused(lambda x, np, steps: misfit(getattr(np, name)(2 * turned(x)), np), waves(9))


EDGES = np.array([0.0, -0.0, 1e-300, -1e-8, 0.5, -1.0, np.pi / 2, -30.0, 400.0, 1e200, -1e200])


@pytest.mark.parametrize("name", ["sqrt", "log", "exp", "tanh", "tan", "sin", "reciprocal"])
def test_complex_functions_keep_their_digits_and_their_branch_cuts(emulated, name):
    z0 = np.empty((len(EDGES),) * 2, complex)
    z0.real, z0.imag = EDGES + 0.0, EDGES[:, None]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z0)
        z0, expected = z0[np.isfinite(expected)], expected[np.isfinite(expected)]

        def model(x, np, steps):
            z = x[0] + 1j * abs(x[1])
            y = getattr(np, name)(np.where(np.signbit(x[1]), z.conj(), z))
            return np.stack([y.real, y.imag])

        f = functional(model, np.ones((2, z0.size))).compile()
        real, imaginary = f(np.stack([z0.real, z0.imag]))
    assert "not fused" not in f.summary()
    np.testing.assert_allclose(real + 1j * imaginary, expected, rtol=1e-14, atol=1e-15)


ON_THE_CUT = {
    "scaled": lambda x: (x + 0j) * -1.0,
    "negated": lambda x: -(x + 0j),
    "subtracted": lambda x: 0.1 - (x + 0j),
    "shifted": lambda x: np.conj(x + 0j) - 0.1 + x,
    "divided": lambda x: (x + 0j) / -2.0,
    "inverted": lambda x: 1 / (x + 0j),
    "turned twice": lambda x: 1j * (1j * x),
    "squared": lambda x: (1j * x) ** 2,
    "cubed": lambda x: (x + 0j) ** 3,
    "reciprocal": lambda x: (x + 0j) ** -1,
}


@pytest.mark.parametrize("name", ON_THE_CUT)
def test_a_root_of_a_negative_number_takes_numpy_s_side(emulated, name):
    check_fused(lambda x, np, steps: misfit(np.sqrt(ON_THE_CUT[name](x)), np), waves(6))


@pytest.mark.parametrize("checkpointing", [None, {"schedule": Revolve(5, 2)}])
def test_complex_values_pass_through_interpreted_blocks_between_kernels(emulated, checkpointing):
    def model(x, np, steps):
        z = turned(x)
        for _ in steps(range(5)):
            z = np.linalg.solve(M + 3 * np.eye(4), z)
            for _ in range(2):
                z = np.fft.ifft(M[0] * np.fft.fft(z * np.exp(0.1j * abs(z) ** 2))) + 0.1 * z.conj()
        return misfit(z, np)

    left = check(model, waves(4), checkpointing).summary().partition("not fused")[2]
    assert "solve" in left
    assert "fft" not in left


def test_a_write_into_a_complex_history_costs_only_its_own_entries(emulated):
    def model(x, np, steps):
        z, history = turned(x[0]), np.zeros((30, 4), complex)
        for i in steps(range(30)):
            history[i] = z = 0.5j * z + x[i] * history[i - 1]
        return misfit(history, np)

    routines = build(check_fused(model, waves(30, 4))).segments[0].routines
    assert max(nest.entries for r in routines for k in r.kernels for nest in k.nests) == 4


def test_real_and_complex_turns_of_one_loop_do_not_share_code(emulated):
    def model(x, np, steps):
        for factor in steps([0.5] * 4 + [0.5j] * 4 + [0.5] * 4):
            x = np.sin(x * factor) + x**factor / 9 + 1
        return misfit(x, np)

    check_fused(model, 2 + waves(4))


def test_a_residual_with_transforms_is_compiled(emulated):
    symbol = 2 + np.arange(7) * (0.1 + 0.2j)

    def model(x, np, steps):
        def residual(u):
            return np.fft.irfft(symbol * np.fft.rfft(u)) + 0.1 * u**3 - x

        return np.sum(tk.solve_nonlinear(residual, np.zeros(12)) ** 3)

    f = functional(model, waves(12)).compile()
    assert_same_sweeps(f, functional(model, waves(12)), 1.1 * waves(12))
    (family,) = build(f).closures.families
    assert family.retries == 0

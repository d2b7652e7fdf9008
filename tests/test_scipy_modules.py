"""The modules that stand in for SciPy's, beyond what the checker sees of them."""

import subprocess
import sys
from importlib import import_module
from inspect import ismodule

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.special

import tapekit as tk
from tapekit.errors import BranchError, UnsupportedError
from tapekit.scipy import fft, linalg, ndimage, signal, special

RNG = np.random.default_rng(0)


def functional(function, at):
    with tk.push_tape():
        x = tk.array(at)
        return tk.ReducedFunctional(function(x), tk.Control(x))


@pytest.mark.parametrize(
    ("module", "own"),
    [
        ("fft", "next_fast_len"),
        ("linalg", "hilbert"),
        ("ndimage", "label"),
        ("signal", "butter"),
        ("special", "erf"),
    ],
)
def test_a_module_has_all_of_scipys_names(module, own):
    ours, theirs = (import_module(f"{root}.{module}") for root in ("tapekit.scipy", "scipy"))
    assert getattr(ours, own) is getattr(theirs, own)
    for name in set(theirs.__all__) & set(vars(ours)):
        if not ismodule(version := getattr(ours, name)):  # One that was imported is SciPy's.
            assert version.__wrapped__ is getattr(theirs, name)


def test_plain_input_gives_scipys_result_while_recording():
    a = np.eye(2, dtype=np.float32)
    with tk.push_tape() as tape:
        results = fft.dct(a), linalg.inv(a), ndimage.laplace(a), signal.convolve(a, a)
    assert all(type(result) is np.ndarray and result.dtype == a.dtype for result in results)
    assert not tape.get_blocks()


def test_scipys_ufuncs_need_no_import_from_tapekit():
    script = (
        "import tapekit as tk, scipy.special as s\n"
        "with tk.push_tape(): x = tk.array(0.0); y = s.jv(1, x) + s.expit(x)\n"
        "assert tk.compute_gradient(y, tk.Control(x)) == 0.75"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_scipys_own_function_names_its_replacement():
    with pytest.raises(UnsupportedError, match=r"Use tapekit\.scipy\.ndimage\.laplace"):
        functional(lambda x: scipy.ndimage.laplace(x), np.ones(3))


@pytest.mark.parametrize(
    ("function", "at", "slope", "bend"),
    [
        (special.erfcx, 1e6, -1e-12 / np.pi**0.5, 2e-18 / np.pi**0.5),
        (special.dawsn, -1e6, -0.5e-12, -1e-18),
        (special.log_ndtr, -1e6, 1e6, -1),
        (special.expit, 50.0, np.exp(-50), -np.exp(-50)),
        (special.exprel, 1e-12, 1 / 2, 1 / 3),
        (special.ellipk, 0.0, np.pi / 8, 9 * np.pi / 64),
        (special.j1, 0.0, 0.5, 0),
        (lambda x: special.xlogy(0, x), 0.0, 0, 0),
    ],
)
def test_special_functions_keep_their_digits(function, at, slope, bend):
    f = functional(function, at)
    assert (f.derivative(), f.hessian(1.0)) == pytest.approx((slope, bend), rel=1e-10, abs=0)


def test_there_is_no_derivative_by_an_order():
    with pytest.raises(UnsupportedError, match="first argument"):
        functional(lambda order: special.jv(order, 2.0), 1.5)


def test_logsumexp_shifts_again_on_replay():
    f = functional(special.logsumexp, np.zeros(3))
    assert f([2000, 2000, -np.inf]) == pytest.approx(2000 + np.log(2))
    assert f.derivative() == pytest.approx([0.5, 0.5, 0])


@pytest.mark.parametrize("kernel", [(3, 3), (1, 9), (21, 21)])
@pytest.mark.parametrize("size", [1.0, 1e-20])
def test_filters_of_each_size_and_scale(kernel, size):
    image, weights, g = RNG.random((24, 30)), RNG.random(kernel), RNG.random((24, 30))
    expected = size * scipy.ndimage.convolve(image, weights)
    of_image = functional(lambda x: ndimage.convolve(x, size * weights), image)
    of_weights = functional(lambda w: ndimage.convolve(image, size * w), weights)
    for f, x in ((of_image, image), (of_weights, weights)):
        assert f(x) == pytest.approx(expected, rel=1e-12, abs=0)
        assert np.sum(f.derivative(g) * x) == pytest.approx(np.sum(g * expected), rel=1e-12, abs=0)


def test_a_long_convolution_goes_through_the_fft():
    a, b = RNG.random((2, 60, 60))
    f = functional(lambda x: signal.convolve(x, b, "same"), a)
    assert "rfft" in [block.op.name for block in f.tape.get_blocks()]
    assert f(2 * a) == pytest.approx(scipy.signal.convolve(2 * a, b, "same"))


def test_a_taped_width_guards_its_radius():
    f = functional(lambda sigma: ndimage.gaussian_filter(np.arange(9.0), sigma), 1.0)
    with pytest.raises(BranchError):
        f(2.0)


def test_a_plain_output_is_refused():
    with pytest.raises(UnsupportedError, match="plain ndarray"):
        functional(lambda x: ndimage.laplace(x, output=np.empty(3)), np.ones(3))


@pytest.mark.parametrize(
    "filtered",
    [
        lambda x: ndimage.correlate(x, [[1.0, 2.0, 3.0]], mode="constant", cval=np.nan),
        lambda x: ndimage.map_coordinates(
            x, [[0.5, -3], [1.5, 1]], None, 1, "grid-constant", np.nan
        ),
        lambda x: signal.convolve2d(x, np.ones((2, 2)), fillvalue=np.nan),
    ],
)
def test_a_fill_of_nan_reaches_only_the_edges(filtered):
    image = RNG.random((3, 5))
    expected = filtered(image)
    assert np.isfinite(expected).any()
    assert functional(filtered, 2 * image)(image) == pytest.approx(expected, nan_ok=True)

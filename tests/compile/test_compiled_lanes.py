"""Loops as vectors, in real machine code: for this processor, and for older ones of its family."""

from types import SimpleNamespace

import numpy as np
import pytest
from comparing import check
from llvmlite import binding

from tapekit.backends.native import contractions
from tapekit.backends.native.codegen import cache, libm
from tapekit.backends.native.processor import processor

OLDER = {"haswell": "+avx2,+fma", "x86-64": "+sse2"}


@pytest.fixture(params=["own", *OLDER])
def any_processor(request, monkeypatch):
    def forget():
        for function in (processor, libm.vector_prefix, cache._compiler, cache._versions):
            function.cache_clear()

    if features := OLDER.get(request.param):
        if not processor().has("avx2"):
            pytest.skip("This processor cannot stand in for that one.")
        cache._engine()
        listed = SimpleNamespace(flatten=lambda: features)
        monkeypatch.setattr(binding, "get_host_cpu_name", lambda: request.param)
        monkeypatch.setattr(binding, "get_host_cpu_features", lambda: listed)
        monkeypatch.setattr(cache, "_LOADED", {})
        forget()
    yield
    forget()


def field(*shape):
    return np.random.default_rng(0).uniform(0.5, 1.5, shape)


def edges(u, np, steps):
    for _ in steps(range(3)):
        p = np.pad(u, 2)
        u = u + 0.1 * np.roll(np.roll(u, 3, 1) * u, -1, 1) - 0.1 * p[4:, :-4] * p[2:-2, 3:-1]
        u[1:-1, 1:-1] += 0.1 * np.sin(u[2:, :-2]) * np.exp(-u[:-2, 2:])
    return np.sum(u**2) + np.sum(np.max(u, axis=1) * np.min(u, axis=1))


def strides(u, np, steps):
    for _ in steps(range(3)):
        u = u * np.tanh(u[::-1])
        u[1::2] += np.log1p(u[::2][: len(u) // 2])
        u[2::3] *= np.sqrt(u[::-3][: len(u) // 3] + 1)
        u[::7] = np.cos(u[::7]) + 1
    return np.sum(u * np.arange(len(u)))


def moving_rolls(u, np, steps):
    for shift in steps(range(-9, 12, 2)):
        u = 0.5 * np.roll(u, shift, -1) + np.sin(np.roll(u[..., ::-1], 2 * shift, -1) * u) / 4
    return np.sum(u * np.arange(u.shape[-1]))


def scatters(x, np, steps):
    for _ in steps(range(3)):
        cell = np.floor(7 * x).astype(int) % 5
        total = np.zeros(5)
        np.add.at(total, cell, x**2)
        x = (x + total[cell] / 10) % 1.3
    return np.sum(x**2)


def spectra(u, np, steps):
    return np.sum(np.fft.rfft2(u).imag * np.arange(9))


@pytest.mark.usefixtures("any_processor")
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (edges, (6, 29)),
        (strides, (61,)),
        (moving_rolls, (3, 21)),
        (scatters, (27,)),
        (spectra, (9, 16)),
    ],
)
def test_each_kind_of_access_agrees_with_the_interpreter(model, shape):
    check(model, field(*shape), second_order=False)


def wide_stencil(u, np, steps):
    n = u.shape[-1]
    for _ in steps(range(2)):
        p = np.pad(u, [(0, 0)] * (u.ndim - 2) + [(1, 1), (5, 5)])
        around = sum(p[..., k % 3 :, k : k + n][..., : u.shape[-2], :] / k for k in range(1, 11))
        u = u * np.roll(u, 9, -1) / 3 + around / 9
    return np.sum(np.sum(u**2, -2) * np.arange(n))


@pytest.mark.usefixtures("any_processor")
@pytest.mark.parametrize("shape", [(70, 64), (2, 5, 91)])
def test_the_interior_of_a_long_row_has_a_loop_of_its_own(shape, monkeypatch):
    monkeypatch.setattr(cache, "_LOADED", {})
    check(wide_stencil, field(*shape), second_order=False)
    assert any("lanes_around" in source for source in cache._LOADED) == processor().masks_loads


@pytest.mark.parametrize(
    ("model", "shape"), [(edges, (5, 7)), (strides, (48,)), (moving_rolls, (5,)), (scatters, (8,))]
)
def test_second_derivatives_of_short_rows(model, shape):
    check(model, field(*shape))


@pytest.mark.parametrize("threads", "237")
def test_threads_divide_one_long_row_anywhere(threads, monkeypatch):
    def model(u, np, steps):
        for _ in steps(range(40)):
            u = u * 1
            u[3:-2] += 0.1 * np.sin(u[3:-2]) * np.arange(u.size - 5) / u.size
        return np.sum(u**2)

    monkeypatch.setenv("TAPEKIT_NUM_THREADS", threads)
    check(model, field(100_003), second_order=False)


PRODUCTS = {
    "ij,jk->ik": (37, 9, 43),
    "ji,jk->ki": (50, 5, 40),
    "ij,kj->ik": (70, 30, 5),
    "ik,xykj->xyij": (6, 7, 5, 8, 6),
    "sij,sjk->iks": (3, 14, 15, 17),
    "aib,bjac->icj": (3, 11, 4, 9, 10),
    "iuj,jkv->vuik": (25, 1, 20, 21, 1),
}


def check_product(subscripts):
    left, right = subscripts.partition("->")[0].split(",")
    lengths = dict(zip(dict.fromkeys(left + right), PRODUCTS[subscripts]))
    first, second = (field(*[lengths[label] for label in side]) for side in (left, right))

    def model(x, np, steps):
        a, b = x[: first.size].reshape(first.shape), x[first.size :].reshape(second.shape)
        product = np.einsum(subscripts, a, b)
        return np.sum(product**2 * field(*product.shape))

    assert "not fused" not in check(model, np.r_[first.ravel(), -second.ravel()]).summary()


@pytest.mark.parametrize("subscripts", PRODUCTS)
@pytest.mark.parametrize("by_blas", [False, True])
def test_a_product_with_its_axes_in_any_order(subscripts, by_blas, monkeypatch):
    if by_blas:
        monkeypatch.setattr(contractions, "_CACHED", 0)
    check_product(subscripts)


@pytest.mark.usefixtures("any_processor")
def test_tiles_of_any_size():
    check_product("ij,jk->ik")


def test_threads_share_a_product(monkeypatch):
    def model(x, np, steps):
        for _ in steps(range(12)):
            x = x @ x.T / 110
        return np.sum(x**2)

    monkeypatch.setenv("TAPEKIT_NUM_THREADS", "3")
    check(model, field(110, 110), second_order=False)

"""Loops as vectors, in real machine code: for this processor, and for older ones of its family."""

from types import SimpleNamespace

import numpy as np
import pytest
from comparing import check
from llvmlite import binding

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

"""Krylov methods on a `LinearOperator` whose products are taped code."""

import pickle
from types import SimpleNamespace

import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg as own
from numpy.testing import assert_allclose

import tapekit as tk
import tapekit.numpy as np
from tapekit.errors import InputError, SolveError
from tapekit.scipy import sparse
from tapekit.scipy.sparse import linalg

N = 12
SHAPE, LOAD = (N, N), 1 + numpy.sin(numpy.arange(N))
START, POINT = numpy.zeros(N), 0.3 * numpy.cos(numpy.arange(N)) ** 2
SHIFT = scipy.sparse.csr_array(numpy.roll(numpy.eye(N), 1, 0))


def diffusion(m, u):
    flux = np.exp(m) * (np.roll(u, 1) - u)
    return u + np.roll(flux, -1) - flux


def advection(m, u):
    out = np.zeros(N)
    out[1:] = m[1:] * (u[1:] - u[:-1])
    out += diffusion(m, u)
    return out


def hermitian(m, u):
    return diffusion(m, u) + 0.3j * (np.roll(u, 1) - np.roll(u, -1))


def spectral(m, u):
    return np.fft.irfft(np.fft.rfft(u) * (2 + numpy.arange(7.0) ** 2)) + m * u


def functional(model, start=START):
    with tk.push_tape():
        m = tk.array(start)
        return tk.ReducedFunctional(model(m), tk.Control(m))


def output(u):
    return np.sum(np.abs(u + 0.5j) ** 3 * LOAD)


def check(solve, matvec, load=lambda m: LOAD):
    """Against a dense solve with the operator's columns."""

    def dense(m):
        return np.linalg.solve(np.stack([matvec(m, e) for e in numpy.eye(N)], axis=1), load(m))

    f, exact = functional(lambda m: output(solve(m))), functional(lambda m: output(dense(m)))
    assert_allclose(f.derivative(), exact.derivative(), atol=1e-7)
    for sweep in ("__call__", "tlm", "hessian"):
        assert_allclose(getattr(f, sweep)(POINT), getattr(exact, sweep)(POINT), atol=1e-7)
    assert_allclose(f.derivative(), exact.derivative(), atol=1e-7)
    return f, exact


def operator(matvec, m, **options):
    return linalg.LinearOperator(SHAPE, lambda u: matvec(m, u), **options)


@pytest.mark.parametrize(
    ("method", "matvec"),
    [
        *[(method, diffusion) for method in ("cg", "minres")],
        *[
            (m, advection)
            for m in ("gmres", "lgmres", "bicgstab", "cgs", "bicg", "gcrotmk", "tfqmr")
        ],
        ("cg", spectral),
        ("cg", hermitian),
        ("gmres", lambda m, u: (1 + 1j * m) * diffusion(m, u)),
    ],
)
def test_each_method(method, matvec):
    check(lambda m: getattr(linalg, method)(operator(matvec, m), LOAD, rtol=1e-12)[0], matvec)


class Subclass(linalg.LinearOperator):
    def __init__(self, m):
        super().__init__(float, SHAPE)
        self.m = m

    def _matvec(self, u):
        return diffusion(self.m, u)


def combined(m):
    D = linalg.aslinearoperator(SHIFT) - linalg.aslinearoperator(numpy.eye(N))
    K = linalg.aslinearoperator(sparse.diags_array(np.exp(m)))
    return 2 * (D.T @ K * D) / 2 + K**0


def in_a_copy(m, u):
    out = 1.0 * u
    out += diffusion(m, u) - u
    return out


def in_a_buffer(m, u):
    out = numpy.zeros_like(u, float)
    out[:] = diffusion(m, u)
    return out


SPELLINGS = {
    "in a copy": lambda m: operator(in_a_copy, m),
    "in a buffer": lambda m: operator(in_a_buffer, m),
    "dtype given": lambda m: operator(diffusion, m, dtype=float),
    "SciPy's class": lambda m: own.LinearOperator(SHAPE, lambda u: diffusion(m, u), dtype=float),
    "a subclass": Subclass,
    "any object": lambda m: SimpleNamespace(shape=SHAPE, matvec=lambda u: diffusion(m, u)),
    "algebra": combined,
    "a taped factor": lambda m: (2 + m[0]) * operator(diffusion, m) / (2 + m[0]),
    "a solve inside": lambda m: operator(
        lambda m, u: linalg.spsolve(SHIFT, SHIFT @ diffusion(m, u)), m
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling(name):
    check(lambda m: linalg.cg(SPELLINGS[name](m), LOAD, rtol=1e-12)[0], diffusion)


@pytest.mark.parametrize("factor", [1, 1j])
@pytest.mark.parametrize("fixed", [True, False])
def test_a_taped_load_that_starts_at_zero(fixed, factor):
    def matvec(m, u):
        return diffusion(POINT if fixed else m, u)

    def load(m):
        return factor * np.sin(m)

    check(lambda m: linalg.cg(operator(matvec, m), load(m), rtol=1e-12)[0], matvec, load)


def test_a_guess_and_a_preconditioner():
    def solve(m):
        M = linalg.LinearOperator(SHAPE, lambda r: r / (3 + m))
        return linalg.gmres(operator(advection, m), list(LOAD), m + 1, rtol=1e-12, M=M)[0]

    check(solve, advection)


def test_penalty_rows_hide_nothing():
    def matvec(m, u):
        return diffusion(m, u) + 1e12 * (numpy.arange(N) == 0) * u

    def load(m):
        return LOAD + 1e12 * (numpy.arange(N) == 0)

    check(lambda m: linalg.cg(operator(matvec, m), load(m), rtol=1e-11)[0], matvec, load)


def test_higher_orders_compilation_and_pickles():
    f, exact = check(lambda m: linalg.gmres(operator(advection, m), LOAD, rtol=1e-12)[0], advection)
    assert_allclose(tk.hessian(f)(POINT), tk.hessian(exact)(POINT), atol=1e-7)
    third = [tk.grad(lambda m, g=g: tk.hessian(g)(m)[0, 1])(POINT) for g in (f, exact)]
    assert_allclose(*third, atol=1e-6)
    for copy in (pickle.loads(pickle.dumps(f)), f.compile()):
        assert_allclose(copy(2 * POINT), exact(2 * POINT))
        assert_allclose(copy.derivative(), exact.derivative(), atol=1e-7)


def test_the_value_is_scipys_own_and_python_is_not_called_again():
    calls = []

    def matvec(m, u):
        return calls.append(0) or diffusion(m, u)

    f = functional(lambda m: linalg.cg(operator(matvec, m), LOAD, rtol=1e-2)[0])
    before = len(calls)
    assert_allclose(f(POINT), own.cg(operator(diffusion, POINT), LOAD, rtol=1e-2)[0], rtol=1e-13)
    assert len(calls) == before


def test_a_direct_solve_takes_over_where_the_method_fails():
    """The load is an eigenvector, and no other load lets CG converge on this matrix."""

    def matvec(m, u):
        return u + (3 + 1j + m[0]) * (u - np.roll(u, 1))

    def load(m):
        return numpy.ones(N) * (1 + m[1])

    check(lambda m: linalg.cg(operator(matvec, m), load(m), maxiter=2)[0], matvec, load)


def test_products_are_taped():
    def model(m):
        A = operator(advection, m, rmatvec=lambda u: m * u)
        return np.sum(A @ m + A.H(LOAD) + m @ A + A.matvec([1] * N))

    exact = functional(
        lambda m: np.sum(advection(m, m) + m * LOAD + m * m + advection(m, 1 + 0 * m))
    )
    f = functional(lambda m: model(m))
    assert_allclose([f(POINT), *f.derivative()], [exact(POINT), *exact.derivative()])


@pytest.mark.parametrize("recording", [False, True])
def test_plain_operators_are_as_in_scipy(recording):
    B, X = numpy.arange(6.0).reshape(2, 3) + 1j, numpy.ones((3, 2))

    def results(module):
        A, seen = module.LinearOperator((2, 3), B.__matmul__, B.T.conj().__matmul__), []
        gram = A @ A.H + module.aslinearoperator(numpy.eye(2))
        x, info = module.cg(gram, [1, 2], maxiter=1, callback=seen.append)
        parts = A @ X, A.T @ X[:2], X.T[:, :2] @ A, (-A / 2).rmatvec([1, 2]), (gram**2)([1, 0])
        assert all(type(part) is numpy.ndarray for part in (x, *parts))
        assert isinstance(A, own.LinearOperator) and A.dtype == complex
        return numpy.concatenate([x, [info, len(seen)], *map(numpy.ravel, parts)])

    with tk.push_tape() if recording else numpy.errstate():
        assert_allclose(results(linalg), results(own))
    assert isinstance(own.aslinearoperator(B), linalg.LinearOperator)
    assert not isinstance(own.aslinearoperator(B), Subclass)


@pytest.mark.parametrize("extra", [lambda m, u: 1e-3 * m[0] * u**3, lambda m, u: 1e-3 * m])
def test_a_product_that_is_not_linear(extra):
    def model(m):
        A = operator(lambda m, u: diffusion(m, u) + extra(m, u), m)
        return output(linalg.cg(A, LOAD, rtol=1e-2)[0])

    f = functional(model)
    f(POINT)
    with pytest.raises(SolveError, match="not linear"):
        f.derivative()


def test_what_cannot_be_solved():
    with pytest.raises(SolveError, match="missed its tolerance"):
        functional(lambda m: linalg.cg(operator(diffusion, m + POINT), LOAD, maxiter=1)[0])
    with pytest.raises(InputError, match="a row for each entry"):
        functional(lambda m: linalg.cg(operator(diffusion, m), m[1:])[0])
    with pytest.raises(InputError, match="dtype=complex"):
        functional(lambda m: linalg.cg(operator(hermitian, m, dtype=float), LOAD)[0])
    with pytest.raises(tk.TapeError, match="plain array"):
        functional(lambda m: linalg.cg(operator(lambda m, u: numpy.asarray(u), m), m + 1)[0])

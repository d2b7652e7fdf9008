"""Each order of derivative is the difference quotient of the one below, down to the plain model."""

import numpy
import pytest
import skfem
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose
from skfem.helpers import dot, grad

import tapekit as tk
import tapekit.numpy as np
from tapekit import fem
from tapekit.scipy import integrate, optimize, sparse

X = numpy.array([0.3, 0.7, 1.1])
V, W = numpy.array([0.5, -1.0, 0.8]), numpy.array([1.0, 0.4, -0.6])
G = sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(4, 3))
B = numpy.array([[1.0, 0.2, 0.1], [0.3, 1.0, 0.4], [0.0, 0.5, 1.0], [0.6, 0.1, 0.2]])
BASIS = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP1())
MODES = numpy.stack([numpy.ones(BASIS.N), *BASIS.doflocs], axis=1)


def difference(function, x, direction, step=1e-5):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def stiffness(m):
    return (G.T @ sparse.diags_array(np.exp(B @ m)) @ G).tocsr()


def sparse_solve(m):
    return np.sum(sparse.linalg.spsolve(stiffness(m), np.sin(m)) ** 3)


def dense_solve(m):
    A = np.outer(m, m) + np.diag(1 + m)
    return np.linalg.solve(A, m) @ W + np.linalg.slogdet(A)[1]


def newton(m):
    return np.sum(tk.solve_nonlinear(lambda u: stiffness(m) @ u + u**3 - m, np.zeros(3)) ** 2)


def minimum_of_an_energy(m):
    def energy(u):
        return u @ (stiffness(m) @ u) + np.sum(u**4 - m * u)

    return np.sum(tk.solve_nonlinear(tk.grad(energy), np.zeros(3)) ** 2)


def root(m):
    return optimize.brentq(lambda u: u**3 + m[0] * u - m[1] * m[2], 0, 2, xtol=1e-15)


def eigenproblem(m):
    values, vectors = np.linalg.eigh(stiffness(m).toarray())
    return values[0] * values[2] + vectors[1, 1] ** 2


def sparse_eigenproblem(m):
    values, vectors = sparse.linalg.eigsh(stiffness(m), 1, sigma=0)
    return values[0] + vectors[0, 0] ** 2


def finite_elements(m):
    form = skfem.BilinearForm(lambda u, v, w: np.exp(w.m) * dot(grad(u), grad(v)))
    u = fem.solve(fem.assemble(form, BASIS, m=MODES @ m), np.ones(BASIS.N), D=BASIS.get_dofs())
    return fem.assemble(skfem.Functional(lambda w: w.u**2), BASIS, u=u)


def ode(m):
    slope = tk.grad(lambda y: -np.sum(m * y**4) / 4)
    solution = integrate.solve_ivp(lambda t, y: slope(y), (0, 0.5), m, rtol=1e-11, atol=1e-11)
    return solution.y[:, -1] @ W


def fourier(m):
    return np.sum(np.abs(np.fft.fft(np.exp(1j * m))) ** 3)


def steps(m, over=iter):
    u = m
    for _ in over(range(6)):
        u = u + 0.1 * np.sin(np.roll(u, 1)) * m
    return np.sum(u**3)


def in_checkpoints(m):
    if not isinstance(m, tk.Array):
        return steps(m)
    tape = tk.get_working_tape()
    tape.enable_checkpointing(Revolve(6, 2))
    return steps(m, tape.timestepper)


def check_orders(subject, model, rtol=1e-6):
    def close(found, expected):
        assert_allclose(found, expected, rtol=rtol, atol=rtol * numpy.abs(expected).max())

    gradient, hessian = tk.grad(subject), tk.hessian(subject)
    close(gradient(X) @ V, difference(model, X, V))
    close(hessian(X) @ V, difference(gradient, X, V))
    third = difference(hessian, X, V)
    close(tk.jacobian(hessian)(X) @ V, third)
    close(tk.grad(lambda x: tk.grad(lambda y: gradient(y) @ V)(x) @ W)(X), third @ W)
    close(tk.hessian(lambda x: gradient(x) @ V)(X), third)


@pytest.mark.parametrize(
    "model",
    [
        sparse_solve,
        dense_solve,
        newton,
        minimum_of_an_energy,
        root,
        eigenproblem,
        sparse_eigenproblem,
        finite_elements,
        fourier,
        in_checkpoints,
    ],
)
def test_three_orders_of_a_function(model):
    check_orders(model, model)


def test_a_force_in_a_right_hand_side():
    def exact(m):
        return (m / np.sqrt(1 + m**3)) @ W

    assert_allclose(tk.grad(ode)(X), tk.grad(exact)(X), rtol=1e-7)
    assert_allclose(tk.hessian(ode)(X), tk.hessian(exact)(X), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("kind", ["plain", "checkpointed", "compiled"])
def test_three_orders_of_a_functional_that_stays_at_its_point(kind):
    with tk.push_tape():
        m = tk.array(numpy.zeros(3))
        J = in_checkpoints(m) if kind == "checkpointed" else steps(m)
    f = tk.ReducedFunctional(J, tk.Control(m))
    f = f.compile() if kind == "compiled" else f
    f(W)
    action = f.derivative(2.0), f.hessian(V)
    check_orders(f, steps)
    assert_allclose(f.controls[0].tape_value(), W)
    assert_allclose(f.hessian(V), action[1])
    assert_allclose(f.derivative(2.0), action[0])


@pytest.mark.parametrize("kind", ["checkpointed", "compiled"])
def test_forces_inside_a_run(kind):
    def run(m, force, over=iter):
        u = m
        for _ in over(range(6)):
            u = u - 0.1 * force(u, m)
        return np.sum(u**3)

    def by_hand(m):
        return run(m, lambda u, k: k * np.sinh(u))

    with tk.push_tape() as tape:
        if kind == "checkpointed":
            tape.enable_checkpointing(Revolve(6, 2))
        m = tk.array(numpy.zeros(3))
        J = run(m, tk.grad(lambda u, k: np.sum(k * np.cosh(u))), tape.timestepper)
    f = tk.ReducedFunctional(J, tk.Control(m))
    f = f.compile() if kind == "compiled" else f
    for point in X, W:
        assert f(point) == pytest.approx(by_hand(point))
        assert_allclose(f.derivative(), tk.grad(by_hand)(point))
        assert_allclose(f.hessian(V), tk.hessian(by_hand)(point) @ V)


def test_the_fifth_derivative():
    derivative = lambda x: np.exp(2 * x) + x**6  # noqa: E731
    for _ in range(5):
        derivative = tk.grad(derivative)
    assert derivative(0.5) == pytest.approx(32 * numpy.e + 360)


def test_nested_derivatives_keep_their_variables_apart():
    assert tk.grad(lambda x: x * tk.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert tk.grad(lambda x: x * tk.grad(lambda y: x * y)(x))(3.0) == 6
    assert tk.grad(lambda x: tk.grad(lambda y: tk.grad(lambda z: x * y * z**2)(y))(x))(3.0) == 24

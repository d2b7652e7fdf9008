"""Jobs that need a derivative inside a model."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import scipy.optimize
import skfem
from numpy.testing import assert_allclose
from skfem.helpers import ddot, grad

import tapekit as tk
import tapekit.numpy as np
from tapekit import fem


def test_a_hyperelastic_body_from_its_energy():
    """A neo-Hookean block under a dead load stretches evenly."""
    basis = skfem.Basis(skfem.MeshTri().refined(3), skfem.ElementVector(skfem.ElementTriP1()))
    left, bottom, right = (lambda x, k=k, at=at: x[k] == at for k, at in [(0, 0), (1, 0), (0, 1)])
    free = basis.complement_dofs(
        numpy.r_[basis.get_dofs(left).all("u^1"), basis.get_dofs(bottom).all("u^2")]
    )
    pull = skfem.LinearForm(lambda v, w: v[0]).assemble(basis.boundary(right))

    @skfem.Functional
    def stored(w):
        F = grad(w.u) + numpy.eye(2)[:, :, None, None]
        log_J = np.log(F[0, 0] * F[1, 1] - F[0, 1] * F[1, 0])
        return w.mu / 2 * (ddot(F, F) - 2) - w.mu * log_J + log_J**2

    def stretch(mu):
        def energy(values):
            u = np.zeros(basis.N)
            u[free] = values
            return fem.assemble(stored, basis, u=u, mu=mu) - 0.4 * pull @ u

        return 1 + pull[free] @ tk.solve_nonlinear(tk.grad(energy), np.zeros(len(free)))

    def exact(mu):
        def stresses(s):
            return mu * (s - 1 / s) + 2 * numpy.log(s.prod()) / s - [0.4, 0]

        return scipy.optimize.fsolve(stresses, [1.0, 1.0], xtol=1e-13)[0]

    f = tk.trace(stretch, 1.0)
    assert f(1.5) == pytest.approx(exact(1.5))
    assert f.derivative() == pytest.approx((exact(1.501) - exact(1.499)) / 2e-3, rel=1e-5)
    bend = (exact(1.501) - 2 * exact(1.5) + exact(1.499)) / 1e-6
    assert f.hessian(1.0) == pytest.approx(bend, rel=1e-4)


def test_the_jacobian_of_a_force_is_sparse():
    """A dense one of this size would take 20 GB."""
    n = 50_000
    exact = numpy.sin(numpy.linspace(0, 3, n))
    load = exact**3 + exact - numpy.diff(numpy.diff(exact), prepend=0, append=0)

    def energy(u):
        return np.sum(np.diff(u) ** 2) / 2 + np.sum(u**4 / 4 + u**2 / 2 - load * u)

    assert_allclose(tk.solve_nonlinear(tk.grad(energy), numpy.zeros(n)), exact, atol=1e-9)


def test_a_hamiltonian_system_from_its_hamiltonian():
    def leapfrog(k, by_q, by_p):
        q, p = np.array([1.0, 0.5]), np.zeros(2)
        for _ in range(40):
            p = p - 0.05 * by_q(q, p, k)
            q = q + 0.05 * by_p(q, p, k)
        return q @ q

    def H(q, p, k):
        return p @ p / 2 - k * np.sum(np.cos(q))

    def by_hand(k):
        return leapfrog(k, lambda q, p, k: k * numpy.sin(q), lambda q, p, k: p)

    f = tk.trace(lambda k: leapfrog(k, tk.grad(H, 0), tk.grad(H, 1)), 1.0)
    assert f(2.0) == pytest.approx(by_hand(2.0))
    assert f.derivative() == pytest.approx(by_hand(2 + 1e-20j).imag * 1e20)
    slopes = [by_hand(k + 1e-20j).imag * 1e20 for k in (2 - 1e-5, 2 + 1e-5)]
    assert f.hessian(1.0) == pytest.approx((slopes[1] - slopes[0]) / 2e-5)


def test_a_gradient_penalty():
    x, w = numpy.array([0.5, -1.0, 2.0]), numpy.array([0.3, 0.2, 0.1])

    def loss(w):
        slope = tk.grad(lambda x: np.tanh(w @ x))(x)
        return slope @ slope

    t = numpy.tanh(w @ x)
    assert_allclose(tk.grad(loss)(w), (1 - t**2) ** 2 * (2 * w - 4 * t * (w @ w) * x))


def test_a_d_optimal_design():
    """To fit `a * exp(-b * t)`, measure at 0 and at `1 / b`."""

    def information(times):
        J = tk.jacobian(lambda p: p[0] * np.exp(-p[1] * times))(numpy.array([3.0, 0.5]))
        return -np.linalg.slogdet(J.T @ J)[1]

    best = scipy.optimize.minimize(
        tk.value_and_grad(information), [0.5, 1.0], jac=True, bounds=[(0, 9)] * 2, tol=1e-12
    )
    assert_allclose(best.x, [0, 2], atol=1e-5)


def wave(speed, source):
    u = v = source
    for _ in range(8):
        v = v + 0.1 * speed**2 * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
        u = u + 0.1 * v
    return u


def shot(speed, source, data):
    return np.sum((wave(speed, source) - data) ** 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_one_shot_summed_over_eight(compiled):
    truth, start = numpy.linspace(1, 1.5, 8), numpy.ones(8)
    shots = [(source, wave(truth, source)) for source in numpy.eye(8)]
    f = tk.trace(shot, [start, *shots[0]])
    f = f.compile() if compiled else f
    with tk.push_tape() as tape:
        speed = tk.array(start)
        J = sum(f([speed, *each]) for each in shots)
    total = tk.ReducedFunctional(J, tk.Control(speed))
    assert len(tape.get_blocks()) <= 3 * 8
    assert total(start + 0.2) == pytest.approx(sum(shot(start + 0.2, *each) for each in shots))
    assert_allclose(tk.minimize(total, tol=1e-14, options={"disp": False}), truth, atol=1e-5)
    assert_allclose(f.derivative()[0], tk.grad(shot)(start, *shots[-1]))


@pytest.mark.parametrize("kind", ["function", "nested", "traced", "compiled"])
def test_one_gradient_from_four_threads(kind):
    weight = tk.array([1.0, 2.0, 3.0])

    def model(x):
        return np.sum(weight * x**4) if x[0] > 0 else np.sum(weight * x**2)

    def nested(x):
        return x @ tk.grad(model)(x) / (4 if x[0] > 0 else 2)

    f = tk.trace(model, numpy.ones(3))
    subject = {"function": model, "nested": nested}.get(kind, f)
    gradient = tk.grad(f.compile() if kind == "compiled" else subject)
    points = numpy.random.default_rng(0).normal(size=(120, 3))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradient, points))
    assert {type(each) for each in found} == {numpy.ndarray}
    expected = weight.value * numpy.where(points[:, :1] > 0, 4 * points**3, 2 * points)
    assert_allclose(found, expected)
    assert f.derivative().tolist() == [4, 8, 12]


def test_workers_record_forces_on_the_tape_of_what_they_close_over():
    with tk.push_tape(), ThreadPoolExecutor(4) as pool:
        k = tk.array(2.0)
        J = sum(pool.map(tk.grad(lambda x: k**2 * x**2), numpy.arange(20.0)))
    f = tk.ReducedFunctional(J, tk.Control(k))
    assert (f(3.0), f.derivative()) == (9 * 380, 6 * 380)

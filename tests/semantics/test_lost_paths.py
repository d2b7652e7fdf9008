"""A functional raises if it reads, as a constant, what was computed from its control."""

import gc
import json
import pickle
import weakref

import numpy
import pyadjoint
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

import tapekit as tk
import tapekit.numpy as np
from tapekit.errors import InputError, UnsupportedError
from tapekit.scipy import integrate, linalg, sparse

X = numpy.array([1.0, 2.0, 3.0])
G = scipy.sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(3, 3)).tocsr()
QUIET = {"disp": False}


def padded(x):
    buffer = np.zeros(5)
    buffer[1:-1] = x
    return buffer


def long_run(x):
    for _ in range(200):
        x = 0.5 * x + 0.1
    return x


WORK = {
    "a ufunc": np.exp,
    "a copy": lambda x: x.copy(),
    "tk.array": tk.array,
    "a scalar": lambda x: 2 * x[0],
    "an index array": lambda x: x[[0, 1]],
    "a buffer": padded,
    "an entry of a buffer": lambda x: padded(x)[2],
    "work on a buffer": lambda x: np.cumsum(2 * padded(x)),
    "out=": lambda x: np.exp(x, out=np.zeros(3)),
    "copyto": lambda x: np.copyto(buffer := np.zeros(3), x) or buffer,
    "a long run": long_run,
    "a dense solve": lambda x: linalg.solve(np.diag(x), X),
    "a matrix": lambda x: G.T @ sparse.diags_array(np.exp(x)) @ G,
    "triplets": lambda x: sparse.csr_array((x, ([0, 1, 2], [0, 1, 2]))) + G,
    "a sparse solve": lambda x: sparse.linalg.spsolve(G, x),
    "Newton": lambda x: tk.solve_nonlinear(lambda u: u**3 - x, X),
    "an ODE": lambda x: integrate.odeint(lambda y, t: -x * y, X, [0, 1])[-1],
}


def total(value):
    return np.sum(value @ X if hasattr(value, "tocsr") else value)


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("weight", [0.0, 0.1])
def test_work_before_the_recording(name, weight):
    m, other = tk.array(X), tk.array(1.0)
    early = WORK[name](m)
    with tk.push_tape():
        J = other * total(early) + (weight * m @ m if weight else 0)
    with pytest.raises(InputError, match=r"before recording started.*`prior = m.value`"):
        tk.ReducedFunctional(J, tk.Control(m))
    assert tk.compute_gradient(J, tk.Control(other)) == pytest.approx(float(total(early)))


@pytest.mark.parametrize("name", WORK)
def test_work_on_another_tape(name):
    m = tk.array(X)
    with tk.push_tape():
        early = WORK[name](m)
    with tk.push_tape():
        J = total(early) + m @ m
    with pytest.raises(InputError, match="no derivative crosses"):
        tk.ReducedFunctional(J, tk.Control(m))


def test_work_between_two_tapes_and_with_pyadjoints_functional():
    m = tk.array(X)
    with tk.push_tape():
        u = m**2
    data = u + 0.1
    with tk.push_tape():
        f = pyadjoint.ReducedFunctional(np.sum((m - data) ** 2), tk.Control(m))
    with pytest.raises(InputError, match="before recording started"):
        f.derivative()


def test_a_working_tape_that_has_not_started_is_no_excuse():
    m = tk.array(X)
    pyadjoint.set_working_tape(tk.Tape())
    k = np.exp(m)
    pyadjoint.continue_annotation()
    with pytest.raises(InputError, match="before recording started"):
        tk.ReducedFunctional(k @ m, tk.Control(m))


def under_stop_annotating(m):
    with tk.stop_annotating():
        return np.exp(m)


def while_paused(m):
    tk.pause_annotation()
    k = np.exp(m)
    tk.continue_annotation()
    return k


@pytest.mark.parametrize(
    ("before", "during"),
    [
        (lambda m: np.exp(m.value), lambda k: k),
        (lambda m: np.zeros_like(m) + np.ones_like(m) * numpy.exp(X), lambda k: k),
        (np.exp, tk.stop_gradient),
        (np.exp, lambda k: k.value),
        (lambda m: m, under_stop_annotating),
        (lambda m: m, while_paused),
        (lambda m: np.exp(tk.stop_gradient(m)), lambda k: k),
    ],
)
def test_the_ways_to_mean_a_constant(before, during):
    m = tk.array(X)
    early = before(m)
    with tk.push_tape():
        J = during(early) @ m
    assert tk.compute_gradient(J, tk.Control(m)) == pytest.approx(numpy.exp(X))


def test_what_was_computed_early_may_be_a_control_itself():
    m = tk.array(X)
    k = np.exp(m)
    with tk.push_tape():
        J = k @ m
    gradients = tk.compute_gradient(J, [tk.Control(k), tk.Control(m)])
    assert numpy.array(gradients) == pytest.approx(numpy.array([X, numpy.exp(X)]))


def test_steps_of_a_descent_written_by_hand():
    x = tk.array(X)
    for _ in range(3):
        with tk.push_tape():
            J = x @ x
        x = x - 0.25 * tk.compute_gradient(J, tk.Control(x))
    assert x.value == pytest.approx(X / 8)


class Solver:
    """Its work arrays outlive a run."""

    def __init__(self):
        self.flux, self.u = np.zeros(4), np.zeros(3)

    def run(self, m, reset=True):
        if reset:
            self.u[:] = 0
        self.flux[1:] = m**2
        self.u += np.diff(self.flux)
        return self.u @ X


@pytest.mark.parametrize("first", ["plain", "recorded", "recorded twice"])
def test_work_arrays_that_are_overwritten_before_they_are_read(first):
    m, solver = tk.array(X), Solver()
    for _ in range(1 + first.endswith("twice")):
        with tk.push_tape() if first != "plain" else tk.stop_annotating():
            solver.run(m)
    with tk.push_tape():
        J = solver.run(m)
    assert tk.compute_gradient(J, tk.Control(m)).tolist() == [-2, -4, 18]
    with tk.push_tape():
        J = solver.run(m, reset=False)
    with pytest.raises(InputError, match="another tape"):
        tk.ReducedFunctional(J, tk.Control(m))


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_state_that_is_cleared_in_place(is_recorded):
    m, u = tk.array(X), np.zeros(4)

    def run():
        u[:] = 0 * u if is_recorded else 0
        u[0] = 1
        u[1:] += m * np.diff(u)
        return u @ u

    with tk.push_tape() if is_recorded else tk.stop_annotating():
        run()
    with tk.push_tape():
        J = run()
    assert tk.compute_gradient(J, tk.Control(m)).tolist() == [2, 0, 0]


def test_what_was_made_of_an_input_outside_a_recording_goes_to_any_solver():
    K = sparse.diags_array(tk.array(X)).tocsr()
    assert sparse.linalg.lsqr(K, X)[0] == pytest.approx(1)
    assert scipy.sparse.linalg.svds(K, k=1)[1] == pytest.approx([3])
    assert pickle.loads(pickle.dumps(K)).sum() == 6
    assert json.dumps([K.sum()], default=float, indent=0) == "[\n6.0\n]"


def test_a_first_guess_may_come_from_an_earlier_run():
    m, u, v = tk.array(X), numpy.ones(3), numpy.ones(3)
    for _ in range(2):
        with tk.push_tape():
            u = tk.solve_nonlinear(lambda u: u**2 - m, u)
            v, _ = sparse.linalg.cg(sparse.diags_array(m), X, x0=v, rtol=1e-12)
            J = np.sum(u + v)
        assert tk.compute_gradient(J, tk.Control(m)) == pytest.approx(0.5 / X**0.5 - 1 / X)


def test_a_long_run_off_the_tape_keeps_nothing_of_its_past():
    m = tk.array(X)
    u, gone = m, []
    for _ in range(50):
        u = np.sin(u) + m
        gone.append(weakref.ref(u))
    gc.collect()
    assert [weak() is not None for weak in gone] == [False] * 49 + [True]
    assert len(u._origin.pruned().parents) == 1


def functional_of(model, start):
    with tk.push_tape():
        x = tk.array(start)
        return tk.ReducedFunctional(model(x), tk.Control(x))


def energy(x):
    return np.sum(x**4)


def updated(x):
    f = functional_of(energy, X)
    f.controls[0].update(2 * x)
    return f.derivative()


def optimum(x):
    with tk.push_tape():
        m = tk.array(numpy.zeros(3))
        f = tk.ReducedFunctional(np.sum((m - x) ** 2), tk.Control(m))
    return tk.minimize(f, options=QUIET)


def posterior(x):
    m = tk.array(numpy.zeros(3))
    return tk.laplace(tk.ReducedFunctional(x * m, tk.Control(m)), 1.0, 3)


def of(x, outputs=energy):
    return tk.ReducedFunctional(outputs(x), tk.Control(x))


RECORDED = {
    "a call": lambda x: functional_of(energy, X)(2 * x),
    "a call on a list": lambda x: functional_of(energy, X)([x[0], 1.0, 2.0]),
    "a trace": lambda x: tk.trace(energy, X)(x),
    "a gradient after a call": lambda x: ((f := functional_of(energy, X))(x), f.derivative())[1],
    "compute_gradient": lambda x: tk.compute_gradient(energy(x), tk.Control(x)),
    "work on a gradient": lambda x: np.sqrt(G @ of(x).derivative() ** 2 + 1e5)[1],
    "a list of results": lambda x: np.array([of(x).tlm(X), 1.0]),
    "a gradient in a buffer": lambda x: padded(of(x).derivative()),
    "a solve with one": lambda x: sparse.linalg.spsolve(G, of(x).derivative()),
    "taped weights": lambda x: functional_of(energy, X).derivative(x[0]),
    "a taped direction": lambda x: functional_of(energy, X).tlm(x),
    "a Hessian action": lambda x: of(x).hessian(X),
    "a Jacobian": lambda x: numpy.linalg.det(of(x, np.sin).jacobian()),
    "an optimum": optimum,
    "a bound": lambda x: tk.minimize(functional_of(energy, X), bounds=[x, 9], options=QUIET),
    "a trace from a computed value": lambda x: tk.trace(energy, 2 * x).derivative(),
}
RESULTS = {
    "a gradient after an update": updated,
    "a sparse Jacobian": lambda x: ((J := of(x, np.sin).jacobian(sparse=True)).T @ J).diagonal(),
    "its product": lambda x: of(x, np.sin).jacobian(sparse=True) @ tk.array(X),
    "an operator": lambda x: of(x).hessian_operator() @ X,
    "a variance": lambda x: posterior(x).variance(),
    "samples": lambda x: posterior(x).sample(2, 0),
    "eigenvalues": lambda x: posterior(x).eigenvalues,
    "a call on its own tape": lambda x: of(x)(2 * x),
}


@pytest.mark.parametrize("name", RECORDED)
def test_a_result_of_a_functional_is_recorded(name):
    def recorded(start):
        with tk.push_tape():
            x = tk.array(start)
            J = np.sum(RECORDED[name](x)) + x @ x
        return float(J), tk.ReducedFunctional(J, tk.Control(x))

    f, point, step = recorded(X)[1], X + 0.25, numpy.array([1e-5, -2e-5, 3e-5])
    assert f(point) == pytest.approx(recorded(point)[0])
    change = recorded(point + step)[0] - recorded(point - step)[0]
    assert 2 * f.derivative() @ step == pytest.approx(change, rel=1e-6)


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_of_tapekits_own_in_a_model(name):
    with tk.push_tape():
        x = tk.array(X)
        result = RESULTS[name](x)
        looked_at, J = x @ x, np.sum(result) + x @ x
        with tk.stop_annotating():
            constant = RECORDED["a call"](x)
        meant = constant + looked_at
    with pytest.raises(InputError, match="Such a result is not recorded"):
        tk.ReducedFunctional(J, tk.Control(x))
    assert tk.ReducedFunctional([looked_at, meant], tk.Control(x))(X) == [14, 16 * 98 + 14]


def test_a_result_on_floats():
    with tk.push_tape():
        x = tk.AdjFloat(2.0)
        J = x**3
        penalised = J + tk.compute_gradient(J, tk.Control(x)) ** 2
    assert tk.compute_gradient(J, tk.Control(x)) == 12
    f = tk.ReducedFunctional(penalised, tk.Control(x))
    assert (f(1.0), f.derivative(), f.hessian(1.0)) == (10, 39, 114)


@pytest.mark.parametrize(
    "solve",
    [
        lambda force: tk.solve_nonlinear(lambda u: u + G @ force(u) - X, X),
        lambda force: integrate.solve_ivp(lambda t, u: -force(u), (0, 1), tk.array(X)),
    ],
)
def test_a_force_from_an_operator_is_refused_at_once(solve):
    with pytest.raises(UnsupportedError, match="recorded once"), tk.push_tape():
        solve(lambda u: of(u).hessian_operator() @ X)


def test_results_may_be_looked_at_and_handed_to_an_optimiser():
    with tk.push_tape():
        x, weight = tk.array(X), tk.array(1.0)
        J = np.sum((x - 3) ** 4 + weight * x**2)
        f = tk.ReducedFunctional(J, tk.Control(x))
        assert float(f(tk.array([3.0, 3.0, 3.0]))) == 27
        assert f"{f(x):.1f}" == "31.0"
        assert numpy.asarray(f.derivative()).tolist() == [-30, 0, 6]
        jacobian = tk.ReducedFunctional(weight * x, tk.Control(x)).jacobian(sparse=True)
        assert scipy.sparse.linalg.spsolve(jacobian, X).tolist() == X.tolist()
        best = scipy.optimize.minimize(lambda p: (f(p), f.derivative()), X, jac=True).x
        assert tk.minimize(f, options=QUIET).value == pytest.approx(best, abs=1e-4)
        later = J + weight
    assert best == pytest.approx(2, abs=1e-4)
    assert tk.compute_gradient(later, tk.Control(weight)) == pytest.approx(13, rel=1e-4)


def test_a_result_at_plain_values_is_plain():
    with tk.push_tape():
        x = tk.array(X)
        f = of(x)
        data = f(2 * X), f.derivative()
        J = data[0] + data[1] @ x
    assert list(map(type, data)) == [float, numpy.ndarray]
    assert tk.compute_gradient(J, tk.Control(x)).tolist() == (32 * X**3).tolist()

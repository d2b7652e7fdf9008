"""Singular systems: what does not depend on the null space is right, and all else raises."""

import pickle
from functools import partial

import numpy as np
import pyadjoint
import pytest
import scipy.sparse as sp
import skfem
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose
from skfem.helpers import ddot, div, grad, sym_grad

import tapekit as tk
from tapekit import fem
from tapekit.errors import SolveError
from tapekit.scipy import sparse
from tapekit.scipy.integrate import solve_ivp
from tapekit.scipy.sparse import linalg
from tapekit.solvers import AMG

N = 5
LINE, SAME = sp.diags_array([1.0, -1], offsets=[0, 1], shape=(N - 1, N)), sp.eye_array(N)
G = sp.vstack([sp.kron(LINE, SAME, "csr"), sp.kron(SAME, LINE, "csr")], format="csr")
LAPLACE, EYE = (G.T @ G).tocsc(), sp.eye_array(N * N)
WAVE = np.sin(np.arange(N * N))
LOAD, SHAPES = WAVE - WAVE.mean(), np.cos(np.outer(np.arange(G.shape[0]), [1, 2, 3]))
START, POINT, DIRECTION = np.zeros(3), np.array([0.3, -0.2, 0.5]), np.array([1.0, 2, -1])


def stiffness(m):
    return G.T @ sparse.diags_array(np.exp(SHAPES @ m)) @ G


def least_squares(A, b):
    return np.linalg.lstsq(A.toarray(), b, 1e-12)[0]


def centred(u):
    return u - u.mean(axis=0)


def functional(model, start=START, schedule=None):
    with tk.push_tape() as tape:
        if schedule:
            tape.enable_checkpointing(schedule)
        m = tk.array(start)
        return tk.ReducedFunctional(model(m), tk.Control(m))


def differences(function, point, h=1e-5):
    steps = h * np.eye(len(point))
    return np.array([function(point + step) - function(point - step) for step in steps]) / (2 * h)


def projected(m, solve):
    """A flow that is made free of divergence in each step, and comes to rest."""
    v = SHAPES @ (1 + m)
    for _ in tk.get_working_tape().timestepper(range(4)) if pyadjoint.annotate_tape() else range(4):
        v = v - G @ solve(LAPLACE, G.T @ v)
    return np.sum(v**4)


def two_bodies(m, solve):
    u = solve(sparse.block_diag([stiffness(m), 1e12 * stiffness(-m)]), np.append(LOAD, 1e12 * LOAD))
    return np.sum(centred(u[: N * N]) * centred(u[N * N :]))


def unsymmetric(m, solve):
    """Its left null vector is no constant, and moves."""
    rows = 2 + np.sin(m[0] + WAVE)
    return np.sum(centred(solve(sparse.diags_array(rows) @ stiffness(m), rows * LOAD)) ** 3)


MODELS = {
    "mean taken out": lambda m, solve: np.sum(centred(solve(stiffness(m), LOAD)) ** 4),
    "gradient": lambda m, solve: np.sum(np.sin(G @ solve(stiffness(m).tocsr(), LOAD))),
    "compliance": lambda m, solve: LOAD @ solve(stiffness(m).tocsc(), LOAD),
    "load that starts at zero": lambda m, solve: (
        LOAD @ np.exp(centred(solve(LAPLACE, centred(np.sin(m[0] * WAVE + m[1] * WAVE**2)))))
    ),
    "load that starts as rounding": lambda m, solve: (
        LOAD @ solve(stiffness(m), centred(0.1 + 0.7 * np.exp(m[0] * WAVE) / 3))
    ),
    "columns": lambda m, solve: np.sum(
        (G @ solve(stiffness(m), centred(np.outer(WAVE, m) ** 3 + WAVE[:, None]))) ** 2
    ),
    "complex": lambda m, solve: np.sum(np.abs(G @ solve((1 + 2j) * stiffness(m), LOAD)) ** 2),
    "complex load": lambda m, solve: np.sum(np.imag(G @ solve(stiffness(m), (1 + 2j) * LOAD)) ** 3),
    "projection": projected,
    "two bodies": two_bodies,
    "unsymmetric": unsymmetric,
}


def plain(name):
    def solve(A, b):
        scales = 1 / abs(A).sum(axis=1)
        return least_squares(sp.diags_array(scales) @ A, (scales * b.T).T)

    return lambda m: MODELS[name](m, solve)


def assert_right(name, solve, **for_values):
    f, model = functional(lambda m: MODELS[name](m, solve)), plain(name)
    for point in (START, POINT):
        slopes = differences(model, point)
        tolerance = 1e-6 * np.abs(slopes).max() + 1e-9
        assert_allclose(f(point), model(point), **for_values)
        assert_allclose(f.derivative(), slopes, atol=tolerance)
        assert_allclose(f.tlm(DIRECTION), slopes @ DIRECTION, atol=tolerance)
    bends = differences(lambda m: differences(model, m, 1e-4), POINT, 1e-4) @ DIRECTION
    assert_allclose(f.hessian(DIRECTION), bends, atol=1e-5 * np.abs(bends).max())


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("name", MODELS)
def test_what_does_not_feel_the_null_space_is_right(name):
    assert_right(name, linalg.spsolve, rtol=1e-9, atol=1e-12)


def seeded(f, seed, sweep, result):
    (m,), J = f.controls, f.functional
    variables = {"m": m.control.block_variable, "J": J.block_variable}
    f.tape.reset_variables(), f.tape.reset_tlm_values()
    setattr(variables[seed[0]], *seed[1:])
    getattr(f.tape, sweep)()
    return getattr(variables[result[0]], result[1])


SWEEPS = {
    "value": lambda f: f(POINT),
    "gradient": lambda f: f.derivative(),
    "tangent": lambda f: f.tlm(DIRECTION),
    "Hessian action": lambda f: f.hessian(DIRECTION),
    "Jacobian": lambda f: f.jacobian(),
    "sparse Jacobian": lambda f: f.jacobian(sparse=True).toarray(),
    "operator": lambda f: f.hessian_operator() @ np.eye(3),
    "grad": lambda f: tk.grad(f)(POINT),
    "hessian": lambda f: tk.hessian(f)(POINT),
    "third order": lambda f: tk.jacobian(tk.hessian(f))(POINT),
    "called": lambda f: functional(lambda m: f(2 * m) ** 2).derivative(),
    "compiled value": lambda f: f.compile()(POINT),
    "compiled gradient": lambda f: f.compile().derivative(),
    "pickled": lambda f: pickle.loads(pickle.dumps(f)).derivative(),
    "pyadjoint's": lambda f: pyadjoint.compute_derivative(f.functional, f.controls[0], tape=f.tape),
    "adjoint sweep": lambda f: seeded(
        f, ("J", "adj_value", 1.0), "evaluate_adj", ("m", "adj_value")
    ),
    "tangent sweep": lambda f: seeded(
        f, ("m", "tlm_value", DIRECTION), "evaluate_tlm", ("J", "tlm_value")
    ),
}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_sweep(sweep):
    def model(m, finish=centred, spring=0):
        A = stiffness(m) + sp.diags_array(spring * np.eye(N * N)[0])
        return np.sum(finish(linalg.spsolve(A, LOAD)) ** 2)

    run, regular = SWEEPS[sweep], functional(lambda m: model(m, spring=1))
    assert_allclose(run(functional(model)), run(regular), rtol=1e-9, atol=1e-9)
    with pytest.raises(SolveError, match="singular"):
        run(functional(lambda m: model(m, lambda u: u)))


FELT = {
    "an entry": lambda u: u[7],
    "the mean": lambda u: u.mean(),
    "a little": lambda u: np.sum((G @ u) ** 2) + 1e-4 * u.mean(),
    "a tiny output": lambda u: 1e-30 * u[7],
    "one of many outputs": lambda u: np.append(1e6 * (G @ u), u[3]),
    "a comparison": lambda u: np.sum(np.where(u > 0.1, centred(u), 0) ** 2),
    "a branch": lambda u: np.sum((G @ u) ** (2 if abs(u).min() < 1e-3 else 4)),
    "opposite loads": lambda u: u[7] + linalg.spsolve(LAPLACE, -(LAPLACE @ u))[7],
    "two solves": lambda u: np.sum((u - linalg.spsolve(LAPLACE, LAPLACE @ u**2)) ** 2),
}


@pytest.mark.parametrize("name", FELT)
def test_what_feels_the_null_space_raises(name):
    f = functional(lambda m: FELT[name](linalg.spsolve(stiffness(m), LOAD)))
    for sweep in (f.derivative, lambda: f(START)):
        with pytest.raises(SolveError, match=r"(?s)which of its solutions.*test_singular_solves"):
            sweep()


def test_a_solve_that_no_control_reaches():
    def model(m, finish):
        return m @ finish(linalg.spsolve(LAPLACE, tk.array(LOAD)))[:3]

    expected = least_squares(LAPLACE, LOAD)[:3]
    for prepare in (lambda f: f, lambda f: f.compile()):
        assert_allclose(prepare(functional(lambda m: model(m, centred))).derivative(), expected)
        f = prepare(functional(lambda m: model(m, lambda u: u)))
        assert f(START) == 0
        with pytest.raises(SolveError, match="this derivative"):
            f.derivative()


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_an_inconsistent_load_raises_at_its_line(size):
    with pytest.raises(SolveError, match=r"(?s)no solution.*test_singular_solves"):
        functional(lambda m: linalg.spsolve(stiffness(m), size * (1 + m[0]) * (LOAD + 1e-5)))


def test_a_refusal_that_is_caught_is_a_guard():
    def model(m):
        try:
            return np.sum(linalg.spsolve(LAPLACE + m[0] * EYE, LOAD + 1))
        except np.linalg.LinAlgError:
            return m[1]

    f = functional(model)
    assert f([0, 2.0, 0]) == 2
    with pytest.raises(tk.errors.BranchError):
        f(POINT)


def test_a_load_that_a_control_unbalances():
    f = functional(lambda m: LOAD @ linalg.spsolve(stiffness(m), LOAD + m[0]))
    assert_allclose(f.tlm([0, 1.0, 0]), differences(plain("compliance"), START)[1])
    for sweep in (f.derivative, f.jacobian, lambda: f.tlm(DIRECTION)):
        with pytest.raises(SolveError, match="unbalances"):
            sweep()
    with pytest.raises(SolveError, match="no solution"):
        f([1e-5, 0, 0])
    assert_allclose(f([0, 1.0, 1]), plain("compliance")(np.array([0, 1.0, 1])))


def test_a_control_that_makes_the_matrix_regular():
    weights = sp.diags_array(2 + WAVE)
    f = functional(lambda m: LOAD @ linalg.spsolve(LAPLACE + m[0] * weights, LOAD))
    with pytest.raises(SolveError, match="makes the matrix regular"):
        f.derivative()
    assert_allclose(f(POINT), LOAD @ least_squares(LAPLACE + POINT[0] * weights, LOAD))
    assert_allclose(f.derivative()[0], differences(f, POINT)[0], rtol=1e-6)


@pytest.mark.parametrize("offset", [0, 1])
def test_an_optimum_where_all_that_is_left_is_rounding(offset):
    data = least_squares(stiffness(POINT), LOAD) + offset
    f = functional(lambda m: np.sum((centred(linalg.spsolve(stiffness(m), LOAD)) - data) ** 2))
    assert_allclose(tk.minimize(f), POINT, atol=1e-3)
    assert_allclose([f(POINT) - offset * N * N, *f.derivative()], 0, atol=1e-12)


def test_with_checkpointing():
    f = functional(lambda m: projected(m, linalg.spsolve), schedule=Revolve(4, 2))
    assert_allclose(f(POINT), plain("projection")(POINT))
    assert_allclose(f.derivative(), differences(plain("projection"), POINT), rtol=1e-6)

    def felt(m):
        u = LOAD
        for _ in tk.get_working_tape().timestepper(range(4)):
            u = linalg.spsolve(stiffness(m), centred(u))
        return u[3]

    with pytest.raises(SolveError, match="singular"):
        functional(felt, schedule=Revolve(4, 2)).derivative()


def test_inside_a_residual_and_a_transform():
    def model(m, finish=centred, spring=0):
        solve = partial(linalg.spsolve, stiffness(m) + sp.diags_array(spring * np.eye(N * N)[0]))
        root = tk.solve_nonlinear(lambda u: u + finish(solve(centred(u**3))) / 9 - WAVE, WAVE)
        return np.sum(root**2)

    assert_allclose(tk.grad(model)(POINT), tk.grad(lambda m: model(m, spring=1))(POINT))
    with pytest.raises(SolveError, match="singular"):
        tk.grad(lambda m: model(m, lambda u: u))(POINT)


@pytest.mark.parametrize(
    "is_done",
    [
        lambda step, u: np.linalg.norm(step) < 1e-9,
        lambda step, u: np.abs(step).max() < 1e-9 * np.abs(u).max(),
        lambda step, u: np.allclose(step, 0),
    ],
)
def test_a_loop_that_measures_whole_steps(is_done):
    """Their free constants count in its test, and make no difference to where it converges."""

    def model(m, finish=centred, spring=0):
        u, A = 0 * LOAD, stiffness(m) + sp.diags_array(spring * np.eye(N * N)[0])
        while True:
            step = linalg.spsolve(
                2 * A, LOAD - G.T @ (np.exp(SHAPES @ m) * (G @ u) * (1 + 0.1 * (G @ u) ** 2))
            )
            if is_done(step, u := u + step):
                return np.sum(finish(u) ** 2)

    expected = functional(lambda m: model(m, spring=1)).derivative()
    assert_allclose(functional(model).derivative(), expected, rtol=1e-5)
    assert_allclose(tk.grad(model)(START), expected, rtol=1e-5)
    assert_allclose(tk.grad(functional(model))(START), expected, rtol=1e-5)
    with pytest.raises(SolveError, match="which of its solutions"):
        functional(lambda m: model(m, lambda u: u)).derivative()


def scanned(solve, m, finish):
    return tk.scan(lambda u, _: (finish(solve(centred(u**3 + m[0] * WAVE))), None), WAVE, length=3)[
        0
    ]


def integrated(solve, m, finish):
    def slope(t, u):
        return finish(solve(centred(np.sin(u + m[0] * WAVE))))

    return solve_ivp(slope, (0, 1), WAVE, rtol=1e-8).y[:, -1]


@pytest.mark.parametrize(("run", "is_taped"), [(scanned, True), (integrated, False)])
def test_inside_a_scan_and_an_ode(run, is_taped):
    def model(m, finish=centred, spring=0):
        A = stiffness(m if is_taped else START) + sp.diags_array(spring * np.eye(N * N)[0])
        return np.sum(run(partial(linalg.spsolve, A), m, finish) ** 2)

    f, regular = functional(model), functional(lambda m: model(m, spring=1))
    for sweep in ("value", "gradient", "Hessian action", "compiled gradient"):
        assert_allclose(SWEEPS[sweep](f), SWEEPS[sweep](regular), rtol=1e-6, atol=1e-12)
    with pytest.raises(SolveError, match="singular"):
        functional(lambda m: model(m, lambda u: u))(POINT)


@pytest.mark.parametrize("rtol", [1e-5, 1e-10])
@pytest.mark.parametrize("name", ["mean taken out", "load that starts at zero", "columns"])
def test_by_multigrid(name, rtol):
    solve = partial(linalg.spsolve, solver=AMG(rtol=rtol))
    f = functional(lambda m: MODELS[name](m, solve))
    for point in (START, POINT):
        assert_allclose(f(point), plain(name)(point), rtol=1e-6, atol=1e-12)
        assert_allclose(f.derivative(), differences(plain(name), point), rtol=1e-5, atol=1e-7)
    felt = functional(lambda m: solve(stiffness(m), LOAD)[3])
    for sweep in ("value", "tangent"):
        with pytest.raises(SolveError, match="which of its solutions"):
            SWEEPS[sweep](felt)


def test_while_the_tape_still_records():
    with tk.push_tape():
        m = tk.array(START)
        u = linalg.spsolve(stiffness(m), LOAD)
        f, felt = (tk.ReducedFunctional(J, tk.Control(m)) for J in (LOAD @ u, u[3]))
        assert_allclose(f.derivative(), differences(plain("compliance"), START))
        for sweep in (felt.derivative, lambda: felt(POINT), lambda: tk.grad(felt)(POINT)):
            with pytest.raises(SolveError, match="singular"):
                sweep()


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("viscosity", [1e-6, 1, 1e20])
def test_a_lid_driven_cavity(viscosity):
    element = skfem.ElementVector(skfem.ElementTriP2()) * skfem.ElementTriP1()
    basis = skfem.Basis(skfem.MeshTri.init_sqsymmetric().refined(), element)
    walls, (velocity, pressure) = basis.get_dofs().all(["u^1^1", "u^2^1"]), basis.split_indices()
    lid = basis.zeros()
    lid[basis.get_dofs(lambda x: x[1] == 1).all("u^1^1")] = 1

    @skfem.BilinearForm
    def stokes(u, p, v, q, w):
        return viscosity * np.exp(w.m * w.x[0]) * ddot(grad(u), grad(v)) - p * div(v) - q * div(u)

    def results(fixed, finish=centred):
        def model(m):
            x = fem.solve(fem.assemble(stokes, basis, m=m), basis.zeros(), lid, D=fixed)
            return np.sum(x[velocity] ** 2) + np.sum(finish(x[pressure] / viscosity) ** 2)

        f = functional(model, 0.0)
        return f.derivative(), f(1.0), f.derivative(), f.hessian(1.0)

    assert_allclose(results(walls), results(np.append(walls, pressure[0])), rtol=1e-8)
    with pytest.raises(SolveError, match="which of its solutions"):
        results(walls, lambda p: p)


@pytest.mark.usefixtures("back_end")
def test_a_free_body_has_six_rigid_motions():
    basis = skfem.Basis(skfem.MeshHex().refined(), skfem.ElementVector(skfem.ElementHex1()))
    form = skfem.BilinearForm(lambda u, v, w: ddot(sym_grad(u), sym_grad(v)) + div(u) * div(v))
    K, strain = form.assemble(basis), np.sin(np.arange(basis.N))
    f = functional(lambda E: (K @ strain) @ fem.solve(E * K, K @ strain), 1.0)
    assert_allclose([f(2.0), f.derivative()], strain @ K @ strain / np.array([2, -4]))


def test_a_traced_model_leaves_its_singular_recording_behind():
    recordings = []

    def model(shift):
        recordings.append(shift.value)
        return WAVE @ centred(linalg.spsolve(LAPLACE + shift * sparse.csr_array(EYE), LOAD))

    f = tk.trace(model, 1.0)
    for shift in [0.0] * 4 + [2.0] * 30:
        assert f(shift) == pytest.approx(WAVE @ least_squares(LAPLACE + shift * EYE, LOAD))
    assert recordings == [1, 0, 0, 0, 2]

"""`minimize`: known optima, mesh independence, constraints, and what it does when it is stuck."""

import numpy as np
import pyadjoint
import pytest
import skfem
from numpy.testing import assert_allclose
from optimisers import METHODS
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint
from skfem.models import laplace, mass

import tapekit as tk
from tapekit.scipy import sparse

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def rosenbrock(scale=1.0):
    return tk.trace(lambda x: scale * (10 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2), [[-1.2, 1]])


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("method", METHODS)
def test_the_scale_of_the_functional_does_not_matter(method, scale):
    f = rosenbrock(scale)
    (found,) = tk.minimize(f, method)
    assert_allclose(found, [1, 1], atol=1e-4)
    assert_allclose(f.controls[0].tape_value(), found)
    assert tk.get_working_tape() is None


def test_results_have_the_types_of_the_controls_and_scale_can_maximise():
    with tk.push_tape():
        a, b, c = tk.array(np.zeros((2, 1))), tk.array(0.0), tk.AdjFloat(0.0)
        J = -np.sum((a - 1) ** 2) - (b - 2) ** 2 - (c - 3) ** 2
    found = tk.minimize(tk.ReducedFunctional(J, list(map(tk.Control, (a, b, c)))), scale=-1)
    assert list(map(type, found)) == [np.ndarray, float, tk.AdjFloat]
    assert_allclose([*found[0][:, 0], *found[1:]], [1, 1, 2, 3])


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG"])
def test_a_functional_of_pyadjoints_own(method):
    with pyadjoint.set_working_tape():
        pyadjoint.continue_annotation()
        x = tk.AdjFloat(0.0)
        f = pyadjoint.ReducedFunctional(np.exp(x) - 2 * x, tk.Control(x))
    assert_allclose(float(tk.minimize(f, method)), np.log(2), rtol=1e-7)


def test_starting_at_the_optimum_is_no_failure():
    f = tk.trace(lambda x: np.sum(np.exp(x) - 3 * x), np.zeros(3))
    for _ in range(3):
        assert_allclose(tk.minimize(f), np.log(3), rtol=1e-7)


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-constr", "SLSQP"])
@pytest.mark.parametrize(
    "bounds", [[-1, [9, 1, 9]], [[-1], [np.array([9, 1, 9])]], Bounds(-1, [np.inf, 1, np.inf])]
)
def test_bounds(method, bounds):
    f = tk.trace(lambda x: np.sum((x - np.array([-3, 2, 0.5])) ** 2), np.full(3, 5.0))
    weights = [[2, 1, 0], [1, 3, 0], [0, 0, 7]]
    found = tk.minimize(f, method, bounds=bounds, inner_product=weights)
    assert_allclose(found, [-1, 1, 0.5], atol=1e-3 if method == "trust-constr" else 1e-7)


def poisson_control(points):
    basis = skfem.Basis(skfem.MeshTri.init_tensor(points, points), skfem.ElementTriP1())
    M, inner = mass.assemble(basis), basis.complement_dofs(basis.get_dofs())
    exact = np.prod(np.sin(np.pi * basis.doflocs), axis=0)
    solve = sparse.linalg.factorized(laplace.assemble(basis)[inner][:, inner].tocsc())
    with tk.push_tape():
        source = tk.array(basis.zeros())
        error = np.zeros_like(source) - exact / (2 * np.pi**2)
        error[inner] += solve((M @ source)[inner])
        J = 0.5 * error @ (M @ error) + 0.5e-6 * source @ (M @ source)
    return tk.ReducedFunctional(J, tk.Control(source)), M, exact / (1 + 4e-6 * np.pi**4)


def test_newton_iterations_do_not_grow_with_the_mesh():
    counts = []
    for points in (np.linspace(0, 1, 33), np.linspace(0, 1, 129), np.linspace(0, 1, 65) ** 2):
        (f, M, exact), iterates = poisson_control(points), []
        error = tk.minimize(f, "Newton-CG", inner_product=M, callback=iterates.append) - exact
        assert error @ M @ error < 5e-3**2
        counts.append(len(iterates))
    assert max(counts) - min(counts) <= 2


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-constr", "SLSQP"])
@pytest.mark.parametrize("one_tape", [True, False])
def test_constraints(method, one_tape):
    """The point nearest to (2, 2, 2) on the unit sphere with z <= 0.1; x >= -5 is inactive."""
    with tk.push_tape():
        x = tk.array([0.5, 0.1, 0.0])
        outputs = np.sum((x - 2) ** 2), x @ x - 1, x[::2]
    f, sphere, box = (tk.ReducedFunctional(output, tk.Control(x)) for output in outputs)
    if not one_tape:
        sphere = tk.trace(lambda x: x @ x - 1, np.ones(3))
    constraints = [{"type": "eq", "fun": sphere}, NonlinearConstraint(box, -5, [np.inf, 0.1])]
    found = tk.minimize(f, method, constraints=constraints)
    tolerance = 1e-3 if method == "trust-constr" else 1e-6
    assert_allclose(found, [np.sqrt(0.495), np.sqrt(0.495), 0.1], atol=tolerance)


def test_topology_optimisation_meets_its_volume_constraint():
    """A heat sink: conducting material spreads from a cooled patch, on 40% of the plate."""
    basis = skfem.Basis(skfem.MeshQuad().refined(4), skfem.ElementQuad1())
    cells, cooled = (
        basis.with_element(skfem.ElementQuad0()),
        basis.get_dofs(lambda x: (x[0] == 0) & (abs(x[1] - 0.5) < 0.15)),
    )
    load = skfem.LinearForm(lambda v, w: v).assemble(basis)
    form = skfem.BilinearForm(lambda u, v, w: w.k * skfem.helpers.dot(u.grad, v.grad))
    with tk.push_tape():
        density = tk.array(cells.zeros() + 0.4)
        K = tk.fem.assemble(form, basis, k=tk.fem.interpolate(cells, 1e-3 + density**3))
        outputs = load @ tk.fem.solve(K, load, D=cooled), 0.4 - np.mean(density)
    compliance, room = (tk.ReducedFunctional(output, tk.Control(density)) for output in outputs)
    before = compliance(density)
    found = tk.minimize(
        compliance, bounds=[0, 1], constraints={"type": "ineq", "fun": room}, tol=1e-4
    )
    assert abs(found.mean() - 0.4) < 1e-4
    assert 0 <= found.min() < 0.01 < 0.99 < found.max() <= 1
    assert compliance(found) < 0.3 * before


def test_constraints_that_nothing_meets_give_a_warning():
    never = {"type": "eq", "fun": tk.trace(lambda x: x @ x + 1, [[1.0, 1.0]])}
    with pytest.warns(RuntimeWarning, match="no point that meets"):
        tk.minimize(rosenbrock(), constraints=never)


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-ncg", "BFGS"])
def test_a_failed_solve_shortens_the_step(method):
    """u² = m has no solution below 0, where the first steps lead."""
    trials = []
    with tk.push_tape():
        m = tk.array([0.3])
        u = tk.solve_nonlinear(lambda u: u * u - m, np.ones(1))
        J = np.sum((u - 0.1) ** 2)
    f = tk.ReducedFunctional(J, tk.Control(m), eval_cb_pre=lambda m: trials.append(m.value[0]))
    assert_allclose(tk.minimize(f, method), 0.01, rtol=1e-5)
    assert min(trials) < 0


def test_without_convergence_it_warns_and_returns_the_best_point():
    f = rosenbrock()
    with pytest.warns(RuntimeWarning, match="did not converge in 3 iterations"):
        found = tk.minimize(f, options={"maxiter": 3})
    assert f(found) < 0.9 * f([[-1.2, 1]])


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr", "L-BFGS-B"])
def test_iterations_are_limited_with_constraints_too(method):
    inside = LinearConstraint([[1, 1]], -np.inf, 1)
    with pytest.warns(RuntimeWarning, match="used up its iterations"):
        tk.minimize(rosenbrock(), method, constraints=inside, options={"maxiter": 2})


def test_scipys_tolerances_replace_tol():
    (rough,), (fine,) = (tk.minimize(rosenbrock(), "BFGS", options={"gtol": g}) for g in (5, 1e-7))
    assert abs(rough - 1).max() > 0.1
    assert_allclose(fine, [1, 1], atol=1e-6)


def test_a_callback_may_stop_it():
    iterates = []

    def callback(x):
        iterates.append(x)
        if len(iterates) == 3:
            raise StopIteration

    assert_allclose(tk.minimize(rosenbrock(), callback=callback)[0], iterates[2])


@np.errstate(invalid="ignore")
def test_a_value_that_is_not_finite_shortens_the_step_and_is_no_start():
    f = tk.trace(lambda x: np.sum(30 * x - np.log(x)), np.array([0.5]))
    assert_allclose(tk.minimize(f), 1 / 30, rtol=1e-6)
    f(np.array([-1.0]))
    with pytest.raises(tk.TapeError, match="not finite at the first point"):
        tk.minimize(f)


def test_a_wrong_gradient_is_not_called_converged():
    f = tk.trace(lambda x: np.sum(x + 3 * tk.stop_gradient(x) ** 2), [[-1.0]])
    with pytest.warns(RuntimeWarning, match="no step downhill"):
        tk.minimize(f)


def test_after_ctrl_c_the_tape_is_at_the_best_point():
    f, iterates = rosenbrock(), []

    def interrupt(values):
        if len(iterates) == 4:
            f.eval_cb_post = lambda *arguments: None
            raise KeyboardInterrupt

    f.eval_cb_post = lambda value, values: interrupt(values)
    with pytest.raises(KeyboardInterrupt, match="tape is at the best point"):
        tk.minimize(f, callback=iterates.append)
    assert_allclose(f.controls[0].tape_value(), iterates[-1])
    assert_allclose(tk.minimize(f)[0], [1, 1], atol=1e-4)


def test_progress_is_shown_unless_turned_off(capsys):
    tk.minimize(rosenbrock())
    assert "gradient=" in capsys.readouterr().err
    tk.minimize(rosenbrock(), options={"disp": False})
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"method": "Powell"}, "Choose from"),
        ({"method": "Newton-CG", "bounds": [0, 1]}, "takes no bounds"),
        ({"bounds": [1, 0]}, "above its upper"),
        ({"bounds": [0, 1, 2]}, r"\[lower, upper\]"),
        ({"bounds": [0, np.ones(3)]}, "shape"),
        ({"inner_product": np.eye(3)}, "shape"),
        ({"constraints": {"type": "eq", "fun": np.sum}}, "is a functional"),
        ({"tol": 0}, "between 0 and 1"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(tk.TapeError, match=words):
        tk.minimize(rosenbrock(), **arguments)


UNEVEN = {
    "a steep start": (lambda x: np.sum(np.exp(x) - 3 * x), [30.0, 1], [np.log(3)] * 2),
    "mixed units": (
        lambda x: np.sum((x / np.array([1e6, 1e-3]) - 2) ** 2),
        [1e6, 1e-3],
        [2e6, 2e-3],
    ),
    "small controls": (lambda x: np.sum(np.cosh(1e10 * x - 2)), [1e-10, 0], [2e-10] * 2),
    "large controls": (lambda x: np.sum(np.cosh(1e-10 * x - 2)), [1e10, 0], [2e10] * 2),
}


@pytest.mark.parametrize("method", [m for m in METHODS if m != "trust-krylov"])
@pytest.mark.parametrize(("model", "start", "optimum"), UNEVEN.values(), ids=UNEVEN)
def test_a_gradient_that_has_fallen_is_not_yet_a_minimum(model, start, optimum, method):
    assert_allclose(tk.minimize(tk.trace(model, np.array(start)), method), optimum, rtol=2e-4)


def test_being_stuck_at_the_origin_is_not_called_converged():
    f = tk.trace(lambda x: np.sum(x - 3 * tk.stop_gradient(x)), np.zeros(2))
    with pytest.warns(RuntimeWarning, match="no step downhill"):
        tk.minimize(f)


class Ball(pyadjoint.InequalityConstraint):
    def function(self, m):
        return [0.75 - m @ m]

    def jacobian(self, m):
        return [-2 * m]


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "SLSQP"])
@pytest.mark.parametrize(
    "constraint",
    [
        LinearConstraint(np.ones(3), ub=1.5),
        {"type": "eq", "fun": lambda x, a: x.sum() - a, "jac": lambda x, a: x**0, "args": [1.5]},
        Ball(),
    ],
)
def test_constraints_that_bring_their_jacobian_from_the_free_optimum(constraint, method):
    f = tk.trace(lambda x: np.sum((x - 1) ** 2), np.full(3, 1 + 1e-13))
    assert_allclose(tk.minimize(f, method, constraints=constraint, tol=None), 0.5, rtol=1e-6)


def test_bounds_as_a_pair_for_each_entry():
    f = tk.trace(lambda x: np.sum((x - 1) ** 2), np.zeros(3))
    assert_allclose(tk.minimize(f, bounds=[(None, 0.5), (2, None), (0, 3)]), [0.5, 2, 1])


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG"])
def test_controls_outside_the_derivative_components_stay(method):
    with tk.push_tape():
        a, b = tk.array(0.0), tk.array(2.0)
        J = np.cosh(a - b) + b**2
    f = tk.ReducedFunctional(J, [tk.Control(a), tk.Control(b)], derivative_components=[0])
    assert_allclose(tk.minimize(f, method), [2, 2], rtol=1e-6)


def test_a_callback_may_ask_for_the_value_as_in_scipy():
    f, seen = rosenbrock(), []
    tk.minimize(f, scale=3, callback=lambda intermediate_result: seen.append(intermediate_result))
    assert_allclose(seen[2].fun, f([seen[2].x]))


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-ncg", "BFGS"])
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize(("size", "rate"), [(2e11, 1), (1e8, 1e-5), (1e-13, 1e4)])
def test_coupled_controls_in_very_different_units(size, rate, start, method):
    """Beside the steeper one, the other's gradient and step are at rounding level."""
    t = np.linspace(0, 2, 15)

    def misfit(a, b):
        return np.sum((a / size * np.exp(-b / rate * t) - 3 * np.exp(-t)) ** 2)

    found = tk.minimize(tk.trace(misfit, [start * size, start * rate]), method)
    assert_allclose(found, [3 * size, rate], rtol=1e-4)

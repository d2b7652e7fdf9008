"""An optimum inside a recording: its derivatives, and the optima that have none."""

import pickle
from warnings import catch_warnings

import numpy as np
import pytest
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose
from scipy.optimize import LinearConstraint, NonlinearConstraint
from scipy.sparse.linalg import LinearOperator

import tapekit as tk
from tapekit.errors import InputError, MissingRuleError, SolveError
from tapekit.scipy import sparse

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RNG = np.random.default_rng(0)
B, TRUTH = RNG.standard_normal((8, 5)), np.linspace(-1, 1, 5)
DATA = B @ np.tanh(TRUTH) + 0.3 * RNG.standard_normal(8)
A = 2 * np.eye(5) - 0.5 * np.eye(5, k=1) - 0.5 * np.eye(5, k=-1)


def minimize(f, method="L-BFGS-B", **arguments):
    arguments["options"] = {"disp": False, **arguments.get("options", {})}
    return tk.minimize(f, method, **arguments)


def recorded(model, start):
    with tk.push_tape():
        w = tk.array(start)
        return tk.ReducedFunctional(model(w), tk.Control(w))


def residuals(m):
    return B @ np.tanh(m) - DATA


def objective(m, w):
    return 0.5 * np.sum(residuals(m) ** 2) + 0.5 * np.exp(w) * m @ m


def traced(w):
    return tk.trace(lambda m: objective(m, w), np.zeros(5))


def pushed(w):
    return recorded(lambda m: objective(m, w), np.zeros(5))


def within(radius):
    return NonlinearConstraint(tk.trace(lambda m: m @ m, np.zeros(5)), -np.inf, radius)


def fitted(**prior):
    return minimize(tk.trace(residuals, np.zeros(5)), "Gauss-Newton", **prior)


def by_name(w):
    f = tk.trace(lambda p: objective(np.append(p["a"], p["b"]), w), {"a": np.zeros(4), "b": 0.0})
    limit = tk.trace(lambda p: p["b"] + p["a"][0] ** 2, {"b": 0.0, "a": np.zeros(4)})
    best = minimize(f, "SLSQP", constraints=NonlinearConstraint(limit, -np.inf, 0.3))
    return np.append(best["a"], best["b"])


def maximised(w):
    return minimize(tk.trace(lambda m: -objective(m, w), np.zeros(5)), "BFGS", scale=-3)


def with_a_taped_constraint(w):
    plane = tk.trace(lambda m: np.sum(m) + w * m[0] ** 2 - 0.2, np.zeros(5))
    return minimize(traced(0.0), "SLSQP", constraints={"type": "eq", "fun": plane})


def with_a_branch(w):
    return minimize(
        tk.trace(lambda m: objective(m, w) + (m[4] ** 2 if m[4] > 0.1 else 0.01), -TRUTH)
    )


OPTIMA = {
    "on a pushed tape": lambda w: minimize(pushed(w)),
    "traced": lambda w: minimize(traced(w), "Newton-CG"),
    "compiled": lambda w: minimize(traced(w).compile(), "trust-ncg"),
    "with a branch": with_a_branch,
    "maximised": maximised,
    "by name": by_name,
    "bounds": lambda w: minimize(pushed(w), bounds=[-0.3, 0.4]),
    "taped bounds": lambda w: minimize(
        traced(0.0), bounds=[-0.3, 0.4 + 0.1 * w], inner_product=np.arange(1, 6)
    ),
    "taped pairs": lambda w: minimize(traced(0.0), bounds=[(-0.3 - 0.1 * w, None)] * 5),
    "a taped limit": lambda w: minimize(traced(w), constraints=within(0.3 + 0.1 * w)),
    "a taped constraint": with_a_taped_constraint,
    "all of these": lambda w: minimize(
        traced(w),
        "SLSQP",
        bounds=[-0.3, 1],
        constraints=[within(0.3 + 0.1 * w), LinearConstraint(np.ones(5), 0.1, 0.1)],
    ),
    "a weight and a mean": lambda w: fitted(prior_precision=np.exp(w), prior_mean=0.1 * w),
    "a taped matrix": lambda w: fitted(prior_precision=np.exp(w) * sparse.csr_array(A)),
    "a taped bilaplacian": lambda w: fitted(
        prior_precision=tk.bilaplacian(np.exp(w) * sparse.csr_array(A), sparse.csr_array(A @ A))
    ),
    "a taped operator": lambda w: fitted(
        prior_precision=LinearOperator((5, 5), lambda v: np.exp(w) * (A @ v), dtype=float)
    ),
    "a plain operator": lambda w: fitted(
        prior_precision=LinearOperator((5, 5), A.dot, dtype=float), prior_mean=w * TRUTH
    ),
}


@pytest.mark.parametrize("name", OPTIMA)
def test_against_differences_of_the_plain_program(name):
    def loss(w):
        return np.sum((OPTIMA[name](w) - TRUTH) ** 2)

    f, step = recorded(loss, 0.0), 0.02
    for w in (0.0, 0.4):
        below, middle, above = (loss(w + k * step) for k in (-1, 0, 1))
        assert f(w) == pytest.approx(middle, abs=1e-5)
        assert f.derivative() == pytest.approx((above - below) / (2 * step), rel=2e-3)
        assert f.tlm(1.0) == pytest.approx(f.derivative(), rel=1e-9)
        gradients = [(f(w + k * 1e-4), f.derivative())[1] for k in (-1, 1, 0)]
        assert f.hessian(1.0) == pytest.approx((gradients[1] - gradients[0]) / 2e-4, rel=1e-5)


@pytest.mark.parametrize("method", ["L-BFGS-B", "trust-constr", "SLSQP", "MMA"])
def test_the_method_does_not_matter(method):
    """The nearest point to (2, 2, -3) in a ball, with z >= -0.5."""

    def nearest(radius):
        f = tk.trace(lambda m: np.sum((m - np.array([2, 2, -3])) ** 2), np.zeros(3))
        ball = NonlinearConstraint(tk.trace(lambda m: m @ m, np.zeros(3)), -np.inf, radius**2)
        return minimize(f, method, bounds=[-0.5, 5], constraints=ball)[0]

    f, x = recorded(nearest, 1.0), np.sqrt((1.5**2 - 0.25) / 2)
    assert_allclose([f(1.5), f.derivative()], [x, 0.75 / x], rtol=1e-9)
    assert f.hessian(1.0) == pytest.approx(0.5 / x - 0.75**2 / x**3, rel=1e-8)


def test_a_learnt_regularisation_weight_has_taylor_rates_two_and_three():
    n = 60
    G = sparse.diags_array([1.0, -1.0], offsets=[0, -1], shape=(n + 1, n)) * (n + 1)
    truth = np.sin(np.linspace(0, 5, n + 1))

    def heads(m):
        return sparse.linalg.spsolve((G.T @ sparse.diags_array(np.exp(m)) @ G).tocsc(), np.ones(n))[
            ::3
        ]

    data = heads(truth) + 2e-3 * np.random.default_rng(1).standard_normal(n // 3)

    def error(log_weight):
        def cost(m):
            roughness = np.sum(np.diff(m) ** 2) * n + np.mean(m**2)
            return np.sum((heads(m) - data) ** 2) / 4e-6 + np.exp(log_weight) * roughness

        best = minimize(tk.trace(cost, np.zeros(n + 1)), "trust-ncg")
        return np.mean((best - truth) ** 2)

    f = recorded(error, 3.0)
    assert tk.taylor_test(f, 2.0, 5.0) > 1.9
    assert tk.taylor_test(f, 2.0, 5.0, Hm=5.0 * f.hessian(5.0)) > 2.9
    learnt = minimize(f, bounds=[-4, 4], tol=1e-3)
    assert error(learnt) < min(error(learnt - 0.5), error(learnt + 0.5), 0.5 * error(3.0))


def ridge(weight):
    """Its optimum is 1 / (1 + weight)."""
    return minimize(tk.trace(lambda m: (m - 1) ** 2 + weight * m**2, 0.0))


def test_it_nests_to_any_order():
    assert tk.grad(tk.grad(tk.grad(ridge)))(1.0) == pytest.approx(-6 / 16)


def test_an_optimum_of_an_optimum():
    def outer(target):
        return minimize(tk.trace(lambda weight: (ridge(weight) - target) ** 2, 1.0))

    assert tk.value_and_grad(outer)(0.4) == pytest.approx((1.5, -1 / 0.4**2))


def test_inside_a_residual_it_is_refused():
    with pytest.raises(tk.TapeError, match="depends on the argument of the residual"):
        tk.solve_nonlinear(lambda weight: ridge(weight) - 0.4, 1.0)


def test_on_the_tape_that_is_recording_it_is_one_block():
    with tk.push_tape() as tape:
        weight, m = tk.AdjFloat(1.0), tk.AdjFloat(0.0)
        inner = tk.ReducedFunctional((m - 1) ** 2 + weight * m**2, tk.Control(m))
        before = len(tape.get_blocks())
        best = minimize(inner)
        assert len(tape.get_blocks()) == before + 1
        assert type(best) is tk.AdjFloat
        f = tk.ReducedFunctional(best**2 + 0.1 * weight**2, tk.Control(weight))
    assert f.derivative() == pytest.approx(-0.05)
    assert (f(3.0), f.derivative()) == pytest.approx((1 / 16 + 0.9, -2 / 64 + 0.6))


def test_a_checkpointed_objective():
    def end(rate):
        with tk.push_tape() as tape:
            tape.enable_checkpointing(Revolve(6, 2))
            u = start = tk.array(0.0)
            for _ in tape.timestepper(range(6)):
                u = u * rate + 0.1
            f = tk.ReducedFunctional((u - 2) ** 2, tk.Control(start))
        return minimize(f, "Newton-CG")

    def exact(rate):
        return (2 - 0.1 * sum(rate**k for k in range(6))) / rate**6

    f = recorded(end, 1.0)
    assert f(1.1) == pytest.approx(exact(1.1))
    assert f.derivative() == pytest.approx((exact(1.1 + 1e-6) - exact(1.1 - 1e-6)) / 2e-6)


def test_a_replay_starts_where_the_program_would():
    def well(shift):
        return minimize(tk.trace(lambda m: (m**2 - 1) ** 2 + 1e-3 * shift * m, 1.5 * shift))

    f = recorded(well, 0.8)
    assert (f(0.7), f(-0.7)) == pytest.approx((1, -1), abs=1e-3)


def test_which_bounds_hold_may_change():
    def clipped(target):
        return minimize(tk.trace(lambda m: np.sum((m - target) ** 2), np.zeros(3)), bounds=[-1, 1])

    f = recorded(clipped, np.zeros(3))
    assert_allclose(f(np.array([-2, 0.5, 3])), [-1, 0.5, 1])
    assert_allclose(f.jacobian(), np.diag([0, 1, 0]), atol=1e-12)
    assert_allclose(f(np.array([0.2, 4, -0.1])), [0.2, 1, -0.1])
    assert_allclose(f.jacobian(), np.diag([1, 0, 1]), atol=1e-12)


def test_the_functional_knows_that_its_point_is_the_optimum():
    def slope_at_the_optimum(weight):
        with tk.push_tape():
            m = tk.array(0.0)
            outputs = (m - 1) ** 2 + weight * m**2, m**3
        inner, other = (tk.ReducedFunctional(output, tk.Control(m)) for output in outputs)
        minimize(inner)
        return other.derivative()

    assert tk.value_and_grad(slope_at_the_optimum)(1.0) == pytest.approx((3 / 4, -6 / 8))


def test_it_pickles():
    f = pickle.loads(pickle.dumps(recorded(OPTIMA["a taped bilaplacian"], 0.0)))
    assert_allclose(f(0.3), OPTIMA["a taped bilaplacian"](0.3), atol=1e-6)
    assert_allclose(f.tlm(1.0), (f(0.3001) - f(0.2999)) / 2e-4, rtol=1e-5)


def test_many_controls_with_a_wide_spectrum():
    curvatures = np.logspace(-6, 0, 300)

    def best(w):
        f = tk.trace(
            lambda m: np.sum(0.5 * (curvatures + w) * m**2 - curvatures * m), 0 * curvatures
        )
        return np.sum(minimize(f, "trust-ncg"))

    f = recorded(best, 0.0)
    assert f.derivative() == pytest.approx(-np.sum(1 / curvatures), rel=1e-8)


@pytest.mark.parametrize("bounds", [None, [0, None]])
def test_controls_in_very_different_units(bounds):
    t = np.linspace(0, 2, 15)

    def rate(noise, size=1.0, time=1.0):
        def misfit(p):
            return p[0] / size * np.exp(-p[1] * time * t) - 3 * np.exp(-t) - noise * np.cos(9 * t)

        f = tk.trace(lambda p: np.sum(misfit(p) ** 2), np.array([2 * size, 2 / time]))
        return minimize(f, bounds=bounds)[1] * time

    expected = (rate(0.11) - rate(0.09)) / 0.02
    assert tk.grad(rate)(0.1, 1e6, 1e3) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("cost", "start", "point", "words"),
    [
        (lambda m, w: np.sum(m**4 / 4 - w * m), 0.0, 0.0, "no curvature"),
        (lambda m, w: np.sum(m**4 / 4 - w * m), 1.0, 0.0, "no curvature"),
        (lambda m, w: np.sum(np.maximum(m, -m) + (m - w) ** 2), 0.0, 0.0, "kink"),
        (lambda m, w: (m[0] + m[1] - w) ** 2, 0.0, 1.0, "not an isolated minimum"),
        (lambda m, w: (m[0] * m[1] - w) ** 2, 2.0, 1.0, "not an isolated minimum"),
    ],
)
def test_an_optimum_without_a_derivative_has_a_value(cost, start, point, words):
    f = recorded(lambda w: minimize(tk.trace(lambda m: cost(m, w), np.full(2, start)))[0], point)
    assert np.isfinite(f(point))
    for derivative in (f.derivative, lambda: f.tlm(1.0)):
        with pytest.raises(SolveError, match=words):
            derivative()


def test_an_output_that_does_not_feel_a_flat_direction_has_its_gradient():
    def total(w):
        return np.sum(minimize(tk.trace(lambda m: (m[0] + m[1] - w**2) ** 2, np.zeros(2))))

    assert tk.grad(total)(3.0) == pytest.approx(6)


def test_an_early_stop_keeps_its_value_and_has_no_derivative():
    def early(w):
        return minimize(traced(w), tol=0.1)[0]

    f = recorded(early, 0.0)
    assert f(0.3) == pytest.approx(early(0.3), rel=1e-12)
    with pytest.raises(SolveError, match="too far from the minimum"):
        f.derivative()


def stop(x):
    raise StopIteration


@pytest.mark.parametrize("arguments", [{"options": {"maxiter": 2}}, {"callback": stop}])
def test_a_run_that_did_not_converge_is_not_recorded(arguments):
    with catch_warnings(action="ignore"), pytest.raises(InputError, match="did not converge"):
        recorded(lambda w: np.sum(minimize(traced(w), **arguments)) + w, 0.0)


def test_a_replay_that_does_not_converge_raises():
    def best(w):
        f = tk.trace(lambda m: np.cosh(m - w), 0.0)
        return minimize(f, "Newton-CG", options={"maxiter": 6})

    with pytest.raises(SolveError, match="the recorded minimize fails"):
        recorded(best, 0.1)(60.0)


def test_a_constraint_in_plain_code_is_not_recorded():
    plane = {"type": "eq", "fun": np.sum, "jac": np.ones_like}
    with pytest.raises(InputError, match="Such a result is not recorded"):
        recorded(lambda w: minimize(traced(w), "SLSQP", constraints=plane)[0] + w, 0.0)


def nearest(constraint):
    return minimize(tk.trace(lambda m: m @ m, np.ones(2)), "SLSQP", constraints=constraint)[0]


def plain_plane(function, *args):
    return {"type": "eq", "fun": function, "jac": lambda *_: np.ones(2), "args": args}


@pytest.mark.parametrize(
    "plane",
    [
        lambda w: plain_plane(lambda x: x.sum() - w),
        lambda w: plain_plane(lambda x: [x.sum() - 2 * w]),
        lambda w: plain_plane(lambda x, level: x.sum() - level, w),
        lambda w: plain_plane(tk.trace(lambda m: m.sum() - w, np.ones(2)).__call__),
    ],
    ids=["closure", "list", "args", "functional"],
)
def test_what_a_plain_constraint_reads_is_not_lost(plane):
    with pytest.raises(InputError, match="Such a result is not recorded"):
        recorded(lambda w: nearest(plane(w)) + w, 2.0)


def test_a_plain_constraint_that_reads_nothing_taped_gives_a_constant():
    f = recorded(lambda w: nearest(plain_plane(lambda x: x.sum() - 3)) * w, 2.0)
    assert f.derivative() == pytest.approx(1.5)


def test_a_control_that_minimize_holds_is_not_lost():
    def best(w):
        with tk.push_tape():
            m, data = tk.array(0.0), tk.array(1.0)
            J = (m - data) ** 2 + m**2
        f = tk.ReducedFunctional(J, [tk.Control(m), tk.Control(data)], derivative_components=[0])
        f([0.0, w])
        return minimize(f)[0] + w

    with pytest.raises(InputError, match="Such a result is not recorded"):
        recorded(best, 2.0)


def test_an_objective_without_second_derivatives_still_has_an_optimum():
    square = tk.primitive(np.square, vjp=lambda g, y, x: 2 * x * g)
    f = recorded(lambda w: minimize(tk.trace(lambda m: square(m - w), 0.0)), 1.0)
    assert f(2.0) == pytest.approx(2)
    with pytest.raises(MissingRuleError):
        f.derivative()


def test_an_optimum_that_was_made_plain_is_not_fed_back():
    with pytest.raises(tk.TapeError, match="became plain"):
        recorded(lambda w: float(ridge(w)) * w, 1.0)
    assert recorded(lambda w: ridge(w).value * w, 1.0).derivative() == pytest.approx(0.5)


@pytest.mark.parametrize("weight", [0.0, 0.1])
def test_a_limit_on_tied_peaks_names_its_remedy(weight):
    def best(level, peak):
        f = tk.trace(lambda x: weight * x @ x - x.sum(), np.array([0.1, 0.2]))
        g = tk.trace(lambda x: level - peak(x * np.array([1, 2])), np.array([0.1, 0.2]))
        return minimize(f, "SLSQP", bounds=[0, 5], constraints={"type": "ineq", "fun": g}).sum()

    with pytest.raises(SolveError, match="put the limit on all of T"):
        tk.grad(best)(1.0, np.max)
    assert tk.grad(best)(1.0, lambda T: T) == pytest.approx(1.5)

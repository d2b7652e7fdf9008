"""SciPy's root finders and optimisers on taped functions, and roots without a derivative."""

import copy
import math
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from checkpoint_schedules import MultistageCheckpointSchedule
from numpy.testing import assert_allclose
from solve_checks import recorded

import tapekit as tk
from tapekit.errors import BranchError, InputError, SolveError, UnsupportedError
from tapekit.scipy import integrate, optimize


def wave(a):
    """Its roots are a**2 + k pi."""
    return lambda x: np.sin(x - a * a)


def slope(a):
    return lambda x: np.cos(x - a * a)


def bracketing(name):
    return lambda lib, a: getattr(lib, name)(wave(a), a * a - 1, a * a + 0.5)


def quasi_newton(name):
    return lambda lib, a: getattr(lib, name)(wave(a), [a * a + 0.1], alpha=-1.0, f_tol=1e-11)[0]


FINDERS = {name: bracketing(name) for name in ("bisect", "brenth", "brentq", "ridder", "toms748")}
FINDERS |= {name: quasi_newton(name) for name in ("broyden1", "anderson", "linearmixing")}
FINDERS |= {
    "secant": lambda lib, a: lib.newton(wave(a), a * a + 0.1, x1=a * a - 0.2),
    "newton": lambda lib, a: lib.newton(wave(a), a * a + 0.1, slope(a)),
    "halley": lambda lib, a: lib.newton(
        wave(a), a * a + 0.1, slope(a), fprime2=lambda x: -wave(a)(x)
    ),
    "arrays": lambda lib, a: lib.newton(wave(a), a * a + np.array([0.1, 3.0]), slope(a))[0],
    "args": lambda lib, a: lib.newton(lambda x, b, c: np.sin(x - b * c), a * a + 0.1, args=[a, a]),
    "complex": lambda lib, a: lib.newton(lambda z: (z - a * a) ** 2 + 1, a * a + 0.8j).real,
    "fsolve": lambda lib, a: lib.fsolve(wave(a), a * a + 0.1)[0],
    "plain Jacobian": lambda lib, a: lib.fsolve(
        lambda x: [wave(a)(x[0]), x[1] - 2 * x[0]],
        [a * a + 0.1, 1],
        fprime=lambda x: np.array([[slope(a)(x[0]), -2], [0, 1]]),
        col_deriv=True,
    )[0],
    "root": lambda lib, a: lib.root(wave(a), [a * a + 0.1], method="lm").x[0],
    "with its Jacobian": lambda lib, a: lib.root(
        lambda x: (wave(a)(x), np.diag(slope(a)(x))), [a * a + 0.1], jac=True
    ).x[0],
    "root_scalar": lambda lib, a: lib.root_scalar(wave(a), bracket=(a * a - 1, a * a + 0.5)).root,
    "with its slope": lambda lib, a: (
        lib.root_scalar(lambda x: (wave(a)(x), slope(a)(x)), x0=a * a + 0.1, fprime=True).root
    ),
    "fixed_point": lambda lib, a: lib.fixed_point(lambda x: x - 0.9 * wave(a)(x), a * a + 0.1),
    "full_output": lambda lib, a: lib.newton(wave(a), a * a + 0.1, full_output=True)[1].root,
    "full fsolve": lambda lib, a: lib.fsolve(wave(a), a * a + 0.1, full_output=True)[0][0],
    "silent": lambda lib, a: lib.brentq(wave(a), a * a - 1, a * a + 0.5, disp=False),
}


@pytest.mark.parametrize("name", FINDERS)
def test_a_taped_guess_or_bracket_moves_with_the_point(name):
    f = recorded(lambda a: FINDERS[name](optimize, a), 0.0)
    assert_allclose([f.derivative(), f.hessian(1.0)], [0, 2], atol=1e-9)
    assert f(3.0) == pytest.approx(FINDERS[name](scipy.optimize, 3.0), rel=1e-13)
    sweeps = [f(3.0), f.derivative(), f.tlm(1.0), f.hessian(1.0), f.jacobian()]
    assert_allclose(sweeps, [9, 6, 6, 2, 6], rtol=1e-8)


@pytest.mark.parametrize(
    "find",
    [lambda lib, g: lib.fsolve(g, [0.8])[0], lambda lib, g: lib.brentq(g, 0, 1.57)],
    ids=["fsolve", "brentq"],
)
def test_a_replay_starts_where_the_program_does(find):
    f = recorded(lambda biot: find(optimize, lambda x: x * np.tan(x) - biot), 0.01)
    x = find(scipy.optimize, lambda x: x * np.tan(x) - 5)
    assert f(5.0) == x
    assert f.derivative() == pytest.approx(1 / (np.tan(x) + x / np.cos(x) ** 2))


def test_only_the_guess_is_taped():
    f = recorded(lambda a: a * optimize.newton(np.sin, a), 0.1)
    assert_allclose([f(3.0), f.derivative(), f.hessian(1.0)], [3 * np.pi, np.pi, 0])


def test_a_later_write_into_the_guess_does_not_reach_a_replay():
    def model(a):
        guess = np.ones(1)
        x = optimize.fsolve(lambda x: x * x - a, guess)
        guess[:] = -1
        return x[0]

    assert recorded(model, 4.0)(9.0) == pytest.approx(3)


def test_a_function_that_fills_an_array_like_its_integer_guess():
    def model(a):
        def residual(u):
            r = np.zeros_like(u)
            r[0], r[1] = u[0] ** 2 - a, u[1] - 2 * u[0]
            return r

        return optimize.fsolve(residual, [1, 1])[1]

    f = recorded(model, 1.0)
    assert_allclose([f(4.0), f.derivative()], [4, 0.5])


def test_the_functions_pickle():
    for function in (optimize.brentq, optimize.minimize):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_loose_tolerance_gives_scipys_value_and_the_roots_derivative():
    def model(a, lib=optimize):
        return lib.bisect(lambda x: np.exp(10 * x) - a, -1, 2, xtol=1e-2)

    f = recorded(model, 2.0)
    assert f(3.0) == model(3.0, scipy.optimize)
    assert f.derivative() == pytest.approx(1 / 30)


def test_a_plain_function_is_called_as_scipy_calls_it():
    with tk.push_tape() as tape:
        found = optimize.brentq(lambda x: math.cos(x), 0, 2, full_output=True)
    expected = scipy.optimize.brentq(math.cos, 0, 2, full_output=True)
    assert found[0] == expected[0] and found[1].function_calls == expected[1].function_calls
    assert not tape.get_blocks()


def test_a_plain_function_that_branches_on_a_taped_value_is_guarded():
    f = recorded(lambda a: a * optimize.brentq(lambda x: x - (1 if a > 0 else 2), 0, 3), 1.0)
    assert f(2.0) == pytest.approx(2)
    with pytest.raises(BranchError):
        f(-1.0)


def test_the_root_may_move_to_any_branch_in_its_bracket():
    def pieces(x, a):
        return x - a if x < 1 else x * x - a if x < 2 else 4 * x - 4 - a if x < 3 else x + 5 - a

    f = recorded(lambda a: optimize.brentq(pieces, 0, 5, (a,)), 0.5)
    assert_allclose([f(2.25), f.derivative(), f.hessian(1.0)], [1.5, 1 / 3, -2 / 27])
    assert_allclose([f(6.0), f.tlm(1.0), f.hessian(1.0)], [2.5, 1 / 4, 0])


@pytest.mark.parametrize("find", [optimize.newton, tk.solve_nonlinear])
def test_a_guess_on_a_branch_that_was_not_recorded(find):
    def model(guess, a):
        return find(lambda x: x - a if x > 0 else x + a, guess)

    with pytest.raises(BranchError, match=r"test_roots\.py"):
        recorded(model, 1.0, 2.0)([-1.0, 2.0])
    assert tk.trace(model, [1.0, 2.0])([-1.0, 2.0]) == pytest.approx(-2)


def test_a_replay_takes_the_solution_on_the_branch_of_its_guess():
    f = recorded(lambda a: tk.solve_nonlinear(lambda u: u - a if u < 1 else u - a - 2, 0.0), 1.5)
    assert_allclose([f(1.2), f(0.5), f.derivative()], [3.2, 0.5, 1])


@pytest.mark.parametrize("find", [lambda g, x: optimize.fsolve(g, x)[0], tk.solve_nonlinear])
def test_a_guess_that_rounding_puts_on_either_side_of_a_branch(find):
    def model(a):
        return find(lambda u: u - a if u < 0.1 * a else 2 * u - 1.1 * a, a / 10)

    points = np.linspace(1, 2, 12)
    f = recorded(model, 1.0)
    assert any(a / 10 < 0.1 * a for a in points)
    assert_allclose([f(a) for a in points], 0.55 * points)


def test_a_failure_that_the_program_catches_is_guarded():
    def widening(a):
        try:
            return optimize.brentq(lambda x: np.cos(a * x), 0, 1)
        except ValueError:
            return optimize.brentq(lambda x: np.cos(a * x), 1, 4)

    def falling_back(a):
        try:
            return tk.solve_nonlinear(lambda u: u * u - (a - 2), 1.0)
        except np.linalg.LinAlgError:
            return 1 * a

    for model, near, far in [(widening, np.pi / 2.2, np.pi / 6), (falling_back, 1.1, 1)]:
        f = recorded(model, 1.0)
        assert f(1.1) == pytest.approx(near)
        with pytest.raises(BranchError, match="which now succeeds"):
            f(3.0)
        assert tk.trace(model, 1.0)(3.0) == pytest.approx(far)


def test_a_report_of_success_is_guarded_where_it_is_read():
    def model(a):
        result = optimize.root(lambda x: x * x - a, [1.0])
        assert "success" in repr(result) and copy.copy(result).x is result.x
        return result.x[0] if result.success else 0 * a

    f = recorded(model, 4.0)
    assert f(9.0) == pytest.approx(3)
    with pytest.raises(SolveError, match="report of success"):
        f(-1.0)
    assert tk.trace(model, 4.0)(-1.0) == 0


def test_roots_in_a_checkpointed_loop():
    def model(u):
        for _ in tk.get_working_tape().timestepper(range(4)):
            u = optimize.fsolve(lambda v, old=u: v * v - old, u, xtol=1e-12)
        return np.sum(u)

    with tk.push_tape() as tape:
        tape.enable_checkpointing(MultistageCheckpointSchedule(4, 2, 0))
        m = tk.array(np.ones(2))
        checkpointed = tk.ReducedFunctional(model(m), tk.Control(m))
    m = np.array([2.0, 5.0])
    assert checkpointed(m) == pytest.approx(np.sum(m ** (1 / 16)))
    assert_allclose(checkpointed.derivative(), m ** (-15 / 16) / 16)
    assert_allclose(checkpointed.hessian(m), -15 * m ** (-15 / 16) / 256)


def test_a_root_inside_a_residual_and_a_right_hand_side():
    def cube_root(y):
        return optimize.brentq(lambda z: z**3 - y, -9, 9)

    f = recorded(lambda a: tk.solve_nonlinear(lambda u: cube_root(u) - a, 1.0), 1.5)
    assert_allclose([f(2.0), f.derivative()], [8, 12])

    def remaining(rate):
        return integrate.solve_ivp(lambda t, y: [-cube_root((rate * y[0]) ** 3)], (0, 1), [1.0]).y

    f = recorded(lambda rate: remaining(rate)[0, -1], 1.0)
    assert f.derivative() == pytest.approx(-1 / np.e, rel=1e-2)


def test_more_equations_than_unknowns_are_refused():
    with pytest.raises(InputError, match="one equation for each"):
        recorded(lambda a: optimize.root(lambda x: x - a, [0.0], method="lm").x, [1.0, 2.0])


def newtons(residual, guess, **options):
    return tk.solve_nonlinear(residual, guess, max_iterations=400, **options)


def fold(a):
    """A circle and its tangent, in uneven units."""
    return lambda z: [z[0] ** 2 + (z[1] / 1e6) ** 2 - 2 - a, 1e9 * (z[0] + z[1] / 1e6 - 2)]


SINGULAR = {
    "double": lambda a: newtons(lambda u: (u - 1) ** 2 - a, 2.0),
    "hidden by rounding": lambda a: newtons(lambda u: u * u - 2 * u + 1 - a, 2.0),
    "from beside it": lambda a: newtons(lambda u: u * u - 2 * u + 1 - a, 1 + 1e-9),
    "at zero": lambda a: newtons(lambda u: u * u - a, 1.0, atol=1e-12),
    "one-sided": lambda a: newtons(lambda u: np.maximum(u, 0) ** 2 - a, 1.0, atol=1e-12),
    "triple": lambda a: newtons(lambda u: (u - 3) ** 3 - a, 1.0),
    "among others": lambda a: newtons(lambda u: (u - 1) ** 2 - a - [0, 1e18], [2, 2e9])[0],
    "fold": lambda a: newtons(fold(a), [2.0, 0.0])[0],
    "fsolve": lambda a: optimize.fsolve(lambda u: (u - 1) ** 2 - a, 2.0)[0],
    "fsolve at a fold": lambda a: optimize.fsolve(fold(a), [2.0, 1.0])[0],
    "secant": lambda a: optimize.newton(lambda u: (u - 1) ** 2 - a, 2.0),
    "brentq": lambda a: optimize.brentq(lambda u: (u - 1) ** 3 - a, 0, 3, maxiter=500),
    "bisect": lambda a: optimize.bisect(lambda u: u - np.sin(u) - a, -1, 2),
    "pole": lambda a: optimize.brentq(lambda u: np.tan(u - a), 1, 2),
    "jump": lambda a: optimize.brentq(lambda u: u + np.where(u > a, 0.1, -0.1), -1, 2),
    "branch": lambda a: optimize.brentq(lambda u: u + 0.1 if u > a else u - 0.1, -1, 2),
    "no root": lambda a: optimize.root(lambda u: u**3 - 3 * u + 3 - a, [2.0], method="lm").x[0],
    "cut short": lambda a: optimize.newton(lambda u: u * u - 2 - a, 2.0, maxiter=2, disp=False),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SINGULAR)
def test_only_a_simple_root_has_derivatives(name):
    f = recorded(SINGULAR[name], 0.0)
    for sweep in (f.derivative, lambda: f.tlm(1.0)):
        with pytest.raises(SolveError, match="has no derivative"):
            sweep()


def contact(u, a):
    springs = sp.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(9, 9))
    return springs @ u + 1e8 * np.where(u > 0, u, 0) - a


REGULAR = {
    "near a double root": (lambda u, a: (u - 1) ** 2 - 1e-12 - a, 2.0, 5e5),
    "near one, with rounding": (lambda u, a: u * u - 2 * u + 1 - 1e-9 - a, 2.0, 0.5 * 1e9**0.5),
    "large offset": (lambda u, a: np.arctan(100 * (u - 1e6)) - a, 1e6 + 0.005, 0.01),
    "tiny unit": (lambda u, a: np.expm1(1e16 * u) - a, 0.0, 1e-16),
    "huge unit": (lambda u, a: np.exp(u / 1e9) - 1 - a, 0.0, 1e9),
    "mixed units": (lambda u, a: [np.exp(1e9 * u[0]) - 2 - a, u[1] ** 2 - 1e24], [0, 2e12], 5e-10),
    "nearly dependent": (
        lambda u, a: [u[0] + u[1] - 2 - a, u[0] + (1 + 1e-9) * u[1] - 2],
        [0, 0],
        1e9,
    ),
    "edge of the domain": (lambda u, a: u + u**2.5 - a, 0.0, 1.0),
    "contact at rest": (contact, np.zeros(9), 4.5),
    "a hidden term": (lambda u, a: u + 0.3 * tk.stop_gradient(u) - 1 - a, 0.0, 1.0),
}


@pytest.mark.parametrize("name", REGULAR)
def test_bad_scaling_and_kinks_are_no_singularity(name):
    residual, guess, expected = REGULAR[name]
    f = recorded(lambda a: np.ravel(newtons(lambda u: residual(u, a), guess))[0], 0.0)
    assert f.derivative() == pytest.approx(expected, rel=1e-5, abs=0)


def bowl(a):
    return lambda x: np.sum(np.cosh(x - a))


OPTIMISERS = {
    "golden": lambda a: optimize.golden(bowl(a), brack=(0, 1.5, 4)),
    "fminbound": lambda a: optimize.fminbound(bowl(1.0), 0, 3 * a),
    "minimize_scalar": lambda a: optimize.minimize_scalar(bowl(a), bounds=(0, 3)).x,
    "minimize": lambda a: optimize.minimize(lambda x, c: bowl(c)(x), [0.0], (a,)).x[0],
    "fmin_cobyla": lambda a: optimize.fmin_cobyla(bowl(0.0), [2.0], [lambda x: x[0] - a])[0],
    "brute": lambda a: optimize.brute(bowl(a), [(0, 3)])[0],
    "least_squares": lambda a: optimize.least_squares(lambda x: x - a, [0.0]).x[0],
    "curve_fit": lambda a: optimize.curve_fit(lambda t, c: c * t, [1, 2], [a, 2 * a])[0][0],
}


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_refuses_taped_values_and_takes_plain_ones(name):
    with tk.push_tape():
        a = tk.array(1.3)
        expected = 1.0 if name == "fminbound" else 1.3
        assert OPTIMISERS[name](a.value) == pytest.approx(expected, abs=1e-3)
        with tk.stop_annotating():
            assert OPTIMISERS[name](a) == pytest.approx(expected, abs=1e-3)
        with pytest.raises(UnsupportedError, match=rf"optimize\.{name} is not recorded"):
            OPTIMISERS[name](a)


def test_a_taped_constraint_is_refused():
    with tk.push_tape():
        a = tk.array(1.3)
        above = optimize.NonlinearConstraint(lambda x: x - a, 0, np.inf)
        for constraint in (above, [{"type": "ineq", "fun": above.fun}]):
            with pytest.raises(UnsupportedError, match="minimize is not recorded"):
                optimize.minimize(bowl(0.0), [2.0], constraints=constraint)


def test_an_optimiser_takes_a_functional_while_its_tape_records():
    with tk.push_tape():
        x = tk.array([1.0, 2.0])
        f = tk.ReducedFunctional(np.sum((x - 3) ** 2), tk.Control(x))
        best = optimize.minimize(lambda p: (f(p) + 1, f.derivative()), [0.0, 0.0], jac=True).x
        assert_allclose(best, 3, rtol=1e-6)
        assert_allclose(optimize.minimize(f, [0.0, 0.0]).x, 3, rtol=1e-6)


@pytest.mark.parametrize(
    "solve",
    [
        lambda m: optimize.brentq(lambda x: x * x - m, 0, 3),
        lambda m: optimize.root(lambda x, c: x * x - c, [1.0], m).x[0],
        lambda m: optimize.golden(bowl(m)),
    ],
)
def test_a_result_from_before_the_recording_is_no_constant(solve):
    m = tk.array(2.0)
    early = solve(m)
    with tk.push_tape(), pytest.raises(tk.TapeError, match="computed from the control"):
        tk.ReducedFunctional(early * m, tk.Control(m))

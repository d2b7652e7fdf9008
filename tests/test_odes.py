import math
import tracemalloc

import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import scipy.linalg
import scipy.sparse
from checkpoint_schedules import Revolve
from ode_checks import functional
from threadpoolctl import threadpool_info, threadpool_limits

import tapekit as tk
from tapekit.ad.snapshots import Snapshots
from tapekit.errors import BranchError, InputError, SolveError, UnsupportedError
from tapekit.scipy.integrate import odeint, solve_ivp

METHODS = "RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"
TIGHT = {"rtol": 1e-8, "atol": 1e-10}
TIGHTEST = {"rtol": 1e-12, "atol": 1e-13}


def assert_like_differences(f, plain, at, direction, rel):
    step = 5e-4
    behind, value, ahead = (plain(at + s * direction) for s in (-step, 0, step))
    slope, bend = (ahead - behind) / (2 * step), ahead + behind - 2 * value
    assert f(at) == pytest.approx(value, rel=rel)
    assert np.sum(f.derivative() * direction) == pytest.approx(slope, rel=rel)
    assert f.tlm(direction) == pytest.approx(slope, rel=rel)
    action = np.sum(f.hessian(direction) * direction)
    assert action == pytest.approx(bend / step**2, rel=max(rel, 1e-4))


def test_a_kdv_soliton():
    x, k = np.arange(-32, 32) / 2, 2 * np.pi * np.fft.rfftfreq(64, 0.5)
    soliton, times = 0.5 / np.cosh(x / 2) ** 2, [0.1, 0.25]

    def waves(u0, **tolerances):
        def slope(t, u):
            return np.fft.irfft(1j * k * (k**2 * np.fft.rfft(u) - 3 * np.fft.rfft(u**2)))

        return solve_ivp(slope, (0, 0.25), u0, t_eval=times, **tolerances).y

    def misfit(u0, **tolerances):
        return np.sum((waves(u0, **tolerances) - soliton[:, None]) ** 2)

    found = functional(lambda u0: waves(u0, **TIGHT), 0.7 * soliton)(soliton)
    assert found == pytest.approx(waves(soliton, **TIGHT), abs=1e-9)
    assert found == pytest.approx(0.5 / np.cosh(np.subtract.outer(x, times) / 2) ** 2, abs=1e-4)
    f, bump = functional(lambda u0: misfit(u0, **TIGHT), 0.7 * soliton), np.exp(-((x - 1) ** 2))
    assert_like_differences(f, lambda u0: misfit(u0, **TIGHTEST), soliton, bump, 1e-6)


GRID = np.linspace(0, 1, 120)
LAPLACIAN = 120**2 * scipy.sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(120, 120))


def fisher(rate, method, **options):
    def slope(t, u, diffusivity):
        return diffusivity * (LAPLACIAN @ u) + rate * u * (1 - u)

    u0 = np.sin(np.pi * GRID) ** 2 / 2
    return solve_ivp(slope, (0, 1), u0, method, [0.3, 1], args=(0.2,), **options).y


@pytest.mark.parametrize("method", ["Radau", "LSODA"])
def test_a_stiff_reaction_diffusion_system(method):
    options, rate = {"rtol": 1e-6, "atol": 1e-9, "lband": 1, "uband": 1}, 4 + np.sin(5 * GRID)
    reference = {**options, **TIGHTEST}
    found = functional(lambda x: fisher(x, method, **options), np.ones(120))(rate)
    assert found == pytest.approx(fisher(rate, "LSODA", **reference), abs=1e-6)
    f = functional(lambda x: np.sum(fisher(x, method, **options) ** 2), np.ones(120))
    plain = lambda x: np.sum(fisher(x, "LSODA", **reference) ** 2)  # noqa: E731
    assert_like_differences(f, plain, rate, np.cos(3 * GRID) + 1, 1e-5)


def test_heat_on_a_square_needs_fewer_factors_than_scipy_and_leaves_blas_as_it_was():
    n, options = 40, {"method": "Radau", "t_eval": [0.05], "rtol": 1e-6, "atol": 1e-9}
    line = scipy.sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)) * n**2
    square, u0 = scipy.sparse.kronsum(line, line), np.outer(*[np.hanning(n) ** 6] * 2)

    def heat(k):
        return solve_ivp(lambda t, u: k * (square @ u), (0, 0.05), u0.ravel(), **options)

    options["jac"] = square
    with tk.push_tape(), threadpool_limits(2, "blas"):
        k, pools = tk.array(1.0), threadpool_info()
        solution = heat(k)
        f = tk.ReducedFunctional(np.sum(solution.y**2), tk.Control(k))
        assert threadpool_info() == pools
    assert 0 < solution.nlu < 0.7 * heat(1.0).nlu

    own = -4 * n**2 * np.sin(np.pi / 2 * np.arange(1, n + 1) / (n + 1)) ** 2
    rates = 2 * 0.05 * np.add.outer(own, own)
    modes = scipy.fft.dstn(u0, type=1, norm="ortho") ** 2 * np.exp(0.6 * rates)
    found = f(0.6), f.derivative(), f.hessian(1.0)
    assert found == pytest.approx([np.sum(rates**order * modes) for order in range(3)], rel=1e-6)


def test_odeint_switches_to_the_stiff_method():
    def robertson(k, **options):
        def slope(y, t):
            first, second = -0.04 * k[0] * y[0] + 1e4 * y[1] * y[2], 3e7 * k[1] * y[1] ** 2
            return [first, -first - second, second]

        return odeint(slope, [1, 0, 0], [0, 1, 1, 40], **options)[-1, 0]

    f = functional(lambda k: robertson(k, rtol=1e-6, atol=1e-10), np.ones(2))
    plain = lambda k: robertson(k, mxstep=9999, **TIGHTEST)  # noqa: E731
    assert_like_differences(f, plain, np.array([1.2, 0.9]), np.array([1.0, -2]), 1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("end", [1.0, -1.0])
def test_all_sweeps_against_the_closed_form(method, end):
    times, v = end * np.array([0, 0.37, 1]), np.array([0.3, -1.0])

    def logistic(x):
        options = {"rtol": 1e-6, "atol": 1e-9}
        return solve_ivp(lambda t, y: x[1] * y * (1 - y), (0, end), x[:1], method, times, **options)

    f = functional(lambda x: logistic(x).y[0], [0.5, 1.0])
    exact = functional(lambda x: 1 / (1 + (1 / x[0] - 1) * np.exp(-x[1] * times)), [0.5, 1.0])
    for sweep in (
        lambda f: f([0.3, 2.0]),
        lambda f: f.derivative(np.array([1.0, 2, 3])),
        lambda f: f.tlm(v),
        lambda f: f.hessian(v),
        lambda f: f.jacobian(),
        lambda f: f.jacobian(sparse=True).toarray(),
    ):
        assert sweep(f) == pytest.approx(sweep(exact), rel=1e-4, abs=3e-5)


@pytest.mark.parametrize("method", ["RK45", "BDF"])
def test_a_complex_state_and_batched_adjoints(method):
    def turned(x):
        def slope(t, y):
            return 1j * np.sum(x) * (y * np.conjugate(y)) * y

        y = solve_ivp(slope, (0, 1), [1 + 0j], method, [1], rtol=1e-6).y[0, 0]
        return np.stack([y.real, y.imag])

    expected = np.outer([-np.sin(0.6), np.cos(0.6)], np.ones(3))
    assert functional(turned, [0.1, 0.2, 0.3]).jacobian() == pytest.approx(expected, abs=1e-5)


def test_steps_are_chosen_again_and_outputs_stay_at_their_times():
    with tk.push_tape():
        rate = tk.array(1.0)
        solution = solve_ivp(lambda t, y: rate * np.cos(rate * t), (0, 2), [0], **TIGHT)
    plain = scipy.integrate.solve_ivp(lambda t, y: np.cos(t), (0, 2), [0], **TIGHT)
    assert solution.success and np.array_equal(solution.t, plain.t) and solution.nfev == plain.nfev
    f = tk.ReducedFunctional(solution.y, tk.Control(rate))
    assert f(15.0)[0] == pytest.approx(np.sin(15 * solution.t), abs=1e-6)


@pytest.mark.parametrize("method", ["RK45", "DOP853", "Radau"])
def test_a_state_of_rest_has_the_right_derivative(method):
    def end(force):
        def slope(t, y):
            return [y[1], force * np.sin(t) - 4 * y[0]]

        return solve_ivp(slope, (0, 5), [0, 0], method, rtol=1e-5).y[0, -1]

    f, expected = functional(end, 0.0), np.sin(5) / 3 - np.sin(10) / 6
    assert (f.derivative(), f.tlm(1.0)) == pytest.approx((expected, expected), rel=1e-3)


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853"])
@pytest.mark.parametrize("amplitude", [0, 1])
def test_the_adjoint_is_stable_where_the_solution_never_needed_to_be(method, amplitude):
    def second_differences(u):
        return 60 * (np.roll(u, 1, 0) - 2 * u + np.roll(u, -1, 0))

    def sensor(u0):
        options = {"t_eval": [0.7, 1], "rtol": 1e-5}
        return solve_ivp(lambda t, u: second_differences(u), (0, 1), u0, method, **options).y[3, 1]

    f = functional(sensor, 1 + amplitude * np.sin(np.arange(32) * np.pi / 16))
    expected = scipy.linalg.expm(second_differences(np.eye(32)))[3]
    assert f.derivative() == pytest.approx(expected, abs=0.01 * expected.max())


def test_a_derivative_that_is_all_rounding_errors_is_not_chased():
    def mass(x):
        def slope(t, u):
            return x * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) / 0.3

        return np.sum(solve_ivp(slope, (0, 1), np.sin(np.arange(7.0)), t_eval=[1]).y) ** 2

    f = functional(mass, 1.3)
    assert (f.derivative(), f.tlm(1.0), f.hessian(1.0)) == pytest.approx((0, 0, 0), abs=1e-12)


def test_branches_in_time_with_a_value_that_only_a_later_one_uses():
    def filled(x):
        return solve_ivp(lambda t, y: 1.0 if t < 1 else x * y, (0, 2), [0], **TIGHT).y[0, -1]

    f = functional(filled, 0.2)
    assert (f(0.5), f.derivative(), f.hessian(1.0)) == pytest.approx([np.exp(0.5)] * 3, rel=1e-5)


def test_a_branch_that_was_never_recorded_raises():
    def model(x):
        return solve_ivp(lambda t, y: x if y[0] < 1 else x * y, (0, 1), [0]).y[0, -1]

    with pytest.raises(BranchError):
        functional(model, 0.5)(2.0)


def test_a_first_state_on_a_switch_and_a_jump_at_a_fixed_time_are_fine():
    def model(x):
        def slope(t, y):
            return x * (2 + np.sign(y - 1)) + t % 0.4

        return solve_ivp(slope, (0, 1), [1.0], **TIGHT).y[0, -1]

    assert functional(model, 0.7).derivative() == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_switches_that_change_no_slope_that_matters_leave_the_hessian_action(method):
    def model(x):
        def slope(t, y):
            through_zero = t - x
            return [
                -60 * x * np.maximum(y[0], 0) - 9 * y[0],
                through_zero * abs(through_zero) + x**2 * np.interp(t, [0, 0.5, 1], [0, 1, 0]),
            ]

        return np.sum(solve_ivp(slope, (0, 1), [1, 0], method, rtol=1e-7).y[:, -1])

    assert functional(model, 0.3).hessian(1.0) == pytest.approx(2 * 0.4 + 1, rel=1e-3)


def test_buffers_columns_and_calls_in_a_row():
    def model(x):
        def buffered(t, y):
            slope = np.zeros_like(y)
            slope[0], slope[1] = x * y[1], -x * y[0]
            return slope

        y = solve_ivp(buffered, (0, 1), np.array([0, 1]), vectorized=True, **TIGHT).y[:, -1]
        return odeint(buffered, y, [1, 2], tfirst=True)[-1, 0]

    assert functional(model, 0.3).derivative() == pytest.approx(2 * np.cos(0.6), rel=1e-6)


def test_plain_input_gives_scipys_result():
    def arguments():
        return lambda t, y: [math.sin(t)], (0, 1), [0]

    with tk.push_tape() as tape:
        found = solve_ivp(*arguments(), dense_output=True)
    assert not tape.get_blocks() and found.sol is not None
    assert np.array_equal(found.y, scipy.integrate.solve_ivp(*arguments()).y)


@pytest.mark.parametrize("limit", [None, 2, 3, 10])
@pytest.mark.parametrize("count", [1, 7, 200])
def test_snapshots_give_each_state_within_their_limit(count, limit):
    snapshots, calls = Snapshots(limit), []
    for step in range(count):
        snapshots.offer(step, step)
    assert len(snapshots.states) <= (limit or count)
    states = list(snapshots.backwards(count, lambda step, state: calls.append(step) or state + 1))
    assert states == [(step, step) for step in reversed(range(count))]
    assert len(calls) <= {None: 0, 2: 10, 3: 6, 10: 2}[limit] * count


@pytest.mark.parametrize("checkpointing", [{"memory": "4 MB"}, {"schedule": Revolve(100, 15)}])
def test_checkpointing_bounds_the_memory_and_keeps_the_results(checkpointing):
    at = np.linspace(0.5, 1, 4000)

    def model(x):
        steps = {"max_step": 1 / 130, "t_eval": [0.5, 1]}
        return np.sum(solve_ivp(lambda t, u: -x * u * u, (0, 1), at, "RK23", **steps).y ** 2)

    free, bounded = functional(model, at), functional(model, at, **checkpointing)
    tracemalloc.start()
    bounded(2 * at)
    gradient, peak = bounded.derivative(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 < 130 * at.nbytes
    free(2 * at)
    assert gradient == pytest.approx(free.derivative(), rel=1e-9)
    assert bounded.hessian(at) == pytest.approx(free.hessian(at), rel=1e-9)


def test_integrations_inside_the_steps_of_a_schedule():
    def model(x):
        y = np.ones(1)
        for _ in tk.get_working_tape().timestepper(range(4)):
            y = solve_ivp(lambda t, y: -x * y * y, (0, 1), y, t_eval=[1], **TIGHT).y[:, 0]
        return y[0]

    f = functional(model, 1.0, schedule=Revolve(4, 2))
    expected = 1 / 3, -4 / 9, 32 / 27
    assert (f(0.5), f.derivative(), f.hessian(1.0)) == pytest.approx(expected, rel=1e-6)


def test_an_adjfloat_in_the_closure_meets_a_taped_state():
    with tk.push_tape():
        rate = tk.AdjFloat(0.5)
        ends = (
            solve_ivp(lambda t, y: rate * y, (0, 1), [1.0], **TIGHT).y[0, -1],
            odeint(lambda y, t: y * rate, [1.0], [0, 1])[-1, 0],
        )
    for end in ends:
        assert tk.compute_gradient(end, tk.Control(rate)) == pytest.approx(np.exp(0.5))


def test_a_function_that_takes_only_ndarrays_runs_plainly():
    with tk.push_tape():
        found = odeint(lambda y, t: -np.frombuffer(y), [1.0], [0, 1])
    assert type(found) is np.ndarray and found[-1] == pytest.approx(np.exp(-1))


def test_a_failed_replay_raises_and_the_next_is_right():
    f = functional(lambda x: solve_ivp(lambda t, y: x * y * y, (0, 1), [1], **TIGHT).y[0, -1], 0.1)
    with pytest.raises(SolveError, match=r"failed at t = 0\.5"):
        f(2.0)
    assert (f(0.5), f.derivative()) == pytest.approx((2, 4))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"events": lambda t, y, x: [x, x]}, InputError, "one real number"),
        ({"atol": [1, 2]}, InputError, "one for each unknown"),
        ({"max_step": 0}, InputError, "positive"),
        ({"min_step": 0.1}, UnsupportedError, "min_step"),
        ({"method": "Euler"}, UnsupportedError, "RK45"),
        ({"rtol": tk.array(1e-3)}, UnsupportedError, "not differentiated"),
        ({"t_span": (0, np.inf)}, InputError, "finite"),
        ({"t_eval": [2]}, InputError, "within"),
        ({"t_eval": [1, 0.5]}, InputError, "sorted"),
        ({"y0": [[1.0]]}, InputError, "1-dimensional"),
        ({"y0": [np.nan]}, SolveError, "not finite"),
        ({"fun": lambda t, y, x: [x, x]}, InputError, "shape"),
        ({"fun": lambda t, y, x: 1j * x}, InputError, "complex"),
        (
            {"fun": lambda t, y, x: x + 0 * int(100 * y[0]), "max_step": 0.01},
            UnsupportedError,
            "interp",
        ),
    ],
)
def test_refusals(options, error, message):
    given = {"fun": lambda t, y, x: x * y, "t_span": (0, 1), "y0": [1.0], **options}
    with pytest.raises(error, match=message):
        functional(lambda x: solve_ivp(**given, args=(x,)).y, 1.0)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_complex_state_takes_the_steps_of_scipy(is_compiled):
    A = np.array([[-0.25 + 0.14j, 0.3j], [0.58j, -0.1 + 0.97j]])

    def model(x, solve=solve_ivp):
        return np.real(solve(lambda t, y: A @ y, (0, 25), x + 0j, t_eval=[10, 25]).y)

    f, x = tk.trace(model, np.ones(2)), np.array([10.0, 20.0])
    f = f.compile() if is_compiled else f
    np.testing.assert_allclose(f(x), model(x, scipy.integrate.solve_ivp), rtol=1e-10)

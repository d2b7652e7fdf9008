"""A path that holds only on a sliver has no derivative. Paths that merely look so keep theirs."""

import bisect

import numpy
import pyadjoint
import pytest
from plainly import record

import tapekit as tk
import tapekit.numpy as np
from tapekit.errors import SolveError
from tapekit.scipy import optimize, sparse

SLIVER = r"(?s)only on a sliver.*(brentq).*test_slivers.py:\d+"
N = 10
LAPLACIAN = 2 * numpy.eye(N) - numpy.eye(N, k=1) - numpy.eye(N, k=-1)


def bisection(is_above, steps, low=0.0, high=10.0):
    def model(x):
        a, b = low, high(x) if callable(high) else high
        for _ in range(steps):
            middle = (a + b) / 2
            a, b = (a, middle) if is_above(middle, a, x) else (middle, b)
        return x * middle

    return model


def by_where(x, factors=(1, 2, 3)):
    low, high = numpy.zeros(3), numpy.full(3, 10.0)
    for _ in range(30):
        middle = (low + high) / 2
        is_above = middle**2 > x * numpy.array(factors)
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return x * np.sum(middle)


def optimality_criteria(x):
    """The update of the 88-line topology optimisation script, three times over."""
    density = x * numpy.linspace(0.1, 0.3, 12)
    for _ in range(3):
        gain, low, high = density**2 * numpy.linspace(1, 5, 12), 0.0, 1e9
        while (high - low) / (low + high) > 1e-3:
            price = (low + high) / 2
            moved = np.clip(density * np.sqrt(gain / price), density - 0.2, density + 0.2)
            low, high = (price, high) if np.sum(moved) > 0.4 * 12 else (low, price)
        density = moved
    return np.sum(density**3)


def golden(x):
    a, b, ratio = 0.0, 4.0, (5**0.5 - 1) / 2
    for _ in range(25):
        c, d = b - ratio * (b - a), a + ratio * (b - a)
        a, b = (a, d) if (c - x) ** 2 < (d - x) ** 2 else (c, b)
    return x + a


def by_steps(step):
    def model(x):
        middle, width = 5.0, 5.0
        for _ in range(30):
            width /= 2
            middle = middle + step(width, x - middle**2)
        return x * middle

    return model


def zoom(best, rounds=6):
    """Ever finer grids around the best point."""

    def model(x):
        middle, width = 1.7, 1.5
        for _ in range(rounds):
            grid = middle + width * np.linspace(-1, 1, 23)
            middle, width = grid[best(grid, x)], width / 11
        return x * middle

    return model


BISECTIONS = {
    **{f"{n} steps": bisection(lambda m, a, x: m * m > x, n) for n in (7, 10, 25, 60, 100)},
    "an exact hit": bisection(lambda m, a, x: m > x, 20, high=4.0),
    "a product": bisection(lambda m, a, x: (m * m - x) * (a * a - x) < 0, 20),
    "signs": bisection(lambda m, a, x: np.sign(m * m - x) != np.sign(a * a - x), 20),
    "a taped bracket": bisection(lambda m, a, x: m**3 > x, 20, high=lambda x: x + 1),
    "np.where": by_where,
    "np.where, with a fixed root in the middle": lambda x: by_where(x, [1, 0, 3]),
    "optimality criteria": optimality_criteria,
    "golden section": golden,
    "heaviside": by_steps(lambda width, gap: width * (2 * np.heaviside(gap, 0.0) - 1)),
    "copysign": by_steps(np.copysign),
    "argmin": zoom(lambda grid, x: np.argmin(abs(grid**2 - x))),
    "argmax of a smooth peak": zoom(lambda grid, x: int(np.argmax(x * grid - grid**3 / 3))),
    "argmin along an axis": zoom(lambda grid, x: abs(grid[None] ** 2 - x).argmin(axis=-1)[0]),
}


@pytest.mark.parametrize("name", BISECTIONS)
@pytest.mark.parametrize("point", [1.3, 2.0, 2.71])
def test_a_bisection(name, point):
    f = record(BISECTIONS[name], point)
    assert f(point) == pytest.approx(BISECTIONS[name](point))
    with pytest.raises(SolveError, match=SLIVER):
        f.derivative()


@pytest.mark.parametrize("noise", [0.0, 1e-17, -1e-17])
def test_a_bisection_whose_first_midpoint_is_the_root(noise):
    model = bisection(lambda m, a, x: m + m**3 - x + noise > 0, 40, low=-1.0, high=1.0)
    with pytest.raises(SolveError, match=SLIVER):
        record(model, 0.0).derivative()


def test_the_remedy_for_a_bisection():
    f = record(lambda x: x * optimize.brentq(lambda m: m * m - x, 0, 10), 2.0)
    assert f.derivative() == pytest.approx(1.5 * 2**0.5)


def jacobi(is_done, start=0.0, scale=1.0):
    def model(load):
        u = np.zeros(N + 2)
        u[1:-1] = start
        while True:
            old = u.copy()
            u[1:-1] = (u[2:] + u[:-2] + scale * load) / 2
            if is_done(u, old):
                return np.sum((u - 1) ** 2)

    return model


def entry_by_entry(u, old):
    total = 0.0
    for i in range(len(u)):
        total += (u[i] - old[i]) ** 2
    return total < 1e-16


TESTS = {
    "max": lambda u, old: np.max(np.abs(u - old)) < 1e-10,
    "norm": lambda u, old: not np.linalg.norm(u - old) > 1e-8,
    "relative": lambda u, old: np.linalg.norm(u - old) <= 1e-8 * np.linalg.norm(u),
    "a quotient": lambda u, old: abs(u - old).sum() / (abs(u).sum() + 1e-30) < 1e-8,
    "a rate": lambda u, old: np.sqrt(np.mean(((u - old) / 0.1) ** 2)) < 1e-7,
    "a power": lambda u, old: np.sum((u - old) ** 2) ** 0.5 < 1e-8,
    "a dot": lambda u, old: (change := u - old) @ change < 1e-16,
    "all": lambda u, old: np.all(abs(u - old) < 1e-9),
    "allclose": lambda u, old: np.allclose(u, old, rtol=1e-8),
    "an energy": lambda u, old: (u - old) @ (numpy.linspace(1, 2, N + 2) * (u - old)) < 1e-16,
    "two sizes": lambda u, old: abs(np.sum(abs(u) - abs(old))) < 1e-9,
    "a Python loop": entry_by_entry,
    "a logarithm": lambda u, old: np.log10(np.linalg.norm(u - old) + 1e-300) < -8,
}


@pytest.mark.parametrize("name", TESTS)
def test_a_loop_that_starts_converged(name):
    warm = jacobi(TESTS[name], numpy.linalg.solve(LAPLACIAN, numpy.ones(N)))
    for f in record(jacobi(TESTS[name]), numpy.zeros(N)), record(warm, numpy.ones(N)):
        with pytest.raises(SolveError, match=SLIVER):
            f.derivative()


def test_a_loose_tolerance_and_a_fine_grid_do_not_hide_it():
    model = jacobi(lambda u, old: np.abs(u - old).max() < 1e-4, scale=1e-3)
    with pytest.raises(SolveError, match=SLIVER):
        record(model, numpy.zeros(N)).derivative()


@pytest.mark.parametrize("name", TESTS)
def test_a_loop_that_converges(name):
    load = numpy.linspace(1, 2, N)
    u = numpy.linalg.solve(LAPLACIAN, load)
    exact = numpy.linalg.solve(LAPLACIAN, 2 * (u - 1))
    assert record(jacobi(TESTS[name]), load).derivative() == pytest.approx(exact, rel=1e-4)


def picard(a):
    u = np.zeros(N)
    while True:
        old, u = u, np.linalg.solve(LAPLACIAN + np.diag(a * u**2), numpy.ones(N))
        if np.linalg.norm(u - old) < 1e-10:
            return np.sum(u)


def picard_in_place(a, damping=0.0):
    u = np.zeros(N)
    while True:
        old = u.copy()
        u[:] = np.linalg.solve(LAPLACIAN + np.diag(a * u**2), numpy.ones(N))
        u -= damping * (u - old) * old.any()
        if np.allclose(u, old, rtol=1e-10):
            return np.sum(u)


def newton(a):
    u = np.zeros(N)
    while True:
        step = np.linalg.solve(LAPLACIAN + np.diag(3 * a * u**2), 1 - LAPLACIAN @ u - a * u**3)
        u += step
        if np.abs(step).max() < 1e-10:
            return np.sum(u)


@pytest.mark.parametrize("model", [picard, picard_in_place, newton])
def test_a_loop_that_is_linear_at_the_first_guess(model):
    u = numpy.linalg.solve(LAPLACIAN, numpy.ones(N))
    assert record(model, 0.0).derivative() == pytest.approx(-u @ u**3)


def test_the_same_with_damping_has_not_converged():
    with pytest.raises(SolveError, match=SLIVER):
        record(lambda a: picard_in_place(a, 0.5), 0.0).derivative()


def shortcut(is_needed):
    def model(a):
        y = 1 + a[0]
        if is_needed(a):
            y = y + 3 * a[0]
        return y

    return model


@pytest.mark.parametrize(
    "is_needed",
    [
        lambda a: a[0] != 0,
        lambda a: a[0],
        lambda a: not a[0] == a[1],  # noqa: SIM201
        lambda a: abs(a[0]) > 1e-12,
        lambda a: abs(a[0]) > 0,
        lambda a: np.linalg.norm(a) != 0,
        lambda a: a @ a > 0,
        lambda a: a.any(),
        lambda a: np.count_nonzero(a),
        lambda a: np.sign(a[0]) != 0,
        lambda a: not np.isclose(a[0], 0),
        lambda a: not np.array_equal(a, [0, 0]),
        lambda a: a[0] > 0 or a[0] < 0,
        lambda a: not -1e-9 < a[0] < 1e-9,
        lambda a: len(a[:1][a[:1] != 0]),
    ],
)
def test_a_shortcut_at_zero(is_needed):
    f = record(shortcut(is_needed), [0.0, 0.0])
    for sweep in f.derivative, f.jacobian, lambda: f.tlm([1, 0]), lambda: f.hessian([1, 0]):
        with pytest.raises(SolveError, match=SLIVER):
            sweep()
    assert record(shortcut(is_needed), [0.5, 0.0]).derivative().tolist() == [4, 0]


def test_entries_that_scipy_stores_only_if_they_are_not_zero():
    def model(x, build=sparse.diags_array):
        A = build(x).tocoo()
        return np.sum(A.data * numpy.arange(1.0, 4)[A.row]) + x @ x

    with pytest.raises(SolveError, match=r"only on a sliver.*from triplets"):
        record(model, numpy.zeros(3)).derivative()
    f = record(lambda x: model(np.diag(x), sparse.coo_array)[0, 0], [1.0, 2.0, 3.0])
    assert f.derivative().tolist() == [3, 2, 3]


def test_a_shortcut_on_the_unknown_of_a_residual():
    def root(a):
        return tk.solve_nonlinear(lambda u: u + (u if u[0] != 0 else 0) - a, numpy.zeros(1))[0]

    assert record(root, 1.0).derivative() == 0.5
    with pytest.raises(SolveError, match=SLIVER):
        record(root, 0.0).derivative()


def test_a_sliver_that_shows_only_at_a_later_point():
    f = record(lambda a: a[0] * a[1] if a[0] * a[1] != 0 else 0 * a[0], [0.0, 0.0])
    assert f.derivative().tolist() == [0, 0]
    f([0.0, 1.0])
    with pytest.raises(SolveError, match=SLIVER):
        f.derivative()


def stepping(tape, source, start):
    """Implicit steps, each by an inner iteration. The source acts only in the middle."""
    u = np.zeros(3) + start
    for step in tape.timestepper(range(9)):
        before = u
        while True:
            old, u = u, before - 0.1 * u + (step == 4) * source
            if np.linalg.norm(u - old) < 1e-12:
                break
    return np.sum(u)


@pytest.mark.parametrize("way", ["plain", "checkpointed", "compiled", "pyadjoint"])
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_each_way_to_a_derivative(way, start):
    with tk.push_tape() as tape:
        if way == "checkpointed":
            tape.enable_checkpointing(memory="1 MB")
        source = tk.array(numpy.zeros(3))
        kind = pyadjoint if way == "pyadjoint" else tk
        f = kind.ReducedFunctional(stepping(tape, source, start), tk.Control(source))
    f = f.compile() if way == "compiled" else f
    if start:
        assert numpy.asarray(f.derivative()) == pytest.approx(1.1**-5)
    else:
        with pytest.raises(SolveError, match=SLIVER):
            f.derivative()


def test_a_primitive_without_a_tangent_does_not_hide_one():
    double = tk.primitive(lambda x: 2 * x, vjp=lambda g, y, x: (2 * g,))
    model = shortcut(lambda a: double(a)[0] != 0)
    with pytest.raises(SolveError, match=SLIVER):
        record(model, [0.0, 0.0]).derivative()


def until_nothing_changes(a):
    u = 1.0 * a
    for _ in range(12):
        old, u = u, (u + a / u) / 2
        if u == old:
            break
    return u


def to_the_end(rate):
    t, u = 0.0, 1.0
    while t != 1 and t < 1:
        dt = min(0.31 / rate, 1 - t)
        t, u = t + dt, u - 0.5 * dt * rate * u
    return u


def secant(a):
    old, u = 1.0, 2.0 * a
    while abs(u - old) > 1e-12 and u**3 - a != 0:
        old, u = u, u - (u**3 - a) * (u - old) / (u**3 - old**3)
    return u


def conjugate_gradients(a):
    A, u = LAPLACIAN + np.diag(a * numpy.linspace(0, 1, N)), np.zeros(N)
    r = p = numpy.linspace(1, 2, N) ** 3
    while np.linalg.norm(r) > 1e-10:
        step = (r @ r) / (p @ A @ p)
        u, old, r = u + step * p, r, r - step * A @ p
        p = r + (r @ r) / (old @ old) * p
    return np.sum(u)


def table_by_hand(x):
    grid, low, high = numpy.linspace(0, 10, 999), 0, 998
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if x > grid[middle] else (low, middle)
    return grid[low] ** 2 + (x - grid[low]) * (grid[low] + grid[high])


def table_by_bisect(x):
    grid = numpy.linspace(0, 10, 999)
    return x * grid[bisect.bisect(grid.tolist(), x)]


def table_in_logarithms(x):
    grid, low, high = numpy.linspace(1, 10, 999), 0, 998
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if grid[middle] <= x else (low, middle)
    return np.exp(2 * np.log(x / grid[low])) * grid[low] ** 2


def bracketed_newton(x):
    low, high = 0.0, 10.0
    for _ in range(10):
        u = (low + high) / 2
        low, high = (low, u) if u**3 > x else (u, high)
    for _ in range(4):
        u = u - (u**3 - x) / (3 * u**2)
    return u


def to_a_steady_state(load):
    u, A = np.zeros(N), LAPLACIAN + 1.5 * numpy.eye(N)
    for _ in range(25):
        old = u
        while np.linalg.norm(r := A @ u + u**3 - old - load / 10) > 1e-8:
            u = u - np.linalg.solve(A + np.diag(3 * u**2), r)
    return np.sum(u)


def friction(k):
    u, v = 1.0, 0.0
    for _ in range(300):
        v = v - 0.05 * (k * u + (2 * v if v > 0 else 0.5 * v))
        u = u + 0.05 * v
    return u + k


def thermostat(power):
    T = 0.0 * power
    for _ in range(60):
        T = T + 0.1 * (power * (1.0 if T < 0.5 else 0.0) - T)
    return T


def hottest_cell(x):
    u, total = x * numpy.random.default_rng(1).uniform(size=N), 0.0
    for _ in range(200):
        u = u - 0.4 * LAPLACIAN @ u + 1e-3 * x * numpy.arange(N)
        total = total + u[np.argmax(u)] ** 2
    return total


def largest_residual_first(x):
    A, u = LAPLACIAN + x * numpy.eye(N), np.zeros(N)
    for _ in range(150):
        r = numpy.linspace(1, 2, N) ** 2 - A @ u
        i = np.argmax(abs(r))
        u[i] += r[i] / A[i, i]
    return np.sum(u)


def drag(k):
    u, v = 1.0, 0.1
    for _ in range(200):
        v = v - 0.1 * (k * u + 2 * v * np.heaviside(v, 0.0) + np.copysign(v * v, v))
        u = u + 0.1 * v
    return u + k


def validated(x):
    weights = np.array([x, 1.0]) / (x + 1)
    assert abs(np.sum(weights) - 1) < 1e-12
    if not np.isclose(x, x.value if isinstance(x, tk.Array) else x):
        raise ValueError
    return weights[0]


@pytest.mark.parametrize(
    "model",
    [
        until_nothing_changes,
        to_the_end,
        secant,
        conjugate_gradients,
        table_by_hand,
        table_by_bisect,
        table_in_logarithms,
        bracketed_newton,
        to_a_steady_state,
        friction,
        thermostat,
        hottest_cell,
        largest_residual_first,
        drag,
        validated,
        lambda x: sum(max(x * c, 0.3) for c in numpy.random.default_rng(0).normal(size=200)),
    ],
)
def test_ordinary_programs(model):
    for point in numpy.linspace(1.1, 9.7, 7):
        slope = (model(point + 1e-7) - model(point - 1e-7)) / 2e-7
        assert record(model, point).derivative() == pytest.approx(slope, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(
    ("model", "slope"),
    [
        (lambda x: x if x > 0 else 2 * x, 2),
        (lambda x: 3 * x if 0 <= x <= 1 else 0.0, 3),
        (lambda x: x if np.any(x * numpy.array([1, -1]) > 0) else 2 * x, 2),
        (lambda x: 1 - x / 2 if abs(x) < 1e-4 else x / np.expm1(x), -0.5),
        (lambda x: x if abs(x) < abs(2 * x) else 2 * x, 2),
        (lambda x: x if tk.stop_gradient(x) != 0 else 2 * x, 2),
    ],
)
def test_ties_and_series_at_zero(model, slope):
    assert record(model, 0.0).derivative() == slope


@pytest.mark.parametrize(("n", "shift"), [(50, 0.3), (40, 0.1), (64, 0.37)])
def test_a_shock_that_passes_a_limiter_is_no_bisection(n, shift):
    def model(u):
        for _ in range(200):
            b = np.roll(u, -1) - u
            a = np.roll(b, 1)
            slope = np.where(a * b > 0, np.where(abs(a) < abs(b), a, b), 0.0)
            left, right = u + slope / 2, np.roll(u - slope / 2, -1)
            flux = (left**2 + right**2) / 4 - np.maximum(left, right) * (right - left) / 2
            u = u - 0.2 * (flux - np.roll(flux, 1))
        return np.sum(u**2)

    u0 = 1.5 + numpy.sin(2 * numpy.pi * (numpy.arange(n) + shift) / n)
    v = 1e-7 * numpy.cos(numpy.arange(n))
    slope = (model(u0 + v) - model(u0 - v)) / 2
    assert tk.trace(model, u0).derivative() @ v == pytest.approx(slope, rel=1e-4)


def test_a_bisection_of_arrays_that_has_a_root_in_few_of_its_runs():
    def model(x):
        total = 0.0
        for level in (-1, -2, 1, -3, -4):
            low, high = numpy.zeros(3), numpy.full(3, 10.0)
            for _ in range(25):
                middle = (low + high) / 2
                is_above = middle**2 > level * x
                low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
            total = total + np.sum(low * x)
        return total

    with pytest.raises(tk.TapeError, match="bisection"):
        tk.trace(model, numpy.array([2.0, 3.0, 5.0])).derivative()


def test_a_golden_section_of_arrays_that_has_a_minimum_in_few_of_its_runs():
    def model(x):
        total = 0.0
        for level in (-1, -2, 1, -3, -4):
            a, b = numpy.zeros(3), numpy.full(3, 10.0)
            for _ in range(35):
                c, d = b - 0.618 * (b - a), a + 0.618 * (b - a)
                is_left = (c - level * x) ** 2 < (d - level * x) ** 2
                a, b = np.where(is_left, a, c), np.where(is_left, d, b)
            total = total + np.sum(a * x)
        return total

    with pytest.raises(tk.TapeError, match="bisection"):
        tk.trace(model, numpy.array([2.0, 3.0, 5.0])).derivative()

import gc
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as spla
from checkpoint_schedules import MultistageCheckpointSchedule
from numpy.testing import assert_allclose
from pyadjoint.placeholder import Placeholder
from scipy.optimize import brentq
from solve_checks import check_model, newton, recorded

import tapekit as tk
import tapekit.numpy as tnp
from benchmarks import workloads
from tapekit.errors import BranchError, InputError, SolveError, UnsupportedError
from tapekit.scipy import sparse
from tapekit.solvers import AMG

M = np.array([1.0, 4.0, 9.0])


def square_root(m, **options):
    return tk.solve_nonlinear(lambda u: u * u - m, np.ones(np.shape(m)), **options)


class Counting:
    """A user's solver."""

    def __init__(self):
        self.setups = 0

    def setup(self, matrix):
        self.setups += 1
        return Factors(spla.splu(matrix.tocsc()))


class Factors:
    def __init__(self, lu):
        self.solve, self.solve_transposed = lu.solve, lambda b: lu.solve(b, "T")


@pytest.mark.parametrize("by_hand", [False, True])
def test_bratu(by_hand):
    residual, jacobian, m0 = workloads.bratu(10)
    zero, calls = np.zeros(m0.size), []

    def model(m):
        def given(u):
            calls.append(u)
            return jacobian(u, m, sparse)

        u = tk.solve_nonlinear(lambda u: residual(u, m), zero, jacobian=given if by_hand else None)
        return np.sum(u**2)

    def plain(m):
        return np.sum(newton(lambda u: residual(u, m), lambda u: jacobian(u, m), zero) ** 2)

    check_model(model, plain, m0)
    assert len(calls) == by_hand


def burgers(n=30, steps=6, dt=0.03):
    shift = sp.eye_array(n, k=1) + sp.eye_array(n, k=1 - n)
    first, second = (shift - shift.T) * n / 2, (shift + shift.T - 2 * sp.eye_array(n)) * n**2

    def model(u):
        for _ in tk.get_working_tape().timestepper(range(steps)):

            def residual(v, old=u):
                slope = (np.roll(v, -1) - np.roll(v, 1)) * n / 2
                return v - old + dt * (v * slope - 0.02 * (second @ v))

            u = tk.solve_nonlinear(residual, u)
        return np.sum(u**4)

    def jacobian(v):
        advection = sp.diags_array(first @ v) + sp.diags_array(v) @ first
        return sp.eye_array(n) + dt * (advection - 0.02 * second)

    def plain(u):
        for _ in range(steps):
            u = newton(
                lambda v, old=u: v - old + dt * (v * (first @ v) - 0.02 * (second @ v)), jacobian, u
            )
        return np.sum(u**4)

    return model, plain, 0.3 + np.sin(2 * np.pi * np.arange(n) / n)


def test_implicit_burgers():
    check_model(*burgers())


def test_every_sweep_has_the_closed_form():
    f, m = recorded(square_root, M), M + 1
    assert_allclose(f(m), m**0.5, rtol=1e-14)
    assert_allclose(f.jacobian(), np.diag(0.5 * m**-0.5), rtol=1e-13)
    assert_allclose(f.jacobian(sparse=True).toarray(), np.diag(0.5 * m**-0.5), rtol=1e-13)
    assert_allclose(f.hessian(M, adj_input=np.ones(3)), -0.25 * M * m**-1.5, rtol=1e-13)


def test_a_linear_residual_has_no_curvature():
    f = recorded(lambda m: np.sum(tk.solve_nonlinear(lambda u: 2 * u - m, np.zeros(3))), M)
    assert_allclose([f.derivative(), f.hessian(M)], [[0.5] * 3, [0] * 3])


def test_bratu_by_multigrid():
    residual, _, m0 = workloads.bratu(20)

    def model(m, solver):
        return np.sum(tk.solve_nonlinear(lambda u: residual(u, m), 0 * m0, solver=solver) ** 2)

    direct, iterative = (recorded(partial(model, solver=s), m0) for s in (None, AMG()))
    for sweep in (lambda f: f(m0 - 0.1), lambda f: f.derivative(), lambda f: f.hessian(m0)):
        assert_allclose(sweep(iterative), sweep(direct), rtol=1e-6)


def test_all_derivatives_share_one_factorisation():
    solver = Counting()
    f = recorded(lambda m: np.sum(square_root(m, solver=solver) ** 3), M)
    f(M + 1)
    before = solver.setups
    assert_allclose(f.derivative(), 1.5 * (M + 1) ** 0.5)
    f.tlm(M), f.hessian(M), f.hessian(2 * M), f.jacobian()
    assert solver.setups == before + 1


@pytest.mark.parametrize(
    "guess", [1, 1.0, [1, 2], np.ones((2, 3), np.float32), np.ones((3, 2)).T, np.ones(0)]
)
def test_the_solution_has_the_shape_of_the_guess(guess):
    f = recorded(lambda m: tk.solve_nonlinear(lambda u: u**3 - m, guess), 2.0)
    assert_allclose(f(8.0), np.full(np.shape(guess), 2.0), strict=True)
    assert_allclose(f.tlm(1.0), np.full(np.shape(guess), 1 / 12))


def test_plain_values_give_a_plain_solution():
    assert type(square_root(M)) is np.ndarray
    with tk.push_tape() as tape:
        assert_allclose(square_root(M), [1, 2, 3], strict=False)
        assert not tape.get_blocks()
        m = tk.array(M)
        with tk.stop_annotating():
            assert_allclose(square_root(m), [1, 2, 3])
        assert not tape.get_blocks()


def test_complex_residual_that_is_not_holomorphic():
    def model(m):
        return abs(tk.solve_nonlinear(lambda z: z * abs(z) ** 2 - m * (3 + 4j), 1 + 0j))

    check_model(model, lambda m: (5 * m) ** (1 / 3), 2.0)


def test_closure_over_floats_views_and_a_placeholder():
    with tk.push_tape():
        a, m, held = tk.AdjFloat(2.0), tk.array(M), tk.AdjFloat(1.0)
        tail, link = m[1:], Placeholder(held)
        u = tk.solve_nonlinear(lambda u: u * u * (a * a) - tail * held - tail, np.ones(2))
        J = np.sum(u)
    f = tk.ReducedFunctional(J, [tk.Control(a), tk.Control(tail)])
    link.set_value(tk.AdjFloat(3.0))
    assert_allclose(f([4.0, [16.0, 36.0]]), 5.0)
    by_a, by_tail = f.derivative()
    assert_allclose([by_a, *by_tail], [-5 / 4, 1 / 16, 1 / 24])


def test_a_later_write_into_the_closure_does_not_reach_the_solve():
    def model(m):
        load, scale = 2 * m, np.ones(3)
        u = tk.solve_nonlinear(lambda u: scale * u * u - load, np.ones(3))
        load[:], scale[:] = 1.0, 7.0
        u[0] = 0.0
        return np.sum(u)

    check_model(model, lambda m: np.sum(np.sqrt(2 * m[1:])), M)


def test_the_residual_may_write_into_its_argument_and_its_buffers():
    def model(m):
        def residual(u):
            padded = tnp.zeros(5)
            padded[1:-1], padded[0] = u, m[0]
            u *= u
            return u - m + 0 * padded[:-2]

        return np.sum(tk.solve_nonlinear(residual, np.ones(3)))

    check_model(model, lambda m: np.sum(np.sqrt(m)), M)


@pytest.mark.parametrize("use", [np.sum, lambda leaked: square_root(leaked)])
def test_a_value_that_leaks_out_of_the_residual_is_refused(use):
    with tk.push_tape():
        m, buffer = tk.array(M), tnp.zeros(3)

        def residual(u):
            buffer[:] = u * u
            return buffer - m

        assert_allclose(tk.solve_nonlinear(residual, np.ones(3)).value, [1, 2, 3])
        with pytest.raises(UnsupportedError, match="argument of the residual"):
            use(buffer)


def test_a_constant_that_only_the_residual_read_cannot_become_a_control():
    with tk.push_tape():
        a, late = tk.array(1.0), tnp.ones(3)
        J = np.sum(tk.solve_nonlinear(lambda u: a * u * u - late, np.ones(3)))
    with pytest.raises(InputError, match="used as a constant"):
        tk.ReducedFunctional(J, tk.Control(late))


def test_nested_and_chained_solves():
    def model(m):
        first = square_root(m)
        return np.sum(tk.solve_nonlinear(lambda u: square_root(u * m) - first**2 * m, M))

    check_model(model, lambda m: np.sum(m**3), M)


def test_linear_solve_inside_the_residual():
    def model(m):
        outer = sparse.diags_array(m).tocsc()

        def residual(u):
            inner = sparse.diags_array(u).tocsc()
            return sparse.linalg.spsolve(inner, np.ones(3)) - sparse.linalg.spsolve(outer, u)

        return np.sum(tk.solve_nonlinear(residual, np.ones(3)))

    check_model(model, lambda m: np.sum(np.sqrt(m)), M)


def test_a_replay_starts_from_the_replayed_guess():
    f = recorded(lambda m, guess: tk.solve_nonlinear(lambda u: u * u - m, 2 * guess), 4.0, 1.0)
    assert f([9.0, -1.0]) == pytest.approx(-3)
    assert_allclose(f.derivative(), [-1 / 6, 0])


def test_a_replay_does_not_depend_on_earlier_ones():
    model, _, start = burgers()
    f = recorded(model, start)
    f(2 * start)
    assert f(start) == f.functional.value


def test_warm_start_follows_the_last_solution():
    def model(m, **options):
        return tk.solve_nonlinear(lambda u: np.sin(u - m), 0.0, **options)

    warm, cold = recorded(lambda m: model(m, warm_start=True), 0.0), recorded(model, 0.0)
    assert_allclose([warm(m) for m in np.arange(0, 4.1, 0.5)][-1], 4)
    assert_allclose([cold(4.0), warm.derivative()], [4 - np.pi, 1])


def test_guards_are_checked_at_the_solution_only():
    def model(m):
        return tk.solve_nonlinear(lambda u: u * u - m if u < 3 else u - 3, 0.1)

    f = recorded(model, 4.0)
    assert f(8.0) == pytest.approx(8**0.5)
    with pytest.raises(BranchError, match=r"test_nonlinear\.py"):
        f(16.0)
    assert f(1.0) == pytest.approx(1)


def test_the_branch_of_the_solution_is_recorded_and_not_that_of_the_guess():
    def model(m):
        def residual(u):
            r = u - m
            r[u > 2] += (u[u > 2] - 2) ** 2
            return r

        return np.sum(tk.solve_nonlinear(residual, np.zeros(3)))

    check_model(model, lambda m: m[0] + np.sum(1.5 + np.sqrt(m[1:] - 1.75)), M)


def test_branches_without_a_solution_are_refused():
    with pytest.raises(BranchError, match=r"np\.where"):
        tk.solve_nonlinear(lambda u: u + 1 if u > 0 else u - 1, 1.0)


def test_patterns_that_change_with_the_point():
    def model(m):
        return tk.solve_nonlinear(lambda u: u + 0.5 * u[np.argmax(u)] - m, np.zeros(3))

    f = recorded(model, M)
    for m in (M[::-1], M, np.roll(M, 2)):
        assert_allclose(f(m), m - m.max() / 3)
        assert_allclose(f.jacobian(), np.eye(3) - (m == m.max()) / 3, atol=1e-14)


def test_entries_that_are_zero_at_the_recorded_point():
    f = recorded(lambda c: tk.solve_nonlinear(lambda u: u + c * np.roll(u, 1) - M, M), 0.0)
    matrix = np.eye(3) + 2 * np.roll(np.eye(3), 1, 0)
    assert_allclose(matrix @ f(2.0), M)
    assert_allclose(matrix @ f.tlm(1.0), -np.roll(f(2.0), 1))


def test_a_dense_row():
    def model(m):
        def residual(u):
            return np.concatenate([u[1:] - m * u[0], [np.sum(u**2) - 1]])

        return tk.solve_nonlinear(residual, np.full(500, 0.05))[0]

    check_model(model, lambda m: (1 + 499 * m**2) ** -0.5, 1.0)


def test_a_jacobian_that_fills_in_is_refused():
    with pytest.raises(MemoryError, match="an equation of its own"):
        tk.solve_nonlinear(lambda u: u * np.mean(u) - 2, np.ones(500_000))


HARD = {
    "overshoots": (lambda u: np.arctan(u - 1), 30.0, 1.0),
    "leaves the domain": (lambda u: np.log(u) + 5, 10.0, np.exp(-5)),
    "huge first residual": (lambda u: np.exp(u) - 2, 35.0, np.log(2)),
    "tiny residual": (lambda u: 1e-200 * (u**3 - 8), 1.0, 2.0),
    "huge residual": (lambda u: 1e200 * (u**3 - 8), 1.0, 2.0),
    "tiny unknown": (lambda u: np.exp(1e16 * u) - 2, 8e-16, 1e-16 * np.log(2)),
    "steep at the guess": (lambda u: np.sqrt(u) - 1, 1e-30, 1.0),
    "starts at the root": (lambda u: u * u - 2, 2**0.5, 2**0.5),
    "norm at zero": (lambda u: (1 + np.sqrt(np.sum(u * u))) * u - [18, 24], [0, 0], [3, 4]),
    "nearly flat at the guess": (lambda u: u**7 + 1e-30 * u - 128, 0.0, 2.0),
    "large offset": (lambda u: np.arctan(100 * (u - 1e6)), 1e6 + 0.05, 1e6),
    "kink": (lambda u: np.maximum(u, 3 * u) - 3, -2.0, 1.0),
    "mixed scales": (
        lambda u: np.stack([u[0] - 1e9, np.exp(1e3 * u[1]) - 2]),
        [0, 8e-3],
        [1e9, 1e-3 * np.log(2)],
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_newton_does_not_depend_on_scales_or_a_good_guess(name):
    residual, guess, root = HARD[name]
    assert_allclose(tk.solve_nonlinear(residual, guess), root, rtol=1e-9)


@pytest.mark.parametrize("root", [0.0, 1e-12, 1e-9])
def test_roots_that_rounding_hides(root):
    found = tk.solve_nonlinear(lambda u: np.exp(u + 0.3) - np.exp(0.3 + root), np.array([0, 1.0]))
    assert_allclose(found, root, atol=1e-15)


def test_a_root_at_zero_where_a_term_rounds_away():
    L = sp.diags_array([-3.0, 6, -3], offsets=[-1, 0, 1], shape=(3, 3))
    assert_allclose(tk.solve_nonlinear(lambda u: L @ u + (np.exp(u) - 1), M / 9), 0, atol=1e-15)


def test_roots_on_a_kink_that_rounding_hides():
    rng = np.random.default_rng(0)
    L = sp.diags_array([-9.0, 18, -9], offsets=[-1, 0, 1], shape=(3, 3))
    for offset, noise in zip(rng.random((40, 3)), rng.integers(-1, 2, (40, 3))):
        load = L @ offset * (1 + 2e-16 * noise)
        u = tk.solve_nonlinear(
            lambda u, c=offset, b=load: L @ (u + c) + 50 * np.maximum(u, 0) - b, np.zeros(3)
        )
        assert_allclose(u, 0, atol=1e-14)


def test_an_ill_conditioned_beam_converges():
    n = 600
    second = sp.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)) * (n + 1) ** 2
    shape = np.sin(np.pi * np.arange(1, n + 1) / (n + 1))
    u = tk.solve_nonlinear(lambda u: (second @ second) @ u + np.mean(u * u) * u - 99 * shape, shape)
    assert_allclose(u, shape * brentq(lambda a: np.pi**4 * a + a**3 / 2 - 99, 0, 2), rtol=1e-4)


def test_failure_has_the_history_and_leaves_the_tape_usable():
    with tk.push_tape() as tape:
        m = tk.array(M)
        with pytest.raises(SolveError, match=r"max_iterations=2[\s\S]*8\.544e\+00, ") as caught:
            square_root(m, max_iterations=2)
        assert len(caught.value.residuals) == 3
        assert tk.get_working_tape() is tape
        J = np.sum(square_root(m))
    f = tk.ReducedFunctional(J, tk.Control(m))
    with pytest.raises(SolveError, match="Norms of the residuals"):
        f(-M)
    with pytest.raises(SolveError):
        f.derivative()
    assert f(4 * M) == pytest.approx(12)
    assert_allclose(f.derivative(), 0.25 / np.sqrt(M))


def test_a_singular_solution_has_a_value_and_no_derivative():
    f = recorded(lambda m: tk.solve_nonlinear(lambda u: u**3 - m, 0.0), 0.0)
    with pytest.raises(SolveError, match="no derivative"):
        f.derivative()


def test_a_wrong_jacobian_is_refused_also_where_only_a_replay_shows_it():
    with pytest.raises(InputError, match="not the derivative"):
        square_root(M, jacobian=lambda u: sparse.diags_array(2.001 * u))
    with pytest.raises(InputError, match="not the derivative"):
        square_root(M, jacobian=lambda u: sparse.diags_array(-2 * u))

    def stale(m):
        return tk.solve_nonlinear(lambda u: m * u - 1, M, jacobian=lambda u: np.diag(m.value))

    with pytest.raises(InputError, match="not the derivative"):
        recorded(stale, M)(1.17 * M)


@pytest.mark.parametrize(
    ("residual", "options", "words"),
    [
        (lambda u: u[1:], {}, "one entry for each unknown"),
        (lambda u: None, {}, "returned None"),
        (lambda u: u.value - 1, {}, "plain array"),
        (lambda u: u - 1j, {}, "complex"),
        (lambda u: np.log(u - 5), {}, "not finite at the first guess"),
        (lambda u: u[0] - M, {}, "singular"),
        (M, {}, "must be functions"),
        (np.log, {"rtol": -1}, "rtol"),
        (np.log, {"max_iterations": 0.5}, "max_iterations"),
        (np.log, {"solver": "amg"}, "setup"),
        (np.log, {"jacobian": lambda u: u}, "must give a matrix"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_bad_input(residual, options, words):
    with pytest.raises(tk.TapeError, match=words):
        tk.solve_nonlinear(residual, M, **options)


def test_a_solve_is_one_block_with_its_residual_inside():
    with tk.push_tape() as tape:
        m = tk.array(M)
        tk.solve_nonlinear(lambda u: np.sinh(u) - np.sqrt(m), M)
    (block,) = tape.get_blocks()
    assert block.tf_name == "solve_nonlinear"
    (inner,) = [leaf.op.inner for leaf in tape.get_blocks(flat=True) if leaf.op.inner]
    assert [op.name for op in inner.ops] == ["sinh", "subtract"]


def test_replays_do_not_grow():
    residual, _, m0 = workloads.bratu(20)
    f = recorded(lambda m: np.sum(tk.solve_nonlinear(lambda u: residual(u, m), 0 * m0)), m0)
    held = []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(8):
            f(m0), f.derivative(), f.hessian(m0)
        gc.collect()
        sys._clear_type_cache()  # It fills slowly with attribute names.
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 4 * m0.nbytes


def test_what_a_residual_repeats_is_computed_once():
    def model(m):
        def residual(u):
            parts = [np.sinh(u.T.copy() * np.sqrt(m))[i : i + 1] for i in range(3)]
            return np.concatenate(parts) - np.roll(u, 1) * 0.0 - np.roll(u, 2) * -0.0 - 1

        return np.sum(tk.solve_nonlinear(residual, np.zeros(3)))

    f = check_model(model, lambda m: np.sum(np.arcsinh(1) / np.sqrt(m)), M)
    (inner,) = [leaf.op.inner for leaf in f.tape.get_blocks(flat=True) if leaf.op.inner]
    names = [op.name for op in inner.ops]
    assert [names.count(name) for name in ("sinh", "slice", "roll")] == [1, 3, 2]


def checkpointed(model, start, steps):
    with tk.push_tape() as tape:
        tape.enable_checkpointing(MultistageCheckpointSchedule(steps, 2, 0))
        m = tk.array(start)
        return tk.ReducedFunctional(model(m), tk.Control(m))


def test_checkpointing_gives_the_same_numbers():
    model, _, start = burgers()
    results = [
        [f(0.9 * start), *f.derivative(), f.tlm(start), *f.hessian(start)]
        for f in (recorded(model, start), checkpointed(model, start, 6))
    ]
    assert_allclose(*results, rtol=1e-13)


def test_checkpointing_keeps_no_factorisation_for_each_step():
    solver, steps = Counting(), 12

    def model(u):
        for _ in tk.get_working_tape().timestepper(range(steps)):
            u = tk.solve_nonlinear(lambda v, old=u: v + 0.1 * v**3 - old, u, solver=solver)
        return np.sum(u)

    f = checkpointed(model, M, steps)
    f.derivative(), f.hessian(M)
    gc.collect()
    assert sum(type(thing) is Factors for thing in gc.get_objects()) <= 2


def test_warm_start_is_refused_under_checkpointing():
    with pytest.raises(InputError, match="warm_start"):
        checkpointed(lambda m: square_root(m, warm_start=True), M, 2)
    f = recorded(lambda m: square_root(m, warm_start=True), M)
    with pytest.raises(tk.TapeError):
        f.tape.enable_checkpointing(MultistageCheckpointSchedule(2, 1, 0))
        f(M), f.derivative(M)


@pytest.mark.parametrize("size", [1e7, 1e12, 1e16, 1e22])
def test_a_huge_unknown_does_not_hide_a_small_one(size):
    def model(m):
        def residual(z):
            return np.stack([np.sinh(z[0]) - 4 * m, (z[1] / 3) ** 2 / size - size * m])

        return np.sum(tk.solve_nonlinear(residual, np.outer([0, size], np.ones(3)))[0])

    f = recorded(model, np.ones(3))
    for m in (M / 7, M, 3 * M):
        assert f(m) == pytest.approx(np.arcsinh(4 * m).sum(), rel=1e-9)
        assert_allclose(f.derivative(), 4 / np.sqrt(1 + 16 * m**2), rtol=1e-8)
    with pytest.raises(SolveError):
        tk.solve_nonlinear(lambda z: np.stack([z[0] ** 2 + 1, z[1] - size]), [0.7, size / 3])

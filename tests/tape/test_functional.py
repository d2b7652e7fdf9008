"""What a functional means: its point, its controls, its results and its options."""

import gc
import sys
import tracemalloc

import numpy as np
import pyadjoint
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from own_types import Layer, Vector, add, add_to_tape, plain, sine
from pytest import approx

import tapekit as tk

scalars = pytest.mark.parametrize("scalar", [tk.AdjFloat, tk.array], ids=["AdjFloat", "array"])


@pytest.fixture(autouse=True)
def tape():
    with tk.push_tape() as tape:
        yield tape


def functional(output, *controls, **options):
    controls = [tk.Control(control) for control in controls]
    return tk.ReducedFunctional(output, controls if len(controls) > 1 else controls[0], **options)


@scalars
def test_a_hessian_action_needs_no_gradient_first(scalar):
    x = scalar(2.0)
    assert functional(x**3, x).hessian(1.0) == approx(12)


@scalars
def test_a_hessian_action_ignores_other_sweeps_and_old_points(scalar):
    x = scalar(2.0)
    cube = x**3
    f, other = functional(cube, x), functional(7 * cube * cube, x)
    other.derivative()
    assert f.hessian(1.0) == approx(12)
    other(5.0)
    assert f.hessian(1.0) == approx(30)


@pytest.mark.parametrize("derivative", ["derivative", "tlm", "hessian", "jacobian"])
def test_a_failed_replay_leaves_no_mix_of_two_points(derivative):
    x = tk.AdjFloat(2.0)
    f = functional(x * x * (1 / (x - 3)) * x, x)
    with pytest.raises(ZeroDivisionError):
        f(3.0)
    arguments = [1.0] if derivative in ("tlm", "hessian") else []
    with pytest.raises(ZeroDivisionError):
        getattr(f, derivative)(*arguments)
    assert f(4.0) == approx(64)
    assert getattr(f, derivative)(*arguments) == approx(56 if derivative == "hessian" else -16)


@scalars
def test_scale_reaches_every_sweep(scalar):
    x = scalar(2.0)
    f = functional(x**3, x, scale=10)
    assert [f(2.0), f.tlm(1.0), f.derivative(), f.hessian(1.0)] == approx([80, 120, 120, 120])
    assert (f.jacobian(), f.jacobian(sparse=True)[0, 0]) == approx((120, 120))


@scalars
def test_an_output_that_ignores_the_control_has_zero_derivatives(scalar):
    x, y = scalar(2.0), scalar(3.0)
    f = functional(y * y, x)
    assert [f(1.0), f.tlm(1.0), f.derivative(), f.hessian(1.0), f.jacobian()] == [9, 0, 0, 0, 0]


@scalars
def test_a_control_computed_from_another_is_a_free_variable(scalar):
    x = scalar(2.0)
    y = x * x
    f = functional(x * y**2, x, y)
    assert f.derivative() == approx([16, 16])
    assert f([3.0, 5.0]) == approx(75)
    assert f.derivative() == approx([25, 30])
    assert f.tlm([1.0, 0.0]) == approx(25)
    assert f.hessian([1.0, 0.0]) == approx([0, 10])


@scalars
def test_an_inner_control_is_invisible_to_other_functionals_and_never_dropped(scalar):
    x = scalar(2.0)
    y = x * x
    inner, outer = functional(y**3, y), functional(y**3, x)
    assert inner(1.0) == approx(1)
    assert outer.derivative() == approx(6 * 2**5)
    assert outer(3.0) == approx(3**6)
    assert inner.derivative() == approx(3)
    assert plain(tk.Control(y).tape_value()) == 1


@scalars
def test_optimize_tape_leaves_other_functionals_their_values(scalar, tape):
    x = scalar(2.0)
    f, other = functional(x * x, x), functional(np.exp(x) + 1, x)
    f.optimize_tape()
    assert len(tape.get_blocks()) == 1
    assert (f(3.0), other(1.0), other.derivative()) == approx((9, np.e + 1, np.e))


@pytest.mark.parametrize("make", [Vector, tk.array])
def test_a_block_may_hand_one_adjoint_to_two_inputs(make):
    a, b = make([1.0, 2.0]), make([3.0, 4.0])
    early = sine(a, "vector")[0] if make is Vector else np.sin(a)
    total = add(early, add(a, b))
    gradients = functional(total, a, b).derivative(make([1.0, 1.0]))
    assert_allclose(plain(gradients[0]), 1 + np.cos([1, 2]))
    assert_allclose(plain(gradients[1]), [1, 1])


@pytest.mark.parametrize("rounds", ["replays", "minimize"])
def test_repeated_use_grows_neither_the_tape_nor_memory(tape, rounds):
    a, x = tk.array(np.ones(2000)), tk.AdjFloat(1.0)
    sin_x, block = sine(x)
    f = functional(np.sum((a - 2) ** 2) + sin_x * x, a, x)
    small = functional((x - 2) ** 2, x)

    def work(count):
        for i in range(count):
            if rounds == "minimize":
                pyadjoint.minimize(small)
            else:
                f([np.full(2000, float(i)), 0.5]), f.derivative(), f.hessian([np.ones(2000), 1.0])
        block.calls.clear()
        sys._clear_type_cache()  # It holds on to names that SciPy makes in each call.
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    blocks = len(tape.get_blocks())
    work(2)
    tracemalloc.start()
    try:
        early, late = work(5), work(200)
    finally:
        tracemalloc.stop()
    assert len(tape.get_blocks()) == blocks
    assert late - early < 16_000


def test_a_call_always_replays_and_a_derivative_only_what_is_stale():
    x, y = tk.AdjFloat(1.0), tk.AdjFloat(2.0)
    (sin_x, on_x), (sin_y, on_y) = sine(x), sine(y)
    f = functional(sin_x * sin_y, x, y)
    f([1.0, 2.0]), f([1.0, 2.0]), f.derivative()
    assert on_x.calls == on_y.calls == ["replay", "replay", "adjoint"]
    tk.Control(x).update(tk.AdjFloat(0.5))
    assert f.tlm([1.0, 0.0]) == approx(np.cos(0.5) * np.sin(2))
    assert on_x.calls.count("replay") == 3
    assert on_y.calls.count("replay") == 2


@pytest.mark.parametrize("prune", [False, True])
def test_foreign_blocks_off_the_path_run_in_replays_only(prune):
    x = tk.AdjFloat(1.0)
    _, aside = sine(x)
    f = functional(sine(x)[0], x, prune_replay=prune)
    f(2.0), f.derivative(), f.tlm(1.0), f.hessian(1.0), f.jacobian()
    assert aside.calls == ([] if prune else ["replay"])


def test_tape_value_reads_any_value_at_the_point():
    a = tk.array([1.0, 2.0])
    dropped, aside = a + 1, np.exp(a)
    functional(np.sum(2 * dropped), a)([3.0, 4.0])
    assert_allclose(tk.Control(dropped).tape_value().value, [4, 5])
    assert_allclose(tk.Control(aside).tape_value().value, np.exp([3, 4]))
    assert_array_equal(dropped.value, [2, 3])


def test_recording_can_go_on_after_the_point_has_moved():
    a = tk.array([1.0, 2.0])
    square = a * a
    functional(np.sum(square), a)([3.0, 4.0])
    later = functional(sine(np.sum(square * a), "scalar")[0], a)
    assert_allclose(later.derivative(), np.cos(91) * np.array([27, 48]))


def test_a_control_made_after_a_write_is_refused():
    a = tk.array([1.0, 2.0])
    a[0] = 5.0
    with pytest.raises(tk.TapeError, match=r"control first.*copy\(\)"):
        functional(np.sum(a * a), a)


def test_results_are_fresh_plain_values_that_no_later_call_changes():
    a, s = tk.array([1.0, 2.0]), tk.array(3.0)
    f = functional([a + 0, s * 2], a, s)
    point = [np.array([5.0, 6.0]), 7]
    results = [*f(point), *f.derivative(point), *f.tlm(point), *f.hessian(point)]
    assert [type(result) for result in results] == [np.ndarray, float] * 4
    for result in [*results[::2], point[0]]:
        result[:] = -1
    assert_array_equal(f.controls[0].tape_value().value, [5, 6])
    kept = f.derivative()[0]
    f([[0, 0], 0]), f.derivative([[2, 2], 1])
    assert_array_equal(kept, [1, 1])


def test_results_of_other_types_are_what_pyadjoint_returns():
    x, v = tk.AdjFloat(1.0), Vector([1.0, 2.0])
    f = functional([x * x, sine(v, "vector")[0]], x, v)
    point = [2.0, Vector([3.0, 4.0])]
    for results in f(point), f.derivative(point), f.tlm(point), f.hessian(point):
        assert list(map(type, results)) == [tk.AdjFloat, Vector]
    assert_array_equal(point[1].values, [3, 4])


def test_scalars_are_immutable():
    a, s = tk.array([1.0, 2.0]), tk.array(0.5)
    for value in np.sum(a), a[0], s, s * 2:
        alias, before = value, value.value.copy()
        value += 1
        assert (alias.value, value.value) == (before, before + 1)
    assert_array_equal(a.value, [1, 2])


def test_array_copies_its_input_and_value_is_a_read_only_snapshot():
    source = np.array([1.0, 2.0])
    a = tk.array(source, name="a")
    source[0], value = 9, a.value
    a[1] = 9
    assert_array_equal(value, [1, 2])
    assert not value.flags.writeable


def test_stop_gradient_is_replayed_but_not_differentiated():
    a = tk.array([1.0, 2.0])
    f = functional(np.sum(a * tk.stop_gradient(a)), a)
    assert f([3.0, 4.0]) == approx(25)
    assert_allclose([f.derivative(), f.hessian([1.0, 1.0])], [[3, 4], [0, 0]])


def test_the_hessians_weights_default_to_those_of_this_functionals_last_derivative():
    a = tk.array([1.0, 2.0])
    cube, direction = a**3, np.ones(2)
    f, other = functional(cube, a), functional(cube, a)
    weights = np.array([2.0, 0.0])
    f.derivative(weights)
    weights[:] = 100
    other.derivative([5.0, 5.0])
    assert_allclose(f.hessian(direction), [12, 0])
    assert_allclose(f.hessian(direction, adj_input=[0, 1]), [0, 12])
    assert_allclose(f.hessian(direction, hessian_input=[0, 1]), [12, 12])
    assert_allclose(f.hessian(None, evaluate_tlm=False), [12, 0])


def test_jacobians_have_the_shapes_of_outputs_and_controls():
    a, s = tk.array(np.arange(6.0).reshape(2, 3)), tk.array(2.0)
    f = functional([a.T * s, np.sum(a)], a, s)
    (by_a, by_s), (total_by_a, total_by_s) = f.jacobian()
    assert_array_equal(by_a, 2 * np.eye(6).reshape(2, 3, 2, 3).transpose(1, 0, 2, 3))
    assert_array_equal(by_s, a.value.T)
    assert_array_equal(total_by_a, np.ones((2, 3)))
    assert total_by_s == 0 and isinstance(total_by_s, float)
    sparse = f.jacobian(sparse=True)
    assert isinstance(sparse[0][0], scipy.sparse.csr_array)
    assert [[part.shape for part in row] for row in sparse] == [[(6, 6), (6, 1)], [(1, 6), (1, 1)]]
    assert_array_equal(sparse[0][0].toarray(), by_a.reshape(6, 6))


@pytest.mark.parametrize(
    "point",
    [
        [3, 4],
        (3.0, 4.0),
        np.float32([3, 4]),
        np.arange(3, 5),
        np.array([4.0, 0, 3])[::-2],
        [[3, 4]],
    ],
)
def test_a_point_may_come_in_any_form(point):
    a = tk.array([1, 2])
    f = functional(np.sum(a * a), a)
    assert (f(point), f.tlm(point), f(tk.array([3, 4]))) == (25, 50, 25)


def test_the_control_itself_can_be_the_output():
    a = tk.array([1.0, 2.0])
    f = functional(a, a)
    assert_array_equal([f([3, 4]), f.tlm([5, 6]), f.derivative([7, 8])], [[3, 4], [5, 6], [7, 8]])
    assert_array_equal(f.jacobian(), np.eye(2))


def test_a_functional_finds_its_tape_and_keeps_it_alive():
    def build():
        with tk.push_tape():
            x = tk.AdjFloat(2.0)
            return x * x * x, x

    output, x = build()
    gc.collect()
    assert functional(output, x)(3.0) == approx(27)


@scalars
def test_tapes_share_leaves(scalar):
    x = scalar(2.0)
    square = x * x
    first = functional(square, x)
    with tk.push_tape():
        product = square * x
        by_square = functional(product, square)
        with pytest.raises(tk.TapeError, match="no derivative crosses"):
            functional(product, x)
    assert (by_square(5.0), by_square.derivative()) == approx((10, 2))
    assert first.derivative() == approx(4)
    assert (first(3.0), by_square.derivative()) == approx((9, 3))


def test_the_one_call_forms_work_at_the_current_point():
    a = tk.array([1.0, 2.0])
    J, control = np.sum(a**3), tk.Control(a)
    control.update(np.array([2.0, 3.0]))
    assert_allclose(tk.compute_hessian(J, control, [1, 0]), [12, 0])
    assert_allclose(tk.compute_gradient(J, control), [12, 27])
    assert_allclose(tk.compute_jacobian(J, [control]), [[12, 27]])
    assert_allclose(tk.compute_derivative(J, control, adj_value=2), [24, 54])
    assert tk.compute_tlm(J, control, [0, 1]) == approx(27)
    assert_allclose(tk.compute_hessian(J, control, None, evaluate_tlm=False), [0, 36])


@pytest.mark.parametrize("make", [np.array, tk.array, list])
def test_taylor_test_gives_the_rates_and_stays_at_its_point(make):
    a = tk.array([1.0, 2.0])
    f, point, h = functional(np.sum(np.exp(a)), a), make([0.5, 0.2]), make([1.0, 2.0])
    assert tk.taylor_test(f, point, h) == approx(2, abs=0.05)
    assert_allclose(f.derivative(), np.exp([0.5, 0.2]))
    assert tk.taylor_test(f, point, h, Hm=f.hessian(h) @ [1, 2]) == approx(3, abs=0.05)
    assert tk.taylor_test(f, point, h, dJdm=0) == approx(1, abs=0.05)


def test_taylor_test_takes_floats_and_mixed_lists():
    x, s, v = tk.AdjFloat(1.0), tk.array(1.0), Vector([1.0])
    f = functional(np.exp(x) * s * sine(v)[0], x, s, v)
    assert tk.taylor_test(f, [0.5, 2, Vector([0.3])], [1, 1, Vector([1])]) == approx(2, abs=0.05)


class Inner(tk.Block):
    """Has a tape of its own, and sweeps it inside each sweep."""

    def __init__(self):
        super().__init__()
        with tk.push_tape():
            z = tk.array(0.0)
            self.f = functional(np.exp(z) * sine(z, "scalar")[0], z)

    def recompute_component(self, inputs, block_variable, idx, prepared):
        return self.f(inputs[0])

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        self.f(inputs[0])
        return self.f.derivative(adj_inputs[0])

    def evaluate_tlm_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        self.f(inputs[0])
        return self.f.tlm(tlm_inputs[0])

    def evaluate_hessian_component(self, inputs, hessian_inputs, adj_inputs, variable, *rest):
        return self.f.hessian(variable.tlm_value, hessian_inputs[0], adj_input=adj_inputs[0])


@scalars
def test_a_block_may_sweep_its_own_tape_inside_a_sweep(scalar):
    x, block = scalar(1.0), Inner()
    (y,) = add_to_tape(block, [2 * x], [scalar(block.f(2.0))])
    f = functional(3 * y, x)
    sin, cos, exp = np.sin(0.6), np.cos(0.6), np.exp(0.6)
    assert f(0.3) == approx(3 * exp * sin)
    assert [f.derivative(), f.tlm(1.0), f.jacobian()] == approx([6 * exp * (sin + cos)] * 3)
    assert f.hessian(1.0) == approx(24 * exp * cos)


def test_a_block_with_a_control_among_its_outputs_still_replays_the_others():
    x = tk.AdjFloat(1.0)
    block = Layer([[np.eye(1)], [2 * np.eye(1)]], ["float", "float"])
    once, twice = add_to_tape(block, [x], [tk.AdjFloat(np.sin(1)), tk.AdjFloat(np.sin(2))])
    f = functional(once * twice, x, once)
    assert f([0.2, 5.0]) == approx(5 * np.sin(0.4))
    assert f.derivative() == approx([10 * np.cos(0.4), np.sin(0.4)])


def test_components_and_weights_may_be_numpys():
    with tk.push_tape():
        x, y = tk.array(2.0), tk.array(3.0)
        outputs = [x * y, x + y]
    f = tk.ReducedFunctional(outputs, [tk.Control(x), tk.Control(y)], np.array([0]))
    assert f.derivative(np.int64(2)) == [8, 0]
    assert_allclose(f.hessian_operator() @ np.ones(2), [0, 0])


def test_a_solve_whose_operands_have_no_tangent_still_passes_its_share_back():
    with tk.push_tape():
        b, c = tk.array([1.0, 2.0]), tk.array([3.0, 5.0])
        J = c @ np.linalg.solve(np.diag(b), np.ones(2))
    f = tk.ReducedFunctional(J, [tk.Control(b), tk.Control(c)])
    assert_allclose(f.hessian([None, [1.0, 1.0]]), [[-1, -1 / 4], [0, 0]])

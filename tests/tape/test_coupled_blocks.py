"""Foreign blocks that read their own outputs, as coupled solves do, and needless replays."""

import numpy as np
import pyadjoint
import pytest
from numpy.testing import assert_allclose
from own_types import add_to_tape, derivative_for, make, plain, sine
from pyadjoint import AdjFloat, Control
from pytest import approx

import tapekit as tk


def number(value):
    return 0.0 if value is None else float(np.ravel(plain(value))[0])


class Hyperbola(pyadjoint.Block):
    """(sinh x, cosh x). Each derivative is written in the other output, or in its tangent."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def others(self, name):
        return np.array([number(getattr(v, name)) for v in self.get_outputs()[::-1]])

    def recompute_component(self, inputs, block_variable, idx, prepared):
        return make(self.kind, [(np.sinh, np.cosh)[idx](number(inputs[0]))])

    def evaluate_tlm_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        slopes = self.others("saved_output")
        if idx == 1:  # From sinh' / cosh, which is the direction.
            return derivative_for(
                block_variable, [slopes[1] * self.others("tlm_value")[1] / slopes[0]]
            )
        return derivative_for(block_variable, [slopes[0] * number(tlm_inputs[0])])

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        total = self.others("saved_output") @ list(map(number, adj_inputs))
        return derivative_for(block_variable, [total])

    def evaluate_hessian_component(self, inputs, second, first, variable, idx, *rest):
        total = self.others("saved_output") @ list(map(number, second))
        return derivative_for(
            variable, [total + self.others("tlm_value") @ list(map(number, first))]
        )


def hyperbola(x, kind="float"):
    outputs = [make(kind, [function(number(x))]) for function in (np.sinh, np.cosh)]
    return add_to_tape(Hyperbola(kind), [x], outputs)


@pytest.fixture(params=[tk.Tape, pyadjoint.Tape])
def tape(request):
    pyadjoint.set_working_tape(tape := request.param())
    pyadjoint.continue_annotation()
    return tape


@pytest.mark.parametrize("functional", [tk.ReducedFunctional, pyadjoint.ReducedFunctional])
@pytest.mark.parametrize("kind", ["float", "scalar", "vector"])
@pytest.mark.parametrize("read", [0, 1])
def test_an_unread_output_has_its_tangent(tape, functional, kind, read):
    x = AdjFloat(0.0)
    f = functional(sine(hyperbola(x, kind)[read])[0], Control(x))
    for point in 0.0, 0.7:
        y, slope = np.roll([np.sinh(point), np.cosh(point)], read)
        assert float(f(AdjFloat(point))) == approx(np.sin(y))
        assert float(f.derivative()) == approx(np.cos(y) * slope)
        assert float(f.tlm(AdjFloat(1.0))) == approx(np.cos(y) * slope)
        assert float(f.hessian(AdjFloat(1.0))) == approx(np.cos(y) * y - np.sin(y) * slope**2)


@pytest.mark.parametrize("way", ["plain", "checkpointed", "compiled"])
@pytest.mark.parametrize("kind", ["scalar", "array"])
def test_unread_outputs_in_a_time_loop(way, kind):
    def model(u, steps, cosh):
        for _ in steps(range(8)):
            u = 0.4 * cosh(u) * np.exp(-u)
        return np.sum(u)

    def gradient(point):
        return model(point + 1e-30j, iter, np.cosh).imag / 1e-30

    with tk.push_tape() as tape:
        if way == "checkpointed":
            from checkpoint_schedules import Revolve

            tape.enable_checkpointing(Revolve(8, 2))
        x = tk.array(0.0)
        J = model(x, tape.timestepper, lambda u: hyperbola(u, kind)[1])
        f = tk.ReducedFunctional(J, Control(x))
    if way == "compiled":
        f.compile()
    f(0.3)
    assert_allclose([f.derivative(), f.tlm(1.0), f.jacobian()], gradient(0.3))
    assert_allclose(f.jacobian(sparse=True).toarray(), gradient(0.3))
    assert_allclose(f.hessian(1.0), (gradient(0.30001) - gradient(0.29999)) / 2e-5, rtol=1e-6)


@pytest.mark.parametrize("kind", ["float", "scalar"])
def test_a_block_sees_its_own_output_where_that_is_a_control_too(kind):
    with tk.push_tape():
        x = make(kind, [0.5])
        s, c = hyperbola(x, kind)
        f = tk.ReducedFunctional(s * c, [Control(x), Control(c)])
    assert f.hessian([1.0, 0.0]) == approx([np.sinh(0.5) * np.cosh(0.5), np.cosh(0.5)])
    assert f([0.7, 3.0]) == approx(3 * np.sinh(0.7))
    assert f.derivative() == approx([3 * np.cosh(0.7), np.sinh(0.7)])
    assert f.tlm([1.0, 2.0]) == approx(3 * np.cosh(0.7) + 2 * np.sinh(0.7))
    assert f.hessian([1.0, 2.0]) == approx([3 * np.sinh(0.7) + 2 * np.cosh(0.7), np.cosh(0.7)])


@pytest.mark.parametrize("kind", ["float", "vector", "array"])
@pytest.mark.parametrize("listed", [False, True])
def test_the_first_derivative_replays_nothing(tape, kind, listed):
    x = make(kind, [0.5])
    y, first = sine(x, kind)
    J, second = sine(y)
    given = tk.Tape(tape.get_blocks()) if listed else None
    gradient = tk.compute_gradient(J, Control(x), given, 2.0)
    assert number(gradient) == approx(2 * np.cos(np.sin(0.5)) * np.cos(0.5))
    assert first.calls == second.calls == ["adjoint"]


@pytest.mark.parametrize("kind", ["float", "vector"])
@pytest.mark.parametrize("moved_by", ["update", "replay"])
def test_a_point_that_moved_before_tapekit_saw_the_tape(tape, kind, moved_by):
    x = make(kind, [0.5])
    y, _ = sine(x, kind)
    if moved_by == "update":
        Control(x).update(make(kind, [0.9]))
    else:
        pyadjoint.ReducedFunctional(y, Control(x))(make(kind, [0.9]))
    J, _ = sine(y)
    assert number(tk.compute_gradient(J, Control(x))) == approx(np.cos(np.sin(0.9)) * np.cos(0.9))


class Scaled(pyadjoint.Block):
    """`scale(x)`, where only x is declared."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def recompute_component(self, inputs, block_variable, idx, prepared):
        return self.scale(inputs[0])

    def evaluate_adj_component(self, inputs, adj_inputs, *rest):
        return self.scale(adj_inputs[0])

    def evaluate_tlm_component(self, inputs, tlm_inputs, *rest):
        return self.scale(tlm_inputs[0])


def scaled(scale, use):
    with tk.push_tape():
        x, k = tk.array([1.0, 2.0]), tk.array([3.0, 4.0])
        factor = use(k)
        with tk.stop_annotating():
            y = tk.array(scale(factor, x))
        add_to_tape(Scaled(lambda v: scale(factor, v)), [x], [y])
        return np.sum(y), Control(x), Control(k)


@pytest.mark.parametrize("use", [lambda k: k, lambda k: np.sqrt(k * k), lambda k: k[::-1][::-1]])
@pytest.mark.parametrize(
    "scale",
    [
        lambda k, v: k * v,
        lambda k, v: np.asarray(k) * v,
        lambda k, v: np.array([float(k[0]), float(k[1])]) * v,
        lambda k, v: np.diag(k) @ v,
    ],
)
def test_an_undeclared_input_is_refused_once_it_varies(scale, use):
    J, x, k = scaled(scale, use)
    alone, both = tk.ReducedFunctional(J, x), tk.ReducedFunctional(J, [x, k])
    assert (alone([2.0, 1.0]), list(alone.derivative())) == (10, [3, 4])
    ones = [np.ones(2)] * 2
    for sweep in both.derivative, both.jacobian, lambda: both.tlm(ones), lambda: both(ones):
        with pytest.raises(tk.TapeError, match=r"Scaled computes with .* add_dependency"):
            sweep()


def test_an_undeclared_value_is_a_constant():
    J, x, k = scaled(lambda k, v: k.value * v, lambda k: k)
    assert_allclose(tk.compute_gradient(J, [x, k]), [[3, 4], [0, 0]])

"""Sub-tapes as CRIKit spells them: sweeps by position, `TapeBlock(tape)`, a block as a tape."""

import gc
from contextlib import contextmanager

import numpy as np
import pyadjoint
import pytest
from numpy.testing import assert_allclose
from own_types import make, plain, sine
from pyadjoint import AdjFloat, Control
from pytest import approx

import tapekit as tk
import tapekit.numpy

TAPES = [tk.Tape, pyadjoint.Tape]


@contextmanager
def recording(kind):
    with pyadjoint.set_working_tape(tape := kind()), pyadjoint.stop_annotating():
        pyadjoint.continue_annotation()
        yield tape


@contextmanager
def wrapped(kind=tk.Tape, name=None):
    with recording(kind) as inner:
        yield inner
    pyadjoint.get_working_tape().add_block(tk.TapeBlock(inner, name))


@pytest.fixture(params=["tape", "block"])
def product(request):
    """z = a² b beside w = 5 b, at a = 2 and b = 3."""
    with tk.push_tape() as tape, tk.record_tape_block() as block:
        a, b = AdjFloat(2.0), tk.array(3.0)
        z, w = tk.array(a * a) * b, 5 * b
    variables = [value.block_variable for value in (a, b, z, w)]
    return tape if request.param == "tape" else block, *variables


def test_inputs_and_outputs_by_position(product):
    tape, a, b, z, w = product
    a.tlm_value = b.tlm_value = z.adj_value = w.adj_value = 1.0
    tape.evaluate_tlm([a])
    assert (z.tlm_value, w.tlm_value) == (12, None)
    tape.evaluate_tlm(None, [w], False)
    assert (z.tlm_value, w.tlm_value) == (None, 5)
    tape.evaluate_adj([b], [z], True)
    assert (a.adj_value, b.adj_value) == (None, 4)
    tape.evaluate_adj(None, outputs=w)
    assert b.adj_value == 5
    tape.evaluate_hessian([a, b], z)
    assert (a.hessian_value, b.hessian_value) == (10, 4)
    tape.evaluate_tlm_matrix([a, b], [z])
    assert z.tlm_matrix == [12, 4]
    a.checkpoint = 1.0
    tape.recompute([a], [z])
    assert z.saved_output.value == 3


def test_pyadjoints_arguments_by_position(product):
    tape, a, b, z, _ = product
    z.adj_value = a.tlm_value = 1.0
    with tape.marked_control_dependents([b]):
        tape.evaluate_adj(0, True)
    assert (a.adj_value, b.adj_value) == (None, 4)
    tape.evaluate_tlm(False)
    assert z.tlm_value == 12
    with pytest.raises(tk.TapeError, match="Expected a taped value"):
        tape.evaluate_tlm(1.0)


def model(x, part):
    """The parts read the outer tape and each other, and write into what was there before."""
    u = np.exp(x) + 1
    with part():
        v = u[::-1] * x
        with part():
            v[1:] += np.linalg.solve(np.diag(u), v)[:2]
    s = np.sum(v)
    with part():
        u *= np.sin(v) * s
    return u[:2] * v[0] + x[1:]


@pytest.mark.parametrize("outer", TAPES)
@pytest.mark.parametrize("inner", TAPES)
def test_wrapped_tapes_change_no_sweep(outer, inner):
    point, along, weights = np.array([0.3, -0.2, 0.5]), np.array([1.0, 2, -1]), np.array([1.0, 3])
    with recording(outer):
        x = tk.array(np.zeros(3))
        f = tk.ReducedFunctional(model(x, lambda: wrapped(inner)), Control(x))
    gc.collect()

    def unrecorded(x):
        return model(x, pyadjoint.stop_annotating)

    def jacobian(x):
        return np.transpose([unrecorded(x + 1e-30j * e).imag / 1e-30 for e in np.eye(3)])

    assert_allclose(f.jacobian(), jacobian(np.zeros(3)), atol=1e-12)
    assert_allclose(f(point), unrecorded(point))
    assert_allclose(f.jacobian(sparse=True).toarray(), jacobian(point))
    assert_allclose(f.tlm(along), jacobian(point) @ along)
    assert_allclose(f.derivative(weights), weights @ jacobian(point))
    change = (jacobian(point + 1e-6 * along) - jacobian(point - 1e-6 * along)) / 2e-6
    assert_allclose(f.hessian(along), weights @ change, rtol=1e-6)


@pytest.mark.parametrize("functional", [tk.ReducedFunctional, pyadjoint.ReducedFunctional])
@pytest.mark.parametrize("outer", TAPES)
@pytest.mark.parametrize("inner", TAPES)
def test_a_wrapped_tape_of_floats_and_foreign_blocks(functional, outer, inner):
    with recording(outer):
        x = AdjFloat(0.5)
        square = x * x
        with wrapped(inner):
            y = sine(square)[0] * 2
        f = functional(y + x, Control(x))
        assert f.derivative() == approx(2 * np.cos(0.25) + 1)
        assert f(AdjFloat(1.0)) == approx(2 * np.sin(1) + 1)
        assert f.derivative() == approx(4 * np.cos(1) + 1)
        assert f.hessian(AdjFloat(1.0)) == approx(4 * np.cos(1) - 8 * np.sin(1))


def test_a_wrapped_tape_is_a_sub_tape_with_its_scopes_controls_and_branches():
    with tk.push_tape() as outer, outer.name_scope("model"):
        x = tk.array(2.0)
        with wrapped(name="cube") as inner, inner.name_scope("powers"):
            square = x * x if x > 0 else -x
            y = square * x
        J = y + x
    assert outer.get_blocks()[0].tape is inner
    assert tk.compute_gradient(J, Control(square)) == 2
    assert tk.compute_gradient(y, Control(x), tape=inner) == 12
    with pytest.raises(tk.TapeError, match="model/cube/powers"):
        tk.ReducedFunctional(J, Control(x))(-1.0)


def test_wrapped_time_steps_under_checkpointing():
    with tk.push_tape() as outer:
        outer.enable_checkpointing(memory=2000)
        u = x = tk.array(np.full(20, 0.5))
        for _ in outer.timestepper(range(12)):
            with wrapped():
                u = np.sin(u) * x
        f = tk.ReducedFunctional(np.sum(u), Control(x))
    for point in 0.5, 0.9:
        z = point + 1e-30j
        for _ in range(12):
            z = np.sin(z) * (point + 1e-30j)
        assert f(np.full(20, point)) == approx(20 * z.real)
        assert_allclose(f.derivative(), z.imag / 1e-30)


def test_tapes_that_cannot_become_blocks():
    with tk.push_tape() as outer:
        x = tk.array(2.0)
        with tk.push_tape() as inner:
            y = x**3
        y + x
        with pytest.raises(tk.TapeError, match="Add the block before you use"):
            outer.add_block(tk.TapeBlock(inner))
        with pytest.raises(tk.TapeError, match="block of itself"):
            outer.add_block(tk.TapeBlock(outer))
        with pytest.raises(tk.TapeError, match="name="):
            tk.TapeBlock("cube")
        with pytest.raises(tk.TapeError, match="on the outer tape"), wrapped() as inner:
            inner.enable_checkpointing(memory="1 MB")


@pytest.mark.parametrize("functional", [tk.ReducedFunctional, pyadjoint.ReducedFunctional])
@pytest.mark.parametrize("outer", TAPES)
def test_what_record_tape_block_yields_is_a_tape(functional, outer):
    with recording(outer):
        a = AdjFloat(1.0)
        x = a + 1
        with tk.record_tape_block(name="inner") as inner:
            square = x * x
            assert len(inner.get_blocks()) == 1
            early = functional(square, Control(x), tape=inner)
            y, _ = sine(square)
    f = functional(y, Control(x), tape=inner)
    assert (inner.name, len(inner.get_blocks()), early.derivative()) == ("inner", 2, 4)
    assert inner.find_absolute_dependencies_outputs()[0] == {x.block_variable}
    assert f(AdjFloat(3.0)) == approx(np.sin(9))
    assert f.derivative() == approx(6 * np.cos(9))
    assert f.hessian(AdjFloat(1.0)) == approx(2 * np.cos(9) - 36 * np.sin(9))
    assert "multiply" in inner.summary()


@pytest.mark.parametrize("kind", ["float", "scalar", "vector"])
def test_a_functional_of_the_inner_tape_outlives_the_wrapping(kind):
    with tk.push_tape():
        x = make(kind, [0.5])
        with wrapped():
            y, _ = sine(x)
            inner = tk.ReducedFunctional(y, Control(x))
            inner(make(kind, [0.9]))
        outer = tk.ReducedFunctional(y * y, Control(x))
    assert plain(outer.derivative()) == approx(np.sin(1))
    assert inner(make(kind, [0.2])) == approx(np.sin(0.2))
    assert plain(inner.derivative()) == approx(np.cos(0.2))
    assert plain(outer.derivative()) == approx(np.sin(0.4))


def test_what_misleads_on_the_inner_tape_is_refused_on_the_outer():
    x = tk.array([1.0, 2.0])
    early = x * x
    with tk.push_tape():
        with wrapped():
            y = np.sum(early * x)
        with pytest.raises(tk.TapeError, match="before recording started"):
            tk.ReducedFunctional(2 * y, Control(x))
        buffer = tapekit.numpy.ones(2)
        with wrapped():
            y = np.sum(buffer * x)
        with pytest.raises(tk.TapeError, match="was used as a constant"):
            tk.ReducedFunctional(2 * y, Control(buffer))


@pytest.mark.parametrize("order", [1, -1])
def test_kinks_of_one_quantity_on_both_tapes(order):
    first, second = [lambda x: np.maximum(x, 0), lambda x: np.log1p(np.exp(-abs(x)))][::order]
    with tk.push_tape():
        x = tk.array(0.0)
        y = first(x)
        with wrapped():
            softplus = y + second(x)
    assert tk.compute_gradient(softplus, Control(x)) == 0.5

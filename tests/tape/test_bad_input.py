"""Each mistake raises at once, names its cause and remedy, and leaves the tape usable."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from own_types import Layer, MatrixLayer, Vector, add_to_tape, sine
from pyadjoint.placeholder import Placeholder
from pytest import approx

import tapekit as tk


@pytest.fixture(autouse=True)
def tape():
    with tk.push_tape() as tape:
        yield tape


@pytest.mark.parametrize("call", ["__call__", "tlm", "hessian"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([np.zeros(2), np.zeros(3)], r"'speed' has shape \(3,\).*\(\)"),
        ([np.zeros((2, 1)), 1.0], r"'depth' has shape \(2, 1\).*\(2,\)"),
        ([0.0, 1.0], r"'depth' has shape \(\)"),
        ([np.zeros(2)], "list of 2.*got 1"),
        ([np.zeros(2), 1.0, 1.0], "list of 2.*got 3"),
        (np.zeros(3), "list of 2"),
        ([np.zeros(2), "1"], "real numbers"),
        ([np.zeros(2), 1j], "real numbers"),
        ([[1, [2, 3]], 1.0], "not an array"),
        (None, "list of 2|None"),
    ],
)
def test_a_bad_point_or_direction_changes_nothing(call, bad, message):
    a, s = tk.array([1.0, 2.0], name="depth"), tk.array(3.0, name="speed")
    f = tk.ReducedFunctional(np.sum(a * a) * s, [tk.Control(a), tk.Control(s)])
    with pytest.raises(tk.TapeError, match=message):
        getattr(f, call)(bad)
    assert_allclose(np.hstack(f.derivative()), [6, 12, 5])


@pytest.mark.parametrize(
    ("call", "bad", "message"),
    [
        *((call, Vector([1, 2, 3]), "3 entries.*2") for call in ("__call__", "tlm", "hessian")),
        *(("__call__", bad, "needs a value of that type") for bad in ("text", np.zeros(2), 1.0)),
    ],
)
def test_a_bad_value_for_a_foreign_control_changes_nothing(call, bad, message):
    v = Vector([1.0, 2.0])
    f = tk.ReducedFunctional(sine(v, "vector")[0], tk.Control(v))
    with pytest.raises(tk.TapeError, match=message):
        getattr(f, call)(bad)
    assert_allclose(f.tlm(Vector([1.0, 1.0])).values, np.cos([1, 2]))


def test_weights_of_the_wrong_shape():
    a = tk.array([1.0, 2.0])
    with pytest.raises(tk.TapeError, match=r"weight.*shape \(3,\)"):
        tk.ReducedFunctional(a * a, tk.Control(a)).derivative(np.ones(3))


@pytest.mark.parametrize("scalar", [tk.AdjFloat, tk.array])
@pytest.mark.parametrize("inner", [False, True])
def test_a_control_that_reaches_the_output_only_through_another_tape(scalar, inner):
    x = scalar(2.0) * 2 if inner else scalar(2.0)
    y = x * x
    with tk.push_tape():
        z = y + 1
        with tk.push_tape():
            w = z * z
    for output in z, w:
        with pytest.raises(tk.TapeError, match=r"another tape.*record_tape_block"):
            tk.ReducedFunctional(output, tk.Control(x))
    assert tk.compute_gradient(w, tk.Control(z)) == 2 * (17 if inner else 5)


@pytest.mark.parametrize("scalar", [tk.AdjFloat, tk.array])
def test_an_output_computed_while_recording_was_off(scalar):
    x = scalar(2.0)
    y = x * x
    with tk.stop_annotating():
        z = y * y
    with pytest.raises(tk.TapeError, match=r"recording was off.*push_tape"):
        tk.ReducedFunctional(z, tk.Control(x))


def test_arguments_that_make_no_functional():
    x = tk.array(2.0)
    y, control = x * x, tk.Control(x)
    for output, controls, options, message in [
        (4.0, control, {}, "plain float"),
        (y, x, {}, r"tapekit\.Control\(x\)"),
        (y, [], {}, "at least one"),
        (y, [control, tk.Control(x)], {}, "twice"),
        (y, control, {"tape": tk.Tape()}, "Leave out tape="),
        (y, control, {"derivative_components": [1]}, "below 1"),
    ]:
        with pytest.raises(tk.TapeError, match=message):
            tk.ReducedFunctional(output, controls, **options)


@pytest.mark.parametrize(
    ("missing", "call"),
    [
        ("recompute_component", lambda f: f(1.0)),
        ("evaluate_adj_component", lambda f: f.derivative()),
        ("evaluate_tlm_component", lambda f: f.tlm(1.0)),
        ("evaluate_tlm_component", lambda f: f.jacobian()),
        ("evaluate_hessian_component", lambda f: f.hessian(1.0)),
    ],
)
def test_a_block_without_the_method_that_a_sweep_needs(tape, missing, call):
    incomplete = type("Incomplete", (Layer,), {missing: getattr(tk.Block, missing)})
    x = tk.AdjFloat(1.0)
    square = x * x
    with tk.record_tape_block("model"), tape.name_scope("flux"):
        y, block = sine(square, block_type=incomplete)
    with pytest.raises(
        tk.TapeError, match=rf"(?s)Incomplete.*{missing}.*'model/flux/sine/"
    ) as caught:
        call(tk.ReducedFunctional(y, tk.Control(x)))
    assert isinstance(caught.value, NotImplementedError)
    (variable,) = block.get_dependencies()
    assert variable.adj_value is variable.tlm_value is None and not variable.is_control_dependent
    f = tk.ReducedFunctional(square, tk.Control(x), prune_replay=True)
    assert (f(3.0), f.hessian(1.0)) == approx((9, 2))


@pytest.mark.parametrize("rule", ["recompute", "evaluate_adj", "evaluate_tlm", "evaluate_hessian"])
def test_a_block_that_returns_the_wrong_shape(tape, rule):
    wrong = type("Wrong", (Layer,), {f"{rule}_component": lambda *_: np.ones(1)})
    a = tk.array([1.0, 2.0])
    with tape.name_scope("flux"):
        f = tk.ReducedFunctional(np.sum(sine(a, "array", wrong)[0]), tk.Control(a))
    with pytest.raises(tk.TapeError, match=r"(?s)shape \(1,\).*'Wrong' in scope 'flux/sine/"):
        f([1, 1]), f.hessian([1, 1])


def test_a_matrix_method_that_returns_the_wrong_shape():
    wrong = type("Wrong", (MatrixLayer,), {"evaluate_tlm_matrix_component": lambda *_: [np.eye(3)]})
    a = tk.array([1.0, 2.0])
    with pytest.raises(tk.TapeError, match=r"(?s)\(3, 3\).*\(2, 2\).*'Wrong'"):
        tk.compute_jacobian(sine(a, "array", wrong)[0], tk.Control(a))


def test_a_blocks_own_error_keeps_its_type_and_gains_its_place(tape):
    failing = type("Failing", (Layer,), {"recompute_component": lambda *_: {}["key"]})
    x = tk.AdjFloat(1.0)
    with tape.name_scope("flux"):
        f = tk.ReducedFunctional(sine(x, block_type=failing)[0], tk.Control(x))
    with pytest.raises(KeyError) as caught:
        f(2.0)
    assert "'Failing' in scope 'flux'" in caught.value.__notes__[0]


def test_a_dense_jacobian_too_large_for_memory(tape):
    a = tk.array(np.ones(1_000_000))
    f = tk.ReducedFunctional(2 * a, tk.Control(a))
    for dense in f.jacobian, lambda: tape.evaluate_tlm_matrix(inputs=a):
        with pytest.raises(tk.TapeError, match=r"GB.*sparse=True"):
            dense()
    assert f.jacobian(sparse=True).sum() == 2e6


def test_an_output_that_two_blocks_claim():
    x = tk.AdjFloat(1.0)
    y, _ = sine(x)
    block = Layer([[np.eye(1)]], ["float"])
    add_to_tape(block, [x], [])
    block.add_output(y.block_variable)
    with pytest.raises(tk.TapeError, match="create_block_variable"):
        tk.ReducedFunctional(y, tk.Control(x))
    assert tk.compute_gradient(y, tk.Control(x)) == approx(np.cos(1))


def test_a_sweep_between_things_that_are_not_taped(tape):
    with pytest.raises(tk.TapeError, match="Expected a taped value"):
        tape.evaluate_adj(outputs=np.ones(2))


def test_controls_and_outputs_that_cannot_serve():
    x, a = tk.array(2.0), tk.AdjFloat(1.0)
    z = x * 1j
    with pytest.raises(tk.TapeError, match="Outputs must be real"):
        tk.ReducedFunctional(z, tk.Control(x))
    with pytest.raises(tk.TapeError, match="Controls must be real"):
        tk.ReducedFunctional(abs(z), tk.Control(z))
    with pytest.raises(tk.TapeError, match="no Riesz map 'H1'"):
        tk.compute_gradient(x * x, tk.Control(x, riesz_map="H1"))
    placeholder = Placeholder(a)
    assert a.block_variable is placeholder
    with pytest.raises(tk.TapeError, match="Placeholder cannot be a control"):
        tk.ReducedFunctional(a * 2, tk.Control(a))


@pytest.mark.parametrize("callback", ["derivative_cb_pre", "derivative_cb_post"])
def test_a_callback_that_returns_nothing(callback):
    x = tk.array(2.0)
    f = tk.ReducedFunctional(x * x, tk.Control(x), **{callback: lambda *arguments: None})
    with pytest.raises(tk.TapeError, match=f"{callback} must return"):
        f.derivative()


def test_a_block_that_grows_after_it_was_read():
    x = tk.array(2.0)
    y, block = sine(x, "scalar")
    J = y * y
    block.add_dependency(tk.array(1.0))
    with pytest.raises(tk.TapeError, match="more inputs or outputs"):
        tk.compute_gradient(J, tk.Control(x))


def test_blocks_of_two_tapes_make_no_third(tape):
    np.sin(tk.array(1.0))
    with tk.push_tape() as other:
        np.sin(tk.array(2.0))
    with pytest.raises(tk.TapeError, match="different tapes"):
        tk.Tape(tape.get_blocks() + other.get_blocks())


def test_a_block_may_not_replay_the_tape_that_runs_it():
    class Restless(Layer):
        def prepare_evaluate_adj(self, *arguments):
            f(1.0)

    x = tk.array(2.0)
    f = tk.ReducedFunctional(sine(x, "scalar", Restless)[0], tk.Control(x))
    with pytest.raises(tk.TapeError, match="moved the point of the tape that is running it"):
        f.derivative()
    assert f.tlm(1.0) == approx(np.cos(2))

"""The tape itself: its contexts, its queries, and the sweeps that work on block variables."""

import gc
import subprocess
import sys

import numpy as np
import pyadjoint
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_types import Layer, MatrixLayer, Vector, add_to_tape, plain, sine
from pytest import approx

import tapekit as tk


@pytest.fixture
def tape():
    with tk.push_tape() as tape:
        yield tape


def variables(*values):
    return {value.block_variable for value in values}


def test_importing_changes_no_global_state_and_loads_no_client():
    check = (
        "import sys, pyadjoint, tapekit\n"
        "assert pyadjoint.get_working_tape() is None and not pyadjoint.annotate_tape()\n"
        "assert not {'firedrake', 'dolfinx', 'mpi4py', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_tape_holds_pyadjoints_own_classes(tape):
    np.sum(tk.array([1.0]) * tk.AdjFloat(2.0))
    assert isinstance(tape, pyadjoint.Tape)
    for block in tape.get_blocks():
        assert isinstance(block, pyadjoint.Block)
        for variable in block.get_dependencies() + block.get_outputs():
            assert isinstance(variable, pyadjoint.block_variable.BlockVariable)


@pytest.mark.parametrize("recording", [False, True])
def test_push_tape_restores_the_tape_and_the_flag_on_any_exit(tape, recording):
    (tk.continue_annotation if recording else tk.pause_annotation)()
    with pytest.raises(KeyError), tk.push_tape() as inner:
        assert tk.get_working_tape() is inner
        tk.array(1.0) * 2
        tk.pause_annotation()
        raise KeyError
    assert (tk.get_working_tape(), pyadjoint.annotate_tape()) == (tape, recording)
    assert (len(tape.get_blocks()), len(inner.get_blocks())) == (0, 1)


def test_a_sub_tape_is_one_block_and_flat_gives_the_leaves(tape):
    x, constant = tk.array(2.0), tk.array(3.0)
    with tk.record_tape_block(name="outer") as outer:
        y = x * constant
        with tk.record_tape_block() as inner:
            z = y * y
    w = z + 1
    assert isinstance(outer, tk.TapeBlock) and isinstance(outer.tape, tk.Tape)
    assert tape.get_blocks()[0] is outer and outer.tape.get_blocks()[1] is inner
    assert [len(t.get_blocks()) for t in (tape, outer.tape, inner.tape)] == [2, 2, 1]
    leaves = tape.get_blocks(flat=True)
    assert [block.get_outputs()[0] for block in leaves] == [v.block_variable for v in (y, z, w)]
    assert set(outer.get_dependencies()) == variables(x, constant)
    assert outer.tf_name == "outer"


def test_a_sub_tape_can_be_swept_and_differentiated_alone(tape):
    x = tk.AdjFloat(2.0)
    y = x * x
    with tk.record_tape_block() as block:
        z = y * y * y
    z.block_variable.adj_value = 1.0
    block.tape.evaluate_adj()
    assert (y.block_variable.adj_value, x.block_variable.adj_value) == (48, None)
    assert tk.ReducedFunctional(z, tk.Control(y), tape=block.tape)(2.0) == approx(8)


def test_a_sub_tape_records_nothing_while_recording_is_off(tape):
    with tk.stop_annotating(), tk.record_tape_block() as block:
        tk.array(1.0) * 2
    assert tape.get_blocks() == block.tape.get_blocks() == []


def test_scopes_and_sub_tapes_unwind_on_an_exception(tape):
    x = tk.array(2.0)
    with pytest.raises(KeyError), tape.name_scope("lost"), tk.record_tape_block("failed"):
        for _ in tape.timestepper(range(3)):
            y = x * x
            raise KeyError
    z, block = sine(y, block_type=type("Bare", (MatrixLayer,), {"evaluate_adj": fail}))
    assert tape.get_blocks()[1:] == [block]
    f = tk.ReducedFunctional(z, tk.Control(x))
    assert f(3.0) == approx(np.sin(9))
    with pytest.raises(tk.TapeError, match=r"in scope 'sine/layer/add_to_tape' \("):
        f.derivative()


def fail(*arguments, **options):
    raise NotImplementedError


def test_sub_tapes_nest_deeper_than_pythons_stack(tape):
    y = x = tk.array(1.0)
    contexts = [tk.record_tape_block() for _ in range(1500)]
    for context in contexts:
        context.__enter__()
        y = y + x
    for context in reversed(contexts):
        context.__exit__(None, None, None)
    assert (len(tape.get_blocks()), len(tape.get_blocks(flat=True))) == (1, 1500)
    assert tk.compute_gradient(y, tk.Control(x)) == 1501


@pytest.mark.parametrize("steps", [range, lambda n: iter(range(n)), lambda n: "abc", np.arange])
def test_timestepper_takes_any_iterable_and_sees_through_sub_tapes(tape, steps):
    y = tk.AdjFloat(1.0)
    with tk.record_tape_block():
        for _ in tape.timestepper(steps(3)):
            y = y * y + 1
    assert [len(step) for step in tape.timesteps] == [2, 2, 2]


def test_the_queries_find_what_lies_between(tape):
    a, b = tk.array(1.0), tk.AdjFloat(2.0)
    c = a * a
    with tk.record_tape_block():
        d = np.sin(b)
        e = np.exp(c)
    f = -a
    blocks = tape.get_blocks(flat=True)
    assert tape.find_relevant_dependencies(e) == (variables(a, c, e), [True, False, True, False])
    assert tape.find_relevant_outputs([tk.Control(c), b.block_variable]) == (
        variables(b, c, d, e),
        [False, True, True, False],
    )
    assert tape.find_relevant_nodes(a, [e, d]) == (variables(a, c, e), [blocks[0], blocks[2]])
    assert tape.find_relevant_nodes(c, e) == (variables(c, e), [blocks[2]])
    assert tape.find_relevant_nodes(outputs=d) == (variables(b, d), [blocks[1]])
    assert tape.find_relevant_nodes(inputs=b, outputs=f) == (set(), [])
    assert tape.find_relevant_nodes() == (variables(a, b, c, d, e, f), list(blocks))
    assert tape.find_absolute_dependencies_outputs() == (variables(a, b), variables(c, d, e, f))


def test_marked_nodes_sets_flags_for_a_while(tape):
    a = tk.array(1.0)
    b = a * a
    chain = [value.block_variable for value in (a, b, b + 1)]

    def flags():
        return [variable.is_control_dependent for variable in chain]

    with tape.marked_nodes(b, find_outputs=False):
        with pytest.raises(KeyError), tape.marked_nodes([b]):
            assert flags() == [False, True, True]
            raise KeyError
        assert flags() == [False, True, False]
    assert flags() == [False, False, False]


def test_adjoint_values_can_be_set_aside(tape):
    x = tk.array(2.0)
    square, cube = x * x, x**3
    square.block_variable.adj_value = 1.0
    tape.evaluate_adj()
    with tape.save_adj_values():
        assert x.block_variable.adj_value is None
        cube.block_variable.adj_value = 1.0
        tape.evaluate_adj()
        assert x.block_variable.adj_value == 12
    assert [v.block_variable.adj_value for v in (x, square, cube)] == [4, 1, None]


@pytest.mark.parametrize("form", [tk.Control, lambda x: x, lambda x: [x.block_variable]])
def test_each_sweep_runs_only_between_its_inputs_and_outputs(tape, form):
    x, y = tk.AdjFloat(1.0), tk.AdjFloat(2.0)
    (sin_x, on_path), (sin_y, before), (_, after) = sine(x), sine(y), sine(x)
    J = sin_x * sin_y
    between = {"inputs": form(x), "outputs": form(J)}
    tk.Control(x).update(tk.AdjFloat(0.5))
    J.block_variable.adj_value, x.block_variable.tlm_value = 1.0, 1.0
    for sweep in [
        "recompute",
        "evaluate_adj",
        "evaluate_tlm",
        "evaluate_tlm_matrix",
        "evaluate_hessian",
    ]:
        getattr(tape, sweep)(**between)
    slope = np.cos(0.5) * np.sin(2)
    assert [x.block_variable.adj_value, J.block_variable.tlm_value] == approx([slope, slope])
    assert J.block_variable.tlm_matrix == approx([slope])
    assert x.block_variable.hessian_value == approx(-np.sin(0.5) * np.sin(2))
    assert set(on_path.calls) == {"replay", "adjoint", "tangent", "hessian"}
    assert before.calls == after.calls == []
    assert len(tape.get_blocks()) == 4


def test_the_adjoint_sweep_stops_at_last_block(tape):
    x = tk.AdjFloat(2.0)
    y = x * x
    z = y * y
    z.block_variable.adj_value = 1.0
    tape.evaluate_adj(last_block=1)
    assert (y.block_variable.adj_value, x.block_variable.adj_value) == (8, None)


def test_tlm_matrices_are_lists_by_input_and_are_cleared_alone(tape):
    a, s = tk.array(np.ones((2, 3))), tk.array(2.0)
    rows, aside = np.sum(a, axis=1) * s, tk.array(1.0) * 2
    a.block_variable.tlm_value = np.ones((2, 3))
    tape.evaluate_tlm_matrix(inputs=[a, s])
    by_a, by_s = rows.block_variable.tlm_matrix
    assert_array_equal(by_a, 2 * np.eye(2)[:, :, None] * np.ones(3))
    assert_array_equal(by_s, [3, 3])
    assert aside.block_variable.tlm_matrix is None
    tape.reset_tlm_matrix_values()
    assert rows.block_variable.tlm_matrix is a.block_variable.tlm_matrix is None
    assert a.block_variable.tlm_value is not None


def test_tlm_matrices_can_be_seeded(tape):
    a, b = tk.array([1.0, 2.0]), tk.array([3.0, 4.0])
    product, seed = a * b, np.arange(6.0).reshape(2, 3)
    a.block_variable.tlm_matrix, b.block_variable.tlm_matrix = [seed, None], [None, np.ones(2)]
    tape.evaluate_tlm_matrix()
    assert_array_equal(product.block_variable.tlm_matrix[0], [[3], [4]] * seed)
    assert_array_equal(product.block_variable.tlm_matrix[1], [1, 2])


@pytest.mark.parametrize(("make", "kind"), [(tk.array, "array"), (Vector, "vector")])
def test_a_block_with_a_matrix_method_gives_its_jacobian_in_one_call(tape, make, kind):
    a = make([1.0, 2.0, 3.0])
    middle, whole = sine(a, kind, MatrixLayer)
    result, by_columns = sine(middle, kind)
    expected = np.diag(np.cos(np.sin(plain(a))) * np.cos(plain(a)))
    assert_allclose(tk.compute_jacobian(result, tk.Control(a)), expected)
    assert (whole.calls, by_columns.calls) == (["matrix"], ["tangent"] * 3)


def test_sweeps_can_be_repeated_without_a_reset(tape):
    a = tk.array([1.0, 2.0])
    J = np.sum(np.exp(a * a))
    J.block_variable.adj_value, a.block_variable.tlm_value = 1.0, np.array([1.0, 0.0])
    for point in np.array([[1.0, 2.0], [0.5, 0.1]]):
        tk.Control(a).update(point)
        tape.evaluate_tlm(), tape.evaluate_adj()
        assert_allclose(a.block_variable.adj_value, 2 * point * np.exp(point**2))
        assert J.block_variable.tlm_value == approx(a.block_variable.adj_value[0])


def test_a_cleared_tape_records_afresh(tape):
    x = tk.AdjFloat(2.0)
    y = x * x
    old = tk.ReducedFunctional(y, tk.Control(x))
    tape.clear_tape()
    assert tape.get_blocks() == []
    assert tk.ReducedFunctional(float(y) * x, tk.Control(x)).derivative() == approx(4)
    with pytest.raises(tk.TapeError, match="no derivative crosses"):
        tk.ReducedFunctional(y * x, tk.Control(x))
    with pytest.raises(tk.TapeError, match="cleared"):
        old(1.0)


def test_a_block_without_outputs_runs_in_each_replay(tape):
    seen = []

    class Logger(pyadjoint.Block):
        def recompute(self, markings=False):
            seen.append(plain(self.get_dependencies()[0].saved_output).tolist())

    a = tk.array([1.0, 2.0])
    add_to_tape(Logger(), [a + 1], [])
    f = tk.ReducedFunctional(np.sum(a * a), tk.Control(a))
    f([3.0, 4.0]), f.derivative(), tape.recompute()
    assert seen == [[4, 5], [4, 5]]


def test_a_block_may_overwrite_an_array_in_place(tape):
    a = tk.array([1.0, 2.0])
    b = a * a
    block = Layer([[np.eye(2)]], ["array"])
    block.add_dependency(b)
    tape.add_block(block)
    with tk.stop_annotating():
        b[:] = np.sin(b)
    block.add_output(b.create_block_variable())
    f = tk.ReducedFunctional(np.sum(b * b), tk.Control(a))
    assert_allclose(f.derivative(), np.sin([2, 8]) * [2, 4])
    assert f([0.5, 1.0]) == approx(np.sum(np.sin([0.25, 1]) ** 2))


def test_a_tape_can_be_built_from_the_blocks_of_one_of_pyadjoints():
    with tk.push_tape(), tk.set_working_tape(pyadjoint.Tape()) as theirs:
        x = tk.AdjFloat(2.0)
        J = sine(x * x)[0]
    pyadjoint.ReducedFunctional(J, tk.Control(x), tape=theirs)(0.5)
    f = tk.ReducedFunctional(J, tk.Control(x), tape=tk.Tape(theirs.get_blocks()))
    assert (f.derivative(), f(1.0)) == approx((np.cos(0.25), np.sin(1)))


def test_a_scope_opened_on_the_outer_tape_applies_inside_a_sub_tape(tape):
    x = tk.AdjFloat(1.0)
    with (
        tape.name_scope("model"),
        tk.record_tape_block("step") as step,
        step.tape.name_scope("left"),
        tape.name_scope("flux"),
    ):
        y, _ = sine(x, block_type=type("Bare", (Layer,), {"evaluate_adj": fail}))
    with pytest.raises(tk.TapeError, match="'model/step/left/flux'"):
        tk.compute_gradient(y, tk.Control(x))


def test_push_tape_gives_the_garbage_collector_its_settings_back():
    before = gc.get_threshold()
    with pytest.raises(ZeroDivisionError), tk.push_tape(), tk.push_tape():
        raise ZeroDivisionError
    assert gc.get_threshold() == before

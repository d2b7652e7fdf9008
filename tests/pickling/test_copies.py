"""What `pickle` and `deepcopy` keep of a functional, and what they refuse."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyadjoint
import pytest
import scipy.sparse
import scipy.special
import shots
import skfem
from checkpoint_schedules import MultistageCheckpointSchedule, SingleDiskStorageSchedule
from pyadjoint.placeholder import Placeholder
from skfem.helpers import dot, grad

import tapekit as tk
from tapekit import fem, solvers
from tapekit.errors import BranchError, CheckpointError, SolveError
from tapekit.ops.discrete import STOP_GRADIENT
from tapekit.pickling import versions
from tapekit.scipy import integrate, optimize, sparse
from tapekit.scipy.sparse import linalg

SIZE = 8
START, POINT, DIRECTION = np.random.default_rng(0).uniform(1, 2, (3, SIZE))
LAPLACE = scipy.sparse.diags_array(
    [-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIZE, SIZE), format="csc"
)


def unpickled(value):
    return pickle.loads(pickle.dumps(value))


def record(model, start, **options):
    with tk.push_tape():
        x = tk.array(start, name="x")
        return tk.ReducedFunctional(model(x), tk.Control(x), **options)


def operations(f):
    return [block.op for block in f.tape.get_blocks(flat=True)]


# Solves


def matrix(x):
    return (LAPLACE + sparse.diags_array(x)).tocsc()


def solved(solver):
    return lambda x: linalg.spsolve(matrix(x), np.ones(SIZE), solver=solver)


def preconditioned(x):
    factors = scipy.sparse.linalg.spilu(LAPLACE)
    M = scipy.sparse.linalg.LinearOperator(LAPLACE.shape, factors.solve)
    return linalg.cg(matrix(x), np.ones(SIZE), rtol=1e-13, M=M)[0]


def incompletely(x):
    full = scipy.sparse.csc_array(np.random.default_rng(1).normal(size=(SIZE, SIZE)))
    return linalg.spilu(full, drop_tol=0.05).solve(x**2)


def integrated(method):
    def model(x):
        options = {"method": method, "rtol": 1e-9, "atol": 1e-11}
        return integrate.solve_ivp(lambda t, y: -x * y**2, (0, 0.1), x, **options).y[:, -1]

    return model


def heated(x):
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, SIZE)), skfem.ElementLineP1())
    form = skfem.BilinearForm(lambda u, v, w: w.k * dot(grad(u), grad(v)) + u * v)
    return linalg.spsolve(fem.assemble(form, basis, k=x), DIRECTION)


SOLVES = {
    "direct": solved(None),
    "amg": solved(solvers.AMG(rtol=1e-12)),
    "own solver": solved(shots.Dense()),
    "constant factors": lambda x: linalg.splu(LAPLACE).solve(x**2),
    "incomplete factors": incompletely,
    "gmres": lambda x: linalg.gmres(matrix(x), np.ones(SIZE), rtol=1e-13)[0],
    "preconditioned": preconditioned,
    "newton": lambda x: tk.solve_nonlinear(lambda u: LAPLACE @ u + u**3 - x, np.ones(SIZE)),
    "brentq": lambda x: optimize.brentq(lambda u: u**3 - np.sum(x), 0, 5),
    "fsolve": lambda x: optimize.fsolve(lambda u: u**3 + u - x, np.ones(SIZE), xtol=1e-12),
    "eigsh": lambda x: linalg.eigsh(matrix(x), 2, sigma=0)[1] ** 2,
    "RK45": integrated("RK45"),
    "Radau": integrated("Radau"),
    "odeint": lambda x: integrate.odeint(lambda y, t: -x * y, x, [0, 0.1], rtol=1e-10, atol=1e-12),
    "finite elements": heated,
}


@pytest.mark.parametrize("name", SOLVES)
def test_a_solve_that_has_been_swept_gives_what_a_new_recording_does(name):
    def model(x):
        return np.sum(np.sin(SOLVES[name](x)))

    f, fresh = record(model, START), record(model, POINT)
    f.hessian(DIRECTION)
    g = unpickled(f)
    del f
    assert g(POINT) == pytest.approx(fresh.functional.value)
    assert g.derivative() == pytest.approx(fresh.derivative(), rel=1e-6, abs=1e-9)
    assert g.hessian(DIRECTION) == pytest.approx(fresh.hessian(DIRECTION), rel=1e-5, abs=1e-8)


def test_what_is_compared_by_identity_comes_back_as_itself():
    f = record(lambda x: scipy.special.erf(tk.stop_gradient(x)) * solved(None)(np.sin(x)), START)
    pairs = list(zip(operations(f), operations(unpickled(f)), strict=True))
    same = {a.name for a, b in pairs if a is b}
    assert {STOP_GRADIENT.name, "erf", "sin", "multiply"} <= same
    assert [a.pattern is b.pattern for a, b in pairs if a.name == "factorise"] == [True]


# The point, and the options


def test_a_copy_starts_at_the_point_and_then_goes_its_own_way(clone):
    f = record(lambda x: x**3, 2.0, scale=10)
    f(3.0)
    g = clone(f)
    assert (g.controls[0].tape_value().value, g.derivative(), g.hessian(1.0)) == (3, 270, 180)
    assert (g(1.0), f.derivative()) == (10, 270)
    assert (f(4.0), g.derivative(), clone(g).derivative()) == (640, 30, 30)
    g.controls[0].update(5.0)
    assert (g.derivative(), f.derivative()) == (750, 480)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_any_protocol_serves(protocol):
    assert pickle.loads(pickle.dumps(record(lambda x: x**3, 2.0), protocol))(3.0) == 27


def test_a_shallow_copy_shares_the_point():
    f = record(lambda x: x**3, 2.0)
    copy.copy(f)(3.0)
    assert f.derivative() == 27


def test_an_input_that_is_no_control_keeps_the_value_that_it_was_set_to(clone):
    with tk.push_tape():
        x, a = tk.array(2.0), tk.array(1.0)
        f = tk.ReducedFunctional(np.square(a) * x, tk.Control(x))
    tk.Control(a).update(3.0)
    g = clone(f)
    tk.Control(a).update(4.0)
    assert (g.derivative(), f.derivative()) == (9, 16)


def test_lists_components_and_remembered_weights_stay(clone):
    with tk.push_tape():
        x, y, unused = tk.array(2.0), tk.array(3.0), tk.array([1.0])
        controls = list(map(tk.Control, (x, y, unused)))
        f = tk.ReducedFunctional([x**2 * y, y], controls, derivative_components=[0])
    f.derivative([10.0, 0.0])
    f.tlm([1.0, 0.0, [0.0]])
    g = clone(f)
    assert g.hessian(None, evaluate_tlm=False)[0] == 60
    assert g([1.0, 5.0, [0.0]]) == [5, 5]
    assert g.derivative()[:2] == [10, 0]


def test_an_output_may_be_the_control(clone):
    x = tk.array(2.0)
    g = clone(tk.ReducedFunctional(x, tk.Control(x)))
    assert (g(3.0), g.derivative()) == (3, 1)


@pytest.mark.parametrize("tape", [tk.Tape, pyadjoint.Tape])
def test_blocks_on_floats(clone, tape):
    with tk.set_working_tape(tape()):
        tk.continue_annotation()
        x = tk.AdjFloat(2.0)
        f = tk.ReducedFunctional(1 / x + np.sin(x) * 3 ** (x - 1), tk.Control(x))
        tk.pause_annotation()
    f(0.5)
    g = clone(f)
    assert g.derivative() == pytest.approx(-4 + (np.cos(0.5) + np.sin(0.5) * np.log(3)) / 3**0.5)
    assert type(g(1.0)) is tk.AdjFloat
    assert g(1.0) == pytest.approx(1 + np.sin(1))


@pytest.mark.parametrize(("first", "slope"), [(None, 12), (2.0, 27), ("inner", 48)])
def test_a_control_inside_the_graph(clone, first, slope):
    with tk.push_tape():
        x = tk.array(1.0)
        y = x + 1
        J = y**3
    f = tk.ReducedFunctional(J, tk.Control(y))
    if first == "inner":
        f(4.0)
    elif first:
        tk.ReducedFunctional(J, tk.Control(x))(first)
    g = clone(f)
    assert (g.derivative(), g(1.0), g.derivative(), f.derivative()) == (slope, 1, 3, slope)


def test_a_copy_made_while_recording_leaves_no_trace(clone):
    f = record(lambda x: x**3, 2.0)
    with tk.push_tape() as tape:
        x = tk.array(2.0)
        g = clone(f)
        J = x * x
    assert (len(tape.get_blocks()), tk.compute_gradient(J, tk.Control(x)), g(1.0)) == (1, 4, 1)


def test_another_thread_pickles_while_this_one_moves():
    f = record(lambda x: np.sum(x**2), START)
    with ThreadPoolExecutor(1) as threads:
        copies = [threads.submit(unpickled, f) for _ in range(20)]
        for k in range(100):
            f(k * POINT)
            assert f.derivative() == pytest.approx(2 * k * POINT)
    for g in (each.result() for each in copies):
        assert g.derivative() == pytest.approx(2 * g.controls[0].tape_value().value)


class Penalised(tk.ReducedFunctional):
    def __init__(self, J, control, penalty):
        super().__init__(J, control)
        self._penalty = penalty

    def __call__(self, x):
        return super().__call__(x) + self._penalty


def test_a_subclass_keeps_its_attributes(clone):
    f = record(lambda x: x**3, 2.0)
    assert clone(Penalised(f.functional, f.controls[0], 100))(3.0) == 127


def test_a_copy_can_be_minimised(clone):
    f = record(lambda x: np.sum((x - POINT) ** 2), START)
    assert tk.minimize(clone(f)) == pytest.approx(POINT)


# Guards, and what errors and pictures say


def test_a_guard_names_its_scope_and_line(clone):
    with tk.push_tape() as tape, tape.name_scope("valve"):
        x = tk.array(2.0)
        J, line = x**2 if x > 0 else -x, sys._getframe().f_lineno
    g = clone(tk.ReducedFunctional(J, tk.Control(x)))
    with pytest.raises(BranchError, match=rf"scope 'valve' \(.*test_copies.py:{line}\)"):
        g(-1.0)


def test_a_guard_that_another_input_has_flipped_still_raises(clone):
    with tk.push_tape():
        x, a = tk.array(2.0), tk.array(1.0)
        f = tk.ReducedFunctional(2 * x if a > 0 else x, tk.Control(x))
    tk.Control(a).update(-1.0)
    with pytest.raises(BranchError, match="another path"):
        clone(f)(2.0)


def bisected(x, polish=0):
    low, high = 0.0, 10.0
    for _ in range(10):
        u = (low + high) / 2
        low, high = (low, u) if u**3 > x else (u, high)
    for _ in range(polish):
        u = u - (u**3 - x) / (3 * u**2)
    return u + 0 * x


def test_slivers_are_judged_as_in_the_original(clone):
    with pytest.raises(SolveError, match="as a bisection does"):
        clone(record(bisected, 1.1)).derivative()
    slope = clone(record(lambda x: bisected(x, 4), 1.1)).derivative()
    assert slope == pytest.approx(1.1 ** (-2 / 3) / 3)


def stepped(checkpointing=None, steps=6):
    with tk.push_tape() as tape:
        if checkpointing:
            tape.enable_checkpointing(**checkpointing)
        u = x = tk.array(START, name="decay")
        for _ in tape.timestepper(range(steps)):
            with tk.record_tape_block("step"), tape.name_scope("inside"):
                u = u * x
        return tk.ReducedFunctional(np.sum(u), tk.Control(x))


def test_sub_tapes_steps_and_names_stay(clone):
    f = stepped()
    g = clone(f)
    assert list(map(str, g.tape.get_blocks())) == ["step"] * 6 + ["sum"]
    assert (len(g.tape.timesteps), g.controls[0].control.tf_name) == (6, "decay")
    g(START)
    assert g.summary() == f.summary()
    assert not g.check()


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "1 MB", "gc_timestep_frequency": 100},
        {"schedule": MultistageCheckpointSchedule(6, 2, 0)},
        {"schedule": SingleDiskStorageSchedule()},
    ],
)
def test_checkpointing_stays(clone, options):
    f = stepped(options)
    f(POINT)
    f.derivative()
    g = clone(f)
    assert g.derivative() == pytest.approx(7 * POINT**6)
    assert g.hessian(DIRECTION) == pytest.approx(42 * POINT**5 * DIRECTION)
    said = [h.summary().partition("Checkpointing")[2] for h in (f, g)]
    assert said[0] == said[1] != ""


def test_a_schedule_of_the_wrong_length_still_raises(clone):
    f = stepped({"schedule": MultistageCheckpointSchedule(9, 2, 0)})
    with pytest.raises(CheckpointError, match="for 9 time steps"):
        clone(f).derivative()


def test_a_compiled_functional_stays_compiled():
    f = record(lambda x: np.sum(x**3), START).compile()
    f(POINT)
    g = unpickled(f)
    assert g.derivative() == pytest.approx(3 * POINT**2)
    assert g(START) == pytest.approx(np.sum(START**3))
    assert "Compiled" in g.summary()
    assert "Compiled" in unpickled(g).summary()


# What stays behind


def test_it_carries_neither_intermediate_values_nor_the_rest_of_the_tape():
    ones = np.ones(10_000)
    with tk.push_tape():
        x = tk.array(1.0)
        u = x * np.broadcast_to(0.5, (20, 10_000))[0] * ones
        for _ in range(20):
            u = np.sin(u)
        J = np.sum(u)
        np.sum(x * np.arange(1e5))
    f = tk.ReducedFunctional(J, tk.Control(x))
    before = len(pickle.dumps(f))
    f.hessian(1.0)
    assert before < 1.2 * ones.nbytes
    assert len(pickle.dumps(f)) < before + 500


def test_a_copy_does_not_keep_the_original_alive(clone):
    f = record(integrated("RK45"), START)
    g, store = clone(f), weakref.ref(f._path.store)
    del f
    gc.collect()
    assert store() is None
    assert g(POINT) == pytest.approx(POINT / (1 + 0.1 * POINT**2))


def test_a_long_chain_needs_no_recursion(clone):
    def model(x):
        for _ in range(3 * sys.getrecursionlimit()):
            x = x + 1
        return x

    assert clone(record(model, 0.0))(1.0) == 1 + 3 * sys.getrecursionlimit()


# The user's functions


def test_named_parameters(clone):
    f = tk.trace(lambda p: p["a"] * p["b"] ** 2, {"a": 2.0, "b": 3.0})
    f({"a": 1.0, "b": 5.0})
    g = clone(f)
    assert (g.derivative(), g({"a": 3.0, "b": 1.0})) == ({"a": 25, "b": 10}, 3)
    assert f.derivative() == {"a": 25, "b": 10}


def test_a_traced_copy_records_again(clone):
    f = tk.trace(shots.kinked, 1.0, scale=2)
    g = clone(f)
    assert (g(-2.0), g.derivative(), f.derivative(), clone(g)(3.0)) == (16, -24, 4, 18)


def test_a_traced_lambda_holds_on_its_branch_and_raises_off_it():
    f = tk.trace(lambda x: x**2 if x > 0 else -x, 1.0)
    g = unpickled(f)
    with pytest.raises(BranchError, match=r"could not be pickled\. Define that at the top level"):
        g(-1.0)
    assert (g(3.0), g.derivative(), copy.deepcopy(f)(-3.0)) == (9, 6, 3)


def test_a_function_that_closes_over_the_point_does_not_record_again():
    x, a = tk.array(1.0), tk.array(1.0)
    set_later = tk.trace(lambda y: a * y if y > 0 else -a * y, 1.0)
    tk.Control(a).update(3.0)
    for f, value in (set_later, 6), (tk.trace(lambda y: x * y if y > 0 else x, tk.Control(x)), 4):
        g = copy.deepcopy(f)
        assert g(2.0) == value
        with pytest.raises(BranchError, match="Pass that as an argument"):
            g(-1.0)


def test_an_object_and_its_functional_may_refer_to_each_other(clone):
    original = shots.Inversion()
    other = clone(original)
    original.power = 7
    assert (other.f(3.0), other.f(-1.0)) == (27, 3)
    assert (other.values, original.values) == ([27, 3], [])


def test_a_named_primitive_may_have_lambdas_for_rules(clone):
    g = clone(record(lambda x: shots.cube(x) + shots.sine(x), 0.0))
    assert (g(2.0), g.derivative()) == pytest.approx((8 + np.sin(2), 12 + np.cos(2)))


def test_a_local_primitive_is_named_by_pickle_and_shared_by_deepcopy():
    f = record(tk.primitive(lambda x: 2 * x, vjp=lambda g, y, x: 2 * g, name="double"), 1.0)
    with pytest.raises(pickle.PicklingError, match=r"block 'double'.*top level of a module"):
        pickle.dumps(f)
    assert copy.deepcopy(f)(3.0) == 6


@pytest.mark.parametrize("callback", [lambda *given: None, threading.Lock().locked])
def test_a_callback_that_does_not_pickle_is_named(callback):
    with pytest.raises(tk.TapeError, match="because of its eval_cb_post"):
        pickle.dumps(record(lambda x: x**2, 1.0, eval_cb_post=callback))


# Refusals


class Double(tk.Block):
    def recompute_component(self, inputs, *rest):
        return 2 * inputs[0]


def doubled(x):
    y, block = tk.array(2 * x.value), Double()
    block.add_dependency(x)
    tk.get_working_tape().add_block(block)
    block.add_output(y.create_block_variable())
    return y


def test_a_foreign_block_is_refused_only_on_the_path(clone):
    with pytest.raises(tk.TapeError, match=r"block 'Double'.*test_copies.py.*tapekit.primitive"):
        clone(record(doubled, 1.0))
    assert clone(record(lambda x: (doubled(x), x**2)[1], 1.0))(3.0) == 9


class Tally(pyadjoint.OverloadedType):
    def _ad_create_checkpoint(self):
        return self


@pytest.mark.parametrize(("is_computed", "named"), [(False, "holds a Tally"), (True, "'Double'")])
def test_a_control_of_a_foreign_type_is_refused(clone, is_computed, named):
    with tk.push_tape() as tape:
        x, tally = tk.array(2.0), Tally()
        if is_computed:
            tape.add_block(block := Double())
            block.add_output(tally.create_block_variable())
        f = tk.ReducedFunctional(x**2, [tk.Control(x), tk.Control(tally)])
    with pytest.raises(tk.TapeError, match=named):
        clone(f)


def test_a_placeholder_is_refused(clone):
    with tk.push_tape():
        x, a = tk.AdjFloat(2.0), tk.AdjFloat(3.0)
        Placeholder(a).set_value(a)
        f = tk.ReducedFunctional(x * a, tk.Control(x))
    with pytest.raises(tk.TapeError, match="reads a Placeholder"):
        clone(f)


def test_a_cleared_tape_is_refused(clone):
    f = record(lambda x: x**2, 1.0)
    f.tape.clear_tape()
    with pytest.raises(tk.TapeError, match="was cleared"):
        clone(f)


@pytest.mark.parametrize("start", [1.0, {"a": 1.0}])
def test_another_version_refuses_before_it_looks_for_any_class(start):
    data = pickle.dumps(tk.trace(lambda p: 1.0, start))
    own = versions.version()
    data = data.replace(own.encode(), own.replace("tapekit ", "tapekit-").encode())
    data = data.replace(b"tapekit.tracing", b"tapekit.renamed").replace(b".named", b".moved")
    with pytest.raises(tk.TapeError, match=r"made by tapekit-.*no storage format"):
        pickle.loads(data)

"""Programs written for pyadjoint give the same on tapekit's tape, and with tapekit's functional."""

import copy
import operator
import pickle

import numpy as np
import pyadjoint
import pytest
from numpy.testing import assert_allclose
from own_types import Vector, add_to_tape, plain, sine
from pyadjoint import AdjFloat, Control
from pyadjoint.overloaded_function import overload_function
from pyadjoint.placeholder import Placeholder
from pyadjoint.reduced_functional_numpy import ReducedFunctionalNumPy
from pytest import approx

import tapekit as tk

SETUPS = {
    "tapekit's tape": (tk.Tape, pyadjoint),
    "tapekit's functional": (pyadjoint.Tape, tk),
    "both": (tk.Tape, tk),
}


@pytest.fixture(params=SETUPS)
def library(request):
    """Where functionals and drivers come from. Recording is on."""
    tape_type, library = SETUPS[request.param]
    pyadjoint.set_working_tape(tape_type())
    pyadjoint.continue_annotation()
    return library


def assert_same_as_pyadjoint(library, program):
    """`program(library)` gives a list of numbers."""
    found = program(library)
    with pyadjoint.set_working_tape(pyadjoint.Tape()):
        assert_allclose(found, program(pyadjoint), rtol=1e-11, atol=1e-14)


UNARY = (
    "absolute positive negative sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh "
    "exp exp2 expm1 log log2 log10 log1p sqrt square cbrt reciprocal"
)
BINARY = "multiply divide add subtract power minimum maximum arctan2 hypot"
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow]
FUNCTIONS = [
    *(lambda x, y, name=name: getattr(np, name)(x * y) for name in UNARY.split()),
    *(getattr(np, name) for name in BINARY.split()),
    *OPERATORS,
    *(lambda x, y, f=f: f(1.5, x) * f(y, 3) * f(np.float64(2), y) for f in OPERATORS),
    lambda x, y: abs(-x) * +y + np.arccosh(x + y + 1) + x**x,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_operation_on_adjfloat_equals_differences(function):
    with tk.push_tape():
        x, y = AdjFloat(0.9), AdjFloat(0.2)
        f = tk.ReducedFunctional(function(x, y), [Control(x), Control(y)])
    point, h = np.array([0.4, 0.7]), 1e-4

    def gradient(at):
        return [(function(*(at + s)) - function(*(at - s))) / (2 * h) for s in h * np.eye(2)]

    assert f(list(point)) == approx(function(*point), rel=1e-14)
    assert f.derivative() == approx(gradient(point), rel=1e-6)
    assert f.tlm([1.0, 2.0]) == approx(np.dot(gradient(point), [1, 2]), rel=1e-6)
    step = h * np.array([1, 2])
    bend = np.subtract(gradient(point + step), gradient(point - step)) / (2 * h)
    assert f.hessian([1.0, 2.0]) == approx(bend, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("function", "at", "slope", "bend"),
    [
        (lambda x: x**2, 0.0, 0, 2),
        (lambda x: x**1, 0.0, 1, 0),
        (lambda x: x**3, -2.0, 12, -12),
        (np.cbrt, -8.0, 1 / 12, 1 / 144),
        (np.sqrt, 0.0, np.inf, -np.inf),
        (lambda x: np.maximum(np.sqrt(x), 1.0), 0.0, 0, 0),
    ],
)
def test_adjfloat_at_the_edges_of_its_domain(function, at, slope, bend):
    with tk.push_tape():
        x = AdjFloat(4.0)
        f = tk.ReducedFunctional(function(x), Control(x))
    f(at)
    assert (f.derivative(), f.hessian(1.0)) == approx((slope, bend))


def test_drivers(library):
    def program(library):
        x, y = AdjFloat(0.5), AdjFloat(2.0)
        J, m = sine(x * y)[0] * np.exp(x) / y, [Control(x), Control(y)]
        direction = [AdjFloat(1.0), AdjFloat(-2.0)]
        return [
            *library.compute_derivative(J, m, adj_value=3.0),
            library.compute_tlm(J, m, direction),
            *library.compute_hessian(J, m, direction, evaluate_tlm=False),
            *library.compute_hessian(J, m, direction, hessian_input=2.0),
            library.compute_derivative(J, m[1]),
        ]

    assert_same_as_pyadjoint(library, program)


def test_solve_adjoint_and_the_values_left_on_block_variables():
    def program(library):
        x = AdjFloat(0.5)
        y = sine(x * x)[0]
        J = y * x
        pyadjoint.compute_derivative(J, Control(x))
        results = [value.block_variable.adj_value for value in (x, y, J)]
        tape = pyadjoint.get_working_tape()
        tape.reset_variables()
        J.block_variable.adj_value, x.block_variable.tlm_value = 2.0, 1.0
        J.block_variable.hessian_value = 0.0
        tape.evaluate_adj(), tape.evaluate_tlm(), tape.evaluate_hessian()
        for name in "adj_value", "tlm_value", "hessian_value":
            results += [getattr(value.block_variable, name) for value in (x, y, J)]
        return results

    with tk.push_tape():
        assert_same_as_pyadjoint(pyadjoint, program)


def test_callbacks_get_the_same_arguments_in_the_same_order(library):
    def program(library):
        log = []

        def callback(number, result=None):
            def note(*arguments):
                log.append(number)
                for argument in arguments if number != 2 else ():
                    log.extend(np.ravel(argument))
                return None if result is None else arguments[result]

            return note

        x, y = AdjFloat(1.0), AdjFloat(2.0)
        names = [
            f"{n}_cb_{w}" for n in ("eval", "derivative", "hessian", "tlm") for w in ("pre", "post")
        ]
        callbacks = {n: callback(i, {2: 0, 3: 1}.get(i)) for i, n in enumerate(names)}
        f = library.ReducedFunctional(x * x * y, [Control(x), Control(y)], **callbacks)
        point = [AdjFloat(3.0), AdjFloat(5.0)]
        f(point), f.derivative(), f.hessian(point), f.tlm(point)
        return log

    assert_same_as_pyadjoint(library, program)


def test_scale_and_derivative_components(library):
    def program(library):
        x, y, z = map(AdjFloat, (1.0, 2.0, 3.0))
        f = library.ReducedFunctional(x * y * y * z, list(map(Control, (x, y, z))), (0, 2), 4.0)
        return [f([2.0, 3.0, 5.0]), *f.derivative(), *f.derivative(adj_input=0.5)]

    assert_same_as_pyadjoint(library, program)


def test_own_types_with_a_riesz_map(library):
    def program(library):
        v = Vector([1.0, 2.0])
        f = library.ReducedFunctional(sine(sine(v, "vector")[0], "vector")[0], Control(v, 4.0))
        point = Vector([0.3, 0.4])
        results = [f(point), f.derivative(point), f.derivative(point, apply_riesz=True)]
        results += [f.tlm(point), f.hessian(point, apply_riesz=True)]
        return list(map(plain, results))

    assert_same_as_pyadjoint(library, program)


class Bare(pyadjoint.OverloadedType):
    """Has no more than pyadjoint needs for a gradient. Its derivatives are floats."""

    def __init__(self, value):
        super().__init__()
        self.value = getattr(value, "value", value)

    def _ad_create_checkpoint(self):
        return self.value

    def _ad_restore_at_checkpoint(self, checkpoint):
        return Bare(checkpoint)


class Square(pyadjoint.Block):
    def recompute_component(self, inputs, block_variable, idx, prepared):
        return inputs[0].value ** 2

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        return 2 * inputs[0].value * adj_inputs[0]


def test_a_type_without_ad_copy_and_with_another_type_of_checkpoint(library):
    x = Bare(2.0)
    (y,) = add_to_tape(Square(), [x], [Bare(4.0)])
    (J,) = add_to_tape(Square(), [y], [AdjFloat(16.0)])
    f = library.ReducedFunctional(J, Control(x))
    assert (f(Bare(3.0)), f.derivative().value) == (81, 108)
    inner = library.ReducedFunctional(J, Control(y))
    assert (inner(Bare(5.0)), inner.derivative().value) == (25, 10)
    assert (f(Bare(1.0)), f.derivative().value) == (1, 4)


def test_overload_function(library):
    class Cube(pyadjoint.Block):
        def __init__(self, x):
            super().__init__(ad_block_tag="cube")
            self.add_dependency(x)

        def recompute_component(self, inputs, block_variable, idx, prepared):
            return inputs[0] ** 3

        def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
            return 3 * inputs[0] ** 2 * adj_inputs[0]

    x = AdjFloat(1.0)
    y = overload_function(lambda x: float(x) ** 3, Cube)(x * 2)
    f = library.ReducedFunctional(y, Control(x))
    assert (f(2.0), f.derivative()) == (64, 96)
    assert (f.tape.get_tags(), len(f.tape.get_blocks(tag="cube"))) == (["cube"], 1)


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "SLSQP"])
@pytest.mark.parametrize("make", [AdjFloat, tk.array])
def test_minimize_on_scalars(library, method, make):
    x, y = make(0.0), make(0.0)
    J = (x - 1) ** 2 + 3 * (y - x * x - 1) ** 2
    found = pyadjoint.minimize(
        library.ReducedFunctional(J, [Control(x), Control(y)]), method, tol=1e-12
    )
    assert [float(plain(value)) for value in found] == approx([1, 2], abs=1e-4)
    assert plain(x) == 0


def test_minimize_on_arrays_with_bounds(library):
    a = tk.array(np.zeros((2, 2)))
    f = library.ReducedFunctional(np.sum((a - [[1, 2], [3, -4]]) ** 2), Control(a))
    assert_allclose(plain(pyadjoint.minimize(f, bounds=(-1, 2.5))), [[1, 2], [2.5, -1]], atol=1e-6)
    assert_allclose(plain(pyadjoint.minimize(f, "Newton-CG")), [[1, 2], [3, -4]], atol=1e-6)


def test_the_numpy_wrapper(library):
    a, x = tk.array([1.0, 2.0]), AdjFloat(1.0)
    f = ReducedFunctionalNumPy(
        library.ReducedFunctional(np.sum(a * a) * x, [Control(a), Control(x)])
    )
    assert plain(f(np.array([3.0, 4.0, 2.0]))) == 50
    assert_allclose([f.get_controls(), f.derivative()], [[3, 4, 2], [12, 16, 25]])
    assert_allclose(f.hessian(np.array([0.0, 0.0, 1.0])), [6, 8, 0])
    assert_allclose(f.tlm(np.array([1.0, 0.0, 0.0])), [12])


@pytest.mark.parametrize("make", [AdjFloat, tk.array, lambda x: tk.array([x, 2 * x])])
def test_pyadjoints_taylor_tests(library, make):
    x = make(0.5)
    f = library.ReducedFunctional(np.sum(np.exp(x)) if np.ndim(x) else np.exp(x), Control(x))
    assert plain(pyadjoint.taylor_test(f, x, make(1.0))) == approx(2, abs=0.05)
    rates = pyadjoint.taylor_to_dict(f, x, make(1.0))["R2"]["Rate"]
    assert min(map(plain, rates)) == approx(3, abs=0.05)


def test_a_placeholder_is_read_when_it_is_used(library):
    def program(library):
        x, weight = AdjFloat(2.0), AdjFloat(3.0)
        placeholder = Placeholder(weight)
        f = library.ReducedFunctional(x * x * weight, Control(x))
        results = [f(4.0)]
        placeholder.set_value(AdjFloat(5.0))
        return [*results, f.derivative(), f(4.0), f.derivative(), f.hessian(AdjFloat(1.0))]

    assert_same_as_pyadjoint(library, program)


def test_a_placeholder_can_feed_the_last_replay_back(library):
    def program(library):
        x, guess = AdjFloat(2.0), AdjFloat(1.0)
        placeholder = Placeholder(guess)
        better = 0.5 * (guess + x / guess)
        placeholder.set_value(better)
        f = library.ReducedFunctional(better * 2, Control(x))
        return [f(2.0), f(2.0), f(3.0), f.derivative(), f(3.0)]

    assert_same_as_pyadjoint(library, program)


def test_a_placeholder_of_an_array(library):
    a, data = tk.array([1.0, 2.0]), tk.array([0.0, 0.0])
    placeholder = Placeholder(data)
    f = library.ReducedFunctional(np.sum((a - data) ** 2), Control(a))
    placeholder.set_value(tk.array([1.0, 1.0]))
    assert plain(f(tk.array([2.0, 4.0]))) == 10
    assert_allclose(plain(f.derivative()), [2, 6])


def test_control_update_sets_a_parameter_for_later_replays(library):
    def program(library):
        x, p = AdjFloat(2.0), AdjFloat(3.0)
        middle = np.exp(p)
        f = library.ReducedFunctional(x * x * middle, Control(x))
        Control(p).update(AdjFloat(1.0))
        return [f(3.0), f.derivative(), Control(middle).tape_value(), Control(p).data()]

    assert_same_as_pyadjoint(library, program)


def test_optimize_tape_and_copy(library):
    def program(library):
        x, y = AdjFloat(2.0), AdjFloat(3.0)
        aside, J = x * y, sine(y)[0] * x * x
        tape = pyadjoint.get_working_tape()
        duplicate = tape.copy()
        f = library.ReducedFunctional(J, Control(x), tape=duplicate)
        f.optimize_tape()
        sizes = [len(duplicate.get_blocks()), len(tape.get_blocks())]
        other = library.ReducedFunctional(aside, Control(x), tape=tape)
        return [*sizes, f(3.0), f.derivative(), other(4.0), other.derivative()]

    assert_same_as_pyadjoint(library, program)


def test_a_copy_is_a_tapekit_tape_that_grows_on_its_own():
    with tk.push_tape() as tape:
        x = AdjFloat(2.0)
        y = x * x
        with tk.set_working_tape(tape.copy()) as duplicate:
            z = y * x
        w = y + 1
    assert type(duplicate) is tk.Tape
    assert (len(tape.get_blocks()), len(duplicate.get_blocks())) == (2, 2)
    assert [tk.ReducedFunctional(J, Control(x))(3.0) for J in (z, w)] == [27, 10]


def test_the_point_can_be_saved_and_restored(library):
    x = AdjFloat(2.0)
    f = library.ReducedFunctional(sine(x * x)[0] * x, Control(x))
    f(1.0)
    saved = f.tape.checkpoint_block_vars(f.controls)
    f(3.0)
    f.tape.restore_block_vars(saved)
    assert f.derivative() == approx(2 * np.cos(1) + np.sin(1))


def test_progress_bars_see_each_sweep(library):
    titles = []

    class Bar:
        def __init__(self, title):
            titles.append(title)

        def iter(self, steps):
            assert len(steps) == 2
            return iter(steps)

    tape = pyadjoint.get_working_tape()
    x = AdjFloat(2.0)
    f = library.ReducedFunctional(x * x * x, Control(x))
    tape.progress_bar = Bar
    f(1.0), f.derivative(), f.hessian(AdjFloat(1.0))
    assert set(titles) == {f"Evaluating {s}" for s in ("functional", "adjoint", "TLM", "Hessian")}


def test_the_two_functionals_take_turns_on_one_tape(library):
    x = AdjFloat(2.0)
    J = sine(x * x)[0] * x
    theirs, ours = (each.ReducedFunctional(J, Control(x)) for each in (pyadjoint, tk))
    for mover, reader, at in (theirs, ours, 1.0), (ours, theirs, 0.5), (theirs, ours, 3.0):
        assert mover(at) == approx(np.sin(at**2) * at)
        assert reader.derivative() == approx(2 * at**2 * np.cos(at**2) + np.sin(at**2))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_taped_values_can_be_copied_and_pickled_without_their_tape(clone):
    with tk.push_tape():
        x = AdjFloat(2.0)
        y, v = x * x, sine(Vector([1.0]), "vector")[0]
        tk.ReducedFunctional(y, Control(x))(3.0)
    assert (clone(y), clone(v).values) == (4, approx(np.sin(1)))


def test_a_mutable_input_that_is_no_control_keeps_its_recorded_value(library):
    v, x = Vector([1.0]), AdjFloat(2.0)
    J = sine(v)[0] * x
    v.values[:] = 100
    assert library.ReducedFunctional(J, Control(x))(3.0) == approx(3 * np.sin(1))


def test_blocks_run_with_their_own_tape_as_the_working_one():
    seen = []

    def note(*arguments):
        seen.append(tk.get_working_tape())

    with tk.push_tape() as tape:
        x = AdjFloat(2.0)
        J, block = sine(x)
    block.prepare_recompute_component = block.prepare_evaluate_adj = note
    f = tk.ReducedFunctional(J, Control(x))
    f(1.0), f.derivative()
    assert (seen, tk.get_working_tape()) == ([tape, tape], None)

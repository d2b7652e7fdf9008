"""Small inputs on which other tapes go wrong."""

import math
import operator
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special
from plainly import agrees, record
from pyadjoint.placeholder import Placeholder

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import InputError

X = np.array([1.0, 2.0, 3.0])


def gradient(model, x0):
    return np.asarray(record(model, x0).derivative()).tolist()


def test_repeated_indices_add_up():
    assert gradient(lambda a: np.sum(a[[0, 0, 1]]), [1, 2, 3]) == [2, 1, 0]


def test_an_entry_of_a_product_stays_on_the_tape():
    assert gradient(lambda a: a[0] + (2 * a)[1], [1, 2, 3]) == [1, 2, 0]


def test_a_list_of_taped_arrays_is_refused_with_the_remedy():
    with tk.push_tape(), pytest.raises(tk.TapeError, match=r"np\.sum .*np\.stack"):
        np.sum([tk.array([1, 2]), tk.array([3, 4])])


def test_math_is_refused_with_the_remedy():
    with pytest.raises(tk.TapeError, match=r"np\.sin"):
        record(lambda x: x + math.sin(x), 0.5)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: np.clip(x, 0, 1), 1),
        (lambda x: np.where(x > 0, 3 * x, 0), 3),
        (lambda x: np.fabs(-2 * x), 2),
        (scipy.special.erf, 2 / math.sqrt(math.pi) * math.exp(-0.25)),
    ],
)
def test_functions_of_a_taped_scalar(function, expected):
    assert gradient(function, 0.5) == pytest.approx(expected)


def test_an_assignment_is_replayed():
    def model(a, np):
        b = a * a
        a[0] = 10
        return a * b

    agrees(model)


def test_scalars_are_immutable():
    with tk.push_tape():
        a = tk.array([1, 2])
        total, entry, alone = np.sum(a), a[0], tk.array(0.5)
        held = [total, entry, alone]
        total += 1
        entry += 1
        alone += 1
        a[0] = 7
    assert [float(value) for value in held] == [3, 1, 0.5]


@pytest.mark.parametrize("index", [np.s_[:], ..., np.s_[1:], [0, 1, 2]])
def test_self_assignment_on_a_control(index):
    def model(a):
        a[index] = a[index]
        return np.sum(a**2)

    assert gradient(model, [1, 2, 3]) == [2, 4, 6]


def test_needless_nan():
    with np.errstate(invalid="ignore"):
        assert gradient(lambda a: np.sum(np.where(a > 1, np.sqrt(a), 0)), [0, 4]) == [0, 0.25]
    f = record(lambda a: np.sum(a ** [0, 1, 2]), np.zeros(3))
    assert f.derivative().tolist() == [0, 1, 0]
    assert f.hessian(np.ones(3)).tolist() == [0, 0, 2]


# Plain arrays


def test_plain_arrays_replay_as_they_were():
    def model(x, np_):
        forcing, matrix, rows = np.zeros(4), sp.csr_array(np.eye(4)), np.arange(4)
        for step in range(3):
            forcing[step] = step + 1
            matrix.data *= 2
            rows[:] = np.roll(rows, 1)
            x = np.sin(matrix @ x[rows] + forcing)
        forcing[:] = matrix.data[:] = rows[:] = 0
        return x

    agrees(model)


def allocated(action):
    """The bytes that `action` leaves allocated, and its peak."""
    tracemalloc.start()
    try:
        result = action()  # noqa: F841
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_a_large_constant_is_stored_once():
    weights = np.random.default_rng(0).random(200_000)

    def model(x):
        for _ in range(30):
            x = (x + weights) * weights + tnp.ones(weights.size)
        return np.sum(x)

    assert allocated(lambda: record(model, weights))[0] < 5 * weights.nbytes


@pytest.mark.parametrize(
    "write",
    [
        lambda u, i: u.__setitem__((i + 1, np.s_[1:-1]), np.sin(u[i, 2:])),
        lambda u, i: u[i + 1][1:].__setitem__(np.s_[:-1], np.sin(u[i][2:])),
        lambda u, i: u[i + 1].__iadd__(u[i] ** 2),
        lambda u, i: u.__setitem__((i + 1, [0, 5]), np.sin(u[i, [1, 2]])),
    ],
)
def test_a_write_into_a_slice_costs_the_slice(write):
    with tk.push_tape():
        x = tk.array(np.full(500, 0.5))
        u = tnp.zeros((1000, 500))
        u[0] = x
        write(u, 0)
        _, peak = allocated(lambda: [write(u, i) for i in range(1, 5)])
    assert peak < u.nbytes / 10


def test_value_is_a_snapshot():
    for make in (tk.array, tnp.array):
        with tk.push_tape():
            x = make([1.0, 2.0])
            whole, part = x.value, x[1:].value
            x[1] = 5
        x[0] = 6
        assert (whole.tolist(), part.tolist(), x.value.tolist()) == ([1, 2], [2], [6, 5])
        assert not whole.flags.writeable


def test_a_write_after_the_recording_leaves_the_tape_alone():
    with tk.push_tape():
        x = tk.array([1.0, 2.0])
        y = np.exp(x)
        f = tk.ReducedFunctional(x @ y, tk.Control(x))
    x[:] = y[:] = 0
    assert f.derivative() == pytest.approx([2 * np.e, 3 * np.e**2])


# Controls


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__setitem__(0, 5),
        lambda x: x.__imul__(2),
        lambda x: x[1:].fill(0),
        lambda x: np.exp(x, out=x),
        tk.stop_annotating()(lambda x: x.__setitem__(0, 5)),
    ],
)
def test_a_control_made_after_a_write_is_refused(write):
    with tk.push_tape():
        x = tk.array([1.0, 2.0])
        J = np.sum(x**2)
        write(x)
        with pytest.raises(InputError, match="control first"):
            tk.ReducedFunctional(J + np.sum(x), tk.Control(x))


def test_an_input_that_an_optimiser_moved_records_again():
    x = tk.array([1.0, 2.0])
    for expected in ([2, 4], [1, 2]):
        with tk.push_tape():
            f = tk.ReducedFunctional(np.sum(x**2), tk.Control(x))
        assert f.derivative().tolist() == expected
        x -= 0.25 * f.derivative()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1]])
def test_a_control_from_before_a_write_off_the_tape_is_refused(view):
    x = view(tk.array([1.0, 2.0]))
    control = tk.Control(x)
    with tk.push_tape():
        first = np.sum(x**2)
    x[0] -= 1
    x[1] -= 1
    with tk.push_tape():
        second = np.sum(x**2)
    with pytest.raises(InputError, match="Make the control again"):
        tk.ReducedFunctional(second, control)
    assert tk.ReducedFunctional(first, control)([3, 4]) == 25


def test_a_write_during_a_pause_takes_only_its_entries_off_the_tape():
    def model(x):
        u = x * x
        tail = u[1:]
        with tk.stop_annotating():
            u[0] = x[0]
            tail[-1:] *= 10
        return np.sum(u) + np.sum(tail)

    f = record(model, [1, 2, 3])
    assert f([7, 5, 7]) == 1 + 2 * (25 + 90)
    assert f.derivative().tolist() == [0, 20, 0]


@pytest.mark.parametrize(
    "write",
    [
        lambda u: np.put(u, 0, 1),
        lambda u: np.put(u[::-1], 2, 5),
        lambda u: np.add.at(u, [0, 0], 1),
        lambda u: np.maximum.at(u, [0, 1], 2),
        lambda u: np.copyto(u, 1, where=X < 2),
        lambda u: np.putmask(u, X < 2, 0),
        lambda u: np.add(u, 1, out=u, where=X < 2),
    ],
)
def test_a_function_that_writes_during_a_pause_leaves_the_other_entries_on_the_tape(write):
    def model(x):
        u = x * x
        with tk.stop_annotating():
            write(u)
        return np.sum(u + x)

    assert gradient(model, X) == [1, 5, 7]


def test_an_output_that_was_written_to_during_a_pause():
    def model(x):
        u = x * x
        with tk.stop_annotating():
            u[0] = 0
        return u

    assert gradient(model, X) == [0, 4, 6]


def test_a_buffer_is_a_control_only_if_that_comes_first():
    with tk.push_tape():
        early, late = tnp.ones(2), tnp.ones(2)
        control = tk.Control(early)
        J = np.sum(early**2 * np.exp(late[0]))
        with pytest.raises(InputError, match="control first"):
            tk.ReducedFunctional(J, tk.Control(late))
    assert tk.ReducedFunctional(J, control).derivative() == pytest.approx([2 * np.e] * 2)


@pytest.mark.parametrize("make", [tk.array, tnp.array])
def test_a_view_stays_a_control_when_it_is_written_to(make):
    m = make(np.ones(4)).reshape(2, 2)
    control = tk.Control(m)
    with tk.push_tape():
        m[0, 0] = 0
        m *= 3
        f = tk.ReducedFunctional(np.sum(m**2), control)
    assert f([[1, 2], [3, 4]]) == 9 * 29
    assert f.derivative().tolist() == [[0, 36], [54, 72]]


@pytest.mark.parametrize("turn", [lambda u: u.T, lambda u: u[::-1]])
def test_a_view_stays_a_control_behind_a_long_chain_of_views(turn):
    with tk.push_tape():
        view = tk.array(np.ones((3, 2)))[1:]
        control = tk.Control(view)
        for _ in range(20):
            view = turn(view)
        f = tk.ReducedFunctional(view[0, 1] ** 2, control)
    assert f([[1, 2], [3, 4]]) == 4
    assert f.derivative().tolist() == [[0, 4], [0, 0]]


def test_a_view_that_is_a_control_can_be_written_back():
    with tk.push_tape():
        u = tk.array([1.0, 2.0, 3.0]).copy()
        control = tk.Control(tail := u[1:])
        u[1:] = tail
        f = tk.ReducedFunctional(u @ u + np.sum(tail), control)
    assert f([4, 5]) == 42 + 9
    assert f.derivative().tolist() == [9, 11]


@pytest.mark.parametrize("use", [lambda d: d, lambda d: d[::-1][::-1], lambda d: d.T, np.copy])
def test_a_placeholder(use):
    with tk.push_tape():
        x, data = tk.array([1.0, 2.0]), tk.array([0.0, 0.0])
        placeholder = Placeholder(data)
        f = tk.ReducedFunctional(np.sum((x - use(data)) ** 2) + data[0], tk.Control(x))
    assert f([2, 4]) == 20
    placeholder.set_value(tk.array([1.0, 3.0]))
    assert f([2, 4]) == 3
    assert f.derivative().tolist() == [2, 2]


def test_a_placeholder_in_a_squared_length():
    with tk.push_tape():
        x, data = tk.array(1.0), tk.array(0.0)
        placeholder = Placeholder(data)
        f = tk.ReducedFunctional(np.hypot(x, data) ** 2, tk.Control(x))
    placeholder.set_value(tk.array(3.0))
    assert f(2.0) == 13


# AdjFloat beside an Array

SYMBOLS = [operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.mod]
UFUNCS = [np.add, np.multiply, np.power, np.hypot, np.arctan2, np.maximum, np.logaddexp]
OTHERS = [
    lambda a, b: np.multiply(a, b, out=tnp.zeros(2)),
    lambda a, b: np.minimum(a, b, out=tnp.zeros(2)),
    lambda a, b: np.maximum(np.array([0.1, 2.0]), a, out=tnp.zeros(2)) * b,
    lambda a, b: np.where([True, False], a, b),
    np.multiply.outer,
]


@pytest.mark.parametrize("make", [tk.array, tnp.array])
@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize("function", SYMBOLS + UFUNCS + OTHERS)
def test_an_adjfloat_on_either_side(function, is_left, make):
    def model(s, a):
        return np.sum(function(s, a) if is_left else function(a, s))

    entries = np.array([0.4, 1.7])
    with tk.push_tape():
        s = tk.AdjFloat(1.1)
        f = tk.ReducedFunctional(model(s, make(entries)), tk.Control(s))
    assert f(1.3) == pytest.approx(model(1.3, entries))
    slope = (model(1.3 + 1e-6, entries) - model(1.3 - 1e-6, entries)) / 2e-6
    assert f.derivative() == pytest.approx(slope, rel=1e-6)


def test_a_subclass_of_adjfloat_enters_all_sweeps():
    class Rate(tk.AdjFloat): ...

    with tk.push_tape():
        s = Rate(1.0)
        f = tk.ReducedFunctional(np.sum((tk.array(X) * s) ** 3), tk.Control(s))
    assert f(Rate(2.0)) == 36 * 8
    assert [f.derivative(), f.tlm(Rate(1.0)), f.hessian(Rate(1.0))] == [36 * 12] * 3


def test_an_adjfloat_enters_buffers():
    with tk.push_tape():
        s, buffer = tk.AdjFloat(2.0), tnp.ones(2)
        buffer[0] = s
        buffer *= s
        J = np.sum(buffer * tnp.array([s, 1.0]) * tnp.full(2, s))
    assert tk.ReducedFunctional(J, tk.Control(s))(3.0) == 3**4 + 3**2

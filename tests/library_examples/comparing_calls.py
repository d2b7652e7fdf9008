"""Makes one call of a library again with its float inputs taped, and compares the two."""

import copy
from importlib import import_module

import numpy as np
import scipy.sparse
from numpy.testing import assert_allclose

import tapekit as tk
from examples import Call
from tapekit.scipy import sparse

STEP = 1e-6
PARTS = (
    "fft fftpack integrate interpolate linalg ndimage optimize signal sparse sparse.linalg special"
)
STOOD_IN_FOR = ["numpy", "numpy.fft", *(f"scipy.{name}" for name in PARTS.split())]
# What describes the work of a method, and not its answer.
EFFORT = {"nfev", "njev", "nlu", "nit", "iterations", "function_calls", "fjac", "r", "qtf"}
ATTRIBUTES = "c", "t", "k", "x", "y", "axis", "grid", "values", "coef", "root"


def stand_in(function):
    """What a program gets for `function` once its imports name tapekit."""
    name = getattr(function, "__name__", "")
    for module in STOOD_IN_FOR:
        if vars(import_module(module)).get(name) is function:
            return getattr(import_module(f"tapekit.{module}"), name)
    return function


def numbers_in(value, kinds):
    """`value` as an array, if it is one of these kinds, or a list or a number that gives one."""
    if type(value) in (list, np.ndarray, float, complex, np.float64, np.complex128):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            return None
        is_option = not array.ndim and array.dtype == float and np.isinf(array)
        if not is_option and array.dtype.kind in kinds and array.dtype in (float, complex, int):
            return array
    return None


def replaced(value, change, kinds, is_taped=False):
    """A copy of an argument, or the result of a `Call`, with `change(x)` for each input `x`."""

    def each(part):
        return replaced(part, change, kinds, is_taped)

    if isinstance(value, Call):
        owner, args, kwargs = each(value.owner), each(value.args), each(value.kwargs)
        if owner is not None:
            function = getattr(owner, value.function)
        else:
            function = stand_in(value.function) if is_taped else value.function
        result = function(*args, **kwargs)
        return (owner, args) if result is None else result  # It wrote into one of them.
    if scipy.sparse.issparse(value) and value.dtype.kind in kinds and value.ndim == 2:
        found, module = value.tocoo(), sparse if is_taped else scipy.sparse
        matrix = module.coo_array((change(found.data), found.coords), value.shape)
        return getattr(module, type(value).__name__)(matrix)
    if (array := numbers_in(value, kinds)) is not None:
        return change(array)
    if type(value) in (list, tuple):
        return type(value)(map(each, value))
    if type(value) is dict:
        return {name: each(part) for name, part in value.items()}
    return copy.deepcopy(value)


def parts_of(result, like):
    """The numbers in a result, in the places where the library's own result `like` has some."""
    if scipy.sparse.issparse(like):
        assert sparse.issparse(result)
        return [result.toarray()]
    if isinstance(like, dict):
        names = [name for name in like if name not in EFFORT]
        return parts_of([result[name] for name in names], [like[name] for name in names])
    if isinstance(like, list | tuple):
        assert len(result) == len(like)
        return [part for pair in zip(result, like) for part in parts_of(*pair)]
    if isinstance(like, np.ndarray | np.number | np.bool_ | int | float | complex):
        is_numeric = np.asarray(like).dtype.kind in "biufc"
        return [getattr(result, "A", result)] if is_numeric else []
    names = [name for name in ATTRIBUTES if hasattr(like, name)]
    return [part for n in names for part in parts_of(getattr(result, n), getattr(like, n))]


def value_of(part):
    return np.asarray(part.value if isinstance(part, tk.Array) else part)


def compare(call, with_gradient=True, rtol=1e-7):
    """Gives how far the comparison went. A `TapeError` passes through."""
    for kinds in ("fc", "fci"):  # Many examples spell their floats as integers.
        inputs = []

        def note(x, inputs=inputs):
            inputs.append(x + 0.0)
            return fresh(inputs[-1])

        try:
            expected = replaced(call, note, kinds)
        except Exception:
            return "not run"
        if inputs:
            return compare_at(call, kinds, inputs, expected, with_gradient, rtol)
    return "not run"


def compare_at(call, kinds, inputs, expected, with_gradient, rtol):
    def plain(points):
        given = iter(points)
        result = replaced(call, lambda x: fresh(next(given)), kinds)
        return [np.asarray(part) for part in parts_of(result, result)]

    wanted = [np.asarray(part) for part in parts_of(expected, expected)]
    if not all(map(is_same, wanted, plain(inputs))):
        return "not run"  # It draws random numbers.
    with tk.push_tape():
        taped = [tk.array(x) for x in inputs]
        controls, given = [tk.Control(x) for x in taped], iter(taped)
        found = parts_of(replaced(call, lambda x: next(given).copy("K"), kinds, True), expected)
        assert len(found) == len(wanted)
        for ours, theirs in zip(map(value_of, found), wanted):
            assert ours.shape == theirs.shape, f"shape {ours.shape} for {theirs.shape}"
            assert widened(ours) == widened(theirs), f"{ours.dtype} for {theirs.dtype}"
            scale = np.abs(theirs[np.isfinite(theirs)].astype(complex)).max(initial=0)
            assert_allclose(ours, theirs, rtol=rtol, atol=rtol / 100 * scale + 1e-12)

        rng = np.random.default_rng(0)
        weights = [random_like(rng, x) * (x.dtype in (float, complex)) for x in wanted]
        if not (with_gradient and all(np.isfinite(x).all() for x in wanted + inputs)):
            return "values"
        total = summed(weights, found)
        is_taped = isinstance(total, tk.Array)
        f = tk.ReducedFunctional(total, controls) if is_taped else None

    directions = [random_like(rng, x) * np.where(x == 0, 1, np.abs(x)) for x in inputs]
    slope = slope_of(lambda points: summed(weights, plain(points)), inputs, directions)
    if slope is None:
        return "values"
    gradients = f.derivative() if is_taped else []
    ours = sum(np.sum(np.conj(value_of(g)) * v).real for g, v in zip(gradients, directions))
    size = sum(np.abs(w * x).sum() for w, x in zip(weights, wanted))
    assert_allclose(ours, slope, rtol=1e-3, atol=1e-7 * size + 1e-8, err_msg="gradient")
    return "gradients" if is_taped else "values"


def fresh(x):
    return np.array(x) if np.ndim(x) else np.array(x)[()]


def is_same(a, b):
    return np.array_equal(a, b, equal_nan=True)


def widened(x):
    """Taped floats are held in double precision, and a count may be one of Python's integers."""
    is_wide = x.dtype.kind in "fc" or (x.dtype.kind == "i" and not x.ndim)
    return np.promote_types(x.dtype, int if x.dtype.kind == "i" else float) if is_wide else x.dtype


def random_like(rng, x):
    real, imaginary = rng.uniform(0.5, 1.5, (2, *x.shape))
    return real + 1j * imaginary if x.dtype.kind == "c" else real


def summed(weights, parts):
    if [np.shape(part) for part in parts] != [np.shape(w) for w in weights]:
        raise ValueError("The shape follows the values.")
    return sum(np.sum(np.real(w * part)) for w, part in zip(weights, parts) if np.any(w))


def moved(x, change):
    return np.add(x, change, out=np.empty_like(x))  # Some results follow the order in memory.


def slope_of(function, inputs, directions):
    """A central difference, or None at a kink, a jump, or the edge of the function's domain."""
    try:
        values = [
            function([moved(x, n * STEP * v) for x, v in zip(inputs, directions)])
            for n in range(-2, 3)
        ]
    except Exception:
        return None
    slopes = np.diff(values) / STEP
    is_smooth = np.isfinite(slopes).all() and np.ptp(slopes) <= 1e-3 * np.abs(slopes).max()
    return slopes[1:3].mean() if is_smooth else None

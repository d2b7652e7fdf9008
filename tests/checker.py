"""Holds a taped function against plain NumPy: values, views, and every sweep against differences.

A file in `tests/cases/` lists `CASES = [case(function, *inputs), ...]`, and `test_cases.py` runs
them all. `function` takes one array for each input, and returns an array or a sequence of them.
An input is a shape, or `between(low, high, shape)`.

Each case is recorded at one point and checked at another: as given, with non-contiguous inputs,
and with each input as the only taped one. Then the checker tries 0-d, empty, broadcast, real and
complex inputs, and one taped input beside constants of narrow types. Whatever the plain function
accepts of these, the taped one has to get right, except that it may refuse other types. Every
derivative on the way has to be of its value's type.
"""

import sys
import warnings
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np

import tapekit as tk
import tapekit.numpy
from tapekit.arrays.array import root_of
from tapekit.errors import UnsupportedError


@dataclass(frozen=True)
class Input:
    shape: tuple
    low: float = -1.5
    high: float = 1.5
    is_complex: bool = False
    narrow: type | None = None
    """Its type where it is a constant."""

    @property
    def size(self):
        return prod(self.shape) * (2 if self.is_complex else 1)

    def draw(self, rng):
        """Entries that keep apart, so that differences do not straddle a tie."""
        cells = rng.permutation(self.size) + rng.uniform(0.1, 0.9, self.size)
        return self.low + (self.high - self.low) * cells / max(self.size, 1)

    def constant(self, rng):
        """Integers are of a size whose squares and negatives wrap around."""
        entries = self.draw(rng)
        return (10 * np.abs(entries) + 16).astype(self.narrow) if self.narrow else entries


def between(low, high, shape=(2, 3)):
    return Input(shape, low, high)


def positive(shape=(2, 3)):
    return Input(shape, 0.4, 2.0)


def complex_input(shape=(2, 3)):
    return Input(shape, is_complex=True)


@dataclass(frozen=True)
class Case:
    function: object
    inputs: tuple
    name: str
    plain: object = None
    """The oracle, where `function` uses tapekit's own modules."""
    guarded: bool = False
    """The function branches, so the second point stays near the first."""
    skip: str = ""
    """Words among `0-d empty broadcast real complex narrow alone views third`: what to skip."""
    tolerance: float = 1e-6
    """Of first derivatives. Second ones get 30 times that, and values a 10,000th."""
    seed: int = 0
    strided: bool = False
    only: int | None = None


def case(function, *inputs, name=None, **options):
    """The options are the fields of `Case`. The name defaults to the caller's file and line."""
    caller = sys._getframe(1)
    name = name or f"{Path(caller.f_code.co_filename).stem}:{caller.f_lineno}"
    inputs = tuple(i if isinstance(i, Input) else Input(tuple(i)) for i in inputs)
    return Case(function, inputs, name, **options)


def check(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _noting("the given inputs", case)
        _noting("non-contiguous inputs", replace(case, strided=True, only=_only(case, 0)))
        for position in range(1, len(case.inputs) if _only(case, 0) == 0 else 0):
            _noting(f"input {position} alone taped", replace(case, only=position))
        tried = {(case.inputs, None)}
        for kind, inputs, only in _other_inputs(case):
            variant = replace(case, inputs=inputs, only=only, strided=kind == "complex")
            if kind in case.skip.split() or (inputs, only) in tried or not _is_accepted(variant):
                continue
            tried.add((inputs, only))
            try:
                _noting(f"{kind} inputs {inputs}", variant)
            except UnsupportedError:
                if kind not in ("complex", "narrow"):
                    raise


def record(case):
    """The tape of a case, without any check."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Model(case).record()[0].tape


def _only(case, position):
    return position if len(case.inputs) > 1 and "alone" not in case.skip.split() else None


def _noting(what, case):
    try:
        _check_one(case)
    except Exception as error:
        error.add_note(f"in the case {case.name}, with {what}")
        raise


def _other_inputs(case):
    """Each with its kind, and with the position of the only one that is taped, if not all are."""
    inputs = case.inputs
    for kind, shapes in _other_shapes([i.shape for i in inputs]):
        yield kind, tuple(replace(i, shape=shape) for i, shape in zip(inputs, shapes)), None
    for kind in ("real", "complex"):
        yield kind, tuple(replace(i, is_complex=kind == "complex") for i in inputs), None
    if _only(case, 0) is not None:
        for only in range(len(inputs)):
            constants = (replace(i, is_complex=False, narrow=np.uint8) for i in inputs)
            yield (
                "narrow",
                tuple(inputs[n] if n == only else i for n, i in enumerate(constants)),
                only,
            )


def _other_shapes(shapes):
    yield "0-d", [()] * len(shapes)
    for gone in shapes[0][:1] + shapes[0][-1:]:
        yield "empty", [tuple(m * (m != gone) for m in shape) for shape in shapes]
    if len(shapes) > 1:
        yield "broadcast", [s[1:] if n else s[:-1] + (1,) * bool(s) for n, s in enumerate(shapes)]


def _is_accepted(case):
    model = Model(case)
    with warnings.catch_warnings():
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        try:
            return all(np.isfinite(model.plain(z)).all() for z in (model.start, model.point))
        except Exception:
            return False


class Model:
    """A case as a function from one real vector to another."""

    def __init__(self, case):
        self.case, self.rng = case, np.random.default_rng(case.seed)
        self.fixed = [i.constant(self.rng) for i in case.inputs]
        self.start, self.point = self._draw(), self._draw()
        if case.guarded:
            self.point = self.start + 1e-3 * (self.point - self.start)

    def _varies(self, position):
        return self.case.only in (None, position)

    def _draw(self):
        varying = [i for n, i in enumerate(self.case.inputs) if self._varies(n)]
        # The spare entry joins input to output even where both are empty.
        return np.concatenate([*(i.draw(self.rng) for i in varying), self.rng.random(1)])

    def operands(self, z):
        """Each comes out of operations that keep nothing, so a rule finds only what it `reads`."""
        operands, start = [], 0
        for position, given in enumerate(self.case.inputs):
            x = self.fixed[position]
            if self.case.strided and isinstance(z, tk.Array):
                x = tapekit.numpy.array(x)  # A constant, where otherwise there is an ndarray.
            if self._varies(position):
                x, start = z[start : start + given.size], start + given.size
            x = x[::2] + 1j * x[1::2] if given.is_complex else x
            x = np.reshape(x, given.shape) * (1 if given.narrow else 1.0)
            if self.case.strided and given.shape:
                x = np.concatenate([x.T[..., None].copy()] * 2, -1)[::-1, ..., 0].T
            operands.append(x)
        return operands

    def run(self, function, z):
        operands = self.operands(z)
        return operands, _flattened(function(*operands))

    def plain(self, z):
        return _joined(self.run(self.case.plain or self.case.function, z)[1], z)

    def record(self):
        with tk.push_tape():
            z = tk.array(self.start)
            operands, results = self.run(self.case.function, z)
            return tk.ReducedFunctional(_joined(results, z), tk.Control(z)), operands, results


def _flattened(result):
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in _flattened(part)]
    return [result]


def _joined(results, z):
    parts = [p for r in results for p in ((r.real, r.imag) if np.iscomplexobj(r) else (r,))]
    return np.concatenate([*(np.reshape(part, -1) for part in parts), z[-1:]])


def _value(x):
    return x.value if isinstance(x, tk.Array) else np.asarray(x)


def _agree(what, found, expected, tolerance, rounding=0):
    found = np.asarray(found)
    assert found.shape == expected.shape, f"{what}: shape {found.shape}, not {expected.shape}"
    assert np.isfinite(expected).all(), f"{what}: the plain function is not finite here"
    error = np.abs(1.0 * found - 1.0 * expected).max(initial=0)
    bound = tolerance * np.abs(1.0 * expected).max(initial=1) + rounding
    assert error <= bound, f"{what}: off by {error:.1e}\n{found}\nexpected\n{expected}"


def _check_results(what, model, operands, results):
    case = model.case
    plain_operands, expected = model.run(case.plain or case.function, model.start)
    assert len(results) == len(expected), f"{what}: {len(results)} results, not {len(expected)}"
    for result, plain in zip(results, map(np.asarray, expected)):
        _agree(what, _value(result), plain, case.tolerance / 1e4)
        assert _value(result).dtype.kind == plain.dtype.kind, f"{what}: not of {plain.dtype}"
        for operand, plain_operand in zip(operands, plain_operands):
            _agree(f"{what}, input", _value(operand), plain_operand, case.tolerance / 1e4)
            can_alias = isinstance(operand, tk.Array) and operand.ndim and plain.ndim
            if can_alias and "views" not in case.skip.split():
                is_view = isinstance(result, tk.Array) and root_of(result) is root_of(operand)
                shares = np.shares_memory(plain, plain_operand)
                assert is_view == shares or not plain.size, f"{what}: NumPy's is a view: {shares}"


def _differences(function, z, step):
    columns = [function(z + e) - function(z - e) for e in step * np.eye(z.size)]
    return np.stack(columns, -1) / (2 * step)


def _check_types(f, w, v):
    """A complex adjoint of a real value does no harm until it meets another complex number."""
    (control,), (output,) = f._path.inputs, f._outputs
    with tk.stop_annotating():
        point = f._at_point()
        slots = tuple(point.function.active)
        for what, found in {
            "adjoint": point.gradient({output: w}, slots),
            "tangent": point.tangent({control: v}, None, slots),
            "second-order adjoint": point.hessian({output: w}, {control: v}, {}, slots),
        }.items():
            for slot, value in zip(slots, found):
                dtype = point.function.specs[slot].dtype
                assert value is None or value.dtype == dtype, f"{what}: {value.dtype}, not {dtype}"


def _check_higher_orders(model, f, w, v):
    """The third order against differences of the second, and tangents of tangents against it."""
    (control,), (output,), z = f._path.inputs, f._outputs, model.point
    u, step, tolerance = model.rng.uniform(-1, 1, z.size), 1e-5, 30 * model.case.tolerance

    def derivative(weights, *directions):
        with tk.stop_annotating():
            (found,) = f._at_point().derivative(weights, [{control: d} for d in directions])
        return np.zeros((z if weights else w).size) if found is None else found

    second = f.hessian(v, adj_input=w) @ u
    _agree("tangent of a tangent", w @ derivative(None, v, u), np.array(second), tolerance)
    if "third" in model.case.skip.split():
        return
    third = derivative({output: w}, v, u)
    _agree("third tangent", w @ derivative(None, v, u, v), np.array(third @ v), tolerance)
    ahead, behind = ((f(z + s * u), f.hessian(v, adj_input=w))[1] for s in (step, -step))
    _agree("third order", third, (ahead - behind) / (2 * step), tolerance)


def _check_one(case):
    model = Model(case)
    f, operands, results = model.record()
    _check_results("recording", model, operands, results)
    with tk.stop_annotating():
        _check_results("off the tape", model, *model.run(case.function, tk.array(model.start)))

    z, tolerance, value = model.point, case.tolerance, model.plain(model.point)
    v, w = model.rng.uniform(-1, 1, z.size), model.rng.uniform(-1, 1, value.size)
    # Before any replay, the rules find only what the recording kept.
    f.hessian(v, adj_input=w)
    _agree("replay", f(z), value, tolerance / 1e4)

    step = 1e-4
    rounding = np.finfo(float).eps * np.abs(value).sum() / step**2  # Of the second differences.
    ahead, behind = (_differences(model.plain, z + s * v, step) for s in (step, -step))
    jacobian, action = _differences(model.plain, z, 1e-6), w @ (ahead - behind) / (2 * step)
    _agree("adjoint", f.derivative(w), w @ jacobian, tolerance)
    _agree("tangent", f.tlm(v), jacobian @ v, tolerance)
    _agree("Hessian", f.hessian(v, adj_input=w), action, 30 * tolerance, rounding)
    _agree("dense Jacobian", f.jacobian(), jacobian, tolerance)
    _agree("sparse Jacobian", f.jacobian(sparse=True).toarray(), jacobian, tolerance)

    _check_types(f, w, v)

    # A dense Jacobian takes only one of the two directions, so the batched rules run by hand.
    (control,), (output,), factors = f._path.inputs, f._outputs, np.array([[1.0], [-2.0]])
    with tk.stop_annotating():
        (pulled,) = f._at_point().gradient({output: factors * w})
        (pushed,) = f._at_point().tangent({control: factors * v}, [(2,)])
        (bent,) = f._at_point().hessian({output: w}, {control: factors * v}, {})
    _agree("batched adjoint", pulled, factors * (w @ jacobian), tolerance)
    _agree("batched tangent", pushed, factors * (jacobian @ v), tolerance)
    bent = np.zeros((2, z.size)) if bent is None else bent
    _agree("batched Hessian", bent, factors * action, 30 * tolerance, 2 * rounding)
    _check_higher_orders(model, f, w, v)

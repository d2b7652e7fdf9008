"""An operation whose function and rules are a user's. They get copies, and are not trusted."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pyadjoint import stop_annotating

from tapekit.errors import BranchError, InputError, MissingRuleError
from tapekit.ir.op import OUTPUT
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.base import Matrix, batch_of, replaced
from tapekit.ops.opaque import Opaque, plus_cotangent
from tapekit.ops.pointwise import DOUBLE, MOST_FEATURES, SINGLE, pointwise_jacobian

OPERAND: Any = object()
"""Marks the places of the operands among a call's arguments."""

ShapeAndType = tuple[Shape, np.dtype[Any]]
Jvp = Callable[[Value], Value]
_NEEDS = {
    "vjp": "gradients and Hessian actions",
    "jvp": "tangents, Jacobians and Hessian actions",
    "hvp": "Hessian actions",
}


class Rules(NamedTuple):
    name: str
    function: Callable[..., Any]
    vjp: Callable[..., Any] | None
    jvp: Callable[..., Any] | None
    hvp: Callable[..., Any] | None
    batched: bool
    pointwise: bool | tuple[int, ...]


class Call(NamedTuple):
    """The arguments of one call, but for its operands."""

    template: Sequence[Any]
    settings: dict[str, Any]
    copied: Callable[[Any], Any]

    def __call__(self, function: Callable[..., Any], xs: Values, *first: Any) -> Any:
        # Compiled solvers like to overwrite what they are given.
        args, settings = self.copied(([*first, *self.spread(xs, lambda arg: arg)], self.settings))
        return function(*args, **settings)

    def places(self) -> list[int]:
        """The position of each operand among the arguments."""
        return [position for position, arg in enumerate(self.template) if arg is OPERAND]

    def spread(self, operands: Values, other: Callable[[Any], Any]) -> list[Any]:
        given = iter(operands)
        return [next(given) if arg is OPERAND else other(arg) for arg in self.template]


class Outputs:
    """An operation has one output, so several lie flat in it, one after the other."""

    def __init__(self, name: str, result: Any) -> None:
        self.is_tuple = isinstance(result, tuple)
        parts = result if self.is_tuple else (result,)
        if not parts:
            raise InputError(f"The primitive {name!r} returned no output.")
        self.kinds = [_kind(_numbers(part, f"The primitive {name!r}")) for part in parts]
        self.ends = list(accumulate((prod(shape) for shape, _ in self.kinds), initial=0))
        self.shape = (self.ends[-1],) if self.is_tuple else self.kinds[0][0]
        dtypes = [dtype for _, dtype in self.kinds]
        self.dtype = np.result_type(float, *dtypes) if self.is_tuple else dtypes[0]

    def parts(self) -> Iterator[tuple[slice, ShapeAndType]]:
        return zip((slice(*ends) for ends in pairwise(self.ends)), self.kinds)

    def packed(self, parts: Values, batch: Shape = ()) -> Value:
        if not self.is_tuple:
            return parts[0].astype(self.dtype, copy=False)
        flat = [part.reshape((*batch, prod(kind[0]))) for part, kind in zip(parts, self.kinds)]
        return np.concatenate(flat, axis=-1, dtype=self.dtype)

    def unpacked(self, packed: Value, is_derivative: bool = False) -> Any:
        if not self.is_tuple:
            return packed
        parts = []
        for part, (shape, dtype) in self.parts():
            entries = packed[..., part].reshape(packed.shape[:-1] + shape)
            entries = entries if dtype.kind == "c" else entries.real
            parts.append((entries if is_derivative else entries.astype(dtype, copy=False))[()])
        return tuple(parts)


class BlackBox(Opaque):
    """A function that tapekit cannot look into. Its sparse Jacobian is found from its tangents."""

    outputs: Outputs

    def jacobian(
        self, position: int, g: Value, output: int | None, y: Value, xs: Values
    ) -> Matrix | None:
        from scipy import sparse

        if self.outputs.dtype.kind == "c" or any(map(np.iscomplexobj, xs)):
            return None

        def jvp(part: slice, batch: Value) -> Value:
            ts = replaced([None] * len(xs), position, batch)
            if output is None:
                found = self.tangent(ts, y, xs)
            else:
                active = tuple(k in (position, output) for k in range(len(xs)))
                found = self.second_order(g, ts, None, None, y, xs, active)[output]
            return found.reshape(len(batch), -1)[:, part]

        parts = [(part, shape) for part, (shape, _) in self.outputs.parts()]
        blocks = []
        for part, shape in parts if output is None else [(slice(None), xs[output].shape)]:
            block = self.block(partial(jvp, part), position, output, xs[position].shape, shape)
            if block is None:
                return None
            blocks.append(block)
        return blocks[0] if len(blocks) == 1 else sparse.vstack(blocks, format="csr")

    @abstractmethod
    def block(
        self, jvp: Jvp, position: int, output: int | None, source: Shape, target: Shape
    ) -> Matrix | None:
        """The part of `jacobian` for one result, of the shape `target`. None if it is dense."""


class Custom(BlackBox):
    def __init__(self, rules: Rules, call: Call, xs: Values, result: Any) -> None:
        """`result` is the function's at `xs`. The first `apply` gives it, and saves a run."""
        self.name, self.rules, self.call = rules.name, rules, call
        self.inputs = list(map(_kind, xs))
        with stop_annotating():
            self.outputs = Outputs(rules.name, result)
            self._first = [self._output(result)]

    def apply(self, *xs: Value) -> Value:
        if self._first:
            return self._first.pop()
        return self._output(self.call(self.rules.function, xs))

    def _output(self, result: Any) -> Value:
        parts = result if isinstance(result, tuple) else (result,)
        parts = tuple(_numbers(part, f"The primitive {self.name!r}") for part in parts)
        kinds = list(map(_kind, parts))
        if kinds != self.outputs.kinds:
            now, then = (
                ", ".join(f"{t}{list(s)}" for s, t in k) for k in (kinds, self.outputs.kinds)
            )
            raise BranchError(
                f"The primitive {self.name!r} returns {now} here, and returned {then} when it was "
                f"recorded. Keep the shapes and types fixed, or use tapekit.trace, which records "
                f"again."
            )
        return self.outputs.packed([np.array(part) for part in parts])[()]

    def reads(self, active: Mask) -> Iterable[int]:
        return (OUTPUT, *range(len(active)))

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        def once(ts: Values, batch: Shape) -> Values:
            given = self._run("jvp", xs, y, self._tangents(ts, batch))
            each = self._each(
                given, "jvp", len(self.outputs.kinds), self.outputs.is_tuple, "output"
            )
            parts = [
                self._aligned(part, batch + shape, dtype, "jvp", f"output {position}")
                if dtype.kind in "fc"
                else np.zeros(batch + shape)
                for position, (part, (shape, dtype)) in enumerate(zip(each, self.outputs.kinds))
            ]
            return [self.outputs.packed(parts, batch)[()]]

        return over_batch(once, ts, self._batch(ts), self.rules.batched)[0]

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        def once(gs: Values, batch: Shape) -> Values:
            given = self._run("vjp", xs, y, self.outputs.unpacked(gs[0], is_derivative=True))
            return self._shares(given, "vjp", batch, active)

        return over_batch(once, [g], batch_of(g, self.outputs.shape), self.rules.batched)

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        def once(ts: Values, batch: Shape) -> Values:
            adjoint = self.outputs.unpacked(g, is_derivative=True)
            given = self._run("hvp", xs, y, adjoint, self._tangents(ts, batch))
            return self._shares(given, "hvp", batch, active)

        bends = over_batch(once, ts, self._batch(ts), False)
        return plus_cotangent(self, bends, h, y, xs, active)

    def block(
        self, jvp: Jvp, position: int, output: int | None, source: Shape, target: Shape
    ) -> Matrix | None:
        declared, places = self.rules.pointwise, self.call.places()
        if not declared:
            return None
        matrix = pointwise_jacobian(jvp, source, prod(target), DOUBLE, fewest=2)
        is_promised = declared is True or places[position] in declared
        if matrix is not None or output is not None or not is_promised:
            return matrix
        is_meant = declared is not True or len(places) == 1
        has_points = _share_an_axis(source, target) or (is_meant and prod(source) > MOST_FEATURES)
        # Rules that are a little inexact, as by differences, get the dense Jacobian.
        if has_points and pointwise_jacobian(jvp, source, prod(target), SINGLE, fewest=2) is None:
            raise InputError(
                f"The primitive {self.name!r} is declared pointwise, but by its jvp rule one "
                f"point's result depends on other points of argument {places[position]}. Points "
                f"lie along the first or the last axes, with at most {MOST_FEATURES} inputs each. "
                f"Leave out pointwise=, or list the arguments that hold points, as in "
                f"pointwise=[0]."
            )
        return None

    def _batch(self, ts: Values) -> Shape:
        return next(batch_of(t, shape) for t, (shape, _) in zip(ts, self.inputs) if t is not None)

    def _tangents(self, ts: Values, batch: Shape) -> Any:
        filled = [
            np.zeros(batch + shape, np.result_type(dtype, float))[()] if t is None else t
            for t, (shape, dtype) in zip(ts, self.inputs)
        ]
        zero = np.zeros(batch)[()]
        each = self.call.spread(filled, lambda arg: zero if isinstance(arg, int) else None)
        return each[0] if len(each) == 1 else tuple(each)

    def _run(self, rule: str, xs: Values, y: Value, *derivatives: Any) -> Any:
        function = getattr(self.rules, rule)
        if function is None:
            raise MissingRuleError(
                f"The primitive {self.name!r} has no {rule} rule, which {_NEEDS[rule]} need. "
                f"Pass {rule}= to tapekit.primitive."
            )
        return self.call(function, xs, *derivatives, self.outputs.unpacked(y))

    def _shares(self, given: Any, rule: str, batch: Shape, active: Mask) -> Values:
        template = self.call.template
        each = self._each(given, rule, len(template), len(template) > 1, "positional argument")
        # A complex output gives a real input a complex share, whose real part is the derivative.
        widest = self.outputs.dtype if self.outputs.dtype.kind == "c" else float
        return [
            self._aligned(each[i], batch + shape, np.result_type(dtype, widest), rule, f"input {i}")
            if wanted
            else None
            for i, (shape, dtype), wanted in zip(self.call.places(), self.inputs, active)
        ]

    def _each(self, given: Any, rule: str, count: int, is_tuple: bool, what: str) -> Sequence[Any]:
        if not is_tuple:
            return given if isinstance(given, tuple) and len(given) == 1 else [given]
        if isinstance(given, int | float) and given == 0:
            return [0] * count
        if not isinstance(given, tuple | list) or len(given) != count:
            found = len(given) if isinstance(given, tuple | list) else f"a {type(given).__name__}"
            raise InputError(
                f"The {rule} rule of {self.name!r} has to return a tuple of {count}, one for each "
                f"{what}, and returned {found}."
            )
        return given

    def _aligned(self, given: Any, shape: Shape, dtype: Any, rule: str, what: str) -> Value:
        who = f"The {rule} rule of {self.name!r}"
        if given is None:
            raise MissingRuleError(
                f"{who} returned None for {what}, whose derivative is needed. Return the "
                f"derivative, or 0 if it is zero."
            )
        found = _numbers(given, who)
        if not found.ndim and found == 0:
            return np.zeros(shape, dtype)[()]
        lengths, wanted = ([n for n in each if n != 1] for each in (found.shape, shape))
        if lengths != wanted and found.shape != (prod(shape),):
            raise InputError(f"{who} returned shape {found.shape} for {what}, and not {shape}.")
        if found.dtype.kind == "c" and dtype.kind != "c":
            raise InputError(f"{who} returned complex values for {what}, which is real.")
        return np.array(found, dtype).reshape(shape)[()]


def _share_an_axis(source: Shape, target: Shape) -> bool:
    """Whether an argument could hold the points of a result. Shared weights do not."""
    source, target = (tuple(n for n in shape if n != 1) for shape in (source, target))
    if not (source and target):
        return False
    return source[0] == target[0] or source[-1] == target[-1] or prod(source) == prod(target)


def over_batch(
    once: Callable[[Values, Shape], Values], derivatives: Values, batch: Shape, is_batched: bool
) -> Values:
    """Run a rule that takes one derivative, or a batch, on what may be either."""
    if is_batched == bool(batch):
        return once(derivatives, batch)
    if is_batched:
        parts = once([None if d is None else d[None] for d in derivatives], (1,))
        return [None if part is None else part[0] for part in parts]
    rows = [once([None if d is None else d[i] for d in derivatives], ()) for i in range(batch[0])]
    return [None if column[0] is None else np.stack(column) for column in zip(*rows)]


def _numbers(value: Any, who: str) -> Value:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.empty((), object)
    if array.dtype.kind not in "biufc":
        raise InputError(
            f"{who} returned a {type(value).__name__}, where an array of numbers or a tuple of "
            f"such arrays was expected."
        )
    return array


def _kind(value: Value) -> ShapeAndType:
    """Floats are in double precision on the tape."""
    dtype = {"f": float, "c": complex}.get(value.dtype.kind, value.dtype)
    return value.shape, np.dtype(dtype)

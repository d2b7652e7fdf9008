"""A framework's function as one operation of the tape."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import compress
from math import prod
from pickle import PicklingError
from typing import Any, NoReturn

import numpy as np

from tapekit.errors import BranchError
from tapekit.ir.builder import spread
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.base import Matrix, batch_of
from tapekit.ops.custom import BlackBox, Jvp, Outputs, over_batch
from tapekit.ops.opaque import plus_cotangent
from tapekit.ops.pointwise import DOUBLE, SINGLE, pointwise_jacobian

LinearMap = Callable[[Values], Values]


class Trace(ABC):
    """A pure function from a list of arrays to a list of arrays, with its derivatives at `xs`.

    Derivatives of the inputs are listed for the `active` ones alone. Those of the outputs are
    listed for the `continuous` ones. None is zero.
    """

    framework: str
    name: str
    continuous: list[bool]
    is_double = True
    """Whether it computes in double precision."""
    conjugates = True
    """Whether the framework's complex cotangents are the conjugates of the tape's."""

    @abstractmethod
    def apply(self, xs: Values) -> Values:
        """The outputs."""

    @abstractmethod
    def jvp(self, xs: Values, active: Mask) -> LinearMap:
        """From the inputs' tangents to the outputs'."""

    @abstractmethod
    def vjp(self, xs: Values, active: Mask) -> LinearMap:
        """From the outputs' cotangents to the inputs'."""

    @abstractmethod
    def hvp(self, xs: Values, active: Mask, gs: Values) -> LinearMap:
        """From the inputs' tangents, of which some may be None, to those of `vjp(gs)`."""

    def pinned(self) -> Callable[[], None]:
        """A check that raises once the function is no longer what it is now."""
        return lambda: None


class FrameworkOp(BlackBox):
    def __init__(self, trace: Trace, xs: Values) -> None:
        self.name, self._trace, self._check = trace.name, trace, trace.pinned()
        self._shapes = [x.shape for x in xs]
        results = list(map(widened, trace.apply(xs)))
        self.outputs = Outputs(self.name, tuple(results) if len(results) > 1 else results[0])
        self.differentiable = any(trace.continuous)
        self._first = [results]
        """What the first `apply` gives, which saves a run."""

    def __reduce__(self) -> NoReturn:
        raise PicklingError(f"it runs {self._trace.framework}")

    def apply(self, *xs: Value) -> Value:
        self._check()
        results = self._first.pop() if self._first else list(map(widened, self._trace.apply(xs)))
        now, then = [y.shape for y in results], [shape for shape, _ in self.outputs.kinds]
        if now != then:
            raise BranchError(
                f"{self.name!r} returns shapes {now} here, and returned {then} when it was "
                f"recorded. Keep them fixed, or use tapekit.trace, which records again."
            )
        return self.outputs.packed(results)[()]

    def reads(self, active: Mask) -> Iterable[int]:
        return range(len(active))

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        active = tuple(t is not None for t in ts)
        jvp, shapes = self._trace.jvp(xs, active), [shape for shape, _ in self.outputs.kinds]

        def once(ts: Values) -> Values:
            found = spread(jvp(list(compress(ts, active))), self._trace.continuous)
            return [self.outputs.packed(list(map(_filled, found, shapes)))[()]]

        return self._over_batch(once, ts, self._shapes)[0]

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        vjp = self._trace.vjp(xs, active)

        def once(gs: Values) -> Values:
            return self._of_inputs(vjp(self._of_outputs(gs[0])), active)

        return self._over_batch(once, [g], [self.outputs.shape])

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        hvp = self._trace.hvp(xs, active, self._of_outputs(g))

        def once(ts: Values) -> Values:
            return self._of_inputs(hvp(list(compress(ts, active))), active)

        return plus_cotangent(self, self._over_batch(once, ts, self._shapes), h, y, xs, active)

    def block(
        self, jvp: Jvp, position: int, output: int | None, source: Shape, target: Shape
    ) -> Matrix | None:
        tolerance = DOUBLE if self._trace.is_double else SINGLE
        return pointwise_jacobian(jvp, source, prod(target), tolerance)

    def _of_outputs(self, g: Value) -> Values:
        """The cotangent as the framework takes it."""
        parts = self.outputs.unpacked(g, is_derivative=True) if self.outputs.is_tuple else [g]
        return list(map(self._converted, compress(parts, self._trace.continuous)))

    def _of_inputs(self, found: Values, active: Mask) -> Values:
        """The framework's cotangents as the tape takes them."""
        filled = map(_filled, found, compress(self._shapes, active))
        return spread(list(map(self._converted, filled)), active)

    def _converted(self, cotangent: Value) -> Value:
        return cotangent.conj() if self._trace.conjugates else cotangent

    def _over_batch(self, once: LinearMap, derivatives: Values, shapes: list[Shape]) -> Values:
        self._check()
        batch = next(batch_of(d, shape) for d, shape in zip(derivatives, shapes) if d is not None)
        return over_batch(lambda each, _: once(each), derivatives, batch, is_batched=False)


def _filled(derivative: Value, shape: Shape) -> Value:
    return (np.zeros(shape) if derivative is None else widened(derivative))[()]


def widened(value: Any) -> Any:
    """Floats are in double precision on the tape. NumPy knows bfloat16 by no kind."""
    if value.dtype.kind in "biu" or value.dtype in (float, complex):
        return value
    return value.astype(complex if value.dtype.kind == "c" else float)

"""A traced TensorFlow function as one operation of the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress
from math import prod

import numpy as np
from scipy import sparse

from tapekit.errors import BranchError
from tapekit.ir.builder import spread
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.base import Matrix, batch_of
from tapekit.ops.custom import Outputs, over_batch
from tapekit.ops.opaque import Opaque, plus_cotangent
from tapekit.tensorflow.pointwise import pointwise_jacobian
from tapekit.tensorflow.traces import Trace


class TensorFlowOp(Opaque):
    def __init__(self, trace: Trace, xs: Values) -> None:
        self.name, self._trace, self._state = trace.name, trace, trace.state()
        self._shapes = [x.shape for x in xs]
        results = _widened(trace.apply(xs))
        self.outputs = Outputs(self.name, tuple(results) if len(results) > 1 else results[0])
        self.differentiable = any(trace.continuous)
        self._first = [results]
        """What the first `apply` gives, which saves a run."""

    def apply(self, *xs: Value) -> Value:
        self._trace.check_state(self._state)
        results = self._first.pop() if self._first else _widened(self._trace.apply(xs))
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
        def once(ts: Values) -> Values:
            parts = zip(self._tangents(ts, xs), self.outputs.kinds)
            filled = [np.zeros(shape) if t is None else t for t, (shape, _) in parts]
            return [self.outputs.packed(filled)[()]]

        return self._over_batch(once, ts, self._shapes)[0]

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        def once(gs: Values) -> Values:
            return _shares(self._trace.pull(xs, active, self._adjoints(gs[0])), active)

        return self._over_batch(once, [g], [self.outputs.shape])

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        def once(ts: Values) -> Values:
            given = list(compress(ts, active))
            return _shares(self._trace.curvature(xs, active, self._adjoints(g), given), active)

        return plus_cotangent(self, self._over_batch(once, ts, self._shapes), h, y, xs, active)

    def jacobian(
        self, position: int, g: Value, output: int | None, y: Value, xs: Values
    ) -> Matrix | None:
        if g is not None or "c" in (self.outputs.dtype.kind, xs[position].dtype.kind):
            return None
        self._trace.check_state(self._state)

        def push(output: int, t: Value) -> Value:
            return self._tangents([t if i == position else None for i in range(len(xs))], xs)[
                output
            ]

        blocks = []
        for k, (shape, _) in enumerate(self.outputs.kinds):
            is_double = self._trace.result_types[k].size == 8
            block = pointwise_jacobian(
                partial(push, k), self._shapes[position], prod(shape), is_double
            )
            if block is None:
                return None
            blocks.append(block)
        return sparse.vstack(blocks, format="csr")

    def _tangents(self, ts: Values, xs: Values) -> Values:
        """One for each output."""
        active = tuple(t is not None for t in ts)
        found = self._trace.push(xs, active, list(compress(ts, active)))
        return spread(_widened(found), self._trace.continuous)

    def _adjoints(self, g: Value) -> Values:
        parts = self.outputs.unpacked(g, is_derivative=True) if self.outputs.is_tuple else [g]
        return [part.conj() for part in compress(parts, self._trace.continuous)]

    def _over_batch(
        self, once: Callable[[Values], Values], derivatives: Values, shapes: list[Shape]
    ) -> Values:
        self._trace.check_state(self._state)
        batch = next(batch_of(d, shape) for d, shape in zip(derivatives, shapes) if d is not None)
        return over_batch(lambda each, _: once(each), derivatives, batch, is_batched=False)


def _shares(found: Values, active: Mask) -> Values:
    """TensorFlow's adjoints are the conjugates of the tape's."""
    return spread([None if share is None else share.conj() for share in _widened(found)], active)


def _widened(values: Values) -> Values:
    """Floats are in double precision on the tape. NumPy knows bfloat16 by no kind."""
    return [
        value
        if value is None or value.dtype.kind in "biu"
        else value.astype(complex if value.dtype.kind == "c" else float, copy=False)
        for value in values
    ]

"""Runs a derivative so that it tells a structural zero from an accidental one.

`0 * inf` is NaN. That is the honest answer where the zero merely happens, as in `sqrt(x)**2` at 0.
It is not where an entry cannot matter, as in the branch that `where` does not take.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tapekit.ad.disk import FromDisk, ToDisk
from tapekit.ir.calls import mapped
from tapekit.ir.function import Function, memoised
from tapekit.ir.op import Op
from tapekit.ir.scan import Scan, Stacking, ZerosLike, restacked
from tapekit.ir.types import Spec, Value, Values
from tapekit.ops.arithmetic import Derived


class Marked(NamedTuple):
    """A derivative, with `marks` that are NaN where an entry can matter and zero elsewhere."""

    value: Value
    marks: Value


def marked(seed: Value) -> Marked:
    return Marked(seed, np.where(seed == 0, 0 * seed, np.nan)[()])


def unmarked(result: Value) -> Value:
    return result.value if isinstance(result, Marked) else result


def has_nan(results: Iterable[Value]) -> bool:
    """Whether any array or scalar among `results` holds a NaN."""
    return any(isinstance(each, np.ndarray | np.generic) and _has_nan(each) for each in results)


def _has_nan(result: Value) -> bool:
    # NaN alone differs from itself, and a sum of squares is NaN only if an entry is.
    if result.ndim and result.dtype.kind == "f" and result.flags.c_contiguous:
        result = np.vdot(result, result)
    return bool(np.isnan(result).any() if result.ndim else result != result)


@memoised
def masked(function: Function) -> Function:
    """`function` on `Marked` seeds. A product is zero where a factor cannot matter."""
    return mapped(function, lambda node, specs: _on_marks(node.op))


def _on_marks(op: Op) -> Op:
    if isinstance(op, Scan | ZerosLike):
        return restacked(op, _MarkedStacking(), masked)
    return op if isinstance(op, ToDisk | FromDisk) or op.has_effect else _Masked(op)


class _MarkedStacking(Stacking):
    def rows(self, whole: Value, spec: Spec, length: int) -> Sequence[Value]:
        rows = partial(super().rows, spec=spec, length=length)
        return list(map(Marked, *map(rows, whole))) if isinstance(whole, Marked) else rows(whole)

    def stacked(self, rows: Values, spec: Spec) -> Value:
        stacked = partial(super().stacked, spec=spec)
        return Marked(*map(stacked, zip(*rows))) if isinstance(rows[0], Marked) else stacked(rows)

    def zeros(self, spec: Spec, like: Value, like_spec: Spec) -> Value:
        return marked(super().zeros(spec, unmarked(like), like_spec))


class _Masked(Op):
    def __init__(self, op: Op) -> None:
        self.op, self.name, self.is_multiple = op, op.name, op.is_multiple

    def _run(self, xs: Values) -> Value:
        return self.op.apply(np.array(xs[0], order="C") if self.op.in_place else xs[0], *xs[1:])

    def apply(self, *xs: Value) -> Value:
        op, marks = self.op, [x.marks for x in xs if isinstance(x, Marked)]
        if not marks:
            return self._run(xs) if xs else op.apply()
        values = list(map(unmarked, xs))
        result = self._run(values)
        if isinstance(op, Derived) and op.is_entrywise:
            is_absent = reduce(np.logical_or, [each == 0 for each in marks], op.absent(values))
            result = np.where(is_absent, 0.0, result)[()]
            return Marked(result, np.where(is_absent, 0.0, np.nan * result)[()])
        if isinstance(op, Derived) and op.passes_marks:
            passed = self._run([x.marks if isinstance(x, Marked) else x for x in xs])
        else:  # A solver or a user's function must not be handed a NaN of ours.
            passed = [np.nan * part for part in result] if self.is_multiple else np.nan * result
        return list(map(Marked, result, passed)) if self.is_multiple else Marked(result, passed)

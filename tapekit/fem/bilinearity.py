"""Proves from its recording that a form is bilinear at each quadrature point by itself.

Most are. One that takes a mean over a cell, as against locking, is not. The proof looks at no
taped value, so it holds at every point.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Value
from tapekit.ops import moves
from tapekit.ops.contraction import Contraction
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.indexing import SetSlice, Slice
from tapekit.ops.sums import Sum
from tapekit.sweeps.closure import Closure

TRIAL, TEST = 1, 2
_LAST = -2, -1
_VIEWS = Slice, moves.Transpose, moves.Diagonal, moves.Reshape, moves.Broadcast, moves.Copy


class _Linear(NamedTuple):
    """A value that is linear in the functions whose bits are in `roles`."""

    roles: int
    axes: tuple[int, ...]
    """Those of the cells and of the points, from the end."""


_ZERO = _Linear(0, ())
_Fact = _Linear | None
"""None stands for a value that depends on neither function."""


def is_bilinear(form: Closure, roles: Sequence[int], points: Shape) -> bool:
    """`roles` are those of its first inputs, whose last axes have the shape `points`."""
    facts: dict[int, _Fact] = {s: _Linear(role, _LAST) for s, role in zip(form.inputs, roles)}
    facts.update({slot: _ZERO for slot in form.captured if not form.store.values[slot].any()})
    for op, inputs, (output,), _ in form.nodes:
        shape = form.graph.spec(inputs[0]).shape
        facts[output] = _after(op, [facts.get(slot) for slot in inputs], shape, points)
        if facts[output] in (None, _ZERO):
            return False
    return facts.get(form.outputs[0]) == _Linear(TRIAL | TEST, _LAST)


def _after(op: Op, xs: Sequence[_Fact], shape: Shape, points: Shape) -> _Fact:
    """What is known of the output. None says that it is not linear, or may not be."""
    first = xs[0] or _ZERO
    if isinstance(op, _VIEWS):
        axes = _followed(op.forward, shape, first.axes, points)
        return None if axes is None else first._replace(axes=axes)
    if isinstance(op, Sum) and set(op.axes).isdisjoint(first.axes):
        gone = () if op.keepdims else op.axes
        return first._replace(axes=tuple(k + sum(j > k for j in gone) for k in first.axes))
    if isinstance(op, Contraction):
        return _product([_contracted(x, own, op.output) for x, own in zip(xs, op.labels)])
    if isinstance(op, Elementwise):
        return _elementwise(op.name, xs)
    is_apart = isinstance(op, moves.Stack | moves.Concatenate) and op.axis < _LAST[0]
    if isinstance(op, SetSlice) and shape[-2:] == points:
        is_apart = _followed(lambda x: x[op.index], shape, _LAST, points) == _LAST
    joined = _sum(xs)
    return joined if is_apart and joined and joined.axes == _LAST else None


def _elementwise(name: str, xs: Sequence[_Fact]) -> _Fact:
    if name in ("add", "subtract", "negative", "positive", "conjugate"):
        return _sum(xs)
    if name == "where" and xs[0] in (None, _ZERO):
        return _sum(xs[1:])
    is_product = name == "multiply" or (name == "divide" and xs[1] is None)
    return _product(xs) if is_product else None


def _sum(xs: Sequence[_Fact]) -> _Fact:
    terms = set(xs) - {_ZERO}
    return terms.pop() if len(terms) == 1 else None


def _product(xs: Sequence[_Fact]) -> _Fact:
    a, *others = [x for x in xs if x and x.roles]
    b = others[0] if others else a._replace(roles=0)
    is_linear = not a.roles & b.roles and a.axes == b.axes and len(a.axes) == 2
    return a._replace(roles=a.roles | b.roles) if is_linear else None


def _contracted(x: _Fact, labels: Sequence[int], output: Sequence[int]) -> _Fact:
    """With the axes that are left, as they lie in the output."""
    kept = [labels[axis] for axis in (x or _ZERO).axes if labels[axis] in output]
    return x and x._replace(axes=tuple(output.index(label) - len(output) for label in kept))


def _followed(
    view: Callable[[Value], Value], shape: Shape, axes: Sequence[int], points: Shape
) -> tuple[int, ...] | None:
    """Where the two `axes` lie in a view, if both are whole and in order. Their strides tell."""
    own = np.empty(points, bool).reshape(*points, *[1] * (len(shape) - 2))
    seen = view(np.broadcast_to(np.moveaxis(own, (0, 1), axes), shape))
    steps: list[Shape] = list(zip(seen.shape, seen.strides))
    wanted = points, (points[1], 1)
    if not (set(wanted).issubset(steps) and np.may_share_memory(seen, own)):
        return None
    return tuple(steps.index(step) - len(steps) for step in wanted)

"""Integers in kernels, which hold them as doubles.

That is exact while they are small. Their ranges show so where they can, and elsewhere the kernel
checks it. A failed check hands the sweep to the interpreter.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any

import numpy as np

from tapekit.compile.body import Body, Decomposition, Range, Starts
from tapekit.ir.builder import Var
from tapekit.ir.types import Shape, Spec
from tapekit.ops.elementwise import WHERE
from tapekit.ops.indexing import Locate
from tapekit.ops.rules import RULES

_EXACT, _SMALL = 2**53, 2**31
MOST_TERMS = _EXACT // _SMALL
"""A sum of so many small integers is exact."""

Ranging = Callable[..., Range | None]
"""The range of a result from those of the operands. None is unknown."""


def _at_corners(function: Callable[..., int]) -> Ranging:
    def ranging(*ranges: Range) -> Range:
        values = [function(*corner) for corner in product(*ranges)]
        return min(values), max(values)

    return ranging


def any_of(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


RANGINGS: dict[str, Any] = {
    "add": _at_corners(operator.add),
    "subtract": _at_corners(operator.sub),
    "multiply": _at_corners(operator.mul),
    "negative": _at_corners(operator.neg),
    "maximum": _at_corners(max),
    "minimum": _at_corners(min),
    "absolute": lambda a: (0, max(map(abs, a))),
    "sign": lambda a: (-1, 1),
    "where": lambda mask, a, b: any_of(a, b),
    "remainder": lambda a, b: (0, b[1] - 1) if b[0] > 0 else None,
    "floor_divide": lambda a, b: _at_corners(operator.floordiv)(a, b) if b[0] > 0 else None,
}
"""The rules that give for doubles what they give for integers."""


def of_integers(
    inner: Decomposition, specs: Sequence[Spec], ranging: Ranging | None
) -> Decomposition:
    """`inner`, with the checks that keep it exact. `specs` ends with the output's."""
    masks = tuple(spec.dtype == bool for spec in specs[:-1])
    details = masks, specs[-1].dtype, ranging, inner.build, *inner.details
    return Decomposition(_checked, details, inner.starts)


def _checked(
    body: Body,
    xs: list[Var],
    shape: Shape,
    starts: Starts,
    masks: Sequence[bool],
    dtype: np.dtype,
    ranging: Ranging | None,
    build: Callable[..., Var],
    *details: object,
) -> Var:
    largest = _EXACT // 4 if ranging else _SMALL
    ranges = []
    for x, is_mask in zip(xs, masks):
        if not is_mask and not body.is_within(x, -largest, largest):
            body.within(x, -_SMALL, _SMALL)
        ranges.append((0, 1) if is_mask else body.ranges[x.slot])
    made = build(body, xs, shape, starts, *details)
    return (
        made if dtype.kind == "b" else _as_integer(body, made, dtype, ranging and ranging(*ranges))
    )


def _as_integer(body: Body, x: Var, dtype: np.dtype, known: Range | None) -> Var:
    """Adding zero clears the sign of `-1 * 0`, which `copysign` or `arctan2` would see."""
    x = body.elementwise(RULES[np.add], x.shape, body.stopped(x), body.filled(x.shape, 0))
    if known is not None:
        body.ranges[x.slot] = known
    limits = np.iinfo(dtype)
    if not body.is_within(x, max(limits.min, -_EXACT), min(limits.max, _EXACT)):
        body.within(x, max(limits.min, -_SMALL), min(limits.max, _SMALL))
    return x


def converted(body: Body, xs: list[Var], shape: Shape, starts: Starts, dtype: np.dtype) -> Var:
    x = body.stopped(xs[0])
    if dtype.kind == "b":
        return body.elementwise(RULES[np.not_equal], shape, x, body.filled(shape, 0))
    return _as_integer(body, body.elementwise(RULES[np.trunc], shape, x), dtype, None)


def locating(op: Locate, specs: Sequence[Spec]) -> Decomposition | str:
    is_all_taped = len(specs) - 1 == len(op.template) == len(op.operand_shape)
    if not is_all_taped or any(spec.dtype == bool for spec in specs):
        return "its index mixes taped integers with slices or constants"
    return Decomposition(_located, op.operand_shape)


def _located(body: Body, xs: list[Var], shape: Shape, starts: Starts, *lengths: int) -> Var:
    def apply(function: np.ufunc, a: Var, b: Var | int) -> Var:
        other = body.filled(a.shape, b) if isinstance(b, int) else b
        return body.elementwise(
            RULES[function], np.broadcast_shapes(a.shape, other.shape), a, other
        )

    parts = []
    for axis, (x, length) in enumerate(zip(xs, lengths)):
        if not body.is_within(body.within(x, -length, length - 1), 0, length):
            x = body.elementwise(WHERE, x.shape, apply(np.less, x, 0), apply(np.add, x, length), x)
        parts.append(apply(np.multiply, x, prod(lengths[axis + 1 :])))
    positions = reduce(lambda a, b: apply(np.add, a, b), parts)
    body.ranges[positions.slot] = 0, prod(lengths) - 1
    return positions

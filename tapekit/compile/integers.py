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
from tapekit.ir.types import Shape, Spec, Value
from tapekit.ops.elementwise import WHERE
from tapekit.ops.indexing import Locate, flat_positions, hollow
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


def divided(body: Body, xs: list[Var], shape: Shape, starts: Starts, name: str) -> Var:
    """No quotient of such integers is rounded to a whole number, so `fmod` is not needed."""

    def apply(function: np.ufunc, *operands: Var) -> Var:
        return body.elementwise(RULES[function], shape, *operands)

    quotient = apply(np.floor, apply(np.divide, *xs))
    if name == "floor_divide":
        return quotient
    return apply(np.subtract, xs[0], apply(np.multiply, quotient, xs[1]))


def converted(body: Body, xs: list[Var], shape: Shape, starts: Starts, dtype: np.dtype) -> Var:
    x = body.stopped(xs[0])
    if dtype.kind == "b":
        return body.elementwise(RULES[np.not_equal], shape, x, body.filled(shape, 0))
    return _as_integer(body, body.elementwise(RULES[np.trunc], shape, x), dtype, None)


def locating(op: Locate, specs: Sequence[Spec]) -> Decomposition | str:
    """Constants in an index may differ from turn to turn, and would need code for each."""
    entries = [entry for entry in op.template if entry is not Locate.TAPED]
    if not all(entry is None or entry is ... or isinstance(entry, slice) for entry in entries):
        return "its index mixes taped integers with constant ones"
    if any(spec.dtype == bool for spec in specs):
        return "its index is a mask"
    key = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in op.template]
    return Decomposition(_located, (op.operand_shape, *key))


def _located(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, lengths: Shape, *key: Any
) -> Var:
    def apply(function: np.ufunc, a: Var, b: Var | int) -> Var:
        other = body.filled(a.shape, b) if isinstance(b, int) else b
        wide = np.broadcast_shapes(a.shape, other.shape)
        return body.elementwise(RULES[function], wide, a, other)

    def with_taped(entries: Value) -> tuple[Any, ...]:
        index = (slice(*x) if isinstance(x, tuple) else x for x in key)
        return tuple(entries if x is Locate.TAPED else x for x in index)

    parts, axes = [], [entry for entry in key if entry is not None]
    if ... in axes:
        axes[axes.index(...) : axes.index(...) + 1] = [...] * (len(lengths) - len(axes) + 1)
    for x, axis in zip(xs, (k for k, entry in enumerate(axes) if entry is Locate.TAPED)):
        length = lengths[axis]
        if not body.is_within(body.within(x, -length, length - 1), 0, length):
            x = body.elementwise(WHERE, x.shape, apply(np.less, x, 0), apply(np.add, x, length), x)
        parts.append(apply(np.multiply, x, prod(lengths[axis + 1 :])))
    positions = reduce(lambda a, b: apply(np.add, a, b), parts)
    if positions.shape != shape or len(xs) < len(lengths):
        # The slices add a constant. NumPy tells where it puts the axes of the index arrays.
        block = positions.shape
        first = hollow(lengths)[with_taped(np.zeros(0, int))].shape.index(0)
        rest = flat_positions(lengths, with_taped(np.zeros((1,) * len(block), int)))
        positions = body.reshape(positions, block + (1,) * (len(shape) - first - len(block)))
        positions = apply(np.add, positions, body.table(np.asarray(rest)))
    body.ranges[positions.slot] = 0, prod(lengths) - 1
    return positions

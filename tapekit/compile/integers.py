"""Integers in kernels, which hold them as doubles.

That is exact while they are small. Their ranges show so where they can, and elsewhere the kernel
checks it. A failed check hands the sweep to the interpreter.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from tapekit.backends.native.windows import Axis, window
from tapekit.compile.body import Body, Decomposition, Range, Starts
from tapekit.ir.builder import Var
from tapekit.ir.types import Shape, Spec, Value
from tapekit.ops.elementwise import WHERE
from tapekit.ops.indexing import Locate, flat_positions, hollow

EXACT, _SMALL = 2**53, 2**31
MOST_TERMS = EXACT // _SMALL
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
    largest = EXACT // 4 if ranging else _SMALL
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
    x = body.apply(np.add, body.stopped(x), 0)
    if known is not None:
        body.ranges[x.slot] = known
    limits = np.iinfo(dtype)
    if not body.is_within(x, max(limits.min, -EXACT), min(limits.max, EXACT)):
        body.within(x, max(limits.min, -_SMALL), min(limits.max, _SMALL))
    return x


def divided(body: Body, xs: list[Var], shape: Shape, starts: Starts, name: str) -> Var:
    """No quotient of such integers is rounded to a whole number, so `fmod` is not needed."""

    apply = body.apply
    quotient = apply(np.floor, apply(np.divide, *xs))
    if name == "floor_divide":
        return quotient
    return apply(np.subtract, xs[0], apply(np.multiply, quotient, xs[1]))


def converted(body: Body, xs: list[Var], shape: Shape, starts: Starts, dtype: np.dtype) -> Var:
    x = body.stopped(xs[0])
    if dtype.kind == "b":
        return body.apply(np.not_equal, x, 0)
    return _as_integer(body, body.apply(np.trunc, x), dtype, None)


def locating(op: Locate, specs: Sequence[Spec]) -> Decomposition | str:
    """A constant integer is an offset, and so may differ from turn to turn."""
    key = list[Hashable]()
    if any(spec.dtype == bool for spec in specs):
        return "its index is a mask"
    for entry in op.template:
        if isinstance(entry, slice):
            key.append((entry.start, entry.stop, entry.step))
        elif entry is None or entry is ... or entry is Locate.TAPED:
            key.append(entry)
        elif (given := np.asarray(entry)).dtype.kind not in "iu":
            return "its index is a mask"
        elif given.ndim:
            key.append(_Constant(given.shape, given.astype(float).tobytes()))
        else:
            key.append(int)
    indexed = _indexed(op.template, op.operand_shape)
    starts = [int(x) % length for x, length in indexed if x is not Locate.TAPED and not np.ndim(x)]
    return Decomposition(_located, (op.operand_shape, *key), tuple(starts))


@dataclass(frozen=True)
class _Constant:
    """An index array. Equal ones share their code."""

    shape: Shape
    doubles: bytes


def _indexed(index: Sequence[Any], values: Sequence[int]) -> list[tuple[Any, int]]:
    """The entries that are integers or arrays, each with the one of `values` for its axis."""
    entries = [entry for entry in index if entry is not None]
    gap = next((k for k, entry in enumerate(entries) if entry is ...), len(entries))
    after = entries[gap + 1 :]
    pairs = [*zip(entries[:gap], values), *zip(after, values[len(values) - len(after) :])]
    return [(entry, value) for entry, value in pairs if not isinstance(entry, slice)]


def _located(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, lengths: Shape, *key: Any
) -> Var:
    apply = body.apply

    def with_arrays(entries: Value) -> tuple[Any, ...]:
        return tuple(x if x is None or x is ... or type(x) is slice else entries for x in index)

    def counted_from_the_start(entry: Any, length: int) -> Var:
        if entry is int:
            at = window((length,), (), [Axis(None, next(offsets))])
            return body.discrete((), lambda terms: terms.read(terms.positions((length,)), at))
        if isinstance(entry, _Constant):
            return body.table(np.frombuffer(entry.doubles).reshape(entry.shape) % length)
        x = body.within(next(taped), -length, length - 1)
        if body.is_within(x, 0, length):
            return x
        return body.elementwise(WHERE, x.shape, apply(np.less, x, 0), apply(np.add, x, length), x)

    index, taped, offsets = (
        [slice(*x) if type(x) is tuple else x for x in key],
        iter(xs),
        iter(starts),
    )
    parts = [
        apply(np.multiply, counted_from_the_start(entry, lengths[axis]), prod(lengths[axis + 1 :]))
        for entry, axis in _indexed(index, range(len(lengths)))
    ]
    positions = body.total(parts)
    if positions.shape != shape or len(parts) < len(lengths):
        # The slices add a constant. NumPy tells where it puts the axes of the index arrays.
        block = positions.shape
        first = hollow(lengths)[with_arrays(np.zeros(0, int))].shape.index(0)
        rest = flat_positions(lengths, with_arrays(np.zeros((1,) * len(block), int)))
        positions = body.reshape(positions, block + (1,) * (len(shape) - first - len(block)))
        positions = apply(np.add, positions, body.table(np.asarray(rest)))
    body.ranges[positions.slot] = 0, prod(lengths) - 1
    return positions

"""Finds the entries of a segment that are zero at every point: those of `x - x`, and what follows.

The distance of a particle from itself is such a zero. Its root has no derivative, and needs none.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Value
from tapekit.ops import moves
from tapekit.ops.base import numbered
from tapekit.ops.elementwise import Elementwise
from tapekit.ops.indexing import Slice
from tapekit.ops.sums import Sum

_ROOTS = {"sqrt", "cbrt", "power", "float_power", "hypot"}
_MOVES = Slice, moves.Copy, moves.Reshape, moves.Transpose, moves.Broadcast, moves.Roll
_FOLLOW_THE_FIRST = {"negative", "absolute", "square", "divide", "rint", "sin", "sqrt"}
_NEED_BOTH = {"add", "subtract", "hypot"}


class Statement(NamedTuple):
    op: Op | None
    """None where it differs between the turns that share the segment."""
    operands: Sequence[int]
    """A statement's number, or `~k` for input `k`."""
    shape: Shape
    exponent: float | None
    """That of a power, if it is the same in every turn."""


class SteadyEntries:
    """Finds those zeros. `inf - inf` is no zero, but its NaN shows in the value anyway."""

    def __init__(self, statements: Sequence[Statement], shapes: Sequence[Shape]) -> None:
        self._statements, self._shapes = statements, shapes
        self._zeros: dict[int, Value] = {}

    def under_root(self, k: int, position: int) -> Value | None:
        """The mask of the steady zeros in an operand of statement `k`, if that is a root."""
        op, operands, _, exponent = self._statements[k]
        if not isinstance(op, Elementwise) or op.name not in _ROOTS:
            return None
        if exponent is not None and exponent % 1 == 0:
            return None
        mask = self._of(operands[position])
        return mask if np.any(mask) else None

    def _of(self, k: int) -> Value:
        # In order, since a chain of statements may be too long for recursion.
        needed, todo = set(), [k]
        for number in todo:
            if number >= 0 and number not in needed and number not in self._zeros:
                needed.add(number)
                todo += self._statements[number].operands
        for number in sorted(needed):
            mask = self._found(*self._statements[number])
            shape = self._statements[number].shape
            self._zeros[number] = np.broadcast_to(mask, shape) if np.any(mask) else False
        return self._zeros.get(k, False)

    def _found(
        self, op: Op | None, operands: Sequence[int], shape: Shape, exponent: float | None
    ) -> Value:
        masks = [self._zeros.get(k, False) for k in operands]
        if isinstance(op, Elementwise):
            if op.name == "subtract" and np.any(same := self._same_entries(*operands)):
                return same
            if op.name in _FOLLOW_THE_FIRST or (exponent or 0) > 0:
                return masks[0]
            if op.name == "multiply":
                return np.logical_or(*masks)
            return op.name in _NEED_BOTH and reduce(np.logical_and, masks)
        if op is None or masks[0] is False:
            return False
        if isinstance(op, Sum):
            return op.apply(~masks[0]) == 0
        return isinstance(op, _MOVES) and op.apply(masks[0].astype(float)) != 0

    def _same_entries(self, a: int, b: int) -> Value:
        (first, ahead), (second, behind) = self._moved_from(a), self._moved_from(b)
        if first != second:
            return False
        shape = self._shapes[~first] if first < 0 else self._statements[first].shape
        positions = numbered(shape).astype(float)
        return np.equal(
            *(reduce(lambda x, op: op.apply(x), ops, positions) for ops in (ahead, behind))
        )

    def _moved_from(self, k: int) -> tuple[int, list[Op]]:
        """The value whose entries it holds, and the moves that lead from there."""
        ops: list[Op] = []
        while k >= 0 and isinstance(op := self._statements[k].op, _MOVES):
            ops.insert(0, op)
            k = self._statements[k].operands[0]
        return k, ops

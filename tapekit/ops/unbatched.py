"""Opaque operations that have one algorithm for every order."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from tapekit.ir.op import OUTPUT
from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.base import batch_of
from tapekit.ops.opaque import Opaque, plus_cotangent


class Unbatched(Opaque):
    """Its `higher_order` gives the low orders too, and runs for each member of a batch."""

    fuses = False

    @abstractmethod
    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value: ...

    def reads(self, active: Mask) -> Iterable[int]:
        return *range(len(active)), OUTPUT

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        return _stacked(
            [[self.higher_order(None, [t], y, xs, ())] for t in _members(ts, xs)], ts, xs
        )[0]

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        found = [self.higher_order(each, [], y, xs, active) for (each,) in _members([g], [y])]
        return _stacked(found, [g], [y])

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        found = [self.higher_order(g, [t], y, xs, active) for t in _members(ts, xs)]
        return plus_cotangent(self, _stacked(found, ts, xs), h, y, xs, active)


def _batch(ts: Values, xs: Values) -> tuple[int, ...]:
    return max(batch_of(t, np.shape(x)) for t, x in zip(ts, xs) if t is not None)


def _members(ts: Values, xs: Values) -> list[Values]:
    return [[t if t is None else t[k] for t in ts] for k in np.ndindex(_batch(ts, xs))]


def _stacked(members: list[Values], ts: Values, xs: Values) -> Values:
    if not _batch(ts, xs):
        return members[0]
    return [None if parts[0] is None else np.stack(parts) for parts in zip(*members)]

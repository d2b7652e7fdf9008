"""Long lists of slots or nodes, in at most four bytes an entry. A tuple takes forty."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, cast

from tapekit.ir.types import Slots

_LONG = 24


class Packed(Sequence[int]):
    """Behaves as the tuple of `base` plus each of the `offsets`, which others may share."""

    __slots__ = ("base", "offsets")

    def __init__(self, offsets: array[int], base: int = 0) -> None:
        self.offsets, self.base = offsets, base

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[int]:
        return map(self.base.__add__, self.offsets) if self.base else iter(self.offsets)

    def __reversed__(self) -> Iterator[int]:
        return reversed(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(Packed(self.offsets[index], self.base))
        return self.base + self.offsets[index]

    def __contains__(self, number: Any) -> bool:
        return number - self.base in self.offsets

    def __add__(self, other: Sequence[int]) -> Slots:
        return (*self, *other)

    def __radd__(self, other: Sequence[int]) -> Slots:
        return (*other, *self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | Packed) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))


def packed(slots: Sequence[int]) -> Slots:
    """A compact tuple, for a list that is kept."""
    return tuple(slots) if len(slots) < _LONG else cast(Slots, Packed(array("i", slots)))

"""Lists with an entry for each node or slot, which keep no Python object for each.

A loop records the same few things again and again, so most entries are a number in an array.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sized
from itertools import chain, pairwise, repeat
from typing import Any, Generic, TypeVar

import numpy as np

from tapekit.context import LOCK
from tapekit.ir.types import Indices

T = TypeVar("T")


def gathered(column: array[int], positions: Indices | slice) -> Indices:
    """A copy of some entries. A view would keep the column from growing."""
    with LOCK:
        if isinstance(positions, slice):
            return np.frombuffer(column[positions], np.intc)
        return np.frombuffer(column, np.intc)[positions]


class Column(ABC, Generic[T]):
    """A read-only sequence with as many entries as `counted`."""

    def __init__(self, counted: Sized) -> None:
        self._counted = counted

    def __len__(self) -> int:
        return len(self._counted)

    @abstractmethod
    def __getitem__(self, position: int, /) -> T: ...

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))


class Coded(Column[T]):
    """A column whose entries are `table[code]`, for a few distinct values."""

    def __init__(self, codes: array[int]) -> None:
        super().__init__(codes)
        self.codes, self.table = codes, list[T]()

    def __getitem__(self, position: int) -> T:
        return self.table[self.codes[position]]

    def define(self, code: int, entry: T) -> None:
        self.table[code:] = [entry]  # Ctrl-C may have left one there.

    def __iter__(self) -> Iterator[T]:
        return map(self.table.__getitem__, self.codes)


class Runs(Column[T]):
    """For entries that seldom change: `items[k]` holds from `starts[k]` on."""

    def __init__(self, counted: Sized) -> None:
        super().__init__(counted)
        self.starts, self.items = array("i"), list[T]()
        self.last: Any = self
        """The last item. While there is none it is the column itself, which equals no item."""

    def begin(self, position: int, item: T) -> None:
        self.items.append(item)
        self.starts.append(position)
        self.last = item

    def cut_back(self, count: int) -> None:
        runs = bisect_left(self.starts, count)
        del self.starts[runs:], self.items[runs:]
        self.last = self

    def __getitem__(self, position: int) -> T:
        return self.items[bisect_right(self.starts, position) - 1]

    def __iter__(self) -> Iterator[T]:
        lengths = (stop - start for start, stop in pairwise([*self.starts, len(self)]))
        return chain.from_iterable(map(repeat, self.items, lengths))


class OnDemand(Column[Any]):
    """Objects that are made when someone first asks for them, and kept from then on."""

    def __init__(self, counted: Sized, make: Callable[[int], Any]) -> None:
        super().__init__(counted)
        self.made: dict[int, Any] = {}
        self.make = make

    def __getitem__(self, position: int) -> Any:
        item = self.made.get(position)
        if item is None and (item := self.make(position)) is not None:
            return self.made.setdefault(position, item)
        return item

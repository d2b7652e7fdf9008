"""A method as machine code, which works on the attributes of the object that it is given."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import addressof, c_char
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np

from tapekit.backends.native.codegen.cache import KERNEL, address_of
from tapekit.backends.native.staging.statements import Writer
from tapekit.backends.native.staging.values import View
from tapekit.ir.types import Value


def address(array: Value) -> int:
    if array.flags.writeable and array.size:  # This way takes a third of the time.
        return addressof(c_char.from_buffer(array))
    return int(array.ctypes.data)


def run_kernel(words: Value, position: int, table: int, extent: int) -> None:
    """Call the kernel whose address is at this `position`, with the words from `table` on."""
    KERNEL(int(words[position]))(address(words) + 8 * table, 0, extent)


def _staged_call(words: View, position: int, table: int, extent: int) -> None:
    start = f"table[{words.buffer}]"
    words.source.line(f"call(peek({start} + {8 * position}), {start} + {8 * table}, 0, {extent})")


run_kernel.staged = _staged_call  # type: ignore[attr-defined]


class StagedMethod:
    """It serves all objects that have the constants of `prototype`."""

    def __init__(self, prototype: Any, name: str) -> None:
        writer = Writer(prototype, name)
        self._run = KERNEL(address_of(writer.text))
        self._scratch = writer.source.scratch
        self._arrays, self._numbers = attrgetter(*writer.arrays), attrgetter(*writer.numbers)
        self._counts = len(writer.arrays), len(writer.numbers)
        self._written = [
            (tuple(path.split(".")), writer.numbers[path], kind)
            for path, kind in writer.written.items()
        ]

    def bound(self, root: Any) -> Callable[[], None]:
        """The method of `root`, whose attributes may be replaced between calls."""
        table = np.zeros(2 + self._counts[0], np.int64)
        scratch, numbers = np.empty(self._scratch), np.empty(self._counts[1])
        table[:2] = address(scratch), address(numbers)
        known, start = [None] * self._counts[0], address(table)

        def run(alive: Any = scratch) -> None:
            for k, array in enumerate(self._arrays(root)):
                if array is not known[k]:
                    known[k], table[2 + k] = array, address(array)
            numbers[:] = self._numbers(root)
            self._run(start, 0, 0)
            found = numbers.tolist()
            for path, position, kind in self._written:
                setattr(reduce(getattr, path[:-1], root), path[-1], kind(found[position]))

        return run

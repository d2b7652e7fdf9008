"""A linked function as a list of actions: batches of kernel calls, and Python between them."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tapekit.backends.native.codegen.cache import address_of
from tapekit.backends.native.codegen.driver import Batch, driver
from tapekit.backends.native.codegen.printing import source_of
from tapekit.backends.native.loops.routines import Routine, copying, zeroing
from tapekit.backends.native.memory import Cell, Lease, Memory

_BATCH_WORK = 10**9
"""Scalar operations. Between two batches, Python sees Ctrl-C and moves the progress bar."""

_WORTH_THREADS, _SHARE = 5 * 10**6, 10**5
"""The least work for which other threads are woken, and the least in one call for each."""


class GuardFailure(Exception):
    """A check in a kernel has failed, so the interpreter has to take over.

    The check is a guard, the range of an integer, or a tie in a second derivative.
    """


class _Call(NamedTuple):
    address: int
    buffers: list[int]
    parameters: list[int]
    extent: int
    work: int


class Kernels:
    """Compiles routines. `origins` counts the kernels that were compiled, cached or reused."""

    def __init__(self) -> None:
        self.origins: Counter[str] = Counter()
        self._calls: WeakKeyDictionary[Routine, list[_Call]] = WeakKeyDictionary()
        self._sources: dict[str, int] = {}
        driver()

    def address(self, source: str) -> int:
        if source not in self._sources:
            self._sources[source] = address_of(source, self.origins)
        return self._sources[source]

    def calls(self, routine: Routine) -> list[_Call]:
        calls = self._calls.get(routine)
        if calls is None:
            calls = []
            for kernel in routine.kernels:
                source, buffers, parameters = source_of(kernel)
                address = self.address(source)
                calls.append(_Call(address, buffers, parameters, kernel.extent, kernel.work))
            self._calls[routine] = calls
        return calls


class Script:
    """Collects the actions while a function is linked, and runs them afterwards."""

    def __init__(self, memory: Memory, kernels: Kernels) -> None:
        self.memory, self.kernels = memory, kernels
        self._actions: list[Callable[[], object]] = []
        self._is_part = False
        self._begin_batch()

    def _begin_batch(self) -> None:
        self._rows, self._tables = array("q"), array("q")
        self._work = self._shared = self._largest = 0
        self._span = 1
        """The product of the lengths of its nested loops."""

    def call(
        self, routine: Routine, leases: list[Lease], parameters: Sequence[int] = ()
    ) -> list[Lease]:
        """Adds a routine's kernels, and returns its results.

        It takes over `leases`, and overwrites a buffer only if no other lease is on it.
        """
        for number in routine.overwritten:
            leases[number] = self.owned(leases[number])
        leases += map(self.memory.buffer, routine.sizes[len(leases) :])
        addresses, tables = [lease.place.address for lease in leases], self._tables
        for address, buffers, wanted, extent, work in self.kernels.calls(routine):
            self._rows.extend((address, len(tables), extent))
            tables.extend([addresses[number] for number in buffers])
            tables.extend([parameters[number] for number in wanted])
            self._work += work
            if extent:
                self._shared, self._largest = self._shared + work, max(self._largest, work)
        if self._work > _BATCH_WORK and not self._is_part:
            self.end_batch()
        results = [leases[number].share() for number in routine.results]
        leases.clear()
        return results

    def part(self) -> Script:
        """A script for the body of a loop, which `repeat` adds to this one.

        It holds only kernel calls.
        """
        part = Script(self.memory, self.kernels)
        part._is_part = True
        return part

    def uses(self) -> dict[int, list[int]]:
        """By the address of a buffer: where the tables of a part hold it."""
        found = defaultdict(list)
        for k, entry in enumerate(self._tables):
            found[entry].append(k)
        return found

    def repeat(self, source: str, table: Sequence[int], part: Script, length: int) -> None:
        """Adds a loop of `length` turns. Each runs the kernel `source`, and then `part`.

        That kernel's `table` is followed by the tables of the part, so it can change their
        addresses.
        """
        head, work = self.kernels.address(source), part._work + len(part._rows) + 1
        most = length if self._is_part else max(1, _BATCH_WORK // work)
        if length <= most:
            self._loop(head, table, part, length)
            return
        self.end_batch()
        self._loop(head, table, part, most)
        self.end_batch()
        self._actions += self._actions[-1:] * (length // most - 1)
        if length % most:
            self._loop(head, table, part, length % most)

    def _loop(self, head: int, table: Sequence[int], part: Script, length: int) -> None:
        rows, tables = self._rows, self._tables
        rows.extend((head, len(tables), 0))
        tables.extend(table)
        for address, start, extent in zip(*[iter(part._rows)] * 3):
            rows.extend((address, len(tables) + start, extent))
        tables.extend(part._tables)
        if length > 1:
            rows.extend((length, len(tables), -(len(part._rows) // 3 + 1)))
            tables.append(part._span)
        self._span = max(self._span, length * part._span)
        self._work += length * part._work
        self._shared += length * part._shared
        self._largest = max(self._largest, part._largest)

    def owned(self, lease: Lease) -> Lease:
        """`lease` if its buffer may be overwritten, and else a lease on a copy."""
        return lease if lease.is_sole else self.call(copying(lease.place.size), [lease])[0]

    def zeros(self, size: int) -> Lease:
        return self.call(zeroing(size), [])[0]

    def python(self, function: Callable[..., object], *arguments: object) -> None:
        self.end_batch()
        self._actions.append(partial(function, *arguments))

    def end_batch(self) -> None:
        if self._rows:
            threads = max(1, self._largest // _SHARE) if self._shared > _WORTH_THREADS else 1
            self._actions.append(Batch(self._rows, self._tables, threads))
            self._begin_batch()
        if ended := self.memory.ended_cells:
            self._actions.append(partial(_empty, ended[:]))
            ended.clear()

    def run(self, watch: Callable[[Sequence[Any]], Iterable[Any]]) -> None:
        """`watch` yields the actions that it is given."""
        errors = self.memory.errors
        errors.clear()
        for action in watch(self._actions):
            action()
            if errors:  # The interpreter raises it again, and says where.
                raise GuardFailure if isinstance(error := errors.pop(), Exception) else error


def _empty(cells: list[Cell]) -> None:
    for cell in cells:
        cell.put(None)

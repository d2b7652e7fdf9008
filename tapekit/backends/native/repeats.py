"""Lays out a scan whose body is all kernels: the body once, and a jump back to its start.

The body is linked on buffers like any function. A small kernel then begins each turn, and puts
other addresses in the place of some of those: the turn's rows of the stacks, and for a carry the
buffer that the last turn wrote. So nothing is copied from turn to turn.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from tapekit.backends.native.loops.routines import copying
from tapekit.backends.native.memory import Buffer, Lease
from tapekit.backends.native.scripts import Script

Number = Callable[[int], str]
"""Puts a number or an address into the table of the kernel, and gives the source that reads it."""


@dataclass
class _Row:
    """The address of the current turn's row of a stacked array.

    With `last` it is the next turn's row, and in the last turn it is that buffer.
    """

    stack: Buffer
    size: int
    length: int
    reverse: bool
    last: Buffer | None = None

    @property
    def line(self) -> tuple[int, int, int]:
        """The stack's address, which an outer loop may replace; the offset; the stride."""
        stride = 8 * self.size * (-1 if self.reverse else 1)
        start = -stride * (self.length - 1) * self.reverse + stride * (self.last is not None)
        return self.stack.address, start, stride

    def source(self, turn: str, number: Number) -> str:
        row = "{} + {} + {} * {}".format(*map(number, self.line), turn)
        if self.last is None:
            return row
        return f"where({turn} == {number(self.length - 1)}, {number(self.last.address)}, {row})"


@dataclass
class _Following:
    """The address of a carry that is not copied: it is where `leader` was in the turn before."""

    first: Buffer
    leader: _Address

    def source(self, turn: str, number: Number) -> str:
        later = self.leader.source(f"({turn} - 1)", number)
        return f"where({turn} == 0, {number(self.first.address)}, {later})"


@dataclass
class _Rotating:
    """The address of each of these buffers in turn, as in double buffering."""

    buffers: Sequence[Buffer]

    def source(self, turn: str, number: Number) -> str:
        *others, text = [number(buffer.address) for buffer in self.buffers]
        for k, address in enumerate(others):
            text = f"where({turn} % {len(self.buffers)} == {k}, {address}, {text})"
        return text


_Address = _Row | _Following | _Rotating


class Ends(NamedTuple):
    """The inputs and outputs of a scan's body, as numbers. Equal numbers are the same value."""

    fixed: Sequence[int]
    carries: Sequence[int]
    xs: Sequence[int]
    next_carries: Sequence[int]
    ys: Sequence[int]
    sizes: Sequence[int]


Link = Callable[[Script, list[Lease]], list[Lease]]
"""Notes the body's calls, from its inputs. It takes over the leases, and gives its outputs."""


class Repeat:
    """Links one loop into `script`."""

    def __init__(self, script: Script, ends: Ends, length: int, reverse: bool) -> None:
        self.script, self.ends, self.length, self.reverse = script, ends, length, reverse
        self._memory, self._body = script.memory, script.part()
        self._moving: dict[Buffer, _Address] = {}
        self._lasting: dict[int, _Address] = {}
        """The values that are not written over while the loop runs."""
        self._held: list[Lease] = []

    def link(self, operands: list[Lease], link: Link, unread: Container[int]) -> list[Lease]:
        """Returns the last carries and the stacked outputs, and takes over the operands.

        The carries at the positions in `unread` may end up holding anything.
        """
        ends, memory = self.ends, self._memory
        fixed, firsts, xs = ([operands.pop(0) for _ in group] for group in ends[:3])
        self._lasting.update({n: _Rotating([x.place]) for n, x in zip(ends.fixed, fixed)})
        rows = [self._row(n, x.place) for n, x in zip(ends.xs, xs)]
        stacks = [memory.buffer(self.length * ends.sizes[n]) for n in ends.ys]
        saved = {k: ends.ys.index(n) for k, n in enumerate(ends.carries) if n in ends.ys}
        following = self._followers(saved)
        inputs = [
            self._place_holder(n) if k in following or k in saved else self._writable(firsts[k])
            for k, n in enumerate(ends.carries)
        ]
        carries = [x.place for x in inputs]
        for k in saved:
            if k not in following:
                self._begin_stack(k, firsts[k], stacks[saved[k]].place, carries[k])
        inputs[:] = [*[x.share() for x in fixed], *inputs, *rows]
        turn = self.script.zeros(1)
        results = link(self._body, inputs)

        in_stacks = {saved[k] for k in saved if k not in following}
        nexts, ys = results[: len(carries)], results[len(carries) :]
        lasts: dict[int, Lease] = {}
        results.clear()
        for k in following:
            nexts[k] = self._place_holder(ends.carries[k])
        for j, (n, stack) in enumerate(zip(ends.ys, stacks)):
            if j not in in_stacks:
                row = _Row(stack.place, ends.sizes[n], self.length, self.reverse)
                self._moving[self._alone(ys, j, carries)] = row
                self._lasting.setdefault(n, row)
        for k in saved:
            if k not in following:
                place, size = self._alone(nexts, k, carries), ends.sizes[ends.carries[k]]
                stack, lasts[k] = stacks[saved[k]], nexts[k]
                self._moving[place] = _Row(stack.place, size, self.length, self.reverse, place)
        for k in following:
            address = _Following(firsts[k].place, self._lasting[ends.next_carries[k]])
            self._moving[carries[k]] = self._lasting[ends.carries[k]] = address
        written = [k for k in range(len(carries)) if k not in following and k not in saved]
        lasts.update(self._rotate(written, carries, nexts))

        _repeat(self.script, self._body, self._moving, turn, self.length)
        after = self.script.part()
        for k in following:
            source = [Lease(carries[k], None)]
            lasts[k] = nexts[k] if k in unread else after.call(copying(carries[k].size), source)[0]
        if moving := {carries[k]: self._moving[carries[k]] for k in following if k not in unread}:
            _repeat(self.script, after, moving, turn)
        self._held.clear()
        return [*[lasts[k] for k in range(len(carries))], *stacks]

    def _place_holder(self, number: int) -> Lease:
        """A buffer that the body does not write into, and only the address of which is used."""
        self._held.append(self._memory.buffer(self.ends.sizes[number]))
        return self._held[-1].share()

    def _row(self, number: int, stack: Buffer) -> Lease:
        lease = self._place_holder(number)
        row = _Row(stack, lease.place.size, self.length, self.reverse)
        self._moving[lease.place] = self._lasting[number] = row
        return lease

    def _followers(self, saved: Container[int]) -> list[int]:
        """The carries that need no buffer, since their next value is kept somewhere anyway.

        Each comes after the carry that it follows.
        """
        ends, found = self.ends, list[int]()
        lasting = {*ends.fixed, *ends.xs, *ends.ys}.difference(ends.carries)
        waiting = dict(enumerate(ends.next_carries))
        while waiting:
            ready = [k for k, n in waiting.items() if n in lasting]
            found += ready
            ready = ready or [k for k in waiting if k in saved][:1]
            if not ready:
                break
            for k in ready:
                lasting.add(ends.carries[k])
                del waiting[k]
        return found

    def _writable(self, first: Lease) -> Lease:
        """The buffer of a first carry.

        The body may overwrite it, but not reuse it as a temporary.
        """
        self._held.append(owner := self.script.owned(first))
        return Lease(Buffer(owner.place.data, owner.place.address), [])

    def _begin_stack(self, k: int, first: Lease, stack: Buffer, carry: Buffer) -> None:
        """A carry that is saved lives in its stack, where each turn writes the next row."""
        row = _Row(stack, carry.size, self.length, self.reverse)
        self._moving[carry] = self._lasting[self.ends.carries[k]] = row
        before, turn = self.script.part(), self.script.zeros(1)
        (copy,) = before.call(copying(carry.size), [first.share()])
        _repeat(self.script, before, {copy.place: row}, turn)

    def _alone(self, leases: list[Lease], k: int, carries: Container[Buffer]) -> Buffer:
        """Makes sure that result `k` shares its buffer with no other value, and returns that
        buffer.
        """
        if leases[k].place in carries or not leases[k].is_sole:
            leases[k] = self._body.call(copying(leases[k].place.size), [leases[k]])[0]
        place: Buffer = leases[k].place
        return place

    def _rotate(
        self, positions: Sequence[int], carries: Sequence[Buffer], nexts: list[Lease]
    ) -> Iterator[tuple[int, Lease]]:
        """Swaps the buffers of carries and their next values from turn to turn.

        It yields the position and the final buffer of each carry.
        """
        for k in positions:
            nexts[k] = self._body.owned(nexts[k])
        becomes = {carries[k]: nexts[k].place for k in positions}
        for start in [place for place in becomes if place not in becomes.values()]:
            end = start
            while end in becomes:
                end = becomes[end]
            becomes[end] = start
        owners = {x.place.address: x for x in [*[nexts[k] for k in positions], *self._held]}
        for place in becomes:
            cycle = [place]
            while becomes[cycle[-1]] is not place:
                cycle.append(becomes[cycle[-1]])
            if len(cycle) > 1:
                self._moving[place] = _Rotating(cycle)
            if place in carries:
                yield carries.index(place), owners[cycle[self.length % len(cycle)].address].share()


def _repeat(
    script: Script, body: Script, moving: dict[Buffer, _Address], turn: Lease, length: int = 1
) -> None:
    """Adds `length` turns of `body`, each after a kernel that updates the `moving` addresses.

    The counter `turn` goes on from the value that it holds.
    """
    table, names = [turn.place.address], count()

    def number(value: int) -> str:
        table.append(value)
        return f"table[{len(table) - 1}]"

    lines, rows, uses = list[str](), list[tuple[int, ...]](), body.uses()
    others: list[tuple[list[tuple[int, ...]], str]] = []
    for place, address in moving.items():
        own = uses.get(place.address, ()) if place.size else ()
        if isinstance(address, _Row) and address.last is None:
            rows += [(use, *address.line) for use in own]
        elif own:
            lines.append(f"{(name := f'p{next(names)}')} = {address.source('turn', number)}")
            others.append(([(use,) for use in own], name))
    head = "turns = array(table, 0)", "turn = as_index(load(turns, 0))"
    lines = [*head, "store(turns, 0, load(turns, 0) + 1.0)", *lines]
    # A body may have hundreds of uses, and a line for each would take seconds to compile.
    groups = (
        [(rows, "table[at + 1] + table[at + 2] + table[at + 3] * turn"), *others]
        if rows
        else others
    )
    size = len(table) + sum(len(entry) for entries, _ in groups for entry in entries)
    for entries, value in groups:
        lines.append(f"for k in range({len(entries)}):")
        lines.append(f"    at = {len(table)} + {len(entries[0])} * k")
        lines.append(f"    table[table[at]] = {value}")
        table += [word for use, *line in entries for word in (size + use, *line)]
    source = "\n    ".join(["def kernel(table, first, last):", *lines])
    script.repeat(source + "\n", table, body, length)

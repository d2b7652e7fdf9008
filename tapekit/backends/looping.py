"""Runs a scan turn by turn from Python, on whatever runs its body."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import compress, repeat
from typing import Any

import numpy as np

from tapekit.errors import locate
from tapekit.ir.function import Function, take_origin
from tapekit.ir.pruning import pruned
from tapekit.ir.scan import Scan
from tapekit.ir.types import Value, Values

Body = Callable[[list[Value]], list[Value]]
"""It may empty the list."""


class Looping:
    """Of a scan that is pruned. `prepare` makes a function ready to run."""

    def __init__(self, scan: Scan, prepare: Callable[[Function], Body]) -> None:
        self.scan, self._prepare = scan, prepare
        outputs = scan.body.outputs
        self._is_made = [not (scan.snapshots and is_saved) for is_saved in scan.saved]
        """The outputs that the turns give. Snapshots stand for the others."""
        is_whole = all(self._is_made)
        made = (
            scan.body if is_whole else scan.body.replace(outputs=compress(outputs, self._is_made))
        )
        self._body = prepare(made)

    @cached_property
    def advance(self) -> Body:
        """Gives the next carries alone."""
        body = self.scan.body
        return self._prepare(pruned(body.replace(outputs=body.outputs[: self.scan.carries])))

    def __call__(self, operands: list[Value]) -> list[Value]:
        scan, body, count = self.scan, self._body, self.scan.carries
        fixed, carries, xs = map(list, scan.parted(operands))
        operands.clear()
        xs = [self._rows(x, slot) for x, slot in zip(xs, scan.slots.xs)]
        history = None if all(self._is_made) else _History(self, fixed, xs)
        columns: list[list[Value]] = [[] for _ in range(sum(self._is_made) - count)]
        turn = 0
        try:
            for turn, rows in enumerate(_in_order(xs, scan.length, scan.reverse)):
                if history is not None:
                    history.snapshots.offer(turn, tuple(carries))
                carries = [*fixed, *carries, *rows]
                carries = body(carries)
                for column in reversed(columns):
                    column.append(carries.pop())
        except Exception as error:
            self._locate(error, turn)
            raise
        ends = zip(scan.body.outputs, scan.saved, self._is_made)
        for slot, is_saved, is_made in list(ends)[count:]:
            if history is not None and not is_made:
                carries.append(_Recomputed(history, scan.slots.carries.index(slot)))
                continue
            column = columns.pop(0)[:: -1 if scan.reverse else 1]
            carries.append(column if is_saved else scan.stacking.stacked(column, scan.row(slot)))
        return carries

    def _rows(self, whole: Value, slot: int) -> Sequence[Value]:
        scan = self.scan
        if whole is None:
            return [None] * scan.length
        if isinstance(whole, list | _Recomputed) or scan.row(slot).dtype.hasobject:
            return whole  # type: ignore[no-any-return]
        return scan.stacking.rows(whole, scan.row(slot), scan.length)

    def _locate(self, error: Exception, turn: int) -> None:
        scan, node = self.scan, take_origin(error)
        if node is not None:
            number = scan.length - 1 - turn if scan.reverse else turn
            locate(error, f"turn {number} of a scan, at {scan.inner.describe(node)}")


def _in_order(xs: Sequence[Sequence[Value]], length: int, reverse: bool) -> Iterator[Values]:
    """The rows of each turn. Those of one history are computed again together."""
    histories = list(dict.fromkeys(x.history for x in xs if isinstance(x, _Recomputed)))
    if not histories:
        return zip(*[x[::-1] if reverse else x for x in xs]) if xs else repeat((), length)
    turns = range(length)[:: -1 if reverse else 1]
    return (
        [
            states[histories.index(x.history)][x.carry] if isinstance(x, _Recomputed) else x[turn]
            for x in xs
        ]
        for turn, *states in zip(turns, *[history.states(reverse) for history in histories])
    )


class _History:
    """The carries with which each turn of a scan began, from snapshots of some."""

    def __init__(self, looping: Looping, fixed: Values, xs: Sequence[Sequence[Value]]) -> None:
        from tapekit.ad.snapshots import Snapshots

        self.looping, self.fixed, self.xs = looping, fixed, xs
        self.snapshots: Snapshots[Values] = Snapshots(looping.scan.snapshots)

    def _advanced(self, turn: int, carries: Values) -> Values:
        scan = self.looping.scan
        row = scan.length - 1 - turn if scan.reverse else turn
        with np.errstate(all="ignore"):  # The first run has warned.
            return self.looping.advance([*self.fixed, *carries, *[x[row] for x in self.xs]])

    def states(self, reverse: bool) -> Iterator[Values]:
        scan = self.looping.scan
        if reverse != scan.reverse:
            yield from (state for _, state in self.snapshots.backwards(scan.length, self._advanced))
            return
        state = self.snapshots.states[0]
        for turn in range(scan.length):
            yield state
            state = self._advanced(turn, state) if turn + 1 < scan.length else ()


class _Recomputed(Sequence[Value]):
    """The rows of one carry. They are read in order, and by index only for their type."""

    def __init__(self, history: _History, carry: int) -> None:
        self.history, self.carry = history, carry

    def __len__(self) -> int:
        return self.history.looping.scan.length

    def __getitem__(self, row: Any) -> Value:
        assert row == 0
        return self.history.snapshots.states[0][self.carry]

    @property
    def nbytes(self) -> int:
        states = self.history.snapshots.states.values()
        return sum(state[self.carry].nbytes for state in states)

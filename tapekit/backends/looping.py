"""Runs a scan from Python: turn by turn, or in blocks of turns between snapshots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, repeat
from typing import Any

import numpy as np

from tapekit.errors import locate
from tapekit.ir.builder import Builder, spread
from tapekit.ir.function import Function, memoised, take_origin
from tapekit.ir.pruning import pruned
from tapekit.ir.scan import Scan
from tapekit.ir.types import Mask, Value, Values

Body = Callable[[list[Value]], list[Value]]
"""It may empty the list."""

Prepare = Callable[[Function], Body]
"""Makes a function ready to run."""


def looping(scan: Scan, prepare: Prepare) -> Body:
    """A callable that runs a pruned scan. `prepare` makes its body, or its blocks, runnable."""
    return _ByTurns(scan, prepare(scan.body)) if scan.bound is None else _ByBlocks(scan, prepare)


def _rows(scan: Scan, whole: Value, slot: int) -> Sequence[Value]:
    if whole is None:
        return [None] * scan.length
    if isinstance(whole, list | _Recomputed) or scan.row(slot).dtype.hasobject:
        return whole  # type: ignore[no-any-return]
    return scan.stacking.rows(whole, scan.row(slot), scan.length)


def _locate(error: Exception, scan: Scan, turn: int, node: int | None) -> None:
    if scan.inner is None:  # A block does not know where it lies.
        vars(error)["in_block"] = turn, node
    elif node is not None:
        locate(error, f"turn {turn} of a scan, at {scan.inner.describe(node)}")


class _ByTurns:
    def __init__(self, scan: Scan, body: Body) -> None:
        self.scan, self.body = scan, body

    def __call__(self, operands: list[Value]) -> list[Value]:
        scan, body, order = self.scan, self.body, -1 if self.scan.reverse else 1
        fixed, carries, xs = map(list, scan.parted(operands))
        operands.clear()
        xs = [_rows(scan, x, slot)[::order] for x, slot in zip(xs, scan.slots.xs)]
        ys, turn = scan.body.outputs[scan.carries :], 0
        columns: list[list[Value]] = [[] for _ in ys]
        try:
            for turn, rows in zip(range(scan.length)[::order], zip(*xs) if xs else repeat(())):  # noqa: B007
                carries = [*fixed, *carries, *rows]
                carries = body(carries)
                for column in reversed(columns):
                    column.append(carries.pop())
        except Exception as error:
            _locate(error, scan, turn, take_origin(error))
            raise
        for slot, is_saved in zip(ys, scan.saved[scan.carries :]):
            column = columns.pop(0)[::order]
            carries.append(column if is_saved else scan.stacking.stacked(column, scan.row(slot)))
        return carries


class _ByBlocks:
    """Runs a checkpointed scan in blocks of turns, and keeps only snapshots between blocks.

    Each block runs as a short scan that saves everything. A scan that reads the saved rows uses the
    same blocks.
    """

    def __init__(self, scan: Scan, prepare: Prepare) -> None:
        assert scan.bound is not None
        self.scan, self._prepare, (self.most, size) = scan, prepare, scan.bound
        starts = range(0, scan.length, size)[:: -1 if scan.reverse else 1]
        self.blocks = [slice(start, min(start + size, scan.length)) for start in starts]
        """In running order."""
        self._made = tuple([not is_saved for is_saved in scan.saved])
        self._program(self._made, min(size, scan.length))  # So that `compile()` does this work.

    def __call__(self, operands: list[Value]) -> list[Value]:
        scan, count, order = self.scan, self.scan.carries, -1 if self.scan.reverse else 1
        fixed, carries, xs = map(list, scan.parted(operands))
        operands.clear()
        xs = [_rows(scan, x, slot) for x, slot in zip(xs, scan.slots.xs)]
        history, ys = _History(self, fixed, xs), scan.body.outputs[count:]
        sources = {x.history: x.history.saved(scan.reverse) for x in xs if type(x) is _Recomputed}
        columns: list[list[Value]] = [[] for _ in ys]
        for number, block in enumerate(self.blocks):
            if any(scan.saved):
                history.snapshots.offer(number, tuple(carries))
            saved = {source: next(blocks) for source, blocks in sources.items()}
            results = self.run(self._made, block, fixed, carries, xs, saved)
            carries, length = results[:count], block.stop - block.start
            for column, slot, y in zip(columns, ys, results[count:]):
                if y is not None:
                    column.extend(scan.stacking.rows(y, scan.row(slot), length)[::order])
            del saved, results
        for k, slot in enumerate(ys, count):
            column = columns.pop(0)[::order]
            is_saved, spec = scan.saved[k], scan.row(slot)
            carries.append(
                _Recomputed(history, k) if is_saved else scan.stacking.stacked(column, spec)
            )
        return carries

    def run(
        self, wanted: Mask, block: slice, fixed: Values, carries: Values, xs: Values, saved: Any
    ) -> list[Value]:
        """The outputs of one block, with None for those that are not `wanted`."""
        scan, operands = self.scan, [*fixed, *carries]
        for x, slot in zip(xs, scan.slots.xs):
            if type(x) is _Recomputed:
                operands.append(saved[x.history][x.position])
            elif type(x) is list or scan.row(slot).dtype.hasobject:
                operands.append(x[block])
            else:
                operands.append(scan.stacking.stacked(x[block], scan.row(slot)))
        try:
            return spread(self._program(wanted, block.stop - block.start)(operands), wanted)
        except Exception as error:
            turn, node = vars(error).pop("in_block", (0, None))
            take_origin(error)
            _locate(error, scan, block.start + turn, node)
            raise

    @memoised
    def _program(self, wanted: Mask, length: int) -> Body:
        scan, builder = replace(self.scan, length=length, bound=None, inner=None), Builder()
        same = map(scan.row, [*scan.slots.fixed, *scan.slots.carries])
        inputs = list(map(builder.input, [*same, *map(scan.whole, scan.slots.xs)]))
        outputs = builder.add_multiple(scan, scan.specs, inputs)
        return self._prepare(pruned(builder.finish(compress(outputs, wanted))))


class _History:
    """Recomputes what the blocks of a scan saved, from snapshots of the carries."""

    def __init__(self, runner: _ByBlocks, fixed: Values, xs: Values) -> None:
        from tapekit.ad.snapshots import Snapshots

        self.runner, self.fixed, self.xs = runner, fixed, xs
        self.snapshots: Snapshots[Values] = Snapshots(runner.most)

    def _run(self, wanted: Mask, number: int, carries: Values) -> list[Value]:
        runner = self.runner
        with np.errstate(all="ignore"):  # The first run has warned.
            return runner.run(wanted, runner.blocks[number], self.fixed, carries, self.xs, {})

    def _advanced(self, number: int, carries: Values) -> Values:
        wanted = tuple([k < len(carries) for k in range(len(self.runner.scan.saved))])
        return self._run(wanted, number, carries)[: len(carries)]

    def saved(self, reverse: bool) -> Iterator[Values]:
        """The outputs of each block, in the order of a scan that reads them."""
        scan, count = self.runner.scan, len(self.runner.blocks)
        wanted = (True,) * scan.carries + scan.saved[scan.carries :]
        if reverse != scan.reverse:
            for number, state in self.snapshots.backwards(count, self._advanced):
                yield self._run(wanted, number, state)
            return
        results = [self.snapshots.states[0]]
        for number in range(count):
            results.append(self._run(wanted, number, results.pop()[: scan.carries]))
            yield results[0]


class _Recomputed(Sequence[Value]):
    """Stands for a saved output of a checkpointed scan.

    Its rows are recomputed block by block. Only row 0 can be indexed, to learn the rows' type.
    """

    def __init__(self, history: _History, position: int) -> None:
        self.history, self.position = history, position

    def __len__(self) -> int:
        return self.history.runner.scan.length

    def __getitem__(self, row: Any) -> Value:
        assert row == 0
        return next(self.history.saved(self.history.runner.scan.reverse))[self.position][0]

    @property
    def nbytes(self) -> int:
        """Its share of the snapshots."""
        states = self.history.snapshots.states.values()
        return sum(x.nbytes for state in states for x in state) // sum(
            self.history.runner.scan.saved
        )

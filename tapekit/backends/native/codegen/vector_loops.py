"""Vectorises an inner loop: each pass runs several iterations, one in each lane of a vector.

LLVM's own vectoriser is the slowest part of compiling, and gives up at a periodic index or a
scatter. Here an index that is affine in the counter stays a `Ramp`, so that its loads and stores
move whole vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from tapekit.backends.native.codegen.instructions import (
    DOUBLE,
    INT,
    LONG,
    MASK,
    Buffer,
    constant,
    declared,
    is_vector,
    shuffled,
    splat,
    suffix,
)
from tapekit.backends.native.codegen.intrinsics import COMBINATIONS, INTRINSICS
from tapekit.backends.native.functions import EXPENSIVE, FUNCTIONS
from tapekit.backends.native.processor import processor

_MOST_RUNS = 8
_AHEAD = 256
"""Entries. The processor's own prefetcher falls behind where a loop reads many arrays."""
_NEUTRAL = {"store_add": -0.0, "store_maximum": float("-inf"), "store_minimum": float("inf")}


class Run(NamedTuple):
    """`offset + stride * counter`, in the lanes of `mask` or in all."""

    offset: Any
    stride: int
    mask: Any = None


class Ramp(NamedTuple):
    """A piecewise affine index. In each lane one of its runs holds, or the lane is discarded."""

    runs: tuple[Run, ...]


def varies(value: Any) -> bool:
    return isinstance(value, Ramp) or (not isinstance(value, Buffer) and is_vector(value))


class Lanes:
    """Emits the vector instructions of one loop over `span`.

    A value is a loop-invariant scalar, a vector, or a `Ramp`. The builder `before` computes
    invariants ahead of the loop.
    """

    counter = Ramp((Run(LONG(0), 1),))

    def __init__(self, builder: Any, before: Any, local: Callable[[Any], Any], span: range) -> None:
        self.b, self.before, self._local, self._span = builder, before, local, span
        self.count = processor().lanes
        self._reals, self._masks = (ir.VectorType(x, self.count) for x in (DOUBLE, MASK))
        self._splats: dict[Any, Any] = {}
        self._totals: dict[tuple[str, Buffer, Any], Any] = {}

    def turns_from(self, builder: Any, first: Any) -> Any:
        steps = ir.VectorType(LONG, self.count)(list(range(self.count)))
        return builder.add(splat(builder, first, self.count), steps)

    def begin(self, first: Any, turns: Any, used: int) -> None:
        """Starts a pass at the turn `first`. Lanes from `used` on are beyond the end."""
        self._first, self._turns, self._used = first, turns, used
        self._active = None
        if used < self.count:
            self._active = self._masks([lane < used for lane in range(self.count)])
        self._tests: dict[tuple[str, Any], Any] = {}

    def finish(self) -> None:
        """After the loop: the lanes of each sum or extreme go into its entry."""
        for (name, buffer, offset), place in self._totals.items():
            total = self.b.load(place)
            while half := total.type.count // 2:
                parts = [shuffled(self.b, total, range(k, k + half)) for k in (0, half)]
                total = COMBINATIONS[name](self.b, *parts)
            INTRINSICS[name](self.b, buffer, offset, self.b.extract_element(total, INT(0)))

    def vector(self, value: Any) -> Any:
        if isinstance(value, Ramp):
            result = self.vector(LONG(0))
            for offset, stride, mask in value.runs:
                own = self.b.add(
                    self.b.mul(self._turns, self.vector(LONG(stride))), self.vector(offset)
                )
                result = own if mask is None else self.b.select(mask, own, result)
            return result
        if not is_vector(value) and value not in self._splats:
            self._splats[value] = splat(self.before, value, self.count)
        return value if is_vector(value) else self._splats[value]

    def call(self, name: str, *operands: Any) -> Any:
        if name == "prefetch":
            return self._prefetch(*operands)
        if name in COMBINATIONS or name == "store":
            return self._store(name, *operands)
        if not any(map(varies, operands)):
            return INTRINSICS[name](self.before, *operands)
        if name == "load":
            return self._load(*operands)
        first, *others = operands
        rules: dict[str, Any] = {"clamp": self._clamp, "wrap": self._wrap, "inside": self._inside}
        if name in rules and isinstance(first, Ramp):
            found = rules[name](first, *[x.constant for x in others])
            if found is not None:
                return found
        vectors = list(map(self.vector, operands))
        if self._active is not None and name in FUNCTIONS and FUNCTIONS[name].cost >= EXPENSIVE:
            # A zero in a spare lane could send a library down its slow path.
            order = [min(lane, self._used - 1) for lane in range(self.count)]
            vectors = [shuffled(self.b, x, order) for x in vectors]
        return INTRINSICS[name](self.b, *vectors)

    # Indices. Each gives None where its result is no ramp.

    def plus(self, a: Any, b: Any) -> Ramp | None:
        if any(varies(x) and not isinstance(x, Ramp) for x in (a, b)):
            return None
        left, right = (x.runs if isinstance(x, Ramp) else [Run(x, 0)] for x in (a, b))
        runs = [
            Run(self._sum(x.offset, y.offset), x.stride + y.stride, self._both(x.mask, y.mask))
            for x in left
            for y in right
        ]
        return Ramp(tuple(runs)) if len(runs) <= _MOST_RUNS else None

    def times(self, factor: Any, index: Any) -> Ramp | None:
        if not (isinstance(index, Ramp) and isinstance(factor, ir.Constant)):
            return None
        k = factor.constant

        def scaled(x: Any) -> Any:
            return (
                LONG(k * x.constant) if isinstance(x, ir.Constant) else self.before.mul(x, factor)
            )

        return Ramp(tuple(Run(scaled(x.offset), k * x.stride, x.mask) for x in index.runs))

    def _sum(self, a: Any, b: Any) -> Any:
        if isinstance(a, ir.Constant) and isinstance(b, ir.Constant):
            return LONG(a.constant + b.constant)
        return self.before.add(a, b)

    def _both(self, a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else self.b.and_(a, b)

    def _reach(self, run: Run) -> tuple[int, int]:
        """The least and the greatest value, without the offset."""
        ends = run.stride * self._span[0], run.stride * self._span[-1]
        return min(ends), max(ends)

    def _within(self, run: Run, start: int, stop: int) -> Run:
        """Only where its value is in that range. A test that the span decides is left out."""
        tests = [(">=", start), ("<", stop)]
        if isinstance(run.offset, ir.Constant):
            low, high = (run.offset.constant + x for x in self._reach(run))
            tests = tests[low >= start : 1 + (high >= stop)]
        mask = run.mask
        for comparison, limit in tests:
            mask = self._both(mask, self._test(run, comparison, limit))
        return run._replace(mask=mask)

    def _test(self, run: Run, comparison: str, limit: int) -> Any:
        offset = run.offset
        is_fixed = isinstance(offset, ir.Constant)
        gap = LONG(limit - offset.constant) if is_fixed else self.before.sub(LONG(limit), offset)
        key = comparison, (run.stride, gap)
        if key not in self._tests:
            steps = self._turns
            if run.stride != 1:
                steps = self.b.mul(steps, self.vector(LONG(run.stride)))
            self._tests[key] = self.b.icmp_signed(comparison, steps, self.vector(gap))
        return self._tests[key]

    def _inside(self, index: Ramp, start: int, stop: int) -> Any:
        if len(index.runs) > 1:
            return None
        mask = self._within(index.runs[0], start, stop).mask
        return constant(self._masks, 1) if mask is None else mask

    def _clamp(self, index: Ramp, length: int) -> Ramp:
        return Ramp(tuple(self._within(run, 0, length) for run in index.runs))

    def _wrap(self, index: Ramp, length: int) -> Ramp | None:
        runs: list[Run] = []
        for run in index.runs:
            (low, high), offset = self._reach(run), run.offset
            if isinstance(offset, ir.Constant):
                laps = range(
                    (offset.constant + low) // length, (offset.constant + high) // length + 1
                )
            else:
                lowest = INTRINSICS["wrap"](self.before, self._sum(offset, LONG(low)), LONG(length))
                offset, laps = self._sum(lowest, LONG(-low)), range((high - low - 1) // length + 2)
            if len(runs) + len(laps) > _MOST_RUNS:
                return None
            shifted = (run._replace(offset=self._sum(offset, LONG(-k * length))) for k in laps)
            runs += [self._within(lap, 0, length) for lap in shifted]
        return Ramp(tuple(runs))

    # Memory

    def _load(self, buffer: Buffer, index: Any) -> Any:
        if not isinstance(index, Ramp):
            return self._gather(buffer, index, None, self._reals(None))
        value = self._reals(None)
        for run in index.runs:
            value = self._load_run(buffer, run, self._both(run.mask, self._active), value)
        return value

    def _prefetch(self, buffer: Buffer, index: Any) -> None:
        """Asks for the entries some way ahead. An address past the buffer's end does no harm."""
        if isinstance(index, Ramp) and index.runs:
            ahead = Run(self._sum(index.runs[0].offset, LONG(_AHEAD)), 1)
            address = self._stretch(buffer, ahead, None)[0]
            kinds = address.type, INT, INT, INT
            function = declared(self.b.module, "llvm.prefetch.p0", ir.VoidType(), kinds)
            self.b.call(function, [address, INT(0), INT(3), INT(1)])  # Read, keep, data.

    def _store(self, name: str, buffer: Buffer, index: Any, value: Any) -> None:
        value, combine = self.vector(value), COMBINATIONS.get(name)
        if combine and not varies(index):
            self._accumulate(name, buffer, index, value)
        elif isinstance(index, Ramp) and all(map(_is_dense, index.runs)):
            for run in index.runs:
                mask, new = self._both(run.mask, self._active), value
                if combine:
                    new = combine(self.b, self._load_again(buffer, run, mask), new)
                self._store_run(buffer, run, mask, new)
        else:
            # In the order of the turns, since two may reach one entry.
            for offset, one in zip(self._entries(self.vector(index)), self._entries(value)):
                INTRINSICS[name](self.b, buffer, offset, one)

    def _accumulate(self, name: str, buffer: Buffer, offset: Any, value: Any) -> None:
        key, b = (name, buffer, offset), self.b
        if key not in self._totals:
            self._totals[key] = self._local(self._reals)
            self.before.store(constant(self._reals, _NEUTRAL[name]), self._totals[key])
        old = b.load(self._totals[key])
        new = COMBINATIONS[name](b, old, value)
        b.store(
            new if self._active is None else b.select(self._active, new, old), self._totals[key]
        )

    def _stretch(self, buffer: Buffer, run: Run, mask: Any) -> tuple[Any, list[int], Any]:
        """The address of the entries from a run's lowest to its highest, the lane of each or the
        count of lanes, and a mask of those that it touches."""
        b, step, count = self.b, abs(run.stride), self.count
        lanes = [count] * (count * step)
        lanes[::step] = range(count) if run.stride > 0 else reversed(range(count))
        lowest = self._sum(run.offset, LONG(min(0, run.stride * (count - 1))))
        start = self.before.gep(buffer.address, [lowest])
        address = b.gep(start, [b.mul(self._first, LONG(run.stride))])
        if step > 1 or (mask is not None and run.stride < 0):
            mask = shuffled(b, constant(self._masks, 1) if mask is None else mask, lanes)
        return b.bitcast(address, ir.VectorType(DOUBLE, len(lanes)).as_pointer()), lanes, mask

    def _load_run(self, buffer: Buffer, run: Run, mask: Any, others: Any) -> Any:
        b = self.b
        if not _is_dense(run):
            return self._gather(buffer, self.vector(Ramp((run,))), mask, others)
        address, lanes, touched = self._stretch(buffer, run, mask)
        kind = address.type.pointee
        if touched is None:
            value = b.load(address, align=8)
        else:
            rest = others if run.stride == 1 else kind(None)
            value = self._masked("load", kind, address, INT(8), touched, rest)
        value.set_metadata("tbaa", buffer.tag)
        if run.stride == 1:
            return value
        value = shuffled(b, value, map(lanes.index, range(self.count)))
        return value if mask is None else b.select(mask, value, others)

    def _load_again(self, buffer: Buffer, run: Run, mask: Any) -> Any:
        """In the same pieces as it is stored in, so that it need not wait for the last store."""
        if not self._is_short(run, mask):
            return self._load_run(buffer, run, mask, self._reals(None))
        kind, address = ir.VectorType(DOUBLE, self._used), self._stretch(buffer, run, mask)[0]
        value = self.b.load(self.b.bitcast(address, kind.as_pointer()), align=8)
        value.set_metadata("tbaa", buffer.tag)
        return shuffled(self.b, value, [min(lane, self._used) for lane in range(self.count)])

    def _is_short(self, run: Run, mask: Any) -> bool:
        """Whether it is the end of a row, and nothing else is left out."""
        return mask is not None and mask is self._active and run.stride == 1

    def _store_run(self, buffer: Buffer, run: Run, mask: Any, value: Any) -> None:
        address, lanes, touched = self._stretch(buffer, run, mask)
        if run.stride != 1:
            value = shuffled(self.b, value, lanes)
        if self._is_short(run, mask):
            # A masked store would hold up the loads of all that it spans, as of the next row.
            value = shuffled(self.b, value, range(self._used))
            address, touched = self.b.bitcast(address, value.type.as_pointer()), None
        if touched is None:
            written = self.b.store(value, address, align=8)
        else:
            written = self._masked("store", value.type, value, address, INT(8), touched)
        written.set_metadata("tbaa", buffer.tag)

    def _masked(self, name: str, kind: Any, *operands: Any) -> Any:
        symbol = f"llvm.masked.{name}.{suffix(kind)}.p0"
        result = ir.VoidType() if name == "store" else kind
        function = declared(self.b.module, symbol, result, [x.type for x in operands])
        return self.b.call(function, operands)

    def _gather(self, buffer: Buffer, index: Any, mask: Any, others: Any) -> Any:
        """Lane by lane, which many processors do sooner than their own gather."""
        b, value = self.b, others
        if mask is not None:
            index = b.select(mask, index, index.type(None))
        for lane, offset in enumerate(self._entries(index)):
            value = b.insert_element(value, INTRINSICS["load"](b, buffer, offset), INT(lane))
        return value if mask is None else b.select(mask, value, others)

    def _entries(self, vector: Any) -> list[Any]:
        return [self.b.extract_element(vector, INT(lane)) for lane in range(self._used)]


def _is_dense(run: Run) -> bool:
    """Whether whole vectors reach its entries sooner than single loads and stores do."""
    return 1 <= abs(run.stride) <= processor().widest_stride

"""Fourier transforms as procedures.

A kernel transforms several lines of an array at once, one in each lane of a vector, in Stockham's
passes between two pieces of scratch memory. Signs and scales are data, so that a transform, its
inverse and their transposes share their code.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import isqrt, prod
from typing import Literal, NamedTuple, cast

import numpy as np

from tapekit.backends.native.butterflies import Butterflies, Pair, radices
from tapekit.backends.native.processor import processor
from tapekit.backends.native.terms import Planes, Procedure, Term, TermKind, Terms
from tapekit.backends.native.windows import Axis, Window, window
from tapekit.ir.types import Shape, Value

LONGEST = 16_384
"""The most complex entries in all lanes together. Scratch memory is on the stack."""

_SHARED = 32_768
"""From so many complex entries on, threads share a transform."""

_CACHE_PERIOD = 256

_HEAD = 3
"""A table begins with the factors of the imaginary parts that are read, and of both parts that are
written. The roots of unity follow, and then what a real or a twisted transform needs."""

Kind = Literal["complex", "twisted", "from real", "to real"]
"""A twisted transform multiplies each result by a root of unity. It is half of a long one."""


class Strides(NamedTuple):
    """From entry to entry of a line, and from line to line. One of the two is 1."""

    entry: int
    lane: int


class Plan(NamedTuple):
    """One FFT kernel: transforms `lines` lines of `length` entries in each of `blocks` blocks."""

    kind: Kind
    blocks: int
    lines: int
    length: int
    source: Strides
    target: Strides

    @property
    def is_real(self) -> bool:
        return self.kind in ("from real", "to real")

    @property
    def points(self) -> int:
        """The length of its complex transform. Neighbours in a real signal make one number."""
        return self.length // 2 if self.is_real else self.length

    @property
    def counts(self) -> tuple[int, int]:
        """The entries of a line that it reads, and that it writes."""
        half, whole = self.points + 1, self.length
        return {"to real": (half, whole), "from real": (whole, half)}.get(self.kind, (whole, whole))

    @property
    def width(self) -> int:
        # Rows at such a distance meet in one set of the cache, unless each visit takes more.
        vectors = 2 if self.source.lane == 1 and self.target.entry % _CACHE_PERIOD == 0 else 1
        most = min(vectors * processor().lanes, self.lines, LONGEST // self.points)
        if self.source.lane != 1 or self.target.lane != 1:
            most = min(most, *self.counts)  # Lines reach their lanes in square tiles.
        return 1 << (most.bit_length() - 1)

    def transposed(self) -> Plan:
        """The transpose of a real transform. A complex transform is its own transpose."""
        kind: Kind = "to real" if self.kind == "from real" else "from real"
        return self._replace(kind=kind, source=self.target, target=self.source)


def along(kind: Kind, shape: Shape, axis: int, length: int) -> Plan:
    """The plan for one axis of an array. The other axes fill the lanes."""
    outer, inner = prod(shape[:axis]), prod(shape[axis + 1 :])
    if inner > 1:
        return Plan(kind, outer, inner, length, Strides(inner, 1), Strides(inner, 1))
    plan = Plan(kind, 1, outer, length, Strides(1, 0), Strides(1, 0))
    source, target = (Strides(1, count) for count in plan.counts)
    return plan._replace(source=source, target=target)


def folded(blocks: int, length: int) -> list[Plan]:
    """The two plans of a four-step FFT, which views each long line as a matrix."""
    divisors = [k for k in range(1, isqrt(length) + 1) if length % k == 0]
    rows = divisors[-1]
    if rows % 2 == 0 and length // rows % 2:
        rows = length // rows  # As in `radices`.
    columns = length // rows
    return [
        Plan("twisted", blocks, columns, rows, Strides(columns, 1), Strides(columns, 1)),
        Plan("complex", blocks, rows, columns, Strides(1, columns), Strides(rows, 1)),
    ]


def roots_of_unity(exponents: Value, order: int) -> Value:
    """`exp(-2j * pi * exponents / order)`, which is exact on the axes."""
    quarters, rest = np.divmod(4 * exponents + order // 2, order)
    near = np.exp(-0.5j * np.pi * (rest - order // 2) / order)
    return near * np.array([1, -1j, -1, 1j])[quarters % 4]


@lru_cache(maxsize=64)
def table_of(plan: Plan, signs: tuple[int, int], scale: float, ends: float = 1.0) -> Value:
    """The constants that a plan's kernel reads.

    A negative sign conjugates its input, or its output. `ends` weights the first and last entries
    of a half spectrum.
    """
    points, (before, after) = plan.points, signs
    parts = [[before, scale, after * scale], roots_of_unity(np.arange(points), points).view(float)]
    if plan.kind == "twisted":
        exponents = np.outer(np.arange(points), np.arange(plan.lines)).ravel()
        twists = roots_of_unity(exponents, points * plan.lines)
        parts += [twists.real, twists.imag]
    elif plan.is_real:
        k, is_inverse = np.arange(points // 2 + 1), plan.kind == "to real"
        weights = np.where(k == 0, ends * (1.0 if is_inverse else 0.5), 0.5)
        turns = -1j * weights * roots_of_unity(k, plan.length)
        parts += [np.stack([weights, turns.real, turns.imag, before * (k != 0)], 1).ravel()]
        parts[0] = [before, scale, -scale if is_inverse else after * scale]
    return np.concatenate(parts)


def transformed(terms: Terms, plan: Plan, planes: Planes, table: Term, shape: Shape) -> Planes:
    """The result of a plan, with `shape`. The planes of an earlier plan are read without a copy."""
    arrays, starts = zip(*map(_in_memory, planes))
    work = 2 * plan.blocks * plan.lines * plan.points * (4 + plan.points.bit_length())
    extent = _extent(plan)
    procedure = Procedure(_source(plan, starts, plan.width, extent > 0), work, extent)
    if plan.kind == "to real":
        return (terms.call(procedure, shape, table, *arrays),)
    both = terms.call(procedure, (2, *shape), table, *arrays)
    return terms.read(both, _plane(shape, 0)), terms.read(both, _plane(shape, 1))


def _plane(shape: Shape, number: int) -> Window:
    return window((2, *shape), shape, [Axis(None, number), *map(Axis, range(len(shape)))])


def _in_memory(plane: Term) -> tuple[Term, int]:
    if plane.kind is TermKind.READ and plane.operands[0].kind is TermKind.CALL:
        for number in (0, 1):
            if plane.window == _plane(plane.shape, number):
                return plane.operands[0], number * plane.size
    return plane, 0


def _groups(plan: Plan) -> int:
    """In each block. The last may overlap the one before, and then writes the same again."""
    return -(-plan.lines // plan.width)


def _extent(plan: Plan) -> int:
    is_large = plan.blocks * plan.lines * plan.points >= _SHARED
    return plan.blocks * _groups(plan) if is_large else 0


class _Lines(NamedTuple):
    """Complex lines side by side: each part's buffer and start, and the stride of the entries."""

    buffers: Pair
    starts: Pair
    stride: int

    def at(self, index: str) -> list[str]:
        pairs = zip(self.buffers, self.starts)
        return [f"{buffer}, {start} + {self.stride} * ({index})" for buffer, start in pairs]


@lru_cache(maxsize=256)
def _source(plan: Plan, starts: Sequence[int], width: int, is_shared: bool) -> str:
    return _Writer(plan, starts, width).source(is_shared)


class _Writer:
    """The kernel's buffers are the table, one or two planes, and the result."""

    def __init__(self, plan: Plan, starts: Sequence[int], width: int) -> None:
        self.plan, self.starts, self.width = plan, starts, width
        self.radices = cast(list[int], radices(plan.points))
        self.further = _HEAD + 2 * plan.points
        self.body: list[str] = []
        self._turn = 0

    def source(self, is_shared: bool) -> str:
        plan, width, groups = self.plan, self.width, _groups(self.plan)
        (read, written), names = plan.counts, ["w", *["x0", "x1"][: len(self.starts)], "y"]
        plane = plan.blocks * plan.lines * written
        targets = [("y", "into"), ("y", f"into + {plane}")][: 1 + (plan.kind != "to real")]
        sources = [(f"x{k}", f"out_of + {start}") for k, start in enumerate(self.starts)]
        self._transform(sources, targets)
        lines = [
            *(f"{name} = array(table, {k})" for k, name in enumerate(names)),
            *(f"s{k} = scratch({2 * width * (plan.points + 1)}, {len(names) + k})" for k in (0, 1)),
            *(f"f{k} = load(w, {k})" for k in range(_HEAD)),
            f"for group in range({'first, last' if is_shared else plan.blocks * groups}):",
            f"    block = group // {groups}",
            f"    line = smaller({width} * (group % {groups}), {plan.lines - width})",
            f"    out_of = {plan.lines * read} * block + {plan.source.lane} * line",
            f"    into = {plan.lines * written} * block + {plan.target.lane} * line",
            *(f"    {line}" for line in self.body),
        ]
        return "".join(["def kernel(table, first, last):\n", *(f"    {x}\n" for x in lines)])

    def _transform(self, sources: Sequence[Pair], targets: Sequence[Pair]) -> None:
        plan, kind = self.plan, self.plan.kind
        steps = [self._pass] * len(self.radices)
        if plan.is_real:
            steps.insert(0 if kind == "to real" else len(steps), self._untangle)
        is_tiled = [self.width > 1 and x.lane != 1 for x in (plan.source, plan.target)]
        here = self._scratch() if is_tiled[0] else _side_by_side(sources, plan.source)
        if is_tiled[0]:
            self._tiles(sources, here, False)
        for k, step in enumerate(steps):
            is_last = k == len(steps) - 1
            is_direct = is_last and not is_tiled[1]
            there = _side_by_side(targets, plan.target) if is_direct else self._scratch()
            step(here, there, k - (kind == "to real"))
            here = there
        if is_tiled[1]:
            self._tiles(targets, here, True)

    def _scratch(self) -> _Lines:
        self._turn += 1
        name = f"s{self._turn % 2}"
        return _Lines((name, name), ("0", str(self.width)), 2 * self.width)

    def _loop(self, count: int, lines: Iterable[str]) -> None:
        self.body += [f"for k in range({count}):", *(f"    {line}" for line in lines)]

    def _tiles(self, planes: Sequence[Pair], scratch: _Lines, is_back: bool) -> None:
        """Moves lines that each lie in a row to their lanes, or back."""
        width, count = self.width, self.plan.counts[is_back]
        lane = (self.plan.target if is_back else self.plan.source).lane
        stride = width * len(planes)
        lines = [f"j = smaller({width} * k, {count - width})"]
        for number, (buffer, start) in enumerate(planes):
            outside = f"{buffer}, {start} + j, {lane}"
            inside = f"{scratch.buffers[0]}, {stride} * j + {number * width}, {stride}"
            ends = (inside, outside) if is_back else (outside, inside)
            lines.append(f"transpose({', '.join(ends)}, {width})")
        self._loop(-(-count // width), lines)

    def _load(self, code: Butterflies, lines: _Lines, index: str, factor: str = "") -> Pair:
        real, imaginary = (f"load_lanes({at}, {self.width})" for at in lines.at(index))
        return code.pair(real, f"{imaginary} * {factor}" if factor else imaginary)

    def _store(self, code: Butterflies, lines: _Lines, index: str, z: Pair, scales: bool) -> None:
        # Adding zero clears its sign, on which an `angle` would hang.
        parts = [f"{x} * f{k} + 0.0" for k, x in enumerate(z, 1)] if scales else z
        code.lines += [f"store_lanes({at}, {x})" for at, x in zip(lines.at(index), parts)]

    def _pass(self, here: _Lines, there: _Lines, number: int) -> None:
        plan, code = self.plan, Butterflies(len(self.body))
        radix, done = self.radices[number], prod(self.radices[:number])
        count, is_last = plan.points // radix, number == len(self.radices) - 1
        factor = "f0" if number == 0 and not plan.is_real else ""
        zs = [self._load(code, here, f"k + {j * count}", factor) for j in range(radix)]
        code.lines.append(f"j = k - k % {done}")
        for frequency, z in enumerate(code.transform(zs)):
            index = f"k + {radix - 1} * j + {done * frequency}"
            if frequency and not is_last:
                at = f"{_HEAD} + {2 * frequency} * j"
                z = code.times(z, code.pair(f"load(w, {at})", f"load(w, {at} + 1)"))
            elif is_last and plan.kind == "twisted":
                starts = [f"{self.further + k * plan.points * plan.lines} + line" for k in (0, 1)]
                twists = _Lines(("w", "w"), (starts[0], starts[1]), plan.lines)
                z = code.times(z, self._load(code, twists, index))
            self._store(code, there, index, z, is_last and plan.kind in ("complex", "to real"))
        self._loop(count, code.lines)

    def _untangle(self, here: _Lines, there: _Lines, number: int) -> None:
        """From the transform of the paired entries to the half spectrum, or back."""
        points, is_inverse = self.plan.points, self.plan.kind == "to real"
        code = Butterflies(len(self.body))
        weight, *turn, sign = (code.let(f"load(w, {self.further + j} + 4 * k)") for j in range(4))
        mirror, factor = f"{points} - k", sign if is_inverse else ""
        a, b = self._load(code, here, "k", factor)
        c, d = self._load(code, here, mirror if is_inverse else f"({mirror}) * (k > 0)", factor)
        e, f = code.pair(f"({a} + {c}) * {weight}", f"({b} - {d}) * {weight}")
        g, h = code.times(code.pair(f"{a} - {c}", f"{b} + {d}"), (turn[0], turn[1]))
        self._store(code, there, "k", code.pair(f"{e} + {g}", f"{f} + {h}"), not is_inverse)
        self._store(code, there, mirror, code.pair(f"{e} - {g}", f"{h} - {f}"), not is_inverse)
        self._loop(points // 2 + 1, code.lines)


def _side_by_side(planes: Sequence[Pair], strides: Strides) -> _Lines:
    """The even entries of a real signal are taken as real parts, and the odd ones as imaginary."""
    (first, start), (second, other) = planes[0], planes[-1]
    if len(planes) == 2:
        return _Lines((first, second), (start, other), strides.entry)
    return _Lines((first, first), (start, f"{start} + {strides.entry}"), 2 * strides.entry)

"""Programs and whole runs as machine code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tapekit.backends.native.codegen.cache import address_of
from tapekit.backends.native.codegen.printing import source_of
from tapekit.backends.native.loops.routines import Routine
from tapekit.backends.native.lowering import Compiled
from tapekit.backends.native.staging.methods import StagedMethod, address, run_kernel
from tapekit.compile.segmenting import obstacles, segmented
from tapekit.ir.builder import Builder
from tapekit.ir.function import ZERO, Function, memoised
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Value, Values, is_complex, is_continuous
from tapekit.ode.programs import JetFunction, Request
from tapekit.ode.scalars import unsplit
from tapekit.ode.stepping import Stepper

_MOST_NODES = 1500
"""It bounds the time that compiling takes."""


@memoised
def obstacle(function: Function) -> str | None:
    """Why kernels cannot run this function, or None if they can."""
    function = pruned(function)
    specs = {slot: function.specs[slot] for node in function.nodes for slot in node.inputs}
    if any(is_complex(function.specs[slot]) for slot in function.inputs):
        return "a complex parameter"
    if any(spec is None or spec.dtype == object for spec in specs.values()):
        return "a factorisation or a search"
    if len(function.nodes) > _MOST_NODES:
        return "its many blocks"
    return next(iter(obstacles(function)), None)


@memoised
def _as_body(function: Function) -> Function:
    """The same function, in the few operations that kernels are made of."""
    varying = [slot for slot in function.inputs if is_continuous(function.specs[slot])]
    calls, builder = segmented(pruned(function), varying), Builder()
    known = {slot: builder.input(calls.specs[slot]) for slot in calls.inputs}
    known.update({slot: builder.constant(value) for slot, value in calls.constants.items()})
    for op, inputs, outputs, _ in calls.nodes:
        results: Any = builder.inline(op.body, [known[s] for s in inputs])  # type: ignore[attr-defined]
        known.update(zip(outputs, results))
    return builder.finish(known[slot] for slot in calls.outputs)


class _Layout:
    """The kernels of a program, and where their buffers lie in one array, the arena.

    The arena begins with the count of failed checks, the time, `y` and `g`. The outputs follow.
    """

    def __init__(self, function: Function, request: Request) -> None:
        self.derived = derived = JetFunction(
            unsplit(_as_body(function)), request, request.can_unroll
        )
        own = derived.function
        read = {slot for node in own.nodes for slot in node.inputs}.union(own.outputs)
        constants = {slot: x for slot, x in own.constants.items() if slot in read}
        tables = {s: x for s, x in constants.items() if x.ndim or x.imag or s in own.outputs}
        outputs = [slot for slot in own.outputs if slot != ZERO]
        body = own.replace(inputs=[*own.inputs, *tables], outputs=outputs)
        body.constants = {s: x for s, x in constants.items() if s not in tables}
        call = Compiled(body)
        routine, checks = call.routine, int(call.lowered.has_checks)
        sizes, first = routine.sizes, checks + 1 + len(derived.states) + len(derived.seeds)
        starts = np.cumsum([1 - checks, *sizes[:first]]).tolist()
        self.state = slice(2, 2 + derived.states[-1].place.stop)
        self.seed = slice(self.state.stop, starts[-1])
        self.out = slice(starts[-1], starts[-1] + derived.outputs[-1].place.stop)
        self.size: int = self.out.stop
        self._offsets = dict(enumerate(starts[:-1]))
        planes = [
            np.asarray(plane, float, "C")
            for slot, x in tables.items()
            for plane in ((x.real, x.imag) if is_complex(own.specs[slot]) else (x,))
        ]
        known = checks + len(own.inputs) + len(planes)
        ends = [p.place for p, slot in zip(derived.outputs, own.outputs) if slot != ZERO]
        results = [(b, self.out.start + p.start) for b, p in zip(routine.results[checks:], ends)]
        self._offsets |= {buffer: start for buffer, start in results if buffer >= known}
        self.tables = dict(enumerate(planes, known - len(planes)))

        shared = self.tables.keys() - routine.overwritten - set(routine.results)
        for buffer in sorted(set(range(len(sizes))) - shared - self._offsets.keys()):
            self._offsets[buffer] = self._room(sizes[buffer])
        self.homes, before = {}, []
        """Where fixed values go, by buffer. What kernels write over is filled anew each time."""
        for buffer in sorted(set(range(first, known)) - shared):
            start = self._offsets[buffer]
            home = self._room(sizes[buffer]) if buffer in routine.overwritten else start
            self.homes[buffer] = slice(home, home + sizes[buffer])
            before += [(start, home, sizes[buffer])] * (home != start)
        self.first, self.before = first, tuple(before)
        moves = [(start, self._offsets[b], sizes[b]) for b, start in results]
        self.after = tuple([move for move in moves if move[0] != move[1]])
        self.failures = self._offsets[routine.results[0]] if checks else None
        self._link(routine, shared)
        places = self.state, self.seed, self.out, self.before, self.calls, self.after
        self.signature = repr((*places, self.failures))
        """All of it that the text of a call reads."""

    def _room(self, size: int) -> int:
        self.size += size
        return self.size - size

    def _link(self, routine: Routine, shared: set[int]) -> None:
        """Each call is its kernel's address, and then those of its buffers."""
        words, calls = list[tuple[int, int]](), []
        for kernel in routine.kernels:
            source, buffers, _ = source_of(kernel)
            calls.append((len(words), len(words) + 1, kernel.extent))
            words.append((address_of(source), 0))
            words += [
                (address(self.tables[b]), 0) if b in shared else (8 * self._offsets[b], 1)
                for b in buffers
            ]
        self.calls = tuple(calls)
        self.words, self.in_arena = np.array([*words, (0, 0)], np.int64).T


_layout = memoised(_Layout)


class Native:
    """A program that runs as kernels.

    Its `__call__` keeps to the subset that `staging` compiles.
    """

    def __init__(self, function: Function, request: Request) -> None:
        self.layout = layout = _layout(function, request)
        self.arena = np.zeros(layout.size)
        self.words = layout.words + address(self.arena) * layout.in_arena
        self.goes_back = request.wanted is not None
        for buffer in layout.homes.keys() & layout.tables.keys():
            self.arena[layout.homes[buffer]] = layout.tables[buffer].ravel()

    def load(self, values: Sequence[Values]) -> None:
        """The fixed inputs, and then their tangents by direction."""
        for buffer, value in enumerate(self.layout.derived.fixed(values), self.layout.first):
            home = self.layout.homes[buffer]
            self.arena[home if value.ndim else home.start] = value.ravel() if value.ndim else value

    def __call__(self, t: Any, y: Value, g: Value, out: Value) -> None:
        arena, layout = self.arena, self.layout
        arena[0], arena[1], arena[layout.state] = 0.0, t, y
        if self.goes_back:
            arena[layout.seed] = g
        self._copy(layout.before)
        for position, table, extent in layout.calls:
            run_kernel(self.words, position, table, extent)
        self._copy(layout.after)
        out[:] = arena[layout.out]
        if layout.failures is not None and arena[layout.failures] != 0:
            out[:] = np.nan

    def _copy(self, moves: Any) -> None:
        for target, source, size in moves:
            self.arena[target : target + size] = self.arena[source : source + size]


_RUNS: dict[Hashable, StagedMethod] = {}
"""Each turn of a loop records its own right-hand side, and all can share these."""


def native_advance(
    stepper: Stepper, programs: Iterable[Native], key: Hashable
) -> Callable[[], None]:
    """`stepper.advance` as one kernel. `key` tells apart the steppers that have such programs."""
    key = key, *[program.layout.signature for program in programs]
    if key not in _RUNS:
        _RUNS[key] = StagedMethod(stepper, "advance")
    return _RUNS[key].bound(stepper)

"""A function that is cut from a recording, and its values and derivatives at any point."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from itertools import compress, count
from typing import Any, TypeVar

import numpy as np

from tapekit.graph.graph import Graph
from tapekit.ir.function import memoised
from tapekit.ir.types import Mask, Slots, Value, Values
from tapekit.sweeps.closure import Closure
from tapekit.sweeps.foreign import COLUMNS
from tapekit.sweeps.point import Point
from tapekit.sweeps.replay import read
from tapekit.sweeps.slivers.search import Search
from tapekit.sweeps.store import Store
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape.internals import announce_replay, progress_of
from tapekit.tape.path import Path
from tapekit.tape.working import recorder_of

T = TypeVar("T")

_VISITS = count(-2, -1)
"""Negative numbers to use as `Store.moves`, so that nothing cached for another point is reused."""


class Cut(ABC):
    """A function with `inputs` and `outputs`.

    It has no point, so nodes and threads may share it.
    """

    def __init__(self, graph: Graph, inputs: Slots, outputs: Slots, has_guards: bool) -> None:
        self.graph, self.has_guards = graph, has_guards
        self.inputs, self.outputs = [*map(graph.spec, inputs)], [*map(graph.spec, outputs)]

    @abstractmethod
    def at(self, values: Values) -> Frame:
        """The frame at these values. Nothing runs until a result is asked for."""

    def lent(self, work: Callable[[], T]) -> T:
        """`work` may use many frames. A tape that others use too goes back only at the end."""
        return work()


class Frame(ABC):
    """A cut at a point. A tape stores it as a value, so that checkpointing can drop it."""

    shape, dtype = (1,), np.dtype(object)
    nbytes = 0

    @abstractmethod
    def check(self) -> None:
        """Raise `BranchError` if the program would take another path here."""

    @abstractmethod
    def outputs(self) -> Values: ...

    def sweep(self, active: Mask, chosen: Slots, work: Callable[[Point], T]) -> T:
        """Call `work` with the `Point` from the `active` inputs to the `chosen` outputs."""

        def apart() -> T:
            COLUMNS.set(None)  # Those of an enclosing sweep are not its own.
            return work(self._point(active, chosen))

        return self.during(partial(copy_context().run, apart))

    def during(self, work: Callable[[], T]) -> T:
        """Call `work`. All that it asks of the frame shares one replay."""
        return work()

    @abstractmethod
    def _point(self, active: Mask, chosen: Slots) -> Point: ...


class Alone(Cut):
    """A cut of tapekit's own operations only, which runs on a private copy of the store."""

    def __init__(self, function: Closure, guards: Slots) -> None:
        super().__init__(function.graph, function.inputs, function.outputs, bool(guards))
        self.function, self.guards = function, guards

    def at(self, values: Values, known: Mapping[int, Value] | None = None) -> Frame:
        """`known` has all values that the frame keeps, if a recording has just computed them."""
        return _PrivateFrame(self, values, known and self.function.frame_of(values, known))

    @memoised
    def search(self, active: Mask) -> Search:
        return Search(self.function.between(active, self.function.outputs), self.guards)


class _PrivateFrame(Frame):
    def __init__(self, cut: Alone, values: Values, store: Any) -> None:
        self.cut, self.values, self._visit = cut, values, next(_VISITS)
        self._store: Store | None = store or None
        self._is_checked = self._store is not None or not cut.guards

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return 0 if self._store is None else self.cut.function.bytes_in(self._store)

    @property
    def store(self) -> Store:
        if self._store is None:
            self._store = self.cut.function.frame_at(self.values, self.cut.function.outputs)
        return self._store

    def check(self) -> None:
        if not self._is_checked:
            function = self.cut.function
            self._store = function.frame_at(self.values, function.outputs + self.cut.guards)
            self._is_checked = True

    def outputs(self) -> Values:
        return [self.store.values[slot] for slot in self.cut.function.outputs]

    def _point(self, active: Mask, chosen: Slots) -> Point:
        function, store = self.cut.function, self.store
        if function.graph.has_tests:
            store.moves = self._visit
            self.cut.search(active).run(store, partial(Point, store))
        return Point(store, function.between(active, tuple([function.outputs[k] for k in chosen])))


class OnTape(Cut):
    """Runs on the tape that recorded it, as machine code, checkpoints and foreign blocks have to.

    Its inputs are those of `path`, and then the `leaves`. If others use that tape too, its point is
    put back after each visit.
    """

    def __init__(
        self, tape: Any, path: Path, leaves: Slots, side_effects: Slots, is_shared: bool
    ) -> None:
        self.slots, self.ends = path.inputs + leaves, path.outputs or ()
        super().__init__(path.store.graph, self.slots, self.ends, bool(path.guards()))
        self.tape, self.path = tape, path
        self.side_effects, self.is_shared = side_effects, is_shared
        self._visitor: Frame | None = None

    def at(self, values: Values) -> Frame:
        return _Visit(self, values)

    def is_on(self, tape: Any) -> bool:
        """Whether `tape` is its own, or runs inside that.

        One tape cannot be at two points at once.
        """
        return any(home.wiring is self.graph.wiring for home in recorder_of(tape).homes)

    def lent(self, work: Callable[[], T]) -> T:
        return in_turn(self.path.store, Use.OTHER, lambda: self._lent(work))

    def _lent(self, work: Callable[[], T]) -> T:
        store, was_shared = self.path.store, self.is_shared
        leaves = [slot for slot in self.slots if store.graph.wiring.producer[slot] < 0]
        point = {slot: store.values[slot] for slot in leaves}, dict(store.held)
        try:
            self.is_shared = False
            return work()
        finally:
            self.is_shared = was_shared
            if was_shared:
                _set(store, *point)

    def visit(self, frame: _Visit, work: Callable[[], T]) -> T:
        return in_turn(self.path.store, Use.OTHER, lambda: self._visit(frame, work))

    def _visit(self, frame: _Visit, work: Callable[[], T]) -> T:
        if self._visitor is frame:
            return work()
        store, values = self.path.store, dict(zip(self.slots, frame.values))
        held = {
            slot: values.pop(slot) for slot in self.slots if store.graph.wiring.producer[slot] >= 0
        }
        point = {slot: store.values[slot] for slot in values}, dict(store.held)
        before = store.moves, store.side_effects, self._visitor
        try:
            store.turns.caller = None  # A thread that moves the point may wait for its turn.
            store.moves, store.side_effects, self._visitor = frame.visit, self.side_effects, frame
            _set(store, values, held)
            return work()
        finally:
            store.moves, store.side_effects, self._visitor = before
            if self.is_shared:
                _set(store, *point)


def _set(store: Store, leaves: Mapping[int, Value], held: Mapping[int, Value]) -> None:
    """Change the store's point, and tell neither its variables nor other tapes."""
    old = store.values
    moved = [s for s, new in leaves.items() if not (old[s] is new or np.array_equal(old[s], new))]
    if moved:
        store.invalidate_all_after(tuple(moved))
    for slot in moved:
        store.values[slot] = leaves[slot]
    store.hold_only(held)


class _Visit(Frame):
    def __init__(self, cut: OnTape, values: Values) -> None:
        self.cut, self.values, self.visit = cut, values, next(_VISITS)
        self._outputs: Sequence[Value] | None = None

    def check(self) -> None:
        self.outputs()

    def outputs(self) -> Values:
        if self._outputs is None:
            self._outputs = self.during(self._replayed)
        return self._outputs

    def during(self, work: Callable[[], T]) -> T:
        return self.cut.visit(self, work)

    def _replayed(self) -> Values:
        cut, path = self.cut, self.cut.path
        if any(path.store.stale[slot] for slot in cut.ends + path.guards()):
            announce_replay(cut.tape)
            path.replay(progress_of(cut.tape))
        with path.showing_outputs():
            return [np.array(read(path.store, slot))[()] for slot in cut.ends]

    def _point(self, active: Mask, chosen: Slots) -> Point:
        cut, path, inputs = self.cut, self.cut.path, tuple(compress(self.cut.slots, active))
        frozen = tuple(sorted(set(path.inputs).difference(inputs)))
        outputs = tuple([cut.ends[k] for k in chosen])
        if path.store.graph.foreign:
            self._replayed()
        part = replace(path, inputs=inputs, outputs=outputs, frozen=frozen)
        return part.point(progress_of(cut.tape))

"""Cuts a functional from its tape. Nothing here moves its point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from threading import RLock
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from tapekit.arrays import origins
from tapekit.arrays.array import carrier
from tapekit.context import THREAD
from tapekit.errors import BranchError
from tapekit.graph.origins import Origin
from tapekit.ir.types import Mask, Slots, Value, Values
from tapekit.sweeps.point import Point
from tapekit.sweeps.replay import needs_new_recording, read
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape.extraction import extracted
from tapekit.tape.functional import ReducedFunctional
from tapekit.tape.path import Path
from tapekit.tape.working import foreign_nodes
from tapekit.transforms.cuts import Alone, Cut, Frame, OnTape, T
from tapekit.transforms.functions import behind, cut_alone, operand_of

P = TypeVar("P")

_BRANCHES = 8
"""How many recordings of a traced function are kept."""


class Piece(NamedTuple):
    """A cut of a functional. Its inputs are the controls, and then the path's slots `others`."""

    path: Path
    cut: Cut
    others: Slots
    lost: list[Origin]


def can_be_cut(functional: Any) -> bool:
    """Whether it is tapekit's own, and takes and gives numbers and arrays."""
    return isinstance(functional, ReducedFunctional) and all(
        v.spec for v in (*functional._control_variables, *functional._output_variables)
    )


def piece_of(functional: Any, cutter: Callable[[Any, Path], P]) -> P:
    """The result of `cutter`, which is one of the functions below, cached on the functional."""
    path, pieces = functional._path, functional._pieces
    if cutter not in pieces or pieces[cutter][0] is not path:
        pieces[cutter] = path, in_turn(path.store, Use.OTHER, cutter, functional, path)
    return cast(P, pieces[cutter][1])


def inside(functional: Any, path: Path) -> Piece | None:
    """The piece for use on the functional's own tape, which keeps the guards and the constants.

    It is None with foreign blocks, which cannot run at two points of one tape.
    """
    graph, wiring, outputs = path.store.graph, path.store.graph.wiring, path.outputs or ()
    homes = {graph.variables[slot].home for slot in path.inputs}
    if wiring.refusal and homes != {functional._recorder.home}:
        return None  # A captured function has left a part of the way to the enclosing tape.
    nodes, moving = [], set(path.inputs)
    for node in sorted(wiring.upstream(outputs, path.inputs, path.inputs)):
        if not moving.isdisjoint(wiring.inputs[node]):
            nodes.append(node)
            moving.update(wiring.outputs[node])
    outside = sorted(wiring.read_by(nodes).union(outputs) - moving)
    others = tuple([slot for slot in outside if graph.variables[slot] is not None])
    if not all(map(graph.ops.__getitem__, nodes)) or not all(map(graph.specs.__getitem__, others)):
        return None
    return Piece(
        path, Alone(extracted(path.store, nodes, path.inputs + others, outputs)[0], ()), others, []
    )


def whole(functional: Any, path: Path) -> Piece:
    path.vet()
    nodes, others, lost = behind(path)
    cut = _cut(functional, path, nodes, others)
    if cut.has_guards and hasattr(functional, "_retracer"):
        variables = [path.store.graph.variables[slot] for slot in others]
        cut = Retraced(cut, partial(_retraced, functional._retracer(), variables))
    return Piece(path, cut, others, lost)


def interpreted(functional: Any, path: Path) -> Piece:
    """A piece that needs no tape, and so serves while the functional's own tape is recording."""
    nodes, others, lost = behind(path)
    return Piece(path, cut_alone(path, nodes, others)[0], others, lost)


def _cut(functional: Any, path: Path, nodes: set[int], others: Slots) -> Cut:
    store = path.store
    if type(path) is Path and store.checkpointing is None and not store.graph.foreign:
        return cut_alone(path, nodes, others)[0]
    side_effects = () if functional._prune_replay else foreign_nodes(functional.tape)
    return OnTape(functional.tape, path, others, side_effects, is_shared=True)


def operand_at(path: Path, slot: int) -> Any:
    """An operand with the value of a slot at the point.

    One that has moved is no longer its variable's own value. It is a constant, marked with what it
    was set from, and with that variable unless this is a control.
    """
    store = path.store
    variable, set_from = store.graph.variables[slot], store.set_from.get(slot)
    if set_from is None:
        if store.graph.wiring.producer[slot] < 0:
            return operand_of(variable, store.values[slot])
        return operand_of(variable, in_turn(store, Use.OTHER, read, store, slot))
    value = np.asarray(store.values[slot])[()]
    if slot not in path.inputs:
        if not set_from and np.array_equal(value, variable.own_value()):
            return carrier(variable, value)
        set_from = [*set_from, variable.origin]
    return origins.marked(value, list(set_from), "a functional") if set_from else value


class Retraced(Cut):
    """A traced function, which is recorded again at a point where it takes another path."""

    def __init__(self, first: Cut, record: Callable[[Values], tuple[Cut, bool]]) -> None:
        self.graph, self.inputs, self.outputs = first.graph, first.inputs, first.outputs
        self.has_guards, self._record = first.has_guards, record
        self._branches = [(first, True)]
        """The recordings so far, each with whether all taped values that it reads are its
        inputs."""

    def at(self, values: Values, is_recorded: bool = True) -> Frame:
        return _EitherFrame(partial(self._frame_at, values, is_recorded))

    def lent(self, work: Callable[[], T]) -> T:
        return self._branches[-1][0].lent(work)

    def _frame_at(self, values: Values, is_recorded: bool) -> Frame:
        for cut, is_closed in self._branches:
            try:
                if is_closed:
                    (frame := cut.at(values)).check()
                    return frame
            except Exception as error:
                if not needs_new_recording(error):
                    raise
        cut, is_closed = self._record(values)
        if cut.outputs != self.outputs or (is_recorded and not is_closed):
            raise BranchError(
                "At this point a traced functional would take a path with other shapes, or with "
                "other taped values, than where it was called. Record the caller with "
                "tapekit.trace too."
            )
        if is_closed:
            self._branches = [(cut, True), *self._branches[: _BRANCHES - 1]]
        (frame := cut.at(values)).check()
        return frame


_RETRACING = RLock()


def _retraced(
    record: Callable[..., Any], variables: Sequence[Any], values: Values
) -> tuple[Cut, bool]:
    count = len(values) - len(variables)
    moved = {
        variable: value
        for variable, value in zip(variables, values[count:])
        if not np.array_equal(value, variable.own_value())
    }
    context = THREAD.context
    running, context.running = context.running, []  # The new recording is no part of a sweep.
    try:
        with _RETRACING:
            functional = record(values[:count], moved)
    finally:
        context.running = running
    path, graph = functional._path, functional._path.store.graph
    nodes, leaves, lost = behind(path)
    others = tuple(map(functional._recorder.slot_of, variables, values[count:]))
    new = [graph.variables[slot] for slot in leaves if slot not in others]
    is_closed = not lost and all(len(v.readers) == 1 and not v.origin.parents for v in new)
    return _cut(functional, path, nodes, others), is_closed and not any(v.home for v in new)


class _EitherFrame(Frame):
    """The frame of whichever recorded branch holds at the point."""

    def __init__(self, find: Callable[[], Frame]) -> None:
        self._find = find
        self._found: Frame | None = None

    @property
    def found(self) -> Frame:
        if self._found is None:
            self._found = self._find()
        return self._found

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return 0 if self._found is None else self._found.nbytes

    def check(self) -> None:
        self.found.check()

    def outputs(self) -> Sequence[Value]:
        return self.found.outputs()

    def during(self, work: Callable[[], T]) -> T:
        return self.found.during(work)

    def _point(self, active: Mask, chosen: Slots) -> Point:
        return self.found._point(active, chosen)

"""Watches one replay and one gradient, and keeps a few numbers of each value that passes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf, isfinite, isnan, sqrt
from numbers import Number
from typing import Any

import numpy as np

from tapekit.backends.interpreter import MULTIPLE, Step
from tapekit.ir.types import Value
from tapekit.ops.foreign_values import entries_of
from tapekit.sweeps.point import Point
from tapekit.sweeps.replay import lacking, outdated, replay_steps, run_replay
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.sweeps.subgraph import Seeds

See = Callable[[int, bool, Any], None]
"""Gets a slot, whether this is its adjoint, and the entries, which it must not hold on to."""


class Readings:
    """The ranges of values and the norms of adjoints. `watchers` see their slots' entries too."""

    def __init__(self, store: Store, watchers: Mapping[int, See] | None = None) -> None:
        self.store, self.graph, self.watchers = store, store.graph, watchers or {}
        self.ranges: dict[int, tuple[float, float]] = {}
        """By slot: the least and greatest entry, or modulus. Both are NaN if any entry is."""
        self.adjoints: dict[int, float] = {}
        """By slot: the norm of its adjoint."""
        self.notes: list[str] = []
        """What could not be read."""
        self.failure: int | None = None
        """The first node whose replay raised."""
        self._running = -1

    def size(self, slot: int) -> float:
        """The largest modulus."""
        low, high = self.ranges.get(slot, (0.0, 0.0))
        return max(-low, high)

    def read_values(self, nodes: Iterable[int], ends: Iterable[int], needed: set[int]) -> None:
        """Note the ranges, replaying what the store lacks. A foreign node runs only if `needed`."""
        store, wiring, ops = self.store, self.graph.wiring, self.graph.ops
        nodes = needed.union(nodes)
        slots = wiring.read_by(nodes).union(wiring.written_by(nodes), ends)
        missing = set(lacking(store, slots))
        todo = outdated(store, missing).difference(self.graph.guards)
        idle = {node for node in todo - needed if ops[node] is None}
        with store.sweeping(), np.errstate(all="ignore"):
            for slot in slots - missing:
                self._note_value(slot)
            # A node that no output needs may well fail at this point.
            for chosen in todo - idle - wiring.downstream(wiring.written_by(idle)), todo & needed:
                try:
                    self._replay(chosen)
                    break
                except Exception as error:
                    if self._running in needed:
                        self.failure = self._running
                        self.notes.append(f"Later values are unknown: {error}")
                        break

    def _replay(self, nodes: set[int]) -> None:
        store, wiring = self.store, self.graph.wiring
        read = wiring.read_by(nodes)
        unread = wiring.written_by(nodes) - read

        def watched(title: str, steps: Sequence[Step]) -> Iterator[Step]:
            for step in steps:
                self._running = step[2] if step[0] == MULTIPLE else wiring.producer[step[2]]
                yield step
                for slot in (outputs := wiring.outputs[self._running]):
                    self._note_value(slot)
                store.drop(unread.intersection(outputs))

        run_replay(store, replay_steps(store, nodes, unread, is_flat=True), watched)

    def _note_value(self, slot: int) -> None:
        value = self.store.values[slot]
        if value is ELSEWHERE:
            value = _foreign_entries(self.graph.variables[slot], None)
        if (entries := _numeric(value)) is not None:
            self.ranges[slot] = _range(entries)
            if see := self.watchers.get(slot):
                see(slot, False, entries)

    def read_adjoints(self, point: Point, weights: Seeds) -> None:
        self.adjoints = dict.fromkeys(point.function.active, 0.0)
        try:
            point.watch_gradient(weights, self._note_adjoint)
        except BaseException:
            self.adjoints = {}
            raise

    def _note_adjoint(self, slots: Sequence[int], adjoint: Value) -> None:
        graph = self.graph
        if adjoint is not None and graph.specs[slots[0]] is None:
            adjoint = _foreign_entries(graph.variables[slots[0]], adjoint)
            if adjoint is None:
                for slot in slots:
                    self.adjoints.pop(slot, None)
        if (entries := _numeric(adjoint)) is not None:
            size = norm(entries)
            for slot in slots:
                self.adjoints[slot] = size
                if see := self.watchers.get(slot):
                    see(slot, True, entries)


def replayed(store: Store, ends: Iterable[int]) -> set[int]:
    """The nodes that a replay of these slots runs."""
    wiring, always = store.graph.wiring, store.side_effects
    return wiring.upstream({*ends, *wiring.read_by(always)}, store.held).union(always)


def last_values(store: Store, nodes: Collection[int]) -> tuple[int, ...]:
    """What stands for the outputs of a tape: all that nothing reads, or that a guard does."""
    wiring = store.graph.wiring
    tested = wiring.read_by(set(store.graph.guards).intersection(nodes))
    return tuple(wiring.written_by(nodes) - wiring.read_by(nodes) | tested)


def _numeric(value: Value) -> Any:
    """A real array or scalar with at least one entry, or None."""
    if not isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value if isinstance(value, Number) else None)
    kind = value.dtype.kind
    return None if kind not in "fciub" or not value.size else abs(value) if kind == "c" else value


def _range(entries: Any) -> tuple[float, float]:
    if not entries.ndim:
        return (number := float(entries)), number
    return float(np.minimum.reduce(entries, None)), float(np.maximum.reduce(entries, None))


def norm(entries: Any) -> float:
    """The Euclidean norm. It is zero only if all entries are, and finite if they all are."""
    if not entries.ndim:
        return abs(float(entries))
    entries = entries.astype(float, copy=False)
    if entries.flags.c_contiguous:
        square = float(np.vdot(entries, entries))
    else:  # Without a copy.
        axes = list(range(entries.ndim))
        square = float(np.einsum(entries, axes, entries, axes, []))
    if 1e-290 < square < inf or isnan(square):
        return sqrt(square)
    scale = max(map(abs, _range(entries)))
    return scale * norm(entries / scale) if scale and isfinite(scale) else scale


def _foreign_entries(variable: Any, adjoint: Value) -> Value:
    """The entries of a foreign value or of its `adjoint`, or else its norm, or else None."""
    if type(adjoint) is np.ndarray or isinstance(adjoint, Number):
        return adjoint
    # A client raises what it likes for a mesh or a boundary condition.
    with suppress(Exception):
        value = variable.saved_output if adjoint is None else adjoint
        with suppress(Exception):
            return entries_of(variable.output, value)
        return sqrt(abs(value._ad_dot(value)))
    return None

"""The values of a graph at the current point, and which of them are out of date."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from tapekit.backends.interpreter import Watch
from tapekit.context import LOCK, THREAD
from tapekit.errors import TapeError
from tapekit.graph.flow import Flow
from tapekit.graph.graph import Graph
from tapekit.graph.origins import Origin
from tapekit.graph.wiring import LEAF
from tapekit.ir.collector import building
from tapekit.ir.types import Indices, Spec, Value, make_spec
from tapekit.sweeps.constants import Constants
from tapekit.sweeps.turns import Turns

T = TypeVar("T")

ELSEWHERE = object()
"""Stands in `Store.values` for a value of a foreign type, which lives on its block variable."""

_IDLE = sys.maxsize
_CACHED_PLANS = 64
_MANY = 256


@dataclass(eq=False, slots=True)
class Given:
    """What a control inside the graph was last set to. `Control.update` makes a new one."""

    value: Value


class Store:
    """The values of a graph by slot. Two things always hold:

    - If a slot is `stale`, so is all that follows it, up to a `held` slot.
    - A slot that is `kept` and not stale has its value. Other values may be None.
    """

    def __init__(self, graph: Graph | None = None) -> None:
        self.graph = graph or Graph()
        self.values: list[Value] = []
        self.kept = bytearray()
        self.stale = bytearray()
        self.given: dict[int, Given] = {}
        self.held: dict[int, Value] = {}
        """Controls inside the graph: the values that now replace what their nodes would compute."""
        self.side_effects: tuple[int, ...] = ()
        """The foreign nodes that every replay runs, since others may read what they leave."""
        self.ran_alone: set[int] = set()
        """Foreign nodes that ran without the `side_effects`, because a value was read between
        sweeps."""
        self.moved = False
        """Whether the point may differ from the values that the user's arrays have."""
        self.epoch = 0
        """Changes whenever values go out of date."""
        self.moves = 0
        """How often an input was set."""
        self.set_from: dict[int, list[Origin]] = {}
        """For each input that was set: the taped values that it was set from."""
        self.turns = Turns()
        self.is_torn = False
        """Whether Ctrl-C has interrupted a call, so that some stale values may not be marked."""
        self.aside: dict[int, Value] = {}
        """By slot: this store's value of a foreign input that another tape has at another value."""
        self.running_node = _IDLE
        """The foreign node that is running."""
        self.tape: Any = None
        """The tape of the foreign blocks. Clients look for their state on the working tape."""
        self.after_sweep: list[Callable[[], None]] = []
        self.left: dict[Any, Any] = {}
        """What a stage has left at this point for later ones, such as cotangents for a Hessian."""
        self.last_zeros: Any = None
        """The last result of `steady_zeros`, with its function and epoch."""
        self.last_sides: Any = None
        """The last sides of the ties of a function, after that function and the epoch."""
        self.checkpointing: Any = None
        """The `Checkpointing` that bounds the memory of the sweeps, if there is one."""
        self.remarks_by_topic: dict[str, Callable[[], Iterable[str]]] = {}
        self.observer: Watch | None = None
        """Sees the steps of every sweep in place of its progress, for profiles."""
        self.recorded: dict[int, list[Value]] = {}
        """By foreign node: its inputs and outputs at recording time, for `check`."""
        self.constants = Constants()
        self._followers: dict[int, tuple[int, Value]] = {}
        self._moving: Collection[int] = ()
        self._constant_slots: dict[Hashable, int] = {}
        self._plans: dict[Hashable, Any] = {}
        self._lasting_plans: dict[Hashable, Any] = {}
        self._planned_nodes = 0

    def remarks(self) -> list[str]:
        """What a summary says beside the graph: how it is checkpointed, and what was compiled."""
        return [line for lines in self.remarks_by_topic.values() for line in lines()]

    def add_slot(self, variable: Any, spec: Spec | None, value: Value, producer: int = LEAF) -> int:
        """A value of None is not kept. What is recorded after the point moved is stale."""
        self.values.append(value)
        self.kept.append(value is not None)
        self.stale.append(self.moved and producer != LEAF)
        return self.graph.add_slot(variable, spec, producer)

    def add_result(self, node: int, value: Value) -> int:
        """A faster `add_slot` for the output of a new node, whose kind will give the spec."""
        self.values.append(value)
        self.kept.append(value is not None)
        self.stale.append(self.moved)
        producer = self.graph.wiring.producer
        producer.append(node)
        return len(producer) - 1

    def cut_back(self, nodes: int, slots: int) -> None:
        """Take back what an interrupted step of recording has added."""
        del self.values[slots:], self.kept[slots:], self.stale[slots:]
        self.graph.cut_back(nodes, slots)

    def constant(self, value: Value) -> int:
        """The slot of a plain array or scalar, as it is now."""
        key: Any
        if type(value) is np.ndarray:
            value = self.constants.frozen(value)
            key = id(value)
        else:
            key = type(value), value or str(value)  # The text tells 0.0 from -0.0.
        slot = self._constant_slots.get(key)
        if slot is None:
            slot = self.add_slot(None, make_spec(value.shape, value.dtype), value)
            self._constant_slots[key] = slot
        return slot

    def planned(self, key: Hashable, build: Callable[[], T], lasts: bool = False) -> T:
        """The result of `build`, cached until the graph grows, or for good if it `lasts`."""
        if self._planned_nodes != len(self.graph.ops):
            self._planned_nodes = len(self.graph.ops)
            self._plans.clear()
        plans = self._lasting_plans if lasts else self._plans
        plans[key] = plan = plans.pop(key) if key in plans else building(build)()
        if len(plans) > _CACHED_PLANS:
            del plans[next(iter(plans))]
        return cast(T, plan)

    def forget_plans(self) -> None:
        self._lasting_plans.clear()
        self._plans.clear()

    def get(self, slot: int) -> Value:
        """A value as functions pass it on: that of a foreign type is its checkpoint."""
        value = self.values[slot]
        return self.graph.variables[slot].raw if value is ELSEWHERE else value

    def put(self, slot: int, value: Value) -> None:
        """Set a value in the form that `get` gives, and mark it as fresh."""
        if self.graph.specs[slot] is None and value is not ELSEWHERE:
            self.graph.variables[slot].raw, value = value, ELSEWHERE
        self.values[slot], self.stale[slot] = value, False

    def drop(self, slots: Iterable[int]) -> None:
        """Let go of the values that are not kept."""
        for slot in slots:
            if not self.kept[slot]:
                self.values[slot] = None
                if self.graph.specs[slot] is None:
                    self.graph.variables[slot].raw = None

    @property
    def is_running(self) -> bool:
        """Whether this thread is sweeping it."""
        return self in THREAD.context.running

    def catch_up(self) -> None:
        """Apply the moves that wait for the calling thread, and repair the store after Ctrl-C."""
        context, turns = THREAD.context, self.turns
        if self.is_torn:
            self.invalidate(range(len(self.graph.ops)))
            self.is_torn = False
        if turns.user != context.key or turns.missed:
            with LOCK:
                turns.user = context.key
                if others := turns.waiting_for(Turns):
                    has_set = turns.mover == context.key or context.key in turns.overtaken
                    self._set_leaves(others)
                    turns.mover = None
                    turns.overtaken.update([context.key] if has_set else ())
                self._set_leaves(turns.waiting_for(context))
        for slot, value in self.aside.items():
            self.graph.variables[slot].raw = value

    def _set_leaves(self, values: Mapping[int, Value]) -> None:
        for slot, value in values.items():
            self.set_leaf(slot, value)

    def _note_move(self, slot: int) -> None:
        self.turns.note_move()
        self.moves += 1
        self.set_from[slot] = []
        self.aside.pop(slot, None)

    def set_leaf(self, slot: int, value: Value) -> None:
        self._note_move(slot)
        if self.graph.specs[slot] is not None:
            self.values[slot] = value
        self.invalidate_after([slot])

    def give(self, slot: int, value: Value, replacing: bool) -> Given:
        """Set a slot inside the graph. Unless `replacing`, functionals keep their own values."""
        self._note_move(slot)
        if replacing or slot not in self.given:
            self.given[slot] = Given(value)
        self.given[slot].value = value
        self._hold(slot, value)
        return self.given[slot]

    def hold_only(self, values: Mapping[int, Value]) -> None:
        """Let `values` replace their slots' nodes, and the graph compute all other slots."""
        for slot in [slot for slot in self.held if slot not in values]:
            self.release(slot)
        for slot, value in values.items():
            if self.held.get(slot) is not value:
                self._hold(slot, value)

    def hold_given(self, slots: Iterable[int]) -> None:
        self.hold_only({slot: self.given[slot].value for slot in slots if slot in self.given})

    def _hold(self, slot: int, value: Value) -> None:
        self.invalidate_after([slot])
        self.held[slot] = value
        self.kept[slot], self.stale[slot] = True, False
        self.restore_held(slot)

    def restore_held(self, slot: int) -> None:
        if self.graph.specs[slot] is None:
            self.values[slot] = ELSEWHERE
            self.graph.variables[slot].install(self.held[slot])
        else:
            self.values[slot] = self.held[slot]

    def release(self, slot: int) -> None:
        self.invalidate_after([slot])
        del self.held[slot]
        self.stale[slot] = True

    def invalidate(self, nodes: Iterable[int]) -> None:
        """Mark the outputs of `nodes` stale, and all that follows them."""
        outputs = self.graph.wiring.outputs
        slots = [slot for node in nodes for slot in outputs[node] if slot not in self.held]
        self.invalidate_after(slots)
        for slot in slots:
            self.stale[slot] = True

    def invalidate_after(self, slots: Iterable[int]) -> None:
        self._leave_point()
        wiring, stale, held = self.graph.wiring, self.stale, self.held
        consumers, outputs = wiring.consumers, wiring.outputs
        todo = [slot for slot in slots if slot not in self._moving]
        for slot in todo:
            nodes = consumers[slot]
            for node in nodes if len(nodes) < _MANY else self._fresh_consumers(slot, nodes):
                for output in outputs[node]:
                    if not stale[output] and output not in held:
                        stale[output] = True
                        todo.append(output)

    def _fresh_consumers(self, slot: int, nodes: Sequence[int]) -> list[int]:
        """The readers of a slot that are not stale yet.

        A short path must not pay for the others.
        """
        wiring = self.graph.wiring
        count, outputs = self._followers.get(slot, (0, None))
        if count != len(nodes):
            outputs = np.fromiter(wiring.written_by(nodes), np.intp)
            self._followers[slot] = len(nodes), outputs
        fresh = outputs[~np.frombuffer(self.stale, bool)[outputs]]
        return [wiring.producer[output] for output in fresh.tolist()]

    def invalidate_all_after(self, slots: Collection[int]) -> None:
        """`invalidate_after` from a cached mask, for slots that are set again and again."""
        self._leave_point()
        wiring, held = self.graph.wiring, frozenset(self.held)

        def following() -> tuple[slice, Indices]:
            flow = Flow(wiring, wiring.first_after(slots), len(wiring.outputs), held)
            return flow.written(flow.after(flow.reading(slots)))

        span, mask = self.planned(("following", frozenset(slots), held), following)
        np.frombuffer(self.stale, bool)[span] |= mask

    def move(self, slots: Collection[int], set_each: Callable[[], None]) -> None:
        """Call `set_each`, which sets these slots, and mark their followers stale in one go."""
        self.invalidate_all_after(slots)
        try:
            self._moving = frozenset(slots)
            set_each()
        finally:
            self._moving = ()

    def _leave_point(self) -> None:
        if self.is_running:
            raise TapeError(
                "A block moved the point of the tape that is running it. "
                "Record the inner model on a tape of its own, with push_tape()."
            )
        self.moved = True
        self.epoch += 1
        self.left = {}

    def sweeping(self) -> _Sweeping:
        return _Sweeping(self)

    def __copy__(self) -> Store:
        """A shallow copy. An operation that runs a recording makes one for each evaluation."""
        other = object.__new__(Store)
        other.__dict__.update(self.__dict__, left={})
        return other


class _Sweeping:
    """Turns recording off during a sweep. It is a class, since a generator slows short sweeps."""

    __slots__ = ("before", "depth", "store")

    def __init__(self, store: Store) -> None:
        self.store = store

    def __enter__(self) -> None:
        store, context = self.store, THREAD.context
        self.before = store.running_node, context._annotation_enabled, context._working_tape
        self.depth, context._annotation_enabled = len(context.running), False
        if store.tape is not None:
            context._working_tape = store.tape
        context.running.append(store)

    def __exit__(self, *error: object) -> None:
        store, context = self.store, THREAD.context
        del context.running[self.depth :]
        store.running_node, context._annotation_enabled, context._working_tape = self.before
        while store.after_sweep and not store.is_running:
            store.after_sweep.pop(0)()

"""Turns blocks into nodes of a graph. A tape shares its recorder with its copies and sub-tapes."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from pyadjoint.adjfloat import AdjFloatExprBlock
from pyadjoint.placeholder import Placeholder

from tapekit.context import LOCK, THREAD, tapes_of_thread
from tapekit.errors import InputError, TapeError, UnsupportedError
from tapekit.graph.calls import Call, Source, current_anchor, current_site
from tapekit.graph.graph import Graph
from tapekit.graph.place import Place, Scope
from tapekit.graph.wiring import LEAF
from tapekit.ir.collector import building
from tapekit.ir.ownership import compact
from tapekit.ir.types import Value
from tapekit.ops.discrete import strictness
from tapekit.sweeps.clients.samples import Sampler
from tapekit.sweeps.replay import pin
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.tape.floats import float_operation
from tapekit.tape.mishaps import Mishap
from tapekit.tape.variables import UNSETTLED, Anchor, ForeignVariable, Home, settle_all, track


class _Pending(NamedTuple):
    """A foreign block that is no node yet, since it gets its outputs after it is added."""

    block: Any
    place: Place
    source: Source | None
    """None for a block that was recorded without tapekit, at whatever point."""
    call: Call | None
    tape: Any
    thread: int


class Recorder:
    def __init__(self) -> None:
        self.store = Store(Graph(partial(Home, self)))
        self.home: Home = self.store.graph.home
        self.homes: tuple[Home, ...] = (self.home,)
        """Its own home, and those of the recordings that it runs inside or has taken in."""
        self.functionals: WeakSet[Any] = WeakSet()
        """Those on this recording. They move with it, if it becomes a block of another."""
        self._places = {THREAD.context.key: Place()}
        """The current place, by thread. The first is the tape's own, and serves other workers
        too."""
        self.leaves: dict[Any, int] = {}
        """The slot of each variable that came from outside."""
        self.pending: deque[_Pending] = deque()
        self.mishaps: list[Mishap] = []
        self._errstate = strictness()
        self._sampler = Sampler()
        self.notes: dict[Any, Any] = {}
        """What callers remember from one sweep to the next."""
        self._last_foreign: dict[int, tuple[int, int]] = {}
        """By thread: its last foreign node, and how many variables that had."""

    @property
    def place(self) -> Place:
        return self._places.get(THREAD.context.key) or next(iter(self._places.copy().values()))

    @place.setter
    def place(self, place: Place) -> None:
        places, key = self._places, THREAD.context.key
        first, own = next(iter(places.copy().items()))
        if key != first and place == own:
            places.pop(key, None)
        else:
            places[key] = place

    @contextmanager
    def scope(self, name: str, is_sub_tape: bool = False) -> Iterator[None]:
        outer = self.place.scope
        self.place = self.place._replace(scope=Scope(name, outer, is_sub_tape, current_anchor()))
        try:
            yield
        finally:
            self.place = self.place._replace(scope=outer)

    def describe(self, label: str) -> str:
        """The node that is being recorded, as error messages name it."""
        return self.store.graph.describe_new(label, self.place, *current_site())

    def is_stricter(self) -> bool:
        """Whether the model itself has asked NumPy to raise, which a replay does not."""
        errstate = strictness()
        return errstate != self._errstate and "raise" in errstate.values()

    def find(self, variable: Any) -> int | None:
        if getattr(variable, "home", None) is self.home:
            slot: int = variable.slot
            return slot
        return self.leaves.get(variable)

    def slot_of(self, variable: Any, value: Value = None, as_left: bool = False) -> int:
        """The slot of a variable, which becomes a leaf if it is new here.

        A new leaf starts at `value`, or else at that of the user's object. For a block that
        pyadjoint recorded alone it starts `as_left` by pyadjoint, which may have moved it.
        """
        slot = self.find(variable)
        if slot is not None:
            return slot
        store, graph = self.store, self.store.graph
        if isinstance(variable, Placeholder):
            slot = self.leaves[variable] = store.add_slot(variable, None, ELSEWHERE)
            graph.placeholders.append(slot)
            return slot
        if variable.home and variable.home.wiring.refusal and variable.home not in self.homes:
            raise UnsupportedError(variable.home.wiring.refusal)
        if variable.spec is None:
            value = ELSEWHERE
        elif as_left and variable.moved:
            value = variable.recorded()
        elif value is None:
            value = variable.own_value()
        store.moved |= as_left and variable.moved
        if variable.moved and variable.home is None:
            variable.focus = self.home
        slot = self.leaves[variable] = store.add_slot(variable, variable.spec, value)
        variable.read_by(self.home, slot)
        return slot

    def keep(self, slot: int, value: Value) -> None:
        """Keep a slot from now on. `value` is the one that it had when it was recorded."""
        store = self.store
        if store.values[slot] is None:
            if value is None:
                pin(store, [slot])
                return
            store.values[slot] = compact(value)
            if store.moved and not store.stale[slot]:
                store.invalidate([store.graph.wiring.producer[slot]])
        store.kept[slot] = True

    def defer(self, block: Any, source: Source | None, call: Call | None, tape: Any) -> None:
        with LOCK:
            if not self.pending:
                if UNSETTLED:
                    settle_all()  # In the order of recording: this block may read their outputs.
                UNSETTLED.add(self)
            if source is not None and type(block) is not AdjFloatExprBlock:
                for variable in block.get_dependencies():
                    is_moved = isinstance(variable, ForeignVariable) and variable.moved
                    if is_moved and self.find(variable) is None and not self._awaits(variable):
                        variable.start_afresh(self)
            if type(block) is not AdjFloatExprBlock:
                self._sampler.witness(block, self.store, tape, source is not None)
            entry = block, self.place, source, call, tape, THREAD.context.key
            # This has a third of the constructor's cost.
            self.pending.append(tuple.__new__(_Pending, entry))

    def _awaits(self, variable: Any) -> bool:
        return any(variable in entry.block.get_outputs() for entry in self.pending)

    def pause(self) -> None:
        """Recording has ended for now. Blocks on floats can wait for the first sweep."""
        with LOCK:
            if any(type(entry.block) is not AdjFloatExprBlock for entry in self.pending):
                self.settle()

    def is_busy_elsewhere(self) -> bool:
        """Whether another thread is recording on it, and may be building a block."""
        last = self.pending[-1] if self.pending else None
        if last is None or last.thread == THREAD.context.key:
            return False
        return any(tape is last.tape for tape in tapes_of_thread(last.thread))

    def settle(self, final: bool = False) -> None:
        """Make nodes of the pending blocks. Unless `final`, one that is being built waits."""
        with LOCK:
            for node, variables in self._last_foreign.values():
                self._check_unchanged(node, variables)
            if self.pending:
                self._adopt_pending(final)
            # An error that is still on its way has not shown who catches it.
            while self.mishaps and (final or sys.exception() is None):
                self.mishaps.pop(0).settle(self.store.graph)

    @building
    def _adopt_pending(self, final: bool) -> None:
        todo, waiting, graph = self.pending, deque[_Pending](), self.store.graph
        me, anchor = THREAD.context.key, Anchor()
        try:
            self.pending = deque()
            UNSETTLED.discard(self)
            if UNSETTLED:
                settle_all()  # What these blocks read may come from another tape.
            newest = {entry.thread: entry for entry in todo}
            while todo:
                entry = todo[0]
                is_newest = entry is newest[entry.thread]
                if is_newest and not (entry.block.get_outputs() or (final and entry.thread == me)):
                    waiting.append(entry)
                else:
                    if anchor.tape is not entry.tape:
                        anchor = Anchor(entry.tape)
                    nodes = len(graph.ops)
                    try:
                        self._adopt(entry, anchor)
                    except Exception:
                        todo.popleft()
                        raise
                    except BaseException:
                        self.cut_back(nodes)
                        raise
                todo.popleft()
            self._sampler.take(self.store)
        finally:
            self.pending = waiting + todo + self.pending
            if self.pending:
                UNSETTLED.add(self)

    def cut_back(self, nodes: int) -> None:
        """After Ctrl-C: keep this many nodes, and drop the slots that later ones were given."""
        graph = self.store.graph
        producer = graph.wiring.producer
        slots = len(producer)
        while slots and producer[slots - 1] >= nodes:
            slots -= 1
        for variable in map(graph.variables.made.get, range(slots, len(producer))):
            if variable is not None and getattr(variable, "home", None) is self.home:
                variable.home = None
        self.store.cut_back(nodes, slots)
        self._last_foreign.clear()

    def _adopt(self, entry: _Pending, anchor: Anchor) -> None:
        block, place, source, call, _, thread = entry
        store, graph, home = self.store, self.store.graph, self.home
        dependencies, outputs = block.get_dependencies(), block.get_outputs()
        if (
            outputs
            and getattr(outputs[0], "home", None) is home
            and self.node_of(block) is not None
        ):
            return
        inputs = []
        for variable in dependencies:
            is_own = getattr(variable, "home", None) is home
            slot = variable.slot if is_own else self.slot_of(track(variable), None, source is None)
            inputs.append(slot)
            if not store.kept[slot]:
                self.keep(slot, variable.recorded())
        for variable in map(track, outputs):
            if isinstance(variable, Placeholder) or variable.home or variable in self.leaves:
                where = graph.describe_new(type(block).__name__, place, source, call)
                raise InputError(
                    f"An output of {where} already belongs "
                    f"to another block or tape. Add it with output.create_block_variable()."
                )
        node, slots, op = len(graph.ops), [], float_operation(block)
        for variable in outputs:
            variable.slot = store.add_slot(variable, variable.spec, variable.recorded(), node)
            variable.home, variable._origin = home, None
            variable.anchor(anchor)
            slots.append(variable.slot)
        graph.add_node(op, block, tuple(inputs), tuple(slots), place, source, call)
        if op is None:
            store.tape = anchor.tape
            if thread in self._last_foreign:
                self._check_unchanged(*self._last_foreign[thread])
            self._last_foreign[thread] = node, len(dependencies) + len(outputs)
            if store.checkpointing is None and not any(map(_has_moved, dependencies)):
                store.recorded[node] = [v.recorded() for v in (*dependencies, *outputs)]

    def _check_unchanged(self, node: int, variables: int) -> None:
        graph = self.store.graph
        block = graph.blocks[node]
        if len(block.get_dependencies()) + len(block.get_outputs()) != variables:
            raise TapeError(
                f"The {graph.describe(node)} got more inputs or outputs after the tape had read "
                f"it. Add them all before anything else is recorded or evaluated."
            )

    def node_of(self, block: Any) -> int | None:
        """The node of a block. None for one of another recording, and for one without outputs."""
        for variable in block.get_outputs()[:1]:
            if getattr(variable, "home", None) is self.home:
                node: int = self.home.wiring.producer[variable.slot]
                if node != LEAF and self.store.graph.blocks.made.get(node) is block:
                    return node
        return None

    def nodes_of(self, blocks: Iterable[Any]) -> frozenset[int]:
        ids = set(map(id, blocks))
        made = list(self.store.graph.blocks.made.items())
        return frozenset(node for node, block in made if id(block) in ids)


def _has_moved(variable: Any) -> bool:
    return isinstance(variable, Placeholder) or variable.moved


def recorder_of_variable(variable: Any) -> Recorder | None:
    """The living recorder that computed a variable."""
    home: Home | None = getattr(variable, "home", None)
    return None if home is None else home.recorder()


def recorder_of_blocks(blocks: Iterable[Any], settle: bool = True) -> Recorder | None:
    """The recorder that these blocks are nodes of, if any."""
    if settle:
        settle_all()
    found = {
        recorder
        for block in blocks
        for variable in block.get_outputs()[:1]
        if (recorder := recorder_of_variable(variable)) and recorder.node_of(block) is not None
    }
    if len(found) > 1:
        raise InputError(
            "These blocks were recorded on different tapes. Record them on one, and group them "
            "with record_tape_block()."
        )
    return found.pop() if found else None

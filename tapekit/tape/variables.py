"""Block variables that keep a tape's store in step with what is read and set through them."""

from __future__ import annotations

import threading
from collections.abc import Container, Iterator, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, ref

import numpy as np
from pyadjoint import AdjFloat, get_working_tape, stop_annotating
from pyadjoint.block_variable import BlockVariable
from pyadjoint.placeholder import Placeholder

from tapekit.context import LOCK, THREAD
from tapekit.errors import InputError, TapeError
from tapekit.graph.graph import Graph
from tapekit.graph.origins import Origin, Recorded
from tapekit.graph.wiring import Wiring
from tapekit.ir.types import SCALAR, Spec, Value
from tapekit.ops.foreign_values import detached, summed
from tapekit.sweeps.foreign import SWEEP_STATE
from tapekit.sweeps.replay import read
from tapekit.sweeps.store import ELSEWHERE, Store
from tapekit.sweeps.turns import Turns, Use, in_turn
from tapekit.tape.internals import TapeBase
from tapekit.tape.lost_paths import written_entries

if TYPE_CHECKING:
    from tapekit.tape.recorder import Recorder

UNSETTLED: WeakSet[Recorder] = WeakSet()
"""The recorders that have blocks which are not in their graphs yet."""

SPARED: ContextVar[Container[Store]] = ContextVar("spared", default=())
"""The stores that a move does not reach, since they are recording the call that moves."""


def settle_all() -> None:
    with LOCK:
        for recorder in _unsettled():
            if not recorder.is_busy_elsewhere():
                recorder.settle()


def _unsettled() -> list[Recorder]:
    with LOCK:
        return list(UNSETTLED)


def _read(store: Store, slot: int) -> Value:
    if store.values[slot] is None or store.stale[slot] or store.is_torn:
        return in_turn(store, Use.OTHER, read, store, slot)
    return store.values[slot]


class Home:
    """A weak reference from block variables to their recording, with its wiring."""

    def __init__(self, recorder: Recorder, wiring: Wiring) -> None:
        self.recorder, self.wiring = ref(recorder), wiring
        self.handed_over: Mapping[int, Any] = {}
        """By slot: its variables, once the recording has become a block of another."""

    def variable(self, slot: int, spec: Spec) -> Any:
        """The block variable of a slot that this recording computed."""
        if recorder := self.recorder():
            return recorder.store.graph.variables[slot]
        return self.handed_over.get(slot) or Graph.new_variable(spec, self, slot)


class Anchor:
    """Keeps a tape alive for as long as a value that it computed. It is not copied or pickled."""

    def __init__(self, tape: Any = None) -> None:
        self.tape = tape

    def __reduce__(self) -> tuple[Any, ...]:
        return Anchor, ()


class Variable(BlockVariable):
    """A block variable. At most one recording computes it, and any others read it as a leaf.

    A move reaches the recordings that have read it. A later one starts at the user's own value.
    """

    home: Home | None = None
    slot = -1
    readers: tuple[tuple[Home, int], ...] = ()
    focus: Home | None = None
    """The recording whose value it shows: its newest reader, or the last to use it as a control."""
    moved = False
    """Whether `_checkpoint` may differ from the value that the user's object has."""
    _origin: Origin | None = None
    spec: Spec | None = None
    tlm_matrix: Any = None
    _checkpoint: Value = None

    def recorded(self) -> Value:
        """What a store holds for this variable at first."""
        raise NotImplementedError

    @property
    def raw(self) -> Value:
        """The checkpoint as it stands, for snapshots. Setting it tells no store."""
        return self._checkpoint

    @raw.setter
    def raw(self, value: Value) -> None:
        self._checkpoint = value

    @property
    def origin(self) -> Origin:
        if self._origin is None:
            self._origin = self._new_origin()
        return self._origin

    def _new_origin(self) -> Origin:
        if self.home is None:
            output = self.__dict__.get("output")
            marked: Origin | None = getattr(output, "_origin", None)
            if marked is getattr(output, "_own_origin", None) and isinstance(marked, Origin):
                return marked  # That of an earlier variable, which pyadjoint has forgotten.
            return Origin(self, (marked,) if type(marked) is Origin else ())
        origin = Origin(self, recorded=Recorded(self.home.wiring, (self.slot,)))
        if self.spec is not None and (recorder := self.home.recorder()):
            origin.entries = written_entries(recorder.store, self.slot)
        return origin

    def read_by(self, home: Home, slot: int) -> None:
        """Note that a recording has this variable as a leaf."""
        living = self.readers and [reader for reader in self.readers if reader[0].recorder()]
        self.readers = (*living, (home, slot))
        if living and any(store.turns.user != THREAD.context.key for store, _ in self.stores()):
            self._part_threads()
        home.wiring.origins[slot] = origin = self.origin
        origin.uses += 1
        if origin.parents or origin.recorded:
            home.wiring.has_imports = True

    def _part_threads(self) -> None:
        if not hasattr(self, "_by_thread"):
            self._by_thread = threading.local()
            kind: Any = type(self)
            self.__class__ = _shared_subclass(kind)

    def stores(self) -> Iterator[tuple[Store, int]]:
        """Each living store that has this variable, with the slot. Its home comes first."""
        for home, slot in ((self.home, self.slot), *self.readers):
            if home is not None and (recorder := home.recorder()) is not None:
                yield recorder.store, slot

    def _current(self) -> tuple[Store, int] | None:
        """The store and the slot that hold its current value, or None if it holds that itself."""
        if UNSETTLED and (self.moved or any(r.store.moved for r in _unsettled())):
            settle_all()
        context = THREAD.context
        if self.home is None and not (context.running or (self.moved and self.spec)):
            return None
        slots = dict(self.stores())
        for store in reversed(context.running):
            if store in slots:
                return store, slots[store]
        focus = self.focus and self.focus.recorder()
        for store in (focus and focus.store, *(() if self.home else reversed(slots))):
            if store in slots and store.turns.user == context.key:
                return store, slots[store]
        home = self.home and self.home.recorder()
        return (home.store, self.slot) if home else None

    def _computing(self) -> Store | None:
        """The store in which the block that computes this variable is running."""
        recorder = self.home and self.home.recorder()
        if recorder and recorder.store.running_node == recorder.home.wiring.producer[self.slot]:
            return recorder.store
        return None

    def _spread(self, value: Value, changed: bool = True) -> None:
        """Tell each store of a new value. A running one keeps its point until it has finished.

        Threads with a tape each may share an input, so a move waits for the thread that made it.
        """
        context = THREAD.context
        with LOCK:
            stores = [place for place in self.stores() if place[0] not in SPARED.get()]
            for store, slot in stores:
                is_leaf = self.home is None or store.graph.wiring is not self.home.wiring
                if store in context.running:
                    if changed and self.home is None:
                        store.after_sweep.append(partial(store.set_leaf, slot, value))
                elif not is_leaf:
                    store.give(slot, value, replacing=True)
                elif store.turns.user == context.key or self.spec is None:
                    store.set_leaf(slot, value)
                else:
                    has_own = any(other.turns.user == context.key for other, _ in stores)
                    is_private = has_own and store.turns.maker != context.key
                    self._part_threads()
                    for taker in [context] if is_private else [context, Turns]:
                        store.turns.postpone(taker, slot, value)

    def anchor(self, anchor: Anchor) -> None:
        self.output._tapekit_anchor = anchor

    def _added(self, old: Value, term: Value) -> Value:
        """`old + term` as a new value, since a block may hand one array to several inputs."""
        return summed(old, term)

    def add_adj_output(self, val: Value) -> None:
        self.adj_value: Value = self._added(self.adj_value, val)

    def add_tlm_output(self, val: Value) -> None:
        self.tlm_value: Value = self._added(self.tlm_value, val)

    def add_hessian_output(self, val: Value) -> None:
        self.hessian_value: Value = self._added(self.hessian_value, val)

    def reset_variables(self, types: Any) -> None:
        types = (types,) if isinstance(types, str) else types
        super().reset_variables(types)
        if "tlm_matrix" in types:
            self.tlm_matrix = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to no tape."""
        return object.__new__, (BlockVariable,), vars(BlockVariable(self.output))


class ForeignVariable(Variable):
    """The variable of a foreign type. It holds its value itself, as that type's checkpoint."""

    dropped = False
    """Whether checkpointing has let go of a value that its block has to set again."""

    def recorded(self) -> Value:
        return ELSEWHERE

    @property
    def raw(self) -> Value:
        return self._checkpoint

    @raw.setter
    def raw(self, value: Value) -> None:
        # Firedrake's boundary conditions only refer to a variable, and no replay sets that again.
        if value is not None or not isinstance(self._checkpoint, BlockVariable):
            self.dropped |= value is None and self._checkpoint is not None
            self._checkpoint = value

    def _is_ready(self) -> bool:
        """Whether the running block can have the value as it stands. Blocks ask very often."""
        if not (running := THREAD.context.running):
            return False
        if self.home is None:
            return not UNSETTLED
        store, slot = running[-1], self.slot
        is_there = self.home.wiring is store.graph.wiring and store.values[slot] is not None
        return (is_there and not store.stale[slot]) or self._computing() is not None

    def finish_replay(self) -> bool:
        """Whether it has its value, now that its block has run. Some types never store one."""
        if self._checkpoint is self.output:
            # The block gave the user's own object, which later blocks may write into.
            self._checkpoint = self.output._ad_create_checkpoint()
        return self._checkpoint is not None or not self.dropped

    @property
    def checkpoint(self) -> Value:
        if not self._is_ready() and (place := self._current()):
            _read(*place)
        return self._checkpoint

    @checkpoint.setter
    def checkpoint(self, value: Value) -> None:
        if not self.is_control:
            self.move(value)

    def move(self, value: Value) -> None:
        if not (THREAD.context.running and self._computing()):
            settle_all()
        self._checkpoint, self.moved = value, True
        self._spread(value)

    def start_afresh(self, recorder: Recorder) -> None:
        """Take the user's value for a new recording. The other recordings keep theirs aside."""
        for store, slot in self.stores():
            store.aside.setdefault(slot, self._checkpoint)
        with stop_annotating():
            self._checkpoint = self.output._ad_create_checkpoint()
        recorder.store.aside[recorder.slot_of(self)] = self._checkpoint

    def install(self, value: Value) -> None:
        # The block that computes this variable may write into its checkpoint.
        with stop_annotating():
            copyable = hasattr(value, "_ad_copy") or isinstance(value, np.ndarray)
            self._checkpoint, self.moved = detached(value) if copyable else value, True

    def save_output(self, overwrite: bool = True) -> None:
        if overwrite or self._checkpoint is None:
            with stop_annotating():
                self._checkpoint = self.output._ad_create_checkpoint()
            if self.moved:
                self._spread(self._checkpoint)


class StoredVariable(Variable):
    """The variable of an array or a float. The store holds its value, and renews it on demand."""

    spec: Spec
    _users_value: Value = None
    """Once it has moved: the value that the user's object still has."""

    def own_value(self) -> Value:
        """The value of the user's object, wherever any tape has moved."""
        value = self._users_value if self.moved else self.recorded()
        return self.value() if value is None else value

    def wrapped(self, value: Value) -> Value:
        """A stored value as blocks get it."""
        raise NotImplementedError

    def result(self, value: Value) -> Value:
        """A value or a derivative as users get it: nothing else refers to it."""
        raise NotImplementedError

    def as_derivative(self, value: Value, what: str = "derivative") -> Value:
        """A copy of `value` in this variable's shape and type."""
        if type(value) in (np.ndarray, float):  # Pausing costs more than all that follows.
            given = np.asarray(value)
        else:
            try:
                with stop_annotating():
                    given = np.asarray(value)
            except ValueError as error:
                raise InputError(f"The {what} of {self.label} is not an array: {error}") from None
        if given.dtype.kind not in ("biufc" if self.spec.dtype.kind == "c" else "biuf"):
            raise InputError(
                f"The {what} of {self.label} must be made of real numbers, and is of type "
                f"{given.dtype if given.dtype != object else type(value).__name__}."
            )
        if given.shape != self.spec.shape:
            raise InputError(
                f"The {what} of {self.label} has shape {given.shape}. Give it the shape that "
                f"was recorded, {self.spec.shape}, or record the model again."
            )
        copy = given.astype(self.spec.dtype)
        return copy if copy.ndim else copy[()]

    def as_value(self, value: Value) -> Value:
        return self.as_derivative(value, "value")

    @property
    def label(self) -> str:
        name = getattr(self.output, "tf_name", None)
        return f"an {type(self.output).__name__}" if name is None else repr(name)

    def value(self) -> Value:
        place = self._current()
        value = self.recorded() if place is None else _read(*place)
        if value is None:
            raise TapeError(f"The tape that computed {self.label} is gone. Keep it in a variable.")
        return value

    @property
    def saved_output(self) -> Value:
        return self.wrapped(self.value())

    def _set_checkpoint(self, value: Value) -> None:
        if store := self._computing():
            store.values[self.slot] = self.as_value(value)
        elif not self.is_control:
            self.move(self.as_value(value))
            if isinstance(origin := getattr(value, "_origin", None), Origin):
                for store, slot in self.stores():
                    store.set_from[slot] = [origin]

    def move(self, value: Value) -> None:
        """Take a value that `as_value` made."""
        if UNSETTLED:
            settle_all()
        changed = not THREAD.context.running or not np.array_equal(value, self.recorded())
        if not self.moved:
            self._users_value = self.recorded()
        self._checkpoint, self.moved, self.focus = value, self.moved or changed, None
        self._spread(value, changed)

    def save_output(self, overwrite: bool = True) -> None:
        """There is nothing to save: the store has the value."""

    def _added(self, old: Value, term: Value) -> Value:
        term = self.as_derivative(term)
        return term if old is None else self.as_derivative(old) + term


class FloatVariable(StoredVariable):
    """The variable of an `AdjFloat`. The store holds a Python float."""

    spec = SCALAR

    def recorded(self) -> Value:
        return float(self.output if self._checkpoint is None else self._checkpoint)

    def own_value(self) -> Value:
        return float(self.output)

    def will_add_as_dependency(self) -> None:
        # Only a tape of pyadjoint's own has a use for the parent's bookkeeping.
        if not (self.last_use >= 0 and isinstance(get_working_tape(), TapeBase)):
            super().will_add_as_dependency()

    def wrapped(self, value: Value) -> Value:
        return AdjFloat(value)

    def result(self, value: Value) -> Value:
        return AdjFloat(value)

    def as_derivative(self, value: Value, what: str = "derivative") -> Value:
        if isinstance(value, float):
            return np.float64(value)
        return super().as_derivative(value, what)

    def as_value(self, value: Value) -> Value:
        return float(self.as_derivative(value, "value"))

    @property
    def checkpoint(self) -> Value:
        return self.saved_output

    @checkpoint.setter
    def checkpoint(self, value: Value) -> None:
        self._set_checkpoint(value)


def track(variable: Any) -> Any:
    """Turn a stock block variable into one of these, in place: blocks and controls hold it."""
    kind: Any = type(variable)
    if kind is BlockVariable:
        output, checkpoint = variable.output, variable._checkpoint
        is_float = type(output) is AdjFloat
        variable.__class__ = FloatVariable if is_float else ForeignVariable
        # An earlier tape of pyadjoint's may have left it at another point.
        if is_float and checkpoint is not None and float(checkpoint) != float(output):
            variable.moved = True
    elif not issubclass(kind, Variable | Placeholder):
        variable.__class__ = _tracked_subclass(kind)
    return variable


@cache
def _shared_subclass(kind: type) -> type:
    """A subclass with the sweep state for each thread, for an input that threads' tapes share."""

    def own(name: str, blank: Any) -> property:
        return property(
            lambda self: getattr(self._by_thread, name, vars(self).get(name, blank)),
            lambda self, value: setattr(self._by_thread, name, value),
        )

    state = {name: own(name, blank) for name, blank in SWEEP_STATE.items()}
    return type(kind.__name__, (kind,), state)


@cache
def _tracked_subclass(kind: type) -> type:
    return type(kind.__name__, (ForeignVariable, kind), {})


def variable_of(thing: Any) -> Any:
    """The block variable of a control, of a taped value, or itself."""
    if isinstance(thing, BlockVariable):
        return track(thing)
    variable = getattr(thing, "block_variable", None)
    if not isinstance(variable, BlockVariable):
        raise InputError(
            f"Expected a taped value, a Control or a block variable, and got a "
            f"{type(thing).__name__}. Make inputs with tapekit.array, and compute outputs from "
            f"them inside `with tapekit.push_tape():`."
        )
    return track(variable)


def variables_of(things: Any) -> list[Any]:
    many = isinstance(things, list | tuple | set | frozenset)
    return [variable_of(thing) for thing in (things if many else [things])]

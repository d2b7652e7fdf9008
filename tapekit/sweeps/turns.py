"""Lets threads take turns at one tape, and refuses a derivative at another thread's point."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextvars import copy_context
from enum import Enum
from threading import RLock
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from tapekit.context import THREAD, Context, Mode, Pause
from tapekit.errors import TapeError
from tapekit.ir.types import Value

if TYPE_CHECKING:
    from tapekit.sweeps.store import Store

T = TypeVar("T")

_PAUSED = Mode(pause=Pause.BLOCK)
_REMEDY = (
    "Give each thread a tape of its own, with push_tape() or trace(). Or hold a lock from the call "
    "that sets the point to the last derivative there."
)


class Use(Enum):
    """What a call does with the point."""

    MOVE = "sets the point"
    DERIVATIVE = "holds at the point that its caller expects"
    OTHER = "neither"


class Turns:
    """Which thread uses a store, and which has set its point. Threads are `Context.key`s."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.maker = self.user = THREAD.context.key
        """The thread that made the store, and the last to use it. Only the latter's moves of a
        shared input arrive at once."""
        self.caller: int | None = None
        """The thread that is inside a call."""
        self.mover: int | None = None
        self.overtaken: set[int] = set()
        """The threads whose point another thread has replaced since."""
        self.missed: WeakKeyDictionary[Any, dict[int, Value]] | None = None
        """Moves that wait, by slot: for a thread under its context, or for any under `Turns`."""

    def postpone(self, taker: Any, slot: int, value: Value) -> None:
        self.missed = self.missed or WeakKeyDictionary()
        self.missed.setdefault(taker, {})[slot] = value

    def waiting_for(self, taker: Any) -> dict[int, Value]:
        return self.missed.pop(taker, {}) if self.missed else {}

    def note_move(self) -> None:
        key = THREAD.context.key
        if key != self.mover:
            self.refuse_overlap()
            if self.mover is not None:
                self.overtaken.add(self.mover)
            self.mover = key
        self.overtaken.discard(key)

    def refuse_overlap(self) -> None:
        if self.caller not in (None, THREAD.context.key):
            raise TapeError(
                f"Two threads are using one tape, and this one would move its point. {_REMEDY}"
            )

    def refuse_overtaken(self) -> None:
        if THREAD.context.key in self.overtaken:
            raise TapeError(
                f"Another thread has moved the point of this tape since this thread set it. Call "
                f"the functional again. {_REMEDY}"
            )


def in_turn(store: Store, use: Use, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run `work` with the store's lock held, and with recording off.

    Ctrl-C can strike at any call, also at that of an `__exit__`. So all state is put back here, by
    assignments alone.
    """
    context = THREAD.context
    if store in context.running:
        return work(*args, **kwargs)
    # Context variables, such as that of `np.errstate`, stay behind in the copy.
    return copy_context().run(_run, store, context, use, work, args, kwargs)


def _run(
    store: Store, context: Context, use: Use, work: Callable[..., T], args: Any, kwargs: Any
) -> T:
    turns = store.turns
    tape, flag, mode = context._working_tape, context._annotation_enabled, context.mode
    depth = len(context.running)
    if use is Use.MOVE and turns.caller is not None:
        turns.refuse_overlap()
    with turns.lock:
        caller, node = turns.caller, store.running_node
        try:
            turns.caller, context._annotation_enabled = context.key, False
            context.mode = Mode(True, Pause.BLOCK, mode.enclosing) if mode.is_open else _PAUSED
            store.catch_up()
            if turns.overtaken and use is Use.DERIVATIVE:
                turns.refuse_overtaken()
            return work(*args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Exception):
                store.is_torn = True
                # A context manager that was cut short cleans up now, and not in a later call.
                traceback.clear_frames(error.__traceback__)
            raise
        finally:
            context._working_tape, context._annotation_enabled, context.mode = tape, flag, mode
            turns.caller, store.running_node = caller, node
            del context.running[depth:]

"""The working tape and the recording flag, for each thread.

pyadjoint keeps both in two globals, and its clients import its functions by name. So importing
this module gives those very functions new code, which looks in the calling thread's `Context`.
The main thread's context is made of the two globals, so a program without threads sees no change.

Any other thread is a *worker* until it sets the flag itself. A worker records on the tape that its
operands come from, for as long as the thread that opened this tape is recording.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from enum import Enum
from functools import wraps
from itertools import count
from typing import Any, ClassVar, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

import pyadjoint.tape

from tapekit.errors import TapeError

F = TypeVar("F", bound=Callable[..., Any])

_LIBRARIES = "tapekit", "pyadjoint", "contextlib", "firedrake", "dolfinx"
_KEYS = count()
_CONTEXTS: WeakValueDictionary[int, Context] = WeakValueDictionary()

LOCK = threading.RLock()
"""Held while a graph grows, and while a move is handed on to other tapes."""


def locked(function: F) -> F:
    """Runs `function` under `LOCK`. It is for work that several threads may do on one graph."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with LOCK:
            return function(*args, **kwargs)

    return cast(F, call)


class Pause(Enum):
    """How a thread has paused its recording. What it computes meanwhile is meant as a constant."""

    NONE = "it has not"
    BLOCK = "inside stop_annotating"
    USERS_BLOCK = "inside a stop_annotating of the program's own"
    OPEN = "by pause_annotation, on the tape that is still the working one"


class Mode(NamedTuple):
    """How a thread's recording looks to worker threads."""

    is_open: bool = False
    """Whether workers record for this thread. Its own `stop_annotating` does not stop them."""
    pause: Pause = Pause.NONE
    enclosing: tuple[Any, ...] = ()
    """The outer tapes, each of which becomes the working tape again when the inner one ends."""


class Context:
    """The state of one thread. Two attributes have the names of pyadjoint's globals."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "borrowed",
        "is_expecting",
        "key",
        "mode",
        "running",
        "spare",
    )

    new_tape: ClassVar[Callable[[], Any]] = pyadjoint.Tape
    """It becomes `tapekit.Tape` when that is imported."""
    _working_tape: Any
    """None means the main thread's working tape."""
    _annotation_enabled: bool | None
    """Whether the thread records. It is None in a worker."""

    def __init__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.__dict__ = vars(pyadjoint.tape)
        else:
            self._working_tape = self._annotation_enabled = None
        self.key, self.mode = next(_KEYS), Mode(bool(self._annotation_enabled))
        self.running: list[Any] = []
        """The stores that this thread is sweeping, outermost first. A foreign block may start a
        sweep."""
        self.borrowed: int | None = None
        """In a worker: the id of the tape that its last operands came from."""
        self.spare: Any = None
        """In a worker: a tape for work that belongs to no known recording, which nobody reads.
        Before that is made, it is True if the worker has ever had a tape of its own."""
        self.is_expecting = False
        """In a worker: whether it has ever seen an open recording, which may have ended since."""
        _CONTEXTS[self.key] = self

    def open_tapes(self) -> tuple[Any, ...]:
        """The tapes of this thread on which workers may record. The last is the working tape."""
        tape = self._working_tape or pyadjoint.tape._working_tape
        return (*self.mode.enclosing, tape) if self.mode.is_open and tape else ()

    def borrowed_tape(self) -> Any:
        return None if self.borrowed is None else _open_tape(self.borrowed)

    def joins(self, tape: Any, thread: int | None) -> bool:
        """Whether this worker records an operation on a taped value.

        The value was computed on `tape`, or else it is an input that `thread` made.
        """
        if tape is not None:
            tape = _open_tape(id(tape))
        elif thread is None:
            return _any_open()
        elif tapes := tapes_of_thread(thread) or self._tapes_for_own(thread):
            tape = tapes[-1]
        if tape is not None:
            self.borrowed = id(tape)
            if any(
                c.mode.pause is Pause.USERS_BLOCK and tape in c.open_tapes() for c in _contexts()
            ):
                raise TapeError(
                    "This worker would record for a thread that is inside stop_annotating(), which "
                    "may or may not mean the worker too. Call stop_annotating() in the worker, or "
                    "pause_annotation() to stop both. Else wait for the workers first."
                )
        return tape is not None or self.borrowed_tape() is not None

    def _tapes_for_own(self, thread: int) -> tuple[Any, ...]:
        """A worker's own inputs go to the main thread's tape, as all do in pyadjoint."""
        if thread != self.key or self.spare:
            return ()
        return next((c.open_tapes() for c in _contexts() if vars(c) is vars(pyadjoint.tape)), ())

    def tape_as_worker(self) -> Any:
        """A worker's working tape: that of its last operands, or else the only open one.

        If neither exists it is the spare tape, and a functional that reads from that raises.
        """
        if tape := self.borrowed_tape():
            return tape
        tapes = [tapes[-1] for context in _contexts() if (tapes := context.open_tapes())]
        if not tapes and (pyadjoint.tape._working_tape or not self.is_expecting):
            self.spare = self.spare and True
            return pyadjoint.tape._working_tape
        if len(tapes) == 1 and not self.spare:
            return tapes[0]
        if not isinstance(self.spare, pyadjoint.Tape):
            self.spare = Context.new_tape()
        return self.spare


class _Thread(threading.local):
    def __init__(self) -> None:
        self.context = Context()


THREAD = _Thread()


def _contexts() -> list[Context]:
    return [context for weak in _CONTEXTS.valuerefs() if (context := weak())]


def _open_tape(identity: int) -> Any:
    """The tape with this id, if a thread is recording on it."""
    return next((t for c in _contexts() for t in c.open_tapes() if id(t) == identity), None)


def tapes_of_thread(key: int) -> tuple[Any, ...]:
    context = _CONTEXTS.get(key)
    return () if context is None else context.open_tapes()


def _any_open() -> bool:
    is_open = any(context.open_tapes() for context in _contexts())
    THREAD.context.is_expecting |= is_open
    return is_open


def _paused(context: Context, pause: Pause, is_open: bool) -> Mode:
    mode = context.mode
    was_on = context._annotation_enabled is not False and annotate_tape()
    return Mode(is_open, pause if was_on else mode.pause, mode.enclosing)


def _in_place_of(original: Any) -> Callable[[Any], Any]:
    """Gives a function of pyadjoint's the code of the decorated one.

    The function keeps pyadjoint's globals, so the new code gets all that it needs as defaults.
    """

    def replace(new: Any) -> Any:
        original.__code__, original.__kwdefaults__ = new.__code__, new.__kwdefaults__
        return original

    return replace


@_in_place_of(pyadjoint.tape.annotate_tape)
def annotate_tape(
    kwargs: Any = None, *, _thread: _Thread = THREAD, _for_workers: Any = _any_open
) -> Any:
    is_wanted = kwargs is None or kwargs.pop("annotate", True)
    is_on = _thread.context._annotation_enabled
    return (_for_workers() if is_on is None else is_on) and is_wanted


@_in_place_of(pyadjoint.tape.get_working_tape)
def get_working_tape(*, _thread: _Thread = THREAD, _main: Any = pyadjoint.tape) -> Any:
    context = _thread.context
    if (tape := context._working_tape) is not None:
        return tape
    return context.tape_as_worker() if context._annotation_enabled is None else _main._working_tape


@_in_place_of(pyadjoint.tape.continue_annotation)
def continue_annotation(*, _thread: _Thread = THREAD) -> bool:
    context = _thread.context
    context._annotation_enabled, context.mode = True, context.mode._replace(is_open=True)
    context.spare = context.spare or True
    return True


@_in_place_of(pyadjoint.tape.pause_annotation)
def pause_annotation(
    *, _thread: _Thread = THREAD, _mode: Any = _paused, _how: Pause = Pause.OPEN
) -> None:
    context = _thread.context
    context._annotation_enabled, context.mode = False, _mode(context, _how, False)


def _set_tape(self: Any, tape: Any = None, **tape_kwargs: Any) -> None:
    context = THREAD.context
    self.old_tape, self.tape = context._working_tape, tape or pyadjoint.Tape(**tape_kwargs)
    self._before = context._annotation_enabled, context.mode
    context._working_tape = self.tape
    if context._annotation_enabled is None:
        context._annotation_enabled = bool(pyadjoint.tape._annotation_enabled)
    if context.mode.pause is Pause.OPEN:
        context.mode = context.mode._replace(pause=Pause.NONE)


def _enter_tape(self: Any) -> Any:
    context = THREAD.context
    if self.old_tape is not None:
        context.mode = context.mode._replace(enclosing=(*context.mode.enclosing, self.old_tape))
    return self.tape


def _leave_tape(self: Any, *error: object) -> None:
    context, (flag, mode) = THREAD.context, self._before
    context._working_tape = self.old_tape
    if flag is None:
        context._annotation_enabled, context.mode = None, mode
    else:
        context.mode = mode._replace(is_open=context.mode.is_open)


def _stop(self: Any) -> None:
    context = THREAD.context
    # One instance serves all threads, as the decorator `no_annotations`.
    entries = vars(self).setdefault("_entries", {}).setdefault(context.key, [])
    if self.modifies and entries:
        raise ValueError("A stop_annotating with `modifies` cannot be entered twice at once.")
    entries.append((context._annotation_enabled, context.mode))
    if context._annotation_enabled is not False:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        pause = Pause.BLOCK if caller.startswith(_LIBRARIES) else Pause.USERS_BLOCK
        context.mode = _paused(context, pause, context.mode.is_open)
        context._annotation_enabled = False


def _resume(self: Any, *error: object) -> None:
    context = THREAD.context
    entries = self._entries[context.key]
    context._annotation_enabled, context.mode = entries.pop()
    if not entries:
        del self._entries[context.key]
    if self.modifies is not None:
        is_one = hasattr(self.modifies, "clear_block_variable")
        for value in [self.modifies] if is_one else self.modifies:
            value.clear_block_variable()


def _one_variable(value: Any) -> Any:
    """The block variable of a value. It is made at first use, and only by one thread."""
    variable = value._block_variable()
    if variable is None:
        with LOCK:
            return value._block_variable() or value.create_block_variable()
    return variable


pyadjoint.OverloadedType.block_variable = pyadjoint.OverloadedType.block_variable.getter(
    _one_variable
)
pyadjoint.set_working_tape.__init__ = _set_tape
pyadjoint.set_working_tape.__enter__ = _enter_tape
pyadjoint.set_working_tape.__exit__ = _leave_tape
pyadjoint.stop_annotating.__enter__ = _stop
pyadjoint.stop_annotating.__exit__ = _resume


def _forget_other_threads() -> None:
    for key in set(_CONTEXTS) - {THREAD.context.key}:
        del _CONTEXTS[key]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
    os.register_at_fork(after_in_child=_forget_other_threads)

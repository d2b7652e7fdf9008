"""The working tape: pushing a new one, and finding its recorder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import pyadjoint

from tapekit.context import LOCK, THREAD, Context, Mode
from tapekit.errors import InputError, TapeError, UnsupportedError
from tapekit.graph.calls import current_source
from tapekit.ir.collector import growing
from tapekit.tape.adapter import Adapter
from tapekit.tape.blocks import OpBlock
from tapekit.tape.internals import package_data
from tapekit.tape.mishaps import Mishap, causes
from tapekit.tape.recorder import Recorder
from tapekit.tape.tape import Tape


def push_tape() -> AbstractContextManager[Tape]:
    """Record on a new tape, in this thread. The old working tape and flag come back on any exit.

    Returns:
        A context manager, which gives the tape.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(3.0)
    ...     J = x**2
    >>> tk.compute_gradient(J, tk.Control(x))
    6.0
    """
    return pushed()


@contextmanager
def pushed(tape: Tape | None = None) -> Iterator[Tape]:
    tape, context = tape or Tape(), THREAD.context
    before = context._working_tape, context._annotation_enabled, context.mode
    enclosing = context.open_tapes()
    try:
        context._working_tape, context._annotation_enabled = tape, True
        context.mode, context.spare = Mode(True, enclosing=enclosing), context.spare or True
        with growing():
            yield tape
        tape._recorder.pause()
    except Exception as error:
        _show_refusal(error, tape._recorder)
        raise
    finally:
        context._working_tape, context._annotation_enabled, context.mode = before


def _show_refusal(error: Exception, recorder: Recorder) -> None:
    """Raise the refusal behind an error of NumPy's or SciPy's, since it names the remedy."""
    refusal = next((e for e in causes(error) if isinstance(e, UnsupportedError)), None)
    if isinstance(error, TapeError):
        return
    if refusal is None:  # Compiled code may drop it.
        for mishap in [mishap for mishap in recorder.mishaps if mishap.guard is None][-1:]:
            error.add_note(f"Just before, tapekit refused: {mishap.error}")
    elif isinstance(error, ValueError | TypeError):
        kind = InputError if isinstance(error, ValueError) else UnsupportedError
        with pyadjoint.stop_annotating():
            shown = kind(*refusal.args)
        raise shown from error


def _remember(refusal: UnsupportedError) -> None:
    # Each `hasattr` for a method that is not taped makes an AttributeError.
    is_recording = pyadjoint.annotate_tape() and not isinstance(refusal, AttributeError)
    if is_recording and (tape := pyadjoint.get_working_tape()) is not None:
        recorder = recorder_of(tape)
        recorder.mishaps.append(Mishap(refusal, current_source(), len(recorder.store.graph.ops)))


UnsupportedError.listeners.append(_remember)
Context.new_tape = Tape


def working_tape() -> Any:
    tape = pyadjoint.get_working_tape()
    if tape is None:
        raise InputError(
            "Recording is on, but there is no working tape. "
            "Record inside `with tapekit.push_tape():`."
        )
    return tape


def recorder_of(tape: Any, final: bool = False) -> Recorder:
    """The recorder of any tape, with the blocks so far in its graph."""
    if isinstance(tape, Tape):
        recorder = tape._recorder
    else:
        with LOCK:
            recorder = package_data(tape).setdefault("tapekit", Adapter()).caught_up(tape)
    if recorder.pending or recorder.mishaps or final:
        recorder.settle(final)
    return recorder


def list_block(tape: Any, block: OpBlock) -> None:
    """Put a block that is in the graph already on a tape that lists its blocks."""
    if isinstance(tape, Tape):
        tape._add_node(block)
    else:
        tape.add_block(block)
        package_data(tape)["tapekit"].seen += 1


def foreign_nodes(tape: Any) -> tuple[int, ...]:
    """The nodes that a replay runs for their side effects."""
    if isinstance(tape, Tape):
        return tape._foreign_nodes()
    return tuple(recorder_of(tape).store.graph.foreign)

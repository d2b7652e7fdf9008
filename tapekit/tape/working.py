"""The working tape: pushing a new one, and finding its recorder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyadjoint

from tapekit.errors import InputError
from tapekit.graph.collector import growing
from tapekit.tape.blocks import OpBlock
from tapekit.tape.guest import Guest
from tapekit.tape.internals import package_data
from tapekit.tape.recorder import Recorder
from tapekit.tape.tape import Tape


@contextmanager
def push_tape() -> Iterator[Tape]:
    """Record on a new tape. The old working tape and recording flag come back on any exit."""
    tape = Tape()
    with pyadjoint.set_working_tape(tape), pyadjoint.stop_annotating(), growing():
        pyadjoint.continue_annotation()
        yield tape
        tape._recorder.pause()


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
        recorder = package_data(tape).setdefault("tapekit", Guest()).caught_up(tape)
    if recorder.pending or final:
        recorder.settle(final)
    return recorder


def add_node(tape: Any, block: OpBlock) -> None:
    """Put a block that is in the graph already on the tape."""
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

"""The working tape: pushing a new one, grouping its blocks, and finding its recorder."""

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
from tapekit.tape.tape_block import TapeBlock


@contextmanager
def push_tape() -> Iterator[Tape]:
    """Record on a new tape. The old working tape and recording flag come back on any exit."""
    tape = Tape()
    with pyadjoint.set_working_tape(tape), pyadjoint.stop_annotating(), growing():
        pyadjoint.continue_annotation()
        yield tape
        tape._recorder.pause()


@contextmanager
def record_tape_block(name: Any = None) -> Iterator[TapeBlock]:
    """Record on the working tape, and on exit group what was recorded into one `TapeBlock`."""
    group = TapeBlock(name)
    if not pyadjoint.annotate_tape():
        yield group
        return
    tape = working_tape()
    recorder, start = recorder_of(tape), len(tape.get_blocks())
    group.tape._recorder = recorder
    try:
        with recorder.scope(group.tf_name, is_sub_tape=True):
            yield group
    finally:
        blocks = tape.get_blocks()
        group._members = blocks[start:]
        del group.tape
        if group._members and isinstance(tape, Tape):
            blocks[start:] = [group]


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

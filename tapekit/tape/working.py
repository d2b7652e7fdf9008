"""The working tape: pushing a new one, sub-tapes, and recording on a tape of pyadjoint's own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyadjoint
from pyadjoint.tape import TapePackageData

from tapekit.errors import InputError
from tapekit.graph.collector import growing
from tapekit.tape.blocks import Block, OpBlock
from tapekit.tape.internals import has_stock_checkpointing, package_data
from tapekit.tape.recorder import Recorder, recorder_of_blocks
from tapekit.tape.tape import Group, Tape, flattened


@contextmanager
def push_tape() -> Iterator[Tape]:
    """Record on a new tape. The old working tape and recording flag come back on any exit."""
    tape = Tape()
    with pyadjoint.set_working_tape(tape), pyadjoint.stop_annotating(), growing():
        pyadjoint.continue_annotation()
        yield tape
        tape._recorder.pause()


class TapeBlock(Group, Block):
    """The blocks of a sub-tape, as one block of the enclosing tape. Sweeps see through it."""

    def __init__(self, name: Any = None) -> None:
        super().__init__()
        self.tf_name = "sub-tape" if name is None else str(name)
        self._members = []

    @cached_property
    def tape(self) -> Tape:
        """The sub-tape. It shares its values with the enclosing tape."""
        return Tape(self._members)

    def __str__(self) -> str:
        return self.tf_name

    def tf_get_blocks(self) -> list[Any]:
        return list(self._members)

    def get_dependencies(self) -> list[Any]:
        written = set(self.get_outputs())
        read = (v for block in flattened(self._members) for v in block.get_dependencies())
        return [variable for variable in dict.fromkeys(read) if variable not in written]

    def get_outputs(self) -> list[Any]:
        return [variable for block in flattened(self._members) for variable in block.get_outputs()]

    def reset(self) -> None:
        for block in flattened(self._members):
            block.reset()

    def reset_variables(self, types: Any = None) -> None:
        for block in flattened(self._members):
            block.reset_variables(types)

    def recompute(self, markings: bool = False) -> None:
        for block in flattened(self._members):
            # Some blocks of Firedrake's take no argument here.
            block.recompute(**({"markings": True} if markings else {}))

    def evaluate_adj(self, markings: bool = False) -> None:
        for block in reversed(flattened(self._members)):
            block.evaluate_adj(markings=markings)

    def evaluate_tlm(self, markings: bool = False) -> None:
        for block in flattened(self._members):
            block.evaluate_tlm(markings=markings)

    def evaluate_tlm_matrix(self, markings: bool = False) -> None:
        self.tape.evaluate_tlm_matrix(markings)

    def evaluate_hessian(self, markings: bool = False) -> None:
        for block in reversed(flattened(self._members)):
            block.evaluate_hessian(markings=markings)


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
        recorder = package_data(tape).setdefault("tapekit", _Guest()).caught_up(tape)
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


class _Guest(TapePackageData):
    """Keeps a recorder on a plain `pyadjoint.Tape`, which does not report its new blocks."""

    def __init__(self, recorder: Recorder | None = None) -> None:
        self.recorder, self.seen = recorder, 0
        self.blocks: Any = None

    def caught_up(self, tape: Any) -> Recorder:
        if has_stock_checkpointing(tape):
            raise InputError(
                "tapekit cannot work on a pyadjoint.Tape that has checkpointing enabled. "
                "Use a tapekit.Tape."
            )
        blocks = tape.get_blocks()
        if blocks is not self.blocks:
            self.blocks, self.seen = blocks, 0
        if self.recorder is None:
            self.recorder = recorder_of_blocks(flattened(blocks)) or Recorder()
        if self.seen < len(blocks):
            graph = self.recorder.store.graph
            known = set() if self.seen else set(map(id, graph.blocks))
            for block in flattened(blocks[self.seen :]):
                if id(block) not in known:
                    self.recorder.store.moved = True  # Nothing says which point it was left at.
                    self.recorder.defer(block, None, tape)
            self.seen = len(blocks)
        return self.recorder

    def clear(self) -> None:
        self.recorder = self.blocks = None

    def copy(self) -> _Guest:
        return _Guest(self.recorder)

    def reset(self) -> None: ...

    def checkpoint(self) -> None: ...

    def restore_from_checkpoint(self, state: Any) -> None:
        """pyadjoint has written behind the variables' backs."""
        if self.recorder is not None:
            for variable in list(self.recorder.leaves):
                variable.checkpoint = variable._checkpoint

    def continue_checkpointing(self) -> None: ...

    def pause_checkpointing(self) -> None: ...

"""A sub-tape as a block. `record_tape_block` makes one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyadjoint

from tapekit.tape.blocks import Block
from tapekit.tape.groups import Group, flattened
from tapekit.tape.tape import Tape
from tapekit.tape.working import recorder_of, working_tape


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

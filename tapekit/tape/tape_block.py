"""A sub-tape as a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import pyadjoint

from tapekit.console import printable
from tapekit.errors import InputError
from tapekit.tape.blocks import Block
from tapekit.tape.groups import Group, flattened
from tapekit.tape.internals import package_data
from tapekit.tape.merging import merge
from tapekit.tape.recorder import Recorder
from tapekit.tape.tape import Tape
from tapekit.tape.working import recorder_of, working_tape


def _or_as_a_tape(sweep: Callable[[TapeBlock, bool], None]) -> Callable[..., None]:
    """A block's sweep takes only `markings`. With any other argument, the tape's is meant."""

    @wraps(sweep)
    def either(self: TapeBlock, *arguments: Any, **named: Any) -> None:
        if named.keys() <= {"markings"} and all(type(given) is bool for given in arguments):
            sweep(self, *arguments, **named)
        else:
            getattr(self.tape, sweep.__name__)(*arguments, **named)

    return either


class TapeBlock(Group, Block):
    """The blocks of a sub-tape, as one block of the enclosing tape. Sweeps see through it.

    It also has the methods of its `tape`, and so can be passed wherever a tape is asked for.

    Args:
        tape: A tape that was recorded apart. Adding the block to another tape makes this one a
            sub-tape of it. `record_tape_block` does all that in one step.
        name: The label in pictures and errors.

    >>> import tapekit as tk
    >>> with tk.push_tape() as outer:
    ...     x = tk.array(2.0)
    ...     with tk.push_tape() as inner:
    ...         y = x**3
    ...     _ = outer.add_block(tk.TapeBlock(inner, name="cube"))
    ...     J = y + x
    >>> tk.compute_gradient(J, tk.Control(x))
    13.0
    """

    def __init__(self, tape: Any = None, name: Any = None) -> None:
        super().__init__()
        tape = tape.tape if isinstance(tape, TapeBlock) else tape
        if not isinstance(tape, pyadjoint.Tape | None):
            raise InputError(
                f"TapeBlock takes a tape first, and got a {type(tape).__name__}. "
                f"Give a name as name=."
            )
        self.tf_name = self.name = "sub-tape" if name is None else str(name)
        self._members = [] if tape is None else tape.get_blocks()
        self._wrapped = tape
        self._listed: tuple[int, Tape] | None = None
        """The sub-tape that was last made of the members, and how many there were."""
        self._open: tuple[Any, int] | None = None
        """While it is being recorded: the enclosing tape, and its first block there."""

    @property
    def tape(self) -> Any:
        """The sub-tape. It shares its values with the enclosing tape."""
        if self._wrapped is not None:
            return self._wrapped
        blocks, recorder = self._members, None
        if self._open is not None:
            enclosing, start = self._open
            blocks, recorder = enclosing.get_blocks()[start:], recorder_of(enclosing)
        if self._listed is None or self._listed[0] != len(blocks):
            tape = Tape(blocks)
            tape._recorder = recorder or tape._recorder
            self._listed = len(blocks), tape
        return self._listed[1]

    def __getattr__(self, name: str) -> Any:
        # Python cannot derive one class from both, since pyadjoint's two have slots.
        if name.startswith("__") or not hasattr(Tape, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.tape, name)

    def _join(self, tape: Any, recorder: Recorder) -> None:
        wrapped = self._wrapped
        if wrapped is None:
            return
        if wrapped is tape:
            raise InputError("A tape cannot be a block of itself. Record it with push_tape().")
        recorder.settle(final=True)
        inner = recorder_of(wrapped, final=True)
        # A part of a recording stays where it is.
        if inner is recorder or (isinstance(wrapped, Tape) and wrapped._within() is not None):
            return
        merge(inner, recorder, tape, self.tf_name)
        if isinstance(wrapped, Tape):
            wrapped._recorder = recorder
            if isinstance(tape, Tape):
                tape._hidden += wrapped._hidden
        else:
            package_data(wrapped)["tapekit"].recorder = recorder

    def __str__(self) -> str:
        return printable(self.tf_name)

    def tf_get_blocks(self) -> list[Any]:
        return list(self._members)

    def get_dependencies(self) -> list[Any]:
        written = set(self.get_outputs())
        read = (v for block in self._flat() for v in block.get_dependencies())
        return [variable for variable in dict.fromkeys(read) if variable not in written]

    def get_outputs(self) -> list[Any]:
        return [variable for block in self._flat() for variable in block.get_outputs()]

    def _flat(self) -> list[Any]:
        return flattened(self._members if self._open is None else self.tape.get_blocks())

    def reset(self) -> None:
        for block in self._flat():
            block.reset()

    def reset_variables(self, types: Any = None) -> None:
        for block in self._flat():
            block.reset_variables(types)

    @_or_as_a_tape
    def recompute(self, markings: bool = False) -> None:
        for block in self._flat():
            # Some blocks of Firedrake's take no argument here.
            block.recompute(**({"markings": True} if markings else {}))

    @_or_as_a_tape
    def evaluate_adj(self, markings: bool = False) -> None:
        for block in reversed(self._flat()):
            block.evaluate_adj(markings=markings)

    @_or_as_a_tape
    def evaluate_tlm(self, markings: bool = False) -> None:
        for block in self._flat():
            block.evaluate_tlm(markings=markings)

    @_or_as_a_tape
    def evaluate_tlm_matrix(self, markings: bool = False) -> None:
        tape = self.tape if isinstance(self.tape, Tape) else Tape(self._members)
        tape.evaluate_tlm_matrix(markings=markings)

    @_or_as_a_tape
    def evaluate_hessian(self, markings: bool = False) -> None:
        for block in reversed(self._flat()):
            block.evaluate_hessian(markings=markings)


@contextmanager
def record_tape_block(name: Any = None) -> Iterator[TapeBlock]:
    """Record on the working tape, and on exit group what was recorded into one block.

    Args:
        name: The label in pictures and errors.

    Yields:
        The `TapeBlock`, which serves as the sub-tape too.

    >>> import tapekit as tk
    >>> with tk.push_tape() as tape:
    ...     x = tk.array(2.0)
    ...     with tk.record_tape_block("cube") as cube:
    ...         y = x * x * x
    >>> len(tape.get_blocks()), len(cube.get_blocks())
    (1, 2)
    """
    group = TapeBlock(name=name)
    if not pyadjoint.annotate_tape():
        yield group
        return
    tape = working_tape()
    recorder, start = recorder_of(tape), len(tape.get_blocks())
    group._open = tape, start
    try:
        with recorder.scope(group.tf_name, is_sub_tape=True):
            yield group
            if not isinstance(tape, Tape):
                recorder_of(tape)  # Else the sub-tape would take the new blocks for its own.
    finally:
        blocks = tape.get_blocks()
        group._members, group._open = blocks[start:], None
        if group._members and isinstance(tape, Tape):
            blocks[start:] = [group]

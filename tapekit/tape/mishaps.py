"""Errors that arose while recording. A program that caught one went on along another path."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from traceback import walk_tb
from typing import Any, NamedTuple

from tapekit.graph.calls import Source
from tapekit.graph.graph import Graph
from tapekit.graph.place import file_and_line
from tapekit.ops.discrete import Failure

_SHELLS = "IPython.", "code.", "_pyrepl.", "idlelib.", "pdb.", "doctest.", "marimo."


class Mishap(NamedTuple):
    """An error while recording. Only its traceback shows, later on, who caught it."""

    error: BaseException
    source: Source
    nodes: int
    """How many nodes the graph had then."""
    guard: Failure | None = None
    """The guard that an operation's own error has left. None for a refusal by tapekit."""

    def settle(self, graph: Graph) -> None:
        if not _was_caught_by_the_program(self.error):
            if self.guard is not None:
                self.guard.is_void = True
        elif self.guard is None:
            text = (
                "The program caught a refusal at {}:{} and went on, so the recording may differ "
                "from the plain program. Remove its cause, and record on a new tape. It said: "
            ).format(*file_and_line(self.source))
            graph.refusals.append((self.nodes, text + str(self.error), _refused(self.error)))


def _refused(error: BaseException) -> Any:
    """The block variable of the array whose conversion was refused, if that was the error."""
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "tapekit.arrays.protocols":
            return getattr(frame.f_locals.get("self"), "_variable", None)
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _was_caught_by_the_program(error: BaseException) -> bool:
    if error.__traceback__ is None:
        return False
    # At a prompt, an error that nobody caught ends the command, and the user types it again.
    if any(error is shown for shown in causes(getattr(sys, "last_value", None))):
        return False
    frame = error.__traceback__.tb_frame
    module = f"{frame.f_globals.get('__name__')}."
    has_ended = frame.f_code.co_name == "<module>" and frame.f_lasti == error.__traceback__.tb_lasti
    if has_ended or module.startswith(_SHELLS):
        return False
    is_ours = module.startswith("tapekit.")
    # A method such as `__float__` hands its error to compiled code, which has no frame.
    return not is_ours or frame.f_code.co_name.startswith("__")

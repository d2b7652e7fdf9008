"""What is noted on a client's blocks and variables as they are recorded, beyond what they keep."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Hidden(NamedTuple):
    """A dependence that no block declares. It is harmless unless `variable` follows a control."""

    variable: Any
    text: str
    condition: Any = None
    """A boundary condition that was applied to the variable, which may have held already."""
    is_replayed: bool = False
    """Whether a replay follows it, so that only derivatives are wrong."""


@dataclass(eq=False)
class Outside:
    """Entries that blocks read from the user's own object, such as a `Constant` for the time."""

    owner: Any
    array: Callable[[], Any]
    where: Any
    last: Any = None
    """The entries as the last block read them."""
    has_varied: bool = False
    writer: Any = None
    """The variable of the last block that wrote them, if a replay does so too."""

    def read(self) -> Any:
        now = self.array()[self.where]
        if self.last is None or not np.array_equal(now, self.last, equal_nan=True):
            self.has_varied, self.last = self.last is not None, np.array(now)
        return self.last


@dataclass(eq=False)
class Notes:
    hidden: list[Hidden] = field(default_factory=list)
    outside: list[tuple[Outside, Any]] = field(default_factory=list)
    """What the block reads from the user's objects, each with the entries that it read."""
    changed: list[Any] = field(default_factory=list)
    """The inputs whose entries on this rank were not those that the tape had saved."""
    line: Any = None
    """The `Line` that it shares with the other blocks from its line of the user's code."""


def notes_of(thing: Any) -> Notes | None:
    notes: Notes | None = getattr(thing, "_tapekit_notes", None)
    return notes


def noted(thing: Any) -> Notes:
    """The notes of a block or a variable, which are made if it has none."""
    notes: Notes = vars(thing).setdefault("_tapekit_notes", Notes())
    return notes

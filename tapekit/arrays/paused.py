"""Writes into a taped array while recording is off.

The array gives up its variable, so that no tape reads the new values for the old. A tape that is
only paused goes on with the entries that were not written, and takes the others as constants.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from pyadjoint import get_working_tape

from tapekit.arrays import views
from tapekit.arrays.array import Array, Flaw, carrier, root_of
from tapekit.arrays.variable import ArrayVariable
from tapekit.ir.types import Value
from tapekit.tape.recorder import Recorder

_OUTDATED = (
    "was written to while recording was off, and the tape has read what it became. Make the "
    "control again after such a write, and record on a new tape."
)


class Remains(NamedTuple):
    """The array as it was on a paused tape, and a mask of the entries not written since."""

    before: Array
    untouched: Value


class _Successors:
    """The recordings that have read the array after a write off the tape outdated its control."""

    def __init__(self, leaves: WeakSet[ArrayVariable], control: ArrayVariable) -> None:
        self.leaves, self.earlier = leaves, WeakSet([*leaves, control])

    def __contains__(self, home: object) -> bool:
        later = (leaf for leaf in self.leaves if leaf not in self.earlier)
        return any(reader is home for leaf in later for reader, _ in leaf.readers)


def leave_tape(root: Array) -> None:
    """Before a write, the array gives up its variable."""
    old = root._variable
    watched = [] if root._watched is None else views.pop_watched(root)
    for variable in (old, *(view._variable for view in watched)):
        if isinstance(variable, ArrayVariable) and variable.owner and variable.home is None:
            if root._leaves is None:
                root._leaves = WeakSet()
            if variable.flaw is None or variable.flaw.homes is not None:
                variable.flaw = Flaw(_OUTDATED, _Successors(root._leaves, variable))
    if readers := getattr(old, "readers", None):
        homes = (*root._read_as_constant, *(home for home, _ in readers))
        root._read_as_constant = tuple(home for home in homes if home.recorder())
    if getattr(old, "home", None) is not None and get_working_tape() is not None:
        root._remains = Remains(carrier(old, root._held), np.ones(root.shape, bool))
    root._variable = root._tape = root._placeholder = None
    root._version += 1


def entries_written(target: Array, write: Callable[[Value], None]) -> Any:
    """An index for the entries of `target` that `write` sets or changes, as `np.put` does."""
    root = root_of(target)
    is_unknown = root._tape is None and root._remains is None and root._origin is None
    if is_unknown or target.dtype.kind not in "fc":
        return ...  # Nothing depends on the answer.
    changed, blank = target.value.copy(), np.full(target.shape, np.nan, target.dtype)
    with np.errstate(all="ignore"):
        write(changed)
        write(blank)  # An entry may be set to the value that it has.
    return (changed != target.value) | ~np.isnan(blank)


def resumed(root: Array, recorder: Recorder) -> Array | None:
    """The array for a tape that records again, or None if that tape knows none of its entries."""
    (before, untouched), root._remains = root._remains, None
    if before._variable.home not in recorder.homes or not untouched.any():
        return None
    result: Array = np.where(untouched, before, root._held)
    return result

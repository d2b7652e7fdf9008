"""Controls that a tape never read, although it read their source or what was made of them.

The gradient would be zero, where the user's program plainly computes its output from those numbers.
So a variable gets a `Flaw`, whose `homes` says for a recording whether that has happened there.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

import numpy as np
from pyadjoint import get_working_tape

from tapekit.arrays import recording
from tapekit.arrays.array import Array, is_taped, root_of
from tapekit.arrays.variable import ArrayVariable, Flaw
from tapekit.graph.wiring import LEAF
from tapekit.ops.base import Gather
from tapekit.ops.indexing import Slice
from tapekit.ops.moves import Copy, Reshape, Transpose
from tapekit.tape.variables import Home

_MOVES = Gather, Copy, Reshape, Transpose
_MOST_ORIGINS = 16
_LATE = (
    "is a part or a copy of an array that the model has read, and nothing was computed from the "
    "control itself. Make the whole array the control. Or make the part first, and build the "
    "model's input from it: `x = np.concatenate([fixed, part])`."
)
_EARLY = (
    "reaches the tape only through values that were computed from it before recording started. "
    "Compute those inside `with tapekit.push_tape():` too."
)


def _slot(variable: Any, home: Any) -> int | None:
    recorder = home.recorder()
    return None if recorder is None else recorder.find(variable)


def _is_read(variable: Any, home: Any) -> bool:
    slot = _slot(variable, home)
    return slot is not None and bool(home.wiring.consumers[slot])


class _Origin:
    """The recordings that read what was made of an input off the tape, but not the input."""

    def __init__(self, variable: ArrayVariable) -> None:
        self.variable = ref(variable)
        self.offspring: WeakSet[ArrayVariable] = WeakSet()
        self.buffers: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def __contains__(self, home: object) -> bool:
        if _is_read(self.variable(), home):
            return False
        return any(_is_read(leaf, home) for leaf in self.offspring) or any(
            home in buffer._read_as_constant for buffer in self.buffers.values()
        )


class _ReadingSources:
    """The recordings that read what a leaf was made of off the tape, but not the leaf."""

    def __init__(self, leaf: ArrayVariable, sources: Iterable[Any]) -> None:
        self.leaf, self.sources = ref(leaf), [ref(s) for s in sources if s is not None]

    def __contains__(self, home: object) -> bool:
        is_direct = _is_read(self.leaf(), home)
        return not is_direct and any(_is_read(source(), home) for source in self.sources)


class _ReadingAround:
    """The recording of a part or a copy, if it reads those entries, but never through it."""

    def __init__(self, home: Home, slot: int) -> None:
        self.home, self.slot = home, slot

    def __contains__(self, home: object) -> bool:
        wiring, slot, recorder = self.home.wiring, self.slot, self.home.recorder()
        if home is not self.home or recorder is None or wiring.consumers[slot]:
            return False
        ops = recorder.store.graph.ops
        while (node := wiring.producer[slot]) != LEAF and isinstance(ops[node], _MOVES):
            slot = wiring.inputs[node][0]
            if any(_overlap(ops[node], ops[n]) for n in wiring.consumers[slot] if n != node):
                return True
        return False


def _overlap(part: Any, other: Any) -> bool:
    if type(part) is not Slice or type(other) is not Slice:
        return True
    marks = np.zeros(part.operand_shape, bool)
    marks[part.index] = True
    return bool(marks[other.index].any())


def note_handed_out(variable: ArrayVariable) -> None:
    """A variable is handed out. If it was recorded just now, it was made to be a control."""
    recorder = variable.home and variable.home.recorder()
    if recorder and variable.flaw is None:
        ops = recorder.store.graph.ops
        is_last = recorder.home.wiring.producer[variable.slot] == len(ops) - 1
        if is_last and isinstance(ops[-1], _MOVES):
            variable.flaw = Flaw(_LATE, _ReadingAround(recorder.home, variable.slot))


def note_leaf(array: Array, leaf: ArrayVariable) -> None:
    root = root_of(array)
    for origin in root._origins:
        origin.offspring.add(leaf)
    sources = [origin.variable() for origin in root._origins]
    if root is not array:
        sources.append(root._variable)
    if sources and leaf.flaw is None:
        leaf.flaw = Flaw(_LATE, _ReadingSources(leaf, sources))


def inherit(result: Any, operands: Iterable[Any]) -> Any:
    """`result`, computed off the tape. While a tape is only paused, that is done on purpose."""
    if isinstance(result, Array) and get_working_tape() is None:
        found = {o: None for x in operands if is_taped(x) for o in _origins(root_of(x))}
        result._origins = tuple(found)[:_MOST_ORIGINS]
    return result


def note_write(root: Array, sources: Iterable[Any]) -> None:
    """`sources` are written into a constant off the tape, and it stays a constant."""
    for source in filter(is_taped, sources) if get_working_tape() is None else ():
        for origin in _origins(root_of(source)):
            origin.buffers[id(root)] = root


def _origins(root: Array) -> tuple[Any, ...]:
    if not root._is_input or root._placeholder is not None:
        return root._origins
    variable = recording.current_variable(root)
    if not isinstance(variable, ArrayVariable) or variable.home is not None:
        return ()
    if variable.flaw is None:
        variable.flaw = Flaw(_EARLY, _Origin(variable))
    return (variable.flaw.homes,) if isinstance(variable.flaw.homes, _Origin) else ()

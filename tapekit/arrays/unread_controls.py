"""Finds a control that is a part or a copy of an array, where the model read the array itself.

The gradient would be zero, although the program plainly computes its output from those numbers. So
the variable gets a `Flaw`, whose `homes` tells for each recording whether that has happened there.
"""

from __future__ import annotations

from typing import Any
from weakref import ref

import numpy as np

from tapekit.arrays.array import Flaw
from tapekit.arrays.variable import ArrayVariable
from tapekit.graph.origins import Ancestry
from tapekit.graph.wiring import LEAF
from tapekit.ops.indexing import Slice
from tapekit.ops.linear import Gather
from tapekit.ops.moves import Copy, Reshape, Transpose
from tapekit.tape.variables import Home

_MOVES = Gather, Copy, Reshape, Transpose
_LATE = (
    "is a part or a copy of an array that the model has read, and nothing was computed from the "
    "control itself. Make the whole array the control. Or make the part first, and build the "
    "model's input from it: `x = np.concatenate([fixed, part])`."
)


class _ReadingSources:
    """The recordings that read what a leaf was made from off the tape, and not the leaf."""

    def __init__(self, leaf: ArrayVariable) -> None:
        self.leaf = ref(leaf)

    def __contains__(self, home: Any) -> bool:
        leaf, wiring = self.leaf(), home.wiring
        read = {origin for slot, origin in wiring.origins.items() if wiring.consumers[slot]}
        if leaf is None or leaf.origin in read:
            return False
        return not read.isdisjoint(Ancestry(wiring).add(leaf.origin))


class _ReadingAround:
    """The recording of a part or a copy, if it reads the same entries only from their source."""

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
    """If the variable is the part or the copy that was recorded last, it was made for a control."""
    recorder = variable.home and variable.home.recorder()
    if recorder and variable.flaw is None:
        ops = recorder.store.graph.ops
        is_last = recorder.home.wiring.producer[variable.slot] == len(ops) - 1
        if is_last and isinstance(ops[-1], _MOVES):
            variable.flaw = Flaw(_LATE, _ReadingAround(recorder.home, variable.slot))


def note_leaf(leaf: ArrayVariable) -> None:
    if leaf.flaw is None and leaf.origin.parents:
        leaf.flaw = Flaw(_LATE, _ReadingSources(leaf))

"""The ties whose derivative is not split evenly: in a `clip` with two bounds, and in a spectrum."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import is_live
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import apply_rule, data_of
from tapekit.graph.wiring import LEAF
from tapekit.ops.eigen import Eigenvalues
from tapekit.ops.ufuncs import ONE_SIDED
from tapekit.tape.working import recorder_of

_DEPTH = 6
"""How many operations back an array is searched for a spectrum."""


def clipped(a: Any, low: Any, high: Any) -> Any:
    """`np.clip`, with at least one bound. Between two, an entry on a bound keeps its slope."""
    a = lift(a)
    if _is_open(low) or _is_open(high):
        a = a if low is None else np.maximum(a, low)
        return a if high is None else np.minimum(a, high)
    a = apply_rule(ONE_SIDED["maximum", 1], a, lift(low))
    return apply_rule(ONE_SIDED["minimum", -1], a, lift(high))


def _is_open(bound: Any) -> bool:
    return bound is None or (not is_live(bound := lift(bound)) and np.isinf(data_of(bound)).all())


def is_of_spectrum(a: Any) -> bool:
    """Whether these are eigenvalues or singular values. A repeated one has no derivative, and its
    rule can refuse that only if one entry of the tie is singled out."""
    if not is_live(a) or a._tape is None or a._variable is None:
        return False
    recorder, slot = recorder_of(a._tape), getattr(a._variable, "slot", None)
    graph = recorder.store.graph
    for _ in range(_DEPTH if getattr(a._variable, "home", None) is recorder.home else 0):
        if slot is None or (node := graph.wiring.producer[slot]) == LEAF:
            break
        if isinstance(graph.ops[node], Eigenvalues):
            return True
        slot = next((s for s in graph.wiring.inputs[node] if graph.variables[s] is not None), None)
    return False

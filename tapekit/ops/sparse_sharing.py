"""Work that depends only on patterns and constants is done once, for as long as a tape uses it.

Both tables are weak: a tape holds its operations, and they hold all else. So a key must never refer
to its own result.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary, ref

import numpy as np

from tapekit.ir.types import Value

T = TypeVar("T")

_SAMPLES = 64
_RIVALS = 8
"""How many arrays that agree in all samples are compared in full."""

_results: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_rivals: WeakValueDictionary[Hashable, deque[ref[Frozen]]] = WeakValueDictionary()


def shared(key: Hashable, build: Callable[[], T]) -> T:
    """The object that was built for this key if it is still alive, and else `build()`."""
    result: T | None = _results.get(key)
    if result is None:
        result = _results[key] = build()
    return result


class Frozen:
    """A read-only copy of an array. It stands for the array's content in a key."""

    def __init__(self, array: Value, rivals: deque[ref[Frozen]]) -> None:
        self.array = array.copy()
        self.array.flags.writeable = False
        self._rivals = rivals
        rivals.appendleft(ref(self))


def frozen(array: Value) -> Frozen:
    """Arrays with the same bits give the same object."""
    array = np.asarray(array, order="C")
    flat = array.reshape(-1)
    key = array.shape, array.dtype, flat[:: flat.size // _SAMPLES | 1].tobytes()
    rivals = _rivals.get(key)
    if rivals is None:
        rivals = _rivals[key] = deque(maxlen=_RIVALS)
    bits = f"u{min(array.itemsize, 8)}"
    for reference in rivals:
        rival = reference()
        if rival is not None and (rival.array.reshape(-1).view(bits) == flat.view(bits)).all():
            return rival
    return Frozen(array, rivals)

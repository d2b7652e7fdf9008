"""Plain arrays that a recording used, each as it was then, and each stored once."""

from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np

from tapekit.ir.types import Value

_SAMPLES = 64
_RIVALS = 8
"""How many arrays with equal samples are compared in full. It bounds the cost of a miss."""


class Constants:
    def __init__(self) -> None:
        self._known: dict[Hashable, deque[Value]] = defaultdict(lambda: deque(maxlen=_RIVALS))
        self.nbytes = 0

    def frozen(self, array: Value) -> Value:
        """A read-only copy of `array`. Equal arrays give the same object."""
        # An odd stride does not walk down one column of a grid whose width is a power of two.
        samples = array.flat[:: array.size // _SAMPLES | 1]
        rivals = self._known[array.shape, array.dtype, samples.tobytes()]
        for rival in rivals:
            if samples.size == array.size or _same_bits(rival, array):
                return rival
        copy = _smallest_copy(array)
        rivals.appendleft(copy)
        self.nbytes += (copy if copy.base is None else copy.base).nbytes
        return copy


def _same_bits(a: Value, b: Value) -> bool:
    if a.dtype.kind == "c":
        return _same_bits(a.real, b.real) and _same_bits(a.imag, b.imag)
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())


def unbroadcast(array: Value) -> Value:
    """A copy without the repeats of a broadcast."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)].copy()


def _smallest_copy(array: Value) -> Value:
    if 0 in array.strides:
        return np.broadcast_to(unbroadcast(array), array.shape)
    copy = array.copy(order="K")
    copy.flags.writeable = False
    return copy

"""Affine maps from the entries of a part to the entries of an array.

Slices, rolls, transposes and broadcasts read through a window. Assignments and sums write
through one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from tapekit.ir.types import Shape


class Parameter(NamedTuple):
    """An offset that differs between the segments of one template, and so is data."""

    number: int
    sign: int = 1


class Axis(NamedTuple):
    """One index of the array: `start + step * (the part's index along source)`."""

    source: int | None
    start: int | Parameter = 0
    step: int = 1
    wraps: bool = False


class Window(NamedTuple):
    array: Shape
    part: Shape
    axes: tuple[Axis, ...]

    @property
    def is_identity(self) -> bool:
        return self == broadcasting(self.array, self.array)

    @property
    def is_injective(self) -> bool:
        sources = {axis.source for axis in self.axes}
        return all(length == 1 or i in sources for i, length in enumerate(self.part))

    @property
    def is_box(self) -> bool:
        """Whether it covers a fixed, dense range along each axis, each entry once."""
        return self.is_injective and all(
            isinstance(axis.start, int) and axis.step == 1 and not axis.wraps for axis in self.axes
        )

    @property
    def share(self) -> float:
        return prod(self.part) / prod(self.array)

    def length(self, axis: Axis) -> int:
        return 1 if axis.source is None else self.part[axis.source]

    def inverse(self) -> Window | None:
        """The window back, if this one only reorders the entries."""
        if not self.is_injective or prod(self.part) != prod(self.array):
            return None
        axes = [Axis(None)] * len(self.part)
        for k, (source, start, step, wraps) in enumerate(self.axes):
            if source is None:
                continue
            if wraps:
                back = -start if isinstance(start, int) else start._replace(sign=-start.sign)
                axes[source] = Axis(k, back, 1, True)
            else:
                axes[source] = Axis(k, 0 if step > 0 else self.array[k] - 1, step)
        return window(self.part, self.array, axes)

    def misses(self, other: Window) -> bool:
        """Whether the two surely have no entry in common."""
        for mine, theirs in zip(self.axes, other.axes):
            a, b = self._covered(mine), other._covered(theirs)
            if a is not None and b is not None and set(a).isdisjoint(b):
                return True
        return False

    def _covered(self, axis: Axis) -> range | None:
        if axis.wraps or not isinstance(axis.start, int):
            return None
        return range(axis.start, axis.start + axis.step * self.length(axis), axis.step)


def window(array: Shape, part: Shape, axes: Iterable[Axis]) -> Window:
    """A window in its one normal form, in which no index follows an axis of length one."""
    normal = []
    for length, axis in zip(array, axes):
        if length == 1:
            axis = Axis(None)
        elif axis.source is None or part[axis.source] == 1:
            axis = Axis(None, axis.start)
        elif axis.wraps and isinstance(axis.start, int):
            start = (axis.start + length // 2) % length - length // 2
            axis = Axis(axis.source, start, 1, start != 0)
        normal.append(axis)
    return Window(array, part, tuple(normal))


def broadcasting(array: Shape, part: Shape) -> Window:
    extra = len(part) - len(array)
    return window(array, part, (Axis(extra + k) for k in range(len(array))))


def keeping(array: Shape, part: Shape, sources: Sequence[int | None]) -> Window:
    """Axis `k` of the array follows axis `sources[k]` of the part."""
    return window(array, part, map(Axis, sources))


def squeezing(array: Shape, part: Shape) -> Window | None:
    """The reshape from `array` to `part`, if it only adds and drops axes of length one."""
    long = [i for i, length in enumerate(part) if length != 1]
    if [part[i] for i in long] != [length for length in array if length != 1]:
        return None
    sources = iter(long)
    return keeping(array, part, [None if length == 1 else next(sources) for length in array])

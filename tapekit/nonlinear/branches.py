"""Records a user's function once for each path through its `if`s that a root finder takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapekit.arrays.array import Array
from tapekit.arrays.capture import capture
from tapekit.arrays.recording import data_of
from tapekit.errors import BranchError
from tapekit.ir.types import Value, Values
from tapekit.nonlinear.newton import largest
from tapekit.nonlinear.system import Point, System
from tapekit.sweeps.closure import Closure

_BESIDE = 1e-6
"""An iterate this near to a recorded branch, relatively, counts as on it. A guess often lies on
the border, as the last step's stress lies on the yield surface, and rounding picks its side."""


class Parameters:
    """The taped values that the recordings of one solve close over, and their plain values."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.values: list[Value] = []

    def add(self, arrays: Sequence[Array]) -> slice:
        start = len(self.arrays)
        self.arrays += arrays
        self.values += map(data_of, arrays)
        return slice(start, len(self.arrays))

    def capture(
        self, outputs: Callable[[Array], list[Any]], at: Value, what: str
    ) -> tuple[Closure, slice]:
        function, arrays = capture(outputs, [at], what)
        return function, self.add(arrays)


class Branches:
    """The recordings of one function. `record(u)` makes a new one at `u`, until `close`. After
    that, a point on a new path raises."""

    def __init__(self, record: Callable[[Value], System]) -> None:
        self._record: Callable[[Value], System] | None = record
        self.systems: list[System] = []
        self._heading: Value = 0.0

    def close(self, heading: Value) -> None:
        """`heading` points from the recorded guess to the recorded root."""
        self._record = None
        if np.isfinite(heading).all() and heading.any():
            self._heading = heading / largest(heading)

    def at(self, u: Value, parameters: Values, exactly: bool = True) -> Point:
        """The function at `u`, on the path that the program takes there."""
        refusal = BranchError("At this point the root finder would take another path.")
        for place in (u,) if exactly or self._record else (u, self._beside(u)):
            for system in reversed(self.systems):
                try:
                    Point(system, place, parameters).check_guards()
                except BranchError as error:
                    refusal = error
                else:
                    return Point(system, u, parameters)
        if self._record is None:
            raise refusal
        self.systems.append(self._record(u))
        return Point(self.systems[-1], u, parameters)

    def _beside(self, u: Value) -> Value:
        return u + _BESIDE * largest(u) * self._heading

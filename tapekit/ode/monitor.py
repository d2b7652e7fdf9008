"""Watches for what may happen between two stages of a step, and show in neither.

A window or a pulse of zero amplitude leaves no trace in the solution, and a step that passes over
it leaves none in the derivative. It does show in the values on the way: a switch changes side, or
the argument of `exp` or `sin` travels far. `features.py` chooses those values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.ir.types import Value

_STEP_PHASE = 1.5
"""How far a phase may move in one step. The stages then see enough for error control to work."""


class StepMonitor:
    """`program` computes flags for the switches that have left their modes, margins, and phases.

    `jumps` has the largest change of each slope in a step that was too steep to resolve.
    """

    def __init__(self, program: Any, counts: tuple[int, int, int], n: int) -> None:
        self.program, (self.flags, self.margins, self.phases) = program, counts
        self.first, self.middle, self.last = (np.empty(sum(counts)) for _ in range(3))
        self.jumps, self.jump_time, self.jump = np.zeros(n), 0.0, 0.0

    def start(self, t: float, y: Value) -> None:
        self.program(t, y, y, self.first)

    def step_ratio(self, start: Any, end: Any, halfway: Value, y: Value) -> Any:
        """The length of this step, over the longest one that would miss nothing."""
        self.program((start + end) / 2, halfway, halfway, self.middle)
        self.program(end, y, y, self.last)
        fit, at = 0.0, self.flags + self.margins
        if self.phases:
            middle = self.middle[at:]
            travel = abs(middle - self.first[at:]) + abs(self.last[at:] - middle)
            fit = np.where(travel < np.inf, travel, 0.0).max() / _STEP_PHASE
        if self.margins and self._may_cross_twice(self.flags, at):
            fit = max(fit, 2.0)
        return fit

    def _may_cross_twice(self, start: int, stop: int) -> Any:
        """Whether a margin's parabola turns back within the step, close to zero or beyond it."""
        centre = self.middle[start:stop]
        a, b = self.first[start:stop] / centre, self.last[start:stop] / centre
        slope, bend = (b - a) / 2, (a + b) / 2 - 1
        turns = (abs(slope) < 2 * bend) & (4 * bend < slope * slope + bend * bend)
        return (turns & (a > 0) & (b > 0)).sum() > 0

    def note_jump(self, t: Any, slope: Value, new_slope: Value) -> None:
        self.jumps[:] = np.maximum(self.jumps, abs(new_slope - slope))
        if self.jumps.sum() > 2 * self.jump:
            self.jump, self.jump_time = self.jumps.sum(), t

    def move_on(self) -> Any:
        """Begins the next step, and returns whether a switch was crossed in the last one."""
        self.first[:] = self.last
        if not self.flags:
            return False
        return (self.middle[: self.flags] + self.last[: self.flags]).sum() != 0

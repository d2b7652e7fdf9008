"""The recorded right-hand side `f(t, y, parameters)`, with a recording for each of its branches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tapekit.errors import BranchError, UnsupportedError
from tapekit.ir.types import Mask, Value, Values
from tapekit.ops.base import Matrix
from tapekit.sweeps.closure import Closure, Evaluation

Shares = dict[int, Value]
"""Adjoints of parameters, by position."""

_MOST_PATHS = 32


class Branch(NamedTuple):
    function: Closure
    parameters: slice
    """Which of all parameters are its own."""


class Stage:
    """`f` at one point. Arguments have an entry for each parameter of any branch."""

    __slots__ = ("evaluation", "own", "value")

    def __init__(self, evaluation: Evaluation, own: slice) -> None:
        self.evaluation, self.own, self.value = evaluation, own, evaluation.value

    def push(self, dy: Value, ts: Values | None) -> Value:
        """Without `ts`, by the state alone."""
        own = [None] * (self.own.stop - self.own.start) if ts is None else ts[self.own]
        slope = self.evaluation.tangent([None, dy, *own])
        return np.zeros_like(dy) if slope is None else slope

    def pull(self, g: Value, active: Mask | None) -> tuple[Value, Shares]:
        """Without `active`, to the state alone."""
        own = (False,) * (self.own.stop - self.own.start) if active is None else active[self.own]
        return self._split(self.evaluation.cotangent(g, (False, True, *own)), g)

    def curvature(
        self, g: Value, dy: Value, ts: Values, active: Mask, h: Value
    ) -> tuple[Value, Shares]:
        """The derivative of `pull(g)` along `dy` and `ts`, plus `pull(h)`."""
        directions, wanted = [None, dy, *ts[self.own]], (False, True, *active[self.own])
        return self._split(self.evaluation.second_order(g, directions, wanted, h), dy)

    def jacobian(self) -> Matrix:
        """For a solver's iteration, which an infinite slope at one point must not end."""
        matrix = self.evaluation.jacobian(1).copy()
        matrix.data[~np.isfinite(matrix.data)] = 0
        return matrix

    def _split(self, parts: Values, like: Value) -> tuple[Value, Shares]:
        shares = {i: part for i, part in enumerate(parts[2:], self.own.start) if part is not None}
        return np.zeros_like(like) if parts[1] is None else parts[1], shares


class RightSide:
    """`f` for given parameters. `discover`, while recording, adds the branch of a point."""

    def __init__(
        self,
        branches: list[Branch],
        parameters: Values,
        discover: Callable[[float, Value], None] | None = None,
    ) -> None:
        self.branches, self.parameters, self.discover = branches, parameters, discover
        self.new_paths = len(branches)
        """How many were recorded since the last switch in time."""
        self._last = 0

    def at(self, t: float, y: Value) -> Stage:
        time = np.float64(t)
        function, own = self.branches[self._last]
        if function.guards:
            function, own = self.branches[self.branch_at(time, y)]
        return Stage(function.at([time, y, *self.parameters[own]]), own)

    def branch_at(self, t: float, y: Value) -> int:
        self._last = self._branch_of(np.float64(t), y)
        return self._last

    def _branch_of(self, time: Value, y: Value) -> int:
        count = len(self.branches)
        # Neighbours first: those of a table in time were recorded in order.
        # To record a path again costs less than to try every entry of a long table.
        for i in range(count if self.discover is None else min(count, 2 * _MOST_PATHS)):
            index = (self._last + ((i + 1) // 2 if i % 2 else -i // 2)) % count
            function, own = self.branches[index]
            with suppress(BranchError):
                function.check_guards([time, y, *self.parameters[own]])
                return index
        if self.discover is None:
            function, own = self.branches[self._last]
            function.check_guards([time, y, *self.parameters[own]])
        elif self.new_paths == _MOST_PATHS:
            raise UnsupportedError(
                f"The state leads the right-hand side on over {_MOST_PATHS} paths through its "
                f"branches, masks and integers. Use np.where, and np.interp for a table."
            )
        else:
            self.new_paths += 1
            self.discover(float(time), y)
        return count

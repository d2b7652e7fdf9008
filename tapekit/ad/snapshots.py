"""Checkpointing over steps whose number is known only after they have run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from checkpoint_schedules.multistage import n_advance

State = TypeVar("State")

_binomial_advance = getattr(n_advance, "py_func", n_advance)
"""The rule of `Actions.binomial`. Numba would take a second and 20 MB to compile it."""


class Snapshots(Generic[State]):
    """The states at the starts of evenly spaced steps: at most `limit`, or all."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.states: dict[int, State] = {}
        self._stride = 1

    def offer(self, step: int, state: State) -> None:
        if step % self._stride:
            return
        self.states[step] = state
        if self.limit is not None and len(self.states) > self.limit:
            self._stride *= 2
            self.states = {i: kept for i, kept in self.states.items() if i % self._stride == 0}

    def backwards(
        self, count: int, advance: Callable[[int, State], State]
    ) -> Iterator[tuple[int, State]]:
        """Each of `count` steps with its state, last first. It may hold `limit` further states."""
        stack = [(step, state) for step, state in self.states.items() if step < count]
        room = len(stack) + (self.limit or 0)
        while stack:
            step, state = stack[-1]
            if step == count - 1:
                yield stack.pop()
                count -= 1
                continue
            target = step + _binomial_advance(count - step, 1 + max(0, room - len(stack)))
            for between in range(step, target):
                state = advance(between, state)
            stack.append((target, state))

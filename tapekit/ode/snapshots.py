"""Checkpointing over steps whose number is known only after they have run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import comb
from typing import Generic, TypeVar

State = TypeVar("State")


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
        """Each of `count` steps with its state, from the last. It holds `limit` more states."""
        stack = [(step, state) for step, state in self.states.items() if step < count]
        room = len(stack) + (self.limit or 0)
        while stack:
            step, state = stack[-1]
            if step == count - 1:
                yield stack.pop()
                count -= 1
                continue
            target = step + _first_stretch(count - step, room - len(stack))
            for between in range(step, target):
                state = advance(between, state)
            stack.append((target, state))


def _first_stretch(steps: int, free: int) -> int:
    """How far to go before the next snapshot, by Griewank's binomial rule."""
    if free <= 0:
        return steps - 1
    repeats = 1
    while comb(free + 1 + repeats, repeats) < steps:
        repeats += 1
    # What follows the snapshot has one less to work with, and as many repeats.
    return max(1, steps - comb(free + repeats, repeats))

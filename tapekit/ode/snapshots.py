"""Checkpointing over steps whose number is known only after they have run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Generic, TypeVar

from checkpoint_schedules import Copy, Forward, Move

from tapekit.ad.schedules import Actions

State = TypeVar("State")

_binomial = lru_cache(maxsize=64)(Actions.binomial)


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
        kept = [(step, state) for step, state in self.states.items() if step < count]
        room = len(kept) + (self.limit or 0)
        while kept:
            start, state = kept.pop()
            if start == count - 1:
                yield start, state
            else:
                actions = _binomial(count - start, room - len(kept))
                yield from _followed(actions, start, state, advance)
            count = start


def _followed(
    actions: Actions, start: int, state: State, advance: Callable[[int, State], State]
) -> Iterator[tuple[int, State]]:
    held: dict[int, State] = {}
    for action in actions.forward + actions.backward:
        if isinstance(action, Copy | Move):
            state = held.pop(action.n) if isinstance(action, Move) else held[action.n]
        elif isinstance(action, Forward) and action.write_adj_deps:
            yield start + action.n0, state  # The caller runs this step itself.
        elif isinstance(action, Forward):
            if action.write_ics:
                held[action.n0] = state
            for step in action:
                state = advance(start + step, state)

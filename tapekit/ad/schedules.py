"""The actions of a schedule of `checkpoint_schedules`, for a known number of steps."""

from __future__ import annotations

from collections import Counter
from copy import copy
from typing import Any

from checkpoint_schedules import (
    CheckpointSchedule,
    EndForward,
    EndReverse,
    Forward,
    Move,
    MultistageCheckpointSchedule,
    SingleMemoryStorageSchedule,
    StorageType,
)

from tapekit.errors import CheckpointError


def unused_copy(schedule: Any) -> Any:
    """A copy of a fresh schedule. Each can be iterated once, so the user's own is left alone."""
    if not isinstance(schedule, CheckpointSchedule):
        raise CheckpointError(
            f"Expected a schedule of the checkpoint_schedules package, and got a "
            f'{type(schedule).__name__}. For a budget, write enable_checkpointing(memory="2 GB").'
        )
    if schedule.n or schedule.r or schedule.is_exhausted:
        raise CheckpointError("This schedule has been iterated already. Make a new one.")
    return copy(schedule)


class Actions:
    """The actions of one forward pass and of one reverse pass."""

    def __init__(self, schedule: Any, steps: int) -> None:
        self.name, self.steps = type(schedule).__name__, steps
        self.forward: list[Any] = []
        self.backward: list[Any] = []
        schedule, actions = copy(schedule), self.forward
        for action in schedule:
            if isinstance(action, EndReverse):
                break
            if isinstance(action, EndForward):
                actions = self.backward
                continue
            if isinstance(action, Forward) and schedule.max_n is None and action.n1 >= steps:
                schedule.finalize(steps)
                action = Forward(action.n0, steps, *action.args[2:])
            actions.append(action)

    @staticmethod
    def binomial(steps: int, snapshots: int | None) -> Actions:
        """The schedule with the fewest steps for that many snapshots in RAM. None keeps all."""
        if snapshots is None or steps == 1:
            return Actions(SingleMemoryStorageSchedule(), steps)
        return Actions(MultistageCheckpointSchedule(steps, min(snapshots, steps - 1), 0), steps)

    @property
    def forward_steps(self) -> int:
        return sum(len(a) for a in self.forward + self.backward if isinstance(a, Forward))

    def most_snapshots(self) -> tuple[int, int]:
        """The most snapshots that are held at once: in RAM, and on disk."""
        now, most = Counter[Any](), Counter[Any]()
        for action in self.forward + self.backward:
            if isinstance(action, Forward) and action.write_ics:
                now[action.storage] += 1
            elif isinstance(action, Forward) and action.storage is not StorageType.WORK:
                now[action.storage] += len(action) * action.write_adj_deps
            elif isinstance(action, Move):
                now[action.from_storage] -= 1
            most |= now
        return most[StorageType.RAM], most[StorageType.DISK]

"""Carries out a schedule's actions with a stepper."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Protocol

from checkpoint_schedules import Forward, Move, Reverse, StorageType

from tapekit.errors import CheckpointError
from tapekit.sweeps.checkpoints.schedules import Actions
from tapekit.sweeps.checkpoints.snapshots import Disk, Snapshot, Written
from tapekit.sweeps.progress import Progress

_START, _NEEDS = "start", "needs"


class Stepping(Protocol):
    """What an executor drives. `Stepper` is the interpreter's."""

    def advance(self, step: int, for_reverse: bool = False) -> Snapshot: ...
    def reverse(self, step: int, needs: Snapshot) -> None: ...
    def save(self) -> Snapshot: ...
    def load(self, snapshot: Snapshot) -> None: ...
    def clear(self) -> None: ...


class Executor:
    """One pass forward, and then one back. It holds the snapshots between the two."""

    def __init__(self, actions: Actions, after_step: Callable[[], None]) -> None:
        self.actions, self.after_step = actions, after_step
        self._disk = Disk()
        self._held: dict[tuple[str, int, Any], Snapshot | Written] = {}

    def forward(self, stepper: Stepping, progress: Progress, title: str) -> None:
        self._run(stepper, self.actions.forward, Forward, progress, title)

    def backward(self, stepper: Stepping, progress: Progress, title: str) -> None:
        if not self.actions.backward:
            raise CheckpointError(
                f"A {self.actions.name} has no pass back. Enable checkpointing with another."
            )
        with closing(self):
            self._run(stepper, self.actions.backward, Reverse, progress, title)

    def close(self) -> None:
        self._held.clear()
        self._disk.close()

    def _run(
        self, stepper: Stepping, actions: list[Any], counted: type, progress: Progress, title: str
    ) -> None:
        done = (kind for action in actions for kind in self._do(stepper, action) if kind is counted)
        try:
            for _ in progress(title, range(self.actions.steps)):
                next(done)
        except BaseException:
            self.close()
            raise
        finally:
            stepper.clear()

    def _do(self, stepper: Stepping, action: Any) -> Iterator[type]:
        """Yields the kind of the action after each of its time steps."""
        if isinstance(action, Forward):
            if action.write_ics:
                self._put(_START, action.n0, action.storage, stepper.save())
            for step in action:
                if action.write_adj_deps:
                    self._put(_NEEDS, step, action.storage, stepper.advance(step, True))
                else:
                    stepper.advance(step)
                self.after_step()
                yield Forward
        elif isinstance(action, Reverse):
            for step in action:
                stepper.reverse(step, self._get(_NEEDS, step, StorageType.WORK, remove=True))
                yield Reverse
        else:
            self._transfer(stepper, action)

    def _transfer(self, stepper: Stepping, action: Any) -> None:
        for kind in (_START, _NEEDS):
            if (kind, action.n, action.from_storage) in self._held:
                snapshot = self._get(kind, action.n, action.from_storage, isinstance(action, Move))
                if kind == _START and action.to_storage is StorageType.WORK:
                    stepper.load(snapshot)
                elif action.to_storage is not StorageType.NONE:
                    self._put(kind, action.n, action.to_storage, snapshot)

    def _put(self, kind: str, step: int, storage: Any, snapshot: Snapshot) -> None:
        on_disk = storage is StorageType.DISK
        self._held[kind, step, storage] = self._disk.write(snapshot) if on_disk else snapshot

    def _get(self, kind: str, step: int, storage: Any, remove: bool) -> Snapshot:
        key = kind, step, storage
        held = self._held.pop(key) if remove else self._held[key]
        if not isinstance(held, Written):
            return held
        snapshot = held.read()
        if remove:
            held.remove()
        return snapshot

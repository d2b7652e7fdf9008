"""Links a checkpoint schedule: the executor runs once, and its disk is written by the script."""

from __future__ import annotations

from typing import Any

from tapekit.compile.linking.linker import Leases, Linker
from tapekit.compile.linking.memory import Buffer, Cell
from tapekit.sweeps.checkpoints.executor import Executor
from tapekit.sweeps.checkpoints.schedules import Actions
from tapekit.sweeps.checkpoints.snapshots import Disk, Written

SnapshotPlaces = list[dict[int, Buffer | Cell]]


class Files:
    """The snapshots on disk while scripts run."""

    def __init__(self) -> None:
        self._disk = Disk()
        self._written: dict[int, Written] = {}

    def write(self, number: int, parts: SnapshotPlaces) -> None:
        snapshot = [
            {key: at.data if isinstance(at, Buffer) else at.value for key, at in places.items()}
            for places in parts
        ]
        self._written[number] = self._disk.write(snapshot)

    def read(self, number: int, parts: SnapshotPlaces) -> None:
        for places, values in zip(parts, self._written[number].read()):
            for key, place in places.items():
                place.put(values[key])

    def remove(self, number: int) -> None:
        self._written.pop(number).remove()

    def clear(self) -> None:
        self._disk.close()
        self._disk, self._written = Disk(), {}


class _Planned(Written):
    """A snapshot that will be on disk. What the store holds anyway stays where it is."""

    def __init__(self, disk: _PlannedDisk, snapshot: list[Leases]) -> None:
        self.linker, self.files, self.number = disk.linker, disk.files, disk.count
        self.entries = [
            {
                key: x if x.home is None else getattr(x.place, "size", None)
                for key, x in part.items()
            }
            for part in snapshot
        ]
        self.linker.script.python(self.files.write, self.number, _places(snapshot))

    def read(self) -> list[Leases]:
        snapshot = [{key: self._place(x) for key, x in part.items()} for part in self.entries]
        self.linker.script.python(self.files.read, self.number, _places(snapshot))
        return snapshot

    def _place(self, entry: Any) -> Any:
        memory = self.linker.script.memory
        if isinstance(entry, int):
            return memory.buffer(entry)
        return memory.cell() if entry is None else entry

    def remove(self) -> None:
        self.linker.script.python(self.files.remove, self.number)


def _places(snapshot: list[Leases]) -> SnapshotPlaces:
    return [{key: x.place for key, x in part.items() if x.home is not None} for part in snapshot]


class _PlannedDisk(Disk):
    def __init__(self, linker: Linker, files: Files) -> None:
        super().__init__()
        self.linker, self.files, self.count = linker, files, 0

    def write(self, snapshot: list[Leases]) -> Written:
        self.count += 1
        return _Planned(self, snapshot)


class LinkingExecutor(Executor):
    def __init__(self, actions: Actions, linker: Linker, files: Files) -> None:
        super().__init__(actions, lambda: None)
        self._disk = _PlannedDisk(linker, files)

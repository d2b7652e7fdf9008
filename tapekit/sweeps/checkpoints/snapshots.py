"""Where snapshots are held: in RAM, or in private files that are never unpickled."""

from __future__ import annotations

import os
from itertools import count
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from weakref import finalize
from zipfile import BadZipFile

import numpy as np
from pyadjoint import OverloadedType

from tapekit.errors import CheckpointError
from tapekit.ops.base import Value
from tapekit.ops.ownership import owns

Snapshot = list[dict[int, Value]]
"""By slot: the values, and then each kind of derivative that moves forward with them."""

_REMEDY = "or use a schedule that holds its snapshots in RAM. The next call starts afresh."


class Disk:
    """A folder that goes when this object does. A forked child makes one of its own."""

    def __init__(self) -> None:
        self._folders: dict[int, tuple[str, finalize[..., Disk]]] = {}
        """By process."""
        self._numbers = count()

    def _folder(self) -> str:
        if (process := os.getpid()) not in self._folders:
            folder = mkdtemp(prefix="tapekit-")
            self._folders[process] = folder, finalize(self, _remove, folder, process)
        return self._folders[process][0]

    def write(self, snapshot: Snapshot) -> Written:
        """Only arrays go to the file. Factorisations stay in RAM."""
        arrays: dict[str, Value] = {}
        rest: Snapshot = [{} for _ in snapshot]
        for lane, values in enumerate(snapshot):
            for slot, value in values.items():
                if type(value) is np.ndarray and not value.dtype.hasobject:
                    arrays[f"{lane} {slot}"] = value
                else:
                    rest[lane][slot], own = _emptied(value)
                    arrays.update({f"{lane} {slot} {name}": array for name, array in own.items()})
        try:
            path = Path(self._folder(), f"{next(self._numbers)}.npz")
            np.savez(path, **arrays)
        except OSError as error:
            raise CheckpointError(
                f"A snapshot could not be written: {error}. Free some space, point TMPDIR at "
                f"another disk, {_REMEDY}"
            ) from error
        return Written(path, rest)

    def close(self) -> None:
        while self._folders:
            self._folders.popitem()[1][1]()


def _remove(folder: str, process: int) -> None:
    if os.getpid() == process:
        rmtree(folder, ignore_errors=True)


def _emptied(value: Value) -> tuple[Value, dict[str, Value]]:
    """An object of a user's type without the arrays that it alone holds, and those by name."""
    if not isinstance(value, OverloadedType) or hasattr(value, "__del__"):
        return value, {}
    state = vars(value)
    names = [name for name in state if owns(state, name) and not state[name].dtype.hasobject]
    if not names or (shell := _twin(value)) is None:
        return value, {}
    shell.__dict__.update(dict.fromkeys(names))
    return shell, {name: state[name] for name in names}


def _twin(value: Value) -> Value:
    """Another object with the same attributes. None if it has state besides, as C types do."""
    kind = type(value)
    if kind.__basicsize__ != OverloadedType.__basicsize__:
        return None
    twin: Value = object.__new__(kind)
    twin.__dict__.update(vars(value))
    return twin


class Written:
    def __init__(self, path: Path, rest: Snapshot) -> None:
        self.path, self.rest = path, rest

    def read(self) -> Snapshot:
        snapshot = [dict(values) for values in self.rest]
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                for name, array in arrays.items():
                    lane, slot, *attribute = name.split(" ", 2)
                    values, key = snapshot[int(lane)], int(slot)
                    if attribute:
                        values[key] = _twin(values[key])
                        vars(values[key])[attribute[0]] = array
                    else:
                        values[key] = array
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise CheckpointError(
                f"The snapshot file {self.path} is missing or damaged: {error}. Keep other "
                f"programs from cleaning that folder, {_REMEDY}"
            ) from error
        return snapshot

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

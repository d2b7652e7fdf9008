"""Snapshots in private files, which are never unpickled. A file goes when its value dies."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from weakref import finalize, ref
from zipfile import BadZipFile

import numpy as np
from pyadjoint import OverloadedType, get_working_tape

from tapekit.errors import CheckpointError
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.op import Op
from tapekit.ir.ownership import owns
from tapekit.ir.types import Value
from tapekit.ops.clients import (
    client_of,
    dolfinx_disk,
    firedrake_folder,
    is_client_function,
    local_arrays,
)

_REMEDY = "or use a schedule that holds its snapshots in RAM. The next call starts afresh."


class _Folder:
    """A temporary folder, removed with the last file in it. A forked child makes its own."""

    def __init__(self, parent: str | None) -> None:
        self.path, self.process = Path(mkdtemp(prefix="tapekit-", dir=parent)), os.getpid()
        self.numbers = count()
        finalize(self, _remove, partial(rmtree, self.path, ignore_errors=True), self.process)


class _File:
    """The arrays of one value. `shell` is the rest of an object of a user's type."""

    def __init__(self, folder: _Folder, shell: Value, arrays: dict[str, Value]) -> None:
        self.folder, self.shell, self.names = folder, shell, list(arrays)
        self.path = folder.path / f"{next(folder.numbers)}.npz"
        finalize(self, _remove, partial(self.path.unlink, missing_ok=True), folder.process)
        np.savez(self.path, **arrays)

    def read(self) -> Value:
        with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if self.shell is None:
                return arrays["value"]
            value: Value = _twin(self.shell)
            value.__dict__.update({name: arrays[name] for name in self.names})
            return value


class _FunctionFile(_File):
    """This rank's entries of a Firedrake function."""

    def __init__(self, folder: _Folder, function: Value) -> None:
        parts = {str(k): part for k, part in enumerate(local_arrays(function))}
        super().__init__(folder, None, parts)
        self.kind: Value = type(function)
        self.space = function.function_space()

    def read(self) -> Value:
        function = self.kind(self.space)
        with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            for name, part in zip(self.names, local_arrays(function, writing=True)):
                part[...] = arrays[name]
        return function


class _Transfer(Op):
    name = "snapshot"

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return ts[0] and emit(self, y.spec, ts[0])


class ToDisk(_Transfer):
    """Arrays and clients' functions go to a file. Factorisations stay in RAM."""

    _folder: Callable[[], _Folder | None] = staticmethod(lambda: None)

    def apply(self, *xs: Value) -> Value:
        (value,) = xs
        if (is_function := is_client_function(value)) and not hasattr(value, "dat"):
            return dolfinx_disk(get_working_tape()).store(value)
        is_array = type(value) is np.ndarray and not value.dtype.hasobject
        shell, arrays = (None, {"value": value}) if is_array else _emptied(value)
        if not (arrays or is_function):
            return value
        try:
            folder = self._folder()
            if folder is None or folder.process != os.getpid():
                self._folder = ref(folder := _Folder(firedrake_folder()))
            return _FunctionFile(folder, value) if is_function else _File(folder, shell, arrays)
        except OSError as error:
            raise CheckpointError(
                f"A snapshot could not be written: {error}. Free some space, point TMPDIR at "
                f"another disk, {_REMEDY}"
            ) from error


class FromDisk(_Transfer):
    def apply(self, *xs: Value) -> Value:
        try:
            if client_of(xs[0]) == "dolfinx_adjoint" and hasattr(xs[0], "restore"):
                return xs[0].restore()
            return xs[0].read() if isinstance(xs[0], _File) else xs[0]
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            path = getattr(xs[0], "path", "of DOLFINx")
            raise CheckpointError(
                f"The snapshot file {path} is missing or damaged: {error}. Keep other "
                f"programs from cleaning that folder, {_REMEDY}"
            ) from error


FROM_DISK = FromDisk()


def _remove(remove: Callable[[], object], process: int) -> None:
    if os.getpid() == process:
        remove()


def _emptied(value: Value) -> tuple[Value, dict[str, Value]]:
    """Splits an object of a user's type into a shell and the arrays that it alone holds."""
    if not isinstance(value, OverloadedType) or hasattr(value, "__del__"):
        return value, {}
    state = vars(value)
    names = [name for name in state if owns(state, name) and not state[name].dtype.hasobject]
    if not names or (shell := _twin(value)) is None:
        return value, {}
    shell.__dict__.update(dict.fromkeys(names))
    return shell, {name: state[name] for name in names}


def _twin(value: Value) -> Value:
    """A shallow copy, or None if the object has state outside its attributes, as C types do."""
    kind = type(value)
    if kind.__basicsize__ != OverloadedType.__basicsize__:
        return None
    twin: Value = object.__new__(kind)
    twin.__dict__.update(vars(value))
    return twin

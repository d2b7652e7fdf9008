"""`ReducedFunctional.compile`: a path that answers from machine code where it can."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self
from weakref import ref

from tapekit.errors import TapeError
from tapekit.ir.collector import building
from tapekit.sweeps.foreign_calls import lent
from tapekit.sweeps.point import Point
from tapekit.sweeps.progress import Progress
from tapekit.tape import calls
from tapekit.tape.path import Path

if TYPE_CHECKING:
    from tapekit.compile.building import Build
    from tapekit.compile.executable import NativeExecutable

_PLACEHOLDERS = "Compiled: nothing, since a Placeholder reads what the last replay left on the tape"


class _MissingExtraError(TapeError, ImportError):
    pass


class _Builds:
    """The executables of one functional. They last until its side effects or schedule change."""

    def __init__(self, whole: Path) -> None:
        self.whole = whole
        self.last_replayed: NativeExecutable | None = None
        self._key: Hashable = None
        self._builds: dict[tuple[int, ...], Build] = {}

    def get(self, path: Path) -> Build | None:
        store = path.store
        if store.graph.placeholders:
            return None
        key = store.side_effects, store.checkpointing
        if key != self._key:
            self._key, self._builds, self.last_replayed = key, {}, None
        if path.inputs not in self._builds:
            from tapekit.compile.building import Build

            self._builds[path.inputs] = building(Build)(store, path.subgraph(), path.guards())
        return self._builds[path.inputs]

    def describe(self) -> Iterable[str]:
        from tapekit.compile.report import describe

        if self.whole.store.graph.placeholders:
            return [_PLACEHOLDERS]
        is_new = self._key is None  # As that of a copy is.
        build = self.get(self.whole) if is_new else self._builds.get(self.whole.inputs)
        return () if build is None else list(describe(build))


@dataclass(frozen=True)
class CompiledPath(Path):
    builds: _Builds = field(kw_only=True, compare=False)

    def replay_once(self, progress: Progress) -> None:
        builds, store = self.builds, self.store
        self.vet()
        builds.last_replayed = None
        store.invalidate_all_after(self.inputs + self.frozen)
        build = builds.get(self)
        if build is not None and build.replay(progress):
            builds.last_replayed = build.executable
        else:
            super().replay_once(progress)

    def showing_outputs(self) -> AbstractContextManager[None]:
        executable = self.builds.last_replayed
        is_current = executable is not None and executable.outputs_epoch == self.store.epoch
        return lent(self.store, executable.outputs.items() if executable and is_current else ())

    def point_once(self, progress: Progress) -> Point:
        from tapekit.compile.point import CompiledPoint

        def interpreter() -> Point:
            return Path.point_once(self, progress)

        whole = self.builds.whole
        same_variables = {*self.inputs, *self.frozen} == set(whole.inputs)
        same_ends = (self.outputs, self.within) == (whole.outputs, None) and same_variables
        if self.store.is_running or not same_ends or not self.inputs:
            return interpreter()
        self.vet(derivative=True)
        build = self.builds.get(whole)
        if build is not None and self.frozen and build.is_mixed:
            # Blocks that only the other controls reach may lack a rule, or be dear.
            build = self.builds.get(self)
        if build is None or build.executable is None:
            return interpreter()
        return CompiledPoint(build, self.subgraph(), progress, interpreter)


class Compiling:
    """Mixed into `ReducedFunctional`."""

    _path: Path

    def _hold(self) -> None:
        raise NotImplementedError

    @calls.alone()
    def compile(self) -> Self:
        """From now on, run the replay and the derivatives as machine code.

        What cannot be compiled runs as before, and `summary()` says what that is. The kernels of
        tangents and Hessian actions are compiled at their first use.

        Returns:
            The functional itself.

        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**3, 2.0)
        >>> f.compile()(3.0)
        27.0
        """
        if not all(map(find_spec, ("llvmlite", "platformdirs"))):
            raise _MissingExtraError('compile() needs its extra: pip install "tapekit[compile]"')
        path = self._path
        if isinstance(path, CompiledPath):
            return self
        self._hold()
        ready = compiled(path)
        ready.builds.get(path)
        self._path = ready
        return self


def compiled(path: Path) -> CompiledPath:
    """`path` as a compiled one. Its machine code is built at first use."""
    builds = _Builds(path)
    path.store.remarks_by_topic[f"compiled {id(builds)}"] = partial(_remarks, ref(builds))
    return CompiledPath(**{f.name: getattr(path, f.name) for f in fields(path)}, builds=builds)


def _remarks(weak: ref[_Builds]) -> Iterable[str]:
    builds = weak()
    return () if builds is None else builds.describe()

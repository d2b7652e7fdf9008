"""Refuses a recording that moves a mesh with `points=`, and uses it elsewhere without.

Once taped points move a mesh, each use of it must say which place is meant. The exception is what
the points were themselves computed from, which can only be meant on the old mesh.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from pyadjoint import annotate_tape, get_working_tape
from scipy.sparse import issparse

from tapekit.errors import InputError
from tapekit.graph.calls import Source, current_source
from tapekit.graph.place import file_and_line
from tapekit.ir.types import Value
from tapekit.ops.sparse_products import ConstantProduct
from tapekit.ops.sparse_solve import Solve
from tapekit.sweeps.store import Store
from tapekit.tape.recorder import Recorder
from tapekit.tape.working import recorder_of, working_tape

_SAMPLES = 16
_EARLIER: WeakValueDictionary[tuple[int, Hashable], Any] = WeakValueDictionary()
"""What was assembled without `points=` before any recording, by its id and its mesh."""


class _Use(NamedTuple):
    """A use of a mesh without `points=`."""

    what: str
    source: Source
    nodes: range
    """Those that it recorded. Inside a residual, it is empty and lies before the solve."""
    is_inside: bool
    sample: Value
    """Of the entries of a plain result, by which it is known among the tape's constants."""


@dataclass
class _Uses:
    moved: Source | None = None
    unmoved: list[_Use] = field(default_factory=list)


def position() -> int:
    """How many nodes the recording has."""
    return len(_outermost().store.graph.ops) if annotate_tape() else 0


def note_unmoved(mesh: Hashable, what: str, start: int, result: Any = None) -> None:
    """`what` has used the mesh without `points=`, and recorded the nodes from `start` on."""
    entries = result.data if issparse(result) else result
    if type(entries) is not np.ndarray:
        entries = None
    if not annotate_tape():
        if entries is not None and get_working_tape() is None:
            _EARLIER[id(result), mesh] = result
        return
    recorder, sample = _outermost(), None
    if entries is not None and (entries := entries[entries != 0]).size:
        sample = entries[:: entries.size // _SAMPLES | 1].copy()
    is_inside = recorder is not recorder_of(working_tape())
    use = _Use(what, current_source(), range(start, position()), is_inside, sample)
    uses = _uses(recorder).setdefault(mesh, _Uses())
    if uses.moved is not None:
        raise _refusal(f"{what} at {_line(use.source)}", uses.moved)
    uses.unmoved.append(use)


def note_moved(mesh: Hashable, points: Any) -> None:
    recorder = _outermost()
    uses = _uses(recorder).setdefault(mesh, _Uses())
    if uses.moved is not None:
        return
    if uses.unmoved:
        is_own = points._variable.home is recorder.home
        upstream = recorder.store.graph.wiring.upstream([points._variable.slot] if is_own else [])
        for use in uses.unmoved:
            if not _feeds(use, upstream, recorder.store):
                raise _refusal(f"{use.what} at {_line(use.source)}", current_source())
    uses.moved, uses.unmoved = current_source(), []


def check_system(*parts: Any) -> None:
    """Refuse a matrix or a load from before the recording, if its mesh has moved since."""
    if _EARLIER and annotate_tape():
        for mesh, uses in _uses(_outermost()).items():
            if uses.moved is not None and any((id(part), mesh) in _EARLIER for part in parts):
                raise _refusal("An assembly from before the recording", uses.moved)


def _feeds(use: _Use, upstream: set[int], store: Store) -> bool:
    """Whether the nodes `upstream` of the points have read the result of `use`."""
    graph = store.graph
    later = [node for node in upstream if node >= use.nodes.start]
    if use.sample is not None:
        # Boundary conditions drop or replace some entries.
        found = (np.isin(use.sample, data) for node in later for data in _constants(node, store))
        return any(4 * known.sum() >= known.size for known in found)
    if use.is_inside and later:
        after = ((node, graph.ops[node]) for node in range(use.nodes.stop, len(graph.ops)))
        return next((node for node, op in after if op and op.inner), None) in upstream
    return any(node in use.nodes for node in later)


def _constants(node: int, store: Store) -> list[Value]:
    """The plain matrix and load of a sparse solve or product."""
    op, graph = store.graph.ops[node], store.graph
    if isinstance(op, ConstantProduct):
        return [op.data]
    slots = graph.wiring.inputs[node] if isinstance(op, Solve) else ()
    return [store.values[slot] for slot in slots if graph.variables[slot] is None]


def _outermost() -> Recorder:
    recorder = recorder_of(working_tape())
    return recorder.homes[-1].recorder() or recorder


def _uses(recorder: Recorder) -> dict[Hashable, _Uses]:
    uses: dict[Hashable, _Uses] = recorder.notes.setdefault(_Uses, {})
    return uses


def _line(source: Source) -> str:
    return "{}:{}".format(*file_and_line(source))


def _refusal(use: str, moved: Source) -> InputError:
    return InputError(
        f"{use} has no points=, and so stays on the old mesh, which points= moves at "
        f"{_line(moved)}. Give it the same points=, or points=mesh.p if the old mesh is meant."
    )

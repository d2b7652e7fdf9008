"""Where a view lies in its root, and the two kinds of view that need care at a write.

After a write, each view is picked out of its root again. That would forget that a view was made a
control, so a write first stores such *watched* views in the root. It would also fix for good the
row that a taped index happened to choose, so such a view is *pinned* by a guard on that index.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from tapekit.arrays.array import Array, read_only, root_of
from tapekit.ir.types import Shape, Value
from tapekit.ops.base import numbered
from tapekit.ops.complex_parts import ComplexPart
from tapekit.ops.indexing import Key, Slice


def chain(view: Array) -> Iterator[Array]:
    """The view, its parent, and so on. The root is left out."""
    while view._parent is not None:
        yield view
        view = view._parent


def is_fixed_part(view: Array) -> bool:
    """False for a view that taped integers chose, or that may be a control. What is computed from
    such a view has to pass through it, and cannot be read from the array behind it."""
    return not (view._chosen_by or getattr(view._known, "owner", None))


def watch(view: Array) -> None:
    root = root_of(view)
    if root._watched is None:
        root._watched = WeakValueDictionary()
    root._watched[id(view)] = view


def pop_watched(root: Array) -> list[Array]:
    """The watched views that are still in use, and that were made since the last write."""
    watched, root._watched = root._watched, None
    return [view for view in watched.values() if view._version == root._version]


def key_in_root(array: Array, key: Key = ()) -> Key | None:
    """The basic index that picks `array[key]` out of the root. None unless all views are slices."""
    keys = [key]
    while array._parent is not None:
        if type(array._view) is not Slice:
            return None
        keys.append(array._view.key)
        array = array._parent
    axes: list[Any] = [range(length) for length in array.shape]
    for each in reversed(keys):
        if None in each:
            return None
        remaining = [axis for axis, kept in enumerate(axes) if isinstance(kept, range)]
        for axis, entry in zip(remaining, each):
            axes[axis] = axes[axis][slice(*entry) if isinstance(entry, tuple) else entry]
    return tuple(_bounds(kept) if isinstance(kept, range) else kept for kept in axes)


def _bounds(kept: range) -> tuple[int, int | None, int]:
    if not kept:
        return 0, 0, 1
    return kept.start, kept.stop if kept.stop >= 0 else None, kept.step


def root_positions(array: Array) -> Value:
    """For each entry of `array`, its flat position in the root."""
    if array._parent is None:
        return _numbered(array.shape)
    positions = root_positions(array._parent)
    return positions if isinstance(array._view, ComplexPart) else array._view.forward(positions)


@lru_cache(maxsize=4)
def _numbered(shape: Shape) -> Value:
    return read_only(numbered(shape))

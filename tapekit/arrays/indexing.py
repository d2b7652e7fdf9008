"""`x[index]` and `x[index] = source`."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from pyadjoint import stop_annotating

from tapekit.arrays import aliases, callers, origins, recording, untaped, views, writing
from tapekit.arrays.array import Array, Flaw, is_live, is_taped, root_of
from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.arrays.matrices import Matrix
from tapekit.arrays.scan_steps import step_of
from tapekit.context import LOCK
from tapekit.ir.op import Op
from tapekit.ir.ownership import LARGE
from tapekit.ir.types import Shape
from tapekit.ops.complex_parts import ComplexPart
from tapekit.ops.discrete import MASK
from tapekit.ops.indexing import (
    Key,
    Locate,
    Slice,
    flat_positions,
    putting,
    slicing,
    taking,
)

_BYPASSED = Flaw(
    "is a view whose parts were read from the array behind it, before the control was made. Make "
    "the control first."
)
_INTEGER = {int}
_WHOLE = None, None, None
_BOUNDS = {int, type(None)}


def basic_key(index: Any, ndim: int) -> Key | None:
    """The index as a hashable key with an entry for each axis, or None if it is not a basic one."""
    if type(index) is int and ndim == 1:
        return (index,)
    key: list[Any] = []
    missing, ellipsis = ndim, None
    for entry in index if type(index) is tuple else (index,):
        kind = type(entry)
        if kind is slice:
            start, stop, step = entry.start, entry.stop, entry.step
            if not (type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS):
                start, stop, step = _bound(start), _bound(stop), _bound(step)
            key.append((start, stop, step))
            missing -= 1
        elif kind is int or isinstance(entry, np.integer):
            key.append(int(entry))
            missing -= 1
        elif entry is None:
            key.append(None)
        elif entry is ... and ellipsis is None:
            ellipsis = len(key)
        else:
            return None
    if missing > 0:
        position = len(key) if ellipsis is None else ellipsis
        key[position:position] = [_WHOLE] * missing
    return tuple(key)


def _bound(bound: Any) -> int | None:
    return bound if bound is None or type(bound) is int else operator.index(bound)


def get(array: Array, index: Any) -> Any:
    shape = array._shape
    key = basic_key(index, len(shape))
    if key is None:
        return _get_advanced(array, _resolved(index))
    if not shape:
        return _get_without_axes(array, index, slicing(shape, key))
    if type(index) is tuple and ... in index:
        op = slicing(shape, key)
        if not op.shape and callers.is_user(sys._getframe(1)):
            return aliases.entry(array, op)
    root = array._root
    if not (array if root is None else root)._taped:
        if _INTEGER.issuperset(map(type, key)):
            recording.note_constants((array,))
            return origins.of_entry(array, key)
        return recording.view(op := slicing(shape, key), array, op.shape)
    op = slicing(shape, key)
    if root is not None and root._version and _is_worth_bypassing(array, op):
        return _from_root(array, op)
    return recording.view(op, array, op.shape) if op.shape else recording.record(op, array)


def _get_without_axes(array: Array, index: Any, part: Slice) -> Any:
    has_ellipsis = ... in index if type(index) is tuple else index is ...
    if array._is_zero_dimensional and (part.shape or has_ellipsis):
        return aliases.reshaped(array, part.shape)
    if part.shape:
        return recording.record(part, array)
    if not is_taped(array):
        recording.note_constants((array,))
        return origins.inherit(array._current(), (array,))
    is_array = has_ellipsis and callers.is_user(sys._getframe(2))
    return array if is_array == array._is_zero_dimensional else aliases.as_kind(array, is_array)


def _is_worth_bypassing(view: Array, part: Slice) -> bool:
    """Whether to read `part` from the root, and not through the view.

    A loop that writes into an array, and reads little through a large view such as `u.T`, would
    otherwise pay for the whole view in the adjoint of each step.
    """
    if view.size < max(LARGE, 16 * prod(part.shape)) or not is_live(view):
        return False
    return all(
        views.is_fixed_part(v) and type(v._view) is not ComplexPart for v in views.chain(view)
    )


def _from_root(view: Array, part: Slice) -> Any:
    root = root_of(view)
    if (key := views.key_in_root(view, part.key)) is not None:
        result = recording.record(slicing(root.shape, key), root)
    else:
        positions = views.root_positions(view)[part.index]
        result = recording.record(taking(root.shape, part.shape), root, positions)
    for each in views.chain(view):
        if each._variable is not None:
            each._variable.flaw = _BYPASSED
    if not part.shape:
        return result
    with stop_annotating():
        alias = recording.view(part, view, part.shape)
    alias._variable, alias._tape, alias._version = result._variable, result._tape, root._version
    return alias


def _get_advanced(array: Array, entries: list[Any]) -> Any:
    shape, plain = array.shape, tuple(map(recording.data_of, entries))
    taped = tuple(entry for entry in entries if isinstance(entry, Array))
    key = basic_key(plain, len(shape))
    if not taped and key is not None:
        return get(array, plain)
    if not (taped or is_live(array)):
        recording.note_constants((array,))
        part = recording.wrap_result(array._current()[plain], is_taped(array))
        return origins.inherit(part, (array,))
    positions = _located(shape, entries)
    result = recording.record(taking(shape, positions.shape), array, positions)
    if key is None and len(result.shape) > 1 and callers.is_user(sys._getframe(2)):
        result._held = array._current()[plain]  # See `memory_order`.
    if key is None or not result.shape or not shape:
        return result
    if (step := step_of(result)) and not is_taped(array):
        step.note_pick(array, plain, result._held)
        result._writable = False
        return result
    # Integers pick out a view. It is chosen again on each replay, unless a write comes between.
    with stop_annotating():
        view = recording.view(slicing(shape, key), array, result.shape)
    view._chosen_by, view._index = taped, step and tuple(entries)
    if is_taped(array):
        view._variable, view._tape = result._variable, result._tape
        view._version = root_of(array)._version
    else:
        recording.pin(view)
    return view


def _entries(index: Any) -> list[Any]:
    """The entries of an index, with each `Array` that is not live as plain data."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for position, entry in enumerate(entries):
        if isinstance(entry, Matrix) or (
            isinstance(entry, list | tuple) and holds_overloaded(entry)
        ):
            entry = lift(entry)
        if isinstance(entry, slice):
            entry = slice(_bound(entry.start), _bound(entry.stop), _bound(entry.step))
        entries[position] = entry if is_live(entry) else recording.data_of(entry)
    return entries


def _resolved(index: Any) -> list[Any]:
    """`_entries`, with each taped mask guarded and read: it sets the shape of the result."""
    return [
        recording.guarded(entry, MASK) if is_live(entry) and entry.dtype == bool else entry
        for entry in _entries(index)
    ]


def locate(shape: Shape, index: Any) -> Any:
    """The flat positions of `x[index]`. They are taped if an entry of the index is."""
    return _located(shape, _resolved(index))


def _located(shape: Shape, entries: list[Any]) -> Any:
    taped = [entry for entry in entries if isinstance(entry, Array)]
    if not taped:
        return flat_positions(shape, tuple(entries))
    template = tuple(
        Locate.TAPED if isinstance(e, Array) else np.array(e) if isinstance(e, _BUFFERS) else e
        for e in entries
    )
    return recording.record(Locate(shape, template), *taped)


_BUFFERS = list, np.ndarray


def assign(target: Array, index: Any, source: Any) -> None:
    with LOCK:
        key, is_constant = basic_key(index, len(target._shape)), not root_of(target)._taped
        if is_constant and key is not None and untaped.assigned(target, index, source) is not None:
            return
        if type(source) is not Array:
            source = _for_constant(source, target) if is_constant else lift(source)
        entries = [] if key is not None else _entries(index)
        if writing.is_plain_write(target, source, *entries):
            plain = recording.data_of(source)
            index = index if key is not None else tuple(entries)
            writing.plain_data(target, source, index=index)[index] = plain
            return
        writing.check_writable(target)
        if key is not None:
            _assign_slice(target, slicing(target._shape, key), source)
        elif not _assign_where(target, entries, source):
            write_at(target, tuple(entries), source)


def _for_constant(source: Any, target: Array) -> Any:
    """Into a constant one may also write None, a string or a masked array, as into an ndarray."""
    if source is None or isinstance(source, (str, np.ma.MaskedArray)):
        return np.array(source, target.dtype)
    return lift(source)


def _assign_slice(target: Array, part: Slice, source: Any) -> None:
    is_whole = part.key == (_WHOLE,) * len(target._shape)
    if isinstance(source, Array):
        # `x[part] += y` ends by assigning the part to itself.
        same_part = source._parent is target and getattr(source._view, "key", None) == part.key
        if (same_part and views.is_fixed_part(source)) or (is_whole and source is target):
            return
    if is_whole:
        writing.overwrite(target, source)
    else:
        writing.assign_slice(target, part, source)


def _assign_where(target: Array, entries: list[Any], source: Any) -> bool:
    """`x[mask] = scalar` for a taped mask, as an `np.where`, which needs no guard.

    Gives False, and does nothing, for any other assignment.
    """
    masks = [
        i
        for i, e in enumerate(entries)
        if not isinstance(e, slice | np.integer) and type(e) is not int
    ]
    if len(masks) != 1 or source.size != 1:
        return False
    before, mask, after = entries[: masks[0]], entries[masks[0]], entries[masks[0] + 1 :]
    if not is_taped(mask) or mask.dtype != bool:
        return False
    part = target[(*before, *[slice(None)] * mask.ndim, *after)] if before or after else target
    first = sum(isinstance(entry, slice) for entry in before)
    if not part.shape or mask.shape != part.shape[first : first + mask.ndim]:
        return False
    mask = np.reshape(mask, mask.shape + (1,) * (part.ndim - first - mask.ndim))
    source = writing.fitted(np.reshape(source, ()), (), part)
    writing.overwrite(part, np.where(mask, source, part), is_temporary=True)
    return True


def write_at(
    target: Array, index: Any, source: Any, build: Callable[..., Op] | None = None
) -> None:
    """`writing.scatter`, at any index."""
    entries = _resolved(index)
    if not any(isinstance(entry, Array) for entry in entries):
        writing.scatter(target, tuple(entries), source, build)
        return
    writing.check_writable(target)
    root, positions = root_of(target), _located(target.shape, entries)
    if target is not root:
        take = taking(target.shape, positions.shape)
        positions = recording.record(take, views.root_positions(target), positions)
    source = writing.fitted(source, positions.shape, target)
    shapes = root.shape, positions.shape, source.shape
    is_basic = basic_key(tuple(map(recording.data_of, entries)), target.ndim) is not None
    op = putting(*shapes, is_basic) if build is None else build(*shapes)
    writing.write_through(target, op, source, positions)

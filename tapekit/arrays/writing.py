"""Writes into arrays. Each changes a root, and its views follow."""

from __future__ import annotations

import gc
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.arrays import aliases, callers, escapes, origins, paused, recording, views
from tapekit.arrays.array import Array, carrier, is_live, is_taped, root_of
from tapekit.context import locked
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.op import Op
from tapekit.ir.ownership import is_unshared, owns
from tapekit.ir.types import Shape, Value
from tapekit.ops.complex_parts import IMAGINARY, REAL, ComplexPart
from tapekit.ops.indexing import Slice, putting, slice_setting, slicing
from tapekit.ops.moves import Copy


class CastError(InputError, TypeError):
    """NumPy raises a `TypeError` here too, so a program that catches it loses nothing."""


def check_writable(target: Array) -> None:
    if not target._shape:
        if not target._is_zero_dimensional:
            raise UnsupportedError("A scalar cannot be written into. Give the name a new value.")
        aliases.make_view(target)
    if not target._writable:
        raise InputError("This view is read-only. Write into a copy, or into the array behind it.")
    for view in views.chain(target) if target._root is not None else ():
        if view._chosen_by:
            recording.pin(view)


def is_plain_write(target: Array, *sources: Any) -> bool:
    """Whether NumPy can do a write by itself, into `plain_data(target)`."""
    return not (is_live(target) or any(map(is_live, sources)))


def plain_data(target: Array, *sources: Any, index: Any = ...) -> Value:
    """The ndarray to write into at `index`, off the tape."""
    check_writable(target)
    recording.note_constants(sources)
    root = root_of(target)
    origins.note_write(target, sources, index)
    if root._taped:
        paused.leave_tape(root)
        if root._remains is not None:
            np.put(root._remains.untouched, views.root_positions(target)[index], False)
        if not owns(vars(root), "_held"):
            root._held = root._held.copy(order="K")
    return aliases.memory(target)


def fitted(source: Any, shape: Shape, target: Array) -> Any:
    """`source`, checked and converted as NumPy does for an assignment to a part of `shape`."""
    if type(source) is Array and source._shape == shape and source.dtype is target.dtype:
        return source
    extra = source.ndim - len(shape)
    if extra > 0 and set(source.shape[:extra]) == {1}:
        source = np.reshape(source, source.shape[extra:])
    if source.shape != shape and (
        source.ndim > len(shape)
        or any(n not in (1, m) for n, m in zip(reversed(source.shape), reversed(shape)))
    ):
        raise InputError(f"could not broadcast input array from shape {source.shape} into {shape}")
    kind, wanted = source.dtype.kind, target.dtype.kind
    if kind == "c" and wanted != "c":
        source = without_imaginary_part(source)
    if kind in "fc" and wanted not in "fc" and is_live(source):
        raise UnsupportedError(
            f"A taped value would lose its derivative in an array of {target.dtype}. Make that "
            f"array with dtype=float."
        )
    return source


def without_imaginary_part(value: Any) -> Any:
    """The real part, with NumPy's warning for such a cast."""
    message = "Casting complex values to real discards the imaginary part"
    warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=5)
    return np.real(value)


def write(root: Array, op: Op, *operands: Any) -> None:
    """Record on a root an `op` that changes its first operand. The caller holds the lock."""
    if root._watched is not None:
        _store_watched(root)
    if not root._taped:
        _check_unshared(root)
        root._held = root._held.astype(recording.taped_type(root.dtype), copy=False)
    node = recording.Node((root, *operands))
    values = node.values
    values[0] = None
    for position in range(1, len(values)):
        if getattr(values[position], "base", None) is root._held:
            values[position] = values[position].copy()
    values[0] = root._held if owns(vars(root), "_held") else root._held.copy(order="K")
    data = node.apply(op)
    _become(root, data, node.recorder.home, node.add(op, data), node.tape)


def _become(root: Array, data: Value, home: Any, slot: int, tape: Any) -> None:
    root._held, root._tape, root._taped = data, tape, True
    root._known, root._home, root._slot = None, home, slot
    root._version, root._placeholder, root._remains = root._version + 1, None, None
    root._origin = None
    if root._is_input and root._name is not None:
        root._variable.tf_name = root._name


def _check_unshared(root: Array) -> None:
    """Refuse to tape a constant while an ndarray shares its memory."""
    if root._lent and not is_unshared(vars(root), "_held"):
        gc.collect()  # What shares it may be garbage.
        if not is_unshared(vars(root), "_held"):
            raise UnsupportedError(
                "A plain ndarray shares this array's memory, and would miss the taped value that "
                "is written into it. Make both with tapekit.numpy, or write into a copy."
            )


def _store_watched(root: Array) -> None:
    """Write each view that may be a control into its root, which from then on depends on it."""
    controls = [
        (view, carrier(view._variable, view._current().copy()))
        for view in views.pop_watched(root)
        if view._writable and getattr(view._variable, "owner", None)
    ]
    for view, control in controls:
        overwrite(view, control)


def assign_slice(target: Array, part: Slice, source: Any) -> None:
    """`target[part] = source`, while recording."""
    root = root_of(target)
    key = part.key if target is root else views.key_in_root(target, part.key)
    if key is None:
        scatter(target, part.index, source, distinct=True)
    else:
        source = fitted(source, part.shape, target)
        write(root, slice_setting(root.shape, key, source.shape), source)


@locked
def overwrite(target: Array, source: Any, is_temporary: bool = False) -> None:
    """`target[...] = source`, while recording. A temporary source gives up its data."""
    root = root_of(target)
    gets_another_scalar = target is root and root._is_zero_dimensional and is_taped(source)
    if not gets_another_scalar:
        check_writable(target)
        root = root_of(target)
    source = fitted(source, target.shape, target)
    if target is not root or source.shape != root.shape or not is_taped(source):
        assign_slice(target, slicing(target.shape, ((None, None, None),) * target.ndim), source)
        return
    if root._watched is not None:
        _store_watched(root)
    if not root._taped:
        _check_unshared(root)
    old, dtype = root._held, recording.taped_type(root._held.dtype)
    if not (is_temporary and source._home and source._root is None and source.dtype == dtype):
        source = recording.record(Copy(source.shape, dtype, name="assign"), source)
    data = source._held
    if data.strides != old.strides:
        # The layout decides whether a later reshape is a view.
        data = np.empty_like(old, dtype)
        data[...] = source._held
    _become(root, data, source._home, source._slot, source._tape)


@locked
def store_result(out: Any, result: Any, function: Any) -> Any:
    """Put a new result of `function` into its argument `out`."""
    if not isinstance(out, Array):
        has_derivative = escapes.is_bound(result) and result.dtype.kind in "fc"
        if has_derivative and not callers.is_display(sys._getframe()):
            raise escapes.into_plain_array()
        np.copyto(out, np.asarray(result))
        return out
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise CastError(
            f"Cannot cast {function.__name__!r} output from {result.dtype} to {out.dtype}"
        )
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise InputError(f"An output of shape {out.shape} cannot hold a result of {result.shape}.")
    if is_plain_write(out, result):
        plain = recording.data_of(result)
        plain_data(out, result)[...] = plain
    else:
        overwrite(out, result, is_temporary=True)
    return out


@locked
def write_through(target: Array, op: Op, *operands: Any) -> None:
    """`write` on the root of `target`, or on its real or imaginary part if `target` lies in one."""
    root = root_of(target)
    parts = [view._view for view in views.chain(target) if isinstance(view._view, ComplexPart)]
    if not parts:
        write(root, op, *operands)
        return
    real, imaginary = (
        recording.record(op, old, *operands) if part is parts[0] else old
        for part, old in ((REAL, root.real), (IMAGINARY, root.imag))
    )
    overwrite(root, real + 1j * imaginary, is_temporary=True)


def scatter(
    target: Array,
    index: Any,
    source: Any,
    build: Callable[..., Op] | None = None,
    distinct: bool = False,
) -> None:
    """Write at a plain index, with `build(root shape, part shape, source shape)` or by `Put`."""
    check_writable(target)
    root, positions = root_of(target), views.root_positions(target)[index]
    source = fitted(source, positions.shape, target)
    if build is None:
        distinct = distinct or np.unique(positions).size == positions.size
        op: Op = putting(root.shape, positions.shape, source.shape, distinct)
    else:
        op = build(root.shape, positions.shape, source.shape)
    write_through(target, op, source, positions)

"""`np.pad`. Like NumPy it takes the axes in turn, so the later ones fill the corners."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.functions.support import cast, part, pick
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.indexing import slice_setting

Widths = list[list[int]]

_STATISTICS: Any = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_KEYWORDS = {
    **dict.fromkeys(("empty", "edge", "wrap")),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    "constant": "constant_values",
    "linear_ramp": "end_values",
}


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    a = lift(array)
    if callable(mode):
        raise UnsupportedError("np.pad cannot record a function as its mode. Use np.concatenate.")
    if mode not in _KEYWORDS:
        raise InputError(f"mode '{mode}' is not supported")
    if unknown := set(kwargs) - {_KEYWORDS[mode]}:
        raise InputError(f"unsupported keyword arguments for mode '{mode}': {unknown}")
    widths, setting = _widths(pad_width, a.ndim), next(iter(kwargs.values()), None)
    if mode in ("constant", "empty", "linear_ramp"):
        setting = lift(0 if setting is None else setting)
        setting = setting if a.dtype.kind in "fc" else np.astype(setting, a.dtype)
        if mode != "linear_ramp" and not setting.ndim and a.ndim:
            return _framed(a, widths, setting)
    result = a
    for axis, pair in enumerate(widths):
        if any(pair):
            if not a.shape[axis] and mode != "constant":
                raise InputError(f"can't extend empty axis {axis} in the mode {mode!r}")
            result = _extended(result, axis, pair, mode, setting)
    return np.copy(a) if result is a else result


def _widths(pad_width: Any, ndim: int) -> Widths:
    if isinstance(pad_width, dict):
        by_axis = {range(ndim)[axis]: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    given = np.asarray(pad_width)
    if given.dtype.kind not in "iu":
        raise TypeError("`pad_width` must be of integral type.")
    if (given < 0).any():
        raise InputError("pad_width can't contain negative values")
    widths: Widths = np.broadcast_to(given, (ndim, 2)).tolist()
    return widths


def _framed(a: Any, widths: Widths, value: Any) -> Any:
    shape = tuple(before + n + after for n, (before, after) in zip(a.shape, widths))
    key = tuple((before, before + n, None) for n, (before, _) in zip(a.shape, widths))
    frame = np.broadcast_to(cast(value, a.dtype), shape)
    return record(slice_setting(shape, key, a.shape), frame, a)


def _extended(a: Any, axis: int, pair: list[int], mode: Any, setting: Any) -> Any:
    if mode in ("reflect", "symmetric") and setting == "odd" and a.shape[axis] > 1:
        return _oddly_reflected(a, axis, pair, mode == "reflect")
    sides = [_side(a, axis, end, n, mode, setting) if n else None for end, n in enumerate(pair)]
    return np.concatenate([piece for piece in (sides[0], a, sides[1]) if piece is not None], axis)


def _side(a: Any, axis: int, end: int, width: int, mode: Any, setting: Any) -> Any:
    """What comes before `a`, or with `end` after it."""
    length = a.shape[axis]
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        entries = np.pad(np.arange(length), (0, width) if end else (width, 0), mode)
        return _entries(a, axis, entries[length:] if end else entries[:width])
    shape = (*a.shape[:axis], width, *a.shape[axis + 1 :])
    own: Any = None if setting is None else np.broadcast_to(setting, (a.ndim, 2))[axis, end]
    if mode == "constant":
        return np.broadcast_to(own, shape)
    count = 1 if mode == "linear_ramp" else length if own is None else min(int(own), length)
    near = part(a, axis, length - count, None) if end else part(a, axis, 0, count)
    if mode == "linear_ramp":
        ramp = (np.arange(width) / width)[:: -1 if end else 1]
        side = own + (near - own) * ramp.reshape(-1, *[1] * (a.ndim - axis - 1))
        return side if a.dtype.kind in "fc" else np.astype(np.floor(side), a.dtype)
    side = _STATISTICS[mode](near, axis, keepdims=True)
    return np.broadcast_to(
        side if a.dtype.kind in "fc" else np.astype(np.rint(side), a.dtype), shape
    )


def _entries(a: Any, axis: int, entries: Any) -> Any:
    """A slice where one serves: it costs less than an index."""
    steps = set(np.diff(entries).tolist()) or {1}
    if steps not in ({1}, {-1}):
        return pick(a, *[slice(None)] * axis, entries)
    step = steps.pop()
    stop = int(entries[-1]) + step
    return part(a, axis, int(entries[0]), None if stop < 0 else stop, None if step == 1 else step)


def _oddly_reflected(a: Any, axis: int, pair: list[int], skips_edge: bool) -> Any:
    """Each round reflects at most the original length, about the new edges."""
    period = a.shape[axis] - skips_edge
    for _ in range(2):
        remaining, pair = pair[0], pair[::-1]
        while width := min(remaining, period):
            mirrored = np.flip(part(a, axis, int(skips_edge), width + skips_edge), axis)
            a = np.concatenate([2 * part(a, axis, 0, 1) - mirrored, a], axis)
            remaining -= width
        a = np.flip(a, axis)
    return np.copy(a, "C")

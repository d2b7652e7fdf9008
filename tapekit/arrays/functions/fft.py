"""`np.fft`, and what `scipy.fft` shares with it."""

from __future__ import annotations

import operator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Shape
from tapekit.ops.base import along
from tapekit.ops.fourier import OPPOSITE_NORM, fourier


def checked_norm(norm: Any) -> str:
    if norm is not None and norm not in OPPOSITE_NORM:
        raise InputError(f'norm is "backward", "ortho" or "forward", not {norm!r}.')
    return str(norm or "backward")


def extents(shape: Shape, s: Any, axes: Any, is_half: bool = False) -> tuple[Shape, Shape]:
    """The lengths of the signal, and their axes counted from the end."""
    if s is not None and not np.iterable(s):
        s = [s]
    if axes is None:
        axes = range(-len(shape if s is None else s), 0)
    axes = tuple(axis - len(shape) for axis in normalize_axis_tuple(axes, len(shape)))
    s = [None] * len(axes) if s is None else list(s)
    if len(s) != len(axes):
        raise InputError("Shape and axes have different lengths.")
    if is_half and s and s[-1] is None:
        s[-1] = 2 * (shape[axes[-1]] - 1)
    lengths = tuple(shape[i] if n in (None, -1) else operator.index(n) for n, i in zip(s, axes))
    if any(n < 1 for n in lengths):
        raise InputError(f"Invalid number of FFT data points ({min(lengths)}) specified.")
    return lengths, axes


def resized(a: Any, lengths: Shape, axes: Shape) -> Any:
    """`a`, cut or padded with zeros at the end of each axis."""
    for length, axis in zip(lengths, axes):
        missing = list(a.shape)
        missing[axis] = length - a.shape[axis]
        if missing[axis] < 0:
            a = a[along(axis, slice(length))]
        elif missing[axis] > 0:
            a = np.concatenate([a, np.broadcast_to(0.0, missing)], axis)
    return a


def transform(library: ModuleType, name: str, a: Any, s: Any, axes: Any, norm: Any) -> Any:
    """`library`'s transform `name`, such as "irfft", over any number of axes."""
    a, norm = lift(a), checked_norm(norm)
    if name == "hfft":
        return transform(library, "irfft", np.conjugate(a), s, axes, OPPOSITE_NORM[norm])
    if name == "ihfft":
        return np.conjugate(transform(library, "rfft", a, s, axes, OPPOSITE_NORM[norm]))
    if name == "rfft" and a.dtype.kind == "c":
        raise UnsupportedError("rfft takes real values. Pass x.real, or use fft.")
    lengths, axes = extents(a.shape, s, axes, is_half=name == "irfft")
    if not axes:
        return np.copy(a)
    given = (*lengths[:-1], lengths[-1] // 2 + 1) if name == "irfft" else lengths
    op = fourier(library, name, lengths, axes, norm, a.dtype.kind == "c")
    return record(op, resized(a, given, axes))


def _register(name: str) -> None:
    @implements(getattr(np.fft, name))
    def along_one(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Any:
        return transform(np.fft, name, a, [n], [axis], norm)

    if "h" in name:
        return

    @implements(getattr(np.fft, name + "2"))
    def along_two(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
        return transform(np.fft, name, a, s, axes, norm)

    @implements(getattr(np.fft, name + "n"))
    def along_many(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
        return transform(np.fft, name, a, s, axes, norm)


TRANSFORMS = "fft", "ifft", "rfft", "irfft", "hfft", "ihfft"
for _name in TRANSFORMS:
    _register(_name)


def _shifted(x: Any, axes: Any, direction: int) -> Any:
    x = lift(x)
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim, None, True)
    return np.roll(x, [direction * (x.shape[i] // 2) for i in axes], axes) if axes else np.copy(x)


@implements(np.fft.fftshift)
def fftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(x, axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(x, axes, -1)

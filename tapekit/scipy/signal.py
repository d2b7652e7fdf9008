"""The convolutions, correlations and linear filters of `scipy.signal`, for taped values."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.signal as _scipy
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import fft as _fft

from tapekit.arrays.functions.fft import transform
from tapekit.arrays.functions.linalg.operands import is_complex
from tapekit.arrays.functions.support import conjugated, in_doubles
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, record
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Shape
from tapekit.ops import stencils
from tapekit.ops.recurrence import Recurrence
from tapekit.scipy._edges import extended, is_filled
from tapekit.scipy._mirror import Mirror

_taped = Mirror(_scipy, globals()).taped

_PAD_MODES = {
    "fill": "constant",
    "pad": "constant",
    "wrap": "wrap",
    "circular": "wrap",
    "symm": "symmetric",
    "symmetric": "symmetric",
}


def _pair(in1: Any, in2: Any, mode: str) -> tuple[Any, Any]:
    a, b = in_doubles(in1), in_doubles(in2)
    if a.ndim != b.ndim:
        raise InputError("in1 and in2 should have the same dimensionality")
    if mode not in ("full", "same", "valid"):
        raise InputError(f"The mode is 'full', 'same' or 'valid', and not {mode!r}.")
    return a, b


def _reversed(x: Any) -> Any:
    return x[(slice(None, None, -1),) * x.ndim]


def _holds(outer: Shape, inner: Shape) -> bool:
    return all(m >= n for m, n in zip(outer, inner))


def _part(a: Shape, b: Shape, mode: str, rounds_up: bool = False) -> list[slice]:
    """Where the result lies in the full convolution."""
    if mode == "full":
        return [slice(0, m + n - 1) for m, n in zip(a, b)]
    if mode == "same":
        return [slice((n - 1 + rounds_up) // 2, (n - 1 + rounds_up) // 2 + m) for m, n in zip(a, b)]
    if not (_holds(a, b) or _holds(b, a)):
        raise InputError(
            "For 'valid' mode, one must be at least as large as the other in every axis"
        )
    return [slice(min(m, n) - 1, max(m, n)) for m, n in zip(a, b)]


def _direct(a: Any, b: Any, part: list[slice], edge: str = "constant", fill: Any = 0.0) -> Any:
    """That part of the convolution, with `a` extended past its edges."""
    if not a.size or not b.size:
        raise InputError("An empty array cannot be convolved.")
    fill = lift(fill)
    if b.size > a.size and edge == "constant" and not is_filled(edge, fill):
        a, b = b, a
    widths = [(n - 1 - p.start, p.stop - m) for p, m, n in zip(part, a.shape, b.shape)]
    if any(min(width) < 0 for width in widths):
        a = a[tuple(slice(max(-i, 0), min(j, 0) or None) for i, j in widths)]
        widths = [(max(i, 0), max(j, 0)) for i, j in widths]
    wide = extended(a, widths, edge, fill) if np.any(widths) else a
    return record(stencils.correlate(wide.shape, b.shape), wide, _reversed(b))


@_taped
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    a, b = _pair(in1, in2, mode)
    if not a.size or not b.size:
        return np.array([])
    axes = range(a.ndim) if axes is None else normalize_axis_tuple(axes, a.ndim)
    axes = [i for i in sorted(axes) if a.shape[i] != 1 and b.shape[i] != 1]
    own = [tuple(x.shape[i] for i in axes) for x in (a, b)]
    name = "fft" if is_complex(a) or is_complex(b) else "rfft"
    lengths = [_fft.next_fast_len(m + n - 1, name == "rfft") for m, n in zip(*own)]
    spectra = [transform(_fft, name, x, lengths, axes, None) for x in (a, b)]
    full = transform(_fft, "i" + name, spectra[0] * spectra[1], lengths, axes, None)
    part = [
        slice((n - m) // 2, (n + m) // 2) if mode == "same" else slice(None)
        for m, n in zip(a.shape, full.shape)
    ]
    for axis, kept in zip(axes, _part(own[0], own[1], mode)):
        part[axis] = kept
    return full[tuple(part)]


_taped(lambda in1, in2, mode="full", axes=None: fftconvolve(in1, in2, mode, axes), "oaconvolve")


@_taped
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    a, b = _pair(in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise InputError(f"The method is 'auto', 'direct' or 'fft', and not {method!r}.")
    if not a.ndim:
        return a * b
    # A small stencil runs faster here than SciPy expects of its own direct method.
    if method == "auto" and min(a.size, b.size) > 27:
        method = _scipy.choose_conv_method(data_of(a), data_of(b), mode)
    if method == "fft":
        return fftconvolve(a, b, mode)
    return _direct(a, b, _part(a.shape, b.shape, mode))


@_taped
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    return convolve(in1, conjugated(_reversed(in_doubles(in2))), mode, method)


def _register_planar(name: str, correlates: bool) -> None:
    def planar(
        in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
    ) -> Any:
        a, b = _pair(in1, in2, mode)
        if a.ndim != 2:
            raise InputError(f"{name} inputs must both be 2-D arrays")
        if boundary not in _PAD_MODES:
            raise InputError(f"The boundary is 'fill', 'wrap' or 'symm', and not {boundary!r}.")
        if correlates and mode == "valid" and b.size > a.size and any(map(is_complex, (a, b))):
            raise UnsupportedError("SciPy conjugates the wrong input here. Use signal.correlate.")
        b = conjugated(_reversed(b)) if correlates else b
        part = _part(a.shape, b.shape, mode, rounds_up=correlates)
        if mode == "valid":
            return _direct(a, b, part)
        return _direct(a, b, part, _PAD_MODES[boundary], fillvalue)

    _taped(planar, name)


_register_planar("convolve2d", False)
_register_planar("correlate2d", True)


def _convolved(taps: Any, x: Any, length: int) -> Any:
    """The first `length` entries of the full convolution, along the last axis."""
    widths = [(0, 0)] * (x.ndim - 1) + [(len(taps) - 1, length - x.shape[-1])]
    wide, kernel = np.pad(x, widths), np.reshape(taps[::-1], (1,) * (x.ndim - 1) + (-1,))
    return record(stencils.correlate(wide.shape, kernel.shape), wide, kernel)


@_taped
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    b, a, x = np.atleast_1d(in_doubles(b)), np.atleast_1d(in_doubles(a)), in_doubles(x)
    if b.ndim != 1 or a.ndim != 1 or not (b.size and a.size and x.size and x.ndim):
        raise InputError("lfilter needs vectors b and a, and an array x, none of them empty.")
    if data_of(a)[0] == 0:
        raise InputError("The first coefficient of a must not be zero.")
    b, a, x = b / a[0], a / a[0], np.moveaxis(x, axis, -1)
    count, delays = x.shape[-1], max(len(a), len(b)) - 1
    # Past the end of x, what the recurrence has not yet used up is the final state.
    load = _convolved(b, x, count if zi is None else count + delays)
    if zi is not None:
        zi = in_doubles(zi)
        if zi.ndim != x.ndim or zi.shape[axis] != delays:
            raise InputError(f"zi must have the axes of x, and {delays} entries along `axis`.")
        zi = np.broadcast_to(np.moveaxis(zi, axis, -1), (*x.shape[:-1], delays))
        load = load + np.concatenate([zi, np.zeros(x.shape)], -1)
    y = load if zi is None else load[..., :count]
    if len(a) > 1:
        y = record(Recurrence(len(a), y.shape), a, a, y, b, x, *([] if zi is None else [zi]))
    if zi is None:
        return np.moveaxis(y, -1, axis)
    state = (load - _convolved(a, y, count + delays))[..., count:]
    return np.moveaxis(y, -1, axis), np.moveaxis(state, -1, axis)

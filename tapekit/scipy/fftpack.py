"""`scipy.fftpack`, the older interface to `scipy.fft`, for taped values."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fftpack as _scipy

from tapekit.arrays.buffers import buffering
from tapekit.arrays.functions.support import in_doubles
from tapekit.errors import InputError
from tapekit.scipy import fft as _new
from tapekit.scipy._mirror import Mirror

_taped = Mirror(_scipy, globals()).taped

fftfreq = buffering(_scipy.fftfreq)


@_taped
def diff(x: Any, order: int = 1, period: Any = None) -> Any:
    if order == 0:
        return x
    if (x := in_doubles(x)).ndim != 1 or not x.size:
        raise InputError("fftpack.diff takes a vector that is not empty.")
    if x.dtype.kind == "c":
        return diff(x.real, order, period) + 1j * diff(x.imag, order, period)
    # SciPy drops the mean and the Nyquist mode at every order.
    kept = slice(1, (len(x) + 1) // 2)
    factors = np.zeros(len(x) // 2 + 1, complex)
    factors[kept] = 1j**order * np.arange(len(factors), dtype=float)[kept] ** order
    scaled = factors if period is None else factors * (2 * np.pi / in_doubles(period)) ** order
    return np.fft.irfft(np.fft.rfft(x) * scaled, len(x))


# fmt: off
def _register_fourier(name: str) -> None:
    def along_one(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Any:
        return getattr(_new, name)(x, n, axis)

    def along_two(x: Any, shape: Any = None, axes: Any = (-2, -1),
                  overwrite_x: bool = False) -> Any:
        return getattr(_new, name + "2")(x, shape, axes)

    def along_many(x: Any, shape: Any = None, axes: Any = None, overwrite_x: bool = False) -> Any:
        return getattr(_new, name + "n")(x, shape, axes)

    _taped(along_one, name)
    _taped(along_two, name + "2")
    _taped(along_many, name + "n")


def _register_trigonometric(name: str) -> None:
    unscaled = "forward" if name.startswith("i") else None  # These inverses do not divide.

    def along_one(x: Any, type: int = 2, n: Any = None, axis: int = -1, norm: Any = None,
                  overwrite_x: bool = False) -> Any:
        return getattr(_new, name)(x, type, n, axis, norm or unscaled)

    def along_many(x: Any, type: int = 2, shape: Any = None, axes: Any = None, norm: Any = None,
                   overwrite_x: bool = False) -> Any:
        return getattr(_new, name + "n")(x, type, shape, axes, norm or unscaled)

    _taped(along_one, name)
    _taped(along_many, name + "n")
# fmt: on


for _name in ("fft", "ifft"):
    _register_fourier(_name)
for _name in ("dct", "idct", "dst", "idst"):
    _register_trigonometric(_name)

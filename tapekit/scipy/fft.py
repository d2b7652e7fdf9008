"""`scipy.fft` for taped values."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.fft as _scipy

from tapekit.arrays.buffers import buffering
from tapekit.arrays.functions import fft as _shared
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.fourier import OPPOSITE_NORM, trigonometric
from tapekit.scipy._mirror import Mirror

_taped = Mirror(_scipy, globals()).taped

fftfreq, rfftfreq = buffering(_scipy.fftfreq), buffering(_scipy.rfftfreq)


# fmt: off
def _register_fourier(name: str) -> None:
    def along_one(x: Any, n: Any = None, axis: Any = -1, norm: Any = None,
                  overwrite_x: bool = False, workers: Any = None, *, plan: None = None) -> Any:
        return _shared.transform(_scipy, name, x, [n], [axis], norm)

    def along_two(x: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None,
                  overwrite_x: bool = False, workers: Any = None, *, plan: None = None) -> Any:
        return _shared.transform(_scipy, name, x, s, axes, norm)

    def along_many(x: Any, s: Any = None, axes: Any = None, norm: Any = None,
                   overwrite_x: bool = False, workers: Any = None, *, plan: None = None) -> Any:
        return _shared.transform(_scipy, name, x, s, axes, norm)

    _taped(along_one, name)
    _taped(along_two, name + "2")
    _taped(along_many, name + "n")


def _register_trigonometric(name: str) -> None:
    def along_one(x: Any, type: int = 2, n: Any = None, axis: Any = -1, norm: Any = None,
                  overwrite_x: bool = False, workers: Any = None, orthogonalize: Any = None) -> Any:
        return _trigonometric(name, x, type, [n], [axis], norm, orthogonalize)

    def along_many(x: Any, type: int = 2, s: Any = None, axes: Any = None, norm: Any = None,
                   overwrite_x: bool = False, workers: Any = None,
                   orthogonalize: Any = None) -> Any:
        return _trigonometric(name, x, type, s, axes, norm, orthogonalize)

    _taped(along_one, name)
    _taped(along_many, name + "n")
# fmt: on


def _trigonometric(
    name: str, x: Any, kind: int, s: Any, axes: Any, norm: Any, orthogonalize: Any
) -> Any:
    x, norm = lift(x), _shared.checked_norm(norm)
    if kind not in (1, 2, 3, 4):
        raise InputError(f"The type of {name} is 1, 2, 3 or 4, not {kind!r}.")
    if name.startswith("i"):
        name, kind, norm = name[1:], {2: 3, 3: 2}.get(kind, kind), OPPOSITE_NORM[norm]
    lengths, axes = _shared.extents(x.shape, s, axes)
    if not axes:
        return np.copy(x)
    orthogonal = norm == "ortho" if orthogonalize is None else bool(orthogonalize)
    if x.dtype.kind == "c" and orthogonal != (norm == "ortho"):
        raise UnsupportedError(
            "SciPy ignores orthogonalize= for complex values. Transform x.real and x.imag."
        )
    op = trigonometric(name, kind, lengths, axes, norm, orthogonal)
    return record(op, _shared.resized(x, lengths, axes))


for _name in _shared.TRANSFORMS:
    _register_fourier(_name)
for _name in ("dct", "idct", "dst", "idst"):
    _register_trigonometric(_name)
_taped(_shared.fftshift)
_taped(_shared.ifftshift)

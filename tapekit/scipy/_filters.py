"""`scipy.signal`'s recursive filters."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.recording import data_of, record
from tapekit.errors import InputError
from tapekit.ops import stencils
from tapekit.ops.recurrence import Recurrence


def _convolved(taps: Any, x: Any, length: int) -> Any:
    """The first `length` entries of the full convolution, along the last axis."""
    widths = [(0, 0)] * (x.ndim - 1) + [(len(taps) - 1, length - x.shape[-1])]
    wide, kernel = np.pad(x, widths), np.reshape(taps[::-1], (1,) * (x.ndim - 1) + (-1,))
    return record(stencils.correlate(wide.shape, kernel.shape), wide, kernel)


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

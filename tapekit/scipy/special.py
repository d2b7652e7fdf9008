"""`scipy.special` for taped values. Its ufuncs are SciPy's own: they dispatch by themselves."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.special as _scipy

from tapekit.arrays.array import is_live
from tapekit.arrays.functions.arithmetic import stop_gradient
from tapekit.arrays.functions.special import of_an_order
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.ops import special as _rules
from tapekit.scipy._mirror import Mirror

_taped = Mirror(_scipy, globals()).taped

_taped(of_an_order(_rules.POLYGAMMA), "polygamma")


def _shift(a: Any, axis: Any) -> Any:
    """What keeps `exp` in range. The results do not depend on it, so it needs no derivative."""
    largest = np.max(np.real(stop_gradient(a)), axis, keepdims=True)
    return np.where(np.isfinite(largest), largest, 0.0)


@_taped
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = np.atleast_1d(lift(a)) * 1.0
    if b is not None:
        a, b = np.broadcast_arrays(a, lift(b))
    if not a.size:
        return _scipy.logsumexp(data_of(a), axis, None, keepdims, return_sign)
    shift = _shift(a if b is None else np.where(b == 0, -np.inf, a), axis)
    if b is None:
        terms = np.exp(a - shift)
    elif is_live(b):  # A weight of zero still has a derivative.
        terms = b * np.exp(np.where((b == 0) & (np.real(a - shift) > 700), 700.0, a - shift))
    else:
        terms = b * np.exp(np.where(b == 0, 0.0, a - shift))
    total = np.sum(terms, axis, keepdims=keepdims)
    # A sum of impossible terms stays so nearby, and needs no 0 / 0.
    is_void = np.all(np.real(a) == -np.inf, axis, keepdims=keepdims)
    shift = np.where(is_void, -np.inf, np.reshape(shift, total.shape))
    if not return_sign:
        return np.log(total + is_void) + shift
    sign = total / np.abs(total) if total.dtype.kind == "c" else np.sign(total)
    return np.log(np.abs(total + is_void)) + shift, sign


@_taped
def softmax(x: Any, axis: Any = None) -> Any:
    terms = np.exp(lift(x) - _shift(x, axis))
    return terms / np.sum(terms, axis, keepdims=True)


@_taped
def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = lift(x) - _shift(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))

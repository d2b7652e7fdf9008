"""The ways off the tape. While recording, each is guarded or refused with the remedy."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import numpy as np

from tapekit.arrays import callers, recording
from tapekit.arrays.array import Array, is_live, is_taped, root_of
from tapekit.arrays.callers import public_name
from tapekit.errors import UnsupportedError
from tapekit.ops.base import Value
from tapekit.ops.discrete import BRANCH, INTEGER, MASK, Guard

_ON_PURPOSE = "To leave the tape on purpose, use x.value or tapekit.stop_gradient(x)."
_TESTS: dict[Any, Any] = {f"math.{f.__name__}": f for f in (np.isfinite, np.isinf, np.isnan)}


def to_ndarray(array: Array, dtype: Any, copy: bool | None) -> np.ndarray[Any, Any]:
    caller = sys._getframe(2)
    if callers.is_sparse_operator(caller):
        # SciPy hands an operator over to an operand that converts to a 0-d object array.
        return np.empty((), object)
    if callers.is_sparse_dot(caller):
        return np.empty(0)
    if not is_taped(array) and not callers.is_display(caller):
        recording.note_constants([array])
        root_of(array)._lent |= not copy
        return np.array(array._current(), dtype, copy=copy)
    if is_live(array) and not callers.is_display(caller):
        if array.dtype.kind in "fc":
            raise _refusal(caller, "a plain array")
        guarded(array, MASK if array.dtype == bool else INTEGER)
    return np.array(array.value, dtype, copy=copy)


def to_number(array: Array) -> Value:
    caller = sys._getframe(2)
    if is_live(array) and not (callers.is_display(caller) or callers.is_formatting(caller)):
        if array.dtype.kind not in "fc":
            guarded(array, INTEGER)
        elif (test := _TESTS.get(callers.called_function(caller))) is not None:
            guarded(test(array), BRANCH)
        else:
            raise _refusal(caller, "a Python number")
    return array._current()


def to_plain(array: Array, how: str) -> Value:
    """The data, for the method `how` whose result cannot be taped."""
    if is_live(array) and not callers.is_display(sys._getframe(2)):
        if array.dtype.kind in "biu":
            return guarded(array, INTEGER)
        raise UnsupportedError(
            f"{how} would take a taped value off the tape. Go on with the Array itself, which "
            f"prints, compares and indexes as a number or a list does. {_ON_PURPOSE}"
        )
    recording.note_constants([array])
    return array._current()


def to_pickle(array: Array) -> Value:
    return to_plain(array, "Pickling").copy()


def to_bool(array: Array) -> bool:
    truth = bool(array._current())
    if is_live(array):
        guarded(array if array.dtype == bool else array != 0, BRANCH)
    return truth


def to_int(array: Array) -> int:
    integer, caller = int(array._current()), sys._getframe(2)
    if is_live(array) and not callers.is_formatting(caller):
        guarded(np.trunc(array) if array.dtype.kind == "f" else array, INTEGER)
    return integer


def guarded(array: Any, guard: Guard) -> Value:
    """The plain value of something that steers the program. A replay that changes it raises."""
    data = recording.data_of(array)
    if is_live(array) and not callers.is_display(sys._getframe(1)):
        recording.record(guard, array, data)
    return data


def unsupported(function: Any) -> UnsupportedError:
    name = public_name(function)
    return UnsupportedError(
        f"{name} has no taped version, so it would lose the derivative. Write it with functions "
        f"that have one, or give it its rules with tapekit.primitive. {_ON_PURPOSE}"
    )


def into_plain_array() -> UnsupportedError:
    return UnsupportedError(
        "A taped value cannot be written into a plain ndarray. Make that array with "
        "tapekit.numpy (`import tapekit.numpy as np`, where `a = np.array(a)` converts any array) "
        f"or with np.zeros_like of a taped one, or write `a = a + b` for `a += b`. {_ON_PURPOSE}"
    )


def _refusal(caller: FrameType, target: str) -> UnsupportedError:
    if callers.is_storing(caller):
        return into_plain_array()
    name = callers.called_function(caller)
    remedy = None if name is None else callers.replacement(name)
    if remedy is None and target == "a Python number" and not callers.is_library(caller):
        remedy = "Keep it as an Array, and use NumPy's functions, such as np.sin for math.sin."
    elif remedy is None and callers.is_in(caller, "scipy.sparse"):
        remedy = (
            "SciPy's own matrices and functions cannot take in a taped value. With `from "
            "tapekit.scipy import sparse`, assign into a copy `sparse.lil_matrix(A)` made while "
            "recording, and write `sparse.csr_array(A) * x` for A.multiply(x)."
        )
    elif remedy is None:
        remedy = (
            "Join a list of taped values with np.stack first. Take NumPy's constructors from "
            "tapekit.numpy and SciPy's functions from tapekit.scipy, or give a function its rules "
            "with tapekit.primitive."
        )
    return UnsupportedError(
        f"{name or 'This call'} would turn a taped value into {target}, and lose its derivative. "
        f"{remedy} {_ON_PURPOSE}"
    )

"""The ways off the tape. While recording, each is guarded or refused with the remedy."""

from __future__ import annotations

import math
import sys
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays import aliases, callers, frameworks, origins, packages, recording, remedies
from tapekit.arrays.array import Array, is_live, is_taped, root_of
from tapekit.arrays.callers import public_name
from tapekit.arrays.crossing import REAL_SPACES
from tapekit.arrays.plain_types import is_scalar
from tapekit.arrays.recording import guarded
from tapekit.arrays.remedies import ON_PURPOSE
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import BRANCH, INTEGER, MASK, Guard
from tapekit.tape import looks

_CLIENTS = "ufl.", "firedrake.", "dolfinx.", "dolfinx_adjoint."
_TESTS: dict[Any, Any] = {math.isfinite: np.isfinite, math.isinf: np.isinf, math.isnan: np.isnan}


class _Conversion(Guard):
    """Reads a constant that became plain. It always holds."""

    def apply(self, *xs: Value) -> Value:
        return np.True_


_CONVERSION = _Conversion("a constant that became plain")


def is_bound(array: Any) -> bool:
    """Whether it has to stay on the tape. What follows from a functional's results alone may go."""
    if not is_live(array):
        return False
    variable = root_of(array)._variable
    recorder = variable and getattr(variable, "home", None) and variable.home.recorder()
    if not (recorder and variable.slot in looks.slots_of(graph := recorder.store.graph)):
        return True
    caller = sys._getframe(1)
    if not (callers.is_display(caller) or callers.is_formatting(callers.library_frames(caller)[1])):
        looks.note_conversion(graph, variable.slot)
    return False


def to_ndarray(array: Array, dtype: Any, copy: bool | None) -> np.ndarray[Any, Any]:
    caller = sys._getframe(2)
    if callers.is_sparse_operator(caller):
        # SciPy hands an operator over to an operand that converts to a 0-d object array.
        return np.empty((), object)
    if callers.is_sparse_dot(caller):
        return np.empty(0)
    if not is_taped(array) and not callers.is_display(caller):
        _note_conversion(array, caller)
        if copy is None and callers.spoils_its_arguments(caller):
            copy = True
        is_lent = not (copy or is_scalar(array))
        data = aliases.memory(array) if is_lent else array._current()
        root_of(array)._lent |= is_lent
        # SciPy takes an ndarray without a base for its own copy, and overwrites it.
        return np.array(data.view(), dtype, copy=copy)
    if is_bound(array) and not callers.is_display(caller):
        if array.dtype.kind in "fc":
            raise _refusal(caller, "a plain array")
        guarded(array, MASK if array.dtype == bool else INTEGER)
    elif is_live(array) and caller.f_code.co_qualname == "Triangulation.__init__":
        mesh = callers.first_argument(caller)
        mesh.get_trifinder = partial(_find_in_drawn_mesh, mesh)
    origins.note_conversion(array)
    return np.array(array.value, dtype, copy=copy)


def _note_conversion(array: Array, caller: FrameType) -> None:
    recording.note_constants([array])
    _guard_origin(array, caller)


def _guard_origin(array: Array, caller: FrameType) -> None:
    """The program makes a constant plain. If that was computed from taped values before recording,
    the tape reads it, so that a functional of those values raises. tapekit's own functions pass
    the origin on instead."""
    root = root_of(array)
    if root._taped or root._origin is None or root._origin.result_of or not annotate_tape():
        return
    frames, user = callers.library_frames(caller)
    is_ours = any(
        callers.is_in(frame, "tapekit.") and not callers.is_user(frame) for frame in frames
    )
    is_text = callers.is_display(caller) or callers.is_formatting(user)
    if origins.of(array) and not (is_ours or is_text):
        recording.Node([array]).applied(_CONVERSION)


def _find_in_drawn_mesh(mesh: Any) -> Any:
    """matplotlib's mesh of taped points may be drawn. Its interpolators begin by calling this."""
    if annotate_tape():
        raise UnsupportedError(
            "This Triangulation was made of taped points, and interpolating on it would lose their "
            "derivative. Give it its rules with tapekit.primitive, or make the mesh of x.value."
        )
    return type(mesh).get_trifinder(mesh)


def to_number(array: Array) -> Value:
    caller = sys._getframe(2)
    if is_bound(array) and not (callers.is_display(caller) or callers.is_formatting(caller)):
        if array.dtype.kind not in "fc":
            guarded(array, INTEGER)
        elif (test := _test_called(caller)) is not None:
            guarded(test(array), BRANCH)
        else:
            raise _refusal(caller, "a Python number")
    _guard_origin(array, caller)
    origins.note_conversion(array)
    return array._current()


def _test_called(caller: FrameType) -> Any:
    function = callers.callee(caller)
    return next((test for own, test in _TESTS.items() if own is function), None)


def to_plain(array: Array, how: str) -> Value:
    """The data, for the method `how` whose result cannot be taped."""
    if is_bound(array):
        caller = sys._getframe(2)
        if callers.is_display(caller):
            return array._current()
        if array.dtype.kind in "biu":
            return guarded(array, INTEGER)
        if callers.is_below_library(caller):
            raise _refusal(caller, "a plain value")
        raise UnsupportedError(
            f"{how} would take a taped value off the tape. Go on with the Array itself, which "
            f"prints, compares and indexes as a number or a list does.{packages.advice(caller)} "
            f"{ON_PURPOSE}"
        )
    _note_conversion(array, sys._getframe(2))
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


def to_framework(array: Array, package: str) -> None:
    """The error is no TypeError, which PyTorch and JAX would replace with one of their own."""
    if is_bound(array):
        raise InputError(frameworks.refusal(package))


def unsupported(function: Any) -> UnsupportedError:
    name = public_name(function)
    called = callers.called_function(sys._getframe(1))
    if called not in (None, name) and callers.is_below_library(sys._getframe(1)):
        name = called  # It is only a step of that one.
    return UnsupportedError(
        f"{name} has no taped version, so it would lose the derivative. "
        f"{remedies.without_rule(name)} {ON_PURPOSE}"
    )


def into_plain_array() -> UnsupportedError:
    if callers.is_below_library(caller := sys._getframe(1)) or _is_below_client(caller):
        return _conversion(caller, "a plain array")
    return UnsupportedError(
        "A taped value cannot be written into a plain ndarray. Make that array with "
        "tapekit.numpy (`import tapekit.numpy as np`, where `a = np.array(a)` converts any array) "
        "or with np.zeros_like of a taped one, or write `a = a + b` for `a += b`."
        f"{packages.advice(caller, is_write=True)} {ON_PURPOSE}"
    )


def _refusal(caller: FrameType, target: str) -> UnsupportedError:
    return into_plain_array() if callers.is_storing(caller) else _conversion(caller, target)


def _is_below_client(caller: FrameType) -> bool:
    return callers.is_in(callers.library_frames(caller)[1], _CLIENTS)


def _conversion(caller: FrameType, target: str) -> UnsupportedError:
    if _is_below_client(caller):
        return UnsupportedError(
            f"A taped value would lose its derivative in a form or a function. Convert it with "
            f"tapekit.from_array(values, like). {REAL_SPACES} {ON_PURPOSE}"
        )
    if package := frameworks.of_caller(caller):
        return UnsupportedError(frameworks.refusal(package))
    text = remedies.for_conversion(caller, target).removesuffix(f" {ON_PURPOSE}")
    return UnsupportedError(f"{text}{packages.advice(caller)} {ON_PURPOSE}")

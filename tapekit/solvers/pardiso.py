"""MKL's PARDISO through its C interface. The extra `sparse` brings it on x86-64."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from threading import RLock
from typing import Any
from weakref import finalize

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.sparse_pattern import Pattern
from tapekit.solvers.protocol import Method

_ANALYSE, _FACTORISE, _SOLVE, _FREE_FACTORS, _FREE_ALL = 11, 22, 33, 0, -1
_NO_MEMORY = -2, -9
_SLOTS = 1024
"""How many factorisations share one analysis."""

# Positions in `iparm`, from zero.
_OWN_SETTINGS, _ORDERING, _PERTURBATION, _SCALING, _TRANSPOSE, _MATCHING = 0, 1, 9, 10, 11, 12
_PERTURBED, _FILL, _PIVOTING, _TWO_LEVELS, _REPEATABLE_THREADS, _FROM_ZERO = 13, 17, 20, 23, 33, 34


@cache
def _library() -> Any:
    with suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files("mkl") or ():
            if re.fullmatch(r"libmkl_rt\.so(\.\d+)?|mkl_rt(\.\d+)?\.dll", file.name):
                library = ctypes.CDLL(str(file.locate()))
                # Its integers have 64 bits, whichever interface another user of MKL has chosen.
                library.pardiso_64.argtypes = [ctypes.c_void_p] * 16
                library.pardiso_64.restype = None
                return library
    return None


class Pardiso:
    """The analysis of a pattern. For a symmetric method, that is an upper triangle."""

    NARROWEST_FRONT = 0

    @staticmethod
    def is_installed() -> bool:
        return _library() is not None

    def __init__(self, pattern: Pattern, data: Value, method: Method) -> None:
        self._arguments = pattern.indptr.astype(np.int64), pattern.indices.astype(np.int64), method
        self._handles = [_Handle(*self._arguments, data)]

    def factorise(self, data: Value) -> _Factors | None:
        for handle in self._handles:
            if slot := handle.take_slot():
                return handle.factorise(slot, data)
        self._handles.append(_Handle(*self._arguments, data))
        return self.factorise(data)


class _Handle:
    """PARDISO's state: one analysis, with numbered slots for factors."""

    def __init__(self, indptr: Value, indices: Value, method: Method, data: Value) -> None:
        is_complex = data.dtype.kind == "c"
        if method.is_symmetric:
            kind = 6 if is_complex else 2 if method.is_definite else -2
        else:
            kind = 13 if is_complex else 11
        self._is_symmetric, self._vacant = method.is_symmetric, list(range(_SLOTS, 0, -1))
        self._spare: int | None = None
        self._lock, self._state = RLock(), np.zeros(64, np.int64)
        self._matrix = kind, indptr, indices
        self._settings = settings = np.zeros(64, np.int64)
        settings[[_OWN_SETTINGS, _FROM_ZERO]] = 1
        settings[_FILL] = -1  # Report it.
        settings[_PIVOTING] = 3  # Bunch and Kaufman's, without refinement.
        settings[_ORDERING] = 2  # Nested dissection.
        settings[_REPEATABLE_THREADS] = _library().MKL_Get_Max_Threads()
        if method.matches:
            settings[[_SCALING, _MATCHING]] = 1
            settings[_PERTURBATION] = 8 if method.is_symmetric else 13
        else:
            # Unscaled, the pivots beside a penalty would all count as tiny.
            settings[_PERTURBATION], settings[_TWO_LEVELS] = 200, 1
        arguments = self._state, self._matrix, settings, _FREE_ALL, 1
        finalize(self, _call, *arguments).atexit = False
        report = self.call(_ANALYSE, 1, data)
        self._nbytes = 0 if report is None else int(report[_FILL]) * data.itemsize

    def call(self, phase: int, slot: int, *arrays: Value, transposed: bool = False) -> Value:
        """PARDISO's report, or None if it has failed."""
        settings = self._settings.copy()
        settings[_TRANSPOSE] = 2 * (transposed and not self._is_symmetric)
        with self._lock:
            error = _call(self._state, self._matrix, settings, phase, slot, *arrays)
        if error in _NO_MEMORY:
            raise MemoryError("The factors do not fit. Try solver=tapekit.solvers.AMG().")
        return None if error else settings

    def factorise(self, slot: int, data: Value) -> _Factors | None:
        factors = _Factors(self, slot, data)
        if not self._nbytes or (report := self.call(_FACTORISE, slot, data)) is None:
            return None
        factors.nbytes += self._nbytes
        if report[_PERTURBED] > 0 and not self._is_symmetric:
            factors.refinements = 2  # PARDISO's own are not promised for each slot.
        return factors

    def free(self, slot: int) -> None:
        """Frees a slot.

        The last one keeps its memory for reuse, since new pages cost a fifth more.
        """
        with self._lock:
            spare, self._spare = self._spare, slot
            if spare is not None:
                self.call(_FREE_FACTORS, spare)
                self._vacant.append(spare)

    def take_slot(self) -> int | None:
        with self._lock:
            slot, self._spare = self._spare, None
            return slot or (self._vacant.pop() if self._vacant else None)


class _Factors:
    refinements = 0

    def __init__(self, handle: _Handle, slot: int, data: Value) -> None:
        self._handle, self._slot, self._data, self.nbytes = handle, slot, data, data.nbytes
        finalize(self, handle.free, slot).atexit = False

    def solve(self, b: Value, transposed: bool = False) -> Value:
        b = np.asfortranarray(b, self._data.dtype)
        x = np.empty_like(b)
        if self._handle.call(_SOLVE, self._slot, self._data, b, x, transposed=transposed) is None:
            x[...] = np.nan
        return x

    def solve_transposed(self, b: Value) -> Value:
        return self.solve(b, True)


def _call(
    state: Value,
    matrix: tuple[int, Value, Value],
    settings: Value,
    phase: int,
    slot: int,
    data: Value = None,
    b: Value = None,
    x: Value = None,
) -> int:
    kind, indptr, indices = matrix
    size = len(indptr) - 1
    loads = 1 if b is None else b.size // size
    integers = np.array([_SLOTS, slot, kind, phase, size, loads, 0, 0], np.int64)
    *leading, count, verbosity, error = (integers.ctypes.data + 8 * k for k in range(8))
    data, b, x = (None if a is None else a.ctypes.data for a in (data, b, x))
    system = data, indptr.ctypes.data, indices.ctypes.data, None
    _library().pardiso_64(
        state.ctypes.data, *leading, *system, count, settings.ctypes.data, verbosity, b, x, error
    )
    return int(integers[-1])

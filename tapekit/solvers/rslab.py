"""RSLAB's supernodal factorisations. The extra `sparse` brings them where there is no MKL."""

from __future__ import annotations

import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from tapekit.ir.types import Value
from tapekit.ops.sparse_pattern import Pattern
from tapekit.solvers.protocol import Method


class Rslab:
    """The analysis of a pattern. It reads rows as columns, and so factorises the transpose."""

    NARROWEST_FRONT = 400
    """Below this, as on most 2-D meshes, SuperLU is as fast."""

    @staticmethod
    @cache
    def is_installed() -> bool:
        return find_spec("rslab") is not None

    def __init__(self, pattern: Pattern, data: Value, method: Method) -> None:
        from rslab import _rslab

        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
            _rslab.set_threads(int(threads))
        analyse = _rslab.analyze_ldlt if method.is_symmetric else _rslab.analyze_lu
        self._is_symmetric = method.is_symmetric
        indptr, indices = pattern.indptr.astype(np.int64), pattern.indices.astype(np.int64)
        self._symbolic = analyse(pattern.shape[0], indptr, indices, data)

    def factorise(self, data: Value) -> _Factors | None:
        try:
            return _Factors(self._symbolic.factor(data), self._is_symmetric)
        except RuntimeError:  # A zero pivot.
            return None


class _Factors:
    refinements = 0

    def __init__(self, factors: Any, is_symmetric: bool) -> None:
        self._factors, self._is_symmetric = factors, is_symmetric
        self.nbytes = factors.diagnostics()["factor_bytes"]

    def solve(self, b: Value) -> Value:
        if self._is_symmetric:
            return self.solve_transposed(b)
        if b.ndim == 2:
            return np.stack([self.solve(column) for column in b.T], axis=1)
        return self._factors.solve_transpose(np.ascontiguousarray(b))

    def solve_transposed(self, b: Value) -> Value:
        b = np.ascontiguousarray(b)
        return self._factors.solve(b) if b.ndim == 1 else self._factors.solve_many(b)

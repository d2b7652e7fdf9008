"""SciPy's Radau solver, made faster for the forward run with a sparse Jacobian."""

from __future__ import annotations

from collections import deque
from functools import cache
from typing import Any

from scipy import integrate
from threadpoolctl import ThreadpoolController

from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import Pattern, split
from tapekit.solvers.factor import Factor

_COSTLY_FILL = 5
"""Factors this many times the size of their matrix cost more than several steps do."""
_WORTH_GROWING = 2.0
"""SciPy factorises again for steps 1.2 times as long, and then each derivative has to."""


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class SparseRadau(integrate.Radau):
    """Its factors have less fill and one ordering. Where they are costly, it needs fewer."""

    h_abs: float
    LU_real: Factor | None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.lu = self._factorise
        self._patterns: set[Pattern] = set()  # An ordering lives as long as its pattern.
        self._latest: deque[Factor] = deque(maxlen=2)
        self._is_costly = False

    def _factorise(self, matrix: Matrix) -> Factor:
        self.nlu += 1
        pattern, data = split(matrix)
        self._patterns.add(pattern)
        self._latest.append(factor := Factor(pattern, data))
        self._is_costly = factor.nbytes > _COSTLY_FILL * data.nbytes
        return factor

    def step(self) -> Any:
        # NumPy and SciPy each bring a BLAS. Called in turn, each waits for the other's threads.
        with _thread_pools().limit(limits=1, user_api="blas"):
            message = super().step()
        if self._is_costly and self.status == "running" and not self.current_jac:
            self._hold_step_size()
        return message

    def _hold_step_size(self) -> None:
        if self.LU_real is None and 1 < self.h_abs / self.step_size < _WORTH_GROWING:
            self.h_abs = self.step_size
            self.LU_real, self.LU_complex = self._latest

"""Chooses among the factorisations of a supernodal library, and tests each before it is used.

These libraries pivot only within a supernode, and may silently replace a small pivot.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import eye_array, triu

from tapekit.ir.types import Value
from tapekit.ops.base import Matrix
from tapekit.ops.sparse_pattern import Pattern, split, with_data
from tapekit.solvers.pardiso import Pardiso
from tapekit.solvers.protocol import Method, Prepared
from tapekit.solvers.rslab import Rslab
from tapekit.solvers.trial import Trial

LIBRARIES: tuple[Any, ...] = Pardiso, Rslab
"""From the fastest down."""
_FEWEST_ENTRIES = 15_000
_ASYMMETRY = 4e-15
"""Of a row's size. The sums of an assembly leave so much."""
_REFINEMENTS = 3

_CHOLESKY, _LU_MATCHED = Method(True, is_definite=True), Method(False, matches=True)


def library_for(pattern: Pattern, front: int) -> Any:
    """An installed library that pays where the largest front has about this many rows, or None."""
    if pattern.nnz < _FEWEST_ENTRIES:
        return None
    return next((k for k in LIBRARIES if front >= k.NARROWEST_FRONT and k.is_installed()), None)


class Supernodal:
    """Holds the analyses of one pattern. It must not refer to the pattern, which refers to it."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._analyses: dict[tuple[Method, Any], Any] = {}
        self._triangle: _Triangle | None = None
        self._failed: set[Method] | None = None
        """The methods that failed on the first matrix. Were later ones to count, a replay would
        not repeat its recording to the last bit."""

    def factorise(self, pattern: Pattern, trial: Trial, is_strong: bool) -> Prepared | None:
        """Backward stable factors, or None. `is_strong` says that the diagonal may give pivots."""
        failed = set[Method]()
        for method, factors in self._attempts(pattern, trial, is_strong):
            for steps in range(factors.refinements, _REFINEMENTS + 1) if factors else ():
                refined = _Refined(factors, trial.matrix, steps)
                if trial.is_stable(refined):
                    self._settle(failed - {method})
                    return refined
            failed.add(method)
        return None

    def _settle(self, failed: set[Method]) -> None:
        if self._failed is None:
            self._failed = failed
            self._analyses = {k: a for k, a in self._analyses.items() if k[0] not in failed}

    def _attempts(
        self, pattern: Pattern, trial: Trial, is_strong: bool
    ) -> Iterator[tuple[Method, Any]]:
        data = trial.matrix.data
        self._triangle = triangle = self._triangle or _Triangle(pattern)
        half = triangle.if_symmetric(data, trial.row_sums)
        methods = [Method(half is not None, matches=not is_strong), _LU_MATCHED]
        is_real = data.dtype.kind == "f"
        if half is not None and is_real and (half[triangle.pattern.indptr[:-1]] > 0).all():
            methods.insert(0, _CHOLESKY)
        is_stale = (_LU_MATCHED, data.dtype) in self._analyses
        for method in dict.fromkeys(methods):
            if method not in (self._failed or ()):
                system = (triangle.pattern, half) if method.is_symmetric else (pattern, data.copy())
                if (key := (method, data.dtype)) not in self._analyses:
                    self._analyses[key] = self._library(*system, method)
                yield method, self._analyses[key].factorise(system[1])
        if is_stale:  # The rows were matched and scaled for the values of another matrix.
            yield _LU_MATCHED, self._library(pattern, data, _LU_MATCHED).factorise(data.copy())


class _Triangle:
    """The upper triangle of a pattern and its transpose, with the whole diagonal."""

    def __init__(self, pattern: Pattern) -> None:
        # One sum carries the positions of both sides, from one. Zero stands for no entry.
        numbered = pattern.matrix(np.arange(1.0, pattern.nnz + 1))
        both = triu(numbered + 1j * numbered.T + 0.5 * eye_array(pattern.shape[0]), format="csr")
        both.sort_indices()
        # Not shared: a diagonal pattern would be its own triangle, and hold itself.
        self.pattern = Pattern(pattern.shape, both.indptr, both.indices)
        self._sides = [part.astype(np.intp) - 1 for part in (both.data.real, both.data.imag)]

    @cached_property
    def _has_gaps(self) -> bool:
        return any(side.min() < 0 for side in self._sides)

    def if_symmetric(self, data: Value, row_sums: Value) -> Value:
        """Its entries, or None if they differ from their mirror images by more than rounding."""
        upper, gaps = map((np.append(data, 0) if self._has_gaps else data).take, self._sides)
        gaps = np.abs(np.subtract(upper, gaps, out=gaps))
        allowed, largest = _ASYMMETRY * row_sums, gaps.max()
        if largest <= allowed.min():
            return upper
        if largest > allowed.max():
            return None
        allowed = np.minimum(allowed[self.pattern.rows], allowed[self.pattern.indices])
        return upper if (gaps <= allowed).all() else None


class _Refined:
    """A library's factors, with as many steps of refinement as their trial needed."""

    def __init__(self, factors: Any, matrix: Matrix, steps: int) -> None:
        self._factors, self._steps = factors, steps
        self._matrix = with_data(matrix, matrix.data.copy()) if steps else matrix
        self.nbytes = factors.nbytes + matrix.data.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        """Native memory does not pickle, and another process may have another library."""
        from tapekit.solvers.direct import factorise

        return factorise, split(self._matrix)

    def solve(self, b: Value) -> Value:
        return self._solve(self._factors.solve, self._matrix, b)

    def solve_transposed(self, b: Value) -> Value:
        return self._solve(self._factors.solve_transposed, self._matrix.T, b)

    def _solve(self, substitute: Any, matrix: Matrix, b: Value) -> Value:
        x = substitute(b)
        for _ in range(self._steps):
            x += substitute(b - matrix @ x)
        return x

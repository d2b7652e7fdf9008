"""Linear solvers with their factors or preconditioners, kept within a memory budget.

A solver is found by a digest of all values that its matrix reads, so it cannot be stale. Every
choice here rests on numbers that all ranks share, since PETSc's calls are collective.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Protocol, TypeVar

import numpy as np

from tapekit.errors import InputError, SolveError, parse_bytes
from tapekit.ir.types import Value

T = TypeVar("T")

_budget = 10**9
_CHECKPOINTED_SHARE = 16
_OVERHEAD = 10**6
_TRANSPOSING = {"petsc", "mumps", "umfpack", "superlu", "klu", "cholmod"}


def set_memory(memory: int | str) -> int:
    """Bound what a tape keeps of a client's matrices, factors and preconditioners, on each rank.

    The default is 1 GB. A checkpointed tape takes a sixteenth. The solver in use is always kept.

    Args:
        memory: A number of bytes, or a text such as "2 GB". Give the same on all ranks.

    Returns:
        The bound before, in bytes.

    >>> import tapekit as tk
    >>> before = tk.clients.set_memory("4 GB")
    >>> tk.clients.set_memory(before)
    4000000000
    """
    global _budget
    before, _budget = _budget, parse_bytes(memory, InputError)
    return before


class Solver(Protocol):
    ksp: Any

    def outdate(self) -> None:
        """Its next solve has to assemble, at the values that its forms read then."""

    def solve(self, vector: Value, transposed: bool) -> Value:
        """Solve for a load. Only a direct solver is asked for the transposed system."""

    def destroy(self) -> None: ...


def digest_of(arrays: Iterable[Value], comm: Any) -> Hashable:
    digest = sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest() if comm.size == 1 else tuple(comm.allgather(digest.digest()))


def is_direct(ksp: Any) -> bool:
    """Whether its factors also solve with the transpose."""
    pc = ksp.getPC()
    if pc.getType() not in ("lu", "cholesky") or ksp.getType() not in ("preonly", "gmres", "cg"):
        return False
    matrix, preconditioner = ksp.getOperators()
    return (
        matrix == preconditioner
        and "aij" in matrix.getType()
        and not (matrix.getNullSpace().handle or matrix.getTransposeNullSpace().handle)
        and (pc.getFactorSolverType() or "petsc") in _TRANSPOSING
    )


@contextmanager
def same_factors(ksp: Any) -> Iterator[None]:
    """Keeps PETSc from factorising a matrix that was assembled again to the same values."""
    ksp.getPC().setReusePreconditioner(True)
    try:
        yield
    finally:
        ksp.getPC().setReusePreconditioner(False)


def solved(ksp: Any, vector: Value, transposed: bool = False) -> Value:
    solution, load = ksp.getOperators()[0].createVecs()
    load.array[:] = vector
    (ksp.solveTranspose if transposed else ksp.solve)(load, solution)
    result = solution.array_r.copy()
    solution.destroy()
    load.destroy()
    if (reason := ksp.getConvergedReason()) < 0:
        raise SolveError(
            f"The linear solve of a derivative has failed, with PETSc's KSPConvergedReason "
            f"{reason}. Give the adjoint and the tangent solver options that suit the Jacobian."
        )
    return result


def _estimated_bytes(ksp: Any) -> int:
    """The bytes on each rank.

    A preconditioner counts as four matrices, a Krylov basis 30 vectors.
    """
    matrix, pc = ksp.getOperators()[1], ksp.getPC()
    entries = 30.0 * matrix.getSize()[0]
    if "aij" in matrix.getType() and matrix.assembled:
        stored = matrix.getInfo(matrix.InfoType.GLOBAL_SUM)["nz_used"]
        entries += 6 * stored
        if pc.getType() in ("lu", "cholesky") and ksp.getConvergedReason():
            factor = pc.getFactorMatrix()
            is_counted = factor.getType() in ("mumps", "seqaij", "seqsbaij")
            entries += (factor.getInfo()["nz_used"] if is_counted else 20 * stored) - 4 * stored
    else:
        entries *= 10
    comm = ksp.getComm().tompi4py()
    return _OVERHEAD + int(12 * max(comm.allgather(entries)) / comm.size)


@dataclass
class _Kept:
    solver: Any
    point: Hashable
    size: int = 0


class Operators:
    """The solvers of one tape. A *family* is the operators with the same forms and options.

    A gradient needs each operator once, so a family shares one solver, and with it the ordering of
    its factors. It gets more solvers once an operator is needed again after it was replaced.
    """

    def __init__(self) -> None:
        self.point: Hashable = None
        self.is_checkpointed = False
        self._kept: dict[tuple[Hashable, Hashable], _Kept] = {}
        """By family and digest, with the last one used at the end."""
        self._replaced: set[tuple[Hashable, Hashable]] = set()
        self._repeating: set[Hashable] = set()

    def visit(self, point: Hashable, is_checkpointed: bool) -> None:
        if point != self.point:
            self._replaced.clear()
        self.point, self.is_checkpointed = point, is_checkpointed

    def find(self, family: Hashable, digest: Hashable) -> Any:
        if (kept := self._kept.pop((family, digest), None)) is None:
            return None
        self._kept[family, digest], kept.point = kept, self.point
        return kept.solver

    def use(
        self, family: Hashable, digest: Hashable, build: Callable[[], Any], run: Callable[[Any], T]
    ) -> T:
        """`run` a solver for the current values, which have this digest.

        One that fails is dropped.
        """
        if (kept := self._kept.pop((family, digest), None)) is None:
            if (family, digest) in self._replaced:
                self._repeating.add(family)
            kept = self._spare(family) or _Kept(build(), self.point)
            kept.solver.outdate()
        result = run(kept.solver)
        kept.point, kept.size = self.point, _estimated_bytes(kept.solver.ksp)
        self._kept[family, digest] = kept
        while len(self._kept) > 1 and self._room() < 0:
            self._kept.pop(next(iter(self._kept))).solver.destroy()
        return result

    def _room(self) -> int:
        budget = _budget // _CHECKPOINTED_SHARE if self.is_checkpointed else _budget
        return budget - sum(kept.size for kept in self._kept.values())

    def _spare(self, family: Hashable) -> _Kept | None:
        key = next((key for key in self._kept if key[0] == family), None)
        if key is None:
            return None
        if (oldest := self._kept[key]).point == self.point:
            if family in self._repeating and oldest.size <= self._room():
                return None
            self._replaced.add(key)
        return self._kept.pop(key)

"""Records the user's residual and Jacobian, as functions of one real vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.errors import InputError
from tapekit.ir.types import Shape, Value
from tapekit.nonlinear.branches import Parameters
from tapekit.nonlinear.system import System
from tapekit.ops.sparse_pattern import Pattern
from tapekit.solvers.protocol import Solver
from tapekit.tape.tape_block import record_tape_block


class Unknown(NamedTuple):
    """The shape and type in which the user's functions take the unknown. A solver has a real
    vector."""

    shape: Shape
    is_complex: bool

    @staticmethod
    def like(u: Any) -> Unknown:
        return Unknown(u.shape, u.dtype.kind == "c")

    def packed(self, u: Any) -> Any:
        if self.is_complex:
            u = np.stack([np.real(u), np.imag(u)], axis=-1)
        u = u if u.dtype == float else u.astype(float)
        return u if u.ndim == 1 else np.reshape(u, -1)

    def unpacked(self, vector: Any) -> Any:
        if self.is_complex:
            vector = vector[::2] + 1j * vector[1::2]
        if vector.shape == self.shape:
            return vector
        # A view could not take the block variable of a foreign block, nor be the solution alone.
        return np.reshape(vector, self.shape).copy() if self.shape else vector[0]


class Equations:
    def __init__(
        self,
        residual: Callable[[Any], Any],
        jacobian: Callable[[Any], Any] | None,
        unknown: Unknown,
        solver: Solver | None,
    ) -> None:
        if unknown.is_complex and jacobian is not None:
            raise InputError("jacobian= needs a real unknown. Leave it out.")
        self.residual, self.jacobian, self.solver = residual, jacobian, solver
        self.unknown, self.parameters = unknown, Parameters()

    def record(self, at: Value) -> System:
        patterns: list[Pattern] = []
        unpacked = self.unknown.unpacked

        def outputs(vector: Array) -> list[Any]:
            # Each function gets an array of its own, which it may write into.
            given = None if self.jacobian is None else unpacked(vector.copy())
            results = [self._checked_residual(self.residual(unpacked(vector)), vector.size)]
            if self.jacobian is not None:
                with record_tape_block("jacobian"):
                    pattern, data = _split_jacobian(self.jacobian(given), vector.size)
                patterns.append(pattern)
                results.append(data)
            return results

        function, span = self.parameters.capture(outputs, at, "the residual")
        return System(function, span, next(iter(patterns), None), self.solver)

    def _checked_residual(self, result: Any, size: int) -> Any:
        if result is None:
            raise InputError("The residual returned None. Return an array, which is 0 at the root.")
        result, (shape, is_complex) = lift(result), self.unknown
        if result.dtype.kind == "c" and not is_complex:
            raise InputError("The residual is complex, and u0 is real. Pass u0 + 0j.")
        if result.size * (1 + is_complex) != size:
            raise InputError(
                f"The residual has shape {result.shape}, and u0 has shape {shape}. It must "
                f"have one entry for each unknown."
            )
        if not is_taped(result):
            raise InputError(
                "The residual is a plain array, so it does not depend on its argument on the "
                "tape. Compute it from that argument, without .value."
            )
        return self.unknown.packed(result)


def _split_jacobian(matrix: Any, size: int) -> tuple[Pattern, Any]:
    if not is_sparse(matrix):
        matrix = lift(matrix)
    if matrix.shape != (size, size) and not (size == 1 and matrix.shape in ((), (1,))):
        raise InputError(
            f"jacobian= must give a matrix of {(size, size)}, and gave {matrix.shape}."
        )
    if is_sparse(matrix):
        entries = part_of(matrix).entries
        return entries.pattern, entries.data
    rows, columns = np.indices((size, size)).reshape(2, -1)
    return Pattern.of_triplets((size, size), rows, columns)[0], np.ravel(matrix)

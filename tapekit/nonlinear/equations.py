"""Records the user's residual and Jacobian, again if the solution lies on another branch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.capture import capture
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.errors import BranchError, InputError
from tapekit.nonlinear.newton import Newton, NotConvergedError
from tapekit.nonlinear.system import Point, System
from tapekit.ops.base import Shape, Value
from tapekit.ops.sparse_pattern import Pattern
from tapekit.solvers.protocol import Solver
from tapekit.tape.tape_block import record_tape_block

_RECORDINGS = 20
"""How often a residual is recorded, when each solution lies on another of its branches."""


class OtherBranchError(BranchError): ...


class Equations:
    """The user's functions, as functions of one real vector."""

    def __init__(
        self,
        residual: Callable[[Any], Any],
        jacobian: Callable[[Any], Any] | None,
        shape: Shape,
        is_complex: bool,
        newton: Newton,
        solver: Solver | None,
    ) -> None:
        if is_complex and jacobian is not None:
            raise InputError("jacobian= needs a real unknown. Leave it out.")
        self.residual, self.jacobian, self.newton, self.solver = residual, jacobian, newton, solver
        self.shape, self.is_complex = shape, is_complex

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

    def solved(self, guess: Value) -> tuple[Point, list[Array]]:
        """A solution that lies on the recorded branches, and what the functions closed over."""
        at = guess
        for _ in range(_RECORDINGS):
            system, parameters = self._system(at, None if at is guess else at)
            values = list(map(data_of, parameters))
            try:
                point = system.root(guess, values)
            except NotConvergedError as error:
                point = Point(system, error.last, values)
                if at is not guess or point.keeps_branches():
                    raise
            if point.keeps_branches():
                point.check_jacobian()
                return point, parameters
            at = point.u
        raise OtherBranchError(
            f"The residual was recorded {_RECORDINGS} times, and each solution lay on another of "
            f"its branches or masks. Write them with np.where, which chooses at each iterate."
        )

    def _system(self, at: Value, anchor: Value) -> tuple[System, list[Array]]:
        patterns: list[Pattern] = []

        def outputs(vector: Array) -> list[Any]:
            # Each function gets an array of its own, which it may write into.
            given = None if self.jacobian is None else self.unpacked(vector.copy())
            results = [self._checked_residual(self.residual(self.unpacked(vector)), vector.size)]
            if self.jacobian is not None:
                with record_tape_block("jacobian"):
                    pattern, data = _split_jacobian(self.jacobian(given), vector.size)
                patterns.append(pattern)
                results.append(data)
            return results

        function, parameters = capture(outputs, [at], "the residual")
        pattern = next(iter(patterns), None)
        return System(function, pattern, self.newton, self.solver, anchor), parameters

    def _checked_residual(self, result: Any, size: int) -> Any:
        if result is None:
            raise InputError("The residual returned None. Return an array, which is 0 at the root.")
        result = lift(result)
        if result.dtype.kind == "c" and not self.is_complex:
            raise InputError("The residual is complex, and u0 is real. Pass u0 + 0j.")
        if result.size * (1 + self.is_complex) != size:
            raise InputError(
                f"The residual has shape {result.shape}, and u0 has shape {self.shape}. It must "
                f"have one entry for each unknown."
            )
        if not is_taped(result):
            raise InputError(
                "The residual is a plain array, so it does not depend on its argument on the "
                "tape. Compute it from that argument, without .value."
            )
        return self.packed(result)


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

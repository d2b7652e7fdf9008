"""What tapekit asks of a linear solver."""

from __future__ import annotations

from typing import Any, Protocol

from tapekit.errors import InputError


class Prepared(Protocol):
    """A solver that is set up for one matrix `A`. Each `b` is a vector of the matrix's dtype."""

    def solve(self, b: Any) -> Any:
        """The `x` of `A @ x == b`."""

    def solve_transposed(self, b: Any) -> Any:
        """The `x` of `A.T @ x == b`, without conjugation."""


class Solver(Protocol):
    """A linear solver. It sees plain values only, and tapekit supplies the derivatives."""

    def setup(self, matrix: Any) -> Prepared:
        """A new object for a SciPy CSR array. It serves all sweeps until the matrix changes."""


def check_solver(solver: Any) -> None:
    if solver is not None and (isinstance(solver, type) or not hasattr(solver, "setup")):
        raise InputError(
            f"solver= takes an object with a method setup(matrix), and got {solver!r}. "
            f"Pass tapekit.solvers.Direct(), tapekit.solvers.AMG(), or an instance of your own."
        )

"""What tapekit asks of a linear solver."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

from tapekit.errors import InputError


class Prepared(Protocol):
    """A solver that is set up for one matrix `A`. Each `b` is a vector of the matrix's dtype."""

    def solve(self, b: Any) -> Any:
        """The `x` of `A @ x == b`."""

    def solve_transposed(self, b: Any) -> Any:
        """The `x` of `A.T @ x == b`, without conjugation."""


class Solver(Protocol):
    """A linear solver. It sees plain values only, and tapekit supplies the derivatives.

    Its `setup(matrix)` returns an object with `solve(b)` and `solve_transposed(b)`.

    >>> import tapekit as tk
    >>> from types import SimpleNamespace
    >>> class Diagonal:
    ...     def setup(self, matrix):
    ...         def solve(b):
    ...             return b / matrix.diagonal()
    ...         return SimpleNamespace(solve=solve, solve_transposed=solve)
    >>> from tapekit.scipy import sparse
    >>> A = sparse.diags_array([2.0, 4.0], format="csr")
    >>> sparse.linalg.spsolve(A, tk.array([1.0, 1.0]), solver=Diagonal())
    Array([0.5 , 0.25])
    """

    def setup(self, matrix: Any) -> Prepared:
        """A new object for a SciPy CSR array. It serves all sweeps until the matrix changes."""


class Method(NamedTuple):
    """Which factorisation a supernodal library is asked for."""

    is_symmetric: bool
    is_definite: bool = False
    matches: bool = False
    """Whether large entries are first brought to the diagonal."""


def check_solver(solver: Any) -> None:
    if solver is not None and (isinstance(solver, type) or not hasattr(solver, "setup")):
        raise InputError(
            f"solver= takes an object with a method setup(matrix), and got {solver!r}. "
            f"Pass tapekit.solvers.Direct(), tapekit.solvers.AMG(), or an instance of your own."
        )

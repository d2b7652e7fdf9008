"""SciPy's Krylov methods, each recorded as one solve."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
from pyadjoint import annotate_tape, stop_annotating
from scipy.sparse import linalg

from tapekit.arrays.buffers import MetTapedValue
from tapekit.arrays.functions.arithmetic import stop_gradient
from tapekit.arrays.lifting import lift
from tapekit.arrays.sparse import SparseMatrix, solving
from tapekit.arrays.sparse.entries import of_scipy
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.sparse_sharing import shared
from tapekit.scipy._plain import has_taped, standing_for
from tapekit.scipy.sparse._operators import aslinearoperator, product
from tapekit.solvers.krylov import Krylov
from tapekit.tape.mishaps import causes


def iterative(method: Callable[..., Any]) -> Callable[..., Any]:
    def solve(A: Any, b: Any, x0: Any = None, *, M: Any = None, **options: Any) -> Any:
        name = method.__name__
        if options.pop("callback", None) is not None:
            raise UnsupportedError(f"{name} is recorded as one solve: drop the callback.")
        if options.pop("shift", 0):
            raise UnsupportedError(f"{name} cannot record shift=. Subtract it from the matrix.")
        if has_taped(tuple(options.values())):
            raise UnsupportedError(f"The tolerances of {name} cannot be taped. Pass their .value.")
        if options.get("rtol") == 0 and not options.get("atol"):
            raise InputError(f"A recorded {name} needs an rtol or an atol above 0.")
        b = _vector(b)
        if isinstance(x0, str):
            options["x0"], x0 = x0, None
        guess = None if x0 is None else _vector(stop_gradient(x0))
        if guess is not None and guess.shape != b.shape:
            raise InputError(f"x0 has shape {guess.shape}, and b has shape {b.shape}.")
        krylov = _settings(method, options, M)
        if _is_operator(A):
            from tapekit.scipy.sparse import _matrix_free

            return _matrix_free.iterate(aslinearoperator(A), b, guess, krylov), 0
        return solving.iterate(part_of(A).entries, b, guess, krylov), 0

    either = standing_for(method)(solve)

    @wraps(either)
    def watching(A: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        """Only a product tells whether an operator closes over taped values."""
        if not (annotate_tape() and _is_operator(A)) or has_taped((b, args, kwargs.get("x0"))):
            return either(A, b, *args, **kwargs)
        try:
            return either(_Watched(aslinearoperator(A)), b, *args, **kwargs)
        except MetTapedValue:
            pass
        except Exception as error:
            # A product may also have tried to write taped values into its plain argument's copy.
            if not any(isinstance(e, UnsupportedError) for e in causes(error)):
                raise
        return solve(A, b, *args, **kwargs)

    return watching


def _is_operator(A: Any) -> bool:
    return not (is_sparse(A) or has_taped(A)) and hasattr(A, "matvec")


class _Watched(linalg.LinearOperator):
    """It ends SciPy's iteration at the first product that is taped."""

    def __init__(self, operator: Any) -> None:
        super().__init__(operator.dtype, operator.shape)
        self.operator = operator

    def _matvec(self, x: Value, adjoint: bool = False) -> Value:
        if has_taped(y := product(self.operator, x, adjoint)):
            raise MetTapedValue
        return y

    def _rmatvec(self, x: Value) -> Value:
        return self._matvec(x, True)


def _vector(values: Any) -> Any:
    vector = lift(values)
    if vector.ndim != 1 and vector.shape[1:] != (1,):
        raise InputError(f"A Krylov method takes one vector, and got shape {vector.shape}.")
    return vector if vector.ndim == 1 else np.ravel(vector)


def _settings(method: Callable[..., Any], options: dict[str, Any], M: Any) -> Krylov:
    """Equal calls give the same object, so that the steps of a loop share one set-up."""
    if is_sparse(M):  # The solution does not depend on it.
        M = of_scipy(M.value if isinstance(M, SparseMatrix) else M)
        apply = M.pattern.matrix(M.data)
    else:
        apply = M
    given = {} if M is None else {"M": _Unrecorded(apply, M)}
    key = Krylov, method, repr(options), id(M)
    return shared(key, lambda: Krylov(method, options | given))


def _unrecorded(function: Callable[[Value], Any], x: Value) -> Value:
    with stop_annotating():
        return np.array(function(x))  # SciPy writes into it.


class _Unrecorded(linalg.LinearOperator):
    """A preconditioner, which may close over taped values. Holding `source` keeps its id taken."""

    def __init__(self, matrix: Any, source: Any) -> None:
        with stop_annotating():
            is_dense = has_taped(matrix) or isinstance(matrix, np.ndarray)
            operator = aslinearoperator(np.asarray(matrix) if is_dense else matrix)
        self.operator, self.source = operator, source
        self._rmatvec = partial(_unrecorded, operator.rmatvec)
        super().__init__(operator.dtype, operator.shape)

    def _matvec(self, x: Value) -> Value:
        return _unrecorded(self.operator.matvec, x)

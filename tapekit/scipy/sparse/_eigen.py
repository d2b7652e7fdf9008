"""`eigsh`, for taped matrices."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from scipy.sparse import linalg

from tapekit.arrays.functions.linalg.spectra import eigenpairs, steady
from tapekit.arrays.recording import record
from tapekit.arrays.sparse.operands import part_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.discrete import Query
from tapekit.scipy._plain import has_taped, standing_for
from tapekit.solvers.eigen import Choice, SparsePencil


@standing_for(linalg.eigsh)
def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: Any = None,
    which: str = "LM",
    v0: Any = None,
    ncv: Any = None,
    maxiter: Any = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    mode: str = "normal",
    rng: Any = None,
) -> Any:
    """It always starts from the same vector and runs to full accuracy, whatever `v0` and `tol`."""
    _refuse_unsupported([A, M, Minv, OPinv], sigma, mode)
    matrices = [part_of(matrix).entries for matrix in (A, M) if matrix is not None]
    shapes = [entries.shape for entries in matrices]
    size, k = shapes[0][0], operator.index(k)
    if set(shapes) != {(size, size)}:
        raise InputError(f"eigsh needs square matrices of one size, and got the shapes {shapes}.")
    if not 0 < k < size:
        raise InputError(f"k must be from 1 to {size - 1}. For all, use tapekit.scipy.linalg.eigh.")
    if which not in ("LM", "SM", "LA", "SA", "BE"):
        raise InputError(f"which is one of LM, SM, LA, SA and BE, and not {which!r}.")
    choice = Choice(k, which, None if sigma is None else float(sigma))
    pencil = SparsePencil([entries.pattern for entries in matrices], choice, ncv, maxiter)
    stored = [entries.data for entries in matrices]
    spectrum, values, vectors = eigenpairs(pencil, stored, return_eigenvectors)
    chosen = record(Query(choice.positions, "chosen"), spectrum)
    values = values[chosen]
    if return_eigenvectors:
        return values, steady(vectors[:, chosen])
    if sigma is None and which[1] == "M":  # Without vectors, ARPACK gives the best one last.
        values = values[np.argsort(np.abs(values), kind="stable")]
    return values[::-1] if sigma is None and which[0] == "S" else values


def _refuse_unsupported(operators: list[Any], sigma: Any, mode: str) -> None:
    is_opaque = any(isinstance(given, linalg.LinearOperator) for given in operators)
    if is_opaque or any(inverse is not None for inverse in operators[2:]):
        raise UnsupportedError(
            "eigsh cannot record Minv=, OPinv= or a LinearOperator, which hold for one point only. "
            "Pass matrices, and sigma= for shift and invert."
        )
    if has_taped(sigma):
        raise UnsupportedError("sigma only says where to look, and stays fixed. Pass sigma.value.")
    if mode != "normal":
        raise UnsupportedError(
            f"eigsh cannot record mode={mode!r}. For buckling, swap A and M, ask for the largest "
            f"eigenvalues, and take their reciprocals."
        )

"""`eigsh` and `eigs`, for taped matrices."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import linalg

from tapekit.arrays.functions.linalg.general_spectra import pairs_of
from tapekit.arrays.functions.linalg.spectra import eigenpairs, with_recorded_signs
from tapekit.arrays.recording import record
from tapekit.arrays.sparse import matrix_of
from tapekit.arrays.sparse.operands import part_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Query
from tapekit.ops.general_eigen import GeneralEigenpairs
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
        return values, with_recorded_signs(vectors[:, chosen])
    if sigma is None and which[1] == "M":  # Without vectors, ARPACK gives the best one last.
        values = values[np.argsort(np.abs(values), kind="stable")]
    return values[::-1] if sigma is None and which[0] == "S" else values


# fmt: off
@standing_for(linalg.eigs)
def eigs(A: Any, k: int = 6, M: Any = None, sigma: Any = None, which: str = "LM", v0: Any = None,
         ncv: Any = None, maxiter: Any = None, tol: float = 0, return_eigenvectors: bool = True,
         Minv: Any = None, OPinv: Any = None, OPpart: Any = None, rng: Any = None) -> Any:
    # fmt: on
    """As `eigsh`, it starts from a fixed vector and runs to full accuracy."""
    _refuse_unsupported([A, M, Minv, OPinv], sigma, "normal")
    parts = [part_of(matrix) for matrix in (A, M) if matrix is not None]
    if not 0 < k < (size := parts[0].entries.shape[0]) - 1:
        raise InputError(f"k must be from 1 to {size - 2}. For all, use tapekit.scipy.linalg.eig.")
    patterns, stored = zip(*((part.entries.pattern, part.entries.data) for part in parts))
    options = {"k": k, "sigma": sigma, "which": which, "ncv": ncv, "maxiter": maxiter}
    options["OPpart"] = OPpart
    spectrum = record(Query(partial(_arnoldi, patterns, options), "eigs"), *stored)
    found = pairs_of(GeneralEigenpairs(patterns), spectrum, [*stored], return_eigenvectors)
    if not return_eigenvectors:
        return found[0]
    values, vectors = found
    if M is None:
        return values, vectors
    weighted = np.conjugate(vectors) * (matrix_of(*parts[1]) @ vectors)
    return values, vectors / np.sqrt(np.abs(np.sum(weighted, 0)))


def _arnoldi(patterns: Any, options: dict[str, Any], *stored: Value) -> Value:
    dtype = np.result_type(float, *stored)
    a, *mass = (p.matrix(data.astype(dtype)).copy() for p, data in zip(patterns, stored))
    start = np.random.default_rng(0).uniform(-0.5, 1.0, a.shape[0]).astype(dtype)
    return np.vstack(linalg.eigs(a, M=mass[0] if mass else None, v0=start, **options))


def _refuse_unsupported(operators: list[Any], sigma: Any, mode: str) -> None:
    is_opaque = any(isinstance(given, linalg.LinearOperator) for given in operators)
    if is_opaque or any(inverse is not None for inverse in operators[2:]):
        raise UnsupportedError(
            "Minv=, OPinv= and a LinearOperator cannot be recorded: they hold for one point only. "
            "Pass matrices, and sigma= for shift and invert."
        )
    if has_taped(sigma):
        raise UnsupportedError("sigma only says where to look, and stays fixed. Pass sigma.value.")
    if mode != "normal":
        raise UnsupportedError(
            f"eigsh cannot record mode={mode!r}. For buckling, swap A and M, ask for the largest "
            f"eigenvalues, and take their reciprocals."
        )

"""`scipy.linalg` for taped values. Nothing is overwritten, and NaN passes through unchecked."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import scipy.linalg as _scipy

from tapekit.arrays.functions.linalg import factors, operands, solves, spectra
from tapekit.arrays.functions.linalg.general_spectra import general_eigenpairs, real_if_found_so
from tapekit.arrays.functions.linalg.operands import square
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of, record
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.matrix_functions import MatrixFunction
from tapekit.scipy import _dense_solves
from tapekit.scipy._mirror import Mirror
from tapekit.scipy._structured import block_diag, circulant, hankel, toeplitz  # noqa: F401

_taped = Mirror(_scipy, globals()).taped

solve, inv = _taped(_dense_solves.solve), _taped(_dense_solves.inv)
solve_triangular = _taped(_dense_solves.solve_triangular)
solve_banded = _taped(_dense_solves.solve_banded)
solveh_banded = _taped(_dense_solves.solveh_banded)
lu_factor, lu_solve = _taped(_dense_solves.lu_factor), _taped(_dense_solves.lu_solve)
cho_factor, cho_solve = _taped(_dense_solves.cho_factor), _taped(_dense_solves.cho_solve)


@_taped
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return factors.cholesky(np.atleast_2d(lift(a)), upper=not lower)


# fmt: off
@_taped
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return solves.det(np.atleast_2d(lift(a)))


@_taped
def eigh(a: Any, b: Any = None, *, lower: bool = True, eigvals_only: bool = False,
         overwrite_a: bool = False, overwrite_b: bool = False, type: int = 1,
         check_finite: bool = True, subset_by_index: Any = None, subset_by_value: Any = None,
         driver: Any = None) -> Any:
    if type != 1 and b is not None:
        raise UnsupportedError("eigh records type=1 only. For type=2, pass b @ a @ b and b.")
    if subset_by_index is not None and subset_by_value is not None:
        raise InputError("Either index or value subset can be requested.")
    solver = partial(_scipy.eigh, lower=lower, check_finite=check_finite, driver=driver)
    found = spectra.dense_eigenpairs(solver, [a] if b is None else [a, b], lower, not eigvals_only)
    values = found if eigvals_only else found[0]
    chosen: Any = slice(None)
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if not 0 <= first <= last < values.shape[-1]:
            raise InputError(f"There are no eigenvalues {first} to {last} of {values.shape[-1]}.")
        chosen = slice(first, last + 1)
    if subset_by_value is not None:
        _dense_solves.one_matrix(square(a), "eigh with subset_by_value")
        chosen = (values > subset_by_value[0]) & (values <= subset_by_value[1])
    return values[..., chosen] if eigvals_only else (values[..., chosen], found[1][..., chosen])


@_taped
def eigvalsh(a: Any, b: Any = None, *, lower: bool = True, overwrite_a: bool = False,
             overwrite_b: bool = False, type: int = 1, check_finite: bool = True,
             subset_by_index: Any = None, subset_by_value: Any = None, driver: Any = None) -> Any:
    return eigh(a, b, lower=lower, eigvals_only=True, type=type, check_finite=check_finite,
                subset_by_index=subset_by_index, subset_by_value=subset_by_value, driver=driver)


@_taped
def eig(a: Any, b: Any = None, left: bool = False, right: bool = True, overwrite_a: bool = False,
        overwrite_b: bool = False, check_finite: bool = True,
        homogeneous_eigvals: bool = False) -> Any:
    if left or homogeneous_eigvals:
        raise UnsupportedError(
            "eig is recorded without left= and homogeneous_eigvals=. The left eigenvectors are "
            "those of a.conj().T, for the conjugate eigenvalues."
        )
    given = [a] if b is None else [a, b]
    values, vectors = general_eigenpairs(_scipy.eig, given, None if right else _scipy.eigvals)
    return (values, real_if_found_so(vectors, values, given)) if right else values


@_taped
def eigvals(a: Any, b: Any = None, overwrite_a: bool = False, check_finite: bool = True,
            homogeneous_eigvals: bool = False) -> Any:
    return eig(a, b, right=False, homogeneous_eigvals=homogeneous_eigvals)


@_taped
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False,
        check_finite: bool = True, lapack_driver: str = "gesdd") -> Any:
    return spectra.svd(a, full_matrices, compute_uv)


@_taped
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return spectra.svdvals(a)


@_taped
def qr(a: Any, overwrite_a: bool = False, lwork: Any = None, mode: str = "full",
       pivoting: bool = False, check_finite: bool = True) -> Any:
    if pivoting:
        raise UnsupportedError("qr cannot be recorded with pivoting. Leave it out.")
    modes = {"economic": "reduced", "full": "complete", "r": "complete"}
    found = factors.qr(a, modes.get(mode, mode))
    return found[1:] if mode == "r" else tuple(found)


@_taped
def lstsq(a: Any, b: Any, cond: Any = None, overwrite_a: bool = False, overwrite_b: bool = False,
          check_finite: bool = True, lapack_driver: Any = None) -> Any:
    x, residues, rank, s = factors.lstsq(a, b, -1 if cond is None else cond)
    return x, residues[0] if x.ndim == 1 and residues.size else residues, rank, s


@_taped
def pinv(a: Any, *, rtol: Any = None, return_rank: bool = False, check_finite: bool = True) -> Any:
    inverse = factors.pinv(a, rtol=rtol)
    return (inverse, min(inverse.shape[-2:])) if return_rank else inverse


@_taped
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False,
         check_finite: bool = True) -> Any:
    a = lift(a)
    if a.ndim == 1 and ord in (None, 2) and axis is None and not keepdims:
        # Unlike NumPy, SciPy scales a vector whose squares would leave the range of doubles.
        exponent = np.frexp(np.max(np.abs(data_of(a)), initial=0))[1]
        if abs(exponent) > 400:
            return np.linalg.norm(a * 2.0**-exponent) * 2.0**exponent
    return np.linalg.norm(a, ord, axis, keepdims)
# fmt: on


def _register_matrix_function(name: str) -> None:
    def of_matrix(A: Any) -> Any:
        a = square(np.atleast_2d(lift(A)))
        op = MatrixFunction(getattr(_scipy, name), a.shape, operands.is_complex(a))
        return record(op, a) if a.size else np.copy(a)

    _taped(of_matrix, name)


for _name in ("expm", "logm", "sqrtm"):
    _register_matrix_function(_name)

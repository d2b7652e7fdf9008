"""Cholesky and QR factors, and least squares."""

from __future__ import annotations

from collections import namedtuple
from typing import Any

import numpy as np

from tapekit.arrays.array import is_live
from tapekit.arrays.functions.linalg import operands
from tapekit.arrays.functions.linalg.operands import adjoint, matrices
from tapekit.arrays.functions.linalg.solves import solve
from tapekit.arrays.functions.support import conjugated, in_doubles
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, SolveError, UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Query
from tapekit.ops.factorisations import Cholesky

QRResult = namedtuple("QRResult", "Q R")
_EPSILON = np.finfo(float).eps


def lower_factor(hermitian: Any) -> Any:
    return record(Cholesky(hermitian.shape, operands.is_complex(hermitian)), hermitian)


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    factor = lower_factor(operands.hermitian(operands.square(a), not upper))
    return adjoint(factor) if upper else factor


def _rough_r(a: Value, cutoff: Value, scaled: bool) -> Value:
    """LAPACK's R, if no singular value is below `cutoff` times the largest."""
    r = np.linalg.qr(a, "r")
    lengths = np.linalg.norm(r, axis=-2, keepdims=True) if scaled else 1.0
    s = np.linalg.svdvals(r / np.where(lengths, lengths, 1.0))
    if np.any(s[..., -1] <= cutoff * s[..., 0]):
        raise SolveError(
            "This matrix does not have full rank, so the result jumps at the smallest change and "
            "has no derivative. Regularise it, or leave out the dependent columns."
        )
    return r


def _tall_qr(a: Any, cutoff: Any, scaled: bool = False) -> tuple[Any, Any]:
    """The QR factors of a tall matrix, with all their derivatives.

    LAPACK's R₀ is taken as a constant. The factors of `a R₀⁻¹` are then so well conditioned that a
    taped Cholesky factorisation gives them.
    """
    rough = record(Query(_rough_r, "qr", cutoff=cutoff, scaled=scaled), a)
    near_q = _divided(a, rough)
    rest = adjoint(cholesky(adjoint(near_q) @ near_q))
    return _divided(near_q, rest), rest @ rough


def _divided(a: Any, by: Any) -> Any:
    return np.matrix_transpose(solve(by.mT, a.mT))


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    a = matrices(a)
    m, n = a.shape[-2:]
    if not a.size:
        return operands.of_empty(np.linalg.qr, a, mode=mode)
    if mode not in ("reduced", "r") and not (mode == "complete" and m <= n):
        raise UnsupportedError(
            f"qr cannot be recorded in the mode {mode!r}, whose extra columns are arbitrary. Use "
            f"NumPy's mode 'reduced', or SciPy's 'economic'."
        )
    q, r = _tall_qr(a[..., :m], max(m, n) * _EPSILON, scaled=True)
    if n > m:
        r = np.concatenate([r, adjoint(q) @ a[..., m:]], -1)
    return r if mode == "r" else QRResult(q, r)


def _least_squares(a: Any, b: Any, cutoff: Any) -> Any:
    """`pinv(a) @ b`, or `pinv(a)` if `b` is None."""
    if a.shape[-2] >= a.shape[-1]:
        q, r = _tall_qr(a, cutoff)
        return solve(r, adjoint(q) if b is None else adjoint(q) @ b)
    q, r = _tall_qr(adjoint(a), cutoff)
    return adjoint(solve(r, adjoint(q))) if b is None else q @ solve(adjoint(r), b)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Any:
    a = matrices(a)
    if not a.size:
        return operands.of_empty(np.linalg.pinv, a)
    if rcond is None:
        rcond = max(a.shape[-2:]) * _EPSILON if rtol is None else rtol
    return _least_squares(operands.hermitian(a, True) if hermitian else a, None, np.array(rcond))


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = matrices(a), in_doubles(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise InputError(f"lstsq cannot fit a matrix of {a.shape} to data of {b.shape}.")
    if not b.size:
        return operands.of_empty(np.linalg.lstsq, a, b, rcond=rcond)
    m, n = a.shape
    cutoff = max(m, n) * _EPSILON if rcond is None else rcond if rcond >= 0 else _EPSILON
    s = np.linalg.svdvals(a)
    if is_live(a) and a.size:
        x, rank = _least_squares(a, b, cutoff), min(m, n)
    else:  # A constant matrix may have any rank.
        x, rank = np.linalg.pinv(a, cutoff) @ b, int(np.sum(s > cutoff * s[:1]))
    if rank < n or m <= n:
        return x, np.empty(0), rank, s
    misfit = np.reshape(b - a @ x, (m, -1))
    return x, np.sum(np.real(misfit * conjugated(misfit)), 0), rank, s

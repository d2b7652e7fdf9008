"""Determinants and inverses, of one matrix or of a stack of them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.op import OUTPUT
from tapekit.ir.types import Mask, Shape, Value
from tapekit.ops.arithmetic import Derived
from tapekit.ops.matrices import OfMatrices, dagger, inverse
from tapekit.ops.symbolic import Symbol, formula

_WELL_CONDITIONED = 1e4


class Inverse(OfMatrices):
    name = "inv"
    complaint = "Singular matrix"

    def apply(self, *xs: Value) -> Value:
        return inverse(xs[0], self.complaint)

    def reads(self, active: Mask) -> Iterable[int]:
        return (OUTPUT,)

    @formula
    def jvp(self, ts: list[Symbol], y: Symbol, xs: list[Symbol]) -> Any:
        return -y @ ts[0] @ y


class _OfLogDeterminant(Inverse):
    complaint = "The log of the determinant has no derivative at a singular matrix."


class _OfDeterminant(Inverse):
    complaint = "A determinant has only two derivatives at a matrix that is singular, or nearly so."

    def apply(self, *xs: Value) -> Value:
        result = super().apply(*xs)
        if np.any(_norm(xs[0]) * _norm(result) > 10 * _WELL_CONDITIONED):
            raise SolveError(self.complaint)
        return result


def inverted(a: Symbol, kind: type[Inverse] = Inverse) -> Symbol:
    return a.through(kind(a.shape, a.dtype.kind == "c"), a.shape)


def _inner(a: Value, b: Value) -> Value:
    return np.einsum("...ij,...ij->...", a, b)


def _norm(a: Value) -> Value:
    return np.sqrt(_inner(a.conj(), a).real)


def _products_of_others(factors: Value) -> Value:
    """Along the last axis, without a division."""
    ones = np.ones_like(factors[..., :1])
    before = np.cumprod(np.concatenate([ones, factors[..., :-1]], -1), -1)
    after = np.cumprod(np.concatenate([ones, factors[..., :0:-1]], -1), -1)
    return before * after[..., ::-1]


class Determinant(OfMatrices):
    """A polynomial, so it has derivatives at singular matrices too. There they take an SVD."""

    name = "det"

    def apply(self, *xs: Value) -> Value:
        return np.linalg.det(xs[0])

    def reads(self, active: Mask) -> Iterable[int]:
        return 0, OUTPUT

    @formula
    def jvp(self, ts: list[Symbol], y: Symbol, xs: list[Symbol]) -> Any:
        cofactors = xs[0].through(_Cofactors(), xs[0].shape, None, y)
        return (ts[0] * cofactors).sum(-2, -1).reshape(y.shape)


class _Cofactors(Derived):
    """The cofactors of a matrix. Its second operand is the determinant."""

    def apply(self, *xs: Value) -> Value:
        a, y = xs
        if np.all(y != 0):
            cofactors = y[..., None, None] * inverse(a).mT
            if np.isfinite(cofactors).all() or not np.isfinite(a).all():
                return cofactors
        u, s, vh = np.linalg.svd(a)
        phase = np.linalg.det(u @ vh)[..., None, None]
        return phase * ((u * _products_of_others(s)[..., None, :]) @ vh).conj()

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return ts[0] and emit(_CofactorTangent(y.shape[:-2]), y.spec, ts[0], *xs)


class _CofactorTangent(Derived):
    is_composite, passes_marks = True, False

    def __init__(self, stack: Shape) -> None:
        self.stack = stack

    def apply(self, *xs: Value) -> Value:
        t, a, y = xs
        if np.all(y != 0):
            b = inverse(a).mT
            if not np.any(_norm(a) * _norm(b) > _WELL_CONDITIONED):
                return _regular_tangent(t, b, y[..., None, None], _inner(b, t)[..., None, None])
        u, s, vh = np.linalg.svd(a)
        eye, turned = np.eye(s.shape[-1]), dagger(u) @ t @ dagger(vh)
        without_two = _products_of_others(np.where(eye, 1.0, s[..., None, :])) * (1 - eye)
        bend = eye * (without_two @ turned.diagonal(0, -2, -1)[..., None]) - without_two * turned.mT
        return np.linalg.det(u @ vh)[..., None, None] * (u.conj() @ bend @ vh.conj())

    @formula
    def expanded(self, t: Symbol, a: Symbol, y: Symbol) -> Any:
        b = inverted(a, _OfDeterminant).mT
        return _regular_tangent(t, b, y.reshape((*y.shape, 1, 1)), (t * b).sum(-2, -1))


def _regular_tangent(t: Value, b: Value, determinant: Value, trace: Value) -> Value:
    """That of the cofactors, from the inverse's transpose `b`, and the sum of `b * t`."""
    return (trace * b - b @ t.mT @ b) * determinant


class LogDeterminant(OfMatrices):
    """Along a new last axis: the log of its size, and its sign, or its angle if it is complex."""

    name = "slogdet"

    def apply(self, *xs: Value) -> Value:
        sign, size = np.linalg.slogdet(xs[0])
        return np.stack([size, np.angle(sign) if self.is_complex else sign], -1)

    def reads(self, active: Mask) -> Iterable[int]:
        return (0,)

    @formula
    def jvp(self, ts: list[Symbol], y: Symbol, xs: list[Symbol]) -> Any:
        change = (ts[0] * inverted(xs[0], _OfLogDeterminant).mT).sum(-2, -1)
        parts = np.array([1, -1j] if self.is_complex else [1.0, 0.0])
        return (change.reshape((*y.shape[:-1], 1)) * parts).real

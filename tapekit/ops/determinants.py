"""Determinants and inverses, of one matrix or of a stack of them."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tapekit.ops.base import OUTPUT, Active, Value, Values
from tapekit.ops.matrices import OfMatrices, dagger, inverse

_WELL_CONDITIONED = 1e4


class Inverse(OfMatrices):
    name = "inv"

    def apply(self, *xs: Value) -> Value:
        return inverse(xs[0])

    def reads(self, active: Active) -> Iterable[int]:
        return (OUTPUT,)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        return -y @ ts[0] @ y

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return (-y.mT @ g @ y.mT,)

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        pulled = y.mT @ g @ y.mT
        return ((ts[0] @ y).mT @ pulled + pulled @ (y @ ts[0]).mT,)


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

    def reads(self, active: Active) -> Iterable[int]:
        return 0, OUTPUT

    def _cofactors(self, a: Value, y: Value) -> Value:
        if np.all(y != 0):
            cofactors = y[..., None, None] * inverse(a).mT
            if np.isfinite(cofactors).all() or not np.isfinite(a).all():
                return cofactors
        u, s, vh = np.linalg.svd(a)
        phase = np.linalg.det(u @ vh)[..., None, None]
        return phase * ((u * _products_of_others(s)[..., None, :]) @ vh).conj()

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        return _inner(self._cofactors(xs[0], y), ts[0])

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return (g[..., None, None] * self._cofactors(xs[0], y),)

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        (a,), (t,) = xs, ts
        if np.all(y != 0):
            b = inverse(a).mT
            if not np.any(_norm(a) * _norm(b) > _WELL_CONDITIONED):
                bend = _inner(b, t)[..., None, None] * b - b @ t.mT @ b
                return ((g * y)[..., None, None] * bend,)
        u, s, vh = np.linalg.svd(a)
        eye, turned = np.eye(s.shape[-1]), dagger(u) @ t @ dagger(vh)
        without_two = _products_of_others(np.where(eye, 1.0, s[..., None, :])) * (1 - eye)
        bend = eye * (without_two @ turned.diagonal(0, -2, -1)[..., None]) - without_two * turned.mT
        return ((g * np.linalg.det(u @ vh))[..., None, None] * (u.conj() @ bend @ vh.conj()),)


class LogDeterminant(OfMatrices):
    """Along a new last axis: the log of its size, and its sign, or its angle if it is complex."""

    name = "slogdet"

    def apply(self, *xs: Value) -> Value:
        sign, size = np.linalg.slogdet(xs[0])
        return np.stack([size, np.angle(sign) if self.is_complex else sign], -1)

    def reads(self, active: Active) -> Iterable[int]:
        return (0,)

    def _slope(self, a: Value) -> Value:
        return inverse(a, "The log of the determinant has no derivative at a singular matrix.").mT

    def _weight(self, g: Value) -> Value:
        return (g[..., 0] - 1j * g[..., 1] if self.is_complex else g[..., 0])[..., None, None]

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        change = _inner(self._slope(xs[0]), ts[0])
        return np.stack([change.real, change.imag], -1)

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        return (self._weight(g) * self._slope(xs[0]),)

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        slope = self._slope(xs[0])
        return (-self._weight(g) * (slope @ ts[0].mT @ slope),)

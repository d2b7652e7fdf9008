"""Derivatives of eigenvalues and eigenvectors, dense or sparse, also where eigenvalues repeat.

A cluster is treated as one invariant subspace: `A V = M V Λ` with a block diagonal Λ. That is
smooth, and so is any function that does not care for the order of a cluster's eigenvalues or for
the basis of its vectors. The adjoint shows whether a function is such a one, and raises if not.
Close eigenvalues join a cluster where the adjoint shows that their basis does not matter: apart,
their terms would cancel, and leave a Hessian the rounding error over the square of their gap.

That holds to second order. Beyond it, `simple_eigen` serves the eigenvalues that stand alone.

Both operations take the spectrum and then the matrices. Their formulas pair by `Re tr(Gᴴ T)`, so
adjoints are conjugated on the way in and out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Value, Values
from tapekit.ops import kinks
from tapekit.ops.base import total
from tapekit.ops.clusters import Clusters, Overlaps, clusters_of, is_blurred, is_close, joined
from tapekit.ops.matrices import column_products, dagger
from tapekit.ops.opaque import Opaque
from tapekit.ops.pencils import Pencil, unpack
from tapekit.ops.simple_eigen import eigenpairs
from tapekit.ops.symbolic import Symbol, formula

_TOLERANCE, _NEGLIGIBLE = 1e-7, 1e-12
_VERY_CLOSE, _CLOSE = 1e-8, 1e-4
"""The relative gaps below which rounding takes half the digits of a gradient, and of a Hessian."""
_SYMMETRIC_FUNCTIONS = (
    "Only functions that treat all of them alike have a derivative there, such as their sum. Use "
    "the whole cluster, or break the symmetry that causes it."
)
_PROJECTORS = (
    "Its vectors are then any basis of their space, and only functions of that space have a "
    "derivative, such as V @ V.T of the whole cluster. For a function of a matrix, use expm, logm "
    "or sqrtm of tapekit.scipy.linalg."
)
_BLURRED = (
    "Rounding leaves no digits of this Hessian: two of the {} are close to {:.9g}, and their "
    "vectors enter almost alike. For a function of a matrix, use expm, logm or sqrtm of "
    "tapekit.scipy.linalg."
)
_BESIDE_VECTORS = (
    "The Hessian of a nonlinear function of them cannot be found while the same call's vectors "
    "are used too. Take the values from a call of their own, without vectors."
)


def _each_column(x: Value) -> Value:
    return x[..., None, :]


class _Point:
    """An eigenproblem at one point, and its derivative along the tangents `ts` of its matrices."""

    def __init__(self, pencil: Pencil, xs: Values, ts: Values = (None, None, None)) -> None:
        count = len(pencil.shapes)
        self.pencil, self.spectrum, self.matrices = pencil, xs[0], xs[1 : 1 + count]
        self.ts = (*ts[1 : 1 + count], None)
        self.values, self.vectors = unpack(xs[0])
        self.clusters = list(clusters_of(np.diff(self.values) == 0))
        self.together = _each_column(self.values) == self.values[..., None]
        """Which pairs of eigenvalues are in one cluster."""
        self.is_widened = False

    def widened(self, closeness: float, *overlaps: Overlaps) -> _Point:
        """With close eigenvalues in the clusters too, if they leave `overlaps` Hermitian."""
        other = copy(self)
        other.together, other.is_widened = joined(self.values, closeness, overlaps), True
        return other

    def overlaps(self, *pairs: tuple[Value, Value]) -> Overlaps:
        """The sum of `leftᴴ right` over the pairs. A right of None is zero."""
        given = [(left, right) for left, right in pairs if right is not None]
        lengths = [[np.linalg.norm(x, axis=-2) for x in pair] for pair in given]
        return Overlaps(
            sum(dagger(left) @ right for left, right in given),
            sum(left[..., None] * _each_column(right) for left, right in lengths),
        )

    def mass(self, columns: Value) -> Value:
        if len(self.matrices) == 1:
            return columns
        return self.pencil.times(1, self.matrices[1], columns)

    def changed(self, position: int, columns: Value) -> Value:
        """A tangent of A or M times `columns`, which may be the number zero."""
        t = self.ts[position]
        return 0.0 if t is None else self.pencil.times(position, t, columns)

    def residual(self, columns: Value) -> Value:
        return self.changed(0, columns) - self.changed(1, columns) * _each_column(self.values)

    def resolve(self, loads: Value) -> Value:
        """Close eigenvalues are dealt with here, since their terms drown the others."""
        pencil, values, vectors = self.pencil, self.values, self.vectors
        if not self.is_widened and (pencil.resolves_by_gaps or not is_close(values, _CLOSE)):
            return pencil.resolve(self.spectrum, self.matrices, loads)
        gaps, largest = _each_column(values) - values[..., None], abs(values).max(-1)
        near = self.together | (abs(gaps) <= _CLOSE * largest[..., None, None])
        own = dagger(vectors) @ loads * near
        rest = pencil.resolve(self.spectrum, self.matrices, loads - self.mass(vectors @ own))
        stray = dagger(vectors) @ self.mass(rest) * near
        return rest + vectors @ (own / np.where(self.together, np.inf, gaps) - stray)

    def blocks(self, left: Value, right: Value) -> Value:
        """`leftᴴ right` within each cluster."""
        return (dagger(left) @ right) * self.together

    @cached_property
    def load(self) -> Value:
        return self.residual(self.vectors)

    @cached_property
    def splitting(self) -> Value:
        """The tangent of Λ."""
        return self.blocks(self.vectors, self.load)

    def turning(self, wanted: Value) -> Value:
        """The tangent of the `wanted` vectors, without a turn inside their clusters."""
        change = self.resolve(self.load * _each_column(wanted))
        if self.ts[1] is None:
            return change
        return change - self.vectors @ self.blocks(self.vectors, self.changed(1, self.vectors)) / 2

    def adjoints(self, active: Mask, *terms: tuple[Value, Value, Value]) -> list[Value]:
        """The sums of `of_a @ rightᴴ` and of `of_m @ rightᴴ` over the terms, for the operands."""
        outer = self.pencil.outer
        return [None] + [
            total(outer(i, term[i], term[2]) for term in terms).conj() if active[1 + i] else None
            for i in range(len(self.matrices))
        ]

    def refuse(self, is_wrong: Value, values: Value, remedy: str) -> None:
        if np.any(is_wrong):
            value = np.broadcast_to(values, is_wrong.shape)[is_wrong][0]
            if self.pencil.name == "svd":
                what = f"singular value {abs(value):.6g} is {'repeated' if value else 'zero'}"
            else:
                what = f"eigenvalue {value:.6g} is repeated"
            raise SolveError(f"This derivative does not exist: the {what}. {remedy}")

    def require_alike(self, weights: Value, remedy: str) -> None:
        """Raise unless the eigenvalues of each cluster have one weight."""
        for _, entries, _ in self.clusters:
            own, largest = weights[entries], abs(weights).max(-1, keepdims=True)
            room = _TOLERANCE * abs(own).max(-1, keepdims=True)
            room = room + _NEGLIGIBLE * np.broadcast_to(largest, weights.shape)[entries]
            self.refuse(abs(own - own[..., :1]) > room, self.values[entries], remedy)

    def require_invariant(self, loads: Value, *parts: Value) -> Value:
        """`Vᴴ loads` in blocks. They are Hermitian, unless the basis of a cluster matters.

        `parts` are what `loads` was summed from, which set the size of its rounding errors.
        """
        blocks = self.blocks(self.vectors, loads)
        for _, entries, inside in self.clusters:
            sizes = sum(np.linalg.norm(part, axis=-2) for part in parts or [loads])
            sizes = sizes * np.linalg.norm(self.vectors, axis=-2)
            room = _TOLERANCE * sizes + _NEGLIGIBLE * sizes.max(-1, keepdims=True)
            skew = abs(blocks[inside] - dagger(blocks[inside])).max(-1)
            is_wrong = skew > room[entries].max(-1, keepdims=True)
            self.refuse(is_wrong, self.values[entries], _PROJECTORS)
            is_used = np.any(loads != 0, -2)
            self.refuse(is_used & self.pencil.unseen(self.values), self.values, _PROJECTORS)
        return blocks

    def splits(self) -> Iterator[tuple[Clusters, Value, Value]]:
        """The rates at which each cluster's eigenvalues part, and the basis in which they do."""
        for clusters in self.clusters:
            yield clusters, *np.linalg.eigh(self.splitting[clusters.blocks])


class _OfSpectrum(Opaque):
    has_expansion = True

    def __init__(self, pencil: Pencil, is_complex: bool) -> None:
        self.pencil, self.is_complex = pencil, is_complex
        self.stack = pencil.shapes[0][:-2]

    def _pairs(self, xs: Sequence[Symbol]) -> list[Symbol]:
        return eigenpairs(self.pencil, xs[0], xs[1 : 1 + len(self.pencil.shapes)])

    def reads(self, active: Mask) -> Iterable[int]:
        return range(1 + len(self.pencil.shapes))


class Eigenvalues(_OfSpectrum):
    """A row of them, and a row of zeros whose adjoint says whether the vectors are used too."""

    name = "eigenvalues"

    def apply(self, *xs: Value) -> Value:
        return self._with_zeros(unpack(xs[0])[0])

    @formula
    def expanded(self, *xs: Symbol) -> Any:
        return self._pairs(xs)[0] * np.array([[1.0], [0.0]])

    def _with_zeros(self, values: Value) -> Value:
        return np.stack([values, np.zeros_like(values)], -2)

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        at = _Point(self.pencil, xs, ts)
        if at.clusters:
            kinks.report(self)
        rates = column_products(at.vectors, at.load)
        for clusters, parting, _ in at.splits():
            rates[clusters.entries] = parting
        return self._with_zeros(rates)

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        at, weights = _Point(self.pencil, xs), g[..., 0, :]
        if not weights.any():
            return [None] * len(xs)
        at.require_alike(weights, _SYMMETRIC_FUNCTIONS)
        weighted = at.vectors * _each_column(weights)
        return at.adjoints(active, (weighted, -weighted * _each_column(at.values), at.vectors))

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        at, w = _Point(self.pencil, xs, ts), g
        weights, values, vectors = _each_column(w[..., 0, :]), _each_column(at.values), at.vectors
        turning = at.turning(w[..., 0, :] != 0)
        change = turning * weights
        if h is not None:
            change = change + vectors @ self._weights_change(at, h[..., 0, :], w[..., 1, :])
        of_mass = -change * values - vectors @ at.splitting * weights
        weighted = vectors * weights
        return at.adjoints(
            active, (change, of_mass, vectors), (weighted, -weighted * values, turning)
        )

    def _weights_change(self, at: _Point, h: Value, has_vectors: Value) -> Value:
        """`h` as a matrix. In a cluster it belongs to the basis in which the eigenvalues part."""
        at.require_alike(h * (has_vectors != 0), _BESIDE_VECTORS)
        at.refuse((h != 0) & at.pencil.unseen(at.values), at.values, _SYMMETRIC_FUNCTIONS)
        change = _each_column(h) * np.eye(h.shape[-1], dtype=at.splitting.dtype)
        for clusters, _, basis in at.splits():
            change[clusters.blocks] = basis * _each_column(h[clusters.entries]) @ dagger(basis)
        return change


class Eigenvectors(_OfSpectrum):
    """Its last operand is the result of `Eigenvalues`."""

    name = "eigenvectors"

    def apply(self, *xs: Value) -> Value:
        return np.array(unpack(xs[0])[1])

    @formula
    def expanded(self, *xs: Symbol) -> Any:
        return self._pairs(xs)[1]

    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        at = _Point(self.pencil, xs, ts)
        if at.clusters:
            kinks.report(self)
        return at.turning(np.ones(1, bool))

    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        at, g = _Point(self.pencil, xs), g.conj()
        s = at.require_invariant(g)
        if is_close(at.values, _VERY_CLOSE):
            at = at.widened(_VERY_CLOSE, at.overlaps((at.vectors, g)))
            s = at.blocks(at.vectors, g)
        z = at.resolve(g)
        of_mass = -z * _each_column(at.values) - at.vectors @ s / 2 if any(active[2:-1]) else None
        is_used = np.zeros((*g.shape[:-2], 2, g.shape[-1]))
        is_used[..., 1, :] = 1
        return [*at.adjoints(active, (z, of_mass, at.vectors)), is_used]

    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        exact, g, h = _Point(self.pencil, xs, ts), g.conj(), None if h is None else h.conj()
        z, s = exact.resolve(g), exact.require_invariant(g)
        ty = exact.turning(np.ones(1, bool)) if ty is None else ty
        at, vectors, values = exact, exact.vectors, _each_column(exact.values)
        splitting = exact.splitting
        if is_close(at.values, _CLOSE):
            at = self._widened(exact, g, h, ty)
            z, s = at.resolve(g), at.blocks(vectors, g)
        parts = [at.residual(z), -at.mass(z @ splitting + ty @ s) - at.changed(1, vectors @ s)]
        parts += [] if h is None else [h]
        loads = sum(parts)
        inside = at.blocks(ty, at.mass(z))
        if at.ts[1] is not None:
            inside = inside + at.blocks(vectors, at.changed(1, z))
        dz, ds = at.resolve(loads) - vectors @ inside, exact.require_invariant(loads, *parts)
        if at.is_widened:
            ds = at.blocks(ty, g) + (0.0 if h is None else at.blocks(vectors, h))
        of_mass = -dz * values - z @ splitting - (ty @ s + vectors @ ds) / 2
        terms = (dz, of_mass, vectors), (z, -z * values - vectors @ s / 2, ty)
        return [*at.adjoints(active, *terms), None]

    def _widened(self, at: _Point, g: Value, h: Value, ty: Value) -> _Point:
        overlaps = at.overlaps((at.vectors, g)), at.overlaps((ty, g), (at.vectors, h))
        wide = at.widened(_CLOSE, *overlaps)
        if np.any(lost := is_blurred(at.values, wide.together, overlaps)):
            value = np.broadcast_to(at.values[..., 1:], lost.shape)[lost][0]
            is_svd = self.pencil.name == "svd"
            what = ("singular values", abs(value)) if is_svd else ("eigenvalues", value)
            raise SolveError(_BLURRED.format(*what))
        return wide

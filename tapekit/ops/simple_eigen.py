"""Derivatives of any order of eigenvalues that stand alone, and of their vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.builder import Tangents, Var, emit
from tapekit.ir.types import Mask, Value, Values, make_spec
from tapekit.ops import kinks
from tapekit.ops.arithmetic import Derived, Unary
from tapekit.ops.base import total
from tapekit.ops.multilinear import PRODUCT, Product, form
from tapekit.ops.pencils import Pencil, unpack
from tapekit.ops.symbolic import Symbol, formula

_CLOSE = 1e-4
"""Below this relative gap, rounding takes most digits of a third derivative."""


def eigenpairs(pencil: Pencil, spectrum: Symbol, matrices: Sequence[Symbol]) -> list[Symbol]:
    """A row of the eigenvalues, and their vectors, as functions of the matrices."""
    *stack, rows, count = spectrum.shape
    specs = [
        make_spec((*stack, 1, count), np.dtype(float)),
        make_spec((*stack, rows - 1, count), spectrum.dtype),
    ]
    operands = [x.var for x in (spectrum, *matrices)]
    return list(map(Symbol, operands[0].builder.add_multiple(_Eigenpairs(pencil), specs, operands)))


def _crowded(pencil: Pencil, spectrum: Value) -> Value:
    values = unpack(spectrum)[0]
    gaps = abs(values[..., None] - values[..., None, :])
    sizes = np.maximum(abs(values[..., None]), abs(values[..., None, :]))
    sizes = np.maximum(sizes, 1e-4 * sizes.max((-2, -1), keepdims=True, initial=0))
    return (np.sum(gaps <= _CLOSE * sizes, -1) > 1) | pencil.unseen(values)


class _Action(Product):
    """One of the pencil's matrices times columns. It is Hermitian, and may conjugate its data."""

    def __init__(self, pencil: Pencil, position: int) -> None:
        self.pencil, self.position = pencil, position

    def product(self, xs: Values) -> Value:
        return self.pencil.times(self.position, *xs)

    def transpose(self, position: int, g: Value, xs: Values) -> Value:
        if position:
            return self.product([xs[0], g.conj()]).conj()
        return self.pencil.outer(self.position, g.conj(), xs[1]).conj()


class _Pencil:
    """`A` and `M`, or their tangents, as symbols."""

    def __init__(self, pencil: Pencil, matrices: Sequence[Symbol | None], is_tangent: bool) -> None:
        self.pencil, self.matrices, self.is_tangent = pencil, [*matrices, None], is_tangent

    def times(self, position: int, columns: Symbol) -> Symbol | None:
        matrix = self.matrices[position]
        if matrix is None:
            return None if self.is_tangent else columns
        action, spec = _Action(self.pencil, position), columns.var.spec
        return Symbol(form(action, PRODUCT, spec, matrix.var, columns.var))

    def residual(self, columns: Symbol, values: Symbol) -> Any:
        mass = self.times(1, columns)
        return total([self.times(0, columns), None if mass is None else mass * -values])


def _along(columns: Any, vectors: Any) -> Any:
    """The inner product of each vector with its column."""
    return (columns * vectors.conj()).sum(-2)


class _Eigenpairs(Derived):
    is_multiple = True

    def __init__(self, pencil: Pencil) -> None:
        self.pencil = pencil

    def apply(self, *xs: Value) -> Value:
        values, vectors = unpack(xs[0])
        return values[..., None, :], vectors

    @formula
    def jvp(self, ts: list[Any], y: list[Symbol], xs: list[Symbol]) -> Any:
        (values, vectors), change = y, _Pencil(self.pencil, ts[1:], True)
        if (load := change.residual(vectors, values)) is None:
            return None, None
        turning = load.through(_Resolve(self.pencil, False), load.shape, None, *xs, *y)
        if (mass := change.times(1, vectors)) is not None:
            turning = turning - _along(mass, vectors) * (vectors * 0.5)
        parts = _along(load, vectors).real, turning
        return [part.through(_Alone(self.pencil, False), part.shape, None, xs[0]) for part in parts]


class _Resolve(Derived):
    """`Pencil.resolve` of loads. The spectrum and the matrices follow, and then the eigenpairs."""

    passes_marks = False

    def __init__(self, pencil: Pencil, conjugates: bool) -> None:
        self.pencil, self.conjugates, self.arity = pencil, conjugates, 2 + len(pencil.shapes)

    def apply(self, *xs: Value) -> Value:
        result = self.pencil.resolve(xs[1], xs[2:], xs[0].conj() if self.conjugates else xs[0])
        return result.conj() if self.conjugates else result

    @formula
    def jvp(self, ts: list[Any], y: Any, xs: list[Symbol]) -> Any:
        def conjugated(x: Any) -> Any:
            return x.conj() if self.conjugates and x is not None else x

        x, b, load = conjugated(y), conjugated(xs[0]), conjugated(ts[0])
        (values, vectors), (rates, turning) = xs[-2:], ts[-2:]
        result = None
        if rates is not None:
            at, change = _Pencil(self.pencil, xs[2:-2], False), _Pencil(self.pencil, ts[2:-2], True)
            weighted, swelling = at.times(1, x), change.times(1, x)
            moved = total([at.times(1, turning), change.times(1, vectors)])
            drift = change.residual(x, values) - rates * weighted - moved * _along(b, vectors)
            load = total([load, drift])
            inside = total([_along(weighted, turning), swelling and _along(swelling, vectors)])
            result = -inside * vectors
        if load is not None:
            solved = load.through(_Resolve(self.pencil, False), y.shape, y.dtype, *xs[1:])
            result = total([solved, result])
        return conjugated(result)

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        op = _Resolve(self.pencil, not self.conjugates)
        return [emit(op, g.spec, g, *xs[1:]), *[None] * (len(xs) - 1)]


class _Alone(Unary):
    """Passes on a column for each eigenvalue. A cotangent must be zero for the crowded ones."""

    passes_entries = passes_marks = False

    def __init__(self, pencil: Pencil, is_cotangent: bool) -> None:
        self.pencil, self.is_cotangent = pencil, is_cotangent

    def apply(self, *xs: Value) -> Value:
        crowded = _crowded(self.pencil, xs[1])
        if not self.is_cotangent and crowded.any():
            kinks.report(self)
        elif np.any(is_wrong := crowded & xs[0].any(-2)):
            value = np.broadcast_to(unpack(xs[1])[0], is_wrong.shape)[is_wrong][0]
            raise SolveError(
                f"Derivatives past the second need eigenvalues that stand alone, and {value:.6g} "
                f"is repeated, or nearly so. Break the symmetry that causes it, or for a function "
                f"of a matrix use expm, logm or sqrtm of tapekit.scipy.linalg."
            )
        return xs[0]

    def transposed(self, g: Var, xs: Sequence[Var], linear: Mask) -> Tangents:
        return emit(_Alone(self.pencil, True), g.spec, g, xs[1]), None

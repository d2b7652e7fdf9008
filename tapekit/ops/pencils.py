"""Hermitian eigenproblems `A v = λ M v`: how their matrices are stored, and how they are solved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Shape, Value, Values
from tapekit.ops.clusters import settle
from tapekit.ops.matrices import column_products, dagger

EPSILON = np.finfo(float).eps
_RELATIVE_GAP = 1e-10
"""Eigenvalues that are closer than this, or than their rounding errors, count as equal."""


def pack(values: Value, vectors: Value) -> Value:
    """A *spectrum*: a row of ascending eigenvalues, above their vectors. `Vᴴ M V` is one."""
    return np.concatenate([values[..., None, :], vectors], -2)


def unpack(spectrum: Value) -> tuple[Value, Value]:
    return spectrum[..., 0, :].real, spectrum[..., 1:, :]


class Pencil(ABC):
    """`matrices` holds A, and then M unless that is the identity. `position` picks one."""

    name: str
    shapes: tuple[Shape, ...]
    """Of the stored matrices."""
    resolves_by_gaps = False
    """Whether `resolve` divides by the gaps themselves, or else solves shifted systems."""

    @abstractmethod
    def decompose(self, *matrices: Value) -> Value:
        """The spectrum, in which the eigenvalues of a cluster are exactly equal."""

    @abstractmethod
    def times(self, position: int, matrix: Value, columns: Value) -> Value: ...

    @abstractmethod
    def outer(self, position: int, left: Value, right: Value) -> Value:
        """The transpose of `times`: `left @ rightᴴ`, stored as that matrix is."""

    def resolve(self, spectrum: Value, matrices: Values, loads: Value) -> Value:
        """For column j, the sum of `vᵢ vᵢᴴ loadⱼ / (λⱼ - λᵢ)` over the i outside its cluster."""
        values, vectors = unpack(spectrum)
        gaps = values[..., None, :] - values[..., :, None]
        return vectors @ (dagger(vectors) @ loads / np.where(gaps == 0, np.inf, gaps))

    def unseen(self, values: Value) -> Value:
        """Which eigenvalues may have equals that the spectrum leaves out."""
        return np.zeros(values.shape, bool)

    def errors(self, values: Value, vectors: Value, a: Value) -> Value:
        """How far rounding may have moved each eigenvalue. The norm of `a` would say too much."""
        quotients = column_products(vectors, self.times(0, a, vectors))
        sizes = column_products(abs(vectors), self.times(0, abs(a), abs(vectors)))
        return 8 * (abs(quotients - values) + EPSILON * sizes)

    def settled(self, values: Value, vectors: Value, errors: Value) -> Value:
        room = errors + _RELATIVE_GAP / 2 * abs(values)
        settle(values, vectors, np.diff(values) <= room[..., 1:] + room[..., :-1])
        return pack(values, vectors)


def _solved(solver: Callable[..., Any], *matrices: Value) -> Any:
    try:
        return solver(*matrices)
    except np.linalg.LinAlgError as error:
        raise SolveError(str(error)) from None


def _is_crowded(values: Value) -> bool:
    """Whether any two ascending values may be equal. It spares most spectra a closer look."""
    return bool(np.any(np.diff(values) <= 1e-9 * abs(values).max(-1, keepdims=True)))


class Dense(Pencil):
    name, resolves_by_gaps = "eigh", True

    def __init__(self, solver: Callable[..., Any], shapes: tuple[Shape, ...]) -> None:
        self.solver, self.shapes = solver, shapes

    def decompose(self, *matrices: Value) -> Value:
        values, vectors = _solved(self.solver, *matrices)
        if _is_crowded(values):
            return self.settled(values, vectors, self.errors(values, vectors, matrices[0]))
        return pack(values, vectors)

    def times(self, position: int, matrix: Value, columns: Value) -> Value:
        return matrix @ columns

    def outer(self, position: int, left: Value, right: Value) -> Value:
        return left @ dagger(right)


class Dilation(Pencil):
    """[[0, A], [Aᴴ, 0]], whose eigenvalues are ±σ, with the vectors [u, ±v] / √2.

    If A is not square there are more, all zero, which the spectrum leaves out.
    """

    name, resolves_by_gaps = "svd", True

    def __init__(self, shape: Shape) -> None:
        self.shapes = (shape,)
        self.rows, self.is_square = shape[-2], shape[-2] == shape[-1]

    def decompose(self, *matrices: Value) -> Value:
        u, s, vh = _solved(lambda a: np.linalg.svd(a, full_matrices=False), *matrices)
        values, vectors = s[..., ::-1], np.concatenate([u, dagger(vh)], -2)[..., ::-1] / np.sqrt(2)
        if _is_crowded(np.insert(values, 0, 0.0, -1)):
            errors = self.errors(values, vectors, matrices[0])
            is_zero = np.logical_and.accumulate(values <= errors, -1)
            upper = self.settled(np.where(is_zero, 0.0, values), vectors, errors * ~is_zero)
        else:
            upper = pack(values, vectors)
        lower = -upper[..., ::-1]
        lower[..., 1 : 1 + self.rows, :] *= -1
        return np.concatenate([lower, upper], -1)

    def times(self, position: int, matrix: Value, columns: Value) -> Value:
        top, bottom = np.split(columns, [self.rows], -2)
        return np.concatenate([matrix @ bottom, dagger(matrix) @ top], -2)

    def outer(self, position: int, left: Value, right: Value) -> Value:
        (left_top, left_bottom), (top, bottom) = (
            np.split(x, [self.rows], -2) for x in (left, right)
        )
        return left_top @ dagger(bottom) + top @ dagger(left_bottom)

    def resolve(self, spectrum: Value, matrices: Values, loads: Value) -> Value:
        result = super().resolve(spectrum, matrices, loads)
        if self.is_square:
            return result
        values, vectors = unpack(spectrum)
        rest = loads - vectors @ (dagger(vectors) @ loads)
        return result + rest / np.where(values == 0, np.inf, values)[..., None, :]

    def unseen(self, values: Value) -> Value:
        return (values == 0) & (not self.is_square)

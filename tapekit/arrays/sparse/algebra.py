"""Sums and products of matrices, on `Entries`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.arrays.recording import data_of, record
from tapekit.arrays.sparse.entries import Entries, assembled, entries_from
from tapekit.errors import InputError, require_memory
from tapekit.ir.types import Value
from tapekit.ops.indexing import adding_at
from tapekit.ops.sparse_entries import Assemble, Pairs, Terms
from tapekit.ops.sparse_pattern import Pattern, Size
from tapekit.ops.sparse_products import Action, ConstantProduct, SparseProduct
from tapekit.ops.sparse_sharing import shared

Pairing = tuple[Value, Value, Value, Value]
"""For each term of a product: its row, its column, and the positions of its two factors."""


def add(a: Entries, b: Entries, sign: float = 1.0) -> Entries:
    if a.shape != b.shape:
        raise InputError(f"inconsistent shapes {a.shape} and {b.shape}")

    def build() -> Assemble:
        name = "add" if sign > 0 else "subtract"
        return Assemble(name, a.shape, [a.terms(), b.terms()._replace(weights=sign)])

    if a.pattern is b.pattern:
        return a.with_data(a.data + b.data if sign > 0 else a.data - b.data)
    return assembled(("add", a.pattern, b.pattern, sign), build, a.data, b.data)


def matmul(a: Entries, b: Entries) -> Entries:
    def pairing(left: Pattern, right: Pattern) -> Pairing:
        first, second = right.in_rows(left.indices)
        return left.rows[first], right.indices[second], first, second

    _check_aligned(a.shape, b.shape)
    return _product("sparse_matmul", (a.shape[0], b.shape[1]), pairing, a, b)


def multiply(a: Entries, b: Entries) -> Entries:
    """Entry by entry, with broadcasting."""

    def pairing(left: Pattern, right: Pattern) -> Pairing:
        found = right.find(left.rows, left.indices)
        both = np.flatnonzero(found >= 0)
        return left.rows[both], left.indices[both], both, found[both]

    shape = _broadcast_shape(a.shape, b.shape)
    return _product("multiply", shape, pairing, _broadcast(a, shape), _broadcast(b, shape))


def kron(a: Entries, b: Entries) -> Entries:
    def pairing(left: Pattern, right: Pattern) -> Pairing:
        first, second = np.indices((left.nnz, right.nnz)).reshape(2, -1)
        rows = left.rows[first] * right.shape[0] + right.rows[second]
        return rows, left.columns[first] * right.shape[1] + right.columns[second], first, second

    return _product("kron", (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]), pairing, a, b)


def _product(
    name: str, shape: Size, pairing: Callable[[Pattern, Pattern], Pairing], a: Entries, b: Entries
) -> Entries:
    """A constant factor becomes the weights of a linear map of the other."""

    def build() -> Assemble | Pairs:
        rows, columns, first, second = pairing(a.pattern, b.pattern)
        left = Terms(rows, columns, first, a.pattern.nnz)
        right = Terms(rows, columns, second, b.pattern.nnz)
        if a.is_constant:
            return Assemble(name, shape, [right._replace(weights=a.data[first])])
        if b.is_constant:
            return Assemble(name, shape, [left._replace(weights=b.data[second])])
        return Pairs(name, shape, left, right)

    operands = [b.data] if a.is_constant else [a.data] if b.is_constant else [a.data, b.data]
    return assembled((name, a.key, b.key), build, *operands)


def _broadcast_shape(a: tuple[int, ...], b: tuple[int, ...]) -> Size:
    try:
        height, width = np.broadcast_shapes(a, b)
    except ValueError:
        raise InputError(f"inconsistent shapes {a} and {b}") from None
    return height, width


def _broadcast(a: Entries, shape: Size) -> Entries:
    def build() -> Assemble:
        rows, columns, sources, length, _ = a.terms()
        down, across = (np.arange(n if n != m else 1) for n, m in zip(shape, a.shape))
        spread = rows + down[:, None, None], columns + across[:, None], sources
        rows, columns, sources = (part.ravel() for part in np.broadcast_arrays(*spread))
        return Assemble("broadcast", shape, [Terms(rows, columns, sources, length)])

    return a if a.shape == shape else assembled(("broadcast", a.pattern, shape), build, a.data)


def with_dense(a: Entries, function: np.ufunc, dense: Any) -> Entries:
    """`function(a, dense)` at the entries of `a`, with broadcasting."""
    if dense.ndim:
        a = _broadcast(a, _broadcast_shape(a.shape, dense.shape))
        height, width = (1, *dense.shape)[-2:]
        dense = np.ravel(dense)[a.pattern.rows % height * width + a.pattern.columns % width]
    return entries_from(a.pattern, function(a.data, dense))


def times_dense(a: Entries, x: Any, transposed: bool = False) -> Any:
    """`a @ x`, or `a.T @ x`."""
    _check_aligned(a.shape[::-1] if transposed else a.shape, x.shape)

    def build() -> ConstantProduct | SparseProduct:
        action = Action(a.pattern, x.shape[1:], transposed)
        return ConstantProduct(action, a.data) if a.is_constant else SparseProduct(action)

    op = shared(("times", a.key, x.shape[1:], transposed), build)
    return record(op, x) if a.is_constant else record(op, a.data, x)


def _check_aligned(left: Size, right: tuple[int, ...]) -> None:
    if len(right) not in (1, 2) or left[1] != right[0]:
        raise InputError(f"matmul: dimension mismatch between shapes {left} and {right}")


def check_dense_fits(shape: Size) -> None:
    remedy = "Keep the matrix sparse, and use products with it, or spsolve."
    require_memory(8 * shape[0] * shape[1], f"A dense array of shape {shape}", remedy)


def to_dense(a: Entries) -> Any:
    check_dense_fits(a.shape)
    positions = a.pattern.rows * a.shape[1] + a.pattern.columns
    zeros = np.broadcast_to(np.zeros((), a.data.dtype), a.shape)
    return record(adding_at(a.shape, positions.shape, positions.shape), zeros, a.data, positions)


def in_order(dense: Any, order: Any) -> Any:
    """A new dense result in SciPy's memory order, which decides whether a reshape is a view."""
    return dense if data_of(dense).flags[f"{order}_CONTIGUOUS"] else np.copy(dense, order)


def picked(a: Entries, rows: Value, columns: Value) -> Any:
    """The dense array `a[rows, columns]`, for index arrays of one shape that are in range."""
    positions = a.pattern.find(rows, columns)
    if not positions.ndim:
        return a.data[int(positions)] if positions >= 0 else a.data.dtype.type(0)
    if (positions >= 0).all():
        return a.data[positions]
    if not a.pattern.nnz:
        return np.zeros(positions.shape, a.data.dtype)
    return np.where(positions >= 0, a.data[positions], 0.0)

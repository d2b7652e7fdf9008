"""Products: as loops where moving the data costs more than the arithmetic, or else as matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tapekit.backends.native.contractions import Labels, MatrixProduct
from tapekit.backends.native.primitives import Part
from tapekit.backends.native.terms import Term, Terms
from tapekit.backends.native.windows import Axis, keeping, window
from tapekit.compile.body import Body, Decomposition, Starts, doubles
from tapekit.compile.matrices import fixed_maps
from tapekit.ir.builder import Var
from tapekit.ir.types import Shape, Spec, Value
from tapekit.ops.base import Matrix
from tapekit.ops.contraction import Contraction
from tapekit.ops.convolution import Convolve
from tapekit.ops.matmul import MatMul
from tapekit.ops.sparse_products import ConstantProduct
from tapekit.ops.stencils import Correlate

_SMALL_PRODUCT, _MOST_REUSE = 2**13, 4
"""Loops get up to so many multiplications: in all, or for each entry if they run along a stack."""

_WIDEST = 16
"""The most terms in a row of a sparse matrix, or taps in a filter, that are written out."""


def _matmul(op: MatMul, specs: Sequence[Spec]) -> Decomposition | str:
    """An axis of a stack is labelled by its place. One that broadcasts has a label of its own."""
    left, right = op.shapes
    stacks = [
        [k if shape[k] == op.stacked_output[k] else (k, side) for k in range(-len(shape), -2)]
        for side, shape in enumerate(op.shapes)
    ]
    own = "ij"[-len(left) :], "jk"[: len(right)]
    output = *range(-len(op.stacked_output), -2), *"".join(own).replace("j", "")
    return _contraction(specs, (*stacks[0], *own[0]), (*stacks[1], *own[1]), output)


def _contraction(specs: Sequence[Spec], *labels: Any) -> Decomposition:
    lengths = dict(zip(labels[0] + labels[1], specs[0].shape + specs[1].shape))
    total, output = prod(lengths.values()), labels[2]
    reuses = [total // prod(lengths.get(label, 1) for label in own) for own in labels]
    is_stack_last = bool(output) and all(output[-1:] == own[-1:] for own in labels)
    in_loops = total <= _SMALL_PRODUCT or min(reuses) <= (_MOST_REUSE if is_stack_last else 1)
    return Decomposition(_contract if in_loops else _by_matrices, labels)


def _by_matrices(body: Body, xs: list[Var], shape: Shape, _: Starts, *labels: Labels) -> Var:
    return body.add(MatrixProduct(*labels), doubles(shape), xs)


def _contract(body: Body, xs: list[Var], shape: Shape, _: Starts, *labels: Labels) -> Var:
    lengths = {label: n for x, own in zip(xs, labels) for label, n in zip(own, x.shape)}
    order, wide = list(lengths), tuple(lengths.values())
    *read, written = ([order.index(label) for label in own] for own in labels)
    factors = [body.read(x, keeping(x.shape, wide, axes)) for x, axes in zip(xs, read)]
    return body.sum(body.apply(np.multiply, *factors), shape, written)


def _convolution(op: Convolve, specs: Sequence[Spec]) -> Decomposition | str:
    return (
        Decomposition(_convolve, (op.start,))
        if min(op.lengths) <= _WIDEST
        else "its filter is long"
    )


def _convolve(body: Body, xs: list[Var], shape: Shape, _: Starts, start: int) -> Var:
    taps, signal = sorted(xs, key=lambda x: x.shape)
    (count,), (length,) = taps.shape, signal.shape
    wide = (length + 2 * (count - 1),)
    inside = window(wide, signal.shape, [Axis(0, count - 1)])
    padded = body.update(body.filled(wide, 0), signal, inside, False)
    reverse = body.read(taps, window(taps.shape, taps.shape, [Axis(0, count - 1, -1)]))
    return _correlate(body, [padded, reverse], shape, (), start)


def _correlation(op: Correlate, specs: Sequence[Spec]) -> Decomposition | str:
    return Decomposition(_correlate, (0,)) if specs[1].size <= 2 * _WIDEST else "its filter is long"


def _correlate(body: Body, xs: list[Var], shape: Shape, _: Starts, start: int) -> Var:
    x, taps = xs
    terms = []
    for tap in np.ndindex(taps.shape):
        weight = body.read(taps, window(taps.shape, (), [Axis(None, at) for at in tap]))
        shifted = window(x.shape, shape, [Axis(k, start + at) for k, at in enumerate(tap)])
        terms.append(body.apply(np.multiply, weight, body.read(x, shifted)))
    return body.total(terms)


_ROWS: WeakKeyDictionary[ConstantProduct, list[Any]] = WeakKeyDictionary()
_DIAGONALS: WeakKeyDictionary[ConstantProduct, list[Any]] = WeakKeyDictionary()
_MOST_DIAGONALS, _LONG_DIAGONAL = 9, 1000
"""Each cuts the loop where it wraps, so a short one is not worth its code."""


def _padded_rows(matrix: Matrix) -> tuple[Value, Value] | None:
    """The matrix in ELLPACK format: entries and their columns, with -1 where a row has ended."""
    matrix = matrix.tocsr()
    counts = np.diff(matrix.indptr)
    width = max(1, counts.max())
    if width > _WIDEST or width * len(counts) > 2 * matrix.nnz + 2 * len(counts):
        return None
    rows = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(matrix.nnz) - matrix.indptr[rows], rows
    entries, columns = np.zeros((width, len(counts))), np.full((width, len(counts)), -1.0)
    entries[place], columns[place] = matrix.data, matrix.indices
    return entries, columns


def _diagonals(matrix: Matrix) -> tuple[Value, list[int]] | None:
    """The periodic diagonals of a stencil's matrix, and their offsets.

    None for any other matrix.
    """
    triplets, n = matrix.tocoo(), matrix.shape[0]
    offsets = (triplets.col.astype(int) - triplets.row + n // 2) % n - n // 2
    distinct, numbers = np.unique(offsets, return_inverse=True)
    count = len(distinct)
    if matrix.shape[1] != n or not 0 < count <= _MOST_DIAGONALS or count * n > 1.5 * matrix.nnz:
        return None
    entries = np.zeros((count, n))
    np.add.at(entries, (numbers, triplets.row), triplets.data)
    return entries, distinct.tolist()


def _sparse(op: ConstantProduct, specs: Sequence[Spec]) -> Decomposition | str:
    if op.action.trailing or np.iscomplexobj(op.matrix):
        return fixed_maps(op, specs)
    if op not in _DIAGONALS:
        is_long = op.matrix.shape[0] >= _LONG_DIAGONAL
        _DIAGONALS[op] = [_diagonals(op.matrix), _diagonals(op.matrix.T)] if is_long else [None]
    if all(_DIAGONALS[op]):
        return Decomposition(_stencil_product, (op,))
    if op not in _ROWS:
        _ROWS[op] = [_padded_rows(op.matrix), _padded_rows(op.matrix.T)]
    if any(rows is None for rows in _ROWS[op]):
        return fixed_maps(op, specs)
    return Decomposition(_sparse_product, (op,))


def _sparse_product(body: Body, xs: list[Var], shape: Shape, _: Starts, op: ConstantProduct) -> Var:
    """The transpose has rows of its own, so the adjoint is a gather too."""
    tables = [body.table(table) for rows in _ROWS[op] for table in rows]

    def times(terms: Terms, x: Term, *tables: Term) -> Term:
        width, height = tables[0].shape
        zero, products = terms.fill((height,), 0), []
        for k in range(width):
            row = window((width, height), (height,), [Axis(None, k), Axis(0)])
            entries, columns = (terms.read(table, row) for table in tables)
            exists = terms.apply("greater_equal", columns, zero)
            product = terms.apply("multiply", entries, terms.take(x, columns))
            products.append(terms.apply("where", exists, product, zero))
        return reduce(terms.add, products)

    return body.linear(
        shape,
        xs,
        tables,
        op,
        lambda terms, t, *tables: times(terms, t, *tables[:2]),
        lambda terms, g, *tables: [Part(times(terms, g, *tables[2:]))],
    )


def _stencil_product(
    body: Body, xs: list[Var], shape: Shape, _: Starts, op: ConstantProduct
) -> Var:
    """Shifted reads are several times faster than a gather."""
    (entries, ahead), (transposed, back) = _DIAGONALS[op]

    def times(terms: Terms, x: Term, table: Term, offsets: list[int]) -> Term:
        zero, products = terms.fill(shape, 0), []
        for k, offset in enumerate(offsets):
            weights = terms.read(table, window(table.shape, shape, [Axis(None, k), Axis(0)]))
            shifted = terms.read(x, window(shape, shape, [Axis(0, offset % shape[0], wraps=True)]))
            exists = terms.apply("not_equal", weights, zero)
            product = terms.apply("multiply", weights, shifted)
            products.append(terms.apply("where", exists, product, zero))
        return reduce(terms.add, products)

    return body.linear(
        shape,
        xs,
        [body.table(entries), body.table(transposed)],
        op,
        lambda terms, t, table, _: times(terms, t, table, ahead),
        lambda terms, g, _, table: [Part(times(terms, g, table, back))],
    )


PRODUCTS: dict[type, Callable[[Any, Sequence[Spec]], Decomposition | str]] = {
    MatMul: _matmul,
    Contraction: lambda op, specs: _contraction(specs, *op.labels, op.output),
    Convolve: _convolution,
    Correlate: _correlation,
    ConstantProduct: _sparse,
}

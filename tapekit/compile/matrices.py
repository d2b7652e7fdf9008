"""The operations that multiply by sparse matrices of any pattern, assemblies among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tapekit.backends.native.primitives import Part
from tapekit.backends.native.sparse import packed_indices, sparse_product
from tapekit.backends.native.windows import keeping
from tapekit.compile.body import Body, Decomposition, Starts
from tapekit.compile.complexes import combined
from tapekit.ir.builder import Var
from tapekit.ir.function import memoised
from tapekit.ir.types import Shape, Spec, Value, is_complex
from tapekit.ops.base import Matrix
from tapekit.ops.cells import FromCells, ToCells
from tapekit.ops.sparse_entries import Assemble
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.sparse_products import Action, SparseProduct

_DISCRETE = "its values are integers or masks"


@memoised
def _indices(pattern: Pattern) -> tuple[Value, Value]:
    return packed_indices(pattern.indptr), packed_indices(pattern.indices)


def times(body: Body, pattern: Pattern, data: Var, x: Var) -> Var:
    """The matrix of `data`, which gets no derivative, times a vector."""
    operands = data, *map(body.table, _indices(pattern))
    return _product(body, x, operands, pattern.shape, pattern.shape[:1])


def _product(body: Body, x: Var, matrix: Sequence[Var], size: Shape, shape: Shape) -> Var:
    rows, count, source = size[0], prod(shape) // size[0], x.shape
    if is_complex(matrix[0].spec):
        parts = body.real(matrix[0]), body.imaginary(matrix[0])
        return combined(body, *[_product(body, x, [p, *matrix[1:]], size, shape) for p in parts])
    return body.linear(
        shape,
        [x],
        matrix,
        "sparse",
        lambda terms, *ts: sparse_product(terms, ts, rows, count, shape, False),
        lambda terms, *gs: [Part(sparse_product(terms, gs, rows, count, source, True))],
    )


def _matrices(op: Any) -> list[Matrix]:
    return op.maps if isinstance(op, Assemble) else [op.matrix]


@memoised
def _tables(op: Any) -> list[tuple[Value, Value, Value]]:
    matrices = [matrix.tocsr() for matrix in _matrices(op)]
    # Without entries there would be no buffer to point at.
    data = [m.data if m.nnz else np.zeros(1) for m in matrices]
    data = [d.astype(np.result_type(d, float), copy=False) for d in data]
    return [
        (d, packed_indices(m.indptr), packed_indices(m.indices)) for d, m in zip(data, matrices)
    ]


def fixed_maps(op: Any, specs: Sequence[Spec]) -> Decomposition | str:
    """Decomposes an operation that sums a constant sparse matrix times each of its operands."""
    if not specs[-1].continuous:
        return _DISCRETE
    if any(max(matrix.nnz, *matrix.shape) >= 2**31 for matrix in _matrices(op)):
        return "its matrix has very many entries"
    return Decomposition(_fixed_maps, (op,))


def _fixed_maps(body: Body, xs: list[Var], shape: Shape, _: Starts, op: Any) -> Var:
    products = [
        _product(body, x, list(map(body.table, tables)), matrix.shape, shape)
        for x, matrix, tables in zip(xs, _matrices(op), _tables(op))
    ]
    return body.total(products)


@memoised
def _positions(action: Action) -> list[Value]:
    shape = (action.pattern.nnz, *action.trailing)
    return [places.reshape(shape).astype(float) for places in action.terms()[1:]]


def acting(body: Body, xs: Sequence[Var], shape: Shape, _: Starts, action: Action) -> Var:
    """A sparse product, from the matrix's data and the dense factor. Both may have derivatives."""
    read, written = map(body.table, _positions(action))
    data = body.read(xs[0], keeping(xs[0].shape, read.shape, [0]))
    products = body.apply(np.multiply, data, body.read(xs[1], read))
    return body.update(body.filled(shape, 0), products, written, True)


def _taped_product(op: SparseProduct, specs: Sequence[Spec]) -> Decomposition | str:
    return Decomposition(acting, (op.action,)) if specs[-1].continuous else _DISCRETE


MATRICES: dict[type, Callable[[Any, Sequence[Spec]], Decomposition | str]] = {
    ToCells: fixed_maps,
    FromCells: fixed_maps,
    Assemble: fixed_maps,
    SparseProduct: _taped_product,
}

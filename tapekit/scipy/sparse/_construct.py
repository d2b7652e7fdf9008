"""SciPy's functions that build a matrix from diagonals, blocks or other matrices."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from tapekit.arrays.array import is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.sparse import SparseMatrix, algebra, matrix_of
from tapekit.arrays.sparse.layout import Layout
from tapekit.arrays.sparse.matrix import FORMATS
from tapekit.arrays.sparse.operands import is_sparse, kind_of, part_of, snapshot_of
from tapekit.arrays.sparse.rearranging import Kind, moved
from tapekit.errors import InputError
from tapekit.scipy._plain import untaped
from tapekit.scipy.sparse._buffers import constructing


def _typed(matrix: Any, dtype: Any) -> Any:
    return matrix if dtype is None else matrix.astype(dtype, copy=False)


def _made(part: Any, function: Callable[..., Any], operands: Any, parts: Any, format: Any) -> Any:
    """The matrix of `part`, which SciPy would make by `function(*operands, format=format)`."""
    if format not in (None, *FORMATS):
        return matrix_of(*part).asformat(format)
    snapshots = [snapshot_of(operand, own.entries) for operand, own in zip(operands, parts)]
    layout = Layout(partial(function, format=format), *snapshots)
    entries, kind = part
    if format in ("csr", "csc") and kind.format != format:
        layout.may_repeat = False
    return matrix_of(entries, kind._replace(format=format or kind.format), layout)


def _moving(
    name: str, options: Any, function: Any, operands: Any, format: Any, dtype: Any = None
) -> Any:
    operands = list(operands)
    parts = list(map(part_of, operands))
    return _typed(
        _made(moved(name, options, function, *parts), function, operands, parts, format), dtype
    )


def _diagonals(options: Any, build: Callable[..., Any], parts: list[Any], format: Any) -> Any:
    shapes = [part.shape for part in parts]
    layout = Layout(lambda: build(*map(np.ones, shapes)))
    return matrix_of(*moved("diags", options, build, *parts), layout).asformat(format)


def _from_diagonals(
    function: Callable[..., Any],
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: Any = None,
) -> Any:
    is_list = isinstance(diagonals, list | tuple) and np.ndim(offsets) > 0
    parts = [lift(part) for part in diagonals] if is_list else [lift(diagonals)]
    offsets, shape = deepcopy(untaped(offsets)), None if shape is None else tuple(shape)

    def build(*numbered: Any) -> Any:
        given = [part[()] for part in numbered] if is_list else numbered[0][()]
        return function(given, offsets=offsets, shape=shape)

    options = function.__name__, is_list, offsets, shape
    return _typed(_diagonals(options, build, parts, format), dtype)


diags = constructing(sparse.diags)(partial(_from_diagonals, sparse.diags))
diags_array = constructing(sparse.diags_array)(partial(_from_diagonals, sparse.diags_array))


def _identity(function: Callable[..., Any]) -> Callable[..., Any]:
    """These have no taped argument, but give a buffer, which may get taped entries later."""
    return constructing(function)(function)


eye, eye_array, identity = map(_identity, (sparse.eye, sparse.eye_array, sparse.identity))


@constructing(sparse.spdiags)
def spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: str | None = None) -> Any:
    options, data = (deepcopy(untaped(diags)), m, n), lift(data)
    matrix = _diagonals(options, lambda d: sparse.spdiags(d, *options), [data], format)
    if matrix.format == "dia" and is_taped(data):
        matrix._storage.shares_with(data)
    return matrix


def _joining(function: Callable[..., Any]) -> Callable[..., Any]:
    def build(*blocks: Any, format: str | None = None) -> Any:
        return function(blocks, format)

    def join(blocks: Any, format: str | None = None, dtype: Any = None) -> Any:
        return _moving(function.__name__, (), build, blocks, format, dtype)

    return constructing(function)(join)


hstack, vstack = _joining(sparse.hstack), _joining(sparse.vstack)


@constructing(sparse.block_diag)
def block_diag(mats: Any, format: str | None = None, dtype: Any = None) -> Any:
    def build(*blocks: Any, format: str | None = None) -> Any:
        return sparse.block_diag(blocks, format)

    return _moving("block_diag", (), build, mats, format, dtype)


def _from_blocks(
    function: Callable[..., Any], blocks: Any, format: str | None = None, dtype: Any = None
) -> Any:
    rows = [list(row) if isinstance(row, list | tuple | np.ndarray) else [] for row in blocks]
    if len(set(map(len, rows))) != 1 or not rows[0]:
        raise InputError("blocks must be 2-D")
    present = tuple(tuple(block is not None for block in row) for row in rows)

    def build(*operands: Any, format: str | None = None) -> Any:
        given = iter(operands)
        nested = [[next(given) if there else None for there in row] for row in present]
        return function(nested, format=format)

    operands = [block for row in rows for block in row if block is not None]
    return _moving(function.__name__, present, build, operands, format, dtype)


bmat = constructing(sparse.bmat)(partial(_from_blocks, sparse.bmat))
block_array = constructing(sparse.block_array)(partial(_from_blocks, sparse.block_array))


def _triangle(function: Callable[..., Any]) -> Callable[..., Any]:
    def take(A: Any, k: int = 0, format: str | None = None) -> Any:
        return _moving(function.__name__, k, partial(function, k=k), [A], format)

    return constructing(function)(take)


tril, triu = _triangle(sparse.tril), _triangle(sparse.triu)


def _is_array(*operands: Any) -> bool:
    return any(is_sparse(operand) and kind_of(operand).is_array for operand in operands)


@constructing(sparse.kron)
def kron(A: Any, B: Any, format: str | None = None) -> Any:
    a, b = parts = part_of(A), part_of(B)
    ndim = 1 if is_sparse(A) and is_sparse(B) and A.ndim == B.ndim == 1 else 2
    is_dense = ndim == 2 and 2 * b.entries.pattern.nnz >= np.prod(b.entries.shape)
    kind = Kind("bsr" if is_dense else "coo", _is_array(A, B), ndim)
    return _made((algebra.kron(a.entries, b.entries), kind), sparse.kron, (A, B), parts, format)


@constructing(sparse.kronsum)
def kronsum(A: Any, B: Any, format: str | None = None) -> Any:
    a, b = (matrix_of(part_of(x).entries, Kind("coo", _is_array(A, B))) for x in (A, B))
    if a.shape[0] != a.shape[1] or b.shape[0] != b.shape[1]:
        raise InputError(f"kronsum needs square matrices, and got shapes {a.shape} and {b.shape}.")
    first, second = kron(sparse.eye(b.shape[0]), a, "coo"), kron(b, sparse.eye(a.shape[0]), "coo")
    return (first + second).asformat(format)


@constructing(sparse.find)
def find(A: Any) -> Any:
    entries = part_of(A).entries
    rows, columns = matrix_of(entries, Kind("csr", True)).nonzero()
    return rows, columns, algebra.picked(entries, rows, columns)


def issparse(x: Any) -> bool:
    """Whether `x` is a sparse matrix or array, taped or not."""
    return is_sparse(x)


def matrix_test(format: str | None) -> Callable[[Any], bool]:
    def is_matrix(x: Any) -> bool:
        """Whether `x` is one of the `_matrix` classes of this format, taped or not."""
        is_known = isinstance(x, SparseMatrix | sparse.spmatrix)
        return is_known and not kind_of(x).is_array and format in (None, x.format)

    return is_matrix

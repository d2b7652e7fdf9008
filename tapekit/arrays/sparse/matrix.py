"""The taped sparse matrix. One class stands for all of SciPy's: its `Kind` says which."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partialmethod
from typing import Any

import numpy as np
from pyadjoint import annotate_tape
from scipy import sparse

from tapekit.arrays import callers
from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.lifting import array, lift
from tapekit.arrays.matrices import as_matrix
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse import algebra, indexing, operators
from tapekit.arrays.sparse.entries import Entries
from tapekit.arrays.sparse.moving import Kind, Part, moved
from tapekit.arrays.sparse.storage import Storage, Triplets
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.base import Value

FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"
_TRANSPOSED = {"csr": "csc", "csc": "csr"}


def _arithmetic(symbol: Callable[..., Any]) -> tuple[Any, Any]:
    return (
        lambda self, other: operators.operate(symbol, self, other),
        lambda self, other: operators.operate(symbol, other, self),
    )


def _entrywise(function: np.ufunc) -> Callable[..., SparseMatrix]:
    return lambda self: self._mapped(function)


def _conversion(format: str) -> Callable[..., SparseMatrix]:
    return lambda self, copy=False, blocksize=None: self.asformat(format, copy)


class SparseMatrix:
    """A sparse matrix with taped entries. Make one with `tapekit.scipy.sparse`."""

    __array_ufunc__ = None
    __array_priority__ = 101.0

    def __init__(self, storage: Storage, kind: Kind, is_transposed: bool = False) -> None:
        self._storage, self._kind, self._is_transposed = storage, kind, is_transposed

    def _part(self) -> Part:
        entries = self._storage.entries()
        return Part(entries.transposed() if self._is_transposed else entries, self._kind)

    def _as_stored(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        return (columns, rows) if self._is_transposed else (rows, columns)

    def _mapped(self, function: Callable[[Any], Any]) -> SparseMatrix:
        entries = self._storage.entries()
        storage = Storage(entries.with_data(function(entries.data)))
        return SparseMatrix(storage, self._kind, self._is_transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._as_stored(*self._storage.shape)[-self.ndim :]

    ndim = property(lambda self: self._kind.ndim)
    format = property(lambda self: self._kind.format)
    dtype = property(lambda self: self._storage.dtype)
    nnz = size = property(lambda self: self._storage.count())

    def get_shape(self) -> tuple[int, ...]:
        return self.shape

    def getnnz(self) -> int:
        return self._storage.count()

    @property
    def value(self) -> Any:
        """A SciPy matrix of the values at recording time."""
        entries = self._storage.entries()
        plain = entries.pattern.matrix(data_of(entries.data), self._is_transposed)
        return self._kind.plain(plain.copy())

    def __repr__(self) -> str:
        return f"<taped {self._kind.name} of shape {self.shape} with {self.nnz} stored entries>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Value:
        caller = sys._getframe(1)
        if callers.is_sparse_operator(caller):
            return np.empty((), object)
        if callers.is_sparse_dot(caller):
            return np.empty(0)
        if annotate_tape() and not callers.is_display(caller):
            name = callers.called_function(caller)
            is_scipy = name is not None and name.startswith("scipy.sparse")
            remedy = (name and is_scipy and callers.replacement(name)) or (
                "Take SciPy's functions from tapekit.scipy.sparse, call methods on the taped "
                "matrix and not on the plain one, and get a dense array with A.toarray()."
            )
            raise UnsupportedError(
                f"{name or 'This call'} would take a taped sparse matrix off the tape. "
                f"{remedy} To leave the tape on purpose, use A.value."
            )
        return np.asarray(self.value.toarray(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "block_variable":
            raise _Untaped("A sparse matrix cannot be a control. Use A.data, or what A is made of.")
        if name == "matvec":  # SciPy's test for a LinearOperator, which it would pass over.
            raise UnsupportedError(
                "This function of SciPy has no taped version. Solve with spsolve, cg, bicgstab or "
                "gmres of tapekit.scipy.sparse.linalg, or leave the tape with A.value."
            )
        raise _Untaped(
            f"A taped {self._kind.name} has no {name!r}. Convert it with tocsr(), tocoo() or "
            f"toarray(), or leave the tape with A.value."
        )

    # Arithmetic

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __matmul__, __rmatmul__ = _arithmetic(operator.matmul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    multiply = _arithmetic(np.multiply)[0]
    __eq__ = _arithmetic(operator.eq)[0]
    __ne__ = _arithmetic(operator.ne)[0]
    __hash__ = None  # type: ignore[assignment]

    def _scale(self, function: np.ufunc, other: Any) -> Any:
        """SciPy changes a matrix in place for a scalar, and else makes a new one."""
        if operators.is_sparse(other) or (other := lift(other)).ndim:
            return NotImplemented
        self._storage.scale(function, other)
        return self

    def _accumulate(self, symbol: Callable[..., Any], other: Any) -> Any:
        if self.format != "lil":
            return NotImplemented
        self[:, :] = symbol(self, other)
        return self

    __imul__: Any = partialmethod(_scale, np.multiply)
    __itruediv__: Any = partialmethod(_scale, np.divide)
    __iadd__: Any = partialmethod(_accumulate, operator.add)
    __isub__: Any = partialmethod(_accumulate, operator.sub)

    def __neg__(self) -> SparseMatrix:
        return self._mapped(np.negative)

    def __abs__(self) -> SparseMatrix:
        return self._mapped(np.absolute)

    def __pow__(self, exponent: Any) -> Any:
        return self.power(exponent) if self._kind.is_array else matrix_power(self, exponent)

    def power(self, n: Any) -> SparseMatrix:
        n = lift(n)
        if n.ndim or not n > 0:
            raise InputError("The power of a sparse matrix's entries must be a positive scalar.")
        return self._mapped(lambda data: data**n)

    def dot(self, other: Any) -> Any:
        return self @ other if operators.is_sparse(other) or lift(other).ndim else self * other

    def conjugate(self, copy: bool = True) -> SparseMatrix:
        return self._mapped(np.conjugate)

    conj = conjugate
    sqrt, expm1, log1p, sin, tanh = map(_entrywise, (np.sqrt, np.expm1, np.log1p, np.sin, np.tanh))
    real = property(lambda self: self._mapped(np.real))
    imag = property(lambda self: self._mapped(np.imag))

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> SparseMatrix:
        if np.dtype(dtype).kind not in "fc":
            raise UnsupportedError(f"Entries of {np.dtype(dtype)} have no derivative. Use A.value.")
        if np.dtype(dtype).kind == self.dtype.kind:
            return self.copy() if copy else self
        return self._mapped(lambda data: data.astype(complex if self.dtype.kind == "f" else float))

    def sum(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        if out is not None or (dtype is not None and np.dtype(dtype).kind != self.dtype.kind):
            raise UnsupportedError("A sparse sum cannot be recorded with out= or another dtype=.")
        if axis not in (None, *range(-self.ndim, self.ndim)):
            raise InputError(f"axis {axis} is out of range for a matrix")
        if axis is None or self.ndim == 1:
            return np.sum(self._storage.entries().data)
        ones = np.ones(self.shape[axis])
        sums = self @ ones if axis % 2 else ones @ self
        shape = (-1, 1) if axis % 2 else (1, -1)
        return sums if self._kind.is_array else as_matrix(np.reshape(sums, shape))

    def mean(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Any:
        return self.sum(axis, dtype, out) / (
            np.prod(self.shape) if axis is None else self.shape[axis]
        )

    def diagonal(self, k: int = 0) -> Any:
        places = self._as_stored(*indexing.diagonal_places(self.shape, k))
        return algebra.picked(self._storage.entries(), *places)

    def trace(self, offset: int = 0) -> Any:
        return np.sum(self.diagonal(offset))

    # Other forms

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        if format in ("array", "dense"):
            return self.toarray() if format == "array" else self.todense()
        if format not in (None, *FORMATS):
            raise InputError(f"Format {format} is unknown.")
        if format in (None, self.format):
            return self.copy() if copy else self
        storage = self._storage.copy(keep_order=format == "coo")
        return SparseMatrix(storage, self._kind._replace(format=format), self._is_transposed)

    tobsr, tocoo, tocsc, tocsr, todia, todok, tolil = map(_conversion, FORMATS)

    def copy(self) -> SparseMatrix:
        return SparseMatrix(self._storage.copy(), self._kind, self._is_transposed)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> SparseMatrix:
        return self.copy()

    def transpose(self, axes: Any = None, copy: bool = False) -> SparseMatrix:
        if axes not in (None, (1, 0)):
            raise InputError("A sparse matrix can only swap its two axes.")
        is_shared = not copy and self.format in ("csr", "csc", "coo")
        storage = self._storage if is_shared else self._storage.copy()
        if self.ndim == 1:
            return SparseMatrix(storage, self._kind)
        kind = self._kind._replace(format=_TRANSPOSED.get(self.format, self.format))
        return SparseMatrix(storage, kind, not self._is_transposed)

    T = property(transpose)

    def getH(self) -> SparseMatrix:
        return self.transpose().conjugate()

    def toarray(self, order: Any = None) -> Any:
        dense = algebra.to_dense(self._storage.entries())
        return dense[0] if self.ndim == 1 else dense.T if self._is_transposed else dense

    def todense(self, order: Any = None) -> Any:
        return self.toarray() if self._kind.is_array else as_matrix(self.toarray())

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> SparseMatrix:
        options = shape, order
        return matrix_of(
            *moved("reshape", options, lambda a: a.reshape(*shape, order=order), self._part())
        )

    def nonzero(self) -> tuple[Value, Value]:
        entries = self._part().entries
        stays = indexing.plain_indices(entries.data != 0)
        return entries.pattern.rows[stays], entries.pattern.columns[stays]

    def sum_duplicates(self) -> None:
        self._storage.make_canonical()

    sort_indices = sum_duplicates

    def sorted_indices(self) -> SparseMatrix:
        return SparseMatrix(self._storage.copy(keep_order=False), self._kind, self._is_transposed)

    def eliminate_zeros(self) -> None:
        """An entry that is zero here may not be at another point, so all stay."""

    prune = eliminate_zeros

    # Entries

    @property
    def _is_by_columns(self) -> bool:
        """Whether the storage's columns are the compressed axis."""
        return bool(self.format == "csc") != self._is_transposed

    def _triplets(self, *formats: str) -> Triplets:
        if self.format not in formats:
            raise AttributeError  # `__getattr__` then gives the remedy.
        return self._storage.triplets(None if self.format == "coo" else self._is_by_columns)

    def _coordinates(self, *formats: str) -> tuple[Value, Value]:
        triplets = self._triplets(*formats)
        return self._as_stored(triplets.rows, triplets.columns)

    @property
    def data(self) -> Array:
        return self._triplets("csr", "csc", "coo").data

    @data.setter
    def data(self, values: Any) -> None:
        old, values = self._triplets("csr", "csc", "coo"), lift(values)
        if values.shape != old.data.shape:
            raise InputError(f"This matrix stores {old.data.size} entries, not {values.shape}.")
        if values is not old.data:
            values = values if is_taped(values) and values.dtype.kind in "fc" else array(values)
            self._storage = Storage.sharing(old.shape, old.rows, old.columns, values)

    row = property(lambda self: self._coordinates("coo")[0])
    col = property(lambda self: self._coordinates("coo")[1])
    coords = property(lambda self: self._coordinates("coo")[-self.ndim :])
    indices = property(lambda self: self._coordinates("csr", "csc")[self.format == "csr"])
    indptr = property(lambda self: self._triplets("csr", "csc").starts[self._is_by_columns])

    def __getitem__(self, index: Any) -> Any:
        if self.ndim == 1:
            return self.reshape(1, -1)[0, index]
        found = indexing.get(self, index)
        if isinstance(found, Part):
            return matrix_of(*found)
        return found if self._kind.is_array or not found.ndim else as_matrix(found[None])

    def __setitem__(self, index: Any, source: Any) -> None:
        indexing.assign(
            self, index, operators.part_of(source) if operators.is_sparse(source) else lift(source)
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.shape[0]))

    def getrow(self, i: int) -> Any:
        return self[[i], :]

    def getcol(self, j: int) -> Any:
        return self[:, [j]]

    def setdiag(self, values: Any, k: int = 0) -> None:
        if not -self.shape[0] < k < self.shape[1]:
            raise InputError("k exceeds array dimensions")
        values, (rows, columns) = lift(values), indexing.diagonal_places(self.shape, k)
        if values.ndim:
            values = values[: len(rows)]
            rows, columns = rows[: len(values)], columns[: len(values)]
        self[rows, columns] = values


class _Untaped(UnsupportedError, AttributeError):
    pass


def matrix_of(entries: Entries, kind: Kind) -> SparseMatrix:
    return SparseMatrix(Storage(entries), kind)


def matrix_power(matrix: SparseMatrix, power: Any) -> Any:
    if matrix.shape[0] != matrix.shape[1] or power != int(power) or power < 0:
        raise InputError("A matrix power needs a square matrix, and a whole exponent from 0 up.")
    if power == 0:
        return matrix._kind.plain(sparse.eye_array(matrix.shape[0]))
    return matrix.copy() if power == 1 else matrix @ matrix_power(matrix, power - 1)

"""A taped matrix's operators, functions of entries, and reductions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np
from scipy import sparse

from tapekit.arrays.array import is_taped
from tapekit.arrays.functions.support import fixed
from tapekit.arrays.lifting import lift
from tapekit.arrays.matrices import as_matrix
from tapekit.arrays.recording import data_of
from tapekit.arrays.sparse import algebra, indexing, operators
from tapekit.arrays.sparse.base import MatrixBase
from tapekit.arrays.sparse.entries import Entries
from tapekit.arrays.sparse.layout import Layout
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.arrays.sparse.rearranging import result_format
from tapekit.arrays.sparse.storage import Storage
from tapekit.errors import InputError, UnsupportedError

_ENTRYWISE = np.sqrt, np.expm1, np.log1p, np.sin, np.tanh
_UNARY = *_ENTRYWISE, np.absolute, np.negative, np.conjugate
_REFLECTED = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.divide: "__rtruediv__",
    np.matmul: "__rmatmul__",
    np.equal: "__eq__",
    np.not_equal: "__ne__",
    np.less: "__gt__",
    np.greater: "__lt__",
    np.less_equal: "__ge__",
    np.greater_equal: "__le__",
}


def _arithmetic(symbol: Callable[..., Any]) -> tuple[Any, Any]:
    return (
        lambda self, other: operators.operate(symbol, self, other),
        lambda self, other: operators.operate(symbol, other, self),
    )


def _method(function: np.ufunc) -> Callable[..., Any]:
    return lambda self: self._entrywise(function)


def _comparison(symbol: Callable[[Any, Any], Any]) -> Any:
    """A comparison gives a mask, which sets a pattern. So it is a plain matrix, with a guard."""

    def compare(self: Arithmetic, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        entries, kind = self._paired(lambda a, b: 1.0 * symbol(a, b), symbol, other)._part()
        mask = entries.pattern.matrix(fixed(entries.data != 0)).copy()
        mask.eliminate_zeros()
        return kind.plain(mask)

    return compare


class Arithmetic(MatrixBase):
    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __matmul__, __rmatmul__ = _arithmetic(operator.matmul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    multiply = _arithmetic(np.multiply)[0]
    __eq__ = _arithmetic(operator.eq)[0]
    __ne__, __lt__, __gt__ = map(_comparison, (operator.ne, operator.lt, operator.gt))
    __le__, __ge__ = map(_comparison, (operator.le, operator.ge))
    __hash__ = None  # type: ignore[assignment]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            if ufunc in _UNARY:
                return -self if ufunc is np.negative else self._entrywise(ufunc)
            if ufunc in _REFLECTED and isinstance(inputs[0], np.ndarray | np.generic):
                # NumPy's own operators arrive here.
                return getattr(self, _REFLECTED[ufunc])(inputs[0])
        raise UnsupportedError(
            f"np.{ufunc.__name__} cannot be recorded for a sparse matrix in this way. Use an "
            f"operator or a method of the matrix, or apply it to A.data or A.toarray()."
        )

    def _scale(self, function: np.ufunc, other: Any) -> Any:
        """SciPy changes a matrix in place for a scalar, and else makes a new one."""
        if is_sparse(other) or (other := lift(other)).ndim:
            return NotImplemented
        self._storage.map_in_place(lambda data: function(data, other))
        if self.format == "lil":  # It stores nothing of a product with zero.
            self._storage.note((operator.mul, data_of(other)), drops_zeros=True)
        return self

    def _accumulate(self, symbol: Callable[..., Any], other: Any) -> Any:
        if self.format != "lil":
            return NotImplemented
        operator.setitem(self, np.s_[:, :], symbol(self, other))  # type: ignore[call-overload]
        return self

    __imul__: Any = partialmethod(_scale, np.multiply)
    __itruediv__: Any = partialmethod(_scale, np.divide)
    __iadd__: Any = partialmethod(_accumulate, operator.add)
    __isub__: Any = partialmethod(_accumulate, operator.sub)

    def _in_format_of(self, function: Callable[[Any], Any]) -> Any:
        """Itself, in the format in which SciPy gives `function(self)`."""
        if self.format not in ("lil", "dok"):
            return self
        return self.asformat(result_format(function, (self._kind, (2,) * self.ndim)))

    def _entrywise(self, function: Callable[[Any], Any]) -> Any:
        if function is np.conjugate:
            return self.conjugate()
        return self._in_format_of(abs)._summed()._mapped(function, is_linear=False)

    def __neg__(self) -> Any:
        return self._in_format_of(operator.neg)._mapped(np.negative)

    def __abs__(self) -> Any:
        return self._entrywise(np.absolute)

    def __pow__(self, exponent: Any) -> Any:
        return self.power(exponent) if self._kind.is_array else matrix_power(self, exponent)

    def power(self, n: Any) -> Any:
        n = lift(n)
        if n.ndim or not n > 0:
            raise InputError("The power of a sparse matrix's entries must be a positive scalar.")
        return self._entrywise(lambda data: data**n)

    def dot(self, other: Any) -> Any:
        return self @ other if is_sparse(other) or lift(other).ndim else self * other

    def conjugate(self, copy: bool = True) -> Any:
        return self._mapped(np.conjugate) if copy or self.dtype.kind == "c" else self

    def _complex_part(self, part: Callable[[Any], Any]) -> Any:
        result = self._in_format_of(np.real)._mapped(part)
        if self.format not in ("lil", "dok") and (part is np.real or self.dtype.kind == "c"):
            result._storage.shares_with(self._storage)
        return result

    conj = conjugate
    sqrt, expm1, log1p, sin, tanh = map(_method, _ENTRYWISE)
    real = property(lambda self: self._complex_part(np.real))
    imag = property(lambda self: self._complex_part(np.imag))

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

    def _extreme(self, function: Callable[[Any], Any], axis: None = None) -> Any:
        if axis is not None:
            raise UnsupportedError("A sparse max or min along an axis needs A.toarray().")
        data = self._summed()._storage.entries().data
        return function(data if data.size == np.prod(self.shape) else np.append(data, 0.0))

    def _paired(self, function: Callable[[Any, Any], Any], like: Any, other: Any) -> Any:
        """`function` of both operands' entries, where either has one. It must leave zeros so.
        `like` does that for SciPy's matrices."""
        unstored = np.float64(0) if is_sparse(other) else lift(other)
        if is_taped(unstored) or unstored.ndim or function(0.0, unstored) != 0:
            raise UnsupportedError("This result would not be sparse. Use A.toarray().")
        if not is_sparse(other):
            matrix = self._summed() if self.format in ("csr", "csc") else self.tocsr()
            entries, layout = matrix._part().entries, Layout(like, self._snapshot(), unstored)
            data = function(entries.data, unstored)
            return self._like(
                Storage(entries.with_data(data), layout.decided_by(data)), matrix._kind
            )
        a, b = self._part().entries, part_of(other).entries
        union = algebra.add(a, b).pattern
        data = function(*(algebra.picked(x, union.rows, union.columns) for x in (a, b)))
        return operators.computed(like, self, other, Entries(union, data))

    max: Any = partialmethod(_extreme, np.max)
    min: Any = partialmethod(_extreme, np.min)
    maximum: Any = partialmethod(_paired, np.maximum, lambda a, b: a.maximum(b))
    minimum: Any = partialmethod(_paired, np.minimum, lambda a, b: a.minimum(b))

    def diagonal(self, k: int = 0) -> Any:
        places = self._as_stored(*indexing.diagonal_places(self.shape, k))
        return algebra.picked(self._storage.entries(), *places)

    def trace(self, offset: int = 0) -> Any:
        return np.sum(self.diagonal(offset))


def matrix_power(matrix: Any, power: Any) -> Any:
    if matrix.shape[0] != matrix.shape[1] or power != int(power) or power < 0:
        raise InputError("A matrix power needs a square matrix, and a whole exponent from 0 up.")
    if power == 0:
        return matrix._kind.plain(sparse.eye_array(matrix.shape[0]))
    if power == 1:
        return matrix.copy()
    half = matrix_power(matrix, power // 2)
    return matrix @ half @ half if power % 2 else half @ half

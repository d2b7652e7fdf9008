"""What stands for an `np.matrix`, which SciPy's `_matrix` classes give for dense results."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array
from tapekit.arrays.lifting import lift
from tapekit.errors import UnsupportedError


class DenseMatrix(Array):
    """An array with two axes, for which `*` is the matrix product. So are its sums and slices."""

    @property
    def A(self) -> Any:
        return self.reshape(self.shape)

    @property
    def A1(self) -> Any:
        return self.reshape(-1)

    @property
    def T(self) -> Any:
        return as_matrix(np.transpose(self))

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if part.ndim == 1:
            is_column = isinstance(index, tuple) and isinstance(index[-1], int | np.integer)
            part = np.reshape(part, (-1, 1) if is_column else (1, -1))
        return as_matrix(part)

    def __mul__(self, other: Any) -> Any:
        return _product(self.A, other)

    def __rmul__(self, other: Any) -> Any:
        return _product(other, self.A)

    def __pow__(self, exponent: Any) -> Any:
        return as_matrix(np.linalg.matrix_power(self.A, exponent))

    def __imul__(self, other: Any) -> Any:
        self[...] = self * other
        return self

    def __ipow__(self, exponent: Any) -> Any:
        self[...] = self**exponent
        return self


def _keeping_class(name: str) -> None:
    method = getattr(Array, name)
    setattr(DenseMatrix, name, lambda self, *other: as_matrix(method(self, *other)))


for _name in ("add", "radd", "sub", "rsub", "truediv", "rtruediv", "neg", "pos", "abs", "matmul"):
    _keeping_class(f"__{_name}__")


def _product(left: Any, right: Any) -> Any:
    left, right = (x if hasattr(x, "tocsr") else lift(x) for x in (left, right))
    if not (left.shape and right.shape):
        return as_matrix(np.multiply(left, right))
    if right.ndim == 1:
        raise UnsupportedError("A dense matrix times a vector needs `@`, or a column for `*`.")
    return as_matrix((left if left.ndim == 2 else np.reshape(left, (1, -1))) @ right)


def as_matrix(dense: Any) -> Any:
    """A result that nothing else refers to, as a matrix if it has two axes."""
    if isinstance(dense, Array) and dense.ndim == 2:
        dense.__class__ = DenseMatrix
    elif isinstance(dense, np.ndarray) and dense.ndim == 2:
        return dense.view(np.matrix)
    return dense

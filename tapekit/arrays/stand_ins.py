"""`ndarray` and `matrix` for `tapekit.numpy`.

Programs ask for a value's type to tell a field from a number. With NumPy's own classes, a taped
field would silently take the branch for numbers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array
from tapekit.arrays.buffers import CONSTRUCTORS, IndexArray, as_buffer
from tapekit.arrays.dispatch import holds_taped
from tapekit.arrays.matrices import Matrix


class _StandIn(type):
    """A class that names the `_kinds` it stands for. Its subclasses are ordinary ones."""

    def __instancecheck__(cls, value: Any) -> bool:
        if "_kinds" not in vars(cls):
            return super().__instancecheck__(value)
        is_scalar = isinstance(value, Array) and not value.shape
        return isinstance(value, vars(cls)["_kinds"]) and not is_scalar

    def __subclasscheck__(cls, other: type) -> bool:
        if "_kinds" not in vars(cls):
            return super().__subclasscheck__(other)
        return issubclass(other, vars(cls)["_kinds"])

    def __eq__(cls, other: object) -> bool:
        is_matrix = other is Matrix and cls is not matrix
        kinds = vars(cls).get("_kinds", ())
        return cls is other or (any(other is kind for kind in kinds) and not is_matrix)

    def __hash__(cls) -> int:
        return hash(vars(cls)["_kinds"][0]) if "_kinds" in vars(cls) else super().__hash__()

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return vars(cls).get("_make", super().__call__)(*args, **kwargs)


class ndarray(np.ndarray[Any, Any], metaclass=_StandIn):
    """NumPy's. An `Array` with axes counts as an instance too."""

    _kinds = np.ndarray, Array, IndexArray, Matrix

    @staticmethod
    def _make(*args: Any, **kwargs: Any) -> Any:
        return as_buffer(np.ndarray(*args, **kwargs))


class matrix(np.matrix[Any, Any], metaclass=_StandIn):
    """NumPy's. One of an `Array` can take in taped values."""

    _kinds = np.matrix, Matrix

    @staticmethod
    def _make(data: Any, dtype: Any = None, copy: bool = True) -> Any:
        if not (isinstance(data, Array) or holds_taped([data])):
            return np.matrix(data, dtype, copy)
        array = CONSTRUCTORS[np.array if copy else np.asarray](data, dtype)
        if not isinstance(array, Array) or array.ndim > 2:
            return np.matrix(array)
        return Matrix(array if array.ndim == 2 else array.reshape(1, -1))

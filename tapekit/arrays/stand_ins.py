"""`matrix` for `tapekit.numpy`: a class that builds and recognises taped matrices too."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array
from tapekit.arrays.buffers import CONSTRUCTORS
from tapekit.arrays.matrices import MATRICES, Matrix
from tapekit.arrays.nests import holds_taped


class _StandIn(type):
    """Subclasses of `matrix` are ordinary ones."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, MATRICES) if cls is matrix else super().__instancecheck__(value)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _make(*args, **kwargs) if cls is matrix else super().__call__(*args, **kwargs)


class matrix(np.matrix[Any, Any], metaclass=_StandIn):
    """NumPy's. One that is made of an `Array` can take in taped values."""


def _make(data: Any, dtype: Any = None, copy: bool = True) -> Any:
    if not (isinstance(data, Array) or holds_taped([data])):
        return np.matrix(data, dtype, copy)
    array = CONSTRUCTORS[np.array if copy else np.asarray](data, dtype)
    if not isinstance(array, Array) or array.ndim > 2:
        return np.matrix(array)
    return Matrix(array if array.ndim == 2 else array.reshape(1, -1))

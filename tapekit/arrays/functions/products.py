"""Products of dense arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ops import matmul as ops


@implements(np.matmul)
def matmul(a: Any, b: Any) -> Any:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise InputError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
    return record(ops.matmul(a.shape, b.shape), a, b)


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    if not a.shape or not b.shape:
        return a * b
    if b.ndim <= 2:
        return a @ b
    columns = np.moveaxis(b, -2, 0)
    flat = a @ np.reshape(columns, (len(columns), np.prod(columns.shape[1:], dtype=int)))
    return np.reshape(flat, a.shape[:-1] + columns.shape[1:])

"""`expm_multiply`, for taped matrices, columns and times."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse import linalg

from tapekit.arrays.functions.support import in_doubles
from tapekit.arrays.recording import record
from tapekit.arrays.sparse.operands import is_sparse, part_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.exponential_action import ExponentialAction
from tapekit.scipy._plain import standing_for


@standing_for(linalg.expm_multiply)
def expm_multiply(
    A: Any,
    B: Any,
    start: Any = None,
    stop: Any = None,
    num: Any = None,
    endpoint: Any = None,
    traceA: Any = None,
) -> Any:
    if isinstance(A, linalg.LinearOperator) or is_sparse(B):
        raise UnsupportedError(
            "expm_multiply is recorded for a matrix A, and not a LinearOperator, and for a dense "
            "B. Pass the matrix itself, and B.toarray()."
        )
    a, b = part_of(A).entries, in_doubles(B)
    if b.ndim not in (1, 2) or a.shape != (len(b), len(b)):
        raise InputError(f"The shapes of A, {a.shape}, and of B, {b.shape}, are incompatible.")
    data, columns = in_doubles(a.data), b if b.ndim == 2 else b[:, None]
    op = ExponentialAction(a.pattern)

    def acted(entries: Any, x: Any) -> Any:
        return record(op, entries, x) if x.size else np.copy(x)

    if all(option is None for option in (start, stop, num, endpoint)):
        return np.reshape(acted(data, columns), b.shape)
    count, has_end = 50 if num is None else num, endpoint is None or bool(endpoint)
    if start is None or stop is None or count < 2:
        raise InputError("For several times, give start and stop, and at least two for num.")
    states, step = [acted(start * data, columns)], (stop - start) / (count - has_end) * data
    for _ in range(count - 1):
        states.append(acted(step, states[-1]))
    return np.reshape(np.stack(states), (count, *b.shape))

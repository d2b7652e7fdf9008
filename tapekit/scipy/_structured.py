"""`toeplitz` and the other matrices that `scipy.linalg` builds from a few entries.

For plain arguments, the results are buffers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg as _scipy

from tapekit.arrays.buffers import buffering
from tapekit.arrays.functions.support import take_flat
from tapekit.arrays.lifting import lift
from tapekit.arrays.registry import implements


def _column_and_row(c: Any, r: Any = None) -> tuple[Any, Any]:
    return c, np.conjugate(lift(c)) if r is None else r


def _placing(own: Callable[..., Any]) -> Callable[..., Any]:
    """The taped version of `own`, which only places entries, and so can run on positions."""

    @implements(own)
    def taped(*args: Any, **kwargs: Any) -> Any:
        entries: list[Any] = [np.zeros(1)]

        def numbers(given: Any) -> Any:
            if given is None:
                return None
            given, start = lift(given), sum(part.size for part in entries)
            entries.append(np.ravel(given))
            return start + np.arange(given.size).reshape(given.shape)

        if own is _scipy.toeplitz:
            args, kwargs = _column_and_row(*args, **kwargs), {}
        positions = own(*map(numbers, args), **{k: numbers(v) for k, v in kwargs.items()})
        return take_flat(np.concatenate(entries), positions)

    return buffering(own)


block_diag, circulant = _placing(_scipy.block_diag), _placing(_scipy.circulant)
hankel, toeplitz = _placing(_scipy.hankel), _placing(_scipy.toeplitz)

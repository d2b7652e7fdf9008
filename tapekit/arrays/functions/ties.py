"""Kinks that take one side of a tie."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.lifting import lift


def clipped(a: Any, low: Any, high: Any) -> Any:
    """`np.clip`, with at least one bound."""
    a = a if low is None else np.maximum(lift(a), low)
    return a if high is None else np.minimum(lift(a), high)

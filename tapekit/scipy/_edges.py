"""Continues an array past its edges, for filters and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapekit.arrays.origins import depends_on_taped
from tapekit.arrays.recording import data_of, record
from tapekit.ops import stencils


def is_filled(mode: str, fill: Any) -> bool:
    """Whether a lifted `fill` adds anything to zeros."""
    return mode == "constant" and bool(depends_on_taped(fill) or data_of(fill) != 0)


def extended(x: Any, widths: Sequence[tuple[int, int]], mode: str, fill: Any) -> Any:
    """As `np.pad`, in one operation for all axes."""
    wide = record(stencils.extend(x.shape, tuple(widths), mode), x)
    if not is_filled(mode, fill):
        return wide
    return np.where(np.pad(np.ones(x.shape, bool), widths), wide, fill)

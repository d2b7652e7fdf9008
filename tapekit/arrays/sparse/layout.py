"""The order in which `.data` lists a matrix's entries.

Programs pair the `.data` of `2 * A` with the `.indices` of `A`, so where SciPy keeps an order, a
taped matrix has to. Most never show their `.data`, so the order is worked out only when they do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapekit.ops.base import Value
from tapekit.ops.sparse_pattern import Pattern

Layout = Callable[[], tuple[Value, Value]]
"""Gives the row and the column of each entry of `.data`."""


def layout_of(plain: Any) -> Layout | None:
    """That of a SciPy matrix as it is now, with its stored zeros."""
    if plain.format == "coo":
        places = plain.row.copy(), plain.col.copy()
        return lambda: places
    if plain.format not in ("csr", "csc"):
        return None
    counts, indices, format = np.diff(plain.indptr), plain.indices[: plain.nnz].copy(), plain.format

    def expanded() -> tuple[Value, Value]:
        compressed = np.repeat(np.arange(len(counts)), counts)
        return (compressed, indices) if format == "csr" else (indices, compressed)

    return expanded


def places_of(pattern: Pattern, layout: Layout | None, by_columns: bool) -> tuple[Value, Value]:
    """Those of `layout`, if it has each of the pattern's entries once. Or else in sorted order."""
    if layout is not None:
        rows, columns = layout()
        found = pattern.find(rows, columns)
        if (np.bincount(found[found >= 0], minlength=pattern.nnz) == 1).all():
            return rows, columns
    order = np.argsort(pattern.columns if by_columns else pattern.rows, kind="stable")
    return pattern.rows[order], pattern.columns[order]

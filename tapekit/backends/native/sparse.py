"""Products with a matrix in compressed rows, as procedures."""

from __future__ import annotations

from math import prod

import numpy as np

from tapekit.backends.native.terms import Procedure, Term, Terms
from tapekit.ir.types import Shape, Value

_HEAD = """def kernel(table, first, last):
    x = array(table, 0)
    data = array(table, 1)
    starts = array(table, 2)
    indices = array(table, 3)
    y = array(table, 4)
"""

_BY_ROWS = """    for i in range({rows}):
        total = 0.0
        for k in range(load_index(starts, i), load_index(starts, i + 1)):
            total += load(data, k) * load(x, load_index(indices, k))
        store(y, i, total)
"""

_BY_ENTRIES = """    for i in range({size}):
        store(y, i, 0.0)
    for i in range({rows}):
        for k in range(load_index(starts, i), load_index(starts, i + 1)):
            j = load_index(indices, k)
            for c in range({count}):
                at = {count} * {written} + c
                store(y, at, load(y, at) + load(data, k) * load(x, {count} * {read} + c))
"""


def packed_indices(indices: Value) -> Value:
    """32-bit integers in the memory of doubles, as `load_index` reads them."""
    table = np.zeros(len(indices) // 2 + 1)
    table.view(np.int32)[: len(indices)] = indices
    return table


def sparse_product(
    terms: Terms, operands: tuple[Term, ...], rows: int, count: int, shape: Shape, transposed: bool
) -> Term:
    """`A @ x` or `A.T @ x` for `count` columns. The operands are `x`, and the data, `indptr` and
    `indices` of a matrix with so many `rows`. It adds in SciPy's order."""
    written, read = "ji" if transposed else "ij"
    loops = _BY_ENTRIES if transposed or count > 1 else _BY_ROWS
    source = loops.format(rows=rows, size=prod(shape), count=count, written=written, read=read)
    return terms.call(Procedure(_HEAD + source, 4 * count * operands[1].size), shape, *operands)

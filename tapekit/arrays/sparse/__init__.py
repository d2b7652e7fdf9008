"""Sparse matrices with taped entries, and SciPy's own where they meet a taped array.

A taped matrix has a fixed *pattern* of all entries that may ever be other than zero, and a taped
vector of their values. Read in this order:

1. `entries` is that pair, as a value that never changes. `algebra`, `rearranging` and `solving`
   record operations on it, and `operands` turns any matrix into one.
2. `storage` adds what a user can change. `edits` collects assignments, and `sharing` refuses a
   matrix whose `.data` SciPy would have shared with another that has changed.
3. `layout` tells which entries SciPy would store, and in what order, for `.data`, `.indices` and
   `.nnz`. `deferred` puts that question off for as long as the answer does not matter.
4. `matrix` is the class that users hold, made of `base`, `access` and `arithmetic`. `operators` and
   `indexing` do its work.
"""

from tapekit.arrays.sparse.matrix import SparseMatrix, matrix_of
from tapekit.arrays.sparse.operators import operate

__all__ = ["SparseMatrix", "matrix_of", "operate"]

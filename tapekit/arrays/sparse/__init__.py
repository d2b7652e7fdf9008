"""Sparse matrices with taped entries, and SciPy's own where they meet a taped array.

Begin with `entries`: a matrix as a value that never changes, on which `algebra`, `moving` and
`solving` record operations. A `storage` adds what users can change, with `edits` and `sharing`, and
what they can see of SciPy's own way of storing it, with `layout` and `deferred`.
`matrix` is what they hold, put together from `base`, `access` and `arithmetic`.
"""

from tapekit.arrays.sparse.matrix import SparseMatrix, matrix_of
from tapekit.arrays.sparse.operators import operate

__all__ = ["SparseMatrix", "matrix_of", "operate"]

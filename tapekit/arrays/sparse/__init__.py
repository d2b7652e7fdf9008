"""Sparse matrices with taped entries, and SciPy's own where they meet a taped array."""

from tapekit.arrays.sparse.matrix import SparseMatrix, matrix_of
from tapekit.arrays.sparse.operators import operate

__all__ = ["SparseMatrix", "matrix_of", "operate"]

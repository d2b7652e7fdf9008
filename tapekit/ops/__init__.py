"""The mathematics of each operation, on plain arrays. Nothing here knows of a tape.

Begin with `base`, which says what an operation is. The others, by subject:

- Entry by entry: `elementwise`, with its tables `ufuncs` and `special`; `masked`; `complex_parts`.
- Moving and adding entries: `moves`, `indexing`, `sums`, `extremes`.
- Products and transforms: `matmul`, `contraction`, `convolution`, `stencils`, `fourier`.
- Solves: `linear_solve` has the derivatives, for `dense_solve` and `sparse_solve`.
- Dense matrices: `matrices`, `dense_systems`, `determinants`, `factorisations`, `matrix_functions`.
- Eigenproblems: `eigen` has the derivatives, for the kinds of matrices in `pencils`; `clusters` and
  `kinks` serve repeated eigenvalues.
- Sparse matrices: `sparse_pattern`, `sparse_entries`, `sparse_products`, `sparse_sharing`; `cells`
  for finite elements.
- Others: `discrete` for what has no derivative, `custom` for a user's primitive, and `ownership`
  for when an array may be written in place.
"""

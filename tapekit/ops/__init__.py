"""The mathematics of each operation, on plain arrays. Nothing here knows of a tape.

Begin with the families, which build the rules of an `ir.op.Op` from less: `elementwise`, `linear`,
`multilinear` and `opaque`. Their derivatives are operations too, with `arithmetic` between them.
Any other rule is a formula on `symbolic` values. The operations, by subject:

- Entry by entry: the tables of `rules` in `ufuncs` and `special`; `complex_parts`.
- Moving and adding entries: `moves`, `indexing`, `sums`, `extremes`.
- Products and transforms: `matmul`, `contraction`, `convolution`, `stencils`, `fourier`.
- Solves: `linear_solve` has the derivatives, for `dense_solve` and `sparse_solve`.
- Dense matrices: `matrices`, `dense_systems`, `determinants`, `factorisations`, `matrix_functions`.
- Eigenproblems: `eigen` has the derivatives, for the kinds of matrices in `pencils`; `clusters` and
  `kinks` serve repeated eigenvalues, and `simple_eigen` higher orders.
- Sparse matrices: `sparse_pattern`, `sparse_entries`, `sparse_products`, `sparse_sharing`; `cells`
  for finite elements.
- Others: `discrete` for what has no derivative, and `custom` for a user's primitive.
"""

"""The mathematics of each operation, on plain arrays. Nothing here knows of a tape.

Begin with the families, each of which builds the rules of an `ir.op.Op` from less: `elementwise`,
`linear`, `multilinear`, and `opaque` with `tensors` and `unbatched`. Their derivatives are
operations too, joined by `arithmetic`. Any other rule is a formula on `symbolic` values. `base` has
what all of them share. The operations, by subject:

- Entry by entry: the tables of `rules` in `ufuncs` and `special`; `complex_parts`.
- Moving and adding entries: `moves`, `indexing`, `sums`, `extremes`.
- Products and transforms: `matmul`, `contraction`, `convolution`, `stencils`, `fourier`.
- Solves: `linear_solve` has the derivatives, for `dense_solve`, `sparse_solve` and `recurrence`.
  `null_spaces` serves singular ones.
- Dense matrices: `matrices`, `dense_systems`, `determinants`, `factorisations`, `matrix_functions`.
- Eigenproblems: `eigen` has the derivatives for the Hermitian ones of `pencils`. `clusters` and
  `kinks` serve repeated eigenvalues, and `simple_eigen` higher orders. `general_eigen` has all
  other matrices.
- Sparse matrices: `sparse_pattern`, `sparse_entries`, `sparse_products`, `sparse_sharing`,
  `exponential_action`; `cells` and `cell_matrices` for finite elements.
- Others: `discrete` for what has no derivative, `custom` for a user's primitive, and
  `foreign_values` and `clients` for the types of other libraries.
"""

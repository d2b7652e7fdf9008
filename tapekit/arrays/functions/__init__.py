"""Taped versions of NumPy's functions. Importing a module registers its functions.

Most are written with other taped functions, and so need no derivative rules. `support` has the
handling of arguments that they share. `special` loads at the first of SciPy's ufuncs.
"""

from tapekit.arrays.functions import (  # noqa: F401
    arithmetic,
    creation,
    einsum,
    fft,
    joining,
    lengths,
    linalg,
    padding,
    polynomials,
    products,
    quantiles,
    queries,
    reductions,
    scatter,
    selections,
    shapes,
    statistics,
    stencils,
    ufunc_methods,
)

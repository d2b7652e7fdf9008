"""Taped versions of NumPy's functions. Importing a module registers its functions."""

from tapekit.arrays.functions import (
    arithmetic,
    creation,
    einsum,
    joining,
    lengths,
    padding,
    polynomials,
    products,
    queries,
    reductions,
    scatter,
    selections,
    shapes,
    statistics,
    stencils,
    ufunc_methods,
)

__all__ = [
    "arithmetic",
    "creation",
    "einsum",
    "joining",
    "lengths",
    "padding",
    "polynomials",
    "products",
    "queries",
    "reductions",
    "scatter",
    "selections",
    "shapes",
    "statistics",
    "stencils",
    "ufunc_methods",
]

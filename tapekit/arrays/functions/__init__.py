"""Taped versions of NumPy's functions. Importing a module registers its functions."""

from tapekit.arrays.functions import arithmetic, creation, products, reductions, shapes

__all__ = ["arithmetic", "creation", "products", "reductions", "shapes"]

"""JAX on the tape, and functionals in JAX.

`call` begins in `calling.py`, and makes one of the `traces`. `as_function` is in `exporting.py`.
Both rest on `tapekit.bridges`.
"""

from tapekit.bridges import requiring as _requiring

with _requiring("jax", "JAX"):
    from tapekit.jax.calling import call
    from tapekit.jax.exporting import as_function

__all__ = ["as_function", "call"]

"""Records a JAX function."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tapekit.bridges.calling import Framework, Rebuild, name_of
from tapekit.errors import UnsupportedError
from tapekit.jax.traces import traced


class _Jax(Framework):
    title, traced = "JAX", staticmethod(traced)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)

    def to_numpy(self, tensor: Any) -> Any:
        if isinstance(tensor, jax.core.Tracer):
            raise UnsupportedError(
                "tapekit.jax.call records on a tape, and cannot run inside jax.jit or jax.grad. "
                "Make a functional of the model first, and give it to tapekit.jax.as_function."
            )
        return np.asarray(tensor)

    def opened(self, value: Any) -> tuple[list[Any], Rebuild] | None:
        if isinstance(value, dict | list | tuple):
            return None
        leaves, structure = jax.tree.flatten(value)
        return None if len(leaves) == 1 and leaves[0] is value else (leaves, structure.unflatten)


def call(function: Any, *args: Any) -> Any:
    """`function(*args)`, recorded as one block. It runs compiled, and in double precision.

    Args:
        function: A function that `jax.jit` could trace.
        args: Taped or plain values. They may be nested in lists, tuples, dicts, dataclasses and any
            other pytree, such as a network's parameters.

    Returns:
        The results as arrays, nested as the function gives them.

    >>> import jax.numpy as jnp
    >>> import tapekit as tk
    >>> tk.trace(lambda x: tk.jax.call(jnp.square, x), 3.0).derivative()
    6.0
    """
    return _Jax().record(name_of(function), function, args)

"""Between batched tangents, which sweeps use, and `tlm_matrix` lists, which blocks see."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tapekit.errors import InputError
from tapekit.graph.graph import Graph
from tapekit.ops.base import Shape, Value
from tapekit.sweeps.foreign_values import from_batch, shape_of, to_batch


def to_matrices(graph: Graph, slot: int, tangents: Value, columns: Sequence[Shape]) -> Value:
    """One new array for each input, of shape `value.shape + input.shape`."""
    if tangents is None:
        return None
    batch = np.moveaxis(to_batch(graph, slot, tangents), 0, -1)
    parts = np.split(batch, np.cumsum([prod(shape) for shape in columns])[:-1], axis=-1)
    return [part.reshape(batch.shape[:-1] + shape).copy() for part, shape in zip(parts, columns)]


def from_matrices(graph: Graph, slot: int, matrices: Value, columns: Sequence[Shape]) -> Value:
    if matrices is None:
        return None
    shape = shape_of(graph, slot)
    expected = [shape + column for column in columns]
    if not isinstance(matrices, list | tuple) or len(matrices) != len(columns):
        raise InputError(f"A tlm_matrix must be a list of {len(columns)}, one for each input.")
    parts = [np.zeros(e) if m is None else np.asarray(m) * 1.0 for m, e in zip(matrices, expected)]
    if (found := [part.shape for part in parts]) != expected:
        raise InputError(
            f"The entries of a tlm_matrix have shapes {found}. Each must have the shape of the "
            f"value followed by that of its input: {expected}."
        )
    flat = [part.reshape((*shape, prod(column))) for part, column in zip(parts, columns)]
    return from_batch(graph, slot, np.moveaxis(np.concatenate(flat, axis=-1), -1, 0))

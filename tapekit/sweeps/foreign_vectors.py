"""Values of foreign types as vectors, and batches of tangents as the `tlm_matrix` of a block."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from tapekit.errors import InputError, MissingRuleError
from tapekit.graph.graph import Graph
from tapekit.ir.types import Shape, Value
from tapekit.ops.foreign_values import entries_of, with_entries


def to_vector(variable: Any, value: Value) -> Value:
    try:
        return entries_of(variable.output, value)
    except NotImplementedError:
        raise _no_vectors(variable) from None


def from_vector(variable: Any, vector: Value) -> Value:
    try:
        return with_entries(variable.output._ad_copy(), vector)
    except NotImplementedError:
        raise _no_vectors(variable) from None


def _no_vectors(variable: Any) -> MissingRuleError:
    return MissingRuleError(
        f"A Jacobian needs the entries of a {type(variable.output).__name__}. Give that type "
        f"_ad_to_list, _ad_assign_numpy and _ad_copy, or use tlm() or derivative()."
    )


def shape_of(graph: Graph, slot: int) -> Shape:
    """A slot's shape in a Jacobian. A value of a foreign type counts as a vector."""
    spec, variable = graph.specs[slot], graph.variables[slot]
    shape: Shape = to_vector(variable, variable.output).shape if spec is None else spec.shape
    return shape


def to_batch(graph: Graph, slot: int, tangents: Value) -> Value:
    """The batched tangent of a slot as one array. That of a foreign type is given as a list."""
    if graph.specs[slot] is not None:
        return tangents
    variable, zero = graph.variables[slot], np.zeros(shape_of(graph, slot))
    return np.array([zero if t is None else to_vector(variable, t) for t in tangents])


def from_batch(graph: Graph, slot: int, batch: Value) -> Value:
    if graph.specs[slot] is not None:
        return batch
    return [from_vector(graph.variables[slot], row) if row.any() else None for row in batch]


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

"""The entries that this rank owns of a client's function or of a float, and sums over all ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
from pyadjoint.block_variable import BlockVariable

from tapekit.ir.types import Value
from tapekit.ops.clients import as_adjoint, blank_like, comm_of, is_client_function, local_arrays

Vector = np.ndarray[Any, Any]

GROSS = 0.02
"""The relative difference from which two values are not the same."""


def owned(value: Value) -> Vector:
    """A copy. `value` may also be an adjoint."""
    if isinstance(value, float | int):
        return np.array([float(value)])
    if hasattr(value, "dat"):
        return np.concatenate([np.ravel(part) for part in local_arrays(value)])
    vector = as_adjoint(value)
    return np.array(vector.array[: vector.index_map.size_local * vector.block_size])


def saved_entries(variable: Any, from_disk: bool = False) -> Vector | None:
    """Those of a real function as the tape holds it, if it does. It computes nothing."""
    like, saved = variable.output, variable._checkpoint
    while isinstance(getattr(saved, "other", None), BlockVariable):
        saved = saved.other._checkpoint  # After a.assign(b), that of `a` only refers to `b`.
    if from_disk and hasattr(saved, "restore"):
        saved = saved.restore()
    if not is_client_function(saved) or (entries := owned(saved)).dtype != np.float64:
        return None
    if not hasattr(saved, "dat") or saved.function_space() == like.function_space():
        return entries
    is_uniform = saved.ufl_element().family() == "Real" and not saved.ufl_shape
    return np.full(owned(like).size, entries[0]) if is_uniform else None


def with_owned(like: Value, entries: Vector, dual: bool = False) -> Value:
    """A new value, or if `dual` an adjoint."""
    if isinstance(like, float):
        return type(like)(entries[0])
    value, start = blank_like(like, dual), 0
    for part in local_arrays(value, writing=True):
        piece = entries[start : (start := start + part.size)]
        part.reshape(-1)[: piece.size] = piece
    if hasattr(value, "dat"):
        return value
    value.x.scatter_forward()
    return as_adjoint(value) if dual else value


class Distribution:
    """How the entries of some values, one after the other, are spread over the ranks."""

    def __init__(self, *values: Value) -> None:
        self.comm = next((comm_of(v) for v in values if not isinstance(v, float)), None)
        self.is_shared = np.concatenate(list(map(_is_shared, values)))
        """By entry: whether every rank holds it."""

    def dot(self, a: Vector, b: Vector) -> float:
        own, shared = ~self.is_shared, self.is_shared
        total = float(a[own] @ b[own])
        return (self.comm.allreduce(total) if self.comm else total) + float(a[shared] @ b[shared])

    def largest(self, a: Vector) -> float:
        local = np.max(np.abs(a), initial=0)
        return float(np.max(self.comm.allgather(local)) if self.comm else local)

    def direction(self, at: Vector) -> Vector:
        """In proportion to each entry, and positive, so that a smoothing solve still responds."""
        factors = np.random.default_rng(0).uniform(0.5, 1.5, at.size)
        sizes = np.where(at == 0, self.largest(at) or 1, np.abs(at))
        direction: Vector = np.where(self.is_shared, 1, factors) * sizes
        return direction


def _is_shared(value: Value) -> Vector:
    if not hasattr(value, "dat"):
        return np.full(owned(value).size, isinstance(value, float))
    parts = zip(value.dat, local_arrays(value))
    return np.concatenate([np.full(a.size, type(dat).__name__ == "Global") for dat, a in parts])

"""How many bytes a store holds for each of its slots."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.sweeps.store import ELSEWHERE, Store


def kept_bytes(store: Store) -> list[int]:
    """By slot. Memory that several values share counts for the first of them."""
    sizes, seen = [0] * len(store.values), set()
    for slot, value in enumerate(store.values):
        if value is None:
            continue
        if isinstance(value, float):  # Equal floats may be one object.
            sizes[slot] = 8
            continue
        if value is ELSEWHERE:
            value = getattr(store.graph.variables[slot], "raw", None)
        while type(value) is np.ndarray and type(value.base) is np.ndarray:
            value = value.base
        if id(value) not in seen:
            seen.add(id(value))
            sizes[slot] = size_of(value)
    return sizes


def size_of(value: Any) -> int:
    """The bytes of an array, or of the vector of a Firedrake or DOLFINx function. Else zero."""
    for holder in (value, getattr(value, "dat", None), getattr(getattr(value, "x", 0), "array", 0)):
        if isinstance(size := getattr(holder, "nbytes", None), int | np.integer):
            return int(size)
    return 8 if isinstance(value, float) else 0

"""Finds nodes that compute what an earlier one did, as a form does for each test function."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tapekit.graph.graph import Graph

_BY_VALUE = str, int, float, complex, np.dtype, np.generic


def first_copies(graph: Graph, nodes: Iterable[int], equal: Mapping[int, int]) -> dict[int, int]:
    """For the output of each repeat among `nodes`, the earliest slot with that value.

    `equal` says the same of leaves, and is part of the result.
    """
    first, wiring = dict(equal), graph.wiring
    seen: dict[Hashable, int] = {}
    kinds: dict[Hashable, int] = {}
    identities: dict[int, int] = {}
    for node in nodes:
        if (op := graph.ops[node]) is not None:
            (out,) = wiring.outputs[node]
            if id(op) not in identities:
                identities[id(op)] = kinds.setdefault(identity(op), len(kinds))
            key = identities[id(op)], *[first.get(slot, slot) for slot in wiring.inputs[node]]
            if seen.setdefault(key, out) != out:
                first[out] = seen[key]
    return first


def identity(op: Any) -> Hashable:
    """A key that is equal for operations of the same class with the same attributes."""
    kind = type(op)
    if getattr(kind, "__slots__", None) or not op.repeatable:
        return id(op)
    given = (item for item in vars(op).items() if not _is_derived(kind, item[0]))
    return kind, *[(name, _described(value)) for name, value in given]


def _is_derived(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), cached_property)


def _described(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value), *map(_described, value)
    if isinstance(value, dict):
        return dict, *map(_described, value.items())
    if isinstance(value, slice):
        return slice, _described((value.start, value.stop, value.step))
    # The text tells 0.0 from -0.0. The operation keeps any other object, and so its id, alive.
    return (type(value), repr(value)) if isinstance(value, _BY_VALUE) else id(value)

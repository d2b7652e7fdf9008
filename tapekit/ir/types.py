"""Values, and what is known of them before they are computed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

Value: TypeAlias = Any
"""An array, a NumPy scalar where there are no axes, or an object such as a factorisation."""
Values: TypeAlias = Sequence[Any]
Shape: TypeAlias = tuple[int, ...]
Mask: TypeAlias = tuple[bool, ...]
Indices: TypeAlias = np.ndarray[Any, Any]
"""A vector of integers, or of bools that choose entries."""
Slots: TypeAlias = tuple[int, ...]
"""A slot is the number of a value in a function."""


class Spec(NamedTuple):
    """The shape and type of a value. Both are the same at every point."""

    shape: Shape
    dtype: np.dtype[Any]
    size: int
    continuous: bool
    """False for masks and indices, which have no derivative."""


@lru_cache(maxsize=4096)
def make_spec(shape: Shape, dtype: np.dtype[Any]) -> Spec:
    return Spec(shape, dtype, int(np.prod(shape, dtype=object)), dtype.kind in "fc")


SCALAR = make_spec((), np.dtype(float))
OBJECT = make_spec((), np.dtype(object))


class Specs(Protocol):
    """By slot. None stands for a value of a type that is not tapekit's."""

    def __getitem__(self, slot: int, /) -> Spec | None: ...


def is_complex(spec: Spec | None) -> bool:
    return spec is not None and spec.dtype.kind == "c"


def is_continuous(spec: Spec | None) -> bool:
    return spec is None or spec.continuous

"""Copies, conversions, and new arrays like others."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array, is_live, wrap
from tapekit.arrays.lifting import lift, working_type
from tapekit.arrays.recording import data_of, record
from tapekit.arrays.registry import implements
from tapekit.ops.discrete import Query
from tapekit.ops.moves import Copy


@implements(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    a = lift(a)
    return record(Copy(a.shape, a.dtype, order), a)


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    """Floats stay in double precision. Integers and masks are computed again on each replay."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fc":
        return record(Query(lambda value: value.astype(dtype), "astype"), x)
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = np.real(x)
    dtype = working_type(dtype)
    return record(Copy(x.shape, dtype), x) if copy or dtype != x.dtype else x


def _like(function: Any) -> None:
    @implements(function, aliasing=True)
    def like(a: Array, *arguments: Any, **options: Any) -> Any:
        # An empty array's leftovers would make each one a constant of its own.
        make = np.zeros_like if function is np.empty_like else function
        made = make(np.asarray(data_of(a)), *arguments, **options)
        return wrap(made, taped=False) if made.dtype.kind in "fc" or is_live(a) else made


for _function in (np.zeros_like, np.ones_like, np.empty_like):
    _like(_function)


@implements(np.full_like, aliasing=True)
def full_like(a: Array, fill_value: Any, *arguments: Any, **options: Any) -> Any:
    result = np.zeros_like(a, *arguments, **options)
    if not result.shape:
        return result + fill_value
    result[...] = fill_value
    return result

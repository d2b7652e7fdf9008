"""Piecewise constant functions. A replay computes them again, and no derivative crosses them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array, root_of
from tapekit.arrays.functions.support import fixed, mask_of
from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.arrays.recording import data_of, record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.discrete import STOP_GRADIENT, Query

_NOISE_DECIMALS = 7
"""Rounding to so many decimals or more keeps a slope of 1. See `_with_slope`."""

# The names of each function's arguments. Those before the bar are arrays.
_SIGNATURES = {
    "a | axis keepdims where": (np.all, np.any),
    "a | axis keepdims": (np.argmax, np.argmin, np.nanargmax, np.nanargmin, np.count_nonzero),
    "a | axis kind order stable": (np.argsort,),
    "a | kth axis kind order": (np.argpartition,),
    "a | decimals": (np.round, np.around),
    "a b | rtol atol equal_nan": (np.isclose, np.allclose),
    "a v | side sorter": (np.searchsorted,),
    "a1 a2 | equal_nan": (np.array_equal, np.array_equiv),
    "element test_elements | assume_unique invert kind": (np.isin,),
    "keys | axis": (np.lexsort,),
    "x bins | right": (np.digitize,),
    "x |": (np.fix, np.isreal, np.iscomplex, np.isposinf, np.isneginf),
}


def _is_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return isinstance(value, list) or holds_overloaded(value)
    return isinstance(value, np.ndarray) or holds_overloaded([value])


def _with_slope(rounded: Any, x: Any) -> Any:
    """`rounded`, with a slope of 1. Such fine rounding is meant to clear noise, and its true slope
    of 0 would hold only between two steps."""
    if x.dtype.kind not in "fc":
        return rounded
    finite = np.where(np.isfinite(x), x, 0.0)
    return rounded + (finite - record(STOP_GRADIENT, finite))


def _register(function: Any, arrays: list[str], others: list[str]) -> None:
    @implements(function)
    def query(*args: Any, **kwargs: Any) -> Any:
        options = {**dict(zip(arrays + others, args)), **kwargs}
        if len(args) > len(arrays + others):
            raise UnsupportedError(f"Give the options of np.{function.__name__} by keyword.")
        operands = [lift(options.pop(name)) for name in arrays]
        # An option that is an array may be taped, or may be overwritten later.
        named = {name: lift(options.pop(name)) for name in others if _is_array(options.get(name))}
        if not named:
            result = record(Query(function, **options), *operands)
            is_tidying = options.get("decimals", 0) >= _NOISE_DECIMALS
            return _with_slope(result, operands[0]) if is_tidying else result
        names, count = list(named), len(arrays)

        def with_named(*xs: Any) -> Any:
            return function(*xs[:count], **dict(zip(names, xs[count:])), **options)

        return record(Query(with_named, function.__name__), *operands, *named.values())


_function: Any
for _signature, _functions in _SIGNATURES.items():
    for _function in _functions:
        _register(_function, *(side.split() for side in _signature.split("|")))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    shape = tuple(np.atleast_1d(fixed(shape)).tolist())
    return tuple(record(Query(np.unravel_index, shape=shape, order=order), lift(indices)))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Any:
    index = np.stack(np.broadcast_arrays(*multi_index))
    return record(Query(np.ravel_multi_index, dims=tuple(dims), mode=mode, order=order), index)


@implements(np.ix_)
def open_mesh(*args: Any) -> Any:
    vectors = [np.flatnonzero(x) if x.dtype == bool else x for x in map(lift, args)]
    if any(x.ndim != 1 for x in vectors):
        raise InputError("Cross index must be 1 dimensional")
    return np.meshgrid(*vectors, copy=False, sparse=True, indexing="ij")


def _of_the_pattern(function: Any) -> None:
    """Registers a function whose result's shape follows the values, which a replay checks."""
    implements(function)(lambda a: function(fixed(mask_of(a))))


for _function in (np.nonzero, np.flatnonzero, np.argwhere):
    _of_the_pattern(_function)


def _off_the_tape(function: Any) -> None:
    """Registers a function of shapes and types alone, whose result is the same at every point."""

    @implements(function, aliasing=True)
    def describe(*args: Any, **kwargs: Any) -> Any:
        def plain(value: Any) -> Any:
            return np.asarray(data_of(value)) if isinstance(value, Array) else value

        return function(*map(plain, args), **{name: plain(v) for name, v in kwargs.items()})


# fmt: off
for _function in (
    np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.result_type, np.common_type,
    np.can_cast, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from, np.einsum_path,
):
    _off_the_tape(_function)
# fmt: on


def _overlap(function: Any) -> None:
    @implements(function, aliasing=True)
    def overlap(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> bool:
        # Separate taped arrays share their data until one of them is written to.
        roots = [root_of(x) for x in (a, b) if isinstance(x, Array)]
        if any(root._taped for root in roots) and (len(roots) < 2 or roots[0] is not roots[1]):
            return False
        return bool(function(data_of(a), data_of(b), *args, **kwargs))


for _function in (np.shares_memory, np.may_share_memory):
    _overlap(_function)

"""The methods and attributes that an `Array` shares with an ndarray."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tapekit.arrays import aliases, callers, escapes, indexing, writing
from tapekit.arrays.array import Array
from tapekit.arrays.lifting import lift
from tapekit.errors import InputError, UnsupportedError

# Each is the function of that name, with the array as its first argument.
_AS_FUNCTIONS = """all any argmax argmin argpartition argsort choose cumprod cumsum
    diagonal dot max mean min nonzero prod put ravel repeat round searchsorted squeeze std sum
    swapaxes take trace var"""
_OF_THE_DATA = {"flags", "itemsize", "nbytes", "strides", "device"}


def _reshape(array: Array, *shape: Any, **options: Any) -> Any:
    return np.reshape(array, shape[0] if len(shape) == 1 else shape, **options)


def _transpose(array: Array, *axes: Any) -> Any:
    return np.transpose(array, axes[0] if len(axes) == 1 else axes or None)


def _astype(
    array: Array,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Any:
    dtype = np.dtype(dtype)  # None stands for float.
    if casting != "same_value" and not np.can_cast(array.dtype, dtype, casting):
        raise writing.CastError(f"Cannot cast {array.dtype} to {dtype} by the rule {casting!r}")
    result: Any = np.astype(array, dtype, copy=copy)
    if casting == "same_value" and np.any((result != array) & ~np.isnan(result)):
        raise InputError(f"could not cast 'same_value' {array.dtype} to {dtype}")
    is_laid_out = order in ("K", "A") or result.flags[f"{order}_CONTIGUOUS"]
    return result if is_laid_out else np.copy(result, order)


def _clip(array: Array, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
    return np.clip(array, min, max, out=out, **options)


def _conjugate(array: Array) -> Any:
    return np.conjugate(array) if array.dtype.kind == "c" else array


def _in_place(function: Callable[..., Any]) -> Callable[..., None]:
    def method(array: Array, *arguments: Any, **options: Any) -> None:
        array[...] = function(array, *arguments, **options)

    return method


def _view(array: Array, *kind: Any, **options: Any) -> Any:
    if all(each is np.ndarray or each is array.dtype for each in (*kind, *options.values())):
        return array[...]
    if escapes.is_bound(array) and not callers.is_below_library(sys._getframe(1)):
        (wanted, *_) = *kind, *options.values()
        if isinstance(wanted, type) and issubclass(wanted, np.ndarray):
            raise UnsupportedError(
                f"{wanted.__name__} is a subclass of ndarray, which cannot hold a taped value. "
                f"Keep the array in an attribute of an ordinary class."
            )
        raise UnsupportedError("A taped array cannot be viewed as another type. Use x.astype.")
    return np.asarray(array).view(*kind, **options)


METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_FUNCTIONS.split()},
    "astype": _astype,
    "clip": _clip,
    "conj": _conjugate,
    "conjugate": _conjugate,
    "compress": lambda array, condition, *rest, **more: np.compress(
        condition, array, *rest, **more
    ),
    "copy": lambda array, order="C": aliases.copied(array, order),
    "fill": lambda array, value: array.__setitem__(..., value),
    "flatten": lambda array, order="C": np.copy(np.ravel(array, order)),
    "item": lambda array, *index: escapes.to_plain(array, ".item()").item(*index),
    "partition": _in_place(np.partition),
    "reshape": _reshape,
    "sort": _in_place(np.sort),
    "to_numpy": lambda array: np.array(escapes.to_plain(array, ".to_numpy()")),
    "tobytes": lambda array, order="C": escapes.to_plain(array, ".tobytes()").tobytes(order),
    "tolist": lambda array: escapes.to_plain(array, ".tolist()").tolist(),
    "transpose": _transpose,
    "view": _view,
}

ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "T": np.transpose,
    "mT": np.matrix_transpose,
}


def names() -> set[str]:
    return {*METHODS, *ATTRIBUTES, *_OF_THE_DATA}


def attribute(array: Array, name: str) -> Any:
    if name in METHODS:
        return partial(METHODS[name], array)
    if name in ATTRIBUTES:
        return ATTRIBUTES[name](array)
    if name == "resize":
        return partial(_resize, array)
    if name in _OF_THE_DATA:
        return getattr(np.asarray(array._current()), name)
    if not escapes.is_bound(array):
        plain = np.asarray(array)  # It is a view, and so has a base of its own.
        return getattr(array._current() if name == "base" else plain, name)
    raise UntapedAttributeError(
        f"ndarray.{name} has no taped version. Off the tape, on purpose, it is x.value.{name}."
    )


class UntapedAttributeError(UnsupportedError, AttributeError):
    """Refuses an attribute that has no taped version, in a way that `hasattr` survives."""


def _resize(array: Array, *lengths: Any, refcheck: bool = True) -> None:
    shape = lengths[0] if len(lengths) == 1 else lengths
    if np.prod(shape) != array.size:
        raise UnsupportedError(
            "An Array cannot change its size in place. Write a = np.resize(a, shape), which "
            "repeats entries, or use np.pad or a slice."
        )
    set_shape(array, shape)


def set_shape(array: Array, shape: Any) -> None:
    """The array becomes a view of what it was."""
    if array._has_views:
        raise UnsupportedError(
            "The shape of an Array cannot be set once it was sliced or transposed. "
            "Write x = x.reshape(shape)."
        )
    old = object.__new__(Array)
    old.__dict__ = dict(vars(array))
    reshaped = np.reshape(old, shape, copy=False)
    array.__dict__ = dict(vars(reshaped))


def set_part(array: Array, real: Any, imaginary: Any) -> None:
    array[...] = real + 1j * imaginary if array.dtype.kind == "c" else real


class Flat:
    """`x.flat`."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self._next = 0

    def __len__(self) -> int:
        return self.array.size

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        """Each entry is read when its turn comes, so a loop sees its own writes."""
        if self._next >= self.array.size:
            raise StopIteration
        self._next += 1
        return self.array[np.unravel_index(self._next - 1, self.array.shape)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(np.ravel(self.array), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(x, Flat) for x in args):
            return NotImplemented
        return function(*(x.copy() if isinstance(x, Flat) else x for x in args), **kwargs)

    def __eq__(self, other: Any) -> Any:
        return self[:] == other

    def __ne__(self, other: Any) -> Any:
        return self[:] != other

    def copy(self) -> Any:
        return self[:]

    def __getitem__(self, index: Any) -> Any:
        return np.ravel(self.array)[index].copy()

    def __setitem__(self, index: Any, source: Any) -> None:
        writing.check_writable(self.array)
        positions = indexing.locate((self.array.size,), index)
        source = lift(source)
        if not source.size:
            return
        if source.size not in (1, positions.size):
            source = np.ravel(source)[np.arange(positions.size) % source.size]
        source = np.reshape(source, () if source.size == 1 else positions.shape)
        strides = np.cumprod((1, *self.array.shape[:0:-1]))[::-1]
        self.array[tuple(positions // s % n for s, n in zip(strides, self.array.shape))] = source

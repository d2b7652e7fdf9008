"""`.data` and the indices of a matrix, before the program has depended on which entries they list.

SciPy drops zeros, so a program that reads these arrays holds only where the same entries are zero.
But `A.data *= 2`, or clearing the row between two entries of `.indptr`, does the same to the matrix
whichever are listed. Such uses go to the matrix, and hold at every point. Any other use *settles*
the array: it becomes an ordinary one, as SciPy would list it, and replays check that list.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays.array import Array, wrap
from tapekit.arrays.lifting import lift
from tapekit.arrays.nests import is_recorded
from tapekit.arrays.sparse.layout import Layout

if TYPE_CHECKING:
    from tapekit.arrays.sparse.storage import Storage

_LINEAR = np.multiply, np.divide, np.negative, np.positive, np.conjugate
_SCALARS = Array, int, float, complex, np.number
_OPERATORS = {"mul": np.multiply, "truediv": np.divide, "pow": np.power}
# What can be asked of a deferred array without settling it, beside its class's own names.
_UNSETTLING = {"__class__", "_root", "_taped", "_origin"}
_set_class = vars(object)["__class__"].__set__


class Deferred(Array):
    """It has none of an array's attributes yet, and asking for one settles it."""

    _origin: Any

    def __init__(self, origin: Any) -> None:
        self._origin = origin

    def __getattribute__(self, name: str) -> Any:
        kind = type(self)
        if name not in _UNSETTLING and name not in vars(kind) and name not in vars(Deferred):
            kind._settle(self)
        return object.__getattribute__(self, name)

    def _settle(self) -> None:
        raise NotImplementedError

    def _become(self, array: Array) -> None:
        _set_class(self, Array)
        del self._origin
        self.__dict__.update(array.__dict__)


class Indices(Deferred):
    """Its origin is a layout, a name such as "indptr", and the axis of the storage that it is of.
    An entry of `indptr` has its position as a fourth item."""

    _taped = False

    def __init__(self, origin: tuple[Any, ...], read: Callable[[], Any]) -> None:
        self._origin = origin, read

    def _settle(self) -> None:
        self._become(wrap(np.asarray(self._origin[1]()), taped=False))

    def copy(self) -> Indices:
        origin, read = self._origin
        return Indices(origin, lambda: read().copy())

    def __getitem__(self, index: Any) -> Any:
        origin, read = self._origin
        if origin[1] == "indptr" and type(index) in (int, np.int32, np.int64) and index >= 0:
            return Indices((*origin, int(index)), lambda: read()[index])
        return read()[index]


def origin_of(indices: Any) -> tuple[Any, ...] | None:
    return indices._origin[0] if type(indices) is Indices else None


def _operator(name: str, ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Data, *other: Any) -> Any:
        function = _keeping_zeros(self, ufunc, (*other, self) if is_reflected else (self, *other))
        if function is None:
            return getattr(Array, name)(self, *other)
        return self._origin.mapped(function).data()

    return apply


def _in_place(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    def apply(self: Data, other: Any) -> Any:
        function = _keeping_zeros(self, ufunc, (self, other))
        if function is None or np.result_type(self.dtype, lift(other).dtype) != self.dtype:
            return getattr(Array, name)(self, other)
        self._origin.map_in_place(function)
        return self

    return apply


class Data(Deferred):
    """The `.data` of the storage that is its origin."""

    _origin: Storage

    def _settle(self) -> None:
        self._origin.triplets()

    def _peek(self) -> Any:
        return self._origin.plain().data

    ndim = property(lambda self: 1)
    dtype = property(lambda self: self._origin.dtype)
    value = property(_peek)

    def __str__(self) -> str:
        return str(self._peek())

    def __repr__(self) -> str:
        return repr(wrap(self._peek()))

    def copy(self) -> Any:
        return self._origin.copy().data()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_call = method == "__call__" and not options and type(self) is Data
        function = _keeping_zeros(self, ufunc, inputs) if is_call else None
        if function is None:
            return Array.__array_ufunc__(self, ufunc, method, *inputs, **options)
        return self._origin.mapped(function).data()

    __neg__, __abs__ = _operator("__neg__", np.negative), _operator("__abs__", np.absolute)
    __rmul__ = _operator("__rmul__", np.multiply, is_reflected=True)
    __mul__, __truediv__, __pow__ = (_operator(f"__{n}__", u) for n, u in _OPERATORS.items())
    __imul__, __itruediv__, __ipow__ = (_in_place(f"__i{n}__", u) for n, u in _OPERATORS.items())

    def __getitem__(self, index: Any) -> Any:
        return self if _is_whole(index) else Array.__getitem__(self, index)

    def __setitem__(self, index: Any, source: Any) -> None:
        storage = self._origin
        is_zero = type(source) in (int, float) and source == 0
        if not annotate_tape():
            Array.__setitem__(self, index, source)
        elif _is_whole(index) and is_listed_by(source, storage.layout, storage.dtype):
            if source is not self:
                storage.map_in_place(lambda data: source._origin.entries().data)
        elif is_zero and (block := _lines(index, storage)) is not None:
            storage.clear_stored(*block)
        else:
            Array.__setitem__(self, index, source)


def is_listed_by(data: Any, layout: Layout, dtype: Any = None) -> bool:
    """Whether `data` is deferred, and lists the entries of that layout."""
    return type(data) is Data and data._origin.layout is layout and dtype in (None, data.dtype)


def _is_whole(index: Any) -> bool:
    return index is ... or (
        type(index) is slice and index.start is index.stop is index.step is None
    )


def _lines(index: Any, storage: Storage) -> list[Any] | None:
    """The rows and columns of `data[indptr[i] : indptr[j]]`."""
    if type(index) is not slice or index.step is not None:
        return None
    start, stop = origin_of(index.start), origin_of(index.stop)
    if not (start and stop and len(start) == len(stop) == 4 and start[:3] == stop[:3]):
        return None
    layout, _, axis, _ = start
    if layout is not storage.layout or max(start[3], stop[3]) > storage.shape[axis]:
        return None
    block = list(map(np.arange, storage.shape))
    block[axis] = np.arange(start[3], stop[3])
    return block


def _keeping_zeros(data: Data, ufunc: np.ufunc, inputs: Any) -> Callable[[Any], Any] | None:
    """The ufunc as a function of the entries, if it leaves a zero as it is at every point."""
    others = [x for x in inputs if x is not data]
    if not (annotate_tape() and ufunc.nout == 1 and ufunc.signature is None):
        return None
    if not all(type(x) is not Data and isinstance(x, _SCALARS) for x in others):
        return None
    is_scaling = len(others) == 1 and (ufunc is np.multiply or inputs[0] is data)
    is_linear = ufunc in _LINEAR and (is_scaling or ufunc.nin == 1)
    if any(map(np.ndim, others)) or (data._origin.layout.may_repeat and not is_linear):
        return None
    if any(map(is_recorded, others)) and not is_linear:
        return None

    def function(values: Any) -> Any:
        return ufunc(*(values if x is data else x for x in inputs))

    if is_linear:
        return function
    with np.errstate(all="ignore"):
        zero = function(np.zeros((), data.dtype))
    return function if zero.dtype.kind in "fc" and zero == 0 else None

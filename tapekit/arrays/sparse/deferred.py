"""`.data` and the indices of a matrix, before the program has depended on which entries they list.

SciPy drops zeros, so a program that reads these arrays holds only where the same entries are zero.
But `A.data *= 2`, `A.data[A.indices == 0] = 0` or `A.data.sum()` mean the same whichever zeros are
listed. Such uses go to all entries of the pattern, and hold at every point. Any other use *settles*
the array: it becomes an ordinary one, as SciPy would list it, and replays check that list.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partialmethod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays.array import Array, wrap
from tapekit.arrays.nests import is_taped_value
from tapekit.arrays.plain_types import set_type
from tapekit.arrays.sparse.algebra import picked
from tapekit.arrays.sparse.layout import Layout
from tapekit.ops.sparse_pattern import Pattern

if TYPE_CHECKING:
    from tapekit.arrays.sparse.storage import Storage

_SCALARS = Array, int, float, complex, np.number
_LINEAR = np.add, np.subtract, np.negative, np.positive, np.conjugate, np.copy
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
}
_TESTS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "invert": np.invert},
}
_PREDICATES = {*_TESTS.values(), np.isfinite, np.isinf, np.isnan, np.isin}
_UNSETTLING = {"__class__", "_root", "_taped", "_origin"}
"""What can be asked of a deferred array without settling it, beside its class's own names."""


class Deferred(Array):
    """An array that is not made yet. Reading any of an array's attributes settles it."""

    _origin: Any

    def __init__(self, origin: Any) -> None:
        self._origin = origin

    def __getattribute__(self, name: str) -> Any:
        kind = type(self)
        if name not in _UNSETTLING and name not in vars(kind) and name not in vars(Deferred):
            kind._settle(self)
        return object.__getattribute__(self, name)

    def _settle(self) -> None:
        found = self._origin.read()
        self._become(found if isinstance(found, Array) else wrap(np.asarray(found), taped=False))

    def _become(self, array: Array) -> None:
        set_type(self, Array)
        self.__dict__ = dict(array.__dict__)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        result = _unsettled(ufunc, inputs) if method == "__call__" and not options else None
        return (
            Array.__array_ufunc__(self, ufunc, method, *inputs, **options)
            if result is None
            else result
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = None if kwargs else _unsettled(function, args)
        return (
            Array.__array_function__(self, function, types, args, kwargs)
            if result is None
            else result
        )

    def _method(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    all: Any = partialmethod(_method, np.all)
    any: Any = partialmethod(_method, np.any)
    sum: Any = partialmethod(_method, np.sum)


def _operator(name: str, ufunc: np.ufunc, is_reflected: bool = False) -> None:
    def apply(self: Deferred, *other: Any) -> Any:
        result = _unsettled(ufunc, (*other, self) if is_reflected else (self, *other))
        return getattr(Array, name)(self, *other) if result is None else result

    setattr(Deferred, name, apply)


class Reading(NamedTuple):
    """How to make deferred indices, or a deferred mask."""

    layout: Layout
    read: Callable[[], Any]
    """Gives SciPy's array, and has replays check the layout."""
    on_pattern: Callable[[Pattern], Any] | None = None
    """Gives an item for each entry of a pattern."""
    name: str = "mask"
    axis: int = 0
    """Of indices: the storage's axis that they count along."""
    position: int | None = None
    """Of an entry of `indptr`."""
    pattern: Pattern | None = None
    of_zero: Any = None
    """Of a test of the data alone: their pattern, and its result for a zero."""


class Indices(Deferred):
    """Deferred `.indices`, `.indptr`, `.row` or `.col`."""

    _origin: Reading
    _taped = False

    def copy(self) -> Indices:
        origin = self._origin
        return Indices(origin._replace(read=lambda: origin.read().copy()))

    def __getitem__(self, index: Any) -> Any:
        origin = self._origin
        if origin.name == "indptr" and type(index) in (int, np.int32, np.int64):
            return Indices(origin._replace(read=lambda: origin.read()[index], position=int(index)))
        return origin.read()[index]


class Mask(Deferred):
    """A deferred test of each entry's indices or value."""

    _origin: Reading

    def __init__(self, origin: Reading, is_taped: bool) -> None:
        self._origin, self._taped = origin, is_taped


class Data(Deferred):
    """The deferred `.data` of a storage."""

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

    def __getitem__(self, index: Any) -> Any:
        return self if _is_whole(index) else Array.__getitem__(self, index)

    def __setitem__(self, index: Any, source: Any) -> None:
        if not (annotate_tape() and _written(self._origin, index, source)):
            Array.__setitem__(self, index, source)


def _in_place(name: str, ufunc: np.ufunc) -> None:
    def apply(self: Data, other: Any) -> Any:
        result = _unsettled(ufunc, (self, other))
        if result is not None and _written(self._origin, ..., result):
            return self
        return getattr(Array, name)(self, other)

    setattr(Data, name, apply)


for _name, _ufunc in {**_ARITHMETIC, **_TESTS, "neg": np.negative, "abs": np.absolute}.items():
    _operator(f"__{_name}__", _ufunc)
for _name, _ufunc in _ARITHMETIC.items():
    _operator(f"__r{_name}__", _ufunc, is_reflected=True)
    _in_place(f"__i{_name}__", _ufunc)
_operator("__matmul__", np.matmul)


def reading_of(value: Any) -> Reading | None:
    return value._origin if type(value) in (Indices, Mask) else None


def is_listed_by(data: Any, layout: Layout) -> bool:
    """Whether `data` is deferred, and lists the entries of that layout."""
    return type(data) is Data and data._origin.layout is layout


def _is_whole(index: Any) -> bool:
    is_slice = type(index) is slice
    return index is ... or (is_slice and index.start is index.stop is index.step is None)


def _written(storage: Storage, index: Any, source: Any) -> bool:
    """Make the write `data[index] = source`, if it is the same whichever zeros are listed.

    Gives whether it did.
    """
    if _is_whole(index) and is_listed_by(source, storage.layout):
        if source.dtype != storage.dtype or source._origin.pattern is not storage.pattern:
            return False
        if source._origin is not storage:
            storage.map_in_place(lambda data: source._origin.values)
        return True
    if not (type(source) in (int, float) and source == 0):
        return False
    if type(index) is Mask and index._origin.layout is storage.layout:
        mask = index._origin.on_pattern(storage.pattern)  # type: ignore[misc]
        storage.map_in_place(lambda data: np.where(mask, 0.0, data))
        return True
    if type(index) is not slice or index.step is not None:
        return False
    start, stop = reading_of(index.start), reading_of(index.stop)
    if not (start and stop and start.layout is stop.layout is storage.layout):
        return False
    if start.position is None or stop.position is None or start.axis != stop.axis:
        return False
    block, ends = list(map(np.arange, storage.shape)), range(storage.shape[start.axis] + 1)
    block[start.axis] = np.arange(ends[start.position], ends[stop.position])
    storage.clear_stored(*block)
    return True


def _unsettled(function: Any, inputs: Any) -> Any:
    """`function(*inputs)`, if that is the same whichever zeros are listed. Or else None."""
    lists = [x for x in inputs if issubclass(type(x), Deferred)]
    others = [x for x in inputs if not issubclass(type(x), Deferred)]
    if not annotate_tape() or len({id(x._origin.layout) for x in lists}) != 1:
        return None
    if function is np.isin and len(inputs) == 2 and len(lists) == 1 and inputs[0] is lists[0]:
        return (
            None if is_taped_value(others[0]) else _mask(function, (lists[0], np.array(others[0])))
        )
    if not all(isinstance(x, _SCALARS) and not np.ndim(x) for x in others):
        return None
    if function in _PREDICATES:
        return _mask(function, inputs)
    if function in (np.all, np.any) and type(inputs[0]) is Mask and len(inputs) == 1:
        origin: Any = inputs[0]._origin
        is_neutral = origin.pattern is not None and origin.of_zero == (function is np.all)
        return function(origin.on_pattern(origin.pattern)) if is_neutral else None
    if any(type(x) is not Data for x in lists) or len({id(x._origin.pattern) for x in lists}) != 1:
        return None
    return _of_data(function, inputs, lists, others)


def _of_data(function: Any, inputs: Any, lists: list[Any], scalars: list[Any]) -> Any:
    storage = lists[0]._origin
    is_scaling = len(scalars) == 1 and (
        function is np.multiply or (function is np.divide and inputs[0] is lists[0])
    )
    is_linear = is_scaling or (function in (*_LINEAR, np.sum) and not scalars)
    if not is_linear and (storage.layout.may_repeat or any(map(is_taped_value, scalars))):
        return None

    def applied(values_of: Callable[[Any], Any]) -> Any:
        return function(*(values_of(x) if type(x) is Data else x for x in inputs))

    if function in (np.sum, np.linalg.norm, np.dot, np.vdot, np.matmul):
        return None if scalars else applied(lambda x: x._origin.values)
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    if not (is_ufunc or function in (np.copy, np.clip, np.nan_to_num)):
        return None
    if not is_linear:
        with np.errstate(all="ignore"):
            zero = applied(lambda x: np.zeros((), x.dtype))
        if zero.dtype.kind not in "fc" or zero != 0:
            return None
    return storage.mapped(lambda _: applied(lambda x: x._origin.values)).data()


def _mask(function: Any, inputs: Any) -> Mask | None:
    """A test of each entry's indices or value."""
    readings = [_reading_of_data(x._origin) if type(x) is Data else reading_of(x) for x in inputs]
    known = [reading for reading in readings if reading is not None]
    is_logical = function in (np.bitwise_and, np.bitwise_or, np.invert)
    if any(r.on_pattern is None or is_logical != (r.name == "mask") for r in known):
        return None
    if is_logical and len(known) < len(inputs):
        return None
    scalars = [
        np.copy(x) if isinstance(x, Array) and not r else x for x, r in zip(inputs, readings)
    ]

    def applied(values_of: Callable[[Any], Any]) -> Any:
        return function(*(values_of(r) if r else x for x, r in zip(scalars, readings)))

    origin = Reading(
        known[0].layout,
        lambda: applied(lambda reading: reading.read()),
        lambda pattern: applied(lambda reading: reading.on_pattern(pattern)),
    )
    is_plain = not any(is_taped_value(x) for x, r in zip(inputs, readings) if not r)
    if len(known) == 1 and known[0].pattern and is_plain:
        origin = origin._replace(pattern=known[0].pattern, of_zero=applied(attrgetter("of_zero")))
    return Mask(origin, any(map(is_taped_value, inputs)))


def _reading_of_data(storage: Storage) -> Reading:
    """As it is now, whatever is written into it later."""
    copy = storage.mapped(lambda values: values)

    def on_pattern(pattern: Pattern) -> Any:
        return picked(copy.entries(), pattern.rows, pattern.columns)

    known = None if storage.layout.may_repeat else on_pattern
    zero = np.zeros((), storage.dtype)
    return Reading(
        copy.layout, lambda: copy.triplets().data, known, "data", 0, None, copy.pattern, zero
    )

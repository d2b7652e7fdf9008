"""The taped array. It wraps an ndarray, because a subclass of one falls off the tape silently.

A *root* holds data. A *view* holds a parent and the operation that picks it out, and so sees every
write. The tape may share a taped root's data, which is therefore copied before a write unless
nothing else refers to it. A *constant* root is one that no taped value has been written into: it
behaves as an ndarray.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from pyadjoint import annotate_tape, stop_annotating

from tapekit.arrays import callers, plain_types
from tapekit.arrays.vector import Vector
from tapekit.context import THREAD
from tapekit.ops.base import Shape, Value
from tapekit.tape.variables import Anchor, Home


def _unary(ufunc: np.ufunc) -> Callable[[Array], Any]:
    return lambda self: ufuncs.apply_ufunc(ufunc, self)


def _comparison(ufunc: np.ufunc, symbol: Callable[..., Any]) -> Callable[[Array, Any], Any]:
    def compare(self: Array, other: Any) -> Any:
        result = ufuncs.operate(ufunc, symbol, self, other, other)
        return buffers.offspring(result) if type(result) is np.ndarray else result

    return compare


def _arithmetic(ufunc: np.ufunc, symbol: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """An operator, its reflection, and its augmented assignment."""

    def direct(self: Array, other: Any) -> Any:
        return ufuncs.operate(ufunc, symbol, self, other, other)

    def reflected(self: Array, other: Any) -> Any:
        return ufuncs.operate(ufunc, symbol, other, self, other)

    def augmented(self: Array, other: Any) -> Any:
        return ufuncs.operate_in_place(ufunc, symbol, self, other)

    return direct, reflected, augmented


class Array(Vector):
    """An array whose operations are recorded. Make one with `tapekit.array`."""

    _shape: Shape
    _held: Value
    """Of a root: an ndarray, or a NumPy scalar if it has no axes. Not named `_data`, which
    `np.ma` reads from any object that has it."""
    _taped = True
    """Of a root: False for a constant."""
    _version = 0
    """Of a root: how often it was written to. Of a view: that count when `_variable` was made."""
    _parent: Array | None = None
    _root: Array | None = None
    _view: Any = None
    """Of a view: the operation that picks it out of its parent."""
    _writable = True
    _is_zero_dimensional = False
    """Whether it stands for an ndarray without axes, and not for a scalar. See `aliases`."""
    _variable: Any = None
    """Its block variable, which is made when it is first needed."""
    _tape: Any = None
    """The tape that computed it, which must live as long as it does."""
    _is_input = False
    """Whether `tapekit.array` made it."""
    _read_as_constant: tuple[Home, ...] = ()
    """Of a root: the recordings that took its values as constants."""
    _lent = False
    """Whether the data of this constant was handed out as a plain array."""
    _watched: Any = None
    """Of a root: the views that the next write has to store in it. See `views`."""
    _chosen_by: tuple[Array, ...] = ()
    """Of a view: the taped integers that picked it out."""
    _has_views = False
    _depth = 0
    """Of a view: how many views lie between it and the root, itself included."""
    _origin: Any = None
    """Of a root without a variable: what it was computed from off the tape. See `origins`."""
    _thread: int | None = None
    """Of a taped root that no tape computed: the key of the thread that made it."""
    _remains: Any = None
    """Of a root: what a paused tape still knows of it after a write. See `paused`."""
    _leaves: Any = None
    """Of a root: its variables since a write off the tape outdated a control. See `paused`."""
    _placeholder: Any = None
    """Of a root: pyadjoint's `Placeholder`, through which it is read until it is written to."""
    _name: str | None = None

    __array_priority__ = 100.0
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, values: Any, name: str | None = None) -> None:
        self.__dict__.update(vars(lifting.array(values, name)))

    def _current(self) -> Value:
        if self._parent is None:
            return self._held
        return self._view.forward(self._parent._current())

    @property
    def value(self) -> np.ndarray[Any, Any]:
        """The value at recording time. It is read-only, and later writes do not change it."""
        data = self._current()
        return read_only(data if is_taped(self) else data.copy())

    @property
    def tf_name(self) -> str | None:
        """Its label in pictures and errors."""
        return self._name

    @tf_name.setter
    def tf_name(self, name: str | None) -> None:
        self._name = name
        if self._variable is not None:
            self._variable.tf_name = name

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._current().dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    __class__ = property(plain_types.plain_class)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of unsized object")
        if callers.is_in(sys._getframe(1), "scipy.sparse._construct") and is_live(self):
            escapes.to_ndarray(self, None, None)  # `diags` would fail with an error of its own.
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    if not TYPE_CHECKING:
        __len__, __iter__ = map(plain_types.NotOfScalars, (__len__, __iter__))

    def __getitem__(self, index: Any) -> Any:
        part = indexing.get(self, index)
        if not annotate_tape() and callers.is_in(sys._getframe(1), "scipy."):
            return part._current() if isinstance(part, Array) and not part.shape else part
        return part

    def __setitem__(self, index: Any, source: Any) -> None:
        indexing.assign(self, index, source)

    def __getattr__(self, name: str) -> Any:
        return methods.attribute(self, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *methods.names()})

    real = property(np.real, lambda self, part: methods.set_part(self, part, self.imag))
    imag = property(np.imag, lambda self, part: methods.set_part(self, self.real, part))

    @property
    def flat(self) -> Any:
        return methods.Flat(self)

    @flat.setter
    def flat(self, source: Any) -> None:
        methods.Flat(self)[:] = source

    @property
    def shape(self) -> Shape:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        methods.set_shape(self, shape)

    __add__, __radd__, __iadd__ = _arithmetic(np.add, operator.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply, operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder, operator.mod)
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power, operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul, operator.matmul)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor, operator.xor)
    __divmod__, __rdivmod__ = _arithmetic(np.divmod, divmod)[:2]
    __lt__ = _comparison(np.less, operator.lt)
    __le__ = _comparison(np.less_equal, operator.le)
    __gt__ = _comparison(np.greater, operator.gt)
    __ge__ = _comparison(np.greater_equal, operator.ge)
    __eq__ = _comparison(np.equal, operator.eq)
    __ne__ = _comparison(np.not_equal, operator.ne)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __round__(self, digits: int | None = None) -> Any:
        return int(np.rint(self)) if digits is None else np.round(self, digits)

    def __floor__(self) -> int:
        return int(np.floor(self))

    def __ceil__(self) -> int:
        return int(np.ceil(self))

    def __trunc__(self) -> int:
        return int(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.array_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if callers.is_in(sys._getframe(1), callers.PLOTTERS):
            return dispatch.call_for_plotter(function, args, kwargs)
        return dispatch.array_function(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return escapes.to_ndarray(self, dtype, copy)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np  # Its functions dispatch. SciPy converts what has this method.

    def __float__(self) -> float:
        return float(escapes.to_number(self))

    def __complex__(self) -> complex:
        return complex(escapes.to_number(self))

    def __bool__(self) -> bool:
        return escapes.to_bool(self)

    def __int__(self) -> int:
        return escapes.to_int(self)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return escapes.to_int(self)

    def __str__(self) -> str:
        return str(self._current())

    def __format__(self, spec: str) -> str:
        return format(self._current(), spec)

    def __repr__(self) -> str:
        name = "" if self.tf_name is None else f", name={self.tf_name!r}"
        text = np.array2string(np.asarray(self._current()), separator=", ", prefix="Array(")
        return f"Array({text}{name})"

    def __copy__(self) -> Any:
        return aliases.copied(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return aliases.copied(self)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_is_zero_dimensional": True} if self._is_zero_dimensional else None
        return wrap, (escapes.to_pickle(self), is_taped(self), self.tf_name), state

    # What pyadjoint asks of an overloaded type

    @property
    def block_variable(self) -> Any:
        return recording.hand_out(self)

    @block_variable.setter
    def block_variable(self, variable: Any) -> None:
        recording.rebind(self, variable)

    def create_block_variable(self) -> Any:
        self.clear_block_variable()
        return self.block_variable

    def clear_block_variable(self) -> None:
        recording.rebind(self, None)

    @property
    def _tapekit_anchor(self) -> Anchor:
        return Anchor(self._tape)

    def _replace(self, other: Array) -> None:
        """Take another's values, off the tape, as optimisers do."""
        with stop_annotating():
            if self.shape or self._root is not None:
                self[...] = other
            else:
                self.__dict__.update(_held=other._held, _variable=None)


def wrap(data: Value, taped: bool = True, name: str | None = None) -> Array:
    """A root that holds `data` itself, and that no tape knows yet."""
    array = object.__new__(Array)
    array._held, array._shape = data if data.ndim else data[()], data.shape
    if not taped:
        array._taped = False
    else:
        array._thread = THREAD.context.key
    if name is not None:
        array._name = name
    return array


def carrier(variable: Any, data: Value) -> Array:
    """A root through which an operation reads `variable`, whose value is `data`."""
    array = object.__new__(Array)
    array._held, array._shape, array._variable = data, data.shape, variable
    return array


def root_of(array: Array) -> Array:
    return array if array._root is None else array._root


def is_taped(value: Any) -> bool:
    return isinstance(value, Array) and root_of(value)._taped


def is_live(value: Any) -> bool:
    """Whether what is done with `value` now has to be recorded."""
    if not is_taped(value):
        return False
    context = THREAD.context
    if context._annotation_enabled is None:
        return context.joins(root_of(value)._tape, root_of(value)._thread)
    return context._annotation_enabled


# The methods above call these modules, which in turn need the class.
from tapekit.arrays import (  # noqa: E402
    aliases,
    buffers,
    dispatch,
    escapes,
    indexing,
    lifting,
    methods,
    recording,
    ufuncs,
)
from tapekit.arrays.variable import read_only  # noqa: E402

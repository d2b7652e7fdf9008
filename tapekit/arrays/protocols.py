"""The methods that Python, NumPy and pyadjoint call on an `Array`.

They call the modules that record, and those make arrays. So the class itself lies below them all,
and gets these methods here.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from math import prod
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
from pyadjoint import annotate_tape, stop_annotating

from tapekit.arrays import (
    aliases,
    buffers,
    callers,
    dispatch,
    escapes,
    indexing,
    lifting,
    methods,
    origins,
    plain_types,
    recording,
    ufuncs,
)
from tapekit.arrays.array import Array, is_live, is_taped, wrap
from tapekit.context import THREAD
from tapekit.errors import InputError
from tapekit.ir.types import Shape, Value


def _added_to_array(part: type) -> type:
    for name, member in vars(part).items():
        if hasattr(member, "__get__"):
            setattr(Array, name, member)
    return part


def _is_for_scipy(caller: FrameType) -> bool:
    return not annotate_tape() and callers.is_in(caller, "scipy.")


class _Attribute:
    """One of an ndarray's. A `__getattr__` would slow down the reading of all others."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, array: Array | None, owner: Any = None) -> Any:
        if array is None:
            raise AttributeError(self.name)
        return methods.attribute(array, self.name)


def _unary(ufunc: np.ufunc) -> Callable[[Array], Any]:
    return lambda self: ufuncs.apply_ufunc(ufunc, self)


def _comparison(ufunc: np.ufunc, symbol: Callable[..., Any]) -> Callable[[Array, Any], Any]:
    def compare(self: Array, other: Any) -> Any:
        result = ufuncs.operate(ufunc, symbol, self, other, other)
        return buffers.offspring(result) if type(result) is np.ndarray else result

    return compare


def _arithmetic(ufunc: np.ufunc, symbol: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """An operator, its reflection, and its augmented assignment."""
    direct = ufuncs.arithmetic(ufunc, symbol, False)

    def augmented(self: Array, other: Any) -> Any:
        return ufuncs.operate_in_place(ufunc, direct, self, other)

    return direct, ufuncs.arithmetic(ufunc, symbol, True), augmented


@_added_to_array
class _NumPy(Array):
    """What makes it behave as an ndarray, or as one of NumPy's scalars."""

    def __init__(self, values: Any, name: str | None = None) -> None:
        self.__dict__.update(vars(lifting.array(values, name)))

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
        if THREAD.context._annotation_enabled or not isinstance(part, Array) or part._shape:
            return part
        return part._current() if _is_for_scipy(sys._getframe(1)) else part

    __setitem__ = indexing.assign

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

    def __dlpack__(self, **options: Any) -> Any:
        """How mpi4py gets at the memory of what is no ndarray."""
        return escapes.to_ndarray(self, None, is_taped(self) or None).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np  # Its functions dispatch. SciPy converts what has this method.

    @property
    def __torch_function__(self) -> Any:
        """PyTorch calls it in place of a function. Its constructors convert, and are refused so."""
        if not escapes.is_bound(self) or isinstance(callers.callee(sys._getframe(1)), type):
            raise AttributeError("__torch_function__")
        return lambda *call, **options: escapes.to_framework(self, "torch")

    @property
    def __jax_array__(self) -> Any:
        """JAX asks for it before it takes an argument of another type than its own."""
        if callers.is_in(sys._getframe(1), "jax."):
            escapes.to_framework(self, "jax")
        raise AttributeError("__jax_array__")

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

    def __copy__(self) -> Any:
        return aliases.copied(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return aliases.copied(self)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_is_zero_dimensional": True} if self._is_zero_dimensional else None
        return wrap, (escapes.to_pickle(self), is_taped(self), self.tf_name), state


for _name in {*methods.names(), *dir(np.ndarray)}:
    if not (_name.startswith("_") or hasattr(Array, _name)):
        setattr(Array, _name, _Attribute(_name))


@_added_to_array
class _Pyadjoint(Array):
    """Its block variable, and what optimisers and Taylor tests compute with it, off the tape."""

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

    def _replace(self, other: Array) -> None:
        """Take another's values, off the tape, as optimisers do."""
        with stop_annotating():
            if self.shape or self._root is not None:
                self[...] = other
            else:
                self._held, self._variable = other._held, None

    @classmethod
    def _ad_init_object(cls, obj: Any) -> Any:
        with stop_annotating():
            return Array(obj)

    def _ad_init_zero(self, dual: bool = False) -> Any:
        return wrap(np.zeros(self.shape, self.dtype)[()])

    def _ad_convert_riesz(self, value: Any, riesz_map: Any = None) -> Any:
        if riesz_map not in (None, "l2"):
            raise InputError(f"An array has no Riesz map {riesz_map!r}. Leave it out.")
        return self._ad_init_object(value)

    def _ad_create_checkpoint(self) -> Value:
        # `Control.update` takes this, and the results at that point then depend on the array.
        return origins.inherit(self.value, [self]) if is_live(self) else self.value

    def _ad_restore_at_checkpoint(self, checkpoint: Value) -> Any:
        return self._ad_init_object(checkpoint)

    def _ad_copy(self) -> Any:
        return wrap(self._current().copy(), name=self.tf_name)

    def _ad_mul(self, other: Any) -> Any:
        return wrap(self._current() * _plain(other))

    def _ad_add(self, other: Any) -> Any:
        return wrap(self._current() + _plain(other))

    def _ad_imul(self, other: Any) -> None:
        self._replace(self._ad_mul(other))

    def _ad_iadd(self, other: Any) -> None:
        self._replace(self._ad_add(other))

    def _ad_dot(self, other: Any) -> float:
        return float(np.vdot(self._current(), _plain(other)).real)

    def _ad_dim(self) -> int:
        return prod(self.shape)

    @staticmethod
    def _ad_assign_numpy(dst: Any, src: Any, offset: int) -> tuple[Any, int]:
        end = offset + prod(np.shape(dst))
        new = wrap(np.array(src[offset:end], float).reshape(np.shape(dst))[()])
        if isinstance(dst, Array):
            dst._replace(new)
        return dst if isinstance(dst, Array) else new, end

    @staticmethod
    def _ad_to_list(m: Any) -> list[float]:
        entries: list[float] = np.ravel(_plain(m)).tolist()
        return entries


def _plain(value: Any) -> Value:
    return value._current() if isinstance(value, Array) else np.asarray(value)

"""A taped `np.matrix`, which SciPy's `*_matrix` classes still give for `sum` or `todense`.

Its rules differ from an array's in many small ways. So each operation also runs in NumPy, on the
plain values, and the taped result takes the type and the shape of that one.
"""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.arrays import callers, escapes, nests
from tapekit.arrays.array import Array, Facade, is_taped
from tapekit.errors import UnsupportedError

_SPELLED_OUT: dict[str, Callable[[Any], Any]] = {
    "A": lambda a: a,
    "A1": np.ravel,
    "H": lambda a: np.conjugate(a.T),
    "I": np.linalg.inv,
    "T": np.transpose,
}


def _operators(symbol: Callable[..., Any], in_place: Callable[..., Any]) -> tuple[Any, Any, Any]:
    def augmented(self: Matrix, other: Any) -> Matrix:
        if symbol in (operator.mul, operator.pow):
            self[...] = operate(symbol, self, other)
        else:
            in_place(self.array, _as_arrays(other))
        return self

    return _binary(symbol), lambda self, other: operate(symbol, other, self), augmented


def _binary(symbol: Callable[..., Any]) -> Any:
    return lambda self, other: operate(symbol, self, other)


class Matrix(Facade):
    """An `Array` with two axes that behaves as an `np.matrix`."""

    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 101.0

    def __init__(self, array: Array) -> None:
        self.array = array

    block_variable = property(lambda self: self.array.block_variable)
    _tapekit_anchor = property(lambda self: self.array._tapekit_anchor)
    value = property(lambda self: _as_matrix(self.array.value))
    shape = property(lambda self: self.array.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if callers.needs_true_class(sys._getframe(1)) else np.matrix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(f"'Matrix' object has no attribute {name!r}")
        if name.startswith("get") and name[3:] in _SPELLED_OUT:
            return partial(getattr, self, name[3:])
        if callable(getattr(np.matrix, name)):
            return partial(
                call_with_matrices, lambda a, *rest, **more: getattr(a, name)(*rest, **more), self
            )
        read = operator.attrgetter(name)
        return _conformed(_SPELLED_OUT.get(name, read)(self.array), read(_plain(self)))

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return _conformed(self.array[_as_arrays(index)], self.value[_plain(index)])

    def __setitem__(self, index: Any, source: Any) -> None:
        source, plain_index = _as_arrays(source), _plain(index)
        shape = self.array.value[plain_index].shape
        if np.ndim(source) > len(shape) and np.size(source) == np.prod(shape):
            source = np.reshape(source, shape)
        self.array[_as_arrays(index)] = source

    __add__, __radd__, __iadd__ = _operators(operator.add, operator.iadd)
    __sub__, __rsub__, __isub__ = _operators(operator.sub, operator.isub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul, operator.imul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv, operator.itruediv)
    __matmul__, __rmatmul__, __imatmul__ = _operators(operator.matmul, operator.imatmul)
    __and__, __rand__, __iand__ = _operators(operator.and_, operator.iand)
    __or__, __ror__, __ior__ = _operators(operator.or_, operator.ior)
    __pow__, _, __ipow__ = _operators(operator.pow, operator.ipow)
    __lt__, __le__, __eq__ = map(_binary, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_binary, (operator.gt, operator.ge, operator.ne))

    def __neg__(self) -> Any:
        return call_with_matrices(operator.neg, self)

    def __abs__(self) -> Any:
        return call_with_matrices(operator.abs, self)

    def __invert__(self) -> Any:
        return call_with_matrices(operator.invert, self)

    def __bool__(self) -> bool:
        return escapes.to_bool(self.array)

    def __float__(self) -> float:
        return float(escapes.to_number(self.array))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return escapes.to_ndarray(self.array, dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.multiply and method == "__call__" and not options:
            # `ndarray * matrix` is a product, and arrives here as if it were np.multiply.
            caller = sys._getframe(1)
            if callers.is_multiplying(caller):
                return operate(operator.mul, *inputs)
            if callers.called_function(caller) not in (None, "np.multiply"):
                raise _refusal()
        return call_with_matrices(
            ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_with_matrices(function, *args, **kwargs)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def __str__(self) -> str:
        return str(self.array)

    def __repr__(self) -> str:
        return f"Matrix({self.array!r})"


MATRICES = np.matrix, Matrix


def as_matrix(array: Any) -> Any:
    """An `Array` or an ndarray with up to two axes, as `np.asmatrix` gives it."""
    if not is_taped(array):
        return _as_matrix(np.asarray(array))
    return Matrix(array if array.ndim == 2 else array.reshape(1, -1))


def _as_matrix(data: Any) -> Any:
    return data.view(np.matrix)  # Its constructor would warn that the class is discouraged.


def takes_operators(operand: Any) -> bool:
    """Whether an array has to leave an operator to it, as it does to a taped sparse matrix."""
    kind = type(operand)
    return getattr(kind, "__array_ufunc__", 0) is None or hasattr(kind, "_takes_operators")


def operate(symbol: Callable[..., Any], left: Any, right: Any) -> Any:
    """A binary operator with a matrix on one side or both."""
    if takes_operators(left) or takes_operators(right):
        return NotImplemented
    expected = _quietly(symbol, _plain(left), _plain(right))
    a, b = _as_arrays(left), _as_arrays(right)
    is_sparse = any(map(nests.is_scipy_sparse, (left, right)))
    if symbol is operator.mul and np.ndim(a) and np.ndim(b) and not is_sparse:
        result = np.dot(a, np.reshape(b, (1, -1)) if np.ndim(b) == 1 else b)
    elif symbol is operator.pow and isinstance(left, MATRICES):
        result = np.linalg.matrix_power(a, b)
    else:
        result = symbol(a, b)
    return _conformed(result, expected)


def call_with_matrices(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with arrays in place of matrices, and give NumPy's type and shape."""
    expected = _quietly(function, *_plain(args), **_plain(kwargs))
    return _conformed(function(*_as_arrays(args), **_as_arrays(kwargs)), expected)


def _quietly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def _conformed(result: Any, expected: Any) -> Any:
    """`result`, in the type and shape of NumPy's `expected`. It raises if their values differ."""
    if isinstance(expected, tuple | list) and isinstance(result, tuple | list):
        return nests.rebuilt(result, list(map(_conformed, result, expected)))
    if not isinstance(result, Array | np.ndarray):
        return result
    if result.size != np.size(expected):
        raise _refusal()
    if result.shape != np.shape(expected):
        result = np.reshape(result, np.shape(expected))
    found, wanted = _plain(result), np.asarray(expected)
    scale = np.max(np.abs(wanted), initial=0, where=np.isfinite(wanted))
    if not np.allclose(found, wanted, rtol=1e-5, atol=1e-5 * scale, equal_nan=True):
        raise _refusal()
    return as_matrix(result) if isinstance(expected, np.matrix) else result


def _refusal() -> UnsupportedError:
    return UnsupportedError(
        "This use of an np.matrix cannot be recorded. Turn the matrix into an array first, with "
        "its attribute .A, and write products with @."
    )


def _array_of(value: Any) -> Any:
    if isinstance(value, Matrix):
        return value.array
    return np.asarray(value) if isinstance(value, np.matrix) else value


def _copy_of(value: Any) -> Any:
    if isinstance(value, Matrix | Array):
        value = value.value
    if isinstance(value, np.ndarray):
        return value.copy(order="K") if value.ndim else value[()]
    return float(value) if isinstance(value, AdjFloat) else value


_as_arrays = partial(nests.mapped, _array_of)
_plain = partial(nests.mapped, _copy_of)

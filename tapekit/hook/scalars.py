"""Python's functions of numbers, for taped values. Plain ones give Python's own results."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import numpy as np
from pyadjoint import AdjFloat

from tapekit.arrays import aliases, nests, origins, recording
from tapekit.arrays.array import Array, is_live
from tapekit.arrays.escapes import is_bound
from tapekit.arrays.lifting import lift
from tapekit.arrays.remedies import ON_PURPOSE
from tapekit.errors import UnsupportedError
from tapekit.ops.base import Discrete

_SAME_NAME = "cbrt copysign cos cosh degrees exp exp2 expm1 fabs fmod log10 log1p log2 "
_SAME_NAME += "radians sin sinh sqrt tan tanh"
_INVERSES = "acos acosh asin asinh atan atan2 atanh"


def must_stay_taped(value: Any) -> bool:
    """Whether a plain number in place of `value` could lose a derivative."""
    if not isinstance(value, Array | AdjFloat):
        return False
    if is_live(value):
        return True
    return origins.is_tracking() and (nests.is_taped_value(value) or bool(origins.of(value)))


def _number(value: Any, kind: type = float) -> Any:
    """A scalar of that kind. The library's own function has seen that there is one entry."""
    number = lift(value)
    if isinstance(number, Array) and (number.shape or number._is_zero_dimensional):
        number = aliases.as_kind(number.reshape(()), False)
    if number.dtype.kind == "c" and kind is float:
        number = number.real
    return number if number.dtype == kind else number.astype(kind)


class _Plain(Discrete):
    """One of Python's functions, for a guard that it still raises."""

    def __init__(self, function: Any) -> None:
        self.function, self.name = function, function.__name__

    def apply(self, *xs: Any) -> Any:
        return self.function(*(x.item() for x in xs))


def _taking_taped(own: Any, taped: Callable[..., Any], kind: type = float) -> Callable[..., Any]:
    """`own`, which calls `taped` if a derivative could be lost, and raises what `own` would."""

    @wraps(own, assigned=("__name__",), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        if not any(map(must_stay_taped, given)):
            return own(*args, **kwargs)
        try:
            own(
                *map(recording.data_of, args),
                **{name: recording.data_of(value) for name, value in kwargs.items()},
            )
        except (ValueError, ArithmeticError) as error:
            if any(map(is_live, operands := list(map(lift, args)))):
                recording.Node(operands).failed(_Plain(own), error)  # The program may catch it.
            raise
        named = {name: _number(value, kind) for name, value in kwargs.items()}
        return taped(*(_number(arg, kind) for arg in args), **named)

    return call


def _of_sequences(own: Any, taped: Callable[..., Any]) -> Callable[..., Any]:
    def call(*sequences: Any) -> Any:
        lists = list(map(list, sequences))
        if not any(must_stay_taped(item) for items in lists for item in items):
            return own(*lists)
        own(*(list(map(recording.data_of, items)) for items in lists))
        return taped(*(np.stack(list(map(_number, items))) for items in lists))

    return call


def _special(name: str) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        from scipy import special

        return getattr(special, name)(x)

    return call


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _is_close(a: Any, b: Any, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    if not np.isfinite(a) & np.isfinite(b):
        return bool(a == b)
    return bool(abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol))


def _scalar_type(own: Any) -> Callable[..., Any]:
    """`np.float64` or one of its kin, which converts arrays too."""

    def call(*args: Any) -> Any:
        if len(args) != 1 or not (nests.holds_taped(args) or isinstance(args[0], Array)):
            return own(*args)
        array = lift(args[0])
        if not (array.shape or must_stay_taped(array)):
            return own(array)
        return array if array.dtype == own and not array._is_zero_dimensional else array.astype(own)

    return call


def read_back(value: Any) -> Any:
    """`value`, whose text goes straight into `float`."""
    if any(is_bound(leaf) and leaf.dtype.kind == "f" for leaf in nests.leaves([value])):
        raise UnsupportedError(
            "float() of the text of a taped value would lose its derivative. Go on with the value "
            f"itself, or round it with np.round. {ON_PURPOSE}"
        )
    return value


def listed(array: Any) -> Any:
    """`array.tolist()`."""
    if not (must_stay_taped(array) and array.dtype.kind in "fc"):
        return array.tolist() if isinstance(array, Array) else array.item()
    return list(map(listed, array)) if array.shape else _number(array, array.dtype.type)


def item(array: Any, *index: Any) -> Any:
    """`array.item()`."""
    if not (must_stay_taped(array) and array.dtype.kind in "fc"):
        return array.item(*index)
    array._current().item(*index)
    key = index[0] if len(index) == 1 else index or 0
    return (array if isinstance(key, tuple) else np.ravel(array))[key]


_OF_BOTH: dict[str, Any] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in _INVERSES.split()},
    **{name: _special(name) for name in ("erf", "erfc", "gamma")},
    "fma": lambda x, y, z: x * y + z,
    "hypot": lambda *sides: reduce(np.hypot, sides) if len(sides) > 1 else abs(sides[0]),
    "isclose": _is_close,
    "ldexp": lambda x, exponent: x * 2.0**exponent,
    "lgamma": _special("gammaln"),
    "log": _log,
    "modf": lambda x: (x - np.trunc(x), np.trunc(x)),
    "phase": np.angle,
    "polar": lambda z: (abs(z), np.angle(z)),
    "pow": np.power,
    "rect": lambda radius, angle: radius * np.exp(1j * angle),
    "remainder": lambda x, y: x - y * np.rint(x / y),
}

VERSIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(module, name): _taking_taped(getattr(module, name), taped, kind)
        for module, kind in ((math, float), (cmath, complex))
        for name, taped in _OF_BOTH.items()
        if hasattr(module, name)
    },
    **{own: _scalar_type(own) for own in (np.float64, np.float32, np.complex128)},
    float: _taking_taped(float, lambda x: x),
    complex: _taking_taped(complex, lambda real=0, imag=0: real + 1j * imag, complex),
    math.fsum: _of_sequences(math.fsum, np.sum),
    math.dist: _of_sequences(math.dist, lambda p, q: np.linalg.norm(p - q)),
}
"""For each of Python's functions, the one that a hooked package calls in its place."""

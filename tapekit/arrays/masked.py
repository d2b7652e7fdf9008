"""Masked arrays of taped values. They are not recorded, and so can only be drawn or printed."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays import callers, nests
from tapekit.arrays.array import Array
from tapekit.arrays.escapes import is_bound
from tapekit.arrays.remedies import ON_PURPOSE
from tapekit.errors import UnsupportedError

_MAKERS = """array asanyarray asarray masked_array masked_equal masked_greater masked_greater_equal
    masked_inside masked_invalid masked_less masked_less_equal masked_not_equal masked_outside
    masked_values masked_where"""
_FIXED = {"dtype", "ndim", "shape", "size"}


class Drawing(np.lib.mixins.NDArrayOperatorsMixin):
    """Holds a masked array, or what was computed from one. Only a drawing gets at its values."""

    def __init__(self, held: Any) -> None:
        self._held = held

    def _released(self) -> Any:
        if annotate_tape() and not callers.is_display(sys._getframe(2)):
            raise UnsupportedError(
                f"A masked array of taped values can be drawn, and is not recorded. To compute "
                f"with it, use np.where with the mask. {ON_PURPOSE}"
            )
        return self._held

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._released(), dtype, copy=copy, subok=True)

    def __float__(self) -> float:
        return float(np.ma.filled(self._released(), np.nan))

    def __bool__(self) -> bool:
        return bool(self._released())

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _applied(getattr(ufunc, method), args, kwargs, sys._getframe(1))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return function(self._held, *args[1:], **kwargs)
        return _applied(function, args, kwargs, sys._getframe(1))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_held":
            raise AttributeError(name)
        found = getattr(self._held, name)
        if callable(found) and not isinstance(found, type):
            return lambda *args, **kwargs: _applied(found, args, kwargs, sys._getframe(1))
        return found if name in _FIXED else _held_back(found, sys._getframe(1))

    def __getitem__(self, index: Any) -> Any:
        return _applied(self._held.__getitem__, (index,), {}, sys._getframe(1))

    def __setitem__(self, index: Any, value: Any) -> None:
        _applied(self._held.__setitem__, (index, value), {}, sys._getframe(1))

    def __len__(self) -> int:
        return len(self._held)

    def __repr__(self) -> str:
        return repr(self._held)

    def __format__(self, spec: str) -> str:
        return format(self._held, spec)


def _held_back(result: Any, caller: Any) -> Any:
    if result is None or not annotate_tape() or callers.is_display(caller):
        return result
    return Drawing(result)


def _plain(value: Any) -> Any:
    if isinstance(value, Drawing):
        return value._held
    return np.array(value.value)[()] if isinstance(value, Array) else value


def _applied(function: Any, args: Any, kwargs: Any, caller: Any) -> Any:
    # What would write into one of the program's own arrays has to fail there.
    out = kwargs.get("out")
    targets = [*(out if isinstance(out, tuple) else [out]), *args[: function in _WRITERS]]
    if any(isinstance(target, np.ndarray | Array) for target in targets):
        Drawing(None)._released()
    result = function(*nests.mapped(_plain, args), **nests.mapped(_plain, kwargs))
    return _held_back(result, caller)


_WRITERS = np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal, np.add.at


def _maker(own: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(own, updated=())
    def make(*args: Any, **kwargs: Any) -> Any:
        leaves = list(nests.leaves((args, kwargs)))
        if any(isinstance(x, Drawing) or (is_bound(x) and x.dtype.kind in "fc") for x in leaves):
            return _applied(own, args, kwargs, sys._getframe(1))
        return own(*args, **kwargs)

    return make


def namespace(name: str) -> ModuleType:
    """`numpy.ma`, whose functions that make a masked array take taped values."""
    module = ModuleType(name, np.ma.__doc__)
    vars(module).update({each: getattr(np.ma, each) for each in np.ma.__all__})
    vars(module).update({each: _maker(getattr(np.ma, each)) for each in _MAKERS.split()})
    return module

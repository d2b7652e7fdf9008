"""Keeps taped values out of the optimisers that are not recorded.

Some of those only compare what their callbacks give, and so would lose the derivative unseen.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import wraps
from inspect import signature
from typing import Any

from scipy.optimize import NonlinearConstraint

from tapekit.arrays import nests
from tapekit.arrays.array import Array
from tapekit.arrays.escapes import is_bound
from tapekit.arrays.origins import inherit
from tapekit.errors import UnsupportedError
from tapekit.scipy._plain import has_taped, is_recorded

_OWN_OBJECTS = "args", "callback", "method", "take_step", "workers"
"""These go to the user's function, or SciPy looks at more than what they return."""


def refusing_taped(own: Callable[..., Any]) -> Callable[..., Any]:
    """`own`. If it takes a function, it refuses taped arguments and results while recording."""
    parameters = signature(own)
    if not {"f", "fun", "func"} & set(parameters.parameters):
        return own

    @wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound, watch = parameters.bind(*args, **kwargs), _Watch(own.__name__)
        for name, value in bound.arguments.items():
            if name not in _OWN_OBJECTS:
                bound.arguments[name] = watch.over(watch.see(value, f"its {name} is taped"))
        return inherit(own(*bound.args, **bound.kwargs), watch.taped.values())

    call.__module__ = "tapekit.scipy.optimize"  # For pickle.
    return call


class _Watch:
    """Over one call of the function `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.taped: dict[str, Any] = {}
        """Off the tape: the last values, which tell what the result was computed from."""

    def see(self, value: Any, cause: str) -> Any:
        if is_recorded(value) and not _is_only_looked_at(value):
            raise _refusal(self.name, cause)
        if has_taped(value):
            self.taped[cause] = value
        return value

    def over(self, value: Any) -> Any:
        """`value`, with a watch on each function in it."""
        if callable(value) and not isinstance(value, type):
            return _Watched(value, self)
        if isinstance(value, NonlinearConstraint):
            value = copy(value)
            value.fun = self.over(value.fun)
        elif type(value) is dict:
            return {k: v if k in _OWN_OBJECTS else self.over(v) for k, v in value.items()}
        elif type(value) in (list, tuple):
            return type(value)(map(self.over, value))
        return value


class _Watched:
    """A class, so that it can be pickled for `workers=`."""

    def __init__(self, function: Callable[..., Any], watch: _Watch) -> None:
        self.__wrapped__, self._watch = function, watch

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        return self._watch.see(result, "a function that it calls gives a taped value")


def _is_only_looked_at(value: Any) -> bool:
    """Whether all that is taped in it follows from a functional's results alone."""
    taped = filter(has_taped, nests.leaves([value]))
    return all(isinstance(leaf, Array) and not is_bound(leaf) for leaf in taped)


def _refusal(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"scipy.optimize.{name} is not recorded, and {cause}, so its result would lose the "
        f"derivative. Use tapekit.minimize on a functional, as tapekit.trace makes one: its "
        f"optimum is differentiable. For a constant, call it inside tapekit.stop_annotating()."
    )

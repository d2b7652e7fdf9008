"""Keeps taped values out of the optimisers that are not recorded.

Some of those only compare what their callbacks give, and so would lose the derivative unseen.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import wraps
from inspect import signature
from typing import Any

from pyadjoint import annotate_tape
from scipy.optimize import NonlinearConstraint

from tapekit.errors import UnsupportedError
from tapekit.scipy._plain import has_taped

_OWN_OBJECTS = "args", "callback", "method", "take_step", "workers"
"""These go to the user's function, or SciPy looks at more than what they return."""


def refusing_taped(own: Callable[..., Any]) -> Callable[..., Any]:
    """`own`. If it takes a function, it refuses taped arguments and results while recording."""
    parameters = signature(own)
    if not {"f", "fun", "func"} & set(parameters.parameters):
        return own

    @wraps(own)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not annotate_tape():
            return own(*args, **kwargs)
        bound = parameters.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if name not in _OWN_OBJECTS:
                if has_taped(value):
                    raise _refusal(own.__name__, f"its {name} is taped")
                bound.arguments[name] = _watched(value, own.__name__)
        return own(*bound.args, **bound.kwargs)

    call.__module__ = "tapekit.scipy.optimize"  # For pickle.
    return call


def _watched(value: Any, caller: str) -> Any:
    """`value`, with a watch on each function in it."""
    if callable(value) and not isinstance(value, type):
        return _Watched(value, caller)
    if isinstance(value, NonlinearConstraint):
        value = copy(value)
        value.fun = _watched(value.fun, caller)
    elif type(value) is dict:
        return {k: v if k in _OWN_OBJECTS else _watched(v, caller) for k, v in value.items()}
    elif type(value) in (list, tuple):
        return type(value)(_watched(item, caller) for item in value)
    return value


class _Watched:
    """A class, so that it can be pickled for `workers=`."""

    def __init__(self, function: Callable[..., Any], caller: str) -> None:
        self.__wrapped__, self._caller = function, caller

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        if has_taped(result):
            raise _refusal(self._caller, "a function that it calls gives a taped value")
        return result


def _refusal(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"scipy.optimize.{name} is not recorded, and {cause}, so its result would lose the "
        f"derivative. To differentiate an optimum, find the root of the objective's gradient with "
        f"fsolve or brentq of tapekit.scipy.optimize. To optimise the controls, use "
        f"tapekit.minimize. For a constant, call it inside tapekit.stop_annotating()."
    )

"""Which of NumPy's and SciPy's functions have a taped version."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""By the library's own function, or a ufunc's method such as `np.add.at`."""

CONSTRUCTORS: dict[Any, Callable[..., Any]] = {}
"""The versions in `tapekit.numpy` of those that make an array, by NumPy's own function."""

ALIASING: set[Any] = set()
"""Those that return views or write into an argument. Their taped version always runs."""


def implements(*functions: Any, aliasing: bool = False) -> Callable[[F], F]:
    """Register the taped version of `functions`.

    It has their signature without `out`, and gets all arguments after that one as keywords. It runs
    only while recording, and with a taped argument. With `aliasing`, for a function that gives a
    view or writes into an argument, it runs for every `Array`.
    """

    def register(taped: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, taped))
        if aliasing:
            ALIASING.update(functions)
        return taped

    return register


def with_out_as_keyword(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The same call, with `out` and all that follows it given by name."""
    position, names = _from_out(function)
    if len(args) <= position or not names:
        return args, kwargs
    return args[:position], {**dict(zip(names, args[position:])), **kwargs}


@cache
def _from_out(function: Any) -> tuple[int, list[str]]:
    try:
        parameters = signature(function).parameters.values()
    except ValueError:  # NumPy's compiled functions have a signature only from version 2.4.
        return 0, []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return (names.index("out"), names[names.index("out") :]) if "out" in names else (0, [])

"""Which of NumPy's and SciPy's functions have a taped version."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""By the library's own function, or a ufunc's method such as `np.add.at`."""

ALIASING: set[Any] = set()
"""Those that return views or write into an argument. Their taped version always runs."""


def implements(*functions: Any, aliasing: bool = False) -> Callable[[F], F]:
    """Register the taped version of `functions`. It has their signature, except for `out`.

    Unless `aliasing`, it runs only while recording, and only with a taped argument.
    """

    def register(taped: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, taped))
        if aliasing:
            ALIASING.update(functions)
        return taped

    return register

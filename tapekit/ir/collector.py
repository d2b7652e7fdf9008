"""Keeps Python's garbage collector from slowing down code that makes many lasting objects."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def building(function: Callable[P, T]) -> Callable[P, T]:
    """Runs `function` with the collector off, since each full collection walks the whole tape.

    It is a decorator and no context manager, because Ctrl-C can strike as `__exit__` is called.
    """

    @wraps(function)
    def build(*arguments: P.args, **options: P.kwargs) -> T:
        if not gc.isenabled():  # Whoever turned it off, in any thread, turns it on.
            return function(*arguments, **options)
        try:
            gc.disable()
            return function(*arguments, **options)
        finally:
            gc.enable()

    return build


@contextmanager
def growing() -> Iterator[None]:
    """Make full collections rarer while a tape is recorded. Young garbage goes as usual."""
    young, middle, full = before = gc.get_threshold()
    rarer = young, middle, max(full, 100)
    try:
        gc.set_threshold(*rarer)
        yield
    finally:
        if rarer != before and gc.get_threshold() == rarer:
            gc.set_threshold(*before)

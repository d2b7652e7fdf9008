"""Keeps Python's garbage collector out of loops that only build."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def building() -> Iterator[None]:
    """Each full collection walks the whole tape, and many new objects in a row set off several."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def growing() -> Iterator[None]:
    """Make full collections rarer while a tape is recorded. Young garbage goes as usual."""
    young, middle, full = before = gc.get_threshold()
    gc.set_threshold(*(rarer := (young, middle, max(full, 100))))
    try:
        yield
    finally:
        if gc.get_threshold() == rarer:
            gc.set_threshold(*before)

"""A compiled program that calls back into a tape waits in one of its framework's threads.

A function of that framework on the tape needs another of these threads, and would wait for ever.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tapekit.backends.native.threads import core_count

_HELD = ContextVar("held", default=("", 0))


@contextmanager
def holding(framework: str, count: int) -> Iterator[None]:
    token = _HELD.set((framework, count))
    try:
        yield
    finally:
        _HELD.reset(token)


def held(framework: str) -> int:
    """How many of the framework's threads wait for the caller."""
    holder, count = _HELD.get()
    return count if holder == framework else 0


def pool_size(*variables: str) -> int:
    """By the first of these environment variables that is set, or else a thread for each core."""
    return int(next(filter(None, map(os.environ.get, variables)), 0)) or core_count()

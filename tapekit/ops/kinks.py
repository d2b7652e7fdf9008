"""Lets a tangent rule say that what it gave is only a one-sided derivative.

Whether that matters depends on what is done with it later, which only an adjoint can tell: at a
repeated eigenvalue, the sum of the cluster has a derivative and its members have none.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_MET: ContextVar[set[str] | None] = ContextVar("kinks", default=None)


def report(name: str) -> None:
    """The operation `name` is at a kink, and its `pull` raises if the kink reaches the outputs."""
    if (met := _MET.get()) is not None:
        met.add(name)


@contextmanager
def watched() -> Iterator[set[str]]:
    """The names that are reported inside the block."""
    met: set[str] = set()
    token = _MET.set(met)
    try:
        yield met
    finally:
        _MET.reset(token)

"""Lets a tangent rule say that what it gave is only a one-sided derivative.

Whether that matters depends on what is done with it later, which only an adjoint can tell: at a
repeated eigenvalue, the sum of the cluster has a derivative and its members have none.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tapekit.ir.op import Op

_MET: ContextVar[set[Op] | None] = ContextVar("kinks", default=None)


def report(op: Op) -> None:
    """`op` is at a kink, and its cotangent rule raises if the kink reaches the outputs."""
    if (met := _MET.get()) is not None:
        met.add(op)


@contextmanager
def watched() -> Iterator[set[Op]]:
    """The operations that are reported inside the block."""
    met: set[Op] = set()
    token = _MET.set(met)
    try:
        yield met
    finally:
        _MET.reset(token)

"""An operation as the compiler sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tapekit.compile.algebra.calculus import Variable
from tapekit.compile.algebra.windows import Parameter

Starts = Sequence[int | Parameter]


class Form(NamedTuple):
    """`build(flow, operands, shape, starts, *details)` gives the output.

    Nodes with equal `build`, `details` and shapes share their code, whatever their `starts`.
    """

    build: Callable[..., Variable]
    details: tuple[Hashable, ...] = ()
    starts: tuple[int, ...] = ()

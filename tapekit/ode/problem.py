"""What an integration is asked for, apart from the values that may be taped."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapekit.ir.types import Value


class Event(NamedTuple):
    direction: float
    terminal: float
    """The run ends at this occurrence. Infinite if it never does."""


@dataclass
class Compiling:
    is_on: bool = False
    """Set by `compile()`. It changes no result beyond rounding, so all that share it may follow."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Compiling, ()  # A compiled functional compiles again where it is loaded.


@dataclass(frozen=True)
class Problem:
    method: str
    rtol: Value = 1e-3
    atol: Value = 1e-6
    first_step: float | None = None
    max_step: float = np.inf
    critical: tuple[float, ...] = ()
    """Times at which a step has to end."""
    events: tuple[Event, ...] = ()
    is_complex: bool = False
    """Whether the state holds real and imaginary parts in turn."""
    compiling: Compiling = field(default_factory=Compiling)

    @cached_property
    def least_rtol(self) -> float:
        return float(np.min(self.rtol))

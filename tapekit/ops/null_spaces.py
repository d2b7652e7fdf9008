"""What singular solves share with the code that checks their results. It does not import SciPy."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple, Self
from weakref import WeakSet
from zlib import crc32

import numpy as np

from tapekit.ir.op import Op
from tapekit.ir.types import Value

ALIVE: WeakSet[Op] = WeakSet()
"""The operations that solve with a singular matrix. Without any, no recording is searched."""
LEAST_NOISE, MOST_NOISE = 1e-11, 1e-7

_PIN = "Check its boundary conditions, and fix any free constant or rigid motion"
FELT = (
    "The matrix is singular, and an output or a branch depends on which of its solutions is taken. "
    f"{_PIN}, or take that out of the solution, as `p - p.mean()` does."
)
INCONSISTENT = (
    "The matrix is singular, and no solution meets this right-hand side. "
    f"{_PIN}, or balance the right-hand side, as `b - b.mean()` does for a free constant."
)
NO_DERIVATIVE = (
    "The matrix is singular, and this derivative depends on which of its solutions is taken, or a "
    f"control unbalances the right-hand side or makes the matrix regular. {_PIN}, or keep both the "
    "right-hand side and the solution balanced at every point, as `b - b.mean()` does."
)
FOREIGN = f"The matrix is singular, which needs controls and outputs that are arrays. {_PIN}."


class Singular(Op):
    """Its matrix was singular when it was recorded, so its results have to be audited."""

    def __new__(cls, *arguments: Any) -> Self:
        ALIVE.add(op := super().__new__(cls))  # Here, since a pickle skips `__init__`.
        return op


class Variation(NamedTuple):
    """Asks singular solves for another solution, to see whether a result depends on which."""

    shifts: float = 0
    """A solution moves along the null space, by about this multiple of its own size.

    With 0, a solver gives a standard one, which rounding errors do not decide.
    """
    spreads: bool = False
    """What is inconsistent in a load is taken from all equations, and not from the pinned ones."""
    noise: int = 0
    """If not 0, the seed of errors in a solution that are somewhat above rounding."""

    def random_for(self, x: Value) -> np.random.Generator:
        """The generator for a solution's noise.

        It is the same when checkpointing repeats the solve.
        """
        return np.random.default_rng([crc32(x.tobytes()), self.noise])

    def shift_of(self, x: Value) -> float:
        """How far to shift a solution.

        It is smooth in `x`, or an ODE would take tiny steps.
        """
        if not (self.shifts and (size := np.abs(x).max())):
            return float(self.shifts)
        scaled, waves = x / size, np.sin(np.arange(len(x)) ** 2.0)
        phase = (waves @ scaled).real / np.linalg.norm(scaled)
        return float(self.shifts * size * (1.5 + 0.5 * np.sin(phase)))


VARIATION: ContextVar[Variation | None] = ContextVar("variation", default=None)

"""What `solver=` takes: the direct solver, or any `Solver`."""

from tapekit.solvers.direct import Direct
from tapekit.solvers.protocol import Solver

__all__ = ["Direct", "Solver"]

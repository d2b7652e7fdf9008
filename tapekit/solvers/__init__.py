"""What `solver=` takes: the direct solver, Krylov methods with multigrid, or any `Solver`."""

from tapekit.solvers.amg import AMG
from tapekit.solvers.direct import Direct
from tapekit.solvers.protocol import Solver

__all__ = ["AMG", "Direct", "Solver"]

"""What `solver=` takes: the direct solver, Krylov methods with multigrid, or any `Solver`.

Operations solve through `factor.Factor`, which hides which one it is. `banded` serves `direct`,
`krylov` runs SciPy's own iterations, `refinement` holds all iterations to their tolerance, and
`eigen` serves `eigsh`.
"""

from tapekit.solvers.amg import AMG
from tapekit.solvers.direct import Direct
from tapekit.solvers.protocol import Solver

__all__ = ["AMG", "Direct", "Solver"]

"""What `solver=` takes: the direct solver, Krylov methods with multigrid, or any `Solver`.

Operations solve through `factor.Factor`, which hides which one it is. `direct` chooses among
`banded`, SuperLU and `supernodal`, whose libraries are `pardiso` and `rslab`, and puts each to a
`trial`. `krylov` runs SciPy's own iterations, `refinement` holds all iterations to their tolerance,
and `eigen` serves `eigsh`.
"""

from tapekit.solvers.amg import AMG
from tapekit.solvers.direct import Direct
from tapekit.solvers.protocol import Solver

__all__ = ["AMG", "Direct", "Solver"]

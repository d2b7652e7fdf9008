"""Sparse linear solvers. `solver=` takes `Direct`, `AMG`, or any object that is a `Solver`.

Begin at `factor`: operations solve through its `Factor`, whichever solver is behind it.

- `direct` chooses among `banded`, SuperLU and `supernodal`, whose libraries are `pardiso` and
  `rslab`. Each factorisation has to pass the test in `trial`. `substitution` exports its triangles
  for kernels.
- `amg` and `krylov` iterate, and `refinement` holds them to their tolerance.
- `singular` solves with a singular matrix, and `eigen` serves `eigsh`.
- `triangles` stands in for SuperLU's factors in a pickle.
"""

from tapekit.solvers.amg import AMG
from tapekit.solvers.direct import Direct
from tapekit.solvers.protocol import Solver

__all__ = ["AMG", "Direct", "Solver"]

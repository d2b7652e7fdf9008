"""Nonlinear solves, differentiated at their solution by the implicit function theorem.

Begin with `solve`. `equations` records the residual as a `system`, once for each path through its
Python `branches`. `newton` finds the root, and `ops` has the two nodes that go on the tape.
`finders` does the same with SciPy's methods. `regularity` tells simple roots from multiple ones.
"""

from tapekit.nonlinear.solve import solve_nonlinear

__all__ = ["solve_nonlinear"]

"""Nonlinear solves, differentiated at their solution.

Begin with `solve.py`. It records the `equations` as a `system` for each of their `branches`, finds
the root by `newton`, and puts the two `ops` on the tape. `finders` does the same with SciPy's
methods. Only a root that passes the test of `regularity` has derivatives.
"""

from tapekit.nonlinear.solve import solve_nonlinear

__all__ = ["solve_nonlinear"]

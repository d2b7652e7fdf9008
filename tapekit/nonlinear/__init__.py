"""Nonlinear solves, differentiated at their solution.

Begin with `solve.py`. It records the `equations` as a `system`, finds its root by `newton`, and
puts the two `ops` on the tape.
"""

from tapekit.nonlinear.solve import solve_nonlinear

__all__ = ["solve_nonlinear"]

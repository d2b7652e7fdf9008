"""Nonlinear solves, differentiated at their solution."""

from tapekit.nonlinear.solve import solve_nonlinear

__all__ = ["solve_nonlinear"]

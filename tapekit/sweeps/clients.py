"""Habits of Firedrake and DOLFINx that a sweep has to know. Neither is imported."""

from __future__ import annotations

from copy import copy
from typing import Any

from pyadjoint import get_working_tape


def is_dolfinx_vector(value: Any) -> bool:
    """Its adjoints are such vectors. They have no way to copy or scale themselves."""
    return hasattr(value, "_petsc_x") and hasattr(value, "_cpp_object")


def copy_of_dolfinx_vector(vector: Any) -> Any:
    other = copy(vector)
    other._cpp_object, other._petsc_x = type(vector._cpp_object)(vector._cpp_object), None
    return other


def announce_point(block: Any, point: object) -> None:
    """Make a Firedrake solver with a constant Jacobian assemble it once at each point.

    It does so only when the working tape has counted exactly one replay since its last solve. That
    fails after a replay that skipped it, and in one that a derivative starts.
    """
    solvers = getattr(block, "_ad_solvers", None)
    if solvers is not None:
        is_new, solvers["tapekit"] = solvers.get("tapekit") != point, point
        solvers["recompute_count"] = get_working_tape().recompute_count - is_new

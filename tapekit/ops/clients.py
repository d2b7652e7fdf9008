"""Habits of Firedrake and DOLFINx that sweeps and pictures have to know. Neither is imported."""

from __future__ import annotations

import re
import sys
from copy import copy
from typing import Any

_LABELS = {
    "Project": "project",
    "Solve|Problem": "solve",
    "Assemble": "assemble",
    "Assign": "assign",
    "Interpolat": "interpolate",
    "DirichletBC": "boundary condition",
    "Subfunction": "part",
    "Merge": "set part",
    "MeshInput": "coordinates",
    "MeshOutput": "move mesh",
}


def client_of(thing: Any) -> str | None:
    package = type(thing).__module__.partition(".")[0]
    return package if package in ("firedrake", "dolfinx_adjoint") else None


def client_label(block: Any) -> str | None:
    """What a client's block does, or its tag. Its own text spells whole forms out."""
    if not client_of(block):
        return None
    if isinstance(block.tag, str):
        return block.tag
    name = type(block).__name__
    return next((label for words, label in _LABELS.items() if re.search(words, name)), name)


def client_name(value: Any) -> str | None:
    """The name that the user gave to a client's function."""
    if not client_of(value):
        return None
    if type(value).__name__ == "MeshGeometry":
        return "mesh"
    name = getattr(value, "name", None)
    name = name() if callable(name) else name
    is_default = not isinstance(name, str) or re.fullmatch(
        r"f|(co)?function_\d+|firedrake_.*", name
    )
    return None if is_default else name


def is_first_rank() -> bool:
    """Of all the processes of an MPI job, this one writes files and prints."""
    mpi = sys.modules.get("mpi4py.MPI")
    return not (mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.rank)


def is_dolfinx_vector(value: Any) -> bool:
    """Its adjoints are such vectors. They have no way to copy or scale themselves."""
    return hasattr(value, "_petsc_x") and hasattr(value, "_cpp_object")


def as_adjoint(value: Any) -> Any:
    """A DOLFINx function as a weight stands for its vector."""
    return value.x if client_of(value) and is_dolfinx_vector(getattr(value, "x", 0)) else value


def copy_of_dolfinx_vector(vector: Any) -> Any:
    other = copy(vector)
    other._cpp_object, other._petsc_x = type(vector._cpp_object)(vector._cpp_object), None
    return other


def add_firedrake_entries(total: Any, term: Any) -> bool:
    """`total += term` without symbolic algebra, if both are cofunctions on one space."""
    alike = (
        type(total) is type(term)
        and client_of(total) == "firedrake"
        and type(total).__name__ == "Cofunction"
    )
    if not alike or total.function_space() != term.function_space():
        return False
    for own, other in zip(total.dat, term.dat):
        own.data[...] += other.data_ro
    return True


def parts_of(value: Any) -> list[Any]:
    """A Firedrake function on a mixed space can set its entries only part by part."""
    is_mixed = client_of(value) and len(getattr(value, "dat", ())) > 1
    return list(value.subfunctions) if is_mixed else [value]


def borrows_from(variable: Any, source: Any) -> bool:
    """After Firedrake's `a.assign(b)`, the checkpoint of `a` reads that of `b`."""
    raw = getattr(variable, "raw", None)
    return client_of(raw) is not None and vars(raw).get("other") is source

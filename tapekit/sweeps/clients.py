"""Habits of Firedrake and DOLFINx that sweeps and pictures have to know. Neither is imported."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from pyadjoint import get_working_tape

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


def _is_from_a_client(thing: Any) -> bool:
    return type(thing).__module__.partition(".")[0] in ("firedrake", "dolfinx_adjoint")


def client_label(block: Any) -> str | None:
    """What a client's block does, or its tag. Its own text spells whole forms out."""
    if not _is_from_a_client(block):
        return None
    if isinstance(block.tag, str):
        return block.tag
    name = type(block).__name__
    return next((label for words, label in _LABELS.items() if re.search(words, name)), name)


def client_name(value: Any) -> str | None:
    """The name that the user gave to a client's function."""
    name = getattr(value, "name", None) if _is_from_a_client(value) else None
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
    return (
        value.x if _is_from_a_client(value) and is_dolfinx_vector(getattr(value, "x", 0)) else value
    )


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


@contextmanager
def counting_ghosts_once(block: Any) -> Iterator[None]:
    """Mend the Hessian of a DOLFINx solve on a distributed mesh.

    It assembles several forms into one vector, and each time adds the ghost entries to their
    owners, also those that are there only as copies of the sum so far.
    """
    if type(block).__module__ != "dolfinx_adjoint.blocks.solvers":
        yield
        return
    module: Any = sys.modules[type(block).__module__]
    assemble = module.assemble_compiled_form

    def onto_owned_entries(form: Any, tensor: Any = None) -> Any:
        if is_dolfinx_vector(tensor):
            tensor.array[tensor.index_map.size_local * tensor.block_size :] = 0
        return assemble(form, tensor)

    module.assemble_compiled_form = onto_owned_entries
    try:
        yield
    finally:
        module.assemble_compiled_form = assemble

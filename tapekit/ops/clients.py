"""What sweeps and pictures have to know of Firedrake and DOLFINx. Neither is imported."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any

from tapekit.errors import CheckpointError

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


def unborrowed(checkpoint: Any) -> Any:
    """The same, with entries of its own."""
    is_borrowed = client_of(checkpoint) == "firedrake" and "other" in vars(checkpoint)
    return checkpoint.restore().copy(deepcopy=True) if is_borrowed else checkpoint


def is_client_function(value: Any) -> bool:
    """A function or a cofunction, with entries in a space on one mesh."""
    if client_of(value) == "firedrake":
        return type(value).__name__ in ("Function", "Cofunction")
    return hasattr(value, "_ad_new_like") and is_dolfinx_vector(getattr(value, "x", None))


def local_arrays(function: Any, writing: bool = False) -> list[Any]:
    """Views of this rank's entries. DOLFINx's end with its ghosts."""
    if not hasattr(function, "dat"):
        return [function.x.array]
    return [part.data_wo if writing else part.data_ro for part in function.dat]


def memories_of(value: Any) -> list[Any]:
    """What holds the entries of a function or a mesh. Other functions may share it."""
    value = value.coordinates if type(value).__name__ == "MeshGeometry" else value
    if client_of(value) == "firedrake":
        parts = value.dat if is_client_function(value) else ()
        return [getattr(part, "_parent", part) for part in parts]
    is_function = type(value).__module__.startswith("dolfinx") and hasattr(value, "x")
    return [getattr(value.x, "_cpp_object", value.x)] if is_function else []


def blank_like(function: Any, dual: bool = False) -> Any:
    """A zero in the same space. DOLFINx has no other type for the `dual`."""
    if not hasattr(function, "dat"):
        return function._ad_new_like()
    space = function.function_space()
    return sys.modules["firedrake"].Function(space.dual() if dual else space)


def comm_of(function: Any) -> Any:
    return function.comm if hasattr(function, "dat") else function.function_space.mesh.comm


def is_solve(block: Any) -> bool:
    return hasattr(block, "forward_kwargs") or hasattr(block, "get_reference_problem")


def is_condition(value: Any) -> bool:
    return type(value).__name__ == "DirichletBC"


def conditions_of(block: Any) -> list[Any]:
    """The boundary conditions of a solve."""
    return list(getattr(block, "bcs", None) or getattr(block, "_bcs", None) or ())


def is_first_guess(block: Any, variable: Any) -> bool:
    """Firedrake's nonlinear solve lists its unknown as an input, and has no derivative by it."""
    return getattr(block, "linear", None) is False and variable.output is block.func


def solver_options(block: Any) -> Iterator[tuple[str, Any]]:
    """Those of a solve and of its adjoint, with the names of nested ones joined."""

    def flat(options: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in (options or {}).items():
            if isinstance(value, Mapping):
                yield from flat(value, "" if name == "solver_parameters" else f"{prefix}{name}_")
            elif value is not None:
                yield prefix + name, value

    for name in "forward_kwargs", "adj_kwargs", "_petsc_options", "_adjoint_petsc_options":
        yield from flat(getattr(block, name, None), "")


def dolfinx_disk(tape: Any) -> Any:
    """What stores DOLFINx's functions on disk."""
    disk = sys.modules["dolfinx_adjoint.checkpointing"]._checkpointer_for(tape)
    if disk is None:
        raise CheckpointError(
            "The schedule keeps snapshots on disk, and DOLFINx has no file for them. Call "
            "dolfinx_adjoint.enable_disk_checkpointing() before recording, or use a schedule that "
            "holds its snapshots in RAM."
        )
    return disk


def firedrake_folder() -> str | None:
    """The one that Firedrake's `enable_disk_checkpointing` was given for the working tape."""
    module = sys.modules.get("firedrake.adjoint_utils.checkpointing")
    file = module and module.get_working_tape() and module.current_checkpoint_file()
    return os.path.dirname(file.name) if file else None

"""A client's adjoints and assembled matrices, in the numbering of `entries_of`, on every rank."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.errors import InputError
from tapekit.ir.types import Value
from tapekit.ops.clients import as_adjoint, client_of
from tapekit.ops.foreign_values import with_entries


def adjoint_with(like: Any, vector: Value) -> Any:
    """An adjoint of the overloaded value `like`, which has these entries."""
    has_dual = client_of(like) == "firedrake" and hasattr(like, "riesz_representation")
    dual = like.riesz_representation("l2") if has_dual else like
    return as_adjoint(with_entries(dual._ad_copy(), vector))


def conformed(like: Any, value: Any) -> Any:
    """`value` as a function like `like`. After Firedrake's `u.assign(number)` it is a number."""
    if client_of(like) != "firedrake" or not hasattr(like, "riesz_representation"):
        return value
    is_alike = hasattr(value, "function_space") and value.function_space() == like.function_space()
    return value if is_alike else like._ad_copy().assign(value)


def as_scipy(given: Any) -> Any:
    """A matrix of Firedrake, DOLFINx or PETSc as SciPy's. Anything else stays as it is."""
    package = type(given).__module__.partition(".")[0]
    if package == "firedrake" and hasattr(given, "petscmat"):
        rows, columns = (_by_parts(each.function_space()) for each in given.arguments())
        return as_scipy(given.petscmat)[rows][:, columns]
    if package == "petsc4py" and hasattr(given, "getValuesCSR"):
        return _from_petsc(given)
    if package == "dolfinx" and hasattr(given, "to_scipy"):
        return _from_dolfinx(given)
    return given


def _from_petsc(matrix: Any) -> Any:
    from scipy import sparse

    if matrix.getType() in ("python", "shell"):
        raise InputError('A matrix-free operator has no entries. Assemble it with mat_type="aij".')
    if not matrix.assembled:
        matrix.assemble()
    copy = matrix.convert("aij", type(matrix)())
    starts, columns, values = copy.getValuesCSR()
    rows = sparse.csr_array((values, columns, starts), shape=(len(starts) - 1, copy.getSize()[1]))
    copy.destroy()
    return sparse.vstack(matrix.getComm().tompi4py().allgather(rows), "csr")


def _from_dolfinx(matrix: Any) -> Any:
    """Ghost rows count too: they hold what has not been sent to their owners, or else zeros."""
    from scipy import sparse

    local = matrix.to_scipy(ghosted=True).tocoo()
    indices, shape = [], []
    for axis, (own, width) in enumerate(zip((local.row, local.col), matrix.block_size)):
        nodes = matrix.index_map(axis)
        indices.append(nodes.local_to_global((own // width).astype(np.int32)) * width + own % width)
        shape.append(nodes.size_global * width)
    part = sparse.csr_array((local.data, tuple(indices)), shape=tuple(shape))
    return sum(matrix.index_map(0).comm.allgather(part))


def _by_parts(space: Any) -> Value:
    """PETSc numbers a mixed space rank by rank, and a function's entries go part by part."""
    sizes = np.array(space.comm.allgather([V.dof_dset.layout_vec.local_size for V in space]))
    parts = np.repeat(np.tile(np.arange(len(space)), len(sizes)), sizes.ravel())
    return np.argsort(parts, kind="stable")

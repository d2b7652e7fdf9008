"""The values of a basis's functions at taped places."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import skfem

from tapekit.arrays.recording import guarded, record
from tapekit.errors import UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Guard, Query
from tapekit.scipy import sparse
from tapekit.skfem._standins import rebound

_SAME_CELLS = Guard("the cell that holds a probe", "Use tapekit.trace, which records again.")


def _cells_of(mesh: Any, x: Value) -> Value:
    return mesh.element_finder()(*x)


def taped_probes(basis: Any, x: Any) -> Any:
    element, mapping = basis.elem, basis.mapping
    is_scalar = type(element).gbasis is skfem.ElementH1.gbasis
    if not (is_scalar and isinstance(mapping, skfem.MappingAffine) and basis.tind is None):
        raise UnsupportedError(
            "A probe at a taped place needs a scalar Lagrange element on all of a mesh of lines, "
            "triangles or tetrahedra. Split a vector or mixed basis, or assemble a smooth weight."
        )
    cells = guarded(record(Query(partial(_cells_of, basis.mesh), "cells"), x), _SAME_CELLS)
    local = np.einsum("ijk,jk->ik", mapping.invA[:, :, cells], x - mapping.b[:, cells])
    shape_function, count = rebound(type(element).lbasis), x.shape[1]
    values = [shape_function(element, local, k)[0] + np.zeros(count) for k in range(basis.Nbfun)]
    places = np.tile(np.arange(count), basis.Nbfun), basis.element_dofs[:, cells].ravel()
    return sparse.coo_matrix((np.concatenate(values), places), shape=(count, basis.N))

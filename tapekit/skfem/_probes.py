"""The values of a basis's functions at places, where those or the mesh's points are taped."""

from __future__ import annotations

from typing import Any

import numpy as np
import skfem

from tapekit.arrays.recording import data_of, guarded, record
from tapekit.errors import UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.discrete import Guard, Query
from tapekit.scipy import sparse
from tapekit.skfem._standins import rebound

_NEWTON_STEPS = 6
_SAME_CELLS = Guard("that each probe is in its cell", "Use tapekit.trace, which records again.")


def _is_inside(weights: Value) -> Value:
    return np.all(weights > -1e-9)


_INSIDE = Query(_is_inside, "inside")


def lagrange_part(element: Any, what: str) -> tuple[Any, int]:
    """The scalar element, whose values do not depend on the cell's shape, and how many copies."""
    count = element.dim if isinstance(element, skfem.ElementVector) else 1
    scalar = element.elem if isinstance(element, skfem.ElementVector) else element
    scalar = scalar.elem if isinstance(scalar, skfem.ElementDG) else scalar
    if type(scalar).gbasis is not skfem.ElementH1.gbasis:
        raise UnsupportedError(
            f"With taped places or points, {what} needs a Lagrange element, scalar or vector. "
            f"Split a mixed basis, and project any other function onto such an element."
        )
    return scalar, count


def _shapes(element: Any, local: Any, count: int, part: int = 0) -> Any:
    """The values of its functions at reference coordinates, or with `part=1` their gradients."""
    function, zeros = rebound(type(element).lbasis), np.zeros(local.shape[-1])
    return np.stack([function(element, local, k)[part] + zeros for k in range(count)])


def taped_probes(basis: Any, points: Any, x: Any) -> Any:
    mesh, (element, copies) = basis.mesh, lagrange_part(basis.elem, "a probe")
    geometry, corners = mesh.elem(), len(mesh.t)
    if basis.tind is not None or len(geometry.doflocs) != corners:
        raise UnsupportedError("A taped probe needs a basis on all of a mesh of first order.")
    cells = mesh.element_finder()(*data_of(x))
    local = basis.mapping.invF(data_of(x)[:, :, None], tind=cells)[..., 0]
    vertices = points[:, mesh.t[:, cells]]
    for _ in range(1 if mesh.affine else _NEWTON_STEPS):
        miss = x - np.einsum("iap,ap->ip", vertices, _shapes(geometry, local, corners))
        slopes = np.einsum("iap,ajp->pij", vertices, _shapes(geometry, local, corners, 1))
        local = local + np.linalg.solve(slopes, miss.T[..., None])[..., 0].T
    guarded(record(_INSIDE, _shapes(geometry, local, corners)), _SAME_CELLS)
    values, count = _shapes(element, local, basis.Nbfun // copies), x.shape[1]
    rows = np.arange(basis.Nbfun)[:, None] % copies * count + np.arange(count)
    places = rows.ravel(), basis.element_dofs[:, cells].ravel()
    entries = np.repeat(values, copies, 0).ravel()
    return sparse.coo_matrix((entries, places), shape=(copies * count, basis.N))

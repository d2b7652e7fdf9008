"""A basis on its own mesh, or on moved points.

Moving is a deformation `x(X)` of the basis's own mesh. Its gradient `F` carries all that
scikit-fem has computed there over to the new place.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import skfem
from skfem.helpers import det

from tapekit.arrays.array import is_live
from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import depends_on_taped
from tapekit.errors import InputError, UnsupportedError
from tapekit.fem import mesh_uses
from tapekit.fem.fields import (
    applied,
    as_operand,
    derivatives_of,
    make_field,
    mesh_of,
    plain,
    points_of,
    remembered,
)
from tapekit.ops.cells import Orientation, ToCells


class Geometry:
    """What a form reads of a basis."""

    def __init__(self, basis: Any) -> None:
        self.basis = basis

    @cached_property
    def functions(self) -> list[tuple[Any, ...]]:
        return list(map(self.placed, self.basis.basis))

    def placed(self, fields: tuple[Any, ...]) -> Any:
        """The fields of a function of the basis, as the form gets them."""
        return as_operand(fields)

    @property
    def dx(self) -> Any:
        return self.basis.dx

    def parameters(self) -> dict[str, Any]:
        return dict(self.basis.default_parameters())


class Moved(Geometry):
    """A basis whose mesh has moved to `points`."""

    def __init__(self, basis: Any, points: Any) -> None:
        super().__init__(basis)
        check_movable(basis)
        points = lift(points)
        if points.shape != basis.mesh.p.shape or points.dtype.kind == "c":
            raise InputError(
                f"points= must be real and have the shape of mesh.p, {basis.mesh.p.shape}. It is "
                f"of {points.dtype} and has shape {points.shape}."
            )
        self._coordinates = np.ravel(points)
        applied(remembered(basis, Orientation, lambda: _orientation(basis)), points)
        if is_live(points):
            mesh_uses.note_moved(mesh_of(basis), self._coordinates)
        self._is_facet = isinstance(basis, skfem.FacetBasis)
        # On simplices these have one point for each cell, and broadcast.
        self._gradient = self._evaluated("deformation")
        self._cofactor = _cofactor(self._gradient)
        self._determinant = self._gradient[0, 0] if len(points) == 1 else det(self._gradient)

    def _evaluated(self, name: str) -> Any:
        op = remembered(self.basis, name, lambda: _position(self.basis, name))
        return applied(op, self._coordinates)

    @cached_property
    def _inverse_transposed(self) -> Any:
        return self._cofactor / self._determinant

    @cached_property
    def _piola(self) -> Any:
        return self._gradient / self._determinant

    @cached_property
    def _scaled_normal(self) -> Any:
        return _mapped(self._cofactor, np.asarray(self.basis.normals))

    @cached_property
    def _stretch(self) -> Any:
        """By how much a cell or a facet has grown."""
        if not self._is_facet:
            return self._determinant
        return np.sqrt(np.sum(self._scaled_normal**2, axis=0))

    def placed(self, fields: tuple[Any, ...]) -> Any:
        return as_operand(tuple(map(self.moved, fields)))

    @cached_property
    def dx(self) -> Any:
        return self.basis.dx * self._stretch

    def parameters(self) -> dict[str, Any]:
        parameters = super().parameters()
        parameters["x"] = make_field(self._evaluated("coordinates"), {}, is_new=True)
        if dimension := self.basis.mesh.dim() - self._is_facet:
            h = np.asarray(parameters["h"]) * self._stretch ** (1 / dimension)
            parameters["h"] = make_field(h, {}, is_new=True)
        if self._is_facet:
            parameters["n"] = make_field(self._scaled_normal / self._stretch, {}, is_new=True)
        return parameters

    def moved(self, field: Any) -> Any:
        """The function with the same coefficients, on the moved mesh."""
        value, parts = lift(field), dict(derivatives_of(field))
        if not parts.keys() <= {"grad", "div", "curl"} or len(parts) > 1:
            raise UnsupportedError(f"A field with {', '.join(parts)} cannot move with points=.")
        if "grad" in parts:
            parts["grad"] = _mapped(self._inverse_transposed, parts["grad"])
        elif "div" in parts:
            value, parts["div"] = _mapped(self._piola, value), parts["div"] / self._determinant
        elif "curl" in parts:
            value, curl = _mapped(self._inverse_transposed, value), parts["curl"]
            in_space = len(self._gradient) == 3
            parts["curl"] = _mapped(self._piola, curl) if in_space else curl / self._determinant
        result = make_field(value, parts)
        result._is_moved = True
        return result


def stays(basis: Any, points: Any) -> bool:
    """Whether `points=` says that the mesh is meant where it is."""
    own = points_of(basis)
    return points is own or (
        not depends_on_taped(points := lift(points)) and np.array_equal(plain(points), own)
    )


def _mapped(matrix: Any, vectors: Any) -> Any:
    """`matrix` times the last tensor axis of `vectors`, at each point."""
    if not depends_on_taped(vectors) and not np.any(plain(vectors)):
        return vectors  # Most parts of a mixed element's functions are zero.
    matrix = np.broadcast_to(matrix, matrix.shape[:2] + vectors.shape[-2:])
    return np.einsum("ijeq,...jeq->...ieq", matrix, vectors)


def _cofactor(a: Any) -> Any:
    if len(a) == 1:
        return np.ones(a.shape)
    if len(a) == 2:
        return a[::-1, ::-1] * np.array([[1.0, -1.0], [-1.0, 1.0]])[:, :, None, None]
    after, last = [1, 2, 0], [2, 0, 1]
    below, above = a[after], a[last]
    return below[:, after] * above[:, last] - below[:, last] * above[:, after]


def check_movable(basis: Any) -> None:
    if not isinstance(basis, skfem.CellBasis | skfem.FacetBasis):
        raise UnsupportedError(f"points= cannot move a {type(basis).__name__}. Use mixed elements.")
    mesh = basis.mesh
    if mesh.elem().doflocs.shape[0] != len(mesh.t) or mesh.elem.interior_dofs:
        raise UnsupportedError(
            f"points= needs a first-order mesh that is not periodic, and got a "
            f"{type(mesh).__name__}."
        )
    elements = [basis.elem]
    for element in elements:
        if isinstance(element, skfem.ElementComposite):
            elements += element.elems
        elif isinstance(element, skfem.ElementVector | skfem.ElementDG):
            elements.append(element.elem)
        elif not isinstance(element, skfem.ElementH1 | skfem.ElementHdiv | skfem.ElementHcurl):
            raise UnsupportedError(
                f"points= cannot move an {type(element).__name__}. It moves elements that are "
                f"mapped from a reference cell: Lagrange, H(div) and H(curl)."
            )


def _cells(basis: Any) -> Any:
    return np.arange(basis.mesh.nelements) if basis.tind is None else np.asarray(basis.tind)


def _orientation(basis: Any) -> Orientation:
    mesh, element, cells = basis.mesh, basis.mesh.elem(), _cells(basis)
    corners = element.doflocs.T[:, : 1 if mesh.affine else None]
    slopes = np.stack([element.lbasis(corners, a)[1] for a in range(len(mesh.t))])
    return Orientation(mesh.p, mesh.t[:, cells], cells, slopes)


def _position(basis: Any, name: str) -> ToCells:
    """From the flattened points to the `coordinates` of the quadrature points, or to their
    gradient, the `deformation`."""
    mesh, mapping, cells = basis.mesh, basis.mapping, _cells(basis)
    where = basis.X
    if isinstance(basis, skfem.FacetBasis):
        where = mapping.invF(mapping.G(basis.X, find=basis.find), tind=cells)
    shapes = [mesh.elem().gbasis(mapping, where, a, tind=cells)[0] for a in range(len(mesh.t))]
    if name == "coordinates":
        scalars = [np.asarray(shape) for shape in shapes]
    else:
        scalars = [shape.grad[..., : 1 if mesh.affine else None] for shape in shapes]
    dimension, count = mesh.p.shape
    functions = [np.multiply.outer(axis, f) for axis in np.eye(dimension) for f in scalars]
    dofs = np.concatenate([mesh.t[:, cells] + axis * count for axis in range(dimension)])
    return ToCells(name, functions, dofs, mesh.p.size)

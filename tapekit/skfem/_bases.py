"""Bases whose vectors may be taped, and bases on taped points."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, wraps
from inspect import signature
from typing import Any

import numpy as np
import skfem
from pyadjoint import annotate_tape
from skfem.assembly.basis import AbstractBasis
from skfem.assembly.basis.composite_basis import CompositeBasis

from tapekit import fem
from tapekit.arrays.buffers import as_buffer
from tapekit.arrays.lifting import lift
from tapekit.errors import UnsupportedError
from tapekit.fem.fields import DERIVATIVES, Field, make_field, mesh_of, remembered
from tapekit.fem.geometry import Moved, check_movable
from tapekit.scipy._plain import depends_on_taped, has_taped, is_recorded, untaped
from tapekit.skfem._drawing import at_rest, showing
from tapekit.skfem._probes import lagrange_part, taped_probes
from tapekit.skfem._standins import OURS, adopted, coordinates, plainly, rebound, subclass

_OF_REST = """N Nbfun W X complement_dofs dofs draw edge_dofs elem element_dofs facet_dofs find ones
    interior_dofs nelems nodal_dofs plot plot3 quadrature split_indices tind zero_w zeros
    _base_tensor_order"""


def _buffered(own: Any) -> Any:
    return wraps(own)(lambda *args, **kwargs: as_buffer(own(*args, **kwargs)))


class _Basis:
    zeros, ones = _buffered(AbstractBasis.zeros), _buffered(AbstractBasis.ones)
    zero_w = _buffered(AbstractBasis.zero_w)
    plot, plot3, draw = map(showing, (AbstractBasis.plot, AbstractBasis.plot3, AbstractBasis.draw))

    def interpolate(self: Any, w: Any) -> Any:
        if depends_on_taped(w):
            return fem.interpolate(self, w)
        return super().interpolate(untaped(w))  # type: ignore[misc]

    def __mul__(self, other: Any) -> Any:
        return OURS[id(CompositeBasis)](self, other)

    def __matmul__(self, other: Any) -> Any:
        return OURS[id(CompositeBasis)](self, other, equal_dofnum=True)


class _OnMesh(_Basis):
    doflocs = coordinates("doflocs")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        mesh = args[0] if args else kwargs.get("mesh")
        if not has_taped(getattr(mesh, "doflocs", None)):
            return super().__new__(cls)
        own = next(kind for kind in cls.__mro__ if kind.__module__.startswith("skfem."))
        given = _chosen_on(mesh, signature(own).bind(*args, **kwargs).arguments)
        return MovedBasis(cls(**given | {"mesh": at_rest(mesh)}), mesh)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*untaped(args), **{name: untaped(v) for name, v in kwargs.items()})

    def project(self: Any, interp: Any, *args: Any, **kwargs: Any) -> Any:
        if not annotate_tape():
            interp = _evaluated(interp, self)
            if not depends_on_taped(interp):
                return plainly(super().project, interp, *args, **kwargs)  # type: ignore[misc]
        return as_buffer(fem.project(self, interp, *args, **kwargs))


def _evaluated(interp: Any, basis: Any) -> Any:
    if isinstance(interp, tuple | list):
        return tuple(_evaluated(part, basis) for part in interp)
    return _evaluated(interp(basis.global_coordinates()), basis) if callable(interp) else interp


class _OnCells(_OnMesh):
    _refinterp = rebound(skfem.CellBasis.refinterp)

    def refinterp(self: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        return adopted(self._refinterp(y, *args, **kwargs))

    def probes(self: Any, x: Any) -> Any:
        if is_recorded(x):
            return taped_probes(self, self.mesh.p, lift(x))
        return plainly(super().probes, x)  # type: ignore[misc]

    point_source = _buffered(skfem.CellBasis.point_source)

    def interpolator(self: Any, y: Any) -> Callable[[Any], Any]:
        own: Callable[[Any], Any] = _buffered(skfem.CellBasis.interpolator(self, y))
        return own

    def boundary(self: Any, *args: Any, **kwargs: Any) -> Any:
        return adopted(skfem.CellBasis.boundary(self, *args, **kwargs))


class _OnFacets(_OnMesh):
    def trace(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        own = object.__new__(skfem.FacetBasis)
        vars(own).update(vars(self), mesh=at_rest(self.mesh))
        return adopted(plainly(own.trace, x, *args, **kwargs))


subclass(skfem.CellBasis, _OnCells)
subclass(skfem.FacetBasis, _OnFacets)
subclass(skfem.InteriorFacetBasis, _OnFacets)
subclass(CompositeBasis, _Basis)


def _chosen_on(mesh: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with the tests for facets, elements and nodes run on the taped points."""
    return {
        name: getattr(mesh, f"normalize_{name}")(value)
        if name in ("facets", "elements", "nodes") and value is not None
        else value
        for name, value in options.items()
    }


class MovedBasis:
    """A basis on taped points. `_rest` is the same basis on their values, and has all attributes
    that do not depend on the points."""

    def __init__(self, rest: Any, mesh: Any) -> None:
        self._rest, self.mesh = rest, mesh
        self.points = np.copy(mesh.doflocs)
        # An equal mesh that is not taped is another mesh, and no oversight.
        remembered(rest, mesh_of, lambda: MovedBasis)
        check_movable(rest)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_REST.split():
            return getattr(self._rest, name)
        if name.startswith("_") or not hasattr(self._rest, name):
            raise AttributeError(f"A basis has no attribute {name!r}.")
        raise UnsupportedError(
            f"A basis on taped points cannot give its {name}. It has doflocs, and assembles, "
            f"interpolates, projects and probes. To only look, make one on a mesh of p.value."
        )

    def __mul__(self, other: Any) -> Any:
        raise UnsupportedError("Bases on taped points cannot be joined. Use a mixed element.")

    __matmul__ = __mul__

    @cached_property
    def _geometry(self) -> Moved:
        return Moved(self._rest, self.points)

    dx = property(lambda self: self._geometry.dx)
    normals = property(lambda self: self.default_parameters()["n"])

    def default_parameters(self) -> Any:
        return self._geometry.parameters()

    def global_coordinates(self) -> Any:
        return self.default_parameters()["x"]

    def mesh_parameters(self) -> Any:
        return self.default_parameters()["h"]

    def _mapped(self, local: Any) -> Any:
        """Where these reference coordinates lie in each cell."""
        mesh = self._rest.mesh
        shapes = np.stack([mesh.elem().lbasis(local, k)[0] for k in range(len(mesh.t))])
        return np.einsum("iae,aq->iqe", self.points[:, mesh.t], shapes)

    @cached_property
    def doflocs(self) -> Any:
        dofs, places = self._rest.dofs.element_dofs, self._mapped(self._rest.elem.doflocs.T)
        last = np.empty(self._rest.N, np.intp)
        last[dofs] = np.arange(dofs.size).reshape(dofs.shape)
        return np.reshape(places, (len(places), -1))[:, last]

    def probes(self, x: Any) -> Any:
        return taped_probes(self._rest, self.points, lift(x))

    point_source, interpolator = _OnCells.point_source, _OnCells.interpolator

    def refinterp(self, y: Any, nrefs: int = 1, Nrefs: Any = None) -> Any:
        lagrange_part(self._rest.elem, "refinterp")
        fine, values = self._rest.refinterp(y, nrefs, Nrefs)
        first = fine.p[:, None, : fine.p.shape[1] // self._rest.mesh.nelements]
        local = self._rest.mapping.invF(first, tind=np.zeros(1, int))[:, 0]
        points = np.reshape(np.swapaxes(self._mapped(local), 1, 2), fine.p.shape)
        return replace(fine, doflocs=points), values

    def get_dofs(
        self, facets: Any = None, elements: Any = None, nodes: Any = None, skip: Any = None
    ) -> Any:
        chosen = _chosen_on(self.mesh, {"facets": facets, "elements": elements, "nodes": nodes})
        return self._rest.get_dofs(**chosen, skip=skip)

    def interpolate(self, w: Any) -> Any:
        return fem.interpolate(self._rest, w, points=self.points)

    def project(
        self, interp: Any, elements: Any = None, dtype: Any = None, facets: Any = None
    ) -> Any:
        chosen = _chosen_on(self.mesh, {"elements": elements, "facets": facets})
        return fem.project(self._rest, in_place(interp), **chosen, points=self.points)

    def with_element(self, elem: Any) -> MovedBasis:
        return MovedBasis(self._rest.with_element(elem), self.mesh)

    def with_elements(self, elements: Any = None) -> MovedBasis:
        chosen = _chosen_on(self.mesh, {"elements": elements})
        return MovedBasis(self._rest.with_elements(**chosen), self.mesh)

    def boundary(self, facets: Any = None, *args: Any, **kwargs: Any) -> MovedBasis:
        chosen = _chosen_on(self.mesh, {"facets": facets})["facets"]
        return MovedBasis(self._rest.boundary(chosen, *args, **kwargs), self.mesh)

    def split_bases(self) -> list[MovedBasis]:
        return [MovedBasis(part, self.mesh) for part in self._rest.split_bases()]

    def split(self, x: Any) -> list[tuple[Any, MovedBasis]]:
        return [(x[own], part) for own, part in zip(self.split_indices(), self.split_bases())]


def in_place(value: Any) -> Any:
    """`value`, with its fields marked as moved, so that `points=` does not move them again."""
    if isinstance(value, tuple):
        return tuple(map(in_place, value))
    if not isinstance(value, Field | skfem.DiscreteField) or getattr(value, "_is_moved", False):
        return value
    parts = {name: part for name in DERIVATIVES if (part := getattr(value, name)) is not None}
    field = make_field(value, parts)
    field._is_moved = True
    return field


def _new_field(cls: type, value: Any = None, *args: Any, **kwargs: Any) -> Any:
    parts = dict(zip(DERIVATIVES, args)) | kwargs
    parts = {name: lift(part) for name, part in parts.items() if part is not None}
    return make_field(lift([0] if value is None else value), parts)


class _FieldType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Field | skfem.DiscreteField)


OURS[id(skfem.DiscreteField)] = _FieldType("DiscreteField", (), {"__new__": _new_field})

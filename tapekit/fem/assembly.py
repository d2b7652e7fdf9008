"""Runs a form over the functions of a basis, as scikit-fem does, with taped values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from inspect import signature
from itertools import product
from numbers import Number
from operator import add
from typing import Any

import numpy as np
import skfem
from pyadjoint import AdjFloat
from scipy.sparse import coo_matrix
from skfem.assembly.basis import AbstractBasis
from skfem.assembly.form.form import Form, FormExtraParams

from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import depends_on_taped
from tapekit.errors import InputError, UnsupportedError
from tapekit.fem import mesh_uses
from tapekit.fem.coefficients import by_coefficients
from tapekit.fem.fields import (
    Field,
    applied,
    as_operand,
    derivatives_of,
    fields_of,
    make_field,
    mesh_of,
    plain_unless_taped,
    remembered,
)
from tapekit.fem.form_checks import calling, note_derivatives
from tapekit.fem.geometry import Geometry, Moved, stays
from tapekit.fem.skfem_helpers import serve_working_tape
from tapekit.ops.cells import FromCells
from tapekit.scipy import sparse
from tapekit.tape.tape_block import record_tape_block

FORMS_BY_RANK = skfem.Functional, skfem.LinearForm, skfem.BilinearForm
"""The rank of a form is the number of basis functions that it takes."""


def interpolate(basis: Any, coefficients: Any, *, points: Any = None) -> Any:
    """`basis.interpolate(coefficients)`, on the tape.

    Args:
        basis: A basis of scikit-fem.
        coefficients: One for each degree of freedom.
        points: Needed only to use a field outside `assemble`, which moves its fields itself.
            `points=mesh.p` says that it is meant on the old mesh.

    Returns:
        A field, or a tuple of them for a mixed element.

    >>> import skfem
    >>> import tapekit as tk
    >>> from tapekit import fem
    >>> basis = skfem.Basis(skfem.MeshLine(), skfem.ElementLineP1())
    >>> fem.interpolate(basis, tk.array([0.0, 3.0])).grad[0, 0]
    Array([3., 3.])
    """
    check_basis(basis)
    serve_working_tape()
    with record_tape_block("interpolate"):
        fields = fields_of(basis, coefficients)
        if points is None:
            note_derivatives(fields)
        elif stays(basis, points):
            for field in fields:
                field._is_moved = True
        else:
            fields = tuple(map(Moved(basis, points).moved, fields))
    return fields if len(fields) > 1 else fields[0]


def assemble(form: Any, /, *bases: Any, points: Any = None, **parameters: Any) -> Any:
    """`skfem.asm(form, *bases, **parameters)`, on the tape.

    Args:
        form: A form of scikit-fem. Values that it closes over may be taped.
        bases: Its bases.
        points: It stands in place of `mesh.p`, and may be taped. Each assembly on that mesh then
            needs `points`, which is `mesh.p` where the old mesh is meant.
        parameters: What the form reads from `w`. They may be taped.

    Returns:
        A sparse matrix, a vector or a number. Without a taped value it is plain.

    >>> import skfem
    >>> import tapekit as tk
    >>> from tapekit import fem
    >>> basis = skfem.Basis(skfem.MeshLine(), skfem.ElementLineP1())
    >>> load = skfem.LinearForm(lambda v, w: w.q * v)
    >>> fem.assemble(load, basis, q=tk.array(4.0))
    Array([2., 2.])
    """
    return _assembled(form, bases, points, parameters, (_functional, _vector, _matrix))


def by_cells(form: Any, /, *bases: Any, points: Any = None, **parameters: Any) -> Any:
    """The integrals over each cell, with an axis in front for the trial and the test functions."""

    def integrals(rank: int, function: Any, trial: Geometry, test: Geometry, w: Any) -> Any:
        if not rank:
            return _integrals(function(w), trial.dx, is_scalar=False)
        rows = [
            np.stack([_integrals(function(*u, *v, w), trial.dx) for v in test.functions])
            for u in (trial.functions if rank == 2 else [()])
        ]
        return np.stack(rows) if rank == 2 else rows[0]

    return _assembled(form, bases, points, parameters, [partial(integrals, n) for n in range(3)])


def _assembled(form: Any, bases: Any, points: Any, parameters: Any, by_rank: Any) -> Any:
    function, rank = _function_and_rank(form)
    choices = [list(enumerate(b if isinstance(b, list) else [b])) for b in bases]
    if not 1 <= len(choices) <= max(rank, 1) or not all(choices):
        raise InputError(
            f"This form takes one basis{' or two' if rank == 2 else ''}, and got {len(bases)}. "
            f"Pass coefficients as keywords."
        )
    serve_working_tape()
    name = getattr(function, "__name__", "")
    with record_tape_block(f"assemble({name})" if name.isidentifier() else "assemble"):
        every = [basis for choice in choices for _, basis in choice]
        for basis in every:
            check_basis(basis)
        moves = points is not None and not all(stays(basis, points) for basis in every)
        geometries, terms, start = Geometries(points if moves else None), [], mesh_uses.position()
        for choice in product(*choices):
            indices, chosen = zip(*choice)
            trial, test = geometries[chosen[0]], geometries[chosen[-1]]
            w = _parameters(trial, geometries, {"idx": indices, **parameters})
            with calling(function, trial.basis, parameters, moves):
                terms.append(by_rank[rank](function, trial, test, w))
        result = reduce(add, terms)
    if points is None:
        for mesh in set(map(mesh_of, every)):
            mesh_uses.note_unmoved(mesh, "The assembly", start, result)
    return result


def check_basis(basis: Any) -> None:
    if not isinstance(basis, AbstractBasis):
        raise InputError(f"Expected a basis of scikit-fem, and got a {type(basis).__name__}.")


def _function_and_rank(form: Any) -> tuple[Callable[..., Any], int]:
    if isinstance(form, Form):
        for rank, kind in enumerate(FORMS_BY_RANK):
            if isinstance(form, kind) and form.form is not None:
                return form.form, rank
    elif callable(form):
        required = [p for p in signature(form).parameters.values() if p.default is p.empty]
        if 1 <= len(required) <= len(FORMS_BY_RANK):
            return form, len(required) - 1
    raise UnsupportedError(
        f"assemble takes a BilinearForm, a LinearForm or a Functional, or a function of (u, v, w), "
        f"(v, w) or (w). It got a {type(form).__name__}."
    )


class Geometries:
    """Moves each basis once."""

    def __init__(self, points: Any) -> None:
        self.points = points
        self._known: dict[Any, Geometry] = {}

    def __getitem__(self, basis: Any) -> Geometry:
        if basis not in self._known:
            moves = self.points is not None
            self._known[basis] = Moved(basis, self.points) if moves else Geometry(basis)
        return self._known[basis]

    def placed(self, name: str, field: Any, default: Any) -> Any:
        """`field`, where the form is integrated. `default` is the basis of that integral."""
        if self.points is None or getattr(field, "_is_moved", False):
            return field
        basis = getattr(field, "_basis", None)
        if basis is None and not derivatives_of(field):
            return field
        if basis is None and _has_two_sides(default):
            raise UnsupportedError(
                f"On interior facets, points= must know which side {name!r} is from. Make it with "
                f"tapekit.fem.interpolate."
            )
        geometry = self[default if basis is None or _alike(basis, default) else basis]
        assert isinstance(geometry, Moved)
        return geometry.moved(field)


def _has_two_sides(basis: Any) -> bool:
    return isinstance(basis, skfem.FacetBasis) and bool((basis.mesh.f2t[1, basis.find] >= 0).any())


def _alike(a: Any, b: Any) -> bool:
    """Whether a field of `a` moves as those of `b` do."""
    on_cells = isinstance(a, skfem.CellBasis) and isinstance(b, skfem.CellBasis)
    same_cells = on_cells and a.mesh is b.mesh and np.array_equal(a.tind, b.tind)
    return same_cells and isinstance(a.elem, skfem.ElementH1)


def _parameters(trial: Geometry, geometries: Geometries, given: Mapping[str, Any]) -> Any:
    basis = trial.basis

    def normal(name: str, value: Any, is_part: bool = False) -> Any:
        if isinstance(value, tuple):
            return tuple(normal(name, part, True) for part in value)
        if isinstance(value, Field | skfem.DiscreteField):
            if value.shape[-1] != basis.X.shape[-1] or value.shape[-2] not in (1, basis.nelems):
                raise InputError(
                    f"{name!r} has values at {value.shape[-1]} points in {value.shape[-2]} cells, "
                    f"and the basis has {basis.X.shape[-1]} in {basis.nelems}. Interpolate it on "
                    f"the basis that you assemble on, or on basis.with_element(its_element), "
                    f"which has the same quadrature."
                )
            return geometries.placed(name, value, basis)
        if (is_part or isinstance(value, Number)) and not isinstance(value, AdjFloat):
            return value
        value = lift(value)  # An AdjFloat would leave the tape when it meets a plain array.
        if value.ndim == 1:
            fields = normal(name, fields_of(basis, value))
            return fields if len(fields) > 1 else fields[0]
        return make_field(value, {}) if value.ndim else value

    found = trial.parameters() | {name: normal(name, value) for name, value in given.items()}
    return FormExtraParams({name: as_operand(value) for name, value in found.items()})


def _integrals(integrand: Any, dx: Any, is_scalar: bool = True) -> Any:
    """The integral over each cell."""
    if integrand is None:
        raise InputError("The form returned None. Return the integrand.")
    integrand = plain_unless_taped(lift(integrand))
    shape = integrand.shape[:-2] + dx.shape
    fits = all(n in (1, m) for n, m in zip(integrand.shape[::-1], shape[::-1]))
    if not fits or (is_scalar and len(shape) > 2):
        raise InputError(
            f"The form gave shape {integrand.shape}. It must give a number at each quadrature "
            f"point of each cell, {dx.shape}: contract vectors with dot, and matrices with ddot."
        )
    if integrand.shape != shape:
        integrand = np.broadcast_to(integrand, shape)
    return np.einsum("...eq,eq->...e", integrand, dx)


def _functional(function: Callable[..., Any], trial: Geometry, test: Geometry, w: Any) -> Any:
    return np.sum(_integrals(function(w), trial.dx, is_scalar=False), axis=-1)


def _vector(function: Callable[..., Any], trial: Geometry, test: Geometry, w: Any) -> Any:
    basis = test.basis
    entries = np.concatenate([_integrals(function(*v, w), test.dx) for v in test.functions])
    op = remembered(basis, FromCells, lambda: FromCells(basis.element_dofs, basis.N))
    return applied(op, entries)


def _matrix(function: Callable[..., Any], trial: Geometry, test: Geometry, w: Any) -> Any:
    if trial.basis.dx.shape != test.basis.dx.shape:
        raise InputError(
            "The two bases differ in their cells or quadrature points. Make one from the other, "
            "with basis.with_element(element)."
        )
    if (matrix := by_coefficients(function, trial, test, w)) is not None:
        return matrix
    none = np.empty(0, np.int32)
    rows, columns, entries = [none], [none], [np.empty(0)]
    for u, column in zip(trial.functions, trial.basis.element_dofs):
        for v, row in zip(test.functions, test.basis.element_dofs):
            local = _integrals(function(*u, *v, w), trial.dx)
            # A constant zero is zero at every point, and would only slow a solver down.
            present = slice(None) if depends_on_taped(local) else np.flatnonzero(local)
            rows.append(row[present])
            columns.append(column[present])
            entries.append(local if depends_on_taped(local) else local[present])
    triplets = np.concatenate(entries), (np.concatenate(rows), np.concatenate(columns))
    shape = test.basis.N, trial.basis.N
    if depends_on_taped(triplets[0]):
        return sparse.csr_matrix(triplets, shape=shape)
    return coo_matrix(triplets, shape=shape).tocsr()

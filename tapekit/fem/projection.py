"""Projects functions onto a basis."""

# scikit-fem calls the free degrees of freedom I.
# ruff: noqa: E741

from __future__ import annotations

from typing import Any

import numpy as np
import skfem
from skfem.assembly.basis import AbstractBasis
from skfem.helpers import inner

from tapekit.arrays.lifting import lift
from tapekit.errors import InputError
from tapekit.fem.assembly import Geometries, assemble, check_basis, interpolate
from tapekit.fem.constraints import condense
from tapekit.fem.fields import Field, plain_unless_taped
from tapekit.fem.geometry import stays
from tapekit.fem.solving import solve
from tapekit.tape.tape_block import record_tape_block


def project(*args: Any, points: Any = None, **kwargs: Any) -> Any:
    """An L² projection, in either of scikit-fem's two forms.

    - `project(basis, interp, elements=None)` is `basis.project(interp, elements)`. A facet basis
      takes `facets`.
    - `project(fun, basis_from=None, basis_to=None, diff=None, I=None, expand=False)` is
      `skfem.project`.

    Args:
        args, kwargs: Those of either form.
        points: It moves the mesh, as in `assemble`.

    Returns:
        The coefficients.

    >>> import skfem
    >>> import tapekit as tk
    >>> from tapekit import fem
    >>> basis = skfem.Basis(skfem.MeshLine(), skfem.ElementLineP1())
    >>> slope = tk.array(2.0)
    >>> fem.project(basis, lambda x: 1 + slope * x[0])
    Array([1., 3.])
    """
    onto_first = isinstance(args[0], AbstractBasis) if args else "basis" in kwargs
    with record_tape_block("project"):
        return (_project_onto if onto_first else _project_between)(points, *args, **kwargs)


def _project_onto(
    points: Any,
    basis: Any,
    interp: Any,
    elements: Any = None,
    dtype: Any = None,
    *,
    facets: Any = None,
) -> Any:
    mass, load = _projection(basis, interp, points)
    if isinstance(basis, skfem.FacetBasis):
        facets = elements if facets is None else facets
        return solve(mass, load, I=basis.get_dofs(basis.find if facets is None else facets))
    elements = basis.tind if elements is None else elements
    return solve(mass, load, I=None if elements is None else basis.get_dofs(elements=elements))


def _project_between(
    points: Any,
    fun: Any,
    basis_from: Any = None,
    basis_to: Any = None,
    diff: int | None = None,
    I: Any = None,
    expand: bool = False,
) -> Any:
    if not callable(fun):
        fun = interpolate(basis_from, fun, points=points)
        fun = fun if diff is None else fun.grad[diff]
    mass, load = _projection(basis_to, fun, points)
    return solve(mass, load) if I is None else solve(*condense(mass, load, I=I, expand=expand))


def _projection(basis: Any, target: Any, points: Any) -> tuple[Any, Any]:
    check_basis(basis)
    count = len(basis.basis[0])

    def mass(*arguments: Any) -> Any:
        return inner(arguments[:count], arguments[count:-1])

    def load(*arguments: Any) -> Any:
        return inner(arguments[:-1], parts)

    if not isinstance(target, skfem.LinearForm):
        parts = _at_quadrature_points(basis, target, points)
        target = skfem.LinearForm(load)
    matrix = assemble(skfem.BilinearForm(mass), basis, points=points)
    return matrix, assemble(target, basis, points=points)


def _at_quadrature_points(basis: Any, target: Any, points: Any) -> tuple[Any, ...]:
    """A function of `x`, a number or a field, for each part of the element."""

    geometries = Geometries(None if points is None or stays(basis, points) else points)

    def called(part: Any) -> Any:
        if callable(part):
            return part(geometries[basis].parameters()["x"])
        is_field = isinstance(part, Field | skfem.DiscreteField)
        return geometries.placed("the field", part, basis) if is_field else part

    target, examples = called(target), basis.basis[0]
    parts = target if len(examples) > 1 and isinstance(target, tuple | list) else [target]
    values = [plain_unless_taped(lift(called(part))) for part in parts]
    shapes, wanted = [value.shape for value in values], [example.shape for example in examples]
    if len(shapes) != len(wanted) or not all(map(_fits, shapes, wanted)):
        raise InputError(
            f"A projection onto this basis needs values of shapes {wanted}, and got {shapes}. "
            f"Turn coefficients into a field with interpolate, on a basis of the same quadrature."
        )
    return tuple(map(np.broadcast_to, values, wanted))


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    same_rank = len(shape) == len(wanted)
    return not shape or (same_rank and all(n in (1, m) for n, m in zip(shape, wanted)))

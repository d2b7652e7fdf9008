"""Assembles a large matrix from the coefficients of its form, and not from each pair of functions.

A trilinear brick in elasticity has 576 such pairs, and each would leave an array of the size of
the mesh on the tape. The form is called on unit fields instead, of which there are 9.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from pyadjoint import annotate_tape
from scipy.sparse import csr_matrix
from skfem import DiscreteField

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.capture import capture
from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import depends_on_taped
from tapekit.arrays.recording import record
from tapekit.arrays.sparse import matrix_of
from tapekit.arrays.sparse.entries import entries_from
from tapekit.arrays.sparse.layout import Layout
from tapekit.arrays.sparse.rearranging import Kind
from tapekit.fem.bilinearity import TEST, TRIAL, is_bilinear
from tapekit.fem.fields import derivatives_of, make_field, plain, remembered
from tapekit.fem.geometry import Geometry
from tapekit.ir.types import Value
from tapekit.ops.cell_matrices import CellMatrices, Functions
from tapekit.ops.sparse_pattern import Pattern
from tapekit.ops.sparse_sharing import shared

_LARGE = 2**22
"""From so many values of the integrand on, over all pairs of functions, memory matters."""
_MANY_PAIRS = 400
"""With so many pairs, the calls of the form outweigh all else on any mesh."""

_Part = tuple[int, str]
"""A field of a mixed element by its number, and "value" or one of its derivatives."""


def by_coefficients(form: Callable[..., Any], trial: Geometry, test: Geometry, w: Any) -> Any:
    """The taped matrix, or None where this way does not pay or does not apply."""
    points, pairs = trial.basis.dx.shape, len(trial.basis.basis) * len(test.basis.basis)
    pays = pairs * prod(points) >= _LARGE or pairs >= _MANY_PAIRS
    if not pays or min(points) < 2 or not annotate_tape():
        return None
    if (read := _parts_read(form, trial, test, w)) is None:
        return None
    us, vs = (list(_components(each.basis, parts)) for each, parts in zip((trial, test), read))
    if not 0 < 2 * len(us) * len(vs) <= pairs:
        return None
    units = [{c: _unit(each, c) for c in own} for each, own in ((trial, us), (test, vs))]
    coefficients = {}
    for (a, u), (b, v) in product(*[each.items() for each in units]):
        coefficient = lift(form(*u, *v, w))
        # A constant zero is zero at every point, and would only slow a solver down.
        if depends_on_taped(coefficient) or plain(coefficient).any():
            coefficients[b, a] = coefficient * trial.dx
    if not coefficients:
        return None
    key = _functions(test.basis), _functions(trial.basis), tuple(coefficients)
    op = shared(key, partial(CellMatrices, *key))
    entries = entries_from(op.pattern, record(op, *coefficients.values()))
    return matrix_of(entries, Kind("csr", False), Layout(_stored, entries.pattern).canonical())


def _stored(pattern: Pattern) -> Any:
    return csr_matrix(pattern.matrix(np.ones(pattern.nnz)), copy=True)


def _parts(fields: Sequence[Any]) -> dict[_Part, Value]:
    return {
        (number, name): np.asarray(part)
        for number, field in enumerate(fields)
        for name, part in {"value": field, **derivatives_of(field)}.items()
    }


def _fields(parts: dict[_Part, Any], make: Callable[..., Any]) -> tuple[Any, ...]:
    own: dict[int, dict[str, Any]] = {}
    for (number, name), part in parts.items():
        own.setdefault(number, {})[name] = part
    return tuple(make(each.pop("value"), each) for each in own.values())


def _parts_read(
    form: Callable[..., Any], trial: Geometry, test: Geometry, w: Any
) -> list[list[_Part]] | None:
    """For the trial and for the test function, the parts that the form reads. None unless the form
    is bilinear and has taped values."""
    u, v = (_parts(each.basis.basis[0]) for each in (trial, test))

    def placed(value: Array, derivatives: dict[str, Array]) -> Any:
        field = make_field(value, derivatives, is_new=True)
        field._is_moved = True
        return field

    def integrand(*xs: Array) -> list[Any]:
        parts = dict(zip(u, xs)), dict(zip(v, xs[len(u) :]))
        return [form(*_fields(parts[0], placed), *_fields(parts[1], placed), w)]

    try:
        with np.errstate(all="ignore"):
            closure, closed_over = capture(integrand, [*u.values(), *v.values()], "the form")
    except Exception:  # It may take only plain functions. Else it fails again, with those.
        return None
    points, roles = trial.basis.dx.shape, [TRIAL] * len(u) + [TEST] * len(v)
    is_scalar = closure.graph.spec(closure.outputs[0]).shape == points
    if not (closed_over or is_taped(trial.dx)) or not is_scalar:
        return None
    if not is_bilinear(closure, roles, points):
        return None
    used = {slot for node in closure.nodes for slot in node.inputs}
    slots = closure.inputs, closure.inputs[len(u) :]
    return [[p for p, slot in zip(own, at) if slot in used] for own, at in zip((u, v), slots)]


def _components(basis: Any, parts: Sequence[_Part]) -> Iterator[Any]:
    """The components of those parts that are not zero in every function of the basis."""
    present = dict.fromkeys(c for function in _functions(basis).functions for c in function)
    return (component for component in present if component[0] in parts)  # type: ignore[index]


def _functions(basis: Any) -> Functions:
    def components(function: Sequence[Any]) -> dict[Hashable, Value]:
        return {
            (part, index): array[index]
            for part, array in _parts(function).items()
            for index in np.ndindex(array.shape[:-2])
            if array[index].any()
        }

    def build() -> Functions:
        return Functions(list(map(components, basis.basis)), basis.element_dofs, basis.N)

    return remembered(basis, Functions, build)


def _unit(geometry: Geometry, component: tuple[_Part, tuple[int, ...]]) -> Any:
    """The fields of a function whose one component is 1 everywhere."""
    parts = {}
    for part, array in _parts(geometry.basis.basis[0]).items():
        unit = np.zeros((*array.shape[:-2], 1, 1))
        if part == component[0]:
            unit[component[1]] = 1
        parts[part] = np.broadcast_to(unit, array.shape)
    return geometry.placed(_fields(parts, lambda value, rest: DiscreteField(value, **rest)))

"""Finite-element functions at quadrature points."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from pyadjoint import annotate_tape
from skfem import DiscreteField

from tapekit.arrays.array import Array, is_live, is_taped, wrap
from tapekit.arrays.lifting import lift
from tapekit.arrays.origins import depends_on_taped
from tapekit.arrays.recording import data_of, note_constants, record
from tapekit.errors import InputError, UnsupportedError
from tapekit.fem import mesh_uses
from tapekit.ir.op import Op
from tapekit.ir.types import Value
from tapekit.ops.cells import ToCells

T = TypeVar("T")

DERIVATIVES = "grad", "div", "curl", "hess", "grad3", "grad4", "grad5", "grad6"
"""In the order of `DiscreteField`'s arguments."""

MESH_MOVES: ContextVar[bool | None] = ContextVar("mesh_moves", default=None)
"""Whether the form that is being called has `points=`. Outside a form it is None."""

_BY_BASIS: WeakKeyDictionary[Any, dict[Hashable, Any]] = WeakKeyDictionary()


class Field(Array):
    """A `DiscreteField` that may be taped: an array of values, with derivatives as attributes."""

    _derivatives: Mapping[str, Any]
    _basis: Any = None
    """The basis that it was interpolated on."""
    _start = 0
    """Where its nodes begin in the recording."""
    _is_moved = False
    """Whether it lives on moved points, and not on the mesh of its basis."""

    def __getattr__(self, name: str) -> Any:
        if name not in DERIVATIVES:
            return super().__getattribute__(name)
        derivative = self._derivatives.get(name)
        if derivative is not None and not self._is_moved:
            if MESH_MOVES.get():
                raise left_behind(name)
            if MESH_MOVES.get() is None and self._basis is not None:
                what = f"The interpolation whose {name} is read"
                mesh_uses.note_unmoved(mesh_of(self._basis), what, self._start)
        return derivative

    def __getitem__(self, index: Any) -> Any:
        """As in scikit-fem, a write into the result leaves the field alone."""
        if not is_taped(self) or self._variable is None:
            return np.copy(super().__getitem__(index))
        return _twin(self, Array)[index]

    @property
    def value(self) -> Any:
        """Older forms write `w.k.value` for `w.k`, so while recording this stays on the tape."""
        return self[...] if is_live(self) else super().value

    def get(self, n: int) -> Any:
        return getattr(self, DERIVATIVES[n - 1]) if n else self[...]

    @property
    def astuple(self) -> tuple[Any, ...]:
        return tuple(map(self.get, range(len(DERIVATIVES) + 1)))

    def zeros(self) -> Any:
        parts = {name: np.zeros(part.shape) for name, part in self._derivatives.items()}
        return as_operand(DiscreteField(np.zeros(self.shape), **parts))


def left_behind(part: str) -> UnsupportedError:
    return UnsupportedError(
        f"The form reads the {part} of a field that it closes over, and that has not moved with "
        f"points=. Pass the field to assemble as a keyword."
    )


def make_field(value: Any, derivatives: Mapping[str, Any], is_new: bool = False) -> Any:
    """A `Field`, or a `DiscreteField` if no part is taped. `is_new` says that `value` may be
    taken over."""
    if not any(map(depends_on_taped, (value, *derivatives.values()))):
        return DiscreteField(plain(value), **{k: plain(v) for k, v in derivatives.items()})
    if not depends_on_taped(value):
        value = wrap(np.array(plain(value)), taped=False)
    elif not is_new or value._root is not None:
        value = np.copy(value)
    field = _twin(value, Field)
    field._derivatives = derivatives
    return field


def _twin(root: Array, kind: type[Array]) -> Any:
    """Another array with the variable and the data of `root`. A taped one copies before a write."""
    twin = object.__new__(kind)
    twin.__dict__.update(vars(root))
    return twin


def as_operand(field: Any) -> Any:
    """While recording, a plain field as a constant `Field`, which `points=` will not move again.

    A form can then write taped values into what it computes from the field. It can also multiply it
    by an `AdjFloat`, which would leave the tape unseen when it meets an ndarray.
    """
    if isinstance(field, tuple):
        return tuple(map(as_operand, field))
    if not (isinstance(field, DiscreteField) and annotate_tape()):
        return field
    constant = _twin(wrap(np.asarray(field), taped=False), Field)
    parts = derivatives_of(field).items()
    constant._derivatives = {name: wrap(np.asarray(part), taped=False) for name, part in parts}
    constant._is_moved = True
    return constant


def derivatives_of(field: Any) -> Mapping[str, Any]:
    if isinstance(field, Field):
        return field._derivatives
    return {name: part for name in DERIVATIVES if (part := getattr(field, name)) is not None}


def plain(value: Any) -> Value:
    """The data of a value that is not taped."""
    if isinstance(value, Array):
        note_constants([value])
    return data_of(value)


def plain_unless_taped(value: Any) -> Any:
    """Its data, unless it is taped or has an origin."""
    return value if depends_on_taped(value) else plain(value)


def applied(op: Op, x: Any) -> Any:
    """Unlike `record`, it gives an ndarray for a constant."""
    return record(op, x) if depends_on_taped(x) else op.apply(plain(x))


def remembered(basis: Any, key: Hashable, build: Callable[[], T]) -> T:
    """What `build` gives, for as long as `basis` lives. It must not refer to `basis`."""
    known = _BY_BASIS.setdefault(basis, {})
    if key not in known:
        known[key] = build()
    result: T = known[key]
    return result


def known_bases() -> list[Any]:
    """The bases that have been used and are still alive, the latest first."""
    return list(_BY_BASIS)[::-1]


def mesh_of(basis: Any) -> Hashable:
    """A key that all bases on one mesh share, also after `with_boundaries` has copied that mesh."""
    return remembered(basis, mesh_of, lambda: hash(points_of(basis).tobytes()))


def points_of(basis: Any) -> Any:
    return getattr(basis, "bases", [basis])[0].mesh.p


def fields_of(basis: Any, coefficients: Any) -> tuple[Any, ...]:
    """A function of `basis` at its quadrature points: one field for each part of the element."""
    x = lift(coefficients)
    if x.shape != (basis.N,):
        raise InputError(
            f"The basis has {basis.N} degrees of freedom, and the vector has shape {x.shape}. "
            f"Interpolate a coefficient on its own basis: fem.interpolate(its_basis, x)."
        )
    if x.dtype.kind not in "fc":
        x = x.astype(float)

    def evaluated(part: int, name: str) -> Any:
        return applied(remembered(basis, (part, name), partial(_evaluation, basis, part, name)), x)

    fields, start = [], mesh_uses.position()
    for part, example in enumerate(basis.basis[0]):
        value = evaluated(part, "interpolate")
        derivatives = {name: evaluated(part, name) for name in derivatives_of(example)}
        fields.append(make_field(value, derivatives, is_new=True))
        fields[-1]._basis, fields[-1]._start = basis, start
    return tuple(fields)


def _evaluation(basis: Any, part: int, name: str) -> ToCells:
    fields = [function[part] for function in basis.basis]
    functions = [np.asarray(f) if name == "interpolate" else getattr(f, name) for f in fields]
    return ToCells(name, functions, basis.element_dofs, basis.N)

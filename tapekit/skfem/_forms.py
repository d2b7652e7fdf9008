"""Forms that may read taped values. Outside a recording, scikit-fem assembles the others."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import wraps
from inspect import signature
from itertools import product
from typing import Any

import numpy as np
import skfem
from pyadjoint import annotate_tape
from skfem.assembly.form.coo_data import COOData
from skfem.assembly.form.form import Form

from tapekit import fem
from tapekit.arrays import nests
from tapekit.arrays.buffers import MetTapedValue, as_buffer
from tapekit.errors import UnsupportedError
from tapekit.fem.assembly import FORMS_BY_RANK, by_cells
from tapekit.scipy import sparse
from tapekit.scipy._plain import depends_on_taped, has_taped, untaped
from tapekit.skfem._bases import MovedBasis, in_place
from tapekit.skfem._standins import adopted, buffered, rebound, replacing, subclass

_SUM = signature(skfem.asm).parameters["to"].default


class _Entries:
    """`COOData` with taped data."""

    def tocsr(self: Any) -> Any:
        if not has_taped(self.data):
            return COOData._assemble_scipy_csr(self.indices, untaped(self.data), self.shape, None)
        return sparse.csr_matrix((self.data, tuple(self.indices)), shape=self.shape)

    def toarray(self: Any) -> Any:
        if len(self.shape) == 1 and has_taped(self.data):
            np.add.at(
                total := np.zeros_like(self.data, shape=self.shape), self.indices[0], self.data
            )
            return total
        return as_buffer(self._dense())

    _dense = rebound(COOData.toarray)
    tolocal, dot = rebound(COOData.tolocal), rebound(COOData.dot)


_TapedEntries = subclass(COOData, _Entries)


def _by_scikit_fem(form: Any, run: Callable[..., Any], bases: Any, parameters: Any) -> Any:
    """`run` with a form of scikit-fem's own class. Raises `MetTapedValue` if one is taped."""
    every = [basis for choice in bases for basis in (choice if type(choice) is list else [choice])]
    is_moved = any(isinstance(basis, MovedBasis) for basis in every)
    if annotate_tape() or is_moved or depends_on_taped(*parameters.values()):
        raise MetTapedValue

    @wraps(form.form)
    def watched(*args: Any) -> Any:
        if depends_on_taped(integrand := form.form(*args)):
            raise MetTapedValue
        return untaped(integrand)

    own = copy(form)
    own.__class__, own.form = (
        next(kind for kind in FORMS_BY_RANK if isinstance(form, kind)),
        watched,
    )
    own.nthreads = 0  # A worker's error would be lost.
    plain = {name: untaped(value) for name, value in parameters.items()}
    return adopted(as_buffer(run(own, *bases, **plain)))


def _recorded(assemble: Callable[..., Any], form: Any, bases: Any, parameters: Any) -> Any:
    """`assemble` of `tapekit.fem`, with the points of a mesh that is taped."""
    every: list[Any] = []
    nests.mapped(every.append, bases)
    moved = [basis for basis in every if isinstance(basis, MovedBasis)]
    if not moved:
        return assemble(form, *bases, **parameters)
    if len(moved) < len(every) or any(basis.mesh is not moved[0].mesh for basis in moved):
        raise UnsupportedError("Bases on taped points must share their mesh to meet in one form.")
    rests = nests.mapped(lambda basis: basis._rest, bases)
    fields = {name: in_place(value) for name, value in parameters.items()}
    return assemble(form, *rests, points=moved[0].points, **fields)


def _typed(form: Any, result: Any) -> Any:
    is_complex = np.dtype(form.dtype).kind == "c" and not isinstance(form, skfem.Functional)
    return buffered(result.astype(complex) if is_complex else result)


def _bases(ubasis: Any, vbasis: Any) -> tuple[Any, ...]:
    return (ubasis,) if vbasis is None else (ubasis, vbasis)


class _Form:
    def assemble(self: Any, ubasis: Any, vbasis: Any = None, **kwargs: Any) -> Any:
        bases = _bases(ubasis, vbasis)
        with suppress(MetTapedValue):
            return _by_scikit_fem(self, lambda f, *b, **k: f.assemble(*b, **k), bases, kwargs)
        # Without `asm` there are no sides, and `jump` changes no sign.
        return _typed(self, _recorded(fem.assemble, self, bases, {"idx": (0, 0)} | kwargs))

    def coo_data(self: Any, ubasis: Any, vbasis: Any = None, **kwargs: Any) -> Any:
        bases = _bases(ubasis, vbasis)
        with suppress(MetTapedValue):
            return _by_scikit_fem(self, Form.coo_data, bases, kwargs)
        data, trial, test = _recorded(by_cells, self, bases, kwargs), bases[0], bases[-1]
        if isinstance(self, skfem.Functional):
            return _TapedEntries(np.array([]), np.sum(data, -1)[None], (), ())
        sides = [test] if isinstance(self, skfem.LinearForm) else [test, trial]
        places = [test.element_dofs, *(basis.element_dofs[:, None] for basis in sides[1:])]
        indices = np.array([np.broadcast_to(dofs, data.shape).ravel() for dofs in places])
        shape, local_shape = zip(*((basis.N, basis.Nbfun) for basis in sides))
        return _TapedEntries(indices, _typed(self, np.ravel(data)), shape, local_shape)

    elemental = coo_data


class _Functional(_Form):
    def elemental(self: Any, v: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        with suppress(MetTapedValue):
            return _by_scikit_fem(self, skfem.Functional.elemental, (v,), kwargs)
        return as_buffer(_recorded(by_cells, self, (v,), kwargs))


subclass(skfem.BilinearForm, _Form)
subclass(skfem.LinearForm, _Form)
subclass(skfem.Functional, _Functional)
subclass(
    skfem.TrilinearForm,
    _normalize_asm_kwargs=staticmethod(rebound(Form._normalize_asm_kwargs)),
    _assemble=rebound(skfem.TrilinearForm._assemble),
    **{name: rebound(getattr(Form, name)) for name in ("assemble", "coo_data", "elemental")},
)


@replacing(skfem.asm)
def asm(form: Any, *args: Any, to: Any = _SUM, **kwargs: Any) -> Any:
    if not isinstance(form, Form):
        form = (*FORMS_BY_RANK, skfem.TrilinearForm)[form.__code__.co_argcount - 1](form)
    if not isinstance(form := adopted(form), FORMS_BY_RANK):
        return skfem.asm(form, *args, to=to, **kwargs)
    choices = [arg if isinstance(arg, list) else [arg] for arg in args]
    if to is not _SUM or len({tuple(b.N for b in bases) for bases in product(*choices)}) > 1:
        return skfem.asm(form, *args, to=to, **kwargs)
    with suppress(MetTapedValue):
        return _by_scikit_fem(form, skfem.asm, args, kwargs)
    return _typed(form, _recorded(fem.assemble, form, args, kwargs))

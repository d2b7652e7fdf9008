"""Converts between a value of another of pyadjoint's types, such as a Firedrake `Function`, and the
taped vector of its entries. Under MPI, every rank holds the whole vector."""

from __future__ import annotations

from typing import Any, NoReturn
from weakref import ref

import numpy as np
import pyadjoint
from pyadjoint import annotate_tape, stop_annotating
from pyadjoint.block_variable import BlockVariable

from tapekit.arrays import origins, recording
from tapekit.arrays.array import Array, is_live, wrap
from tapekit.clients.vectors import adjoint_with, conformed
from tapekit.errors import UnsupportedError
from tapekit.ir.types import Value
from tapekit.ops.foreign_values import entries_of, with_entries
from tapekit.tape.variables import variable_of
from tapekit.tape.working import working_tape

REAL_SPACES = (
    'For a number, `like` is Function(FunctionSpace(mesh, "R", 0)) in Firedrake, and '
    "dolfinx_adjoint.Constant(mesh, 0.0) in DOLFINx."
)


def entries(value: Any) -> Array:
    """The entries of such a value, as a taped vector."""
    with stop_annotating():
        result = wrap(_read(value, value))
    if annotate_tape():
        with stop_annotating():
            known = _known_entries(value)
        is_known = known is None or np.array_equal(known, result.value, equal_nan=True)
        _record(_Entries() if is_known else _Overwritten(known, result.value), value, result)
        return result
    variable = variable_of(value)
    if variable.home is None and origins.is_tracking():
        # pyadjoint holds a variable weakly, and the value may become a control later.
        value._origin = value._own_origin = variable.origin
        variable.origin.holder = ref(value)
    inherited: Array = origins.inherit(result, [value])
    return inherited


def _known_entries(value: Any) -> Value:
    """The entries that the tape has saved for it, or None if it has none at hand."""
    variable = value.block_variable
    while True:
        saved = variable._checkpoint
        if getattr(variable, "moved", False) or getattr(value, "_ad_floating_active", False):
            return None
        if not isinstance(variable := getattr(saved, "other", None), BlockVariable):
            return _read(value, conformed(value, saved)) if isinstance(saved, type(value)) else None


def filled(like: Any, values: Any) -> Any:
    """A new value of the type of `like`, from a taped or plain real vector of its size."""
    with stop_annotating():
        result = _written(like, recording.data_of(values))
    if is_live(values):
        _record(_Filled(), values, result)
        return result
    return origins.inherit(result, [values])


def count(like: Any) -> int:
    with stop_annotating():
        return len(_read(like, like))


def _record(block: Any, source: Any, result: Any) -> None:
    block.add_dependency(source)
    working_tape().add_block(block)
    block.add_output(result.create_block_variable())


def _read(like: Any, value: Any) -> Value:
    if type(getattr(value, "dat", None)).__name__ == "DatView":
        raise UnsupportedError(
            "Firedrake does not record a component of a vector function. Take it from the array: "
            "tapekit.array(w).reshape(-1, dimension)[:, i]."
        )
    try:
        return entries_of(like, value)
    except NotImplementedError:
        raise _no_entries(like) from None


def _written(like: Any, vector: Value) -> Any:
    try:
        return with_entries(like._ad_copy(), np.array(vector, float))
    except NotImplementedError:
        raise _no_entries(like) from None


def _no_entries(like: Any) -> UnsupportedError:
    return UnsupportedError(
        f"A {type(like).__name__} does not say what its entries are. Give that type _ad_to_list, "
        f"_ad_assign_numpy and _ad_copy, or convert it in a Block of your own."
    )


class _Linear(pyadjoint.Block):
    def evaluate_hessian_component(self, inputs: Any, hessian_inputs: Any, *rest: Any) -> Any:
        return self.evaluate_adj_component(inputs, hessian_inputs, *rest)


class _Entries(_Linear):
    tf_name = "array"

    @property
    def _like(self) -> Any:
        return self.get_dependencies()[0].output

    def recompute_component(self, inputs: Any, *rest: Any) -> Any:
        return _read(self._like, conformed(self._like, inputs[0]))

    def evaluate_tlm_component(self, inputs: Any, tlm_inputs: Any, *rest: Any) -> Any:
        return _read(self._like, conformed(self._like, tlm_inputs[0]))

    def evaluate_adj_component(self, inputs: Any, adj_inputs: Any, *rest: Any) -> Any:
        return adjoint_with(self._like, np.array(adj_inputs[0], float))


class _Overwritten(_Entries):
    """Reads a value whose entries were changed without a block. That is right only while it is
    data, so it raises once the value varies."""

    def __init__(self, known: Value, written: Value) -> None:
        super().__init__()
        self._known, self._written = known, written

    def recompute_component(self, inputs: Any, *rest: Any) -> Any:
        if not np.array_equal(super().recompute_component(inputs), self._known, equal_nan=True):
            self._refuse()
        return self._written

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"This {type(self._like).__name__} varies, and its entries were changed off the tape "
            f"before tapekit.array read them. Change the array instead, and assign "
            f"tapekit.from_array(values, like). For new data, use a new function."
        )

    def evaluate_tlm_component(self, inputs: Any, tlm_inputs: Any, *rest: Any) -> Any:
        self._refuse()

    def evaluate_adj_component(self, inputs: Any, adj_inputs: Any, *rest: Any) -> Any:
        self._refuse()


class _Filled(_Linear):
    tf_name = "from_array"

    @property
    def _like(self) -> Any:
        return self.get_outputs()[0].output

    def recompute_component(self, inputs: Any, *rest: Any) -> Any:
        return _written(self._like, inputs[0])._ad_create_checkpoint()

    def evaluate_tlm_component(self, inputs: Any, tlm_inputs: Any, *rest: Any) -> Any:
        return _written(self._like, tlm_inputs[0])

    def evaluate_adj_component(self, inputs: Any, adj_inputs: Any, *rest: Any) -> Any:
        return _read(self._like, adj_inputs[0])

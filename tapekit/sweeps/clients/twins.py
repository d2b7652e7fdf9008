"""Runs copies of a sample's blocks on variables of their own, so that the tape feels nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np
from pyadjoint.block_variable import BlockVariable

from tapekit.ops.clients import is_client_function, is_condition, local_arrays
from tapekit.sweeps.client_faults import announce_point, lend_outside, mended
from tapekit.sweeps.clients.entries import Vector, owned, with_owned
from tapekit.sweeps.clients.notes import noted
from tapekit.sweeps.clients.samples import Sample

_CALLBACKS = "adj_cb", "adj_bdy_cb"


class Twin:
    """It has been replayed, from the sample's inputs or the `changed` entries in their place."""

    def __init__(self, sample: Sample, changed: Mapping[Any, Vector]) -> None:
        self._variables: dict[Any, Any] = {}
        self._values = {**sample.inputs, **sample.outputs, **changed}
        self._blocks = list(map(self._copied, sample.blocks))
        self._outputs = self._blocks[-1].get_outputs()
        for block in self._blocks:
            announce_point(block, object())
            _run(block, "recompute")
        self._parts = [owned(variable.saved_output) for variable in self._outputs]
        self.result: Vector = np.concatenate(self._parts)

    def adjoint(self, weights: Vector, variable: Any) -> Vector | float:
        """The entries of the adjoint of one input."""
        pieces = np.split(weights, np.cumsum([part.size for part in self._parts])[:-1])
        for own in self._variables.values():
            own.adj_value, own.is_control_dependent = None, False
        for output, piece in zip(self._outputs, pieces):
            output.adj_value = with_owned(output.output, piece, dual=True)
        wanted = self._variables[variable]
        wanted.is_control_dependent = True
        for block in self._blocks[:-1]:
            block.get_outputs()[0].is_control_dependent = wanted in block.get_dependencies()
        for block in reversed(self._blocks):
            _run(block, "evaluate_adj", markings=True)
        return 0.0 if wanted.adj_value is None else owned(wanted.adj_value)

    def _copied(self, block: Any) -> Any:
        if hasattr(block, "get_reference_problem"):
            block.get_reference_problem()  # If it has to be built again, the block keeps it.
        twin = copy(block)
        twin._dependencies = list(map(self._variable, block.get_dependencies()))
        twin._outputs = list(map(self._variable, block.get_outputs()))
        twin.adj_state = None
        vars(twin).update({name: None for name in _CALLBACKS if name in vars(twin)})
        return twin

    def _variable(self, variable: Any) -> Any:
        if variable not in self._variables:
            own = self._variables[variable] = BlockVariable(output := variable.output)
            value = self._values.get(variable)
            if is_condition(output):
                value = variable.raw
                value = self._variable(value) if isinstance(value, BlockVariable) else value
            elif type(value) is np.ndarray:
                value = with_owned(output, value)
            elif value is None and is_client_function(output):
                value = with_owned(output, owned(output))  # DOLFINx's first guess.
            own.checkpoint = value
        return self._variables[variable]


def _run(block: Any, method: str, **arguments: Any) -> None:
    with mended(block, method):
        getattr(type(block), method)(block, **arguments)


@contextmanager
def undisturbed(sample: Sample, as_last_read: bool) -> Iterator[None]:
    """Put back what blocks leave in the user's objects, and in the solvers that they share.

    If `as_last_read`, constants that the user has set since the recording have their old values.
    """
    block = sample.block
    with ExitStack() as undo:
        for each in sample.blocks:
            for variable in (*each.get_dependencies(), *each.get_outputs()):
                _put_back(variable.output, undo)
        for outside, entries in noted(block).outside:
            if as_last_read or outside.writer is not None:
                lend_outside(outside, entries, undo)
        if (solvers := getattr(block, "_ad_solvers", None)) is not None:
            undo.callback(solvers.update, update_adjoint=True)
        yield


def _put_back(value: Any, undo: ExitStack) -> None:
    if type(value).__name__ == "MeshGeometry":
        undo.callback(value.coordinates.assign, value.coordinates.copy(deepcopy=True))
    elif is_client_function(value) and not hasattr(value, "dat"):
        (array,) = local_arrays(value, writing=True)
        undo.callback(np.copyto, array, array.copy())

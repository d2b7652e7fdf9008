"""Runs copies of a sample's blocks on variables of their own, so that the tape feels nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np
from pyadjoint.block_variable import BlockVariable

from tapekit.ops.clients import is_client_function, is_condition, local_arrays
from tapekit.sweeps.clients.entries import Vector, owned, with_owned
from tapekit.sweeps.clients.faults import announce_point, lend_outside
from tapekit.sweeps.clients.notes import noted
from tapekit.sweeps.clients.samples import Sample
from tapekit.sweeps.foreign_calls import run_method
from tapekit.sweeps.store import Store

_CALLBACKS = "adj_cb", "adj_bdy_cb"


class Twin:
    """A copy of a sample's block, which runs as it would in a sweep."""

    def __init__(self, store: Store, sample: Sample) -> None:
        self.store, self.sample = store, sample
        self._variables: dict[Any, Any] = {}
        self._blocks = list(map(self._copied, sample.blocks))
        self._outputs = self._blocks[-1].get_outputs()
        sizes = [owned(variable.output).size for variable in self._outputs]
        self._cuts = np.cumsum(sizes[:-1], dtype=int)
        self._entries: dict[Any, Any] = {}
        """By variable: the entries that its copy was last given."""

    def replay(self, changed: Mapping[Any, Vector]) -> Vector:
        """The outputs' entries, from the sample's inputs or the `changed` ones in their place."""
        sample = self.sample
        self._load({**sample.inputs, **changed})
        for variable in sample.block.get_outputs():
            guess = sample.outputs.get(variable)  # DOLFINx starts from that.
            guess = owned(variable.output) if guess is None else guess
            self._variables[variable].checkpoint = with_owned(variable.output, guess)
        for block in self._blocks:
            announce_point(block, point := object())
            run_method(self.store, block, "recompute", point)
        return np.concatenate([owned(variable.saved_output) for variable in self._outputs])

    def adjoint(
        self, changed: Mapping[Any, Vector], result: Vector, weights: Vector, variable: Any
    ) -> Vector | float:
        """The entries of the adjoint of one input, where `replay(changed)` has given `result`."""
        self._load({**self.sample.inputs, **changed})
        for own in self._variables.values():
            own.adj_value, own.is_control_dependent = None, False
        parts = np.split(result, self._cuts), np.split(weights, self._cuts)
        for output, value, weight in zip(self._outputs, *parts):
            output.checkpoint = with_owned(output.output, value)
            output.adj_value = with_owned(output.output, weight, dual=True)
        wanted = self._variables[variable]
        wanted.is_control_dependent = True
        for block in self._blocks[:-1]:
            block.get_outputs()[0].is_control_dependent = wanted in block.get_dependencies()
        for block in reversed(self._blocks):
            run_method(self.store, block, "evaluate_adj", object(), markings=True)
        return 0.0 if wanted.adj_value is None else owned(wanted.adj_value)

    def release(self) -> None:
        """Let go of its values, since the tape's shortcuts keep its blocks."""
        self._entries.clear()
        for own in self._variables.values():
            own.adj_value = None
            if not is_condition(own.output):
                own.checkpoint = None

    def _load(self, values: Mapping[Any, Any]) -> None:
        for variable, value in values.items():
            if self._entries.get(variable) is not value:
                self._entries[variable], is_held = value, type(value) is not np.ndarray
                checkpoint = value if is_held else with_owned(variable.output, value)
                self._variables[variable].checkpoint = checkpoint

    def _copied(self, block: Any) -> Any:
        if hasattr(block, "get_reference_problem"):
            block.get_reference_problem()  # If it has to be built again, the block keeps it.
        twin = copy(block)
        twin._dependencies = list(map(self._variable, block.get_dependencies()))
        twin._outputs = list(map(self._variable, block.get_outputs()))
        twin.adj_state = None
        vars(twin).update({name: None for name in _CALLBACKS if name in vars(twin)})
        for name in "recompute", "evaluate_adj":
            vars(twin).pop(name, None)  # What was set on the block itself would run that block.
        return twin

    def _variable(self, variable: Any) -> Any:
        if variable not in self._variables:
            own = self._variables[variable] = BlockVariable(variable.output)
            if is_condition(variable.output):
                raw = variable.raw
                own.checkpoint = self._variable(raw) if isinstance(raw, BlockVariable) else raw
        return self._variables[variable]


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

"""The block variable of an `Array`. The value itself lives in the tape's store."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import Array, Flaw, read_only, wrap
from tapekit.console import printable
from tapekit.errors import TapeError
from tapekit.graph.calls import Source
from tapekit.graph.graph import Graph
from tapekit.ir.types import Value
from tapekit.tape.variables import Anchor, Home, StoredVariable


class ArrayVariable(StoredVariable):
    # A tape may have one for each node, so all that it can leave to the class, it does.
    adj_value = tlm_value = hessian_value = None
    is_control = floating_type = is_control_dependent = is_functional_dependency = False
    creation_timestep = last_use = -1
    tf_name: str | None = None
    made_at: Source | None = None
    """The call of `tapekit.array`, whose statement names it in pictures."""
    flaw: Flaw | None = None
    owner: Any = None
    """A weak reference to the array that handed this variable out."""

    def __init__(self, spec: Any, home: Home | None = None, slot: int = -1) -> None:
        self.spec, self.home, self.slot = spec, home, slot

    @property
    def output(self) -> Any:
        return Shell.of(self)

    @property
    def label(self) -> str:
        return (
            f"an array of shape {self.spec.shape}" if self.tf_name is None else repr(self.tf_name)
        )

    def __str__(self) -> str:
        return printable(self.tf_name or f"array{list(self.spec.shape)}")

    def recorded(self) -> Value:
        return self._checkpoint

    def wrapped(self, value: Value) -> Value:
        return wrap(value, name=self.tf_name)

    def result(self, value: Value) -> Value:
        return np.array(value) if self.spec.shape else value.item()

    @property
    def checkpoint(self) -> Value:
        return read_only(self.value())

    @checkpoint.setter
    def checkpoint(self, value: Value) -> None:
        self._set_checkpoint(value)

    def anchor(self, anchor: Anchor) -> None:
        if self.owner and (owner := self.owner()) is not None:
            owner._tape = anchor.tape

    def will_add_as_dependency(self) -> None: ...

    def will_add_as_output(self) -> None: ...


Graph.new_variable = ArrayVariable


class Shell(Array):
    """A block variable's `output`: an array with a shape, a dtype and a name, but no data."""

    @staticmethod
    def of(variable: Any) -> Shell:
        shell = object.__new__(Shell)
        shell.__dict__.update(_shape=variable.spec.shape, _name=variable.tf_name, _known=variable)
        return shell

    @property
    def _held(self) -> Value:
        raise TapeError("A block variable's output holds no data. Read its saved_output.")

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._variable.spec.dtype
        return dtype

    block_variable = property(lambda self: self._variable)

    def _ad_copy(self) -> Array:
        copy: Array = self._variable.saved_output._ad_copy()
        return copy

    def __repr__(self) -> str:
        return printable(f"Array(shape={self.shape}, dtype={self.dtype}, name={self.tf_name!r})")

    __str__ = __repr__

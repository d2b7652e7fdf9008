"""What the shortcuts need of a client. A vector holds the entries that this rank owns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tapekit.clients.operators import Operators, Solver
from tapekit.ir.types import Value


class System(NamedTuple):
    """A solve's Jacobian at the values that the placeholders hold now."""

    family: Hashable
    """Equal for the same forms and constrained entries."""
    digest: Hashable
    """Equal for the same values."""
    operators: Operators


class Adapter(ABC):
    """A client's block that integrates a form, or that solves `residual == 0`."""

    settings: dict[str, Any]
    """The options for the form compiler."""
    sums_terms: bool
    """Whether the block assembles the terms of a derivative as one form. The estimated degree of
    quadrature depends on that."""
    forms: tuple[Any, ...]
    """The user's own form objects, whose identity tells a repeated equation cheaply."""
    unknowns: Sequence[Any] = ()
    conditions: Sequence[Any] = ()

    def __init__(self, block: Any) -> None:
        self.block = block

    @abstractmethod
    def is_known(self) -> bool:
        """Whether the shortcuts know all that this block uses."""

    @abstractmethod
    def form(self, states: Sequence[Any]) -> Any:
        """The integral, or the residual with `states` for the unknowns."""

    @abstractmethod
    def space_key(self, function: Any) -> Hashable: ...

    @abstractmethod
    def function(self, like: Any, vector: Value = None) -> Any:
        """A new function on the space of `like`, with these entries or else zero."""

    @abstractmethod
    def cofunction(self, like: Any, vector: Value) -> Any: ...

    @abstractmethod
    def argument(self, like: Any, number: int) -> Any:
        """A test function for 0, and a trial function for 1."""

    @abstractmethod
    def fits(self, derivative: Any, like: Any, dual: bool) -> bool:
        """Whether a derivative has the usual type.

        Some blocks hand on a number or an expression.
        """

    @abstractmethod
    def entries(self, value: Any) -> Value:
        """The entries that this rank owns, perhaps as a view."""

    def is_replicated(self, function: Any) -> bool:
        """Whether some of its entries belong to every rank."""
        return False

    @abstractmethod
    def fill(self, function: Any, vector: Value) -> None: ...

    @abstractmethod
    def assembler(self, form: Any, tensor: Any) -> Callable[[], Value]:
        """A function that assembles `form` to a float, or in `tensor` to a new vector."""

    @abstractmethod
    def constants(self, form: Any) -> Sequence[Any]: ...

    @abstractmethod
    def surroundings(self, constants: Sequence[Any]) -> list[Value]:
        """The values of these constants, and the mesh's coordinates."""

    @property
    @abstractmethod
    def comm(self) -> Any: ...


class SolveAdapter(Adapter):
    is_linear: bool

    @abstractmethod
    def constrained(self, condition: Any) -> Value:
        """The indices that a boundary condition fixes, in the vector of all unknowns."""

    @abstractmethod
    def apply(self, condition: Any, tangent: Any, functions: Sequence[Any]) -> None:
        """Write the tangent of a boundary condition into one function for each unknown."""

    @abstractmethod
    def reaction(self, condition: Any, vectors: Sequence[Value]) -> Any:
        """The adjoint of a boundary condition, from one vector for each unknown."""

    @property
    @abstractmethod
    def adjoints(self) -> Sequence[Any] | None:
        """The last adjoint solution, where the block's own methods and users look for it."""

    @abstractmethod
    def keep_adjoints(self, vectors: Sequence[Value]) -> None: ...

    @abstractmethod
    def options(self, is_adjoint: bool) -> Hashable:
        """A key that is equal for equal solver options."""

    @abstractmethod
    def solver(self, blocks: list[list[Any]], is_adjoint: bool, transposed: bool) -> Solver:
        """A solver for these forms, with the options of the adjoint or of the tangent.

        `transposed` says that the forms are the transposed ones.
        """

    @abstractmethod
    def replay(
        self, residual: Any, states: Sequence[Any], system: System, has_factors: bool
    ) -> None:
        """Compute the block's outputs. The placeholders in `residual` hold its inputs.

        If it `has_factors`, then `forward_ksp` holds those of this system already.
        """

    @abstractmethod
    def forward_ksp(self, system: System, is_adjoint: bool) -> Any:
        """The KSP of a linear block's replay, if the derivative has the same options. Else None."""

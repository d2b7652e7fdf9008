"""What an operation is. The families in `ops/` build its rules from less."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tapekit.ir.types import Mask, Value

if TYPE_CHECKING:
    from tapekit.ir.builder import Tangents, Var

OUTPUT = -1
"""The output's position, in `Op.reads`."""


class Op(ABC):
    """An operation. Instances are immutable, and many nodes may share one.

    - `apply` works on values. It never writes into them, unless it is `in_place`, and it may return
      them, or views of them. A derivative may have one batch axis in front of its value's shape.
    - `jvp` and `transposed` work on variables, and add nodes to the function that is being built.
      None is zero.
    - Complex numbers are pairs of reals, paired by `Re(sum(g * t))`. So a transpose does not
      conjugate. Where real and complex values meet, the transforms convert the results.
    """

    name: str
    differentiable = True
    is_multiple = False
    """Whether it gives a list of outputs. Its rules then take and give lists. Only transforms make
    such operations: a recorded one has one output."""
    arity: int | None = None
    """How many operands `apply` gets, if not all. The others are there only for their tangents."""
    in_place = False
    """Whether it writes into its first operand. The caller passes an array that nothing else
    sees."""
    has_effect = False
    """Whether it has to run even if its outputs are not read."""
    is_composite = False
    """Whether its JVP comes from differentiating `expanded`."""
    converts = False
    """Whether its rules themselves convert derivatives between real and complex."""
    accumulates = False
    """Whether it implements `accumulated`."""
    splits = False
    """Whether its slope at a tie is the mean of the slopes to both sides, as for `maximum`."""
    is_light = False
    """Whether it holds no data and nothing of a user's, so that a cache may outlive its tape."""
    shares_work = False
    """Whether its second derivative reuses its tangents. It is then kept out of calls."""
    is_guard = False
    guesses: Container[int] = ()
    """The positions of operands that may be constants without a loss, such as a first guess."""
    can_fail = True
    """Whether it may raise at one point and not at another, as a factorisation does."""
    repeatable = True
    """False if the output also depends on earlier runs."""
    is_derivative = False
    """Whether it is a derivative of the recording that its first operand is an evaluation of."""
    inner_sizes = 0, 0
    """If it runs a loop: the entries of the largest value there, and of all that the loop saves."""
    inner: Any = None
    """The `Graph` of a recording that the operation runs inside itself, for pictures."""

    @abstractmethod
    def apply(self, *xs: Value) -> Value:
        """The output."""

    @property
    def run(self) -> Callable[..., Value]:
        """`apply`, or a faster function with the same result."""
        return self.apply

    def overwriting(self, position: int) -> Callable[..., Value] | None:
        """A function `(out, *operands)` that writes the result over the operand at `position`."""
        return None

    def compiled(self, compile: Callable[[Any], Any]) -> Op:
        """This operation, with each `Closure` that it runs replaced by `compile(closure)`."""
        return self

    def own_code(self) -> str | None:
        """What `summary()` says of the machine code that `compiled` gave it, if any."""
        return None

    def narrowed(self, wanted: Mask) -> tuple[Op, Sequence[int] | None, Mask]:
        """If `is_multiple`: a cheaper operation that gives at least the `wanted` outputs.

        Also returns the positions of the operands that it takes, or None for all, and the mask of
        the outputs that it gives.
        """
        return self, None, (True,) * len(wanted)

    def reads(self, active: Mask) -> Iterable[int]:
        """The positions of the values that its first two derivatives read. A tape keeps those."""
        return ()

    def kept(self, active: Mask) -> tuple[int, ...]:
        """`reads`, cached, since a recording asks at every node."""
        positions = self._kept.get(active)
        if positions is None:
            positions = self._kept[active] = tuple(self.reads(active)) if any(active) else ()
        return positions

    @cached_property
    def _kept(self) -> dict[Mask, tuple[int, ...]]:
        return {}

    def jvp(self, ts: Tangents, y: Any, xs: Sequence[Var]) -> Any:
        """The tangent of the output `y`. At least one of `ts` is not None."""
        raise NotImplementedError

    def expanded(self, *xs: Var) -> Any:
        """The output, written with other operations."""
        raise NotImplementedError

    def transposed(self, g: Any, xs: Sequence[Var], linear: Mask) -> Tangents:
        """The cotangents of the operands in which it is `linear`, from that of the output."""
        raise NotImplementedError

    def accumulated(
        self, sums: Tangents, g: Any, xs: Sequence[Var], linear: Mask
    ) -> Tangents | None:
        """`sums` plus `transposed`, or None if it has no faster way than adding the two."""
        return None

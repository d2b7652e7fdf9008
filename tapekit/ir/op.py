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
    """Instances are immutable, and many nodes may share one.

    - `apply` works on values. It never writes into them, unless it is `in_place`, and it may return
      them, or views of them. A derivative may have one batch axis in front of its value's shape.
    - `jvp` and `transposed` work on variables, and add operations to a function in the making.
      None is zero.
    - Complex numbers are pairs of reals, paired by `Re(sum(g * t))`. So a transpose does not
      conjugate. Where real and complex values meet, the transforms convert the results.
    """

    name: str
    differentiable = True
    is_multiple = False
    """It gives a list of outputs, and its rules take and give lists. No recorded one does."""
    arity: int | None = None
    """How many operands `apply` gets, if not all. The others are there for their tangents."""
    in_place = False
    """It writes into its first operand: the caller hands over an array that nothing else sees."""
    has_effect = False
    """It has to run, whether or not its outputs are read."""
    is_composite = False
    """Its JVP is that of `expanded`."""
    converts = False
    """Its rules give each derivative the type of its value, where real and complex ones meet."""
    accumulates = False
    """It has the rule `accumulated`."""
    splits = False
    """At a tie, its slope is the mean of those of the sides."""
    is_light = False
    """It holds no data and nothing of a user's, so a cache may keep it after its tape has gone."""
    shares_work = False
    """The JVP of its derivative can reuse its own tangents, unless a call comes between them."""
    is_guard = False
    guesses: Container[int] = ()
    """The operands that lose no derivative as constants, as a first guess does not."""
    can_fail = True
    """Whether it may raise at one point and not at another, as a factorisation does."""
    repeatable = True
    """False if the output also depends on earlier runs."""
    is_derivative = False
    """Whether it is a derivative of the recording that the maker of its first operand runs."""
    inner_sizes = 0, 0
    """Of a loop inside it: the entries of its largest value, and of all that its turns save."""
    inner: Any = None
    """The `Graph` of a recording that the operation runs inside itself, for pictures."""

    @abstractmethod
    def apply(self, *xs: Value) -> Value:
        """The output."""

    @property
    def run(self) -> Callable[..., Value]:
        """`apply`, or a quicker way to its result."""
        return self.apply

    def overwriting(self, position: int) -> Callable[..., Value] | None:
        """`apply`, with the result in the memory of one operand, which it is given first too."""
        return None

    def compiled(self, compile: Callable[[Any], Any]) -> Op:
        """The same, with what `compile` makes of each `Closure` that it runs inside itself."""
        return self

    def own_code(self) -> str | None:
        """If `compiled` gives it machine code of its own: what `summary()` says of that."""
        return None

    def narrowed(self, wanted: Mask) -> tuple[Op, Sequence[int] | None, Mask]:
        """If `is_multiple`: one that does less, the operands that it takes, and what it gives."""
        return self, None, (True,) * len(wanted)

    def reads(self, active: Mask) -> Iterable[int]:
        """The positions of the values that its first two derivatives read. A tape keeps those."""
        return ()

    def kept(self, active: Mask) -> tuple[int, ...]:
        """`reads`, remembered: a recording asks at every node."""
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
        """`transposed`, added to the cotangents so far, if it has a better way than a sum."""
        return None

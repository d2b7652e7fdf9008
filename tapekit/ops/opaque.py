"""Operations whose derivatives are algorithms of their own, and no formulas in other operations."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from tapekit.errors import MissingRuleError
from tapekit.ir.builder import Tangents, Var
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Shape, Value, Values
from tapekit.ops.base import Matrix, total
from tapekit.ops.tensors import Site


class Opaque(Op):
    """Its rules work on plain arrays. `tensors` makes operations of them, to any order.

    Each gets the output `y` and the operands `xs`, but may look only at those that it `reads`. None
    is zero. Tangents may have a batch axis, and so may `g` in `cotangent`, and `h`. A result is
    read only for the `active` operands.
    """

    has_expansion = False
    """Whether `expanded` gives the orders that its own rules do not."""
    fuses = True
    """Whether `second_order` costs less with `h` than a `cotangent` besides."""
    stack: Shape | None = None
    """As in `Derived`."""

    @abstractmethod
    def tangent(self, ts: Values, y: Value, xs: Values) -> Value:
        """That of the output. At least one of `ts` is not None."""

    @abstractmethod
    def cotangent(self, g: Value, y: Value, xs: Values, active: Mask) -> Values:
        """Those of the operands, from that of the output."""

    @abstractmethod
    def second_order(
        self, g: Value, ts: Values, h: Value, ty: Value, y: Value, xs: Values, active: Mask
    ) -> Values:
        """The derivative of `cotangent(g)` along `ts`, plus `cotangent(h)`.

        `ty` is `tangent(ts)` if that is at hand, and else None.
        """

    def higher_order(
        self, g: Value, directions: Sequence[Values], y: Value, xs: Values, active: Mask
    ) -> Value:
        """The derivative of `cotangent(g)` along each direction, or of the output if `g` is None.

        It is asked only for what the other rules do not give, and without batch axes.
        """
        order = len(directions) + (g is not None)
        raise MissingRuleError(
            f"{self.name!r} has rules for first and second derivatives, and this one is of order "
            f"{order}. Write that part as taped code, which has every order."
        )

    def jacobian(
        self, position: int, g: Value, output: int | None, y: Value, xs: Values
    ) -> Matrix | None:
        """The derivative by one operand, as in `Derived.matrix`.

        It is that of the output, or with `g` that of the cotangent of the operand `output`.
        """
        return None

    def jvp(self, ts: Tangents, y: Var, xs: Sequence[Var]) -> Var | None:
        return Site(self, y, xs).tangent(ts)


def plus_cotangent(
    op: Opaque, bends: Values, h: Value, y: Value, xs: Values, active: Mask
) -> Values:
    """For a `second_order` that has no better way to add `cotangent(h)`."""
    return bends if h is None else list(map(total, zip(bends, op.cotangent(h, y, xs, active))))

"""A loop as an operation. Its body is transformed and compiled once, whatever its length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tapekit.ir.calls import Call
from tapekit.ir.function import Function, memoised
from tapekit.ir.op import Op
from tapekit.ir.pruning import pruned
from tapekit.ir.types import Mask, Spec, Value, Values, make_spec

T = TypeVar("T")


class Stacking:
    """Takes apart and puts together a value that has a row for each iteration.

    This one is for arrays, which may have a batch axis in front. `spec` describes one row.
    """

    def rows(self, whole: Value, spec: Spec, length: int) -> Sequence[Value]:
        rows: Sequence[Value] = whole.swapaxes(0, 1) if whole.ndim > len(spec.shape) + 1 else whole
        return rows

    def stacked(self, rows: Values, spec: Spec) -> Value:
        whole = np.array(rows)
        return whole.swapaxes(0, 1) if whole.ndim > len(spec.shape) + 1 else whole

    def zeros(self, spec: Spec, like: Value, like_spec: Spec) -> Value:
        """A zero derivative, with the batch axis that `like` has."""
        batch = like.shape[: like.ndim - len(like_spec.shape)]
        return np.zeros(batch + spec.shape, spec.dtype)[()]


class Operands(NamedTuple, Generic[T]):
    fixed: Sequence[T]
    """The same in every iteration."""
    carries: Sequence[T]
    xs: Sequence[T]


class Bound(NamedTuple):
    """A memory bound for a scan, which then keeps only this many `snapshots` of its carries.

    From those it computes the saved rows again, for this many `turns` at a time.
    """

    snapshots: int
    turns: int


@dataclass(eq=False, repr=False)
class Scan(Op):
    """Runs `body` `length` times. Back ends run it, and `ad/scans.py` has its rules.

    The body takes the `fixed` operands, the `carries` and a row of each further operand, and
    captures nothing. It gives the next carries, and a row of each further output.
    """

    body: Function
    fixed: int
    carries: int
    length: int
    reverse: bool
    saved: Mask
    """The outputs that only other scans read. They may be any sequences of rows."""
    bound: Bound | None = None
    is_derived: bool = False
    inner: Any = None
    stacking: Stacking = Stacking()  # noqa: RUF009

    name = "scan"
    is_multiple = True

    def __post_init__(self) -> None:
        self.has_effect = any(node.op.has_effect for node in self.body.nodes)

    def apply(self, *xs: Value) -> Value:
        raise NotImplementedError

    def parted(self, operands: Sequence[T]) -> Operands[T]:
        end = self.fixed + self.carries
        return Operands(operands[: self.fixed], operands[self.fixed : end], operands[end:])

    @cached_property
    def slots(self) -> Operands[int]:
        """The body's inputs."""
        return self.parted(self.body.inputs)

    def row(self, slot: int) -> Spec:
        spec = self.body.specs[slot]
        assert spec is not None
        return spec

    def whole(self, slot: int) -> Spec:
        """The spec of all rows of one of the body's values."""
        row = self.row(slot)
        return make_spec((self.length, *row.shape), row.dtype)

    @cached_property
    def specs(self) -> list[Spec]:
        """The specs of the outputs."""
        ends = self.body.outputs
        return [*map(self.row, ends[: self.carries]), *map(self.whole, ends[self.carries :])]

    @cached_property
    def fuses(self) -> bool:
        """As in `Call`."""
        ops = (node.op for node in self.body.nodes)
        return self.is_derived and all(op.fuses for op in ops if isinstance(op, Call | Scan))

    @cached_property
    def is_bounded(self) -> bool:
        """Whether it has a bound, or a scan in it has."""
        ops = (node.op for node in self.body.nodes)
        return bool(self.bound) or any(isinstance(op, Scan) and op.is_bounded for op in ops)

    def saving(self, slots: Sequence[int]) -> Scan:
        """This scan, with the rows of these slots of the body as further outputs."""
        body = self.body.replace(outputs=[*self.body.outputs, *slots])
        return replace(self, body=body, saved=self.saved + (True,) * len(slots))

    def with_carries(self, wanted: Mask, read: Iterable[int]) -> Mask:
        """The mask `wanted`, with the carries added whose slots the body has to `read`."""
        slots = set(read)
        carries = [on or slot in slots for on, slot in zip(wanted, self.slots.carries)]
        return (*carries, *wanted[self.carries :])

    @memoised
    def _narrowed(self, wanted: Mask) -> tuple[Scan, list[int], Mask]:
        body = pruned(self.body.replace(inputs=(), outputs=compress(self.body.outputs, wanted)))
        if (more := self.with_carries(wanted, body.captured)) != wanted:
            return self._narrowed(more)
        read = {*body.captured, *compress(self.slots.carries, wanted)}
        is_taken = [slot in read for slot in self.body.inputs]
        fixed, carries, _ = map(sum, self.parted(is_taken))
        op = replace(
            self,
            body=body.replace(inputs=compress(self.body.inputs, is_taken)),
            fixed=fixed,
            carries=carries,
            saved=tuple(compress(self.saved, wanted)),
        )
        return op, list(compress(range(len(is_taken)), is_taken)), wanted

    def narrowed(self, wanted: Mask) -> tuple[Scan, list[int], Mask]:
        return self._narrowed(wanted)


@dataclass(eq=False, repr=False)
class ZerosLike(Op):
    """A zero derivative for a carry, of the same form as its operand: batched, marked or sparse."""

    spec: Spec
    like_spec: Spec
    stacking: Stacking = Stacking()  # noqa: RUF009

    name = "derivative"
    differentiable = False

    def apply(self, *xs: Value) -> Value:
        (like,), spec = xs, self.like_spec
        while isinstance(like, Sequence) and not isinstance(like, tuple):  # Saved rows.
            like, spec = like[0], make_spec(spec.shape[1:], spec.dtype)
        return self.stacking.zeros(self.spec, like, spec)

    def transposed(self, g: Any, xs: Any, linear: Mask) -> list[None]:
        return [None]


def restacked(op: Scan | ZerosLike, stacking: Stacking, change: Any) -> Op:
    """`op` for derivatives that are no arrays. `change` adapts a scan's body to those."""
    if isinstance(op, ZerosLike):
        return replace(op, stacking=stacking)
    return replace(op, body=change(op.body), stacking=stacking)

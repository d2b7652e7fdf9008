"""The array IR: whole-array expressions without side effects. Equal terms are one object."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from math import frexp, prod
from typing import Any, NamedTuple

import numpy as np

from tapekit.backends.native.windows import Axis, Window, broadcasting, keeping, squeezing
from tapekit.backends.native.windows import window as window_of
from tapekit.ir.types import Shape

_LARGEST_EXPONENT = 16
"""Up to here, a fixed power is made of products and a root, or else of `exp` and `log`."""

_MOST = 0.6
"""An update of this share of an array is cheaper as a selection than as a second loop."""

_LONG_SUM, _LONG_ROW, _FEW_TERMS = 4096, 16, 4

NEUTRAL = {None: 0.0, "maximum": -np.inf, "minimum": np.inf}


class TermKind(Enum):
    INPUT = auto()
    FILL = auto()
    """The number `data` everywhere. With None, entries that will all be overwritten."""
    POSITION = auto()
    """Each entry's own flat position."""
    APPLY = auto()
    """The function named `data`, of operands of the term's own shape."""
    READ = auto()
    """An operand through `window`, or at flat positions (a second operand), or else reshaped."""
    SELECT = auto()
    """An update of a box, written as a choice for each entry, so that it fuses with its readers."""
    PATCH = auto()
    """An update in the base's own memory: through `window`, or at positions (a third operand)."""
    CALL = auto()
    """The `Procedure` in `data`, of whole operands. Nothing fuses with it."""


class Procedure(NamedTuple):
    """The source of a kernel, whose buffers are the operands and then the result."""

    source: str
    work: int
    extent: int = 0
    """The turns of its loop from `first` to `last`, if it has one that threads can share."""


@dataclass(eq=False, slots=True)
class Term:
    """A node of the IR. `kind` says what its operands, `data` and `window` mean.

    The operands of an update are its base and its source, which it `adds` or assigns. If the `data`
    of a patch names a function, that combines the entries in place of a sum.
    """

    serial: int
    kind: TermKind
    shape: Shape
    operands: tuple[Term, ...]
    data: Any
    window: Window | None
    adds: bool

    @property
    def size(self) -> int:
        return prod(self.shape)

    def is_fill(self, value: float) -> bool:
        return self.kind is TermKind.FILL and self.data == value


Planes = tuple[Term, ...]
"""A real value, or the real and the imaginary part of a complex one."""


def ancestors(terms: Iterable[Term], stop: Container[Term] = ()) -> list[Term]:
    """`terms` and all that they need, without looking behind `stop`. Operands come first."""
    found, todo = set(), list(terms)
    while todo:
        term = todo.pop()
        if term not in found:
            found.add(term)
            if term not in stop:
                todo.extend(term.operands)
    return sorted(found, key=lambda term: term.serial)


class Terms:
    """Makes terms, and simplifies them where that leaves the result as it is."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}

    def __len__(self) -> int:
        return len(self._known)

    def _make(
        self,
        kind: TermKind,
        shape: Shape,
        operands: tuple[Term, ...] = (),
        data: Any = None,
        window: Window | None = None,
        adds: bool = False,
    ) -> Term:
        key = kind, shape, operands, repr(data), window, adds
        if key not in self._known:
            self._known[key] = Term(len(self), kind, shape, operands, data, window, adds)
        return self._known[key]

    def input(self, shape: Shape) -> Term:
        return self._make(TermKind.INPUT, shape, data=len(self))

    def fill(self, shape: Shape, value: float | None) -> Term:
        return self._make(TermKind.FILL, shape, data=None if value is None else float(value))

    def positions(self, shape: Shape) -> Term:
        return self._make(TermKind.POSITION, shape)

    def apply(self, name: str, *operands: Term) -> Term:
        shape, first, last = operands[0].shape, operands[0], operands[-1]
        if all(operand.kind is TermKind.FILL for operand in operands) and hasattr(np, name):
            with np.errstate(all="ignore"):
                return self.fill(shape, getattr(np, name)(*[operand.data for operand in operands]))
        if name == "multiply" and (first.is_fill(1) or last.is_fill(1)):
            return last if first.is_fill(1) else first
        if name == "divide" and last.kind is TermKind.FILL and is_binary(last.data):
            return self.apply("multiply", first, self.fill(shape, 1 / last.data))
        if name == "where" and first.kind is TermKind.FILL:
            return operands[1] if first.data else last
        if name == "power" and last.kind is TermKind.FILL and abs(last.data) <= _LARGEST_EXPONENT:
            return self._power(first, last.data)
        # Arithmetic on broadcast scalars is done once.
        varying = [operand for operand in operands if operand.kind is not TermKind.FILL]
        if shape and varying and all(map(_is_broadcast_scalar, varying)):
            scalars = [x.operands[0] if x.operands else self.fill((), x.data) for x in operands]
            return self.broadcast(self.apply(name, *scalars), shape)
        return self._make(TermKind.APPLY, shape, operands, name)

    def _power(self, x: Term, exponent: float) -> Term:
        if 2 * exponent % 1:
            logarithm = self.apply("log", x)
            return self.apply(
                "exp", self.apply("multiply", logarithm, self.fill(x.shape, exponent))
            )
        if exponent < 0:
            return self.apply("divide", self.fill(x.shape, 1), self._power(x, -exponent))
        if exponent < 1:
            return self.apply("sqrt", x) if exponent else self.fill(x.shape, 1)
        if exponent % 2:
            return self.apply("multiply", self._power(x, exponent - 1), x)
        root = self._power(x, exponent / 2)
        return self.apply("multiply", root, root)

    def add(self, a: Term | None, b: Term) -> Term:
        return b if a is None else self.apply("add", a, b)

    def read(self, x: Term, window: Window) -> Term:
        if window.is_identity:
            return x
        if x.kind is TermKind.FILL:
            return self.fill(window.part, x.data)
        if _is_broadcast_scalar(x):
            return self.broadcast(x.operands[0], window.part)
        if x.kind in (TermKind.SELECT, TermKind.PATCH) and x.window == window and not x.adds:
            return x.operands[1]
        return self._make(TermKind.READ, window.part, (x,), window=window)

    def broadcast(self, x: Term, shape: Shape) -> Term:
        return self.read(x, broadcasting(x.shape, shape))

    def reshape(self, x: Term, shape: Shape) -> Term:
        if (window := squeezing(x.shape, shape)) is not None:
            return self.read(x, window)
        if x.kind is TermKind.FILL:
            return self.fill(shape, x.data)
        if x.kind is TermKind.READ and x.window is None and len(x.operands) == 1:
            return self.reshape(x.operands[0], shape)
        return self._make(TermKind.READ, shape, (x,))

    def call(self, procedure: Procedure, shape: Shape, *operands: Term) -> Term:
        return self._make(TermKind.CALL, shape, operands, procedure)

    def take(self, x: Term, positions: Term) -> Term:
        return self._make(TermKind.READ, positions.shape, (x, positions))

    def scatter(
        self, base: Term, source: Term, positions: Term, adds: bool, extreme: str | None = None
    ) -> Term:
        return self._make(
            TermKind.PATCH, base.shape, (base, source, positions), extreme, None, adds
        )

    def update(
        self, base: Term, source: Term, window: Window, adds: bool, selects: bool | None = None
    ) -> Term:
        """`base`, with `source` assigned or added to a part. Adding may also sum entries up."""
        if (inverse := window.inverse()) is not None:
            whole = self.read(source, inverse)
            return self.add(base, whole) if adds and not base.is_fill(0) else whole
        if not window.is_injective:
            return self.reduce(base, source, window)
        if (
            base.kind in (TermKind.SELECT, TermKind.PATCH)
            and base.window == window
            and not base.data
        ):
            # `x[part] += y` and its adjoint come to this.
            earlier, part = base.operands
            if adds:
                source = self.add(None if part.is_fill(0) else part, source)
            return self.update(earlier, source, window, adds and base.adds, selects)
        if (
            not adds
            and source.kind is TermKind.READ
            and (*source.operands, source.window) == (base, window)
        ):
            return base
        if selects is None:
            selects = selection_suits(window)
        kind = TermKind.SELECT if selects else TermKind.PATCH
        adds = adds and not base.is_fill(0)
        return self._make(kind, base.shape, (base, source), window=window, adds=adds)

    def reduce(self, base: Term, source: Term, window: Window, extreme: str | None = None) -> Term:
        """Adds entries up, or takes their `maximum` or `minimum`."""
        kept = {axis.source for axis in window.axes}
        part = tuple(n if k in kept else 1 for k, n in enumerate(source.shape))
        if not extreme and _LONG_ROW <= prod(part) < source.size <= _FEW_TERMS * prod(part):
            # The components of vectors: written out, their sum fuses with its neighbours.
            total = None
            for at in np.ndindex(*[n // m for n, m in zip(source.shape, part)]):
                one = window_of(source.shape, part, map(Axis, range(len(part)), at))
                total = self.add(total, self.read(source, one))
            assert total is not None
            return self.update(base, total, window._replace(part=part), True)
        rows, *rest = source.shape or (1,)
        if base.size == 1 and rows > 1 and prod(rest) >= _LONG_ROW and source.size >= _LONG_SUM:
            # Row by row: threads can share that, and their number does not change the result.
            start = self.fill((rows,), NEUTRAL[extreme])
            source = self.reduce(start, source, keeping((rows,), source.shape, [0]), extreme)
            window = window._replace(part=(rows,))
        return self._make(TermKind.PATCH, base.shape, (base, source), extreme, window, True)


def is_binary(number: float) -> bool:
    """Whether it is a power of two, whose inverse is exact."""
    return abs(frexp(number)[0]) == 0.5 and 1e-300 < abs(number) < 1e300


def selection_suits(window: Window) -> bool:
    """Whether an update covers so much of its array that a `SELECT` is cheaper than a `PATCH`."""
    return window.is_box and window.share >= _MOST


def _is_broadcast_scalar(term: Term) -> bool:
    return term.kind is TermKind.READ and term.window is not None and not term.window.array

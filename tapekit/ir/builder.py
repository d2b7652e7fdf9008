"""Makes a function, node by node."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tapekit.ir.function import ZERO, Function, Location, Node
from tapekit.ir.op import Op
from tapekit.ir.packed import packed
from tapekit.ir.types import Shape, Spec, Specs, Value, is_complex, make_spec

T = TypeVar("T")

_MANY = 200
_new = tuple.__new__


class Var:
    """A value of the function that a `Builder` is making."""

    __slots__ = ("builder", "negates", "slot")

    def __init__(self, builder: Builder, slot: int, negates: Var | None = None) -> None:
        self.builder, self.slot = builder, slot
        self.negates = negates
        """The value that this is the negative of, if any. A sum then subtracts that one."""

    @property
    def spec(self) -> Spec:
        """Its shape and type. A foreign value has None, which only foreign blocks meet."""
        return self.builder.specs[self.slot]  # type: ignore[return-value]

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype


Tangents: TypeAlias = Sequence[Var | None]
"""Tangents or cotangents. None is zero."""


class _MoreSpecs(dict[int, Spec | None]):
    """The specs of new slots, on top of an older function's, which are too many to copy."""

    def __init__(self, older: Specs, start: int) -> None:
        self.older, self.start = older, start

    def __missing__(self, slot: int) -> Spec | None:
        spec = self[slot] = self.older[slot]
        return spec


class _PackedSpecs:
    """`_MoreSpecs` in a byte or two for each slot."""

    def __init__(self, specs: _MoreSpecs, size: int) -> None:
        layers = [specs]
        while isinstance(older := layers[-1].older, _MoreSpecs):
            layers.append(older)
        self._older, self._start = older, layers[-1].start
        each, stop = list[Spec | None](), size
        for layer in layers:
            each[:0], stop = map(layer.get, range(layer.start, stop)), layer.start
        self._table = list({id(spec): spec for spec in each}.values())
        numbers = {id(spec): number for number, spec in enumerate(self._table)}
        codes = [*map(numbers.__getitem__, map(id, each))]
        self._codes = np.array(codes, np.min_scalar_type(len(numbers))).data

    def __getitem__(self, slot: int) -> Spec | None:
        return (
            self._older[slot]
            if slot < self._start
            else self._table[self._codes[slot - self._start]]
        )


def for_keeping(function: Function) -> Function:
    """`function` in a compact form, for a long one that is kept."""
    specs = function.specs
    if isinstance(specs, _MoreSpecs) and len(specs) > _MANY:
        function = function.replace()
        function.outputs = packed(function.outputs)
        function.specs = _PackedSpecs(specs, function.size)
    return function


class Builder:
    """Collects the nodes of a new function.

    The slots of `base` keep their numbers, and the new function captures those that it reads.
    """

    def __init__(self, base: Function | None = None) -> None:
        self.specs: dict[int, Spec | None] = (
            {} if base is None else _MoreSpecs(base.specs, base.size)
        )
        self.size = 0 if base is None else base.size
        self.constants: dict[int, Value] = {} if base is None else dict(base.constants)
        self.has_complex = base is not None and base.has_complex
        self.nodes: list[Node] = []
        self.inputs: list[int] = []
        self.origin: Location = None
        """The origin that new nodes get."""
        self.known: dict[Hashable, Any] = {}
        """A cache for rules that would otherwise add the same nodes twice."""

    def slot(self, spec: Spec | None) -> int:
        self.specs[self.size] = spec
        self.size += 1
        return self.size - 1

    def input(self, spec: Spec | None) -> Var:
        self.has_complex |= is_complex(spec)
        self.inputs.append(self.slot(spec))
        return Var(self, self.inputs[-1])

    def constant(self, value: Value) -> Var:
        value = np.asarray(value)[()]
        slot = self.slot(make_spec(value.shape, value.dtype))
        self.constants[slot] = value
        return Var(self, slot)

    def add(self, op: Op, spec: Spec | None, operands: Iterable[Var]) -> Var:
        slot = self.size
        self.specs[slot], self.size = spec, slot + 1
        self.nodes.append(_new(Node, (op, tuple([x.slot for x in operands]), (slot,), self.origin)))
        return Var(self, slot)

    def add_multiple(
        self, op: Op, specs: Iterable[Spec | None], operands: Iterable[Var]
    ) -> list[Var]:
        slots = tuple(map(self.slot, specs))
        self.nodes.append(_new(Node, (op, tuple([x.slot for x in operands]), slots, self.origin)))
        return [Var(self, slot) for slot in slots]

    def inline(self, function: Function, arguments: Sequence[Var]) -> list[Var | None]:
        """Copy the nodes of `function`, applied to `arguments`, and return its outputs."""
        self.has_complex |= function.has_complex
        known = dict(zip(function.arguments, arguments, strict=True))
        known.update({slot: self.constant(value) for slot, value in function.constants.items()})
        for op, inputs, outputs, _ in function.nodes:
            specs = [function.specs[slot] for slot in outputs]
            known.update(zip(outputs, self.add_multiple(op, specs, [known[s] for s in inputs])))
        return [None if slot == ZERO else known[slot] for slot in function.outputs]

    def finish(self, outputs: Iterable[Var | None]) -> Function:
        slots = [ZERO if output is None else output.slot for output in outputs]
        return Function(
            self.nodes, self.inputs, slots, self.specs, self.size, self.constants, self.has_complex
        )

    def finish_as(self, function: Function) -> Function:
        """The new nodes, between the inputs and the outputs of `function`."""
        return self.finish(()).replace(inputs=function.inputs, outputs=function.outputs)


def emit(op: Op, spec: Spec | None, *operands: Var) -> Var:
    """Add a node to the function that the operands belong to, and return its output."""
    return operands[0].builder.add(op, spec, operands)


def traced(write: Callable[..., Iterable[Var | None]], specs: Iterable[Spec | None]) -> Function:
    """The function that `write` builds when it is called on inputs with these specs."""
    builder = Builder()
    return builder.finish(write(*map(builder.input, specs)))


def present(ts: Iterable[T | None]) -> list[T]:
    return [t for t in ts if t is not None]


def mask_of(ts: Iterable[object]) -> tuple[bool, ...]:
    return tuple([t is not None for t in ts])


def spread(values: Iterable[Any], mask: Iterable[bool]) -> list[Any]:
    """`values` at the places that `mask` marks, and None at the others."""
    given = iter(values)
    return [next(given) if is_marked else None for is_marked in mask]

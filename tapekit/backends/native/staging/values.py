"""Stand-ins for numbers and arrays. What is done with them becomes lines of a kernel's source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tapekit.backends.native.codegen.printing import OPERATORS, literal
from tapekit.backends.native.functions import FUNCTIONS, INDEX, MASK, REAL
from tapekit.ir.types import Shape

Index = Sequence[Any]

_UNROLLED = 4
"""The longest sum in a product of matrices that is written out."""
_CONVERSIONS = {
    (INDEX, REAL): "from_index({})",
    (MASK, REAL): "as_real({})",
    (REAL, INDEX): "as_index({})",
    (REAL, MASK): "{} != 0.0",
}
_ON_INDICES = {"maximum": "larger({}, {})", "minimum": "smaller({}, {})"} | {
    name: text for name, text in OPERATORS.items() if name != "divide"
}
_SYNONYMS = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}


class Source:
    """The lines so far. Buffer 0 is for intermediate results, and `scratch` is its size."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.scratch = 1
        self._depth = self._names = 1

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head)
        self._depth, count = self._depth + 1, len(self.lines)
        yield
        if len(self.lines) == count:
            self.line("0")
        self._depth -= 1

    @contextmanager
    def loop(self, *limits: Any) -> Iterator[Any]:
        if len(limits) == 1 and type(limits[0]) is int and limits[0] == 1:
            yield 0
            return
        counter = Number(self, self.name(), INDEX)
        with self.block(f"for {counter.name} in range({', '.join(map(text_of, limits))}):"):
            yield counter

    def number(self, text: str, kind: str) -> Number:
        number = Number(self, self.name(), kind)
        self.line(f"{number.name} = {text}")
        return number

    def empty(self, shape: Shape) -> View:
        self.scratch += prod(shape)
        return View(self, 0, self.scratch - prod(shape), shape)

    def apply(self, name: str, *xs: Any) -> Any:
        """One of NumPy's functions, on numbers."""
        if not any(isinstance(x, Number) for x in xs):
            return getattr(np, name)(*xs).item()
        exponent = xs[1] if name == "power" and not isinstance(xs[1], Number) else -1
        if exponent >= 0 and exponent % 1 == 0:
            return reduce(partial(self.apply, "multiply"), [xs[0]] * int(exponent), 1.0)
        if exponent == 0.5:
            return self.apply("sqrt", xs[0])
        if name == "multiply" and not isinstance(xs[0], Number) and xs[0] == 0:
            return xs[0]  # An entry that a table lacks.
        name = _SYNONYMS.get(name, name)
        kinds, result, _ = FUNCTIONS[name]
        if name in _ON_INDICES and {*map(kind_of, xs)} == {INDEX}:
            kind = MASK if result == MASK else INDEX
            return self.number(_ON_INDICES[name].format(*map(text_of, xs)), kind)
        texts = list(map(text_of, xs, kinds))
        call = f"{name}({', '.join(texts)})"
        return self.number(OPERATORS[name].format(*texts) if name in OPERATORS else call, result)


def kind_of(x: Any) -> str:
    if isinstance(x, Number):
        return x.kind
    return MASK if isinstance(x, bool | np.bool_) else REAL if isinstance(x, float) else INDEX


def text_of(x: Any, kind: str | None = None) -> str:
    kind = kind or kind_of(x)
    if isinstance(x, Number):
        return x.name if x.kind == kind else f"({_CONVERSIONS[x.kind, kind].format(x.name)})"
    if kind == MASK:
        return "(0 == 0)" if x else "(0 != 0)"
    return f"({int(x)})" if kind == INDEX else literal(x)


class Staged(NDArrayOperatorsMixin):
    source: Source

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *xs: Any, out: Any = ()) -> Any:
        if ufunc is np.matmul:
            result = _product(*[lifted(self.source, x) for x in xs])
        else:
            result = _entrywise(self.source, ufunc.__name__, xs)
        for target in out:
            target[()] = result
        return result

    def __array_function__(self, function: Any, types: Any, xs: Any, options: Any) -> Any:
        return _entrywise(self.source, function.__name__, xs)

    def __bool__(self) -> bool:
        raise TypeError("Its value is not known until the kernel runs.")


class Number(Staged):
    def __init__(self, source: Source, name: str, kind: str) -> None:
        self.source, self.name, self.kind = source, name, kind


class Lazy(Staged):
    """An array whose entries are computed where they are read. If it `is_table`, it holds
    constants, so the indices of its leading axes must be known."""

    def __init__(
        self, source: Source, shape: Shape, at: Callable[[Index], Any], is_table: bool = False
    ) -> None:
        self.source, self.shape, self.at, self.is_table = source, shape, at, is_table

    def broadcast_at(self, index: Index) -> Any:
        own = index[len(index) - len(self.shape) :]
        return self.at([0 if length == 1 else i for i, length in zip(own, self.shape)])

    def indices(self, shape: Shape) -> Iterator[Index]:
        """Opens the loops over `shape`, and gives what to do inside them."""
        known = shape[:-1] if self.is_table else ()
        with ExitStack() as loops:
            counters = [loops.enter_context(self.source.loop(n)) for n in shape[len(known) :]]
            yield from ([*first, *counters] for first in np.ndindex(known))

    def __getitem__(self, key: Any) -> Any:
        return self.copy()[key]

    def copy(self) -> View:
        view = self.source.empty(self.shape)
        view[()] = self
        return view

    def sum(self) -> Number:
        return self._reduced("store_add", 0.0)

    def max(self) -> Number:
        return self._reduced("store_maximum", -np.inf)

    def _reduced(self, store: str, neutral: float) -> Number:
        total = self.source.empty(())
        total[()] = neutral
        for index in self.indices(self.shape):
            total.write(store, (), self.at(index))
        result: Number = total[()]
        return result


class View(Lazy):
    """A part of a buffer."""

    def __init__(
        self, source: Source, buffer: int, offset: Any, shape: Shape, strides: Shape | None = None
    ) -> None:
        super().__init__(source, shape, self._read)
        self.buffer, self.offset = buffer, offset
        self.strides = _in_order(shape) if strides is None else strides

    def _place(self, index: Index) -> str:
        terms = [f"{stride} * {text_of(i)}" for i, stride in zip(index, self.strides)]
        return " + ".join([text_of(self.offset), *terms])

    def _read(self, index: Index) -> Number:
        return self.source.number(f"load(a{self.buffer}, {self._place(index)})", REAL)

    def write(self, store: str, index: Index, x: Any) -> None:
        self.source.line(f"{store}(a{self.buffer}, {self._place(index)}, {text_of(x, REAL)})")

    def _part(self, key: Any) -> View:
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (len(self.shape) - len(key))
        offset, shape, strides = self.offset, [], []
        for entry, length, stride in zip(key, self.shape, self.strides):
            if isinstance(entry, slice):
                entries = range(length)[entry]
                entry = entries.start
                shape.append(len(entries))
                strides.append(stride * entries.step)
            offset = offset + entry * stride
        return View(self.source, self.buffer, offset, tuple(shape), tuple(strides))

    def __getitem__(self, key: Any) -> Any:
        part = self._part(key)
        return part if part.shape else part.at(())

    def __setitem__(self, key: Any, value: Any) -> None:
        part, x = self._part(key), lifted(self.source, value)
        for index in x.indices(part.shape) if prod(part.shape) else ():
            part.write("store", index, x.broadcast_at(index))

    @property
    def T(self) -> View:
        return View(self.source, self.buffer, self.offset, self.shape[::-1], self.strides[::-1])

    def reshape(self, *shape: int) -> View:
        assert self.strides == _in_order(self.shape)
        return View(self.source, self.buffer, self.offset, shape)


def _in_order(shape: Shape) -> Shape:
    return tuple([prod(shape[k + 1 :]) for k in range(len(shape))])


def lifted(source: Source, x: Any) -> Lazy:
    if isinstance(x, Lazy):
        return x
    if isinstance(x, np.ndarray):
        return Lazy(source, x.shape, lambda index: x[tuple(index)].item(), True)
    return Lazy(source, (), lambda index: x)


def _entrywise(source: Source, name: str, operands: Sequence[Any]) -> Any:
    xs = [lifted(source, x) for x in operands]

    def at(index: Index) -> Any:
        return source.apply(name, *[x.broadcast_at(index) for x in xs])

    shape = np.broadcast_shapes(*[x.shape for x in xs])
    return Lazy(source, shape, at, any(x.is_table for x in xs)) if shape else at(())


def _product(a: Lazy, b: Lazy) -> Any:
    """Of vectors and matrices. Zeros in a table leave their terms out."""
    source, shape, rows = a.source, a.shape[:-1] + b.shape[1:], len(a.shape) - 1
    if not shape:
        return (a * b).sum()

    def term(index: Index, k: Any) -> Any:
        weight = a.at([*index[:rows], k])
        is_absent = not isinstance(weight, Number) and weight == 0
        return None if is_absent else weight * b.at([k, *index[rows:]])

    def at(index: Index) -> Any:
        terms = [x for k in range(b.shape[0]) if (x := term(index, k)) is not None]
        return reduce(np.add, terms) if terms else 0.0

    if a.is_table or b.shape[0] <= _UNROLLED:
        return Lazy(source, shape, at, a.is_table and rows > 0)
    total = source.empty(shape)
    total[()] = 0.0
    for *index, k in total.indices((*shape, b.shape[0])):
        total.write("store_add", index, term(index, k))
    return total

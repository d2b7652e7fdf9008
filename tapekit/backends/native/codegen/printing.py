"""Generates the source of a kernel, in a small subset of Python. No text of a user's gets in."""

from __future__ import annotations

from collections.abc import Iterable
from math import isfinite
from typing import NamedTuple, cast

from tapekit.backends.native.loops.nests import Nest, Piece, scalars_of, streams, suits_lanes
from tapekit.backends.native.loops.routines import Kernel, ProcedureCall
from tapekit.backends.native.loops.scalars import Scalar

OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "logical_and": "{} & {}",
    "logical_or": "{} | {}",
    "logical_xor": "{} ^ {}",
    "logical_not": "~{}",
    "as_mask": "{} != 0.0",
}
_WORTH_PREFETCHING = 2**12
"""Entries of a loop. The arrays of a smaller one are likely to be in the cache."""


def literal(number: float) -> str:
    """A double in a kernel's source, where `INF` and `NAN` are names."""
    text = f"({float(number)!r})"
    return text if isfinite(number) else text.upper()


class KernelSource(NamedTuple):
    """The source of `kernel(table, first, last)`, and what its `table` has to hold.

    That is the addresses of the `buffers`, and then the values of the `parameters`. A loop that
    threads share runs from `first` up to `last`.
    """

    source: str
    buffers: list[int]
    parameters: list[int]


def source_of(kernel: Kernel | ProcedureCall) -> KernelSource:
    if isinstance(kernel, ProcedureCall):
        return KernelSource(kernel.procedure.source, kernel.buffers, [])
    printer = _Printer()
    for nest in kernel.nests:
        printer.nest(nest)
    buffers, parameters = list(printer.buffers), list(printer.parameters)
    head = [f"    a{k} = array(table, {k})" for k in range(len(buffers))]
    head += [f"    p{k} = table[{len(buffers) + k}]" for k in range(len(parameters))]
    lines = ["def kernel(table, first, last):", *head, *printer.lines, ""]
    return KernelSource("\n".join(lines), buffers, parameters)


class _Printer:
    """Numbers everything in order of appearance, so that equal kernels have equal sources."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.buffers: dict[int, str] = {}
        self.parameters: dict[int, str] = {}
        self._names: dict[Scalar, str] = {}
        self._is_large = False

    def nest(self, nest: Nest) -> None:
        scalars, self._is_large = nest.scalars(), nest.entries >= _WORTH_PREFETCHING
        self._define(1, (scalar for scalar in scalars if scalar.depth == 0))
        for depth, counter in enumerate(nest.outer, 1):
            limits = "first, last" if depth == nest.shared_depth else f"{counter.high + 1}"
            self._open(depth, counter, f"range({limits})")
            self._define(depth + 1, (scalar for scalar in scalars if scalar.depth == depth))
        depth = len(nest.outer) + 1
        narrow = [(a, b) for a, b in zip(nest.outer, nest.core) if a is not b]
        self._names.update({inner: self._names[whole] for whole, inner in narrow})
        shared, defined = depth == nest.shared_depth, set(scalars)
        for piece in nest.pieces:
            if piece.core is None:
                self._piece(piece, depth, depth, shared)
            else:
                tests = [f"inside({self._names[x]}, {x.low}, {x.high + 1})" for _, x in narrow]
                self._with_core(piece, " & ".join(tests) or "0 == 0", defined, depth, shared)

    def _with_core(
        self, piece: Piece, test: str, defined: set[Scalar], depth: int, shared: bool
    ) -> None:
        """Where `test` holds, the core does its span. The piece's own body does the rest."""
        core, end = cast(Piece, piece.core), f"e{len(self.lines)}"
        ((low, high),), is_whole = core.spans, core.spans == piece.spans
        if not is_whole:
            self._line(depth, f"{end} = {low}")
        self._line(depth, f"if {test}:")
        own = (x for x in scalars_of(core.writes) if x.depth < depth and x not in defined)
        self._define(depth + 1, own)
        self._piece(core, depth, depth + 1, shared)
        if is_whole:
            self._line(depth, "else:")
            self._piece(piece, depth, depth + 1, shared)
        else:
            self._line(depth + 1, f"{end} = {high}")
            self._piece(piece, depth, depth, shared, f"{low}, {end}")

    def _piece(self, piece: Piece, depth: int, indent: int, shared: bool, gap: str = "") -> None:
        """`gap` gives the start and the end of the turns that a core has done."""
        (start, stop), *others = piece.spans
        if shared and (others or piece.counter is None):
            self._line(indent, "if first == 0:")
            indent += 1
        if piece.counter is not None:
            if others:
                self._scattered(indent, piece.counter, piece)
            elif gap:
                self._open(indent, piece.counter, f"lanes_around({start}, {stop}, {gap})")
            elif suits_lanes(piece):
                turns = f"lanes({start}, {stop}{', first, last' * shared})"
                self._open(indent, piece.counter, turns)
            elif shared:
                turns = f"range(larger(first, {start}), smaller(last, {stop}))"
                self._open(indent, piece.counter, turns)
            else:
                self._open(indent, piece.counter, f"range({start}, {stop})")
            indent += 1
            self._define(indent, (x for x in scalars_of(piece.writes) if x.depth == depth))
            for buffer, offset in streams(piece).items() if self._is_large else ():
                self._line(indent, f"prefetch({self._buffer(buffer)}, {self._names[offset]})")
        for buffer, offset, value, combine in piece.writes:
            arguments = self._buffer(buffer), self._names[offset], self._names[value]
            self._line(indent, f"store{f'_{combine}' if combine else ''}({', '.join(arguments)})")

    def _scattered(self, indent: int, counter: Scalar, piece: Piece) -> None:
        """One loop over several spans, which jumps over the gaps between them."""
        turn = f"e{len(self.lines)}"
        self._line(indent, f"for {turn} in range({sum(b - a for a, b in piece.spans)}):")
        terms, passed, end = [turn], 0, 0
        for start, stop in piece.spans:
            if start > end:
                terms.append(f"{start - end} * ({turn} >= {passed})")
            passed, end = passed + stop - start, stop
        self._names[counter] = f"i{len(self.lines)}"
        self._line(indent + 1, f"{self._names[counter]} = {' + '.join(terms)}")

    def _open(self, indent: int, counter: Scalar, turns: str) -> None:
        self._names[counter] = f"i{len(self.lines)}"
        self._line(indent, f"for {self._names[counter]} in {turns}:")

    def _define(self, indent: int, scalars: Iterable[Scalar]) -> None:
        for scalar in scalars:
            if scalar.operation == "counter":
                continue
            text = self._expression(scalar)
            if scalar.operands:
                self._names[scalar] = f"v{len(self.lines)}"
                self._line(indent, f"{self._names[scalar]} = {text}")
            else:
                self._names[scalar] = text

    def _expression(self, scalar: Scalar) -> str:
        operation, data = scalar.operation, scalar.data
        operands = [self._names[operand] for operand in scalar.operands]
        if operation in OPERATORS:
            return OPERATORS[operation].format(*operands)
        if operation == "number":
            return literal(data)
        if operation == "parameter":
            return self.parameters.setdefault(data, f"p{len(self.parameters)}")
        if operation == "affine":
            terms = [name if k == 1 else f"{k} * {name}" for name, k in zip(operands, data)]
            return " + ".join([*terms, str(data[-1])] if data[-1] or not terms else terms)
        if operation == "load":
            operands.insert(0, self._buffer(data))
        elif data is not None:
            operands += map(str, data if isinstance(data, tuple) else [data])
        return f"{operation}({', '.join(operands)})"

    def _buffer(self, number: int) -> str:
        return self.buffers.setdefault(number, f"a{len(self.buffers)}")

    def _line(self, indent: int, text: str) -> None:
        self.lines.append("    " * indent + text)

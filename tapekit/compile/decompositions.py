"""What each operation is in terms of reads, updates and elementwise rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tapekit.backends.native.functions import FUNCTIONS, MASK
from tapekit.backends.native.primitives import CONJUGATION, CONVERSION, Part
from tapekit.backends.native.procedures import cumulative_sum
from tapekit.backends.native.symbols import can_trace
from tapekit.backends.native.terms import Term, Terms
from tapekit.backends.native.windows import Axis, Window, window
from tapekit.compile.body import Body, Decomposition, Starts
from tapekit.compile.complexes import PARTS, of_complex
from tapekit.compile.fourier import fourier, trigonometric
from tapekit.compile.integers import (
    MOST_TERMS,
    RANGINGS,
    any_of,
    divided,
    locating,
    of_integers,
)
from tapekit.compile.matrices import MATRICES
from tapekit.compile.products import PRODUCTS
from tapekit.compile.queries import NO_LOOP_FORM, extreme, query
from tapekit.compile.solves import is_solve, solving
from tapekit.ir.builder import Var
from tapekit.ir.op import Op
from tapekit.ir.types import Shape, Spec, is_complex
from tapekit.ops import discrete, extremes, indexing, moves
from tapekit.ops.cells import FromCells, ToCells
from tapekit.ops.elementwise import WHERE, Elementwise
from tapekit.ops.fourier import Fourier, Trigonometric
from tapekit.ops.linear import Flat
from tapekit.ops.multilinear import Bilinear
from tapekit.ops.rules import Rule
from tapekit.ops.sparse_entries import Assemble
from tapekit.ops.stencils import Extend, Widths
from tapekit.ops.sums import CumulativeSum, Sum

_LACKING = "kernels lack this function, or one in its derivatives"
_SUMMING = Sum, CumulativeSum, indexing.AddAt, *PRODUCTS
_OF_CELLS = ToCells, FromCells
_COMPARING = Elementwise, discrete.Guard
_MOST_OPERANDS, _WIDEST_MARGIN = 64, 8

_OF_MASKS = {name for name, function in FUNCTIONS.items() if function.result == MASK}.union(
    ("isfinite", "isinf", "isnan", "signbit", "where", "maximum", "minimum", "multiply"),
    ("bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
)
"""The rules that give a mask, and do so too if their operands are taken as reals."""


def decomposition_of(
    op: Op, operands: Sequence[Spec | None], output: Spec | None
) -> Decomposition | str:
    """How to compile an operation, or else why not."""
    translate = _DECOMPOSITIONS.get(Assemble if isinstance(op, Assemble) else type(op))
    specs = [spec for spec in (*operands, output) if spec is not None]
    if is_solve(op):
        return solving(op, specs)
    if translate is None or output is None or len(specs) <= len(operands):
        return NO_LOOP_FORM
    if len(operands) > _MOST_OPERANDS:
        return "it has very many operands"
    if any(not np.can_cast(spec.dtype, complex) for spec in specs) or (
        output.continuous and output.dtype.char not in "dD"
    ):
        return "its values are not doubles, integers or masks"
    if any(map(is_complex, specs)):
        return _with_complex(op, specs, translate)
    if not all(spec.size for spec in specs):
        return _with_empty(op, specs)
    if isinstance(op, discrete.Query | indexing.Locate):
        return translate(op, specs)
    if output.dtype == bool and _converts_to_mask(op, specs[:-1]):
        return "it converts to a mask"
    found, kinds = translate(op, specs), {spec.dtype.kind for spec in specs[:-1]}
    if isinstance(found, str) or output.dtype.kind == "f":
        return found
    if output.dtype == bool:
        compares = "f" not in kinds and kinds != {"b"} and isinstance(op, _COMPARING)
        return of_integers(found, specs, any_of) if compares else found
    if "f" in kinds:
        return "it converts to integers"
    if op.name in ("remainder", "floor_divide"):
        found = Decomposition(divided, (op.name,))
    if isinstance(op, Elementwise):
        return of_integers(found, specs, RANGINGS[op.name]) if op.name in RANGINGS else _LACKING
    if type(op) not in _SUMMING:
        return of_integers(found, specs, None if type(op) is Extend else any_of)
    is_exact = type(op) not in PRODUCTS and sum(x.size for x in specs[:-1]) <= MOST_TERMS
    return of_integers(found, specs, None) if is_exact else "its integers may grow large"


def _with_complex(
    op: Op, specs: Sequence[Spec], translate: Callable[..., Decomposition | str]
) -> Decomposition | str:
    is_linear = isinstance(op, Flat) and not op.splits and not isinstance(op, _OF_CELLS)
    is_known = is_linear or isinstance(op, Bilinear | discrete.StopGradient)
    if not (is_known and specs[-1].continuous) and not isinstance(op, Elementwise):
        return "its values are complex"
    found = translate(op, specs) if all(spec.size for spec in specs) else _with_empty(op, specs)
    is_product = isinstance(op, Bilinear)
    return found if isinstance(found, str) else of_complex(found, specs, is_product)


def _with_empty(op: Op, specs: Sequence[Spec]) -> Decomposition | str:
    output = specs[-1]
    if type(op) in (Elementwise, indexing.Slice, moves.Copy, moves.Reshape, moves.Broadcast, Sum):
        return Decomposition(_nothing)
    if isinstance(op, indexing.Write) and output.continuous and 0 in op.part_shape:
        return Decomposition(_same)
    if type(op) is moves.Concatenate and output.size and output.continuous:
        return Decomposition(_join, (op.axis,))
    return "an array is empty"


def _nothing(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    return body.filled(shape, 0)


def _converts_to_mask(op: Op, operands: Sequence[Spec]) -> bool:
    """Whether a kernel would leave other numbers than 0 and 1 in the output."""
    if isinstance(op, _COMPARING):
        return False
    moved = operands[: 2 if op.in_place else 1 if isinstance(op, indexing.Take) else None]
    return type(op) in _SUMMING or any(x.dtype != bool for x in moved)


def _elementwise(op: Elementwise, specs: Sequence[Spec]) -> Decomposition | str:
    *operands, output = specs
    is_known = can_trace(op.rule, len(operands), tuple(map(is_complex, operands)))
    if not is_known or (output.dtype == bool and op.name not in _OF_MASKS):
        return _LACKING
    return Decomposition(_apply, (op.rule,))


def _apply(body: Body, xs: list[Var], shape: Shape, starts: Starts, rule: Rule) -> Var:
    return body.elementwise(rule, shape, *xs)


def _sliced(shape: Shape, index: Sequence[Any]) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    """The axes of a basic index, and apart from them their starts."""
    axes, starts, source = list[Axis](), list[int](), 0
    for entry in index:
        if isinstance(entry, slice):
            start, _, step = entry.indices(shape[len(starts)])
            axes.append(Axis(source, 0, step))
            starts.append(start)
        elif entry is not None:
            axes.append(Axis(None))
            starts.append(entry % shape[len(starts)])
        source += entry is None or isinstance(entry, slice)
    return tuple(axes), tuple(starts)


def _placed(array: Shape, part: Shape, axes: Sequence[Axis], starts: Starts) -> Window:
    return window(array, part, (axis._replace(start=at) for axis, at in zip(axes, starts)))


def _read(body: Body, xs: list[Var], shape: Shape, starts: Starts, *axes: Axis) -> Var:
    return body.read(xs[0], _placed(xs[0].shape, shape, axes, starts))


def _roll(op: moves.Roll, specs: Sequence[Spec]) -> Decomposition:
    shape = op.operand_shape
    rolled = op.axis % len(shape)
    starts = tuple(-op.shift % n if k == rolled else 0 for k, n in enumerate(shape))
    return Decomposition(
        _read, tuple(Axis(k, wraps=k == rolled) for k in range(len(shape))), starts
    )


def _diagonal(op: moves.Diagonal, specs: Sequence[Spec]) -> Decomposition:
    rank = len(specs[-1].shape)
    return Decomposition(_read, (*map(Axis, range(rank)), Axis(rank - 1)), (0,) * (rank + 1))


def _assignment(op: indexing.SetSlice, specs: Sequence[Spec]) -> Decomposition:
    axes, starts = _sliced(op.shape, op.index)
    return Decomposition(_assign, (op.part_shape, axes), starts)


def _assign(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, part: Shape, axes: Sequence[Axis]
) -> Var:
    source = body.broadcast(xs[1], part)
    return body.update(xs[0], source, _placed(shape, part, axes, starts), False)


def _take(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    return body.read(xs[0], body.positions(xs[1], xs[0].spec.size))


def _put(op: indexing.Put, specs: Sequence[Spec]) -> Decomposition:
    return Decomposition(_scatter, (False,)) if op.distinct else Decomposition(_overwrite)


def _overwrite(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    """The last write to an entry wins. It is added to a negative zero, which changes no number."""
    base, source, positions = xs[0], xs[1], body.positions(xs[2], prod(shape))
    part = positions.shape

    def is_last(terms: Terms, positions: Term) -> Term:
        turns = terms.positions(part)
        latest = terms.scatter(terms.fill(shape, None), terms.fill(part, 0), positions, False)
        latest = terms.scatter(latest, turns, positions, True, "maximum")
        return terms.apply("equal", terms.take(latest, positions), turns)

    nothing = body.filled(part, -0.0)
    if is_complex(base.spec):
        nothing = body.planar(CONJUGATION, body.planar(CONVERSION, nothing))
    won = body.elementwise(WHERE, part, body.discrete(part, is_last, positions), source, nothing)
    return body.update(body.update(base, nothing, positions, False), won, positions, True)


def _scatter(body: Body, xs: list[Var], shape: Shape, starts: Starts, adds: bool) -> Var:
    base, source, positions = xs
    source = body.broadcast(source, positions.shape)
    return body.update(base, source, body.positions(positions, prod(shape)), adds)


def _same(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    return body.broadcast(xs[0], shape)


def _stopped(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    return body.stopped(xs[0])


def _reshape(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    return body.reshape(xs[0], shape)


def _join(body: Body, xs: list[Var], shape: Shape, starts: Starts, axis: int) -> Var:
    windows, start, xs = [], 0, [x for x in xs if x.spec.size]
    for x in xs:
        axes = (Axis(k, start if k == axis % len(shape) else 0) for k in range(len(shape)))
        windows.append(window(shape, x.shape, axes))
        start += x.shape[axis]
    return body.join(xs, windows)


def _sum(op: Sum, specs: Sequence[Spec]) -> Decomposition:
    rank = len(op.operand_shape)
    return Decomposition(
        _reduce, tuple(k for k in range(rank) if op.keepdims or k - rank not in op.axes)
    )


def _reduce(body: Body, xs: list[Var], shape: Shape, starts: Starts, *kept: int) -> Var:
    return body.sum(xs[0], shape, kept)


def _accumulate(body: Body, xs: list[Var], shape: Shape, starts: Starts, axis: int) -> Var:
    return body.linear(
        shape,
        xs,
        (),
        ("cumsum", axis),
        lambda terms, t: cumulative_sum(terms, t, axis, False),
        lambda terms, g: [Part(cumulative_sum(terms, g, axis, True))],
    )


def _stack(body: Body, xs: list[Var], shape: Shape, starts: Starts, axis: int) -> Var:
    k = axis % len(shape)
    parts = [body.reshape(x, (*shape[:k], 1, *shape[k + 1 :])) for x in xs]
    return _join(body, parts, shape, starts, axis)


def _sliding(op: moves.Windows, specs: Sequence[Spec]) -> Decomposition | str:
    return Decomposition(_slide, (op.axis,)) if op.width <= 4 * _WIDEST_MARGIN else "it is wide"


def _slide(body: Body, xs: list[Var], shape: Shape, starts: Starts, axis: int) -> Var:
    (x,), rank = xs, len(shape) - 1
    shifts = ([Axis(k, at * (k == axis % rank)) for k in range(rank)] for at in range(shape[-1]))
    parts = [body.read(x, window(x.shape, shape[:-1], axes)) for axes in shifts]
    return _stack(body, parts, shape, starts, -1)


def _extension(op: Extend, specs: Sequence[Spec]) -> Decomposition | str:
    if max(map(max, op.widths), default=0) > _WIDEST_MARGIN:
        return "its margin is wide"
    rank, repeated = len(op.widths), {}
    for outside, source in op.copies:
        axis = rank + 1 - len(outside)
        repeated.update({(axis, int(a)): int(b) for a, b in zip(outside[1], source[1])})
    return Decomposition(_extend, (op.widths, tuple(repeated.items())))


def _extend(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, widths: Widths, copies: Any
) -> Var:
    """`copies` pairs an axis and a layer of the result with the layer that it repeats."""
    x, repeated = xs[0], dict(copies)
    for axis, (before, after) in enumerate(widths):
        thin, layers = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), []
        for at in (*range(before), *range(shape[axis] - after, shape[axis])):
            if (axis, at) in repeated:
                first = repeated[axis, at] - before
                axes = (Axis(k, first if k == axis else 0) for k in range(len(shape)))
                layers.append(body.read(x, window(x.shape, thin, axes)))
            else:
                layers.append(body.filled(thin, 0))
        wide = (*shape[: axis + 1], *x.shape[axis + 1 :])
        x = _join(body, [*layers[:before], x, *layers[before:]], wide, (), axis)
    return x


def _guard(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    wide = np.broadcast_shapes(*[x.shape for x in xs])
    operands = [body.broadcast(x, wide) for x in xs]
    return body.check(lambda terms, *sides: terms.apply("not_equal", *sides), *operands)


_DECOMPOSITIONS: dict[type, Callable[[Any, Sequence[Spec]], Decomposition | str]] = {
    Elementwise: _elementwise,
    indexing.Slice: lambda op, specs: Decomposition(_read, *_sliced(op.operand_shape, op.index)),
    indexing.SetSlice: _assignment,
    indexing.Take: lambda op, specs: Decomposition(_take),
    indexing.Put: _put,
    indexing.AddAt: lambda op, specs: Decomposition(_scatter, (True,)),
    moves.Copy: lambda op, specs: Decomposition(_same),
    moves.Broadcast: lambda op, specs: Decomposition(_same),
    moves.Reshape: lambda op, specs: Decomposition(_reshape),
    moves.Transpose: lambda op, specs: Decomposition(
        _read, (*map(Axis, op.inverse),), (0,) * len(op.axes)
    ),
    moves.Roll: _roll,
    moves.Windows: _sliding,
    moves.Diagonal: _diagonal,
    moves.Concatenate: lambda op, specs: Decomposition(_join, (op.axis,)),
    Sum: _sum,
    CumulativeSum: lambda op, specs: Decomposition(_accumulate, (op.axis % len(op.shape),)),
    indexing.Locate: locating,
    moves.Stack: lambda op, specs: Decomposition(_stack, (op.axis,)),
    Extend: _extension,
    discrete.Query: query,
    extremes.Extreme: extreme,
    **PRODUCTS,
    **PARTS,
    Fourier: fourier,
    Trigonometric: trigonometric,
    **MATRICES,
    discrete.StopGradient: lambda op, specs: Decomposition(_stopped),
    discrete.Guard: lambda op, specs: Decomposition(_guard),
}
"""By exact type: a subclass may mean something else."""

"""What each operation is in terms of reads, updates and elementwise rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from tapekit.compile.algebra.calculus import Flow, Share, Variable
from tapekit.compile.algebra.form import Form, Starts
from tapekit.compile.algebra.functions import FUNCTIONS, MASK
from tapekit.compile.algebra.product_forms import PRODUCTS
from tapekit.compile.algebra.symbols import can_trace
from tapekit.compile.algebra.terms import NEUTRAL, Term, Terms
from tapekit.compile.algebra.windows import Axis, Window, keeping, window
from tapekit.graph.graph import Spec
from tapekit.ops import discrete, extremes, indexing, moves
from tapekit.ops.base import Op, Shape
from tapekit.ops.elementwise import Elementwise, Rule
from tapekit.ops.stencils import Extend, Widths
from tapekit.ops.sums import Sum

_NO_LOOP_FORM = "it has no loop form"
_EXTREMES: dict[Any, str] = {np.argmax: "maximum", np.argmin: "minimum"}
_MOST_OPERANDS, _WIDEST_MARGIN = 64, 8

_OF_MASKS = {name for name, function in FUNCTIONS.items() if function.result == MASK}.union(
    ("isfinite", "isinf", "isnan", "signbit", "where", "maximum", "minimum", "multiply"),
    ("bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
)
"""The rules that give a mask, and do so too if their operands are taken as reals."""


def form_of(op: Op, operands: Sequence[Spec | None], output: Spec | None) -> Form | str:
    """How to compile an operation, or else why not."""
    translate = _FORMS.get(type(op))
    specs = [spec for spec in (*operands, output) if spec is not None]
    if translate is None or output is None or len(specs) <= len(operands):
        return _NO_LOOP_FORM
    if any(spec.dtype.kind == "c" for spec in specs):
        return "its values are complex"
    if isinstance(op, discrete.Query):
        is_searchable = specs[0].size and specs[0].dtype in (np.float64, bool)
        return translate(op, specs) if is_searchable else _NO_LOOP_FORM
    if not (output.dtype in (np.float64, np.bool_) or _counts(op, specs)) or any(
        spec.dtype.kind not in "biuf" or spec.dtype.itemsize > 8 for spec in specs
    ):
        return "its values are not doubles or masks"
    if not all(spec.size for spec in specs):
        return "an array is empty"
    if len(operands) > _MOST_OPERANDS:
        return "it has very many operands"
    if output.dtype == bool and _converts_to_mask(op, specs[:-1]):
        return "it converts to a mask"
    return translate(op, specs)


def _converts_to_mask(op: Op, operands: Sequence[Spec]) -> bool:
    """Whether a kernel would leave other numbers than 0 and 1 in the output."""
    if isinstance(op, Elementwise | discrete.Guard):
        return False
    moved = operands[: 2 if op.in_place else 1 if isinstance(op, indexing.Take) else None]
    return type(op) in (Sum, indexing.AddAt, *PRODUCTS) or any(x.dtype != bool for x in moved)


def _counts(op: Op, specs: Sequence[Spec]) -> bool:
    """`1 - mask` and its like give small integers, which doubles hold exactly."""
    is_simple = type(op) is Elementwise and op.name in ("add", "subtract", "multiply", "where")
    small = all(spec.dtype == bool or not spec.shape for spec in specs[:-1])
    return is_simple and small and specs[-1].dtype == np.int64 and specs[-1].size > 1


def _elementwise(op: Elementwise, specs: Sequence[Spec]) -> Form | str:
    *operands, output = specs
    if all(spec.dtype.kind in "iu" for spec in operands) and output.dtype == bool:
        return "it compares integers"
    if (output.dtype == bool and op.name not in _OF_MASKS) or not can_trace(op.rule, len(operands)):
        return "kernels lack this function, or one in its derivatives"
    is_integer_product = op.name == "multiply" and output.dtype == np.int64
    return Form(_integer_product if is_integer_product else _apply, (op.rule,))


def _apply(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, rule: Rule) -> Variable:
    return flow.elementwise(rule, shape, *xs)


def _integer_product(
    flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, rule: Rule
) -> Variable:
    """Adding zero clears the sign of `-1 * False`, which `copysign` or `arctan2` would see."""
    product = flow.elementwise(rule, shape, *xs).term
    return Variable(flow.terms.add(product, flow.terms.fill(shape, 0)))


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


def _read(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, *axes: Axis) -> Variable:
    return flow.read(xs[0], _placed(xs[0].shape, shape, axes, starts))


def _roll(op: moves.Roll, specs: Sequence[Spec]) -> Form:
    shape = op.operand_shape
    rolled = op.axis % len(shape)
    starts = tuple(-op.shift % n if k == rolled else 0 for k, n in enumerate(shape))
    return Form(_read, tuple(Axis(k, wraps=k == rolled) for k in range(len(shape))), starts)


def _assignment(op: indexing.SetSlice, specs: Sequence[Spec]) -> Form:
    axes, starts = _sliced(op.shape, op.index)
    return Form(_assign, (op.part_shape, axes), starts)


def _assign(
    flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, part: Shape, axes: Sequence[Axis]
) -> Variable:
    source = flow.broadcast(xs[1], part)
    return flow.update(xs[0], source, _placed(shape, part, axes, starts), False)


def _take(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts) -> Variable:
    return flow.read(xs[0], flow.positions(xs[1], xs[0].term.size))


def _put(op: indexing.Put, specs: Sequence[Spec]) -> Form | str:
    return Form(_scatter, (False,)) if op.distinct else "it may assign to an entry twice"


def _scatter(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, adds: bool) -> Variable:
    base, source, positions = xs
    source = flow.broadcast(source, positions.shape)
    return flow.update(base, source, flow.positions(positions, prod(shape)), adds)


def _same(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts) -> Variable:
    return flow.broadcast(xs[0], shape)


def _stopped(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts) -> Variable:
    return Variable(xs[0].term)


def _reshape(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts) -> Variable:
    return flow.reshape(xs[0], shape)


def _join(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, axis: int) -> Variable:
    windows, start = [], 0
    for x in xs:
        axes = (Axis(k, start if k == axis % len(shape) else 0) for k in range(len(shape)))
        windows.append(window(shape, x.shape, axes))
        start += x.shape[axis]
    return flow.join(xs, windows)


def _sum(op: Sum, specs: Sequence[Spec]) -> Form:
    rank = len(op.operand_shape)
    return Form(_reduce, tuple(k for k in range(rank) if op.keepdims or k - rank not in op.axes))


def _reduce(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, *kept: int) -> Variable:
    return flow.sum(xs[0], shape, kept)


def _stack(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, axis: int) -> Variable:
    k = axis % len(shape)
    parts = [flow.reshape(x, (*shape[:k], 1, *shape[k + 1 :])) for x in xs]
    return _join(flow, parts, shape, starts, axis)


def _extension(op: Extend, specs: Sequence[Spec]) -> Form | str:
    if max(map(max, op.widths), default=0) > _WIDEST_MARGIN:
        return "its margin is wide"
    rank, repeated = len(op.widths), {}
    for outside, source in op.copies:
        axis = rank + 1 - len(outside)
        repeated.update({(axis, int(a)): int(b) for a, b in zip(outside[1], source[1])})
    return Form(_extend, (op.widths, tuple(repeated.items())))


def _extend(
    flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, widths: Widths, copies: Any
) -> Variable:
    """`copies` pairs an axis and a layer of the result with the layer that it repeats."""
    x, repeated = xs[0], dict(copies)
    for axis, (before, after) in enumerate(widths):
        thin, layers = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), []
        for at in (*range(before), *range(shape[axis] - after, shape[axis])):
            if (axis, at) in repeated:
                first = repeated[axis, at] - before
                axes = (Axis(k, first if k == axis else 0) for k in range(len(shape)))
                layers.append(flow.read(x, window(x.shape, thin, axes)))
            else:
                layers.append(flow.constant(thin, 0))
        wide = (*shape[: axis + 1], *x.shape[axis + 1 :])
        x = _join(flow, [*layers[:before], x, *layers[before:]], wide, (), axis)
    return x


def _query(op: discrete.Query, specs: Sequence[Spec]) -> Form | str:
    if op.function in (np.any, np.all) and not op.options:
        return Form(_any_or_all, ("maximum" if op.function is np.any else "minimum",))
    if op.function in _EXTREMES and not op.options and specs[0].dtype == np.float64:
        return Form(_locate, (_EXTREMES[op.function],))
    if op.function is extremes.reaching:
        return _along_axes(_reaching, **op.options)
    return _NO_LOOP_FORM


def _extreme(terms: Terms, x: Term, extreme: str, along: Window) -> Term:
    return terms.reduce(terms.fill(along.array, NEUTRAL[extreme]), x, along, extreme)


def _any_or_all(
    flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, extreme: str
) -> Variable:
    terms, x = flow.terms, xs[0].term
    holds = terms.apply("not_equal", x, terms.fill(x.shape, 0))
    return Variable(_extreme(terms, holds, extreme, keeping((), x.shape, ())))


def _along_axes(build: Callable[..., Variable], ufunc: np.ufunc, axes: Shape) -> Form | str:
    return Form(build, (ufunc.__name__, axes)) if ufunc.__name__ in NEUTRAL else _NO_LOOP_FORM


def _reducing(shape: Shape, axes: Shape) -> Window:
    kept = [k for k in range(len(shape)) if k not in axes]
    return keeping(tuple(shape[k] for k in kept), shape, kept)


def _reaching(
    flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, extreme: str, axes: Shape
) -> Variable:
    return Variable(_is_best(flow.terms, xs[0].term, extreme, _reducing(shape, axes)))


def _is_best(terms: Terms, x: Term, extreme: str, along: Window) -> Term:
    """As in NumPy, a NaN beats all."""
    is_equal = terms.apply("equal", x, terms.read(_extreme(terms, x, extreme, along), along))
    return terms.apply("logical_or", is_equal, terms.apply("not_equal", x, x))


def _shared_extreme(
    flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, extreme: str, axes: Shape
) -> Variable:
    terms, (x, reached) = flow.terms, xs
    along = _reducing(x.shape, axes)

    def summed(t: Term) -> Term:
        return terms.update(terms.fill(shape, 0), t, along, True)

    def chosen(t: Term) -> Term:
        return terms.apply("where", reached.term, t, terms.fill(x.shape, 0))

    count = summed(reached.term)
    y = flow.linear(
        (x,),
        lambda t: terms.apply("divide", summed(chosen(t)), count),
        lambda g: [Share(chosen(terms.read(terms.apply("divide", g, count), along)))],
        extreme,
        axes,
        value=_extreme(terms, x.term, extreme, along),
    )
    y.ties = terms.apply("greater", count, terms.fill(shape, 1))
    return y


def _locate(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, extreme: str) -> Variable:
    """The first of equal entries is the one found."""
    terms, x = flow.terms, xs[0].term
    along = keeping((), x.shape, ())
    found = _is_best(terms, x, extreme, along)
    positions = terms.apply("where", found, terms.positions(x.shape), terms.fill(x.shape, x.size))
    return Variable(_extreme(terms, positions, "minimum", along))


def _guard(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts) -> Variable:
    wide = np.broadcast_shapes(*[x.shape for x in xs])
    flow.watch(flow.terms.apply("not_equal", *[flow.broadcast(x, wide).term for x in xs]))
    return flow.constant((), 1)


_FORMS: dict[type, Callable[[Any, Sequence[Spec]], Form | str]] = {
    Elementwise: _elementwise,
    indexing.Slice: lambda op, specs: Form(_read, *_sliced(op.operand_shape, op.index)),
    indexing.SetSlice: _assignment,
    indexing.Take: lambda op, specs: Form(_take),
    indexing.Put: _put,
    indexing.AddAt: lambda op, specs: Form(_scatter, (True,)),
    moves.Copy: lambda op, specs: Form(_same),
    moves.Broadcast: lambda op, specs: Form(_same),
    moves.Reshape: lambda op, specs: Form(_reshape),
    moves.Transpose: lambda op, specs: Form(_read, (*map(Axis, op.inverse),), (0,) * len(op.axes)),
    moves.Roll: _roll,
    moves.Concatenate: lambda op, specs: Form(_join, (op.axis,)),
    Sum: _sum,
    moves.Stack: lambda op, specs: Form(_stack, (op.axis,)),
    Extend: _extension,
    discrete.Query: _query,
    extremes.Extreme: lambda op, specs: _along_axes(_shared_extreme, op.ufunc, op.axes),
    **PRODUCTS,
    discrete.StopGradient: lambda op, specs: Form(_stopped),
    discrete.Guard: lambda op, specs: Form(_guard),
}
"""By exact type: a subclass may mean something else."""

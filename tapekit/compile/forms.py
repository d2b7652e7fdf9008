"""What each operation is in terms of reads, updates and elementwise rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tapekit.compile.calculus import Flow, Variable
from tapekit.compile.symbols import can_trace
from tapekit.compile.windows import Axis, Parameter, Window, keeping, window
from tapekit.graph.graph import Spec
from tapekit.ops import discrete, indexing, moves
from tapekit.ops.base import Op, Shape
from tapekit.ops.elementwise import Elementwise, Rule
from tapekit.ops.matmul import MatMul
from tapekit.ops.sums import Sum
from tapekit.ops.ufuncs import RULES

_SMALL_PRODUCT = 2**14
"""Beyond so many multiplications, a product of two matrices is left to BLAS."""

_MOST_OPERANDS = 64

_OF_MASKS = frozenset(
    ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isfinite", "isinf", "isnan", "signbit", "where", "logical_and", "logical_or", "logical_xor", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "maximum", "minimum", "multiply"]
)
"""The rules that give a mask, and do so too if their operands are taken as reals."""

Starts = Sequence[int | Parameter]


class Form(NamedTuple):
    """`build(flow, operands, shape, starts, *details)` gives the output.

    Nodes with equal `build`, `details` and shapes share their code, whatever their `starts`.
    """

    build: Callable[..., Variable]
    details: tuple[Hashable, ...] = ()
    starts: tuple[int, ...] = ()


def form_of(op: Op, operands: Sequence[Spec | None], output: Spec | None) -> Form | str:
    """How to compile an operation, or else why not."""
    translate = _FORMS.get(type(op))
    specs = [spec for spec in (*operands, output) if spec is not None]
    if translate is None or output is None or len(specs) <= len(operands):
        return "it has no loop form"
    if any(spec.dtype.kind == "c" for spec in specs):
        return "its values are complex"
    if output.dtype not in (np.float64, np.bool_) or any(
        spec.dtype.kind not in "biuf" or spec.dtype.itemsize > 8 for spec in specs
    ):
        return "its values are not doubles or masks"
    if not all(spec.size for spec in specs):
        return "an array is empty"
    if len(operands) > _MOST_OPERANDS:
        return "it has very many operands"
    if output.dtype == bool and not isinstance(op, Elementwise | discrete.Guard):
        data = operands[: 2 if op.in_place else 1 if isinstance(op, indexing.Take) else None]
        if isinstance(op, Sum | MatMul | indexing.AddAt) or any(
            x and x.dtype != bool for x in data
        ):
            return "it converts to a mask"
    return translate(op, specs)


def _elementwise(op: Elementwise, specs: Sequence[Spec]) -> Form | str:
    *operands, output = specs
    if all(spec.dtype.kind in "iu" for spec in operands) and output.dtype == bool:
        return "it compares integers"
    if (output.dtype == bool and op.name not in _OF_MASKS) or not can_trace(op.rule, len(operands)):
        return "kernels lack this function, or one in its derivatives"
    return Form(_apply, (op.rule,))


def _apply(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, rule: Rule) -> Variable:
    return flow.elementwise(rule, shape, *xs)


def _sliced(shape: Shape, index: Sequence[Any]) -> tuple[tuple[Axis, ...], tuple[int, ...]]:
    """The axes of a basic index, and apart from them their starts."""
    axes, starts, source = [], [], 0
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


def _summed(flow: Flow, x: Variable, shape: Shape, sources: Sequence[int]) -> Variable:
    return flow.update(flow.constant(shape, 0), x, keeping(shape, x.shape, sources), True)


def _sum(op: Sum, specs: Sequence[Spec]) -> Form:
    rank = len(op.operand_shape)
    return Form(_reduce, tuple(k for k in range(rank) if op.keepdims or k - rank not in op.axes))


def _reduce(flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, *kept: int) -> Variable:
    return _summed(flow, xs[0], shape, kept)


def _matmul(op: MatMul, specs: Sequence[Spec]) -> Form | str:
    left, right = op.shapes
    if len(left) > 2 or len(right) > 2:
        return "it multiplies stacks of matrices"
    if len(left) == len(right) == 2 and prod(left) * right[1] > _SMALL_PRODUCT:
        return "BLAS is faster"
    return Form(_contract, ("ij"[-len(left) :], "jk"[: len(right)]))


def _contract(
    flow: Flow, xs: list[Variable], shape: Shape, starts: Starts, *labels: str
) -> Variable:
    lengths = {label: n for x, own in zip(xs, labels) for label, n in zip(own, x.shape)}
    order, wide = list(lengths), tuple(lengths.values())
    factors = [
        flow.read(x, keeping(x.shape, wide, [order.index(label) for label in own]))
        for x, own in zip(xs, labels)
    ]
    product = flow.elementwise(RULES[np.multiply], wide, *factors)
    return _summed(flow, product, shape, [k for k, label in enumerate(order) if label != "j"])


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
    MatMul: _matmul,
    discrete.StopGradient: lambda op, specs: Form(_stopped),
    discrete.Guard: lambda op, specs: Form(_guard),
}
"""By exact type: a subclass may mean something else."""

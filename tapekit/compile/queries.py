"""The functions that search, count and test arrays, and the extremes that they find."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapekit.backends.native.primitives import Part
from tapekit.backends.native.procedures import insertion_points
from tapekit.backends.native.symbols import formula_term
from tapekit.backends.native.terms import NEUTRAL, Term, Terms
from tapekit.backends.native.windows import Axis, Window, keeping, window
from tapekit.compile.body import Body, Decomposition, Starts
from tapekit.compile.integers import EXACT, converted
from tapekit.ir.builder import Var
from tapekit.ir.types import Shape, Spec
from tapekit.ops import extremes
from tapekit.ops.discrete import Query

NO_LOOP_FORM = "it has no loop form"

_SHORT_TABLE, _ENTRIES_PER_SEARCH = 2**15, 64
"""Each call checks that its table is sorted. That has to cost less than the interpreter does."""


def query(op: Query, specs: Sequence[Spec]) -> Decomposition | str:
    if op.name == "astype":
        return Decomposition(converted, (specs[-1].dtype,))
    # Another function under one of NumPy's names has options that are taped.
    is_own = op.function is getattr(np, op.name, None) or op.name == "bincount"
    name = "reaching" if op.function is extremes.reaching else op.name if is_own else ""
    found = _QUERIES[name](op, specs, **op.options) if name in _QUERIES else NO_LOOP_FORM
    integers = tuple([spec.dtype.kind in "iu" for spec in specs[:-1]])
    if isinstance(found, str) or not any(integers):
        return found
    return Decomposition(_of_integers, (integers, found.build, *found.details))


def _of_integers(
    body: Body,
    xs: list[Var],
    shape: Shape,
    starts: Starts,
    integers: Sequence[bool],
    build: Callable[..., Var],
    *details: object,
) -> Var:
    xs = [
        body.within(x, 1 - EXACT, EXACT - 1) if is_whole else x for x, is_whole in zip(xs, integers)
    ]
    return build(body, xs, shape, starts, *details)


def _counted(body: Body, x: Var, most: int, least: int = 0) -> Var:
    body.ranges[x.slot] = least, most
    return x


# Along axes


def _reducing(shape: Shape, axes: Shape) -> Window:
    kept = [k for k in range(len(shape)) if k not in axes]
    return keeping(tuple(shape[k] for k in kept), shape, kept)


def _extreme(terms: Terms, x: Term, extreme: str | None, along: Window) -> Term:
    return terms.reduce(terms.fill(along.array, NEUTRAL[extreme]), x, along, extreme)


def _is_best(terms: Terms, x: Term, extreme: str, along: Window) -> Term:
    """A mask of the entries that reach the extreme. As in NumPy, a NaN always does."""
    is_equal = terms.apply("equal", x, terms.read(_extreme(terms, x, extreme, along), along))
    return terms.apply("logical_or", is_equal, terms.apply("not_equal", x, x))


def _reduction(build: Callable[..., Var], extreme: str | None) -> Callable[..., Any]:
    def decomposition(
        op: Query,
        specs: Sequence[Spec],
        axis: Any = None,
        keepdims: bool = False,
        where: Any = True,
    ) -> Decomposition | str:
        rank = len(specs[0].shape)
        axes = tuple(range(rank)) if axis is None or not rank else normalize_axis_tuple(axis, rank)
        return Decomposition(build, (extreme, axes)) if where is True else NO_LOOP_FORM

    return decomposition


def _holding(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, extreme: str | None, axes: Shape
) -> Var:
    """Whether any or all entries are not zero, or how many are."""

    def value(terms: Terms, x: Term) -> Term:
        holds = terms.apply("not_equal", x, terms.fill(x.shape, 0))
        return terms.reshape(_extreme(terms, holds, extreme, _reducing(x.shape, axes)), shape)

    return _counted(body, body.discrete(shape, value, *xs), xs[0].spec.size)


def _first_best(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, extreme: str, axes: Shape
) -> Var:
    lengths = tuple(xs[0].shape[k] for k in axes)

    def value(terms: Terms, x: Term) -> Term:
        along, beyond = _reducing(x.shape, axes), terms.fill(x.shape, x.size)
        own = terms.read(terms.positions(lengths), keeping(lengths, x.shape, axes))
        positions = terms.apply("where", _is_best(terms, x, extreme, along), own, beyond)
        return terms.reshape(_extreme(terms, positions, "minimum", along), shape)

    return _counted(body, body.discrete(shape, value, *xs), prod(lengths) - 1)


def _along_axes(build: Callable[..., Var], ufunc: np.ufunc, axes: Shape) -> Decomposition | str:
    return (
        Decomposition(build, (ufunc.__name__, axes)) if ufunc.__name__ in NEUTRAL else NO_LOOP_FORM
    )


def _reaching(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, extreme: str, axes: Shape
) -> Var:
    along = _reducing(shape, axes)
    return body.discrete(shape, lambda terms, x: _is_best(terms, x, extreme, along), *xs)


def extreme(op: extremes.Extreme, specs: Sequence[Spec]) -> Decomposition | str:
    return _along_axes(_shared_extreme, op.ufunc, op.axes)


def _shared_extreme(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, extreme: str, axes: Shape
) -> Var:
    along = _reducing(xs[0].shape, axes)

    def chosen(terms: Terms, t: Term, reached: Term) -> Term:
        return terms.apply("where", reached, t, terms.fill(t.shape, 0))

    def forward(terms: Terms, t: Term, reached: Term, count: Term) -> Term:
        total = terms.update(terms.fill(shape, 0), chosen(terms, t, reached), along, True)
        return terms.apply("divide", total, count)

    def back(terms: Terms, g: Term, reached: Term, count: Term) -> list[Part]:
        return [Part(chosen(terms, terms.read(terms.apply("divide", g, count), along), reached))]

    def value(terms: Terms, x: Term, reached: Term, count: Term) -> Term:
        return _extreme(terms, x, extreme, along)

    def ties(terms: Terms, reached: Term, count: Term) -> Term:
        return terms.apply("greater", count, terms.fill(shape, 1))

    others = [xs[1], body.update(body.filled(shape, 0), xs[1], along, True)]
    return body.linear(shape, xs[:1], others, (extreme, axes), forward, back, value, ties)


# Tables and bins


def _search(
    op: Query, specs: Sequence[Spec], side: str = "left", sorter: None = None, right: bool = False
) -> Decomposition | str:
    table, keys = specs[:2] if op.name == "searchsorted" else specs[1::-1]
    if table.size > _SHORT_TABLE + _ENTRIES_PER_SEARCH * keys.size:
        return "its table is very long"
    if op.name == "searchsorted":
        return Decomposition(_searched, (side == "right",))
    return Decomposition(_digitized, (not right,))


def _searched(body: Body, xs: list[Var], shape: Shape, starts: Starts, passes_equals: bool) -> Var:
    (table, keys), (count,) = xs, xs[0].shape

    def is_unsorted(terms: Terms, x: Term) -> Term:
        before, after = (
            (terms.read(x, window((count,), (count - 1,), [Axis(0, k)])) for k in (0, 1))
            if count > 1
            else (x, x)
        )
        return terms.apply("logical_not", terms.apply("less_equal", before, after))

    body.check(is_unsorted, table)
    found = body.discrete(
        shape, lambda t, a, v: insertion_points(t, a, v, passes_equals), table, keys
    )
    return _counted(body, found, count)


def _digitized(body: Body, xs: list[Var], shape: Shape, starts: Starts, passes_equals: bool) -> Var:
    (keys, bins), (count,) = xs, xs[1].shape

    def if_falling(terms: Terms, bins: Term, falling: Term, rising: Term) -> Term:
        ends = [terms.read(bins, window((count,), (), [Axis(None, k)])) for k in (0, count - 1)]
        falls = terms.broadcast(terms.apply("greater", *ends), rising.shape)
        return terms.apply("where", falls, falling, rising)

    def rising(terms: Terms, bins: Term) -> Term:
        reverse = terms.read(bins, window((count,), (count,), [Axis(0, count - 1, -1)]))
        return if_falling(terms, bins, reverse, bins)

    def numbered(terms: Terms, bins: Term, found: Term) -> Term:
        reverse = terms.apply("subtract", terms.fill(shape, count), found)
        return if_falling(terms, bins, reverse, found)

    table = body.discrete(bins.shape, rising, bins)
    found = _searched(body, [table, keys], shape, starts, passes_equals)
    return _counted(body, body.discrete(shape, numbered, bins, found), count)


def _bins(op: Query, specs: Sequence[Spec], minlength: int) -> Decomposition:
    """Decomposes either node of `bincount`: one finds the length of the result, and one counts."""
    return (
        Decomposition(_tally) if op.function is np.bincount else Decomposition(_span, (minlength,))
    )


def _tally(body: Body, xs: list[Var], shape: Shape, starts: Starts) -> Var:
    ones, positions = body.filled(xs[0].shape, 1), body.positions(xs[0], shape[0])
    return _counted(body, body.update(body.filled(shape, 0), ones, positions, True), ones.spec.size)


def _span(body: Body, xs: list[Var], shape: Shape, starts: Starts, least: int) -> Var:
    if body.is_within(xs[0], 0, least - 1):
        return _counted(body, body.filled(shape, least), least, least)

    def value(terms: Terms, x: Term) -> Term:
        last = _extreme(terms, x, "maximum", keeping((), x.shape, ()))
        return formula_term(terms, lambda last: np.maximum(last + 1, least), [last])

    return body.discrete(shape, value, body.within(xs[0], 0, EXACT - 1))


# Entry by entry


def _rounding(op: Query, specs: Sequence[Spec], decimals: int = 0) -> Decomposition | str:
    is_usual = specs[0].dtype == np.float64 and abs(decimals) <= 22  # Such powers of ten are exact.
    return Decomposition(_rounded, (int(decimals),)) if is_usual else NO_LOOP_FORM


def _rounded(body: Body, xs: list[Var], shape: Shape, starts: Starts, decimals: int) -> Var:
    def formula(x: Any) -> Any:
        unit = 10 ** abs(decimals)
        return np.rint(x * unit) / unit if decimals >= 0 else np.rint(x / unit) * unit

    return body.discrete(shape, lambda terms, x: formula_term(terms, formula, [x]), *xs)


def _closeness(
    op: Query,
    specs: Sequence[Spec],
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Decomposition | str:
    if equal_nan or any(spec.continuous and spec.dtype != np.float64 for spec in specs):
        return NO_LOOP_FORM
    return Decomposition(_close, (float(rtol), float(atol)))


def _close(body: Body, xs: list[Var], shape: Shape, starts: Starts, *tolerances: float) -> Var:
    def formula(a: Any, b: Any, rtol: Any, atol: Any) -> Any:
        return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)

    def value(terms: Terms, *operands: Term) -> Term:
        close = formula_term(terms, formula, [terms.broadcast(x, wide) for x in operands])
        return close if shape == wide else _extreme(terms, close, "minimum", keeping((), wide, ()))

    wide = np.broadcast_shapes(*[x.shape for x in xs])
    return body.discrete(shape, value, *xs, *[body.table(np.float64(x)) for x in tolerances])


_QUERIES: dict[str, Callable[..., Decomposition | str]] = {
    "any": _reduction(_holding, "maximum"),
    "all": _reduction(_holding, "minimum"),
    "count_nonzero": _reduction(_holding, None),
    "argmax": _reduction(_first_best, "maximum"),
    "argmin": _reduction(_first_best, "minimum"),
    "reaching": lambda op, specs, **options: _along_axes(_reaching, **options),
    "searchsorted": _search,
    "digitize": _search,
    "bincount": _bins,
    "round": _rounding,
    "around": _rounding,
    "isclose": _closeness,
    "allclose": _closeness,
}
"""Each takes the operation, its specs and its options."""

"""The source of a product of two arrays, by tiles of the result that stay in registers.

BLAS first copies both factors into its own layout. At small sizes that takes as long as the sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tapekit.backends.native.processor import processor
from tapekit.backends.native.terms import Procedure

_MOST_ROWS = 8
_SHARED = 2**20
"""From so many multiplications on, threads share a product."""


class Loop(NamedTuple):
    """With its strides in the factors `a` and `b`, and in the result."""

    length: int
    a: int = 0
    b: int = 0
    c: int = 0


def tiled_product(
    outer: Sequence[Loop], rows: Loop, sums: Sequence[Loop], columns: int
) -> Procedure:
    """The `columns` lie side by side in `b` and in the result, and the `rows` are not in `b`.

    A last tile moves back to fit, and computes some entries again, to the same bits.
    """
    registers, width = processor().registers, min(columns, processor().lanes)
    vectors = _evenly(-(-columns // width), max(2, registers // 8))
    height = _evenly(rows.length, min(_MOST_ROWS, (registers - 2) // vectors - 1))
    span, tiles = min(columns, vectors * width), -(-rows.length // height)
    starts = [min(v * width, span - width) for v in range(vectors)]
    tile = [(r, v) for r in range(height) for v in range(vectors)]
    turns = tiles * prod(loop.length for loop in outer)
    work = columns * prod(loop.length for loop in (*outer, rows, *sums))
    extent = turns if work >= _SHARED and turns > 1 else 0

    places = {"a": [f"{rows.a} * i"], "b": ["j"], "c": [f"{rows.c} * i", "j"]}
    for n, loop in enumerate(outer):
        period = tiles * prod(inner.length for inner in outer[n + 1 :])
        for name, stride in zip("abc", loop[1:]):
            places[name].append(f"{stride} * (turn // {period} % {loop.length})")
    in_a, in_b = (
        " + ".join([f"{name}_at", *(f"{getattr(x, name)} * k{n}" for n, x in enumerate(sums))])
        for name in "ab"
    )
    step = [f"b{v} = load_lanes(b, {in_b} + {start}, {width})" for v, start in enumerate(starts)]
    for r in range(height):
        step.append(f"x = load(a, {in_a} + {rows.a * r})")
        step += [f"c{r}_{v} += x * b{v}" for v in range(vectors)]
    for n, loop in reversed(list(enumerate(sums))):
        step = _under(f"for k{n} in range({loop.length}):", *step)
    turn = _under(
        f"for turn in range({'first, last' if extent else turns}):",
        f"i = smaller({height} * (turn % {tiles}), {rows.length - height})",
        *(f"{name}_at = {' + '.join(terms)}" for name, terms in places.items()),
        *(f"c{r}_{v} = zero_lanes({width})" for r, v in tile),
        *step,
        *(f"store_lanes(c, c_at + {rows.c * r + starts[v]}, c{r}_{v})" for r, v in tile),
    )
    lines = _under(
        "def kernel(table, first, last):",
        *(f"{name} = array(table, {k})" for k, name in enumerate("abc")),
        *_under(
            f"for panel in range({-(-columns // span)}):",
            f"j = smaller({span} * panel, {columns - span})",
            *turn,
        ),
    )
    return Procedure("\n".join([*lines, ""]), work // 2, extent)


def _under(head: str, *body: str) -> list[str]:
    return [head, *(f"    {line}" for line in body)]


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `total`."""
    return -(-total // -(-total // most))

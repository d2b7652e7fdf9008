"""Fourier, cosine and sine transforms, as Fourier transforms along one axis that kernels can do."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod, sqrt
from typing import Any

import numpy as np

from tapekit.backends.native.butterflies import radices
from tapekit.backends.native.fourier import (
    Plan,
    along,
    folded,
    roots_of_unity,
    table_of,
    transformed,
)
from tapekit.backends.native.primitives import PlanarFunction, PlanarMap, both_planes
from tapekit.backends.native.terms import Planes, Term, Terms
from tapekit.backends.native.windows import Axis, Window, keeping, window
from tapekit.compile.body import Body, Decomposition, Starts, doubles
from tapekit.compile.complexes import combined
from tapekit.ir.builder import Var
from tapekit.ir.types import Shape, Spec, Value, is_complex
from tapekit.ops.fourier import ENDS, Fourier, Trigonometric

_FEWEST_LINES, _SHORTEST_FOLDED, _LONGEST_UNFOLDED = 4, 16, 4096
_LONGEST = 2**24
"""Up to here, the rows of a folded line fit in a kernel's scratch memory."""


def fourier(op: Fourier, specs: Sequence[Spec]) -> Decomposition | str:
    if max(op.lengths) > _LONGEST:
        return "it is very long"
    axes = tuple(axis % len(specs[0].shape) for axis in op.axes)
    return Decomposition(_transform, (op.name, op.lengths, axes, op.norm))


def _transform(
    body: Body,
    xs: list[Var],
    shape: Shape,
    starts: Starts,
    name: str,
    lengths: Shape,
    axes: Shape,
    norm: str,
) -> Var:
    x, last, sign = xs[0], axes[-1], 1 if name.startswith("i") else -1
    divides = norm == ("backward" if sign > 0 else "forward")
    scale = prod(lengths) ** (-0.5 if norm == "ortho" else -1.0 if divides else 0.0)
    if name == "rfft":
        x = _from_real(body, x, last, scale)
    elif name != "irfft":
        x = _complex(body, x, last, sign, scale)
    for axis in reversed(axes[:-1]):
        x = _complex(body, x, axis, sign, 1.0)
    return _to_real(body, x, last, lengths[-1], scale) if name == "irfft" else x


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]


def _head(shape: Shape, axis: int, length: int, start: int = 0) -> Window:
    axes = (Axis(k, start * (k == axis)) for k in range(len(shape)))
    return window(shape, _resized(shape, axis, length), axes)


def _padded(body: Body, x: Var, axis: int, length: int, start: int = 0) -> Var:
    shape = _resized(x.shape, axis, length)
    return body.update(body.filled(shape, 0), x, _head(shape, axis, x.shape[axis], start), False)


def _weighted(body: Body, x: Var, axis: int, weights: Value) -> Var:
    spread = body.read(body.table(weights), keeping(weights.shape, x.shape, [axis]))
    return body.apply(np.multiply, x, spread)


def _fills_lanes(plan: Plan) -> bool:
    """Whether the other axes of the array give a line enough company."""
    if radices(plan.points) is None or plan.points > _LONGEST_UNFOLDED:
        return False
    return plan.lines >= _FEWEST_LINES or plan.length < _SHORTEST_FOLDED


def _complex(body: Body, x: Var, axis: int, sign: int, scale: float) -> Var:
    """The sum of `scale * x[j] * exp(sign * 2j * pi * j * k / n)`."""
    shape, length = x.shape, x.shape[axis]
    plans = [along("complex", shape, axis, length)]
    if radices(length) is None:
        return _by_convolution(body, x, axis, sign, scale)
    if _fills_lanes(plans[0]):
        tables = [table_of(plans[0], (-sign, -sign), scale)]
    elif prod(shape[axis + 1 :]) > 1:
        order = [*range(axis), *range(axis + 1, len(shape)), axis]
        moved = tuple(shape[k] for k in order)
        x = body.read(x, keeping(shape, moved, [order.index(k) for k in range(len(shape))]))
        return body.read(
            _complex(body, x, len(shape) - 1, sign, scale), keeping(moved, shape, order)
        )
    else:
        plans = folded(prod(shape[:axis]), length)
        tables = [table_of(plans[0], (-sign, 1), 1.0), table_of(plans[1], (1, -sign), scale)]

    def both_ways(terms: Terms, planes: Planes, *tables: Term) -> Planes:
        planes = both_planes(terms, planes)
        for plan, table in zip(plans, tables):
            planes = transformed(terms, plan, planes, table, shape)
        return planes

    op, key = PlanarMap(both_ways, both_ways), ("fft", axis)
    return body.shared(op, doubles(shape, True), [x, *map(body.table, tables)], key)


def _real(body: Body, x: Var, plan: Plan, axis: int, sign: int, *weights: float) -> Var:
    """Between a real signal and its half spectrum, either way. `weights` are as in `table_of`."""
    plans, shapes = (
        (plan, plan.transposed()),
        (_resized(x.shape, axis, plan.counts[1]), x.shape),
    )
    signs = {"from real": (1, -sign), "to real": (-sign, 1)}
    tables = [body.table(table_of(each, signs[each.kind], *weights)) for each in plans]

    def direction(k: int) -> PlanarFunction:
        def run(terms: Terms, planes: Planes, *tables: Term) -> Planes:
            if plans[k].kind == "to real":
                planes = both_planes(terms, planes)
            return transformed(terms, plans[k], planes, tables[k], shapes[k])

        return run

    spec = doubles(shapes[0], plan.kind == "from real")
    return body.shared(PlanarMap(direction(0), direction(1)), spec, [x, *tables], (plan, axis))


def _from_real(body: Body, x: Var, axis: int, scale: float) -> Var:
    length = x.shape[axis]
    if length % 2 == 0 and _fills_lanes(plan := along("from real", x.shape, axis, length)):
        return _real(body, x, plan, axis, -1, scale)
    whole = _complex(body, x, axis, -1, scale)
    half = body.read(whole, _head(x.shape, axis, length // 2 + 1))
    if radices(length) is not None:
        return half
    # A convolution leaves rounding errors where the spectrum is real.
    imaginary = _weighted(body, body.imaginary(half), axis, _counts(length)[1])
    return combined(body, body.real(half), imaginary)


def _to_real(body: Body, x: Var, axis: int, length: int, scale: float) -> Var:
    if length % 2 == 0 and _fills_lanes(plan := along("to real", x.shape, axis, length)):
        return _real(body, x, plan, axis, 1, 2 * scale, 0.5)
    counts, is_paired = _counts(length)
    real = _weighted(body, body.real(x), axis, counts)
    imaginary = _weighted(body, body.imaginary(x), axis, is_paired)
    x = combined(body, real, body.apply(np.add, imaginary, imaginary))
    return body.real(_complex(body, _padded(body, x, axis, length), axis, 1, scale))


@lru_cache(maxsize=16)
def _counts(length: int) -> tuple[Value, Value]:
    """How many entries of a spectrum each of its first half stands for, and one less."""
    is_paired = 1.0 * (2 * np.arange(length // 2 + 1) % length != 0)
    return 1 + is_paired, is_paired


@lru_cache(maxsize=16)
def _chirps(length: int, sign: int) -> tuple[Value, Value]:
    """The chirp, and the spectrum of its conjugate on a circle that is long enough."""
    least = 2 * length - 1
    size = min(k << (-(-least // k) - 1).bit_length() for k in (1, 3, 5))
    chirp = roots_of_unity(-sign * np.arange(length) ** 2 % (2 * length), 2 * length)
    circle = np.zeros(size, complex)
    circle[np.arange(length)] = circle[-np.arange(length)] = chirp.conj()
    return chirp, np.fft.fft(circle, norm="forward")


def _by_convolution(body: Body, x: Var, axis: int, sign: int, scale: float) -> Var:
    """Bluestein's way, for a length with a large prime factor."""
    length = x.shape[axis]
    chirp, spectrum = _chirps(length, sign)
    wide = _padded(body, _weighted(body, x, axis, chirp), axis, len(spectrum))
    product = _weighted(body, _complex(body, wide, axis, -1, 1.0), axis, spectrum)
    convolved = _complex(body, product, axis, 1, scale)
    return _weighted(body, body.read(convolved, _head(wide.shape, axis, length)), axis, chirp)


_SHIFTS = {
    "dct": {1: (0, 0), 2: (1, 0), 3: (0, 1), 4: (1, 1)},
    "dst": {1: (2, 2), 2: (1, 2), 3: (2, 1), 4: (1, 1)},
}
"""By type: `a` and `b` in the angle `2 * pi * (j + a / 2) * (k + b / 2) / period`."""


def trigonometric(op: Trigonometric, specs: Sequence[Spec]) -> Decomposition | str:
    if 4 * max(op.lengths) > _LONGEST:
        return "it is very long"
    axes = tuple(axis % len(specs[0].shape) for axis in op.axes)
    return Decomposition(_trigonometric, (axes, op.name, op.kind, op.norm, op.orthogonal))


def _trigonometric(
    body: Body, xs: list[Var], shape: Shape, starts: Starts, axes: Shape, *variant: Any
) -> Var:
    """A longer Fourier transform, with phases before and after it."""
    (x,), (a, b) = xs, _SHIFTS[variant[0]][variant[1]]
    if is_complex(x.spec):
        parts = body.real(x), body.imaginary(x)
        return combined(
            body, *[_trigonometric(body, [p], shape, (), axes, *variant) for p in parts]
        )
    for axis in axes:
        period, before, after = _phases(shape[axis], *variant)
        size = period // 2 + 1 if b % 2 and not a % 2 else period
        x = _padded(body, _weighted(body, x, axis, before), axis, size, a // 2)
        if not b % 2:
            x = _from_real(body, x, axis, 1.0)
        else:
            x = _complex(body, x, axis, -1, 1.0) if a % 2 else _to_real(body, x, axis, period, 1.0)
        x = body.read(x, _head(x.shape, axis, shape[axis], b // 2))
        x = body.real(_weighted(body, x, axis, after))
    return x


@lru_cache(maxsize=16)
def _phases(
    length: int, name: str, kind: int, norm: str, orthogonal: bool
) -> tuple[int, Value, Value]:
    """The period, and the factors of the entries and of the results."""
    (a, b), (inputs, outputs) = _SHIFTS[name][kind], ENDS.get((name, kind), ([], []))
    period, k = 2 * length + (2 * a - 2) * (kind == 1), np.arange(length)
    before, after = np.full(length, 2.0), np.ones(length)
    before[inputs], after[outputs] = (sqrt(2), sqrt(0.5)) if orthogonal else (1.0, 1.0)
    after *= period ** {"backward": 0.0, "ortho": -0.5, "forward": -1.0}[norm]
    turn = 1j if name == "dst" else 1
    if b % 2:
        before = before * roots_of_unity(k + a // 2, 2 * period)
    if b % 2 and not a % 2:  # The transform of a half spectrum, which counts most entries twice.
        return period, np.conj(turn * before) / _counts(period)[0][k + a // 2], after
    return period, before, turn * after * roots_of_unity(a % 2 * (2 * k + b), 4 * period)

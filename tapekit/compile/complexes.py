"""Complex values in kernels, which hold their real and imaginary parts in two *planes*.

A map with real coefficients treats the planes alike, and an elementwise rule runs on pairs of
symbols. So most decompositions serve as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tapekit.backends.native.primitives import CONJUGATION, CONVERSION, TIMES_I
from tapekit.compile.body import Body, Decomposition, Starts
from tapekit.ir.builder import Var
from tapekit.ir.types import Shape, Spec, is_complex
from tapekit.ops import complex_parts


def of_complex(inner: Decomposition, specs: Sequence[Spec], is_product: bool) -> Decomposition:
    """`inner`, for complex operands or results.

    `specs` are those of the operands, then the output.
    """
    details = tuple(map(is_complex, specs)), is_product, inner.build, *inner.details
    return Decomposition(_typed, details, inner.starts)


def _typed(
    body: Body,
    xs: list[Var],
    shape: Shape,
    starts: Starts,
    kinds: Sequence[bool],
    is_product: bool,
    build: Callable[..., Var],
    *details: object,
) -> Var:
    def built(*operands: Var) -> Var:
        return build(body, list(operands), shape, starts, *details)

    made = _product(body, built, *xs) if is_product else built(*xs)
    return made if is_complex(made.spec) == kinds[-1] else body.planar(CONVERSION, made, kinds[-1])


def _product(body: Body, times: Callable[[Var, Var], Var], a: Var, b: Var) -> Var:
    """A complex product from real ones, since BLAS is called on planes."""
    left, right = ([body.real(x), body.imaginary(x)] if is_complex(x.spec) else [x] for x in (a, b))
    products = [times(x, y) for x in left for y in right]
    if len(products) == 2:
        return combined(body, *products)
    real = body.apply(np.subtract, products[0], products[3])
    return combined(body, real, body.apply(np.add, *products[1:3]))


def combined(body: Body, real: Var, imaginary: Var) -> Var:
    return body.apply(np.add, real, body.planar(TIMES_I, imaginary))


def _part(body: Body, xs: list[Var], shape: Shape, starts: Starts, name: str) -> Var:
    if name == "conjugate":
        return body.planar(CONJUGATION, xs[0])
    return body.real(xs[0]) if name == "real" else body.imaginary(xs[0])


PARTS: dict[type, Callable[..., Decomposition | str]] = dict.fromkeys(
    (complex_parts.Real, complex_parts.Imaginary, complex_parts.Conjugate),
    lambda op, specs: Decomposition(_part, (op.name,)),
)

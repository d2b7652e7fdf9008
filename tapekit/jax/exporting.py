"""A functional as a JAX primitive, which calls back into the tape."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from threading import get_ident, main_thread
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tapekit.bridges import threads
from tapekit.bridges.exporting import (
    Derivatives,
    Exported,
    Function,
    check_order,
    cotangent_rule,
    not_real,
    tangent_rule,
)


def as_function(functional: Any) -> Callable[..., Any]:
    """`functional` as a JAX function, with first and second derivatives.

    It works under `jit`, `vmap`, `grad`, `jvp` and their nestings, and in JAX's loops. Where a
    solve fails, it warns and gives NaN, from which a sampler turns back.

    Args:
        functional: A `ReducedFunctional`.

    Returns:
        A function that takes one array for each control, or a list of them, or named parameters as
        the functional does. Axes in front of a control's own are a minibatch, and broadcast. Its
        results have the widest floating type among the arrays.

    >>> import jax
    >>> import tapekit as tk
    >>> cube = tk.jax.as_function(tk.trace(lambda x: x**3, 1.0))
    >>> float(jax.jit(jax.grad(cube))(2.0))
    12.0
    """
    exported = Exported(functional)

    def function(*values: Any) -> Any:
        arrays = list(map(jnp.asarray, exported.leaves(values)))
        for array in filter(jnp.iscomplexobj, arrays):
            raise not_real(array.dtype)
        dtype = jnp.result_type(*arrays, float)
        x = exported.joined(jnp, [array.astype(float) for array in arrays])
        return exported.split(_bind(exported.derivatives(), False, x), lambda y: y.astype(dtype))

    return Function(function, as_function, functional)


@cache
def _primitive() -> Any:
    primitive = Primitive("tapekit")
    primitive.def_impl(_eager)
    primitive.def_abstract_eval(_abstract)
    mlir.register_lowering(primitive, _lowered)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batched
    return primitive


def _bind(derivatives: Derivatives, is_adjoint: bool, *operands: Any) -> Any:
    return _primitive().bind(*operands, derivatives=derivatives, is_adjoint=is_adjoint)


def _eager(x: Any, *vectors: Any, derivatives: Derivatives, is_adjoint: bool) -> Any:
    return jnp.asarray(derivatives(is_adjoint, x, *vectors, lenient=True), x.dtype)


def _abstract(x: Any, *vectors: Any, derivatives: Derivatives, is_adjoint: bool) -> Any:
    return x.update(shape=(*x.shape[:-1], derivatives.width(is_adjoint)), weak_type=False)


def _lowered(ctx: Any, *operands: Any, derivatives: Derivatives, is_adjoint: bool) -> Any:
    """`jax.pure_callback` would copy the operands in a thread of JAX's, and none may be free.

    The result crosses as 32-bit words: a callback's thread knows nothing of `jax.enable_x64`.
    """
    check_order(len(operands) - 1)
    (result,), axes = ctx.avals_out, ctx.module_context.axis_context
    dtype, devices = result.dtype, axes.mesh.size if hasattr(axes, "mesh") else axes.num_devices
    shape = *result.shape[:-1], result.shape[-1] * dtype.itemsize // 4
    words = [result.update(shape=shape, dtype=np.dtype(np.uint32))]

    def run(*arrays: Any) -> Any:
        with threads.holding("JAX", 0 if get_ident() == main_thread().ident else devices):
            return [derivatives(is_adjoint, *arrays, lenient=True).astype(dtype).view(np.uint32)]

    found, *_ = mlir.emit_python_callback(
        ctx.replace(avals_out=words),
        run,
        None,
        operands,
        ctx.avals_in,
        words,
        has_side_effect=False,
    )
    return mlir.lower_fun(lambda x: [x.view(dtype)])(ctx.replace(avals_in=words), *found)


def _jvp(operands: Any, tangents: Any, derivatives: Derivatives, is_adjoint: bool) -> Any:
    bind, ts = partial(_bind, derivatives), [None if type(t) is ad.Zero else t for t in tangents]
    y = bind(is_adjoint, *operands)
    tangent = tangent_rule(bind, is_adjoint, operands, ts)
    return y, jnp.zeros_like(y) if tangent is None else tangent


def _transpose(g: Any, *operands: Any, derivatives: Derivatives, is_adjoint: bool) -> Any:
    if ad.is_undefined_primal(operands[0]):
        raise TypeError("as_function is not known to be linear. Use jax.vjp for its transpose.")
    bind = partial(_bind, derivatives)
    return [
        cotangent_rule(bind, is_adjoint, operands, k, g)
        if ad.is_undefined_primal(operand) and type(g) is not ad.Zero
        else None
        for k, operand in enumerate(operands)
    ]


def _batched(operands: Any, axes: Any, **parameters: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    operands = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes)
    ]
    return _primitive().bind(*operands, **parameters), 0

"""A functional as an operation of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from tapekit.bridges.exporting import (
    HIGHEST_ORDER,
    Derivatives,
    Exported,
    Function,
    check_order,
    cotangent_rule,
    not_real,
    tangent_rule,
)
from tapekit.errors import UnsupportedError
from tapekit.torch.program import tensors_in


def as_function(functional: Any) -> Callable[..., Any]:
    """`functional` as a function of tensors, with first and second derivatives.

    It works with `backward`, with `create_graph=True`, and under the transforms of `torch.func`.

    Args:
        functional: A `ReducedFunctional`.

    Returns:
        A function that takes one tensor for each control, or a list of them, or named parameters as
        the functional does. Axes in front of a control's own are a minibatch, and broadcast. Its
        results have the widest floating type among the tensors.

    >>> import torch
    >>> import tapekit as tk
    >>> cube = tk.torch.as_function(tk.trace(lambda x: x**3, 1.0))
    >>> x = torch.tensor(2.0, requires_grad=True)
    >>> cube(x).backward()
    >>> x.grad
    tensor(12.)
    """
    exported = Exported(functional)

    def function(*values: Any) -> Any:
        leaves = exported.leaves(values)
        given = list(tensors_in(leaves))
        floats = [tensor.dtype for tensor in given if tensor.is_floating_point()]
        dtype = reduce(torch.promote_types, floats or [torch.float64])
        device = given[0].device if given else None
        x = exported.joined(torch, list(map(_tensor, leaves)))
        y = _bind(exported.derivatives(), False, x)
        return exported.split(y, lambda part: part.to(device, dtype, copy=True))

    return Function(torch.compiler.disable(function), as_function, functional)


def _tensor(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        if any(True for _ in tensors_in(value)):
            return torch.stack(list(map(_tensor, value)))
        value = torch.from_numpy(np.array(value))
    if value.is_complex():
        raise not_real(value.dtype)
    return value.to("cpu", torch.float64)


def _bind(derivatives: Derivatives, is_adjoint: bool, x: Any, *vectors: Any) -> Any:
    if get_proxy_mode() is not None:  # The graph would hold the tape's result as a constant.
        raise UnsupportedError(
            "as_function cannot be part of a graph of make_fx, torch.export or "
            "torch.func.linearize. Use torch.func.jvp for tangents, and torch.compile for speed."
        )
    if any(map(is_legacy_batchedtensor, vectors)):
        return _bind_vectorized(derivatives, is_adjoint, x, *vectors)
    x = _LastPoint.apply(x) if len(vectors) == HIGHEST_ORDER else x
    return _Derivative.apply(derivatives, is_adjoint, x, *vectors)


def _bind_vectorized(derivatives: Derivatives, is_adjoint: bool, *operands: Any) -> Any:
    """For `vectorize=True` in `torch.autograd.functional`, whose own vmap asks for no rule."""
    torch._C._vmapmode_increment_nesting()
    level = torch._C._vmapmode_decrement_nesting()
    batches = torch.broadcast_shapes(
        *[torch._remove_batch_dim(x, level, 1, 0).shape[:1] for x in operands]
    )
    plain = [torch._remove_batch_dim(x, level, batches[0], 0) for x in operands]
    return torch._add_batch_dim(_bind(derivatives, is_adjoint, *plain), 0, level)


class _Derivative(torch.autograd.Function):
    @staticmethod
    def forward(derivatives: Derivatives, is_adjoint: bool, *operands: Any) -> Any:
        return torch.from_numpy(derivatives(is_adjoint, *(x.numpy(force=True) for x in operands)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        derivatives, ctx.is_adjoint, *operands = inputs
        ctx.bind = partial(_bind, derivatives)
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, g: Any) -> Any:
        operands = ctx.saved_tensors
        found: list[Any] = []
        for k, is_needed in enumerate(ctx.needs_input_grad[2:]):
            if g is None or not is_needed or (k == 0 and len(operands) > HIGHEST_ORDER):
                found.append(None)
            else:
                found.append(cotangent_rule(ctx.bind, ctx.is_adjoint, operands, k, g))
        return None, None, *found

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        # PyTorch turns forward mode off here, and so an enclosing one would find a zero.
        with forward_ad._set_fwd_grad_enabled(True):
            operands = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
            return tangent_rule(ctx.bind, ctx.is_adjoint, operands, tangents[2:])

    @staticmethod
    def vmap(info: Any, axes: Any, derivatives: Any, is_adjoint: bool, *operands: Any) -> Any:
        batched = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(operands, axes[2:])
        ]
        return _Derivative.apply(derivatives, is_adjoint, *batched), 0


class _LastPoint(torch.autograd.Function):
    """The point of a second derivative. Autograd comes here only if a third one is wanted."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any) -> Any:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None: ...

    @staticmethod
    def backward(ctx: Any, derivative: Any) -> Any:
        check_order(HIGHEST_ORDER + 1)

    jvp = backward

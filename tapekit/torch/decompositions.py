"""Fused operations whose derivatives PyTorch lacks or gets wrong, written with simple ones."""

from __future__ import annotations

from typing import Any

import torch
from torch._decomp.decompositions_for_jvp import decomposition_table_for_jvp


def weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    """PyTorch's second derivative takes the norm for a constant."""
    norm = torch.norm_except_dim(v, 2, dim)
    return v * (g / norm), norm


def norm_gradient(op: Any, *args: Any) -> Any:
    """Of a normalisation. PyTorch's third derivative takes the mean and variance for constants."""
    gradients, wanted = decomposition_table_for_jvp[op](*args), args[-1]
    return [g.contiguous() for g, is_wanted in zip(gradients, wanted) if is_wanted]


def batch_norm(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> Any:
    """In evaluation mode. PyTorch has no derivative by the running statistics."""
    y = (x.movedim(1, -1) - mean) * torch.rsqrt(variance + eps)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).movedim(-1, 1).contiguous()

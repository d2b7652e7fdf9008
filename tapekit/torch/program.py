"""A list of PyTorch's operations, which can run again on other inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from tapekit.errors import BranchError
from tapekit.ir.types import Value


class Slot(int):
    """Stands for a tensor, among the arguments of a step."""


class Step(NamedTuple):
    operation: Callable[..., Any]
    args: Sequence[Any]
    options: dict[str, Any]
    results: list[Slot]
    expected: Any = None
    """If later steps rest on the result's `outline`: what that was."""


@dataclass
class Program:
    name: str
    inputs: list[Slot] = field(default_factory=list)
    constants: dict[Slot, Any] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Slot | None] = field(default_factory=list)
    writes: bool = False
    """Whether a step works in place."""

    def __call__(self, xs: Sequence[Any]) -> list[Any]:
        values = self.constants | dict(
            zip(self.inputs, map(torch.clone, xs) if self.writes else xs)
        )

        def filled(arg: Any) -> Any:
            if type(arg) is Slot:
                return values[arg]
            return list(map(filled, arg)) if type(arg) is list else arg

        for operation, args, options, results, expected in self.steps:
            result = operation(*map(filled, args), **{k: filled(v) for k, v in options.items()})
            if expected is not None and outline(result) != expected:
                raise BranchError(
                    f"{self.name!r} branches on a tensor's value, or selects by it (in "
                    f"{operation}), and would take another path here than when it was recorded. "
                    f"Write that with torch.where, or use tapekit.trace, which records again."
                )
            values.update(zip(results, tensors_in(result)))
        return [None if slot is None else values[slot] for slot in self.outputs]


def outline(result: Any) -> Any:
    """What Python can see of a result without the entries of its tensors."""
    if isinstance(result, list | tuple):
        return list(map(outline, result))
    return tuple(result.shape) if isinstance(result, torch.Tensor) else result


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_continuous(typed: Any) -> bool:
    """Whether a type, or that of a tensor, is real or complex."""
    dtype = getattr(typed, "dtype", typed)
    return bool(dtype.is_floating_point or dtype.is_complex)


def wide_type(dtype: Any) -> Any:
    return torch.promote_types(dtype, torch.float64) if is_continuous(dtype) else dtype


def in_double(tensor: Any) -> Any:
    return tensor.to(wide_type(tensor.dtype))


def to_numpy(tensor: Any) -> Value:
    return None if tensor is None else np.array(in_double(tensor.detach().cpu()).numpy(force=True))


def to_tensor(value: Value, requires_grad: bool = False) -> Any:
    return torch.from_numpy(np.array(value, order="C")).requires_grad_(requires_grad)

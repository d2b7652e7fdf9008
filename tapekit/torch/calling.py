"""Records a PyTorch function or module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from threading import RLock
from typing import Any

import torch

from tapekit.bridges.calling import Framework, name_of
from tapekit.errors import InputError
from tapekit.torch.program import to_numpy
from tapekit.torch.traces import Replayed

_LOCK = RLock()
"""`functional_call` puts the weights into the module itself while it runs."""


class _Torch(Framework):
    title, to_numpy, traced = "PyTorch", staticmethod(to_numpy), Replayed

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.layout == torch.strided


_TORCH = _Torch()


def call(function: Any, *args: Any, weights: Any = None) -> Any:
    """`function(*args)`, recorded as one block. It runs in double precision.

    Args:
        function: A function of tensors, or a `torch.nn.Module`.
        args: Taped or plain values. They may be nested in lists, tuples, dicts and dataclasses.
        weights: For a module, what stands in place of its parameters. They may be taped. A dict
            gives some or all, by the names of `named_parameters()`. A list gives all, or all that
            require a gradient. The others are constants, with the values that they have now.

    Returns:
        The results as arrays, nested as the function gives them.

    >>> import torch
    >>> import tapekit as tk
    >>> tk.trace(lambda x: tk.torch.call(torch.square, x), 3.0).derivative()
    6.0
    """
    name = name_of(function)
    if weights is None:
        return _TORCH.record(name, function, args)
    if not isinstance(function, torch.nn.Module):
        raise InputError("weights= is for modules. Give a function its weights as arguments.")
    if isinstance(function, torch.jit.ScriptModule):
        raise InputError(
            "PyTorch cannot replace the weights of a TorchScript module. Pass the module that it "
            "was made from, or leave out weights=."
        )
    return _TORCH.record(name, partial(_run, function), (_by_name(name, function, weights), args))


def _run(module: Any, weights: dict[str, Any], args: Any) -> Any:
    with _LOCK:
        return torch.func.functional_call(module, weights, args)


def _by_name(name: str, module: Any, given: Any) -> dict[str, Any]:
    places = dict(module.named_parameters())
    if isinstance(given, Mapping):
        places |= module.named_buffers()
        if unknown := [key for key in given if key not in places]:
            raise InputError(f"{name!r} has the weights {list(places)}, and no {unknown[0]!r}.")
        places, given = {key: places[key] for key in given}, given.values()
    elif not isinstance(given, Iterable) or hasattr(given, "shape"):
        raise InputError(
            f"weights= must be a list or a dict of arrays, not a {type(given).__name__}."
        )
    elif len(given := list(given)) != len(places):
        places = {key: place for key, place in places.items() if place.requires_grad}
    shapes = [place.shape for place in places.values()]
    return dict(zip(places, _TORCH.chosen_weights(name, given, shapes)))

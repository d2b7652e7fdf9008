"""Where a taped value meets PyTorch, JAX or TensorFlow directly. Each refusal names the bridge."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from tapekit.arrays import callers

_TITLES = {"jax": "JAX", "tensorflow": "TensorFlow", "torch": "PyTorch"}
_ARRAY_TYPES = {"jax": "Array", "tensorflow": "Tensor", "torch": "Tensor"}


def of_array(value: Any) -> str | None:
    """The package whose array or tensor this is."""
    for package, name in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(package), name, ())):
            return package
    return None


def of_caller(frame: FrameType) -> str | None:
    """The package that `frame` belongs to, or whose function it is calling."""
    if sys.modules.keys().isdisjoint(_TITLES):
        return None
    user = callers.library_frames(frame)[1]
    modules = user.f_globals.get("__name__"), getattr(callers.callee(user), "__module__", None)
    packages = (str(module).partition(".")[0] for module in modules)
    return next((package for package in packages if package in _TITLES), None)


def has_derivative(value: Any) -> bool:
    """Whether it is a framework's array that this framework may be differentiating."""
    package = of_array(value)
    if package == "jax":
        return isinstance(value, sys.modules["jax"].core.Tracer)
    return package == "torch" and value.requires_grad


def refusal(package: str) -> str:
    return (
        f"{_TITLES[package]} cannot take a taped value, whose derivative it would lose. Record "
        f"that part with tapekit.{package}.call(function, x), or run a whole functional in "
        f"{_TITLES[package]} with tapekit.{package}.as_function(f). Convert a constant of "
        f"{_TITLES[package]}'s with np.asarray. To leave the tape on purpose, use x.value."
    )


def lost_derivative(value: Any) -> str:
    package = str(of_array(value))
    return (
        f"This value has a derivative in {_TITLES[package]}, which the tape would lose. Make it a "
        f"control, and pass it to tapekit.{package}.as_function(f). For a constant, or a "
        f"control's first value, convert it to a NumPy array"
        f"{', after detach()' * (package == 'torch')}."
    )

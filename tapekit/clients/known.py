"""Which blocks have a shortcut: only those of the client versions that it was written for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from typing import Any

from tapekit.ops.clients import client_of

_VERSIONS = {
    "firedrake": {"firedrake": "2026.10."},
    "dolfinx_adjoint": {"dolfinx-adjoint": "0.4.", "fenics-dolfinx": "0.11."},
}


def may_have_shortcut(block: Any) -> bool:
    """Whether a block is of a known type, and no method has been replaced on the block itself."""
    kind = type(block)
    return kind in _adapters(client_of(block)) and not any(
        callable(value) and hasattr(kind, name) for name, value in vars(block).items()
    )


def new_shortcuts() -> Any:
    from tapekit.clients.shortcuts import Shortcuts

    return Shortcuts(lambda block: _adapters(client_of(block))[type(block)](block))


@cache
def _adapters(client: str | None) -> dict[type, Callable[[Any], Any]]:
    try:
        versions = _VERSIONS[client or ""].items()
        if not all(metadata.version(name).startswith(start) for name, start in versions):
            return {}
    except (KeyError, metadata.PackageNotFoundError):
        return {}
    name = "firedrake" if client == "firedrake" else "dolfinx"
    adapters: dict[type, Callable[[Any], Any]] = import_module(f"tapekit.clients.{name}").ADAPTERS
    return adapters

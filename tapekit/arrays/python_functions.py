"""What a Python function's code names, and what it closes over."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any


def code_within(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of all the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_within(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it may read."""
    return {name for each in code_within(code) for name in each.co_names}


def cells_of(function: FunctionType) -> dict[str, Any]:
    """The variables of its closure that have a value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found

"""How a sweep reports its progress."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

Progress = Callable[[str, Sequence[Any]], Iterable[Any]]
"""Given a title and the steps of a sweep, yields those steps."""


def silent(title: str, steps: Sequence[Any]) -> Iterable[Any]:
    return steps

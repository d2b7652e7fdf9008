"""The base of `TapeBlock`, which tapes need before that class can be defined."""

from collections.abc import Iterable
from typing import Any


class Group:
    """A block that stands for others. `TapeBlock` is one."""

    _members: list[Any]

    def _join(self, tape: Any, recorder: Any) -> None:
        """It is being added to `tape`, whose recorder must know its members from now on."""


def flattened(blocks: Iterable[Any]) -> list[Any]:
    leaves, todo = [], list(blocks)[::-1]
    while todo:
        block = todo.pop()
        if isinstance(block, Group):
            todo += reversed(block._members)
        else:
            leaves.append(block)
    return leaves

"""Blocks that stand for others."""

from collections.abc import Iterable
from typing import Any


class Group:
    """A block that stands for others. `TapeBlock` is one."""

    _members: list[Any]


def flattened(blocks: Iterable[Any]) -> list[Any]:
    leaves, todo = [], list(blocks)[::-1]
    while todo:
        block = todo.pop()
        if isinstance(block, Group):
            todo += reversed(block._members)
        else:
            leaves.append(block)
    return leaves

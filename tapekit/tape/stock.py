"""Tells whether blocks that pyadjoint recorded alone are still at the point of their recording.

`Control.update` and a replay leave no trace on a stock block variable, and the values of a foreign
type cannot be compared. So importing this module makes the setter of `checkpoint` leave one.
"""

from __future__ import annotations

from typing import Any

from pyadjoint.block_variable import BlockVariable

_STOCK = BlockVariable.checkpoint


def _set_and_note(variable: Any, value: Any) -> None:
    _STOCK.fset(variable, value)
    variable.was_set = True


BlockVariable.checkpoint = _STOCK.setter(_set_and_note)


def has_moved(block: Any) -> bool:
    """Whether its outputs may be out of date, so that a derivative has to replay it."""
    return any(
        getattr(variable, "was_set", False) or getattr(variable, "moved", False)
        for variable in (*block.get_dependencies(), *block.get_outputs())
    )

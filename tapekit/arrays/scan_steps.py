"""Checks on the step of a scan while it is recorded, since its values stand for all turns."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.context import THREAD, Pause
from tapekit.errors import UnsupportedError
from tapekit.ir.types import Value


class Step:
    """The state of those checks. It is the attribute `step` of the step's tape, and of tapes
    inside."""

    def __init__(self) -> None:
        self._is_over = False
        self._picks: list[tuple[Any, Any, Value]] = []

    def check_read(self, by_program: bool = False) -> None:
        """Refuse to read one of the step's values off the tape, unless tapekit does so itself."""
        if by_program or self._is_over or THREAD.context.mode.pause is Pause.USERS_BLOCK:
            raise UnsupportedError(
                "This value differs from turn to turn of a scan, and reading it off the tape would "
                "give that of the first turn alone. Use tapekit.stop_gradient where a constant is "
                "meant, and return as y what is to be collected."
            )

    def note_pick(self, constant: Any, index: Any, part: Value) -> None:
        """A taped counter has picked this part of a constant array, and got a copy and no view."""
        self._picks.append((constant, index, np.array(part)))

    def end(self) -> None:
        """Refuse a step that has written into a constant of which it holds such a copy."""
        self._is_over = True
        for constant, index, part in self._picks:
            is_taped = (constant if constant._root is None else constant._root)._taped
            if is_taped or not np.array_equal(constant._current()[index], part, equal_nan=True):
                raise UnsupportedError(
                    "The step of a scan writes into a constant array, of which it has read a row "
                    "that differs from turn to turn. Make that array with tapekit.array."
                )


def step_of(root: Any) -> Step | None:
    """The step that computed a taped root, or None."""
    return getattr(root._tape, "step", None)

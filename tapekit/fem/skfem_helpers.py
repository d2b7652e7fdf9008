"""Lets `skfem.helpers` take taped fields. Three of them call `np.array` on a list of fields.

NumPy has no hook for that call, so the module's `np` is replaced for as long as a tape that needs
it lives. Programs call the helpers between assemblies too, as for stresses.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet, finalize

import numpy as np
import skfem.helpers
from pyadjoint import annotate_tape

from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.tape.working import working_tape

_TAPES: WeakSet[Any] = WeakSet()


class _NumPy:
    """NumPy, whose `array` joins taped values too. On plain values nothing differs."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def array(values: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(values, list | tuple) and holds_overloaded(values):
            return lift(values)
        return np.array(values, *args, **kwargs)


HELPERS_NUMPY = _NumPy()


def serve_working_tape() -> None:
    """Replace the `np` of `skfem.helpers`, until the working tape is gone."""
    if annotate_tape() and (tape := working_tape()) not in _TAPES:
        _TAPES.add(tape)
        finalize(tape, _restore)
        skfem.helpers.np = HELPERS_NUMPY


def _restore() -> None:
    if not list(_TAPES):  # Its length may still count the tape that has just gone.
        skfem.helpers.np = np

"""Lets `skfem.helpers` take taped fields. Three of them call `np.array` on a list of fields."""

from __future__ import annotations

from typing import Any

import numpy as np
import skfem.helpers

from tapekit.arrays.lifting import holds_overloaded, lift


class _NumPy:
    """NumPy, whose `array` joins taped values too. On plain values nothing differs."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def array(values: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(values, list | tuple) and holds_overloaded(values):
            return lift(values)
        return np.array(values, *args, **kwargs)


def install() -> None:
    skfem.helpers.np = _NumPy()

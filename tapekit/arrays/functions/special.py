"""The ufuncs of `scipy.special`. This module loads at the first of them, since SciPy is heavy."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapekit.arrays.array import is_live
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import apply_rule, data_of
from tapekit.arrays.registry import implements
from tapekit.errors import UnsupportedError
from tapekit.ops import special as rules
from tapekit.ops.rules import RULES, Rule

RULES.update({rule.function: rule for rule in rules.ROWS})


def of_an_order(rule: Rule, is_degree: bool = False) -> Any:
    def of_order(n: Any, x: Any) -> Any:
        n = lift(n)
        if is_live(n) and (is_degree or n.dtype.kind in "fc"):
            raise UnsupportedError(
                f"scipy.special.{rule.name} has no derivative by its first argument. Pass a plain "
                f"number for it."
            )
        if is_degree and np.any((data_of(n) < 0) | (data_of(n) % 1 != 0)):
            raise UnsupportedError(f"scipy.special.{rule.name} records degrees 0, 1, 2, ... only.")
        return apply_rule(rule, n, lift(x))

    return of_order


for _rule in rules.FAMILIES + rules.POLYNOMIALS:
    implements(_rule.function)(of_an_order(_rule, _rule in rules.POLYNOMIALS))

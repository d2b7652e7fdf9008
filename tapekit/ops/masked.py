"""Elementwise rules that tell a zero by construction from a zero by accident.

`0 * inf` is NaN. That is the honest answer where the zero merely happens, as in `sqrt(x)**2` at
0, and a needless one where an entry cannot matter, as in the branch that `where` does not take.
A *taint* is a derivative that holds NaN where an entry can matter, and 0 where it cannot.
"""

import numpy as np

from tapekit.ops.base import OUTPUT, Active, Value, Values, total, unbroadcast
from tapekit.ops.elementwise import Elementwise, Partial


class Tainting(Elementwise):
    """Passes taints on, except through a selection or a factor that is a constant zero."""

    def __init__(self, op: Elementwise, active: Active) -> None:
        super().__init__(op.rule, op.shapes)
        self.active = active

    def times(self, t: Value, partial: Partial, y: Value, xs: Values) -> Value:
        varies = any(i == OUTPUT or self.active[i] for i in partial.positions)
        if varies and not self.rule.selects:
            return t
        return np.where(partial.at(y, xs) == 0, 0.0, t)[()]


class Masked(Elementwise):
    """Zeroes each term that the taints of the output's adjoint or the operands' tangents clear."""

    def __init__(self, tainting: Tainting, g_taint: Value, t_taints: Values) -> None:
        super().__init__(tainting.rule, tainting.shapes)
        self.tainting, self.g_taint, self.t_taints = tainting, g_taint, t_taints

    def _cleared(self, term: Value, taint: Value, partial: Partial, y: Value, xs: Values) -> Value:
        taint = 0.0 if taint is None else self.tainting.times(taint, partial, y, xs)
        return np.where(taint == 0, 0.0, term)[()]

    def _t_taint(self, position: int) -> Value:
        taint = self.t_taints[position]
        return None if taint is None else self.widened(taint, position)

    def push(self, ts: Values, y: Value, xs: Values) -> Value:
        return total(
            self._cleared(self.times(self.widened(ts[i], i), p, y, xs), self._t_taint(i), p, y, xs)
            for i, p in self.rule.first.items()
            if ts[i] is not None
        )

    def pull(self, g: Value, y: Value, xs: Values, active: Active) -> Values:
        parts = [None] * len(active)
        for i, partial in self.first(active):
            term = self._cleared(self.times(g, partial, y, xs), self.g_taint, partial, y, xs)
            parts[i] = unbroadcast(term, self.shape, self.shapes[i])
        return parts

    def curvature(self, g: Value, ts: Values, y: Value, xs: Values, active: Active) -> Values:
        parts = [None] * len(active)
        for i, j, partial in self.second(active):
            if ts[j] is not None:
                term = self.bent(g, self.widened(ts[j], j), partial, y, xs)
                for taint in (self.g_taint, self._t_taint(j)):
                    term = self._cleared(term, taint, partial, y, xs)
                parts[i] = total((parts[i], unbroadcast(term, self.shape, self.shapes[i])))
        return parts

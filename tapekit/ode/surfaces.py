"""Takes a crossing apart into the surfaces that were crossed there, one after the other.

Several switches may change at one time. They lie on one surface if they move alike, as `t < T` and
`t >= T` do. Two doses that only happen to begin together do not.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from tapekit.errors import SolveError
from tapekit.ir.types import Mask, Slots, Values
from tapekit.ode.crossings import Crossing
from tapekit.ode.right_side import Regime, differs
from tapekit.ode.smooth import can_move
from tapekit.ode.switches import normal

_ALIKE = 1e-6
_STILL = 1e-11
"""A margin that changes so little over the whole run, beside its terms, follows rounding errors."""
_JUMP = 1e-6


class Surface(NamedTuple):
    """A switching surface: a weighted sum of the `slots` of `old` is constant on it."""

    old: Regime
    new: Regime
    slots: Slots
    weights: Values
    reads: frozenset[int]


class _Flip(NamedTuple):
    switch: int
    entry: int
    weights: Values
    shift: float
    """Of its time, along a random direction."""


def surfaces(crossing: Crossing, varying: Mask, order: int, duration: float) -> list[Surface]:
    """The surfaces of a crossing that move with the state or the `varying` parameters."""
    old, form = crossing.old, crossing.old.form
    switches, varying = crossing.switches, varying[old.own]
    if not any(can_move(switch.reads, varying) for switch in switches):
        return []
    groups: list[list[_Flip]] = []
    for flip in sorted(_flips(crossing, varying, order, duration), key=lambda flip: flip.shift):
        if not groups or abs(flip.shift - groups[-1][0].shift) > _ALIKE * abs(flip.shift):
            groups.append([])
        groups[-1].append(flip)

    def steers(group: list[_Flip]) -> bool:
        return any(form.switches[flip.switch].node.origin in form.guarded for flip in group)

    if crossing.new.form is not form and sum(map(steers, groups)) > 1:
        remedy = "Write the branches with np.where, or start with the switches apart."
        raise _refusal(crossing, "takes two branches at once that can move apart", remedy)
    is_kink = all(switch.is_kink for switch in switches) and any(g[0].shift for g in groups)
    if order > 1 and is_kink and _jumps(crossing, duration):
        raise _refusal(crossing, "divides by a value that passes zero", "Write it with np.sign.")
    groups.sort(key=steers)
    found = []
    for k, group in enumerate(groups, 1):
        new = crossing.new if k == len(groups) else _between(crossing, old, groups[k:])
        if group[0].shift:
            node, _, reads = form.switches[group[0].switch]
            found.append(Surface(old, new, node.inputs, group[0].weights, reads))
        old = new
    return found


def _flips(crossing: Crossing, varying: Mask, order: int, duration: float) -> Iterator[_Flip]:
    t, old, _, modes, y, _, velocity, is_stiff, _ = crossing
    flipped, random = old.flipped(modes), np.random.default_rng(0)
    run = old.form.operands_with_tangents(tuple(flipped), varying)
    moved = [y, *compress(old.parameters, varying)]
    across = [(random.uniform(1, 2, x.shape) * (1 + abs(x))).astype(x.dtype)[()] for x in moved]
    still, slope = [0 * x for x in across[1:]], velocity if is_stiff else old.slope(t, y)
    ways = (
        (np.float64(1), velocity, *still),
        (np.float64(1), slope, *still),
        (np.float64(0), *across),
    )
    found = [old.run(run, t, y, *way) for way in ways]
    count = len(found[0]) // 2
    rows = zip(found[0][:count], *[each[count:] for each in found])
    for k in flipped:
        op, inputs, _, _ = old.form.switches[k].node
        xs, *tangents = zip(*islice(rows, len(inputs)))
        for entry in np.flatnonzero(differs(old.modes[k], modes[k])).tolist():
            weights, shift = normal(op, xs, old.modes[k], modes[k], entry), 0.0
            if weights is None and (order > 1 or _jumps(crossing, duration)):
                remedy = "Write the switch with comparisons and np.where."
                raise _refusal(crossing, "switches at a time whose derivative is unknown", remedy)
            if weights is not None:
                seen, rate, change = (_sum(weights, own) for own in tangents)
                size = _sum(list(map(abs, weights)), list(map(abs, xs)))
                # Noise about a value that decays may cross where the equation never would.
                if abs(rate) * duration > _STILL * size and abs(rate) > abs(seen) / 100:
                    shift = change / rate
            yield _Flip(k, entry, weights or (), shift)


def _sum(weights: Values, values: Values) -> float:
    pairs = zip(weights, values)
    return sum(float(np.sum(w * x, where=w != 0)) for w, x in pairs if x is not None)


def _between(crossing: Crossing, old: Regime, pending: list[list[_Flip]]) -> Regime:
    """The regime in which all has switched but for what is `pending`."""
    for _ in old.modes:
        modes = [
            np.array(mode) for mode in old.run(old.form.next_modes, crossing.t, crossing.after)
        ]
        for switch, entry, _, _ in (flip for group in pending for flip in group):
            modes[switch].flat[entry] = np.ravel(crossing.old.modes[switch])[entry]
        if not old.flipped(modes):
            break
        old = old.with_modes([mode[()] for mode in modes])
    return old


def _jumps(crossing: Crossing, duration: float) -> bool:
    """Whether the slope jumps at a crossing, relative to its size and to its change nearby."""
    t, old, new, _, before, after, velocity, *_ = crossing
    a, b = old.slope(t, before), new.slope(t, after)
    limit = _JUMP * (abs(a) + abs(b))
    for regime, y, slope in (old, before, a), (new, after, b):
        for h in _JUMP * duration, -_JUMP * duration:
            limit = np.fmax(limit, abs(regime.slope(t + h, y + h * velocity) - slope) / 10)
    return bool(np.any(abs(b - a) > limit))


def _refusal(crossing: Crossing, what: str, remedy: str) -> SolveError:
    place = crossing.old.form.describe(crossing.switches)
    return SolveError(f"Near t = {crossing.t:.6g} the right-hand side {what}: {place}. {remedy}")

"""Steps for elementwise operations on large arrays, where memory traffic is the whole cost.

They read the same partials as `Elementwise` does, and write into arrays that the sweep owns.
"""

from __future__ import annotations

import numpy as np

from tapekit.graph.wiring import Slots
from tapekit.ops.base import Value
from tapekit.ops.elementwise import Elementwise, Partial
from tapekit.ops.ownership import owns
from tapekit.sweeps.plan import Kind, State
from tapekit.sweeps.sweep import Step, Sweep

_TERM, _SUM = range(2)
"""Positions in a list that is all that refers to two arrays, so that `owns` can judge them."""


def _accumulate(pair: list[Value], partial: Partial, y: Value, xs: list[Value]) -> Value:
    """`pair[_SUM] + partial * pair[_TERM]`, where a sum of None is zero."""
    combine: np.ufunc = np.add
    if partial.constant == -1 and pair[_SUM] is not None:
        combine = np.subtract
    elif partial.positions or partial.constant != 1:
        if owns(pair, _TERM):
            pair[_TERM] *= partial.at(y, xs)
        else:
            pair[_TERM] = pair[_TERM] * partial.at(y, xs)
    if pair[_SUM] is None:
        return pair[_TERM]
    out = pair[_SUM] if owns(pair, _SUM) else pair[_TERM] if owns(pair, _TERM) else None
    return combine(pair[_SUM], pair[_TERM], out=out)


def adjoint_step(op: Elementwise, kind: Kind, keep: bool) -> Step:
    # The last term may use up the adjoint, unless an earlier one has handed it on unchanged.
    terms = sorted(op.first(kind.active), key=lambda term: term[1] == Partial())

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        if state[out] is None:
            return
        y, xs = sweep.values[out], [sweep.values[slot] for slot in ins]
        for term in terms:
            position, partial = term
            slot = ins[position]
            pair, state[slot] = [state[out], state[slot]], None
            if term is terms[-1] and not keep:
                state[out] = None
            state[slot] = _accumulate(pair, partial, y, xs)
            del pair

    return step


def tangent_step(op: Elementwise, kind: Kind, spent: tuple[int, ...]) -> Step:
    terms = op.first(kind.active)

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        ts, state[out] = [state[slot] for slot in ins], None
        for position in spent:
            state[ins[position]] = None
        y, xs = sweep.values[out], [sweep.values[slot] for slot in ins]
        for position, partial in terms:
            if ts[position] is not None:
                pair = [ts[position], state[out]]
                ts[position] = state[out] = None
                state[out] = _accumulate(pair, partial, y, xs)
                del pair

    return step

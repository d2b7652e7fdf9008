"""Steps for elementwise operations on scalars and small arrays, where Python is the whole cost.

They read the same partials as `Elementwise` does, without its calls, lists and checks.
"""

from __future__ import annotations

from collections.abc import Callable

from tapekit.graph.wiring import Slots
from tapekit.ops.base import OUTPUT, Value
from tapekit.ops.elementwise import Elementwise, Partial
from tapekit.sweeps.plan import Kind, State
from tapekit.sweeps.sweep import Step, Sweep

Scale = Callable[[Value, list[Value], int, Slots], Value]
"""`scale(t, values, out, ins)` is `t` times a partial."""


def _scale(partial: Partial) -> Scale | None:
    """None where the partial is one."""
    formula, positions, constant = partial.formula, partial.positions, partial.constant
    if not positions:
        if constant == -1:
            return lambda t, values, out, ins: -t
        return None if constant == 1 else lambda t, values, out, ins: t * constant
    if positions == (OUTPUT,):
        if formula is None:
            return lambda t, values, out, ins: t * values[out]
        return lambda t, values, out, ins: t * formula(values[out])
    i = positions[0]
    if formula is None:
        return lambda t, values, out, ins: t * values[ins[i]]
    if len(positions) == 1:
        return lambda t, values, out, ins: t * formula(values[ins[i]])
    return lambda t, values, out, ins: (
        t * formula(*[values[out if p == OUTPUT else ins[p]] for p in positions])
    )


def adjoint_step(op: Elementwise, kind: Kind, keep: bool) -> Step:
    terms = [(i, _scale(partial)) for i, partial in op.first(kind.active)]

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        g = state[out]
        if g is not None:
            if not keep:
                state[out] = None
            for i, scale in terms:
                part = g if scale is None else scale(g, sweep.values, out, ins)
                slot = ins[i]
                old = state[slot]
                state[slot] = part if old is None else old + part

    return step


def tangent_step(op: Elementwise, kind: Kind, spent: tuple[int, ...]) -> Step:
    terms = [(i, _scale(partial)) for i, partial in op.first(kind.active)]

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        result = None
        for i, scale in terms:
            t = state[ins[i]]
            if t is not None:
                if scale is not None:
                    t = scale(t, sweep.values, out, ins)
                result = t if result is None else result + t
        state[out] = result
        for i in spent:
            state[ins[i]] = None

    return step


def curvature_step(op: Elementwise, kind: Kind) -> Step:
    terms = [(i, j, _scale(p), _scale(p.of_tangent)) for i, j, p in op.second(kind.active)]

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        g, tangent = sweep.adjoint[out], sweep.tangent
        if g is not None:
            for i, j, scale, coscale in terms:
                t = tangent[ins[j]]
                if t is not None:
                    if coscale is not None:
                        t = coscale(t, sweep.values, out, ins)
                    part = (g if scale is None else scale(g, sweep.values, out, ins)) * t
                    slot = ins[i]
                    old = state[slot]
                    state[slot] = part if old is None else old + part

    return step

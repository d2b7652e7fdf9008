"""The reverse sweep."""

from __future__ import annotations

import numpy as np

from tapekit.graph.wiring import Slots
from tapekit.ops.base import Gather, Op, batch_of
from tapekit.ops.ownership import take
from tapekit.sweeps import elementwise_large, elementwise_small
from tapekit.sweeps.foreign import Foreign
from tapekit.sweeps.plan import Keep, Kind, Plan, Seeds, State
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Step, StepCache, Steps, Sweep, deliver


def run(
    store: Store,
    plan: Plan,
    seeds: Seeds,
    keep: Keep = Keep.NOTHING,
    progress: Progress = silent,
    state: State = None,
) -> State:
    """The adjoints of the plan's inputs, and those that `keep` names, by slot.

    Like the other sweeps, it can go on from the `state` that another part of the plan left.
    """
    state = plan.new_state() if state is None else state
    for slot, seed in seeds.items():
        state[slot] = seed
    if plan.foreign:
        store.last_adjoint = None  # Foreign blocks remember their last adjoint for their Hessian.
    steps = plan.steps(("adjoint", keep), lambda: _steps(plan, keep))
    return Sweep(store).run("adjoint", steps, state, progress)


def _steps(plan: Plan, keep: Keep) -> Steps:
    wiring, cache = plan.graph.wiring, StepCache.of(plan, pull_step)
    kept = plan.curved if keep is Keep.SECOND_ORDER else ()
    steps = []
    for node, kind in zip(reversed(plan.nodes), reversed(plan.kinds)):
        keeps = keep is Keep.EVERYTHING or node in kept
        step = Foreign(plan, node, keeps).adjoint if kind.op is None else cache[kind, keeps]
        steps.append((step, wiring.outputs[node][0], wiring.inputs[node]))
    return steps


def pull_step(kind: Kind, keep: bool) -> Step:
    """Moves the output's adjoint on to the operands. With `keep`, the output's stays as well."""
    if op := kind.plain_elementwise:
        build = elementwise_small.adjoint_step if kind.small else elementwise_large.adjoint_step
        return build(op, kind, keep)
    if isinstance(kind.op, Gather):
        return _gather_step(kind.op, keep)
    assert kind.op is not None
    return _general_step(kind.op, kind, keep)


def _general_step(op: Op, kind: Kind, keep: bool) -> Step:
    writes = op.in_place and kind.active[0]

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        if state[out] is None:
            return
        if writes:
            g = np.array(state[out], order="C") if keep else take(state, out)
        else:
            g = state[out]
            if not keep:
                state[out] = None
        values = sweep.values
        deliver(state, ins, op.pull(g, values[out], [values[s] for s in ins], kind.active), kind)

    return step


def _gather_step(op: Gather, keep: bool) -> Step:
    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        g, parent = state[out], ins[0]
        if g is None:
            return
        if not keep:
            state[out] = None
        if state[parent] is None:
            total = np.zeros(batch_of(g, op.shape) + op.operand_shape, g.dtype)
        else:
            total = take(state, parent)
        op.pull_into(total, g, [sweep.values[slot] for slot in ins])
        state[parent] = total if total.ndim else total[()]

    return step

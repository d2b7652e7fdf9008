"""The second-order reverse sweep: the derivative of the adjoint sweep along a tangent."""

from __future__ import annotations

from tapekit.graph.wiring import Slots
from tapekit.ops.base import Implicit
from tapekit.sweeps import elementwise_small
from tapekit.sweeps.adjoint import pull_step
from tapekit.sweeps.foreign import Foreign
from tapekit.sweeps.plan import Keep, Kind, Plan, Seeds, State
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Step, StepCache, Steps, Sweep, deliver


def prepare(store: Store, plan: Plan, adjoint: State) -> State:
    """Turn first-order adjoints into what `run` reads. It serves for any number of directions."""
    return Sweep(store).run("adjoint", plan.steps("multipliers", lambda: _solves(plan)), adjoint)


def run(
    store: Store,
    plan: Plan,
    prepared: State,
    tangent: State,
    seeds: Seeds,
    keep: Keep = Keep.NOTHING,
    progress: Progress = silent,
    state: State = None,
) -> State:
    """The second-order adjoints of the plan's inputs, or with `keep` of all its slots."""
    state = plan.new_state() if state is None else state
    for slot, seed in seeds.items():
        state[slot] = seed
    steps = plan.steps(("hessian", keep), lambda: _steps(plan, keep is Keep.EVERYTHING))
    return Sweep(store, prepared, tangent).run("Hessian", steps, state, progress)


def _solves(plan: Plan) -> Steps:
    graph, wiring = plan.graph, plan.graph.wiring

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        op, values = graph.ops[wiring.producer[out]], sweep.values
        if state[out] is not None and isinstance(op, Implicit):
            state[out] = op.multiplier(state[out], values[out], [values[slot] for slot in ins])

    implicit = {kind for kind in set(plan.kinds) if isinstance(kind.op, Implicit)}
    return [
        (step, wiring.outputs[node][0], wiring.inputs[node])
        for node, kind in zip(plan.nodes, plan.kinds)
        if kind in implicit and node in plan.curved
    ]


def _steps(plan: Plan, keep: bool) -> Steps:
    wiring, curved = plan.graph.wiring, plan.curved
    pulls, bends = StepCache.of(plan, pull_step), StepCache.of(plan, _curved_step)
    steps = []
    for node, kind in zip(reversed(plan.nodes), reversed(plan.kinds)):
        step: Step
        if kind.op is None:
            step = Foreign(plan, node, keep).hessian
        else:
            step = (bends if node in curved else pulls)[kind, keep]
        steps.append((step, wiring.outputs[node][0], wiring.inputs[node]))
    return steps


def _curved_step(kind: Kind, keep: bool) -> Step:
    pull = pull_step(kind, keep)
    if isinstance(kind.op, Implicit):
        return _implicit_step(kind.op, kind, pull, keep)
    op = kind.plain_elementwise if kind.small else None
    bend = elementwise_small.curvature_step(op, kind) if op else _curvature_step(kind)

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        pull(sweep, state, out, ins)
        bend(sweep, state, out, ins)

    return step


def _curvature_step(kind: Kind) -> Step:
    op = kind.op
    assert op is not None

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        g, ts, values = sweep.adjoint[out], [sweep.tangent[slot] for slot in ins], sweep.values
        if g is not None and any(t is not None for t in ts):
            parts = op.curvature(g, ts, values[out], [values[s] for s in ins], kind.active)
            deliver(state, ins, parts, kind)

    return step


def _implicit_step(op: Implicit, kind: Kind, pull: Step, keep: bool) -> Step:
    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        w, ty, values = sweep.adjoint[out], sweep.tangent[out], sweep.values
        if w is None or ty is None:
            pull(sweep, state, out, ins)
            return
        ts, xs = [sweep.tangent[slot] for slot in ins], [values[slot] for slot in ins]
        parts = op.second_order(state[out], w, ts, ty, values[out], xs, kind.active)
        if not keep:
            state[out] = None
        deliver(state, ins, parts, kind)

    return step

"""The tangent sweep, for one direction or a batch of them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tapekit.graph.wiring import Slots
from tapekit.ops.base import Shape, total
from tapekit.ops.ownership import take
from tapekit.sweeps import elementwise_large, elementwise_small
from tapekit.sweeps.foreign import Foreign
from tapekit.sweeps.foreign_values import summed
from tapekit.sweeps.plan import Keep, Kind, Plan, Seeds, State
from tapekit.sweeps.progress import Progress, silent
from tapekit.sweeps.store import Store
from tapekit.sweeps.sweep import Step, StepCache, Steps, Sweep, as_type


def run(
    store: Store,
    plan: Plan,
    seeds: Seeds,
    keep: Keep = Keep.NOTHING,
    progress: Progress = silent,
    columns: Sequence[Shape] | None = None,
    state: State = None,
) -> State:
    """The tangents of the plan's outputs, and those that `keep` names, by slot.

    A seed on a slot that the plan computes is added to what arrives there. With `columns`, seeds
    have a batch axis, and those of foreign types are lists.
    """
    state = plan.new_state() if state is None else state
    steps = plan.steps(("tangent", keep), lambda: _steps(plan, keep))
    inner = {s: t for s, t in seeds.items() if s in plan.active and s not in plan.free}
    for slot, seed in seeds.items():
        if slot not in inner:
            state[slot] = seed
    if inner:
        steps = _with_inner_seeds(plan, steps, inner)
    return Sweep(store, columns=columns).run("TLM", steps, state, progress)


def _steps(plan: Plan, keep: Keep) -> Steps:
    wiring, cache = plan.graph.wiring, StepCache.of(plan, _push_step)
    alive: set[int] = set()
    if keep is not Keep.EVERYTHING:
        kept: Collection[int] = plan.second_order_tangents if keep is Keep.SECOND_ORDER else ()
        alive = plan.active.difference(plan.outputs, kept)
    steps = []
    for node, kind in zip(reversed(plan.nodes), reversed(plan.kinds)):
        ins = wiring.inputs[node]
        step: Step
        if kind.op is None:
            step = Foreign(plan, node, spent=alive.intersection(ins + wiring.outputs[node])).tangent
        else:
            step = cache[kind, tuple([i for i, slot in enumerate(ins) if slot in alive])]
        alive.difference_update(ins)
        steps.append((step, wiring.outputs[node][0], ins))
    return steps[::-1]


def _push_step(kind: Kind, spent: tuple[int, ...]) -> Step:
    """Computes the output's tangent, and drops those of the operands at the `spent` positions."""
    if elementwise := kind.plain_elementwise:
        build = elementwise_small.tangent_step if kind.small else elementwise_large.tangent_step
        return build(elementwise, kind, spent)
    op = kind.op
    assert op is not None

    def step(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        ts = [state[slot] for slot in ins]
        for position in spent:
            state[ins[position]] = None
        if all(t is None for t in ts):
            return
        if op.in_place and ts[0] is not None:
            ts[0] = take(ts, 0)
        values = sweep.values
        t = op.push(ts, values[out], [values[slot] for slot in ins])
        state[out] = as_type(t, kind.complex[-1]) if kind.complex and t is not None else t

    return step


def _with_inner_seeds(plan: Plan, steps: Steps, seeds: Seeds) -> Steps:
    def add_seed(sweep: Sweep, state: State, out: int, ins: Slots) -> None:
        old, seed = state[out], seeds[out]
        if plan.graph.specs[out] is not None:
            state[out] = total((old, seed))
        elif sweep.columns is None or old is None:
            state[out] = summed(old, seed)
        else:
            state[out] = [summed(a, b) for a, b in zip(old, seed)]

    outputs, extended = plan.graph.wiring.outputs, []
    for node, step in zip(plan.nodes, steps):
        extended.append(step)
        extended += [(add_seed, slot, ()) for slot in outputs[node] if slot in seeds]
    return extended

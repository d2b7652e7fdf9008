"""What the graph of a loop keeps for each further operation, beside the values."""

import gc
import sys
import tracemalloc
from functools import partial

from checkpoint_schedules import MultistageCheckpointSchedule

import tapekit as tk
from benchmarks import explicit_models, implicit_models
from benchmarks.cases import library
from benchmarks.harness import Row


def values_bytes(f):
    """The arrays and numbers that the tape holds for its derivatives."""
    sizes = {}
    for value in f._path.store.values:
        while value is not None:
            sizes[id(value)], value = sys.getsizeof(value), getattr(value, "base", None)
    return sum(sizes.values())


def in_time_steps(tape):
    """The taped library, whose outermost loop goes through `timestepper`."""
    lib, depth = library("taped"), 0

    def loop(step, state, count):
        nonlocal depth
        depth += 1
        for i in tape.timestepper(range(int(count))) if depth == 1 else range(int(count)):
            state = step(state, i)
        depth -= 1
        return state

    return type(lib)(**{**vars(lib), "loop": loop})


def after_a_gradient(case, schedule):
    """The number of operations, and the bytes that are not values."""
    gc.collect()
    tracemalloc.start()
    with tk.push_tape() as tape:
        if schedule:
            tape.enable_checkpointing(schedule)
        control = tk.Control(m := tk.array(case.point))
        lib = in_time_steps(tape) if schedule else library("taped")
        f = tk.ReducedFunctional(case.model(lib, m), control)
    f.derivative()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return len(f._path.store.graph.ops), held - values_bytes(f)


def rows():
    def cavity(steps, snapshots=None):
        schedule = snapshots and MultistageCheckpointSchedule(steps, snapshots, 0)
        return after_a_gradient(explicit_models.cavity(steps / 100, n=9), schedule)

    def thomas(steps):
        return after_a_gradient(implicit_models.thomas(steps / 50, n=30), None)

    for work, measure in [
        ("`cavity` on 9²", cavity),
        ("`cavity` on 9² with 10 snapshots", partial(cavity, snapshots=10)),
        ("`thomas` on 30 cells", thomas),
    ]:
        measure(12)  # This loads modules, and fills caches.
        (few, less), (many, more) = measure(40), measure(80)
        detail = f"from {few:,} to {many:,} operations"
        work = f"The graph of {work}, after a gradient"
        yield Row(work, (more - less) / (many - few), "bytes for each", 50, detail=detail)

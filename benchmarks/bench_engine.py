"""The cost of each block, against pyadjoint, and how it grows with the tape."""

from functools import partial

import numpy as np

import tapekit as tk
from benchmarks import workloads
from benchmarks.harness import Row, best_of, milliseconds, peak_bytes
from benchmarks.recording import on_pyadjoint, on_tapekit, pyadjoint_tape, tapekit_tape


def sweeps(f):
    one = tk.AdjFloat(1.0)
    return {
        "replay": lambda: f(0.6),
        "gradient": f.derivative,
        "tangent": lambda: f.tlm(one),
        "Hessian action": lambda: f.hessian(one),
    }


def together(f):
    return f(0.6), f.derivative(), f.hessian(tk.AdjFloat(1.0))


def chain_rows():
    model, x0 = workloads.chain()
    recordings = [partial(pyadjoint_tape, model, x0)]
    recordings += [partial(tapekit_tape, model, x0, make) for make in (tk.array, tk.AdjFloat)]
    theirs, *ours = best_of(*recordings, repeats=3)
    for kind, time in zip(("a 0-d `Array`", "`AdjFloat`"), ours):
        detail = milliseconds(tapekit=time, pyadjoint=theirs)
        yield Row(f"`chain` on {kind}: recording", time / theirs, "× pyadjoint", 1, detail=detail)
    theirs, ours = best_of(
        lambda: together(on_pyadjoint(model, x0)),
        lambda: together(on_tapekit(model, x0, tk.AdjFloat)),
        repeats=1,
    )
    work = "`chain` on `AdjFloat`: recording, and the first replay, gradient and Hessian action"
    yield Row(
        work, ours / theirs, "× pyadjoint", detail=milliseconds(tapekit=ours, pyadjoint=theirs)
    )
    peer, on_array = on_pyadjoint(model, x0), on_tapekit(model, x0)
    on_float = on_tapekit(model, x0, tk.AdjFloat)
    theirs, ours = best_of(lambda: together(peer), lambda: together(on_array), repeats=3)
    work = "`chain` on a 0-d `Array`: replay, gradient and Hessian action"
    detail = milliseconds(tapekit=ours, pyadjoint=theirs)
    yield Row(work, theirs / ours, "× as fast as pyadjoint", at_least=8, detail=detail)
    for (name, their_sweep), our_sweep in zip(sweeps(peer).items(), sweeps(on_float).values()):
        theirs, ours = best_of(their_sweep, our_sweep, repeats=2)
        detail = milliseconds(tapekit=ours, pyadjoint=theirs)
        yield Row(f"`chain` on `AdjFloat`: {name}", ours / theirs, "× pyadjoint", 1, detail=detail)


def pruning_rows():
    model, x0 = workloads.chain()

    def two_blocks(x):
        model(x)
        return x * x + x

    peer, f = on_pyadjoint(two_blocks, x0), on_tapekit(two_blocks, x0, tk.AdjFloat)
    for name in ("replay", "gradient"):
        theirs, ours = best_of(sweeps(peer)[name], sweeps(f)[name], repeats=3)
        work = f"A repeated {name} that needs 2 blocks of 100,000"
        detail = milliseconds(tapekit=ours, pyadjoint=theirs)
        yield Row(work, theirs / ours, "× as fast as pyadjoint", at_least=100, detail=detail)


def growing(kind, count):
    def model(x, steps):
        tape, y = tk.get_working_tape(), x
        for i in steps(range(count)) if kind == "steps" else range(count):
            with tape.name_scope(f"part {i}" if kind == "scopes" else None):
                y = y + 1e-4 * (x - y * y)
        return np.sum(y)

    return on_tapekit(model, np.full(3, 0.5), with_steps=True)


def all_sweeps(f):
    x = np.full(3, 0.6)
    return f(x), f.derivative(), f.tlm(x), f.hessian(x)


def scaling_rows():
    for kind in ("blocks", "scopes", "steps"):
        records = [partial(growing, kind, count) for count in (1000, 10_000)]
        small, large = best_of(*records, repeats=3)
        yield Row(f"Ten times the {kind}: recording", large / small, "× the time", 13)
        small, large = best_of(*(partial(all_sweeps, record()) for record in records))
        yield Row(f"Ten times the {kind}: sweeps", large / small, "× the time", 13)
        small, large = (
            peak_bytes(lambda record=record: all_sweeps(record())) for record in records
        )
        yield Row(f"Ten times the {kind}: recording and sweeps", large / small, "× the memory", 13)


def rows():
    yield from chain_rows()
    yield from pruning_rows()
    yield from scaling_rows()

"""Models from several fields, each against its strongest peer.

`python -m benchmarks.bench_models NAME ...` runs some of them.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from typing import NamedTuple

from benchmarks import explicit_models, further_models, implicit_models, racing
from benchmarks.cases import library
from benchmarks.harness import Row, milliseconds, print_rows


class Entry(NamedTuple):
    """A model and its targets."""

    build: Callable
    warm: float
    """The least speed over the best peer's. Without a peer, the most time over a plain run's."""
    tenth: float | None = 1
    """The most time to the tenth derivative, over the best peer's."""
    compiling: float | None = None
    """The most time for `compile()`, over JAX's."""
    imports: tuple[str, ...] = ()
    """What it would otherwise import while it is timed."""


ENTRIES = {
    "spectral": Entry(explicit_models.spectral, 1.2),
    "particles": Entry(explicit_models.particles, 2),
    "closure": Entry(explicit_models.closure, 1.5),
    "diffusion_sin": Entry(partial(explicit_models.diffusion, "sin"), 2, tenth=None),
    "diffusion_log1p": Entry(partial(explicit_models.diffusion, "log1p"), 2, tenth=None),
    "acoustic": Entry(explicit_models.acoustic, 1.5, compiling=2, imports=("devito",)),
    "boltzmann": Entry(explicit_models.boltzmann, 3.6, compiling=2),
    "cavity": Entry(explicit_models.cavity, 4.7, tenth=2, compiling=2),
    "molecules": Entry(further_models.molecules, 2),
    "smoke": Entry(further_models.smoke, 2),
    "galerkin": Entry(further_models.galerkin, 2),
    "thomas": Entry(implicit_models.thomas, 1.2, tenth=4),
    "jacobian": Entry(explicit_models.jacobian, 2),
    "hessian": Entry(explicit_models.hessian, 2),
    "transient_fem": Entry(implicit_models.transient_fem, 0.3, imports=("tapekit.fem",)),
}


def best(runs, key):
    """The name of the quickest run, and its time."""
    return min(((name, getattr(run, key)) for name, run in runs.items()), key=lambda pair: pair[1])


def rows_of(name):
    entry = ENTRIES[name]
    racing.start_compilers()
    for module in entry.imports:
        import_module(module)
    case = entry.build()
    ours, theirs = racing.race(case)
    work = f"`{name}`: value and {case.derivative.replace('j', 'J').replace('h', 'H')}"
    if not theirs:
        plain = racing.warm(partial(case.model, library("plain"), case.point))
        mode, time = best(ours, "warm")
        detail = milliseconds(**{mode: time}, plain=plain)
        return [Row(work, time / plain, "× plain", at_most=entry.warm, detail=detail)]

    def compared(ours, theirs, key):
        (mode, time), (peer, other) = best(ours, key), best(theirs, key)
        return time / other, peer.split()[0], milliseconds(**{mode: time, peer: other})

    ratio, peer, detail = compared(ours, theirs, "warm")
    rows = [Row(work, 1 / ratio, f"× {peer}'s speed", at_least=entry.warm, detail=detail)]
    if entry.compiling:
        jax = {peer: run for peer, run in theirs.items() if peer.startswith("JAX")}
        ratio, peer, detail = compared({"tapekit": ours["compiled"]}, jax, "setup")
        work = f"`{name}`: `compile()` with an empty cache"
        rows.append(Row(work, ratio, f"× {peer}", at_most=entry.compiling, detail=detail))
    if entry.tenth:
        ratio, peer, detail = compared(ours, theirs, "tenth")
        work = f"`{name}`: from nothing to the tenth derivative"
        rows.append(Row(work, ratio, f"× {peer}", at_most=entry.tenth, detail=detail))
    return rows


def rows(names=ENTRIES):
    # A process reuses its kernels, so each model gets a new one.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            yield from pool.submit(rows_of, name).result()


if __name__ == "__main__":
    print_rows(rows(sys.argv[1:] or ENTRIES))

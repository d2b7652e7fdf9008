"""Models by `tapekit.scan`: how their start grows with their length, and their warm gradients.

`python -m benchmarks.bench_scan NAME ...` runs some of the rows, with `growth` for the first.
"""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks import racing
from benchmarks.bench_models import ENTRIES, best
from benchmarks.cases import Case, library
from benchmarks.explicit_models import cavity
from benchmarks.harness import Row, milliseconds, print_rows


def scanned(case):
    return replace(case, model=lambda _, point: case.model(library("scanned"), point))


def start_of(scale):
    """The time to record and compile `cavity` with an empty cache, less that of its steps."""
    from tapekit.sweeps.scans import Loop

    tiny = Case(lambda lib, x: lib.np.sum(lib.loop(lambda u, _: u * u + x, x, 9)), [0.0, 0.0])
    racing.record(scanned(tiny)).compile()
    case, run, steps = scanned(cavity(scale)), Loop.apply, []

    def timed_run(loop, *operands):
        loop.saving(None)  # The body's derivative is a part of recording.
        elapsed, result = racing.timed(run, loop, *operands)
        steps.append(elapsed)
        return result

    with TemporaryDirectory() as empty, patch.dict(os.environ, TAPEKIT_CACHE_DIR=empty):
        start = time.perf_counter()
        with patch.object(Loop, "apply", timed_run):
            f = racing.record(case)
        f.compile()
        return time.perf_counter() - start - steps[-1]


def growth(pool):
    pairs = [[pool.submit(start_of, scale).result() for scale in (1, 100)] for _ in range(2)]
    short, long = map(min, zip(*pairs))
    work = "`cavity` by `scan`: recording and compiling 10,000 steps, apart from running them"
    detail = milliseconds(**{"10,000 steps": long, "100 steps": short})
    return Row(work, long / short, "× 100 steps", at_most=1.2, detail=detail)


def warm_rows(name):
    racing.start_compilers()
    case = ENTRIES[name].build()
    ours, peers = racing.race(scanned(case))
    loops, found = racing.run_tapekit(case), []
    for mode, run in ours.items():
        work = f"`{name}` by `scan`, {mode}: value and gradient"
        detail = milliseconds(scan=run.warm, Python_loop=loops[mode].warm)
        found.append(Row(work, run.warm / loops[mode].warm, "× the Python loop", detail=detail))
    for key, work in (
        ("warm", "value and gradient"),
        ("tenth", "from nothing to the tenth gradient"),
    ):
        (mode, own), (peer, other) = best(ours, key), best(peers, key)
        detail = milliseconds(**{mode: own, peer: other})
        unit = f"× {peer.split()[0]}"
        found.append(Row(f"`{name}` by `scan`: {work}", own / other, unit, detail=detail))
    return found


def rows(names=("growth", "cavity", "thomas", "closure")):
    # A process reuses its kernels, so each run gets a new one.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            yield from [growth(pool)] if name == "growth" else pool.submit(warm_rows, name).result()


if __name__ == "__main__":
    print_rows(rows(*[sys.argv[1:]] * bool(sys.argv[1:])))

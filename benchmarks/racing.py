"""Times a `Case` on tapekit and on its peers: from nothing, and warm."""

import gc
import os
import time
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from benchmarks.cases import Case, jax_peer, library, noise
from benchmarks.recording import on_tapekit


@dataclass
class Run:
    """Times in seconds."""

    setup: float
    """Recording, for the interpreter, and otherwise compiling."""
    first: float
    """From nothing to the first derivative."""
    warm: float
    """A value and its derivative."""
    result: np.ndarray
    planning: float = 0
    """What the first replay costs beyond a warm one."""

    @property
    def tenth(self):
        return self.first + self.planning + 9 * self.warm


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def warm(function, budget=0.5):
    """The best of as many runs as fit in the budget, from one to ten."""
    times = []
    while sum(times) < budget and len(times) < 10:
        times.append(timed(function)[0])
    return min(times)


def moving(function, point):
    """Calls `function` at a new point each time, so that nothing can be kept from the last call."""
    points = cycle([point * (1 + 1e-4 * k) for k in range(1, 8)])
    return lambda: function(next(points))


def record(case):
    return on_tapekit(partial(case.model, library("taped")), case.point)


def differentiate(case, f, point=None):
    if point is not None:
        f(point)
    if case.derivative == "hessian":
        return np.array([f.hessian(v) for v in np.eye(case.point.size)])
    return f.jacobian() if case.derivative == "jacobian" else f.derivative()


def run_tapekit(case):
    """A `Run` for each mode. The kernel cache is empty."""
    recording, f = timed(record, case)
    first, result = timed(differentiate, case, f)
    elsewhere = moving(partial(differentiate, case, f), case.point)
    second, each = timed(elsewhere)[0], warm(elsewhere)
    interpreted = Run(recording, recording + first, each, result, max(0, second - each))
    with TemporaryDirectory() as empty, patch.dict(os.environ, TAPEKIT_CACHE_DIR=empty):
        compiling = timed(f.compile)[0]
        (first, result), each = timed(differentiate, case, f, case.point), warm(elsewhere)
    compiled = Run(compiling, recording + compiling + first, each, result)
    return {"interpreted": interpreted, "compiled": compiled}


def run_peer(build, point):
    gc.collect()
    building, function = timed(build)
    first, result = timed(function, point)
    each = warm(moving(function, point))
    return Run(building + first - each, building + first, each, result)


def start_compilers():
    """Pays what each library costs once in a process, so that no case is charged for it."""
    tiny = Case(lambda lib, x: lib.np.sum(lib.loop(lambda u, _: u * u + x, x, 9)), np.zeros(3))
    run_tapekit(tiny)
    jax_peer(tiny.model)(tiny.point)


def race(case):
    """The runs of tapekit and those of the peers, whose results agree. Without a peer, tapekit's
    agree with a difference of the plain model."""
    ours = run_tapekit(case)
    theirs = {name: run_peer(build, case.point) for name, build in case.peers.items()}
    pairs = [(a.result, b.result) for a in ours.values() for b in theirs.values()]
    if not theirs:
        plain, v = partial(case.model, library("plain")), 1e-5 * noise(*case.point.shape, seed=2)
        slope = (plain(case.point + v) - plain(case.point - v)) / 2
        pairs = [(np.sum(run.result * v), slope) for run in ours.values()]
    for found, expected in pairs:
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        assert error < case.tolerance, f"The derivatives differ by {error:.0e}."
    return ours, theirs

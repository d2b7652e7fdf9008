"""Eight `wave` sources on two ranks, against one rank and against two unconnected processes."""

import os
import shutil
import subprocess
import sys
import sysconfig

from benchmarks import workloads
from benchmarks.harness import Row, milliseconds, seconds

SOURCES, GRID, STEPS, REPEATS = 8, 256, 500, 3


def source(number):
    import tapekit as tk

    model, c0 = workloads.wave(GRID, STEPS)
    with tk.push_tape() as tape:
        c = tk.array(c0)
        # The workload's source is fixed, so the medium moves beneath it.
        J = model(c[:, [*range(number, GRID), *range(number)]], steps=tape.timestepper)
    return tk.ReducedFunctional(J, tk.Control(c)), 1.01 * c0


def time_on_each_rank():
    """Prints the best time of the ensemble, and that of the same shares without any exchange."""
    from mpi4py import MPI

    from tapekit.mpi import EnsembleFunctional

    comm = MPI.COMM_WORLD
    share, points = zip(*map(source, range(comm.rank, SOURCES, comm.size)))
    ensemble = EnsembleFunctional(share, comm)

    def slowest_rank(functionals):
        comm.Barrier()
        elapsed = seconds(lambda: [(f(points[0]), f.derivative()) for f in functionals])
        return comm.allreduce(elapsed, MPI.MAX)

    rounds = [(slowest_rank([ensemble]), slowest_rank(share)) for _ in range(REPEATS)]
    if comm.rank == 0:
        print(*map(min, zip(*rounds)))


def launch(ranks):
    launcher = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    command = [launcher, "-n", str(ranks), sys.executable, "-m", "benchmarks.bench_ensemble"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return map(float, subprocess.check_output(command, env=environment).split())


def rows():
    (one, _), (two, unconnected) = launch(1), launch(2)
    yield Row(
        "Eight `wave` sources, replay and gradient: two ranks against one",
        one / two,
        "× as fast",
        at_least=round(min(1.7, 0.9 * one / unconnected), 2),
        detail=milliseconds(one_rank=one, two_ranks=two, two_independent_processes=unconnected)
        + "; the target is 1.7, or 90% of what the independent processes reach",
    )


if __name__ == "__main__":
    time_on_each_rank()

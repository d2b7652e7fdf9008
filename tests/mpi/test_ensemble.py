"""EnsembleFunctional under a real launcher. The checks themselves are in ensemble_ranks.py."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CHECKS = [
    "uneven_shares",
    "a_tape_for_each_source",
    "other_kinds_of_tape",
    "another_communicator",
    "own_types_and_weights",
    "weights_stay_at_their_point",
    "a_result_that_enters_a_recording",
    "optimisers",
    "tapekits_own_optimiser",
    "a_rank_that_fails",
    "an_exception_that_cannot_be_sent",
    "ranks_that_disagree",
    "functionals_that_do_not_fit",
]


def test_two_ranks(program):
    """One launch serves all checks. The last leaves a rank waiting for one that has failed."""
    launcher = program(str(Path(sysconfig.get_path("scripts"), "mpiexec")), "mpiexec")
    paths = os.pathsep.join(map(str, [HERE.parent.parent, HERE.parent / "tape"]))
    script = [sys.executable, HERE / "ensemble_ranks.py", *CHECKS, "an_uncaught_exception"]
    run = subprocess.run(
        [launcher, "-n", "2", *script],
        env={**os.environ, "PYTHONPATH": paths, "MPIEXEC_TIMEOUT": "150"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    for name in CHECKS:
        if run.stdout.count(f"passed {name}\n") != 2:
            pytest.fail(f"{name} did not pass on both ranks:\n{run.stderr}")
    assert run.returncode != 0 and "timed out" not in run.stdout + run.stderr
    assert "OSError: the plot could not be saved" in run.stderr
    assert "MPI_Abort" in run.stderr

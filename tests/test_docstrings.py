"""Each public name's docstring gives its arguments, its result and an example that runs."""

import subprocess
import sys
from pathlib import Path

import docstrings
import pytest

import tapekit as tk

PUBLIC = docstrings.methods(tk.Tape) | docstrings.methods(tk.ReducedFunctional)
for module in "tapekit", "tapekit.errors", "tapekit.fem", "tapekit.solvers":
    PUBLIC |= docstrings.public(module)


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_all_three_parts(name):
    assert docstrings.missing(PUBLIC[name]) == []


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tk.set_working_tape():
        report = docstrings.failures(PUBLIC[name])
    assert not report, report


def test_those_of_mpi(monkeypatch):
    """In another process: one that has started MPI cannot launch ranks."""
    monkeypatch.setenv("PYTHONPATH", str(Path(tk.__file__).parent.parent))
    command = [sys.executable, docstrings.__file__, "tapekit.mpi"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.stdout == "tapekit.mpi.EnsembleFunctional passed\n", run.stderr


def test_the_checks_can_fail():
    def bare(x, y):
        """Its text names x and y.

        Args:
            x: A number.
        """

    def wrong():
        """
        >>> 1 + 1
        3
        """

    assert docstrings.missing(bare) == ["argument y", "result", "example"]
    assert "Expected:\n    3" in docstrings.failures(wrong)
    assert {"tapekit.trace", "tapekit.errors.SolveError", "Tape.recompute"} <= PUBLIC.keys()

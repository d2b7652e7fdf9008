"""Each public name's docstring gives its arguments, its result and an example that runs."""

import re
import subprocess
import sys
from pathlib import Path

import docstrings
import pytest

import tapekit as tk

PUBLIC = docstrings.methods(tk.Tape) | docstrings.methods(tk.ReducedFunctional)
for module in "tapekit", "tapekit.clients", "tapekit.errors", "tapekit.fem", "tapekit.solvers":
    PUBLIC |= docstrings.public(module)

EXAMPLES = list(docstrings.examples())
RUN_APART = {"jax", "mpi", "tensorflow", "torch"}
"""The tests of these rooms run the examples of their public names, where their library is."""
DOCS = docstrings.PACKAGE.parent / "docs"


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_all_three_parts(name):
    assert docstrings.missing(PUBLIC[name]) == []


@pytest.mark.parametrize(
    "text",
    [pytest.param(text, id=name) for room, name, text in EXAMPLES if room not in RUN_APART],
)
def test_its_example_runs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tk.set_working_tape():
        report = docstrings.failures(text)
    assert not report, report


def test_the_examples_that_run_apart_are_all_of_public_names():
    for room, name, _ in EXAMPLES:
        if room in RUN_APART:
            source = (docstrings.PACKAGE / room / "__init__.py").read_text()
            assert f'"{name.partition(".")[2]}"' in source.partition("__all__")[2]


def test_the_reference_has_each_public_module_and_name():
    pages = "".join(page.read_text() for page in DOCS.glob("reference/*.rst"))
    modules = {f"tapekit.{name}" for name in set(dir(tk)) - set(tk.__all__) if name[0] != "_"}
    assert set(re.findall(r"automodule:: (\S+)", pages)) == {"tapekit", "tapekit.skfem", *modules}
    borrowed = {name for name in tk.__all__ if not docstrings.is_own(getattr(tk, name))}
    own = set(re.findall(r"auto(?:class|function):: (?:tapekit\.)?(\w+)$", pages, re.MULTILINE))
    assert own | {"TapeError"} == set(tk.__all__) - borrowed
    table = (DOCS / "api.md").read_text().partition("## Names from pyadjoint")[2]
    assert set(re.findall(r"(?:^\||`,) `(\w+)\(", table, re.MULTILINE)) == borrowed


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
    assert {thing.__doc__.partition("\n")[0] for thing in PUBLIC.values()} <= {
        text.partition("\n")[0] for *_, text in EXAMPLES
    }

"""Programs without labels, in the words of their own source."""

import contextlib
import functools
import gc
import pickle
import re
import runpy
import sys
import weakref
from pathlib import Path

import finite_volumes
import numpy as np
import pytest
from models import functional
from test_pictures import drawn, exported  # noqa: F401

import tapekit as tk

SCRIPTS = sorted((Path(__file__).parent.parent / "models").glob("*.py"))


def tree(viewed, depth=None):
    """The first column of the summary, with a space for each level."""
    rows = [re.match(r"(\W*─ )(.*?)(  |$)", row) for row in viewed.summary(depth).splitlines()[2:]]
    return [" " * (len(row[1]) // 3 - 1) + row[2] for row in rows]


def body(model, **options):
    return tree(functional(model, [0.5, 0.7], **options))[1:-1]


def wiggle(u):
    return np.sin(u) * u


def test_a_solver_reads_as_its_functions_loops_and_statements(drawn):  # noqa: F811
    f = finite_volumes.record()
    rows = tree(f)
    assert [row for row in rows if re.fullmatch(r" *\w+|for.*", row)] == [
        "u0",
        "for _ in range(n_steps) × 200",
        " step",
        "  reconstruct",
        "   minmod",
        "  rusanov",
        "   flux",
        "   flux",
        "energy",
    ]
    assert "   speed = np.maximum(abs(left), abs(right))" in rows
    assert "    maximum" in tree(f, 4) and "    maximum" not in rows
    assert {"slope", "left, right", "F", "u"} <= {
        line.strip() for line in drawn(f)
    }  # On the edges.
    assert [row.name for row in f.profile().rows[1:]] == [row.strip() for row in rows]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_first_view_of_a_script_is_small_and_names_its_functions(script, tmp_path):
    source, names = script.read_text(), {}
    source = re.sub(r"^(import|from) (numpy|scipy)\b", r"\1 tapekit.\2", source, flags=re.M)
    exec(compile(source, str(script), "exec"), names)
    f = tk.trace(names["model"], np.array(names["start"]))
    drawing = f.visualise(tmp_path / "a.dot").read_text()
    assert 5 < len(re.findall(r"^\s*n\w+ \[", drawing, flags=re.M)) <= 40
    assert "repeated" not in drawing and "blocks 1" not in drawing
    (parameter,) = re.findall(r"^def model\((\w+)\)", source, flags=re.M)
    assert tree(f)[0] == parameter and "model" not in tree(f)


def test_each_run_of_a_function_in_a_loop_is_a_step():
    def sweep(u):
        for _ in range(3):
            u = wiggle(u)
        return u

    def model(u):
        for _ in range(5):
            u = sweep(u)
        return np.sum(u)

    assert body(model) == [
        "for _ in range(5) × 5",
        " sweep",
        "  for _ in range(3) × 3",
        "   wiggle",
        "    return np.sin(u) * u",
        "return np.sum(u)",
    ]


def test_a_loop_around_one_operation_counts_its_turns():
    def model(u):
        for _ in range(50):
            u = np.sin(u)
        return np.sum(u)

    assert body(model) == ["for _ in range(50) × 50", " u = np.sin(u)", "return np.sum(u)"]


def test_scopes_and_time_steps_merge_with_the_calls():
    @contextlib.contextmanager
    def stage(name):
        with tk.get_working_tape().name_scope(name):
            yield

    def run(u, steps):
        for _ in steps(range(4)):
            with stage("physics"):
                u = wiggle(u)
        return u

    def model(u, steps):
        with tk.record_tape_block("forward"):
            u = run(u, steps)
        return np.sum(u)

    assert body(model, steps=True)[:5] == [
        "forward (sub-tape)",
        " run",
        "  steps 0–3 × 4",
        "   physics",
        "    wiggle",
    ]


def test_methods_lambdas_decorators_comprehensions_and_generators():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*arguments, **options):
            return function(*arguments, **options)

        return wrapper

    class Spring:
        @logged
        def force(self, u):
            return -2 * u

    def states(u):
        while True:
            yield (u := np.cos(u))

    double = lambda u: u + u  # noqa: E731

    def model(u):
        for _ in range(3):
            u = Spring().force(u)
        u = sum([double(u) * k for k in (1, 2)])
        for _, state in zip(range(4), states(u)):
            total = np.sum(state)
        return total

    rows = body(model)
    assert rows[:3] == ["for _ in range(3) × 3", " Spring.force", "  return -2 * u"]
    assert rows[3:5] == ["double", " u + u"]
    assert rows[-4:] == [
        "for _, state in zip(range(4), states(u)) × 4",
        " states",
        "  yield (u := np.cos(u))",
        " total = np.sum(state)",
    ]


def test_a_librarys_function_is_a_scope_unless_it_is_one_block():
    from skfem.helpers import det, dot

    assert body(lambda u: det(np.outer(u, u)))[1:3] == ["det", " slice"]
    assert body(lambda u: 2 * dot(u, u)) == ["dot(u, u)", "2 * dot(u, u)"]


def test_a_recorded_gradient_and_a_called_functional_are_scopes():
    def energy(u):
        return np.sum(u**4)

    inner = tk.trace(energy, np.ones(2))

    def model(u):
        force = tk.grad(energy)(u)
        return inner(force)

    rows = body(model)
    assert {" energy", " gradient of energy", " functional"} <= set(rows)
    assert rows.count("  return np.sum(u**4)") == 2


def test_without_source_operations_keep_their_names_and_loops_still_fold():
    names = {"np": np}
    exec("def f(u):\n for _ in range(30): u = np.sin(u) * u\n return np.sum(u)", names)
    assert body(names["f"]) == ["repeated × 30", " sin", " multiply", "sum"]


def test_a_file_that_was_edited_after_it_ran_is_not_quoted(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("def model(u):\n    return (u * u).sum()\n")
    f = functional(runpy.run_path(str(script))["model"], [0.5, 0.7])
    assert tree(f)[1] == "return (u * u).sum()"
    script.write_text("def other(u):\n    return (u + u).max()\n\n")
    assert tree(f)[1:3] == ["multiply", "sum"]


def test_source_is_text_in_every_format(drawn, exported):  # noqa: F811
    def model(δ):
        return np.sum(δ * len('<b>"&\\N/'))

    f, text = functional(model, [1.0]), r"""return np.sum(δ * len('<b>"&\\N/'))"""
    assert text in drawn(f) and text in f.summary()
    cards = [node.attr["statement"].placeholder for node in exported(f).values()]
    assert cards.count(text) == 2


def test_an_error_names_the_functions_around_its_block():
    def limit(u):
        return u if u[0] > 0 else -u

    f = functional(lambda u: np.sum(limit(wiggle(u))), [0.5])
    with pytest.raises(tk.TapeError, match="in scope 'limit'"):
        f([4.0])


def test_a_pickle_keeps_the_tree():
    f = finite_volumes.record(5)
    assert tree(pickle.loads(pickle.dumps(f)))[1:-1] == tree(f)[1:-1]


def test_the_tree_is_the_same_under_a_debugger():
    old = sys.gettrace()
    sys.settrace(lambda *event: None)
    try:
        traced = finite_volumes.record(5)
    finally:
        sys.settrace(old)
    assert tree(traced) == tree(finite_volumes.record(5))


def test_no_local_outlives_its_function():
    def model(u):
        local = set()
        held.append(weakref.ref(local))
        return np.sum(u)

    held = []
    gc.disable()
    try:
        f = functional(model, [1.0])
        assert held[0]() is None and f([2.0]) == 2
    finally:
        gc.enable()

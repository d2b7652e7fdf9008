"""The exports, read back without a browser."""

import inspect
import json
import os
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from collections import Counter, defaultdict

import numpy as np
import pyadjoint
import pytest
from models import (
    AWKWARD,
    Cube,
    awkward,
    cube,
    functional,
    minimal_surface,
    poisson,
    wave,
    zero_gradients,
)
from tensorboard.compat.proto import event_pb2, graph_pb2
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

import tapekit as tk
from benchmarks import workloads


def events(logdir):
    """Those of the newest file, through TensorBoard's reader, which tests each checksum."""
    path = max(logdir.glob("*/events.out.tfevents.*"), key=lambda path: path.name)
    reader = pywrap_tensorflow.PyRecordReader_New(str(path))
    while True:
        try:
            reader.GetNext()
        except errors.OutOfRangeError:
            return
        yield event_pb2.Event.FromString(reader.record())


@pytest.fixture
def exported(tmp_path):
    """The nodes of a tape's or a functional's graph, by name."""

    def export(viewed):
        (data,) = [e.graph_def for e in events(viewed.visualise(tmp_path)) if e.graph_def]
        nodes = graph_pb2.GraphDef.FromString(data).node
        assert len({node.name for node in nodes}) == len(nodes)
        for node in nodes:
            node.name, *node.input[:] = (n.replace("\xa0", " ") for n in (node.name, *node.input))
        return {node.name: node for node in nodes}

    return export


@pytest.fixture
def drawn(tmp_path, program):
    """The lines of text in an SVG drawing."""

    def draw(viewed, **options):
        program("dot")
        root = ElementTree.parse(viewed.visualise(tmp_path / "a.svg", **options))
        return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]

    return draw


def widest_scope(names):
    children = defaultdict(set)
    for parts in (name.split("/") for name in names):
        for depth, part in enumerate(parts):
            children[tuple(parts[:depth])].add(part)
    return max(map(len, children.values()))


def random_tape(rng):
    """Each block and each input has a name of its own."""
    with tk.push_tape() as tape:
        values = [tk.array(1.0, name=f"x{i}") for i in range(rng.integers(1, 25))]

        def grow(depth):
            for _ in range(rng.integers(1, 5 if depth else 50)):
                if depth > 2 or rng.random() < 0.7:
                    block = Cube()
                    block.tf_name = f"b{len(values)}"
                    for i in rng.integers(len(values), size=rng.integers(1, 4)):
                        block.add_dependency(values[i])
                    tape.add_block(block)
                    for _ in range(rng.integers(1, 3)):
                        values.append(tk.AdjFloat(1.0))
                        block.add_output(values[-1].create_block_variable())
                elif rng.random() < 0.3:
                    for _ in tape.timestepper(range(rng.integers(1, 4))):
                        grow(depth + 1)
                else:
                    with (tape.name_scope if rng.random() < 0.5 else tk.record_tape_block)("s"):
                        grow(depth + 1)

        grow(0)
    return tape


@pytest.mark.parametrize("seed", range(8))
def test_the_edges_are_the_dependencies_of_the_tape(seed, exported):
    tape = random_tape(np.random.default_rng(seed))
    blocks, nodes = tape.get_blocks(flat=True), exported(tape)
    makers = {
        variable: block.tf_name + (f":{port}" if port else "")
        for block in blocks
        for port, variable in enumerate(block.get_outputs())
    }
    expected = {
        block.tf_name: [makers.get(v) or v.tf_name for v in block.get_dependencies()]
        for block in blocks
    }
    found = {
        name.rpartition("/")[2]: [source.rpartition("/")[2] for source in node.input]
        for name, node in nodes.items()
        if node.op != "Value"
    }
    assert found == expected
    assert {s.partition(":")[0] for node in nodes.values() for s in node.input} <= nodes.keys()
    assert widest_scope(nodes) <= 30
    assert f"{len(blocks)} blocks" in tape.summary().splitlines()[1]


@pytest.mark.parametrize("seed", [4, 27])
def test_a_tangle_can_be_drawn(seed, drawn):
    assert len(drawn(random_tape(np.random.default_rng(seed)), depth=9)) > 100


def test_scopes_close_until_the_edges_can_be_laid_out(tmp_path):
    rng = np.random.default_rng(0)
    with tk.push_tape() as tape:
        y = x = tk.array(1.0)
        for function in rng.choice([np.add, np.hypot, np.maximum], 300):
            y = function(y, x)
    assert "box3d" in tape.visualise(tmp_path / "a.dot", depth=9).read_text()
    assert tape.summary(9).count("scalar →") > 200


def test_the_edges_of_array_operations_are_their_dependencies(exported):
    tape = wave(8, 4).tape
    blocks = tape.get_blocks(flat=True)
    nodes = [node for node in exported(tape).values() if node.op != "Value"]
    assert Counter(node.op for node in nodes) == Counter(block.tf_name for block in blocks)
    makers = {block.get_outputs()[0]: block.tf_name for block in blocks}
    operations = {node.name: node.op for node in nodes}
    assert Counter((n.op, *map(operations.get, n.input)) for n in nodes) == Counter(
        (block.tf_name, *map(makers.get, block.get_dependencies())) for block in blocks
    )


def test_a_block_shows_its_operation_shapes_and_line(exported, drawn):
    with tk.push_tape() as tape, tape.name_scope("flux"):
        x = tk.array(np.ones((3, 4)), name="pressure")
        y, line = np.sum(x, axis=0), inspect.currentframe().f_lineno
        y.tf_name = "total"
    nodes, where = exported(tape), f"test_pictures.py:{line}"
    assert list(nodes["flux/y, line/sum"].input) == ["pressure"]
    assert list(nodes["flux/total"].input) == ["flux/y, line/sum"]
    assert nodes["flux/y, line/sum"].attr["source"].placeholder == where
    assert [d.size for d in nodes["pressure"].attr["_output_shapes"].list.shape[0].dim] == [3, 4]
    assert re.search(rf"sum +\(3, 4\) → \(4,\) +{where}", tape.summary(2))
    assert re.search(r"pressure +\(3, 4\) +96 B", tape.summary())
    assert {"flux", "sum", f"(4,) · {where}", "pressure", "total"} <= set(drawn(tape, depth=2))


def test_a_functional_marks_each_role(exported, drawn):
    f = zero_gradients()
    assert {name: node.device.split(":")[1] for name, node in exported(f).items()} == {
        "k": "control",
        "UNUSED bias/bias": "unused_control",
        "UNUSED forgotten/forgotten": "unused_control",
        "u/exp": "on_path",
        "np.cos(u ∗ forgotten)/multiply": "pruned",
        "np.cos(u ∗ forgotten)/cos": "pruned",
        "J/sum": "on_path",
        "J/stop_gradient": "stop_gradient",
        "J/add": "on_path",
        "J (output)": "output",
    }
    for text in (f.summary(), "\n".join(drawn(f))):
        assert "it reaches the output only through stop_gradient" in text
        assert "it does not reach the output" in text
        assert text.count("no output depends on it") == 1


def test_a_control_inside_the_graph_prunes_what_made_it(exported):
    with tk.push_tape():
        u = np.exp(tk.array([1.0, 2.0]))
        J = np.sum(u)
    nodes = exported(tk.ReducedFunctional(J, tk.Control(u)))
    assert "pruned" in nodes["u/exp"].device and list(nodes["J/sum"].input) == ["u (control)"]


def test_a_solve_is_on_the_path_with_its_factorisation(exported):
    nodes = exported(poisson())
    assert {"poisson/solve/u/spsolve", "poisson/solve/u/factorise"} <= nodes.keys()
    assert not any("pruned" in node.device for node in nodes.values())


def test_a_nonlinear_solve_shows_its_residual(exported):
    nodes = exported(minimal_surface())
    inside = [node for name, node in nodes.items() if name.startswith("solve_nonlinear/newton/")]
    assert {"sqrt", "newton"} <= {node.op for node in inside}
    assert any(node.op == "subtract" and "rim" in node.input for node in inside)


@pytest.mark.parametrize(
    "parts",
    [
        lambda block, inner: inner.get_blocks(),
        lambda block, inner: (block, inner.get_blocks()),
        lambda block, inner: [(block, inner.get_blocks())],
    ],
)
def test_a_block_may_offer_its_parts(parts, exported):
    class Nested(Cube):
        def tf_get_blocks(self):
            return parts(self, inner)

    with tk.push_tape() as inner, tk.record_tape_block("law"), inner.name_scope("elastic"):
        stress = np.cos(np.sin(tk.array(1.0, name="strain")))  # noqa: F841
    nodes = exported(functional(lambda x: cube(x, Nested), 2.0))
    assert list(nodes["Nested/Nested"].input) == ["m", "Nested/law/elastic/stress/cos"]
    assert list(nodes["Nested/law/elastic/stress/sin"].input) == ["Nested/strain"]


def test_parts_nest_and_a_block_may_offer_only_itself(exported):
    def part(name):
        block = Cube()
        block.tf_name = name
        return block

    class Outer(Cube):
        def tf_get_blocks(self):
            return self, [part("a"), (part("b"), [part("c"), (part("d"), [part("e")])])]

    class Alone(Cube):
        def tf_get_blocks(self):
            return self

    nodes = exported(functional(lambda x: cube(cube(x, Outer), Alone), 2.0))
    assert {"cube/Outer/a", "cube/Outer/b/c", "cube/Outer/b/d/e", "cube(2)/Alone"} <= nodes.keys()


def test_foreign_blocks_have_readable_labels(exported):
    class Chatty(Cube):
        def __str__(self):
            return "inner(grad(u), grad(v)) * dx + " * 20

    class Brief(Cube):
        def __str__(self):
            return "stiffness"

    with tk.push_tape() as tape:
        cube(cube(cube(tk.AdjFloat(2.0) * 3), Chatty), Brief)
    assert {"multiply", "Cube", "Chatty", "stiffness"} <= {
        name.rpartition("/")[2] for name in exported(tape)
    }


def test_long_scopes_are_grouped(exported):
    with tk.push_tape() as tape:
        xs = [tk.array(1.0, name=f"x{i}") for i in range(100)]
        y = xs[0]
        for i in range(400):
            with tape.name_scope(f"stage {chr(97 + i % 26) * (i // 26 + 1)}"):
                y = y * xs[i % 70]
        for _ in range(400):
            y = np.sin(y)
    f = tk.ReducedFunctional([y, *xs[:40]], list(map(tk.Control, xs)))
    nodes = exported(f)
    assert widest_scope(nodes) <= 30 and sum(n.op != "Value" for n in nodes.values()) == 800
    assert len(f.summary().splitlines()) < 210


def test_steps_are_grouped_also_when_they_are_ended_by_hand(exported):
    with tk.push_tape() as tape, tape.name_scope("run"):
        y = tk.array(1.0)
        for _ in range(40):
            y = np.cos(np.sin(y))
            tape.end_timestep()
    assert "run/steps 0-39/steps 30-39/step 37/y/cos" in exported(tape)
    assert "steps 0–39 × 40" in tape.summary()


def test_scopes_nest_deeper_than_python_recurses(exported, drawn):
    with tk.push_tape() as tape:
        scopes = [tape.name_scope("s") for _ in range(sys.getrecursionlimit() + 100)]
        for scope in scopes:
            scope.__enter__()
        np.sin(tk.array(1.0))
    assert "s/" * len(scopes) + "np.sin(tk.array(1.0))/sin" in exported(tape)
    assert "1 block" in tape.summary() and "s" in drawn(tape)


def test_steps_fold_into_one(drawn):
    f = wave(8, 500)
    lines = drawn(f)
    assert "steps 0–499 × 500" in lines and sum("np.sum" in line for line in lines) == 1
    assert len(f.summary().splitlines()) < 40
    assert f"{len(f.tape.get_blocks()):,} blocks" in f.summary()


def test_undeclared_loops_fold_and_rare_blocks_say_how_rare():
    assert "for _ in range(n_steps) × 200" in functional(*workloads.chain(200)).summary()
    with tk.push_tape() as tape:
        y = tk.array(1.0)
        for step in tape.timestepper(range(20)):
            for stage in range(4):
                with tape.name_scope(f"stage {stage}"):
                    y = np.sin(y)
            y = np.cos(y) if step % 10 == 0 else y
    text = tape.summary()
    assert "× 20" in text and "× 4" in text and "stage 0 … stage 3" in text
    assert re.search(r"cos .* in 2 of 20", text) and text.count("np.sin") == 1


def test_undeclared_loops_inside_undeclared_loops_fold():
    def model(y):
        for _ in range(100):
            for _ in range(20):
                y = np.sin(y)
            y = np.cos(y)
        return y

    text = functional(model, 1.0).summary()
    assert re.findall(r"× \d+|np\.\w+", text) == ["× 100", "× 20", "np.sin", "np.cos"]


def test_depth_closes_scopes(drawn):
    f = poisson()
    for depth, shown, hidden in [(0, "poisson", "assemble"), (1, "assemble", "exp")]:
        for text in (drawn(f, depth=depth), f.summary(depth).split()):
            assert shown in text and hidden not in text
    with pytest.raises(tk.TapeError, match="depth is -1"):
        f.summary(depth=-1)


def test_sub_tapes_optimised_tapes_and_pyadjoints_tapes_show_their_own_blocks(exported):
    with tk.push_tape() as tape:
        x = tk.array(1.0, name="x")
        with tk.record_tape_block("part") as part:
            y = np.sin(np.exp(x))
        J, _ = np.cos(y), np.tan(y)
    assert exported(part.tape).keys() == {"x", "part/y/exp", "part/y/sin"}
    tk.ReducedFunctional(J, tk.Control(x)).optimize_tape()
    assert exported(tape).keys() == {"x", "part/y/exp", "part/y/sin", "J/cos"}
    with pyadjoint.set_working_tape(pyadjoint.Tape()):
        pyadjoint.continue_annotation()
        a = tk.AdjFloat(2.0)
        assert exported(tk.ReducedFunctional(a * a, tk.Control(a))).keys() >= {"a", "multiply"}
    assert exported(tk.Tape()).keys() == {"empty tape"} and "0 blocks" in tk.Tape().summary()


def test_the_summary_counts_the_bytes_kept_and_shows_the_schedule():
    f = functional(lambda x: np.sum(np.exp(x + x)), np.zeros(1000))
    assert re.search(r"functional +3 blocks +16 kB", f.summary())
    with tk.push_tape() as tape:
        tape.enable_checkpointing(memory="1 MB")
        workloads.lorenz96(5)[0](tk.array(np.ones(40)), tape.timestepper)
    assert "Checkpointing" in tape.summary()


def test_names_are_text_in_every_format(exported, drawn, tmp_path):
    f, printable = (
        awkward(),
        [name for name in AWKWARD if name.isprintable() and 0 < len(name) < 60],
    )
    nodes = exported(f)
    assert len(nodes) == 3 * len(AWKWARD) + 2
    assert {source for node in nodes.values() for source in node.input} <= nodes.keys()
    lines, summary = Counter(drawn(f, depth=9)), f.summary(9)
    for name in printable:
        assert lines[name] == 3 * AWKWARD.count(name)
        assert f"─ {name} " in summary
    assert "\0" not in summary and max(map(len, summary.splitlines())) < 200
    layout = subprocess.run(
        ["dot", "-Tjson0", f.visualise(tmp_path / "a.dot", depth=9)], capture_output=True
    )
    assert len(json.loads(layout.stdout)["edges"]) == 3 * len(AWKWARD) + 1 and not layout.stderr


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.dot", b"digraph"), ("a.svg", b"<?xml"), ("new/a.PDF", b"%PDF"), ("a b.png", b"\x89PNG")],
)
def test_the_ending_chooses_the_format(name, start, tmp_path, program):
    program("dot")
    path = zero_gradients().visualise(str(tmp_path / name))
    assert path.read_bytes().startswith(start)
    assert [p for p in tmp_path.rglob("*") if p.is_file()] == [tmp_path / name]


def test_without_dot_only_dot_files_and_text_are_made(tmp_path, monkeypatch):
    f, old = zero_gradients(), tmp_path / "a.svg"
    monkeypatch.setenv("PATH", str(tmp_path))
    old.write_text("mine")
    with pytest.raises(tk.TapeError, match="apt install graphviz"):
        f.visualise(old)
    assert old.read_text() == "mine" and "exp" in f.visualise(tmp_path / "a.dot").read_text()
    assert f._repr_mimebundle_().keys() == {"text/plain"}


@pytest.mark.parametrize("name", ["file", "file/log", "file/a.dot", "folder.dot"])
def test_an_unwritable_path_is_a_clear_error(name, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "folder.dot").mkdir()
    with pytest.raises(tk.TapeError, match=r"Cannot write .*Choose another path"):
        zero_gradients().visualise(tmp_path / name)
    assert {p.name for p in tmp_path.rglob("*")} == {"file", "folder.dot"}
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("output", [None, 3, "", "a\0b", "tape.jpg"])
def test_what_is_no_path_is_refused(output):
    with pytest.raises(tk.TapeError, match="Give the path"):
        zero_gradients().visualise(output)


def test_each_tape_is_a_run_and_no_file_is_deleted(tmp_path, capsys):
    logdir, one, other = tmp_path / "my logs", zero_gradients(), poisson()
    logdir.mkdir()
    (logdir / "notes.txt").write_text("mine")
    for viewed in (one, other, one.tape):
        viewed.visualise(logdir)
    assert sorted(len(os.listdir(run)) for run in logdir.iterdir() if run.is_dir()) == [1, 2]
    assert (logdir / "notes.txt").read_text() == "mine"
    assert f"tensorboard --logdir '{logdir}'" in capsys.readouterr().out


def test_an_export_never_imports_tensorflow(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    script = tmp_path / "my_model.py"
    script.write_text("import tapekit\ntapekit.Tape().visualise()")
    root = os.path.dirname(os.path.dirname(tk.__file__))
    subprocess.run(
        [sys.executable, script], cwd=tmp_path, env={**os.environ, "PYTHONPATH": root}, check=True
    )
    assert os.listdir(tmp_path / "log") == ["my_model"]


def test_a_closed_scope_says_that_it_hides_a_stop():
    with tk.push_tape() as tape, tape.name_scope("hidden"):
        x = tk.array(1.0)
        J = x * tk.stop_gradient(x)
    f = tk.ReducedFunctional(J, tk.Control(x))
    assert "stop_gradient inside" in f.summary(0) and "inside" not in f.summary(2)

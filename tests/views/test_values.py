"""`values=True`: the readings against closed forms, and faults found from the picture alone."""

import html
import io
import re
import tracemalloc

import numpy as np
import pytest
from faults import LEVELS, chaotic, drained, line_of, recorded, saturated
from models import cube, minimal_surface, poisson
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.graph_pb2 import GraphDef
from test_check import ListedVector, Vector
from test_checkpointing import SCHEDULES
from test_checkpointing_random import flat, record

import tapekit as tk
from benchmarks import workloads
from tapekit.scipy import sparse
from tapekit.view.values import sampling

ALARM = re.compile(r"(NaN arises|infinity arises|adjoint (?:dies|blows up|not finite)): (.*)")
FIELD = np.linspace(0.5, 1.0, 12).reshape(3, 4)


def alarms(f, **options):
    return ALARM.findall(f.summary(values=True, **options))


def logged(f, folder):
    """The scalars and the images, by the end of their tag and by step."""
    found = {}
    for file in f.visualise(folder, values=True).rglob("*-values"):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                data = value.image.encoded_image_string
                entry = Image.open(io.BytesIO(data)) if data else value.simple_value
                found.setdefault(value.tag, {})[event.step] = entry
    return found


def series(found, word):
    (only,) = (points for tag, points in found.items() if tag.endswith(f"/{word}"))
    return only


def decay(u, steps=iter):
    for _ in steps(range(20)):
        u = 0.9 * u
    return 0.5 * np.sum(u**2)


def test_each_node_has_its_range_and_the_norm_of_its_adjoint():
    f = recorded(lambda m: np.sum(3 * np.exp(m)), [0.0, 1.0], steps=False)
    f(np.log([2.0, 4.0]))
    rows = {
        tuple(re.findall(r"  (\S+ … \S+) +(\S+)", row))
        for row in f.summary(9, values=True).split("\n")
    }
    assert {(("0.693 … 1.39", "13.4"),), (("2 … 4", "4.24"),), (("6 … 12", "1.41"),)} <= rows


@pytest.mark.parametrize("way", ["plain", "checkpointed", "compiled"])
def test_states_and_adjoints_are_logged_against_the_step(way, tmp_path):
    f = recorded(decay, 2 * FIELD, memory="1kB" if way == "checkpointed" else None)
    if way == "compiled":
        pytest.importorskip("llvmlite")
        f.compile()
    value = f(FIELD)
    found, size = logged(f, tmp_path), np.linalg.norm(FIELD)
    assert series(found, "state norm") == pytest.approx(
        {n: 0.9 ** (n + 1) * size for n in range(20)}
    )
    adjoints = {n: 0.9 ** (39 - n) * size for n in range(20)}
    assert series(found, "adjoint norm") == pytest.approx(adjoints)
    assert found["m/gradient norm"] == pytest.approx({0: 0.9**40 * size})
    assert list(series(found, "state")) == list(series(found, "adjoint")) == list(range(20))
    assert {"m/control", "m/gradient"} <= found.keys()
    assert f.derivative() == pytest.approx(0.9**40 * FIELD) and f(FIELD) == value


def test_states_have_the_names_of_their_variables(tmp_path):
    def kick(v, force):
        return v + 0.1 * force

    def model(x):
        v, w = 0 * x, 1 * x
        for _ in range(5):
            v = kick(v, -x)
            w = kick(w, v)
            x = x + 0.1 * w
        return np.sum(x)

    found = logged(recorded(model, FIELD, steps=False), tmp_path)
    assert {tag for tag in found if tag.endswith("/adjoint")} == {f"{n}/adjoint" for n in "vwx"}
    assert found["v/state norm"][0] == pytest.approx(0.1 * np.linalg.norm(FIELD))
    assert list(found["v/state norm"]) == list(range(5))


def test_an_image_shows_signs_and_flaws_where_they_are(tmp_path):
    f = recorded(np.sum, [[1.0, 0.0], [np.nan, -1.0]], steps=False)
    image = logged(f, tmp_path)["m/control"][0].convert("RGB")
    red, white, green, blue = (image.getpixel((x, y)) for y in (60, 190) for x in (60, 190))
    assert [np.argmax(colour) for colour in (red, green, blue)] == [0, 1, 2] and min(white) > 240


def test_a_second_export_replaces_the_values_of_the_first(tmp_path):
    f = recorded(decay, FIELD)
    logged(f, tmp_path)
    f(np.ones((3, 4)))
    assert logged(f, tmp_path)["m/control norm"] == pytest.approx({0: 12**0.5})
    assert len(list(tmp_path.rglob("*-values"))) == 1


def test_a_long_run_is_sampled_and_stays_within_its_budget(tmp_path):
    def model(u, steps):
        for _ in steps(range(1200)):
            u = np.sin(u)
        return np.sum(u)

    f = recorded(model, np.ones((80, 80)), memory="2MB")  # All its states take 61 MB.
    f.summary(values=True)
    tracemalloc.start()
    f.summary(values=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found = logged(f, tmp_path)
    assert peak < 15e6
    assert len(series(found, "adjoint")) == 100 and len(series(found, "adjoint norm")) == 1000


def test_the_graph_of_a_long_run_is_sampled_and_keeps_the_faulty_step(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_NODES", 300)
    (file,) = recorded(drained, LEVELS).visualise(tmp_path, values=True).rglob("*.tapekit")
    (data,) = filter(None, (event.graph_def for event in LegacyEventFileLoader(str(file)).Load()))
    nodes = {node.name: node for node in GraphDef.FromString(data).node}
    (faulty,) = (node for node in nodes.values() if "alarm" in node.attr)
    assert len(nodes) < 400 and "step 300" in faulty.attr["alarm"].placeholder
    assert {name for node in nodes.values() for name in node.input} <= nodes.keys()
    assert sum(not node.input for node in nodes.values()) == 1


@pytest.mark.parametrize("seed", range(len(SCHEDULES)))
def test_any_schedule_gives_the_same_readings_and_keeps_the_point(seed):
    def readings(f):
        return re.findall(r"\.py:\d+ +(.*)", re.sub(" +", " ", f.summary(9, values=True)))

    schedule = list(SCHEDULES.values())[seed]
    bounded = record(seed, lambda tape, n: tape.enable_checkpointing(schedule(n)))
    whole, untouched = (record(seed, lambda tape, n: None) for _ in range(2))
    for f, g, plain in zip(bounded, whole, untouched):
        point = [np.full(np.shape(control.control), 0.7) for control in f.controls]
        for each in (f, g, plain):
            each(point)
        assert readings(f) == readings(g) != []
        for each in (f, g):
            assert flat(each.hessian(point)) == pytest.approx(flat(plain.hessian(point)))
            assert flat(each.derivative()) == pytest.approx(flat(plain.derivative()))


PLANTED = {
    "clip": (saturated, [5.0, 6.0, -7.0], "adjoint dies", "np.clip", "the clip is saturated"),
    "nan": (drained, LEVELS, "NaN arises", "np.sqrt", "step 300"),
    "unstable": (chaotic, [0.1, 0.2, 0.3], "adjoint blows up", "3.9", "-fold"),
}


@pytest.mark.parametrize(("steps", "memory"), [(False, None), (True, None), (True, "2kB")])
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_shows_with_its_line(fault, steps, memory):
    model, point, alarm, code, words = PLANTED[fault]
    f = recorded(model, point, steps, memory)
    for depth in (0, None):
        ((kind, remark),) = alarms(f, depth=depth)
        assert kind == alarm and line_of(model, code) in remark and words in remark


@pytest.mark.parametrize("fault", PLANTED)
def test_only_the_faulty_box_of_a_drawing_has_the_alarm(fault, tmp_path):
    model, point, alarm, code, _ = PLANTED[fault]
    text = (
        recorded(model, point, steps=False).visualise(tmp_path / "f.dot", values=True).read_text()
    )
    (box,) = (html.unescape(line) for line in text.split("\n") if alarm in line)
    fill = re.search(r'fillcolor="(#\w+)"', box)[1]
    assert line_of(model, code) in box and text.count(fill) == 1


def masked_root(m, steps):
    return np.sum(np.where(m > 0, np.sqrt(m), 0.0))


def fading(u, steps):
    total = 0.0
    for _ in steps(range(100)):
        u = 0.5 * u
        total = total + np.sum(u**2)
    return total


@pytest.mark.parametrize(
    "make",
    [
        lambda: recorded(*workloads.wave(12, 120)),
        lambda: recorded(saturated, [0.1, 5.0, 0.2]),
        lambda: recorded(masked_root, [-1.0, 4.0]),
        lambda: recorded(fading, [1.0, 2.0]),
        lambda: recorded(lambda m, _: np.sum(abs(np.exp(1j * m) + 2)), [1.0, 2.0]),
        poisson,
        minimal_surface,
    ],
)
def test_a_healthy_model_has_no_alarm(make):
    f = make()
    text, norm = f.summary(values=True), np.linalg.norm(f.derivative())
    assert not ALARM.search(text) and "unknown" not in text
    assert re.search(re.escape(f"  {norm:.3g}") + " +control", text)


def test_a_dead_maximum_shows_beside_a_live_path():
    f = recorded(lambda m: np.sum(np.maximum(m, 0) + m**2), [-1.0, -2.0], steps=False)
    ((kind, remark),) = alarms(f)
    assert kind == "adjoint dies" and "the maximum is dead" in remark


def test_a_slope_that_is_not_finite_shows():
    def model(m):
        doubled = 2 * m
        root = np.sqrt(doubled)
        return np.sum(root + doubled)

    ((kind, remark),) = alarms(recorded(model, [0.0, 1.0], steps=False))
    assert kind == "adjoint not finite" and line_of(model, "sqrt") in remark


def test_a_replay_that_raises_still_shows_its_nan():
    def model(m):
        matrix = sparse.diags_array(np.log(m)).tocsc()
        return np.sum(sparse.linalg.spsolve(matrix, np.ones(2)))

    f = recorded(model, [2.0, 3.0], steps=False)
    with pytest.raises(ValueError), np.errstate(all="ignore"):
        f(np.array([-1.0, 3.0]))
    f.controls[0].update(np.array([-1.0, 3.0]))
    ((kind, remark),) = alarms(f)
    assert "Later values are unknown" in f.summary(values=True)
    assert kind == "NaN arises" and line_of(model, "np.log") in remark


def test_a_tape_shows_values_alone():
    tape = recorded(drained, LEVELS).tape
    ((kind, remark),) = alarms(tape)
    assert kind == "NaN arises" and "step 300" in remark
    assert [(finding.problem, finding.step) for finding in tape.check()] == [("NaN", 300)]


@pytest.mark.parametrize("memory", [None, "1MB"])
@pytest.mark.parametrize("kind", [ListedVector, Vector])
def test_a_clients_values_have_norms(kind, memory, tmp_path):
    entries = np.array([0.9, 1.1])
    with tk.push_tape() as tape:
        if memory:
            tape.enable_checkpointing(memory=memory)
        u = x = kind(entries)
        for _ in tape.timestepper(range(3)):
            u = cube(u)
    f = tk.ReducedFunctional(u, tk.Control(x))
    found = logged(f, tmp_path)
    norms = {n: np.linalg.norm(entries**3 ** (n + 1)) for n in range(3)}
    assert series(found, "state norm") == pytest.approx(norms)
    if kind is ListedVector:
        assert series(found, "gradient norm")[0] == pytest.approx(np.linalg.norm(27 * entries**26))


def clipped(m):
    return np.sum(np.clip(2 * m, 0, 1))


def rectified(m):
    return np.sum(np.maximum(m - 5, 0))


def squared(m):
    return np.sum((m - [-1, 3]) ** 2)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (clipped, "the clip is saturated"),
        (rectified, "maximum is dead"),
        (squared, "square at zero"),
    ],
)
def test_check_explains_a_zero_gradient(model, why):
    f = recorded(model, [0.25, 6.0], steps=False)
    assert not f.check().notes
    f(np.array([-1.0, 3.0]))
    report = f.check()
    (note,) = report.notes
    assert not report and why in note and line_of(model, "return") in note
    assert all(why in remark for _, remark in alarms(f)) and alarms(f)


def test_check_names_the_function_and_the_step_without_a_label():
    (finding,) = recorded(lambda m: 2 * drained(m), LEVELS, steps=False).check()
    assert (finding.problem, finding.scope, finding.step) == ("NaN", "drained", 300)


def root_of(a):
    def residual(u):
        shifted = u - a
        return np.log(shifted) - 1

    return tk.solve_nonlinear(residual, np.ones(2))


def test_check_finds_the_nan_in_a_solve_that_failed_while_recording():
    line = line_of(root_of, "np.log")
    with tk.push_tape() as tape, np.errstate(all="ignore"):
        a = tk.array([2.0, 0.0])
        with pytest.raises(np.linalg.LinAlgError, match=line):
            root_of(a)
        J = np.sum(a**2)
    for viewed in (tape, tk.ReducedFunctional(J, tk.Control(a))):
        (finding,) = viewed.check()
        assert (finding.problem, finding.block) == ("NaN", "log") and line in str(finding)


def test_check_finds_the_nan_in_a_solve_that_fails_at_another_point():
    f = recorded(lambda a: np.sum(root_of(a)), [0.0, 0.0], steps=False)
    f.controls[0].update(np.array([2.0, 0.0]))
    assert [(finding.problem, finding.block) for finding in f.check()][-1] == ("NaN", "log")

"""A real TensorBoard, in a real browser."""

import os
import re
import signal
import webbrowser

import finite_volumes
import numpy as np
import pytest
from browser import board, fetch
from models import AWKWARD, awkward, functional, poisson, zero_gradients

import tapekit as tk


@pytest.fixture(scope="module")
def tensorboard(tmp_path_factory, program):
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with board(tmp_path_factory.mktemp("log"), chromium) as running:
        yield running


def many_steps(x, steps):
    u = x
    for _ in steps(range(5000)):
        u = np.sin(u) * x
    return np.sum(u)


@pytest.fixture(scope="module")
def show(tensorboard):
    """One page serves all, since TensorBoard's takes seconds to load."""
    profiled = zero_gradients()
    profiled.profile()
    viewed = {
        "poisson": poisson(),
        "unlabelled": finite_volumes.record(),
        "steps": functional(many_steps, [1.0, 1.1], steps=True),
        "profiled": profiled,
        "awkward": awkward(),
    }
    runs = {name: tensorboard.export(f) for name, f in viewed.items()}
    graph = tensorboard.open(runs.values())
    return lambda name, node: graph.show(runs[name], node)


def test_two_levels_of_scopes_lead_to_the_solve(show):
    graph = show("poisson", "log_k")
    assert graph.names() == {"log_k", "poisson", "misfit", "J"}
    graph.expand("poisson")
    graph.expand("poisson/solve")
    graph.expand("poisson/solve/u")
    card = graph.card("poisson/solve/u/spsolve")
    assert "Operation: spsolve" in card and re.search(r"models\.py:\d+", card)
    assert "144" in graph.edge_labels()


def test_a_program_without_labels_opens_from_its_functions_down_to_a_statement(show):
    graph = show("unlabelled", "u0")
    loop = "200 x step, reconstruct, rusanov, minmod, flux"
    assert graph.names() == {"u0", loop, "energy", "energy (output)"}
    path = [loop, "steps 100-109", "step 103", "step", "rusanov", "speed"]
    for depth in range(len(path)):
        graph.expand("/".join(path[: depth + 1]))
    assert "/".join([*path[:4], "reconstruct"]) in graph.names()
    card = graph.card("/".join([*path, "maximum"]))
    assert "speed = np.maximum(abs(left), abs(right))" in card
    graph.colour_by("Device")
    assert graph.colours()["/".join([*path[:4], "u - courant ∗ (F - np.roll(F, 1))"])]


def test_awkward_names_keep_every_node_edge_and_colour(show):
    graph = show("awkward", "x")
    assert graph.counts() == [3 * len(AWKWARD) + 2, 3 * len(AWKWARD) + 1]
    scopes = graph.names() - {"x", "y"}
    assert len(scopes) == len(AWKWARD)
    graph.colour_by("Device")
    assert len(set(map(graph.colours().get, scopes))) == 1


def test_the_path_and_the_profile_are_colourings(show):
    graph = show("profiled", "k")
    graph.colour_by("Device")
    graph.expand("J")
    unused = "np.cos(u ∗ forgotten)"
    roles = ["k", "u", unused, "J/stop_gradient", "UNUSED bias", "J (output)"]
    colours, legend = graph.colours(), graph.legend()
    assert len({colours[name] for name in roles}) == len(roles)
    assert colours["J/add"] == colours["J/sum"]
    assert all(role in legend for role in ("on_path", "pruned", "unused_control"))
    assert graph.tags() == ["Default", "adjoint", "hessian", "replay", "tangent"]
    graph.choose_tag("replay")
    graph.colour_by("Compute time")
    assert (colours := graph.colours())["u"] != colours[unused]
    graph.colour_by("Memory")
    assert (colours := graph.colours())["u"] != colours["J (output)"]


def test_5000_steps_expand_down_to_one(show):
    """It is the last on this page, since TensorBoard is slow to leave so large a graph."""
    graph, path = show("steps", "steps 0-4999"), []
    for scope in ("0-4999", "3000-3999", "3200-3299", "3210-3219"):
        path.append(f"steps {scope}")
        graph.expand("/".join(path))
    graph.expand(step := "/".join([*path, "step 3217"]))
    graph.expand(f"{step}/u")
    assert {f"{step}/u/sin", f"{step}/u/multiply"} <= graph.names()


def test_the_newer_graph_wins_and_other_tapes_keep_theirs(tensorboard):
    with tk.push_tape() as tape:
        y = np.sin(tk.array(1.0))
        run, other = tensorboard.export(tape), tensorboard.export(zero_gradients())
        tensorboard.wait_until(lambda: {run, other} <= tensorboard.runs().keys())
        assert "arctan" not in tensorboard.graph_text(run)
        np.arctan(y)
        tape.visualise(tensorboard.logdir)
    tensorboard.wait_until(lambda: "arctan" in tensorboard.graph_text(run))
    assert "stop_gradient" in tensorboard.graph_text(other)


def test_visualise_can_start_tensorboard(tmp_path, capsys, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open_new_tab", opened.append)
    zero_gradients().visualise(tmp_path, launch_tensorboard=True, open_in_browser=True)
    address, process = re.search(r"(http\S+) until .* (\d+)", capsys.readouterr().out).groups()
    try:
        assert opened == [address] and "TensorBoard" in fetch(address)
    finally:
        os.kill(int(process), signal.SIGTERM)

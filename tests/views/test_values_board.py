"""`values=True` on a real TensorBoard, in a real browser."""

import re

import pytest
from browser import board, fetch
from faults import LEVELS, drained, recorded

from benchmarks import workloads


@pytest.fixture(scope="module")
def tensorboard(tmp_path_factory, program):
    chromium = program("chromium", "chromium-browser", "google-chrome")
    logdir = tmp_path_factory.mktemp("log")
    recorded(*workloads.wave(32, 60), steps=False).visualise(logdir, values=True)
    recorded(drained, LEVELS, steps=False).visualise(logdir, values=True)
    with board(logdir, chromium) as running:
        running.wait_until(lambda: len(running.runs()) == 2)
        yield running


@pytest.fixture(scope="module")
def graph(tensorboard):
    listing = f"{tensorboard.address}/data/plugin/images/tags"
    tensorboard.wait_until(lambda: "/adjoint" in fetch(listing))
    return tensorboard.open(tensorboard.runs())


def test_the_names_of_scopes_lead_to_the_nan(tensorboard, graph):
    graph.show(max(tensorboard.runs(), key=lambda run: "NAN" in tensorboard.graph_text(run)), "m")
    graph.page.wait_for_selector("tf-graph-scene g.node[data-name^='NAN']", state="attached")
    path = ""
    while not path.endswith("sqrt"):
        if path:
            graph.expand(path)
        path = max((name for name in graph.names() if "NAN" in name.split("/")[-1]), key=len)
    assert re.search(r"\b300/", path)
    assert re.search(r"NaN arises: faults\.py:\d+, step 300", graph.card(path))


def tab(graph, name):
    page = graph.page
    page.get_by_role("tab", name=name).click()
    page.locator(f"tf-{name.lower()[:-1]}-dashboard").locator("tf-tag-filterer input").fill("adj")
    return page


def test_scalars_show_the_norm_of_the_adjoint(tensorboard, graph):
    card = tab(graph, "Scalars").locator("tf-scalar-card:visible", has_text="adjoint norm")
    points = "all => all.map(path => path.getAttribute('d').split('L').length)"
    curves = card.locator("vz-line-chart2 path[d*='L']")
    tensorboard.wait_until(lambda: 60 in curves.evaluate_all(points))


def test_the_slider_changes_the_picture_of_the_adjoint(graph):
    card = tab(graph, "Images").locator("tf-image-loader:visible", has_text="/adjoint").first
    shots = []
    for key in ("Home", "End"):
        card.locator("paper-slider").press(key)
        graph.page.wait_for_timeout(300)
        image = card.locator("img")
        graph.page.wait_for_function(
            "i => i.complete && i.naturalWidth", arg=image.element_handle()
        )
        shots.append(
            (
                card.locator(".heading-row b, .heading-label span").first.inner_text(),
                image.screenshot(),
            )
        )
    (first, one), (last, other) = shots
    assert int(first) < int(last) and one != other

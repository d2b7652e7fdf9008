"""A real TensorBoard on a loopback port, and its Graphs tab in headless Chromium."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

from playwright.sync_api import sync_playwright

NODES = "tf-graph-scene g.node[data-name]:not([data-name*='~~'])"
PATIENCE = 120
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def plain(name):
    return name.replace("\N{NO-BREAK SPACE}", " ")


def fetch(address):
    with build_opener(ProxyHandler({})).open(address, timeout=PATIENCE) as response:
        return response.read().decode()


@contextmanager
def board(logdir, chromium):
    options = [f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    command = [sys.executable, "-m", "tensorboard.main", *options, "--load_fast=true"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            address = next(filter(None, found)).group()
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
                yield Board(logdir, address, browser)
                browser.close()
        finally:
            server.terminate()


class Board:
    def __init__(self, logdir, address, browser):
        self.logdir, self.address, self.browser = logdir, address, browser

    def export(self, viewed):
        """Returns the run that this made."""
        before = set(self.logdir.iterdir())
        (run,) = set(viewed.visualise(self.logdir).iterdir()) - before
        return run.name

    def runs(self):
        return json.loads(fetch(f"{self.address}/data/plugin/graphs/info"))

    def graph_text(self, run):
        return fetch(f"{self.address}/data/plugin/graphs/graph?run={quote(run)}")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "TensorBoard did not load the log"
            time.sleep(0.2)

    def open(self, runs, width=1400, height=900):
        self.wait_until(lambda: set(runs) <= self.runs().keys())
        page = self.browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(1000 * PATIENCE)
        page.goto(f"{self.address}/#graphs")
        page.wait_for_selector(NODES, state="attached")
        return Graph(page)


class Graph:
    def __init__(self, page):
        self.page = page

    def show(self, run, node):
        """Choose a run, and wait for one of its nodes."""
        items = self.page.locator("tf-graph-controls .runs-row paper-item")
        runs = [text.strip() for text in items.all_text_contents()]
        items.nth(runs.index(run)).dispatch_event("click")
        self._shape(node).wait_for(state="attached")
        return self

    def names(self):
        """The paths of the nodes and scopes in sight."""
        return {plain(name) for name in self._names()}

    def _names(self):
        return self.page.locator(NODES).evaluate_all("all => all.map(n => n.dataset.name)")

    def _shape(self, name):
        exact = name.replace(" ", "\N{NO-BREAK SPACE}")
        return self.page.locator(f'tf-graph-scene g.node[data-name="{exact}"] > g.nodeshape').first

    def expand(self, name):
        self._shape(name).dispatch_event("dblclick")
        inside = name.replace(" ", "\N{NO-BREAK SPACE}")
        self.page.wait_for_selector(f'{NODES}[data-name^="{inside}/"]', state="attached")

    def card(self, name):
        """What TensorBoard says about a node that is clicked."""
        card = self.page.locator("tf-node-info")
        deadline = time.monotonic() + PATIENCE
        # The card of a scope that was expanded before may still be up. Only a node's says this.
        while not card.get_by_text("Operation:").is_visible():
            assert time.monotonic() < deadline, "TensorBoard did not show the card"
            # A click is lost if the scene is drawn again just then.
            self._shape(name).dispatch_event("click")
            self.page.wait_for_timeout(500)
        return plain(" ".join(" ".join(card.locator("div").all_inner_texts()).split()))

    def colour_by(self, what):
        self.page.get_by_role("radio", name=what, exact=True).click()
        self.page.wait_for_timeout(300)

    def colours(self):
        """The fill of each node in sight, with a gradient resolved into its colours."""
        fills = self.page.locator(NODES).evaluate_all("""all => all.map(node => {
            const shape = node.querySelector(':scope > g.nodeshape .nodecolortarget');
            const fill = getComputedStyle(shape).fill;
            if (!fill.startsWith('url')) return [node.dataset.name, fill];
            const gradient = node.getRootNode().getElementById(fill.match(/#(.*)"/)[1]);
            const colours = [...gradient.children].map(stop => stop.getAttribute('stop-color'));
            return [node.dataset.name, [...new Set(colours)].join()];
        })""")
        return {plain(name): fill for name, fill in fills}

    def edge_labels(self):
        return self.page.locator("tf-graph-scene textPath").all_text_contents()

    def counts(self):
        """The nodes that TensorBoard has read, and the edges between those that it has joined."""
        return self.page.locator("tf-graph-board").evaluate("""board =>
            [Object.keys(board.graph.nodes).length, board.graph.edges.length]""")

    def legend(self):
        return " ".join(self.page.locator("tf-graph-controls .legend-holder").all_inner_texts())

    def tags(self):
        items = self.page.locator("tf-graph-controls .tags-row paper-item")
        return [text.strip() for text in items.all_text_contents()]

    def choose_tag(self, tag):
        items = self.page.locator("tf-graph-controls .tags-row paper-item")
        old = self.page.wait_for_selector(NODES, state="attached")
        items.nth(self.tags().index(tag)).dispatch_event("click")
        self.page.wait_for_function("node => !node.isConnected", arg=old)
        self.page.wait_for_selector("#compute-time-radio-button:not([disabled])")
        self.page.wait_for_selector(NODES, state="attached")

    def screenshot(self, path):
        self.page.get_by_text("Fit to screen").click()
        self.page.wait_for_timeout(2500)
        self.page.screenshot(path=path)

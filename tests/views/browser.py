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
PATIENCE = 180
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

    def runs(self):
        return json.loads(fetch(f"{self.address}/data/plugin/graphs/info"))

    def graph_text(self, run):
        return fetch(f"{self.address}/data/plugin/graphs/graph?run={quote(run)}")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "TensorBoard did not load the log"
            time.sleep(0.2)

    @contextmanager
    def graph(self, run, width=1400, height=900):
        self.wait_until(lambda: run in self.runs())
        with self.browser.new_page(viewport={"width": width, "height": height}) as page:
            page.set_default_timeout(1000 * PATIENCE)
            page.goto(f"{self.address}/#graphs&run={quote(run)}")
            page.wait_for_selector(NODES, state="attached")
            yield Graph(page)


class Graph:
    def __init__(self, page):
        self.page = page

    def names(self):
        """The paths of the nodes and scopes in sight."""
        return {plain(name) for name in self._names()}

    def _names(self):
        return self.page.locator(NODES).evaluate_all("all => all.map(n => n.dataset.name)")

    def _shape(self, name):
        exact = next(found for found in self._names() if plain(found) == name)
        return self.page.locator(f'tf-graph-scene g.node[data-name="{exact}"] > g.nodeshape').first

    def expand(self, name):
        self._shape(name).dispatch_event("dblclick")
        inside = name.replace(" ", "\N{NO-BREAK SPACE}")
        self.page.wait_for_selector(f'{NODES}[data-name^="{inside}/"]', state="attached")

    def card(self, name):
        """What TensorBoard says about a node that is clicked."""
        self._shape(name).dispatch_event("click")
        card = self.page.locator("tf-node-info")
        card.get_by_text(name.rpartition("/")[2].strip()).first.wait_for()
        return plain(card.inner_text())

    def colour_by(self, what):
        self.page.get_by_role("radio", name=what, exact=True).click()
        self.page.wait_for_timeout(300)

    def colour(self, name):
        """The fill of a node, with a gradient resolved into its colours."""
        return self._shape(name).evaluate("""shape => {
            const fill = getComputedStyle(shape.querySelector('.nodecolortarget')).fill;
            if (!fill.startsWith('url')) return fill;
            const gradient = shape.getRootNode().getElementById(fill.match(/#(.*)"/)[1]);
            return [...new Set([...gradient.children].map(s => s.getAttribute('stop-color')))].join();
        }""")

    def legend(self):
        return plain(self.page.locator("tf-graph-controls").inner_text())

    def tags(self):
        items = self.page.locator("tf-graph-controls .tags-row paper-item")
        return [text.strip() for text in items.all_text_contents()]

    def choose_tag(self, tag):
        items = self.page.locator("tf-graph-controls .tags-row paper-item")
        with self.page.expect_response(lambda response: "run_metadata" in response.url):
            items.nth(self.tags().index(tag)).dispatch_event("click")
        self.page.wait_for_selector("#compute-time-radio-button:not([disabled])")
        self.page.wait_for_selector(NODES, state="attached")

    def screenshot(self, path):
        self.page.get_by_text("Fit to screen").click()
        self.page.wait_for_timeout(1200)
        self.page.screenshot(path=path)

"""The convergence curves, beside the graph in a real TensorBoard."""

import json
from urllib.parse import urlencode

import numpy as np
from numpy.testing import assert_allclose
from views.browser import PATIENCE, board, fetch

import tapekit as tk


def test_curves_show_in_tensorboard(tmp_path, program):
    def model(x):
        return np.sum(np.exp(x) - np.arange(1, 6) * x)

    iterates = [np.zeros(5)]
    tk.minimize(tk.trace(model, iterates[0]), logdir=tmp_path / "log", callback=iterates.append)
    (run,) = (path.name for path in (tmp_path / "log").glob("minimize-*"))
    with board(tmp_path / "log", program("chromium", "chromium-browser", "google-chrome")) as shown:
        scalars = f"{shown.address}/data/plugin/scalars"
        shown.wait_until(lambda: run in fetch(f"{scalars}/tags") and shown.runs())
        query = urlencode({"run": run, "tag": "minimize/value"})
        _, steps, values = zip(*json.loads(fetch(f"{scalars}/scalars?{query}")))
        assert steps == tuple(range(len(iterates)))
        assert_allclose(values, list(map(model, iterates)), rtol=1e-6)
        with shown.browser.new_page(viewport={"width": 1300, "height": 700}) as page:
            page.set_default_timeout(1000 * PATIENCE)
            page.goto(f"{shown.address}/#timeseries")
            for tag in ("minimize/value", "minimize/gradient"):
                page.locator("scalar-card", has_text=tag).locator("line-chart").wait_for()
            page.wait_for_timeout(1000)
            page.screenshot(path=tmp_path / "curves.png")

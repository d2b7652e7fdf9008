"""Draws the manual's pictures again: `PYTHONPATH=.:tests/views python docs/images/draw.py`."""

import shutil
import tempfile
from pathlib import Path

import models
from browser import board
from PIL import Image

HERE = Path(__file__).parent


def shrink(path):
    Image.open(path).convert("RGB").quantize(dither=Image.Dither.NONE).save(path, optimize=True)


def drawings():
    for name, f in {
        "poisson": models.poisson(64),
        "wave": models.wave(64, 500),
        "minimal-surface": models.minimal_surface(3),
        "zero-gradients": models.zero_gradients(),
    }.items():
        shrink(f.visualise(HERE / f"{name}.png"))


def screenshots():
    f = models.poisson(64)
    f.profile()
    with tempfile.TemporaryDirectory() as log, board(Path(log), shutil.which("chromium")) as server:
        graph = server.open([server.export(f)], width=1350, height=960)
        for scope in ("poisson", "poisson/solve"):
            graph.expand(scope)
        graph.colour_by("Device")
        graph.card("poisson/solve/spsolve")
        graph.screenshot(HERE / "tensorboard.png")
        graph.choose_tag("replay")
        for scope in ("poisson", "poisson/solve"):
            graph.expand(scope)
        graph.colour_by("Compute time")
        graph.card("poisson/solve/factorise")
        graph.screenshot(HERE / "profile.png")
    shrink(HERE / "tensorboard.png")
    shrink(HERE / "profile.png")


if __name__ == "__main__":
    drawings()
    screenshots()

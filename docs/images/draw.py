"""Draws the manual's pictures again: `PYTHONPATH=.:tests/views python docs/images/draw.py`."""

import contextlib
import re
import runpy
import shutil
import tempfile
from pathlib import Path

import faults
import finite_volumes
import models
from browser import board
from PIL import Image

HERE = Path(__file__).resolve().parent


def shrink(path):
    Image.open(path).convert("RGB").quantize(dither=Image.Dither.NONE).save(path, optimize=True)


def drawings():
    for name, f in {
        "finite-volumes": finite_volumes.record(),
        "poisson": models.poisson(64),
        "wave": models.wave(64, 500),
        "minimal-surface": models.minimal_surface(3),
        "zero-gradients": models.zero_gradients(),
    }.items():
        shrink(f.visualise(HERE / f"{name}.png"))
    drained = faults.recorded(faults.drained, faults.LEVELS, steps=False)
    shrink(drained.visualise(HERE / "values.png", values=True))


def examples():
    """The pictures that the tutorial and the how-to pages draw."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run("tutorial.md")["f"].visualise("tutorial-tape.png")
        run("how-to/topology-optimisation.md")
        for picture in Path().glob("*.png"):
            shrink(shutil.copy(picture, HERE))


def run(page):
    blocks = re.findall(r"```python\n(.*?)```", (HERE.parent / page).read_text(), re.DOTALL)
    script = Path(Path(page).stem + ".py")
    script.write_text("\n".join(blocks))
    return runpy.run_path(str(script))


def screenshots():
    f = models.poisson(64)
    f.profile()
    with tempfile.TemporaryDirectory() as log, board(Path(log), shutil.which("chromium")) as server:
        solver, poisson = server.export(finite_volumes.record(3)), server.export(f)
        graph = server.open([solver, poisson], width=1350, height=960).show(solver, "u0")
        path = [
            "3 x step, reconstruct, rusanov, minmod, flux",
            "step 1",
            "step",
            "rusanov",
            "speed",
        ]
        for depth in range(len(path)):
            graph.expand("/".join(path[: depth + 1]))
        graph.card("/".join([*path, "maximum"]))
        graph.screenshot(HERE / "tensorboard.png")
        graph.show(poisson, "log_k").choose_tag("replay")
        for scope in ("poisson", "poisson/solve", "poisson/solve/u"):
            graph.expand(scope)
        graph.colour_by("Compute time")
        graph.card("poisson/solve/u/factorise")
        graph.screenshot(HERE / "profile.png")
    shrink(HERE / "tensorboard.png")
    shrink(HERE / "profile.png")


if __name__ == "__main__":
    drawings()
    examples()
    screenshots()

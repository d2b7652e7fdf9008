"""The views: what an export costs, how it grows, and what the call structure costs a recording."""

import io
import shutil
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

import tapekit as tk
from benchmarks import workloads
from benchmarks.harness import Row, best_of, median_pair, milliseconds, peak_bytes
from benchmarks.recording import on_tapekit, pyadjoint_tape


def exporter(f, name):
    def export():
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            f.visualise(Path(folder) / name)

    return export


def against_pyadjoint(work, f, name):
    ours, theirs = best_of(exporter(f, name), lambda: pyadjoint_tape(*workloads.chain()), repeats=3)
    detail = milliseconds(export=ours, pyadjoint=theirs)
    return Row(work, ours / theirs, "× pyadjoint recording 100,000", at_most=1, detail=detail)


def call_structure():
    model, point = workloads.lorenz96(250)

    def without():
        """No frame is looked at, so there are no source lines either."""
        with (
            mock.patch("tapekit.arrays.recording.current_site", lambda depth: (None, None)),
            mock.patch("tapekit.tape.tape.current_anchor", lambda: None),
        ):
            return on_tapekit(model, point, with_steps=True)

    assert "rate" in on_tapekit(model, point).summary() and ".py:" not in without().summary()
    ours, bare = median_pair(lambda: on_tapekit(model, point, with_steps=True), without, 51)
    work = "`lorenz96`: recording with calls and source lines"
    return Row(work, ours / bare, "× without", 1.2, None, milliseconds(captured=ours, without=bare))


def in_scopes(count):
    def model(y):
        for i in range(count):
            with tk.get_working_tape().name_scope(f"scope {i}"):
                y = np.sin(y) * y
        return y

    return on_tapekit(model, 0.5)


GROWING = {
    "blocks": lambda scale: on_tapekit(*workloads.chain(2000 * scale)),
    "scopes": lambda scale: in_scopes(2000 * scale),
    "steps": lambda scale: on_tapekit(*workloads.wave(8, 200 * scale), with_steps=True),
}


def growth():
    for what, make in GROWING.items():
        small, large = (exporter(make(scale), "log") for scale in (1, 10))
        work = f"Ten times the {what}: TensorBoard export"
        long, short = median_pair(large, small, 11)
        yield Row(work, long / short, "× the time", 13, None, milliseconds(small=short, large=long))
        yield Row(work, peak_bytes(large) / peak_bytes(small), "× the memory", at_most=13)


def rows():
    yield call_structure()
    yield against_pyadjoint(
        "TensorBoard export of 100,000 blocks", on_tapekit(*workloads.chain()), "log"
    )
    if shutil.which("dot"):
        f = on_tapekit(*workloads.wave(16, 5000), with_steps=True)
        yield against_pyadjoint("SVG of `wave` with 5,000 steps (130,000 blocks)", f, "wave.svg")
        del f
    yield from growth()

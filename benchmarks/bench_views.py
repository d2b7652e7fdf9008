"""The views: what an export costs, how it grows, and what source lines cost a recording."""

import io
import shutil
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np

import tapekit as tk
from benchmarks import workloads
from benchmarks.harness import Row, best_of, median_pair, milliseconds, peak_bytes
from benchmarks.recording import on_tapekit, pyadjoint_tape
from tapekit.graph.calls import current_source


def exporter(f, name):
    def export():
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            f.visualise(Path(folder) / name)

    return export


def against_pyadjoint(work, f, name):
    ours, theirs = best_of(exporter(f, name), lambda: pyadjoint_tape(*workloads.chain()), repeats=3)
    detail = milliseconds(export=ours, pyadjoint=theirs)
    return Row(work, ours / theirs, "× pyadjoint recording 100,000", at_most=1, detail=detail)


def no_source(depth=None):
    return None


def source_lines():
    model, point = workloads.lorenz96(250)

    def without():
        with ExitStack() as stack:
            for name, module in list(sys.modules.items()):
                if (
                    name.startswith("tapekit")
                    and vars(module).get("current_source") is current_source
                ):
                    stack.enter_context(mock.patch.object(module, "current_source", no_source))
            return on_tapekit(model, point, with_steps=True)

    assert ".py:" not in without().summary()
    ours, bare = median_pair(lambda: on_tapekit(model, point, with_steps=True), without, 51)
    detail = milliseconds(with_lines=ours, without=bare)
    return Row(
        "`lorenz96`: recording with source lines", ours / bare, "× without", 1.15, None, detail
    )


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
    yield source_lines()
    yield against_pyadjoint(
        "TensorBoard export of 100,000 blocks", on_tapekit(*workloads.chain()), "log"
    )
    if shutil.which("dot"):
        f = on_tapekit(*workloads.wave(16, 5000), with_steps=True)
        yield against_pyadjoint("SVG of `wave` with 5,000 steps (130,000 blocks)", f, "wave.svg")
        del f
    yield from growth()

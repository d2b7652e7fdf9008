"""What `values=True` costs, and how large its log is."""

import io
import tempfile
from contextlib import redirect_stdout

from benchmarks import workloads
from benchmarks.harness import Row, median_pair, milliseconds, seconds
from benchmarks.recording import on_tapekit


def log_bytes(f):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        files = f.visualise(folder, values=True).rglob("events.*")
        return sum(file.stat().st_size for file in files)


def rows():
    model, point = workloads.wave()
    f = on_tapekit(model, point, with_steps=True)

    def sweeps():
        f(point)
        f.derivative()

    sweeps()
    first = seconds(lambda: log_bytes(f))
    ours, plain = median_pair(lambda: log_bytes(f), sweeps, 5)
    detail = milliseconds(export=ours, first_export=first, replay_and_gradient=plain)
    work = "`wave`: TensorBoard export with `values=True`"
    yield Row(work, ours / plain, "× an interpreted replay and gradient", 4, None, detail)
    long = on_tapekit(*workloads.wave(128, 5000), with_steps=True)
    yield Row(
        "`wave` with 5,000 steps: the log with `values=True`", log_bytes(long) / 1e6, "MB", 50
    )

"""TensorBoard's log directories: a run for each tape, and the server that shows them."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import struct
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event

from tapekit.view import files

MOST_FRAMES = 100
ALL_FRAMES = f"--samples_per_plugin=images={MOST_FRAMES}"
"""Without this option, TensorBoard keeps ten images of each series."""

_RUNS: WeakKeyDictionary[Any, dict[Path, str]] = WeakKeyDictionary()
"""The name of each run, by tape and log directory."""
_COUNTS: Counter[Path] = Counter()


def run_of(tape: Any, logdir: Path) -> str:
    """The name of a tape's run. It is the script's, so that a script renews only its own runs."""
    runs, logdir = _RUNS.setdefault(tape, {}), logdir.resolve()
    if logdir not in runs:
        _COUNTS[logdir] += 1
        runs[logdir] = _script() + (f".{_COUNTS[logdir]}" if _COUNTS[logdir] > 1 else "")
    return runs[logdir]


def _script() -> str:
    path = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "tape")
    return (
        re.sub(r"[^\w-]", "", path.parent.name if path.stem == "__main__" else path.stem) or "tape"
    )


def write_run(folder: Path, events: Iterable[Any]) -> None:
    """Add one event file. TensorBoard shows the graph with the largest step."""
    now, events = time.time_ns() // 1000, list(events)
    for event in events:
        event.step = now
    _write(folder, events, "tapekit")


def write_values(folder: Path, events: Sequence[Any]) -> None:
    """Scalars and images, in place of the run's earlier ones, which belong to another point."""
    for earlier in folder.glob("events.out.tfevents.*.tapekit-values"):
        with suppress(OSError):
            earlier.unlink()
    if events:
        _write(folder, events, "tapekit-values")


def _write(folder: Path, events: Sequence[Any], ending: str) -> None:
    now, parts = time.time_ns() // 1000, []
    for event in (Event(file_version="brain.Event:2"), *events):
        event.wall_time = now / 1e6
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        parts += [length, _checksum(length), data, _checksum(data)]
    name = f"events.out.tfevents.{now // 10**6}.{now % 10**6:06}.{os.getpid()}.{ending}"
    files.write(folder / name, *parts)


def _checksum(data: bytes) -> bytes:
    """The masked CRC of a record. TensorBoard's own is in Python, and takes seconds."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _program() -> str:
    """This environment's TensorBoard, which is not on the path unless that is activated."""
    own = shutil.which("tensorboard", path=sysconfig.get_path("scripts"))
    return "tensorboard" if own in (None, shutil.which("tensorboard")) else str(own)


def command(logdir: Path, options: Sequence[str] = ()) -> str:
    option = ["--logdir", str(logdir)] if str(logdir)[0] != "-" else [f"--logdir={logdir}"]
    return shlex.join([_program(), *option, *options])


def launch(logdir: Path, options: Sequence[str] = ()) -> tuple[int, int]:
    """The port and the process of a TensorBoard on `logdir`. One that runs is used again."""
    from tensorboard import manager

    chosen = "TENSORBOARD_BINARY" in os.environ
    os.environ.setdefault("TENSORBOARD_BINARY", _program())
    try:
        result = manager.start([f"--logdir={logdir.absolute()}", "--host=localhost", *options])
    finally:
        if not chosen:
            del os.environ["TENSORBOARD_BINARY"]
    if not isinstance(result, manager.StartLaunched | manager.StartReused):
        raise files.ExportError(
            f"The log is written, but TensorBoard did not start: {result}. "
            f"Start it yourself with: {command(logdir, options)}"
        )
    return result.info.port, result.info.pid

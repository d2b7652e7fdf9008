"""Chooses the writer for a path, and says how to open what it wrote."""

from __future__ import annotations

import os
import webbrowser
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tapekit.errors import InputError
from tapekit.view import graphdef, logs
from tapekit.view.building import build
from tapekit.view.ranges import bounded
from tapekit.view.subject import Subject


def as_path(output: Any) -> Path:
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise InputError(
            f"Cannot write a picture to {output!r}. Give the path of a log directory, or of a "
            f".dot, .svg, .pdf or .png file."
        )
    return Path(os.fsdecode(output)).expanduser()


def to_tensorboard(
    tape: Any,
    subject: Subject,
    logdir: Path,
    sweeps: Mapping[str, graphdef.Costs],
    launch: bool = False,
    browse: bool = False,
) -> None:
    run = logs.run_of(tape, subject, logdir)
    logs.write_run(logdir / run, graphdef.events(bounded(build(subject)), sweeps))
    port, process = logs.launch(logdir) if launch else (6006, None)
    address = f"http://localhost:{port}/#graphs&run={quote(run)}"
    if launch:
        print(f"TensorBoard shows the graph at {address} until you stop process {process}.")
    else:
        print(f"To see the graph, run\n  {logs.command(logdir)}\nand open {address}")
    if browse:
        webbrowser.open_new_tab(address)

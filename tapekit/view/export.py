"""Chooses the writer for a path, and says how to open what it wrote."""

from __future__ import annotations

import os
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapekit.console import printable
from tapekit.errors import InputError
from tapekit.ir.collector import building
from tapekit.view import dot, files, graphdef, logs
from tapekit.view.building import build
from tapekit.view.outline import Outline
from tapekit.view.profile import Measurements
from tapekit.view.ranges import bounded
from tapekit.view.subject import Subject
from tapekit.view.text import summary

if TYPE_CHECKING:
    from tapekit.view.values.survey import Survey

DRAWINGS = ".dot", ".svg", ".pdf", ".png"
_OTHER_FORMATS = ".eps", ".gif", ".gv", ".html", ".jpeg", ".jpg", ".json", ".ps", ".txt"
"""Nobody means these as the names of directories."""


def as_path(output: Any) -> Path:
    name = os.fsdecode(output) if isinstance(output, str | os.PathLike) else ""
    if not name or "\0" in name or name.lower().endswith(_OTHER_FORMATS):
        raise InputError(
            f"Cannot write a picture to {output!r}. Give the path of a log directory, or of a "
            f".dot, .svg, .pdf or .png file."
        )
    return Path(name).expanduser()


def to_graphviz(subject: Subject, path: Path, depth: int | None, browse: bool = False) -> None:
    files.write(path, dot.render(Outline(subject, depth), path.suffix[1:].lower()))
    if browse:
        webbrowser.open_new_tab(path.absolute().as_uri())


def for_notebook(subject: Subject) -> dict[str, str]:
    """A drawing, with the summary for front ends that show none and machines without `dot`."""
    outline = Outline(subject)
    bundle = {"text/plain": str(summary(outline, subject.store.remarks()))}
    try:
        bundle["image/svg+xml"] = dot.render(outline, "svg").decode()
    except files.ExportError as error:
        bundle["text/plain"] += f"\n{error}"
    return bundle


def to_tensorboard(
    tape: Any,
    subject: Subject,
    logdir: Path,
    measured: Measurements | None,
    survey: Survey | None = None,
    launch: bool = False,
    browse: bool = False,
) -> None:
    run = logs.run_of(tape, logdir)
    _write_log(logdir / run, subject, measured or Measurements(), survey)
    logs.write_values(logdir / run, survey.events() if survey else ())
    options = [logs.ALL_FRAMES] if survey else []
    port, process = logs.launch(logdir, options) if launch else (6006, None)
    address = f"http://localhost:{port}/#graphs"
    if launch:
        print(f"TensorBoard shows the graph at {address} until you stop process {process}.")
    else:
        command = printable(logs.command(logdir, options))
        print(f"To see the graph, run\n  {command}\nand open {address}")
    if any(folder.name != run for folder in logdir.iterdir() if folder.is_dir()):
        print(printable(f"The log has several runs. This one is {run!r}."))
    if browse:
        webbrowser.open_new_tab(address)


@building
def _write_log(
    folder: Path, subject: Subject, measured: Measurements, survey: Survey | None
) -> None:
    root = bounded(survey.picture() if survey else build(subject))
    logs.write_run(folder, graphdef.events(root, measured, subject.badges(root)))

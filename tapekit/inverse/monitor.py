"""Shows how an optimisation goes: a line on the terminal, and curves for TensorBoard."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tapekit.ops.clients import is_first_rank


class Monitor:
    def __init__(self, functional: Any, title: str, shown: bool, logdir: Any) -> None:
        self._curves = None if logdir is None else _Curves(functional, logdir)
        self._bar = tqdm(desc=title, unit=" iterations", disable=not (shown and is_first_rank()))
        self.iterations = -1

    def show(self, figures: dict[str, float]) -> None:
        """The first call is for the first point."""
        self.iterations += 1
        self._bar.set_postfix({name: f"{figure:.6g}" for name, figure in figures.items()}, False)
        self._bar.update(self.iterations > 0)
        if self._curves is not None and is_first_rank():
            self._curves.add(self.iterations, figures)

    def close(self) -> None:
        self._bar.close()


class _Curves:
    """A run of its own for each optimisation, so that curves can be compared."""

    def __init__(self, functional: Any, logdir: Any) -> None:
        from tapekit.view import export, files

        folder = export.as_path(logdir)
        if hasattr(functional, "visualise"):
            functional.visualise(folder)
        now = time.time()
        run = time.strftime("minimize-%Y%m%d-%H%M%S", time.localtime(now)) + f"{now % 1:.3f}"[1:]
        self._path = Path(folder, run, f"events.out.tfevents.{now:.0f}.{os.getpid()}.tapekit")
        if is_first_rank():
            files.write(self._path, b"")

    def add(self, step: int, figures: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=step)
        for name, figure in figures.items():
            event.summary.value.add(tag=f"minimize/{name}", simple_value=figure)
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

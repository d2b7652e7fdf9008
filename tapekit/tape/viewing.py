"""The methods through which tapes and functionals show themselves."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapekit.graph.graph import Graph
from tapekit.tape.recorder import Recorder, recorder_of_variable
from tapekit.view.subject import Subject

if TYPE_CHECKING:
    from tapekit.tape.path import Path as TapePath


class _Views:
    def _subject(self) -> tuple[Any, Subject]:
        """The tape, and what there is to draw."""
        raise NotImplementedError

    def visualise(
        self,
        output: str | os.PathLike[str] = "log",
        launch_tensorboard: bool = False,
        open_in_browser: bool = False,
        *,
        depth: int | None = None,
    ) -> Path:
        """Draw into a `.dot`, `.svg`, `.pdf` or `.png` file, or else a TensorBoard log directory.

        In a drawing, `depth` is how many levels of scopes are open. For a log, it prints how to
        open it. Returns the path.
        """
        from tapekit.view import export

        path, (tape, subject) = export.as_path(output), self._subject()
        if path.suffix.lower() in export.DRAWINGS:
            export.to_graphviz(subject, path, depth, open_in_browser)
        else:
            export.to_tensorboard(tape, subject, path, {}, launch_tensorboard, open_in_browser)
        return path

    def summary(self, depth: int | None = None) -> str:
        """A tree of scopes and blocks, with counts, shapes and bytes kept, `depth` levels deep."""
        from tapekit.view import outline, text

        _, subject = self._subject()
        return text.summary(outline.Outline(subject, depth), subject.store.remarks())

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        from tapekit.view import export

        return export.for_notebook(self._subject()[1])


class TapeViews(_Views):
    """Mixed into `Tape`."""

    def _subject(self) -> tuple[Any, Subject]:
        recorder, nodes = _visible(self)
        return self, Subject(recorder.store, nodes, _origin)


class FunctionalViews(_Views):
    """Mixed into `ReducedFunctional`."""

    tape: Any
    _path: TapePath

    def _hold(self) -> None:
        raise NotImplementedError

    def _subject(self) -> tuple[Any, Subject]:
        self._hold()
        (recorder, nodes), plan = _visible(self.tape), self._path.plan()
        if len(nodes) < len(plan.graph.ops):
            nodes = sorted({*nodes, *plan.nodes})
        return self.tape, Subject(recorder.store, nodes, _origin, plan)


def _visible(tape: Any) -> tuple[Recorder, range | list[int]]:
    """A tape's recorder, and the nodes of the blocks that it lists."""
    from tapekit.tape.working import flattened, recorder_of

    recorder = recorder_of(tape, final=True)
    leaves = tape.leaves if isinstance(tape, TapeViews) else flattened(tape.get_blocks())
    size = len(recorder.store.graph.ops)
    return recorder, range(size) if len(leaves) >= size else sorted(recorder.nodes_of(leaves))


def _origin(block: Any) -> tuple[Graph, int] | None:
    for variable in block.get_outputs()[:1]:
        recorder = recorder_of_variable(variable)
        if recorder is not None and (node := recorder.node_of(block)) is not None:
            return recorder.store.graph, node
    return None

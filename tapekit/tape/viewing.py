"""The methods through which tapes and functionals show themselves."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tapekit.console import printable
from tapekit.graph.calls import Source
from tapekit.graph.graph import Graph
from tapekit.ops.clients import is_first_rank
from tapekit.sweeps.point import Point
from tapekit.sweeps.progress import silent
from tapekit.sweeps.turns import Use, in_turn
from tapekit.tape import calls
from tapekit.tape.groups import flattened
from tapekit.tape.internals import announce_replay, progress_of
from tapekit.tape.path import Path as TapePath
from tapekit.tape.recorder import Recorder, recorder_of_variable
from tapekit.view.subject import Subject

if TYPE_CHECKING:
    from tapekit.view.checks.report import Report
    from tapekit.view.profile import Measurements, Profile
    from tapekit.view.values.survey import Survey


class _Views:
    _measured: Measurements | None = None
    """The last profile."""

    def _subject(self) -> tuple[Any, Subject]:
        """An object that identifies the tape, and what there is to draw."""
        raise NotImplementedError

    def _derivatives(self) -> Callable[[], Point] | None:
        """What gives the derivatives at the current point, if there is an output."""
        return None

    def _survey(self, with_images: bool = False) -> Survey:
        from tapekit.view.values.survey import Survey

        def run() -> Survey:
            return Survey(self._subject()[1], self._derivatives(), with_images)

        return in_turn(self._subject()[1].store, Use.OTHER, run)

    def visualise(
        self,
        output: str | os.PathLike[str] = "log",
        launch_tensorboard: bool = False,
        open_in_browser: bool = False,
        *,
        depth: int | None = None,
        values: bool = False,
    ) -> Path:
        """Draw the graph. For a TensorBoard log, it prints how to open it.

        Args:
            output: A `.dot`, `.svg`, `.pdf` or `.png` file, or else a log directory.
            launch_tensorboard: Whether to start TensorBoard on the log.
            open_in_browser: Whether to show the result.
            depth: In a drawing, how many levels of scopes are open.
            values: Whether to show values and adjoints at the current point. A log then also
                gets Scalars and Images, against the time step.

        Returns:
            The path.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> tape.visualise("cube.dot").name
        'cube.dot'
        """
        from tapekit.view import export

        path, (tape, subject) = export.as_path(output), self._subject()
        is_drawing = path.suffix.lower() in export.DRAWINGS
        survey = self._survey(with_images=not is_drawing) if values else None
        subject = survey.subject if survey else subject
        if not is_first_rank():
            return path
        for note in survey.notes if survey else ():
            print(printable(note))
        if is_drawing:
            export.to_graphviz(subject, path, depth, open_in_browser)
        else:
            measured = self._measured
            export.to_tensorboard(
                tape, subject, path, measured, survey, launch_tensorboard, open_in_browser
            )
        return path

    def summary(self, depth: int | None = None, *, values: bool = False) -> str:
        """A tree of scopes and blocks, with counts, shapes and bytes kept.

        Args:
            depth: How many levels of scopes are open.
            values: Whether to show values and adjoints at the current point.

        Returns:
            The text.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     J = x**3
        >>> "power" in tape.summary()
        True
        """
        from tapekit.view import outline, text

        survey = self._survey() if values else None
        subject = survey.subject if survey else self._subject()[1]
        remarks = [*subject.store.remarks(), *(survey.notes if survey else ())]
        return text.summary(outline.Outline(subject, depth), remarks)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        from tapekit.view import export

        return export.for_notebook(self._subject()[1])


class TapeViews(_Views):
    """Mixed into `Tape`."""

    def _subject(self) -> tuple[Any, Subject]:
        recorder, nodes = _visible(self)
        return self, Subject(recorder.store, nodes, _node_of)

    def check(self) -> Report:
        """Print where a NaN or an infinity arises, also inside a solve that has failed.

        It needs no output, so it serves when a recording ended in an error. To test derivatives,
        use the `check()` of a functional.

        Returns:
            The list of findings, which is empty if all is well.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     J = tk.array(2.0) ** 3
        >>> len(tape.check())  # doctest: +ELLIPSIS
        No faults in ...
        0
        """
        from tapekit.view.checks.walk import check_values

        subject = self._subject()[1]
        report = in_turn(subject.store, Use.OTHER, check_values, subject.store, subject.nodes)
        _say(report)
        return report


class FunctionalViews(_Views):
    """Mixed into `ReducedFunctional`."""

    tape: Any
    _path: TapePath
    _made_at: Source | None = None

    def _hold(self) -> None:
        raise NotImplementedError

    def _subject(self) -> tuple[Any, Subject]:
        self._hold()
        (recorder, nodes), subgraph = _visible(self.tape), self._path.subgraph()
        if len(nodes) < len(subgraph.graph.ops):
            nodes = sorted({*nodes, *subgraph.numbers})
        # pyadjoint's own tapes cannot be referred to weakly.
        tape = self.tape if isinstance(self.tape, TapeViews) else recorder
        return tape, Subject(recorder.store, nodes, _node_of, subgraph, made_at=self._made_at)

    @calls.alone()
    def profile(
        self, output: str | os.PathLike[str] | None = None, *, depth: int | None = None
    ) -> Profile:
        """Run each sweep once, and print its time and memory by scope and block.

        From now on `visualise` adds a TensorBoard tag for each sweep.

        Args:
            output: If given, `visualise` writes there at once.
            depth: How many levels of scopes are open.

        Returns:
            The table that it printed.

        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**3, 2.0)
        >>> table = f.profile()  # doctest: +ELLIPSIS, +NORMALIZE_WHITESPACE
         replay adjoint tangent hessian ...
        """
        from tapekit.view import outline, profile

        path = self._interpreted()

        def replay() -> None:
            announce_replay(self.tape)
            path.replay(silent)

        self._hold()
        measured = profile.measure(path.store, path.subgraph(), replay, lambda: path.point(silent))
        if path != self._path:
            measured.notes.append("These are the times without compile(), which fuses blocks.")
        self._measured = measured
        result = profile.Profile(outline.Outline(self._subject()[1], depth), measured)
        _say(result)
        if output is not None:
            self.visualise(output, depth=depth)
        return result

    @calls.alone()
    def check(self) -> Report:
        """Test each block on the path at the current point, and print what is wrong with which.

        Returns:
            The list of findings, which is empty if all is well.

        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**3, 2.0)
        >>> len(f.check())  # doctest: +ELLIPSIS
        No faults in ... blocks on the path.
        0
        """
        from tapekit.view.checks.walk import check

        path = self._interpreted()
        self._hold()
        subgraph, point = path.subgraph(), partial(path.point, silent)
        ends = subgraph.outputs + path.guards()
        report = check(path.store, subgraph, ends, point, progress_of(self.tape))
        _say(report)
        return report

    def _derivatives(self) -> Callable[[], Point]:
        return partial(self._interpreted().point, silent)

    def _interpreted(self) -> TapePath:
        """The path without machine code, which has no blocks to time or to test."""
        path = self._path
        return TapePath(path.store, path.inputs, path.outputs, end=path.end)


def _say(text: object) -> None:
    if is_first_rank():
        print(text)


def _visible(tape: Any) -> tuple[Recorder, range | list[int]]:
    """A tape's recorder, and the nodes of the blocks that it lists."""
    # These two import this file, for the methods of `Tape`.
    from tapekit.tape.tape import Tape
    from tapekit.tape.working import recorder_of

    recorder = recorder_of(tape, final=True)
    leaves = tape._leaves if isinstance(tape, Tape) else flattened(tape.get_blocks())
    size = len(recorder.store.graph.ops)
    return recorder, range(size) if len(leaves) >= size else sorted(recorder.nodes_of(leaves))


def _node_of(block: Any) -> tuple[Graph, int] | None:
    for variable in block.get_outputs()[:1]:
        recorder = recorder_of_variable(variable)
        if recorder is not None and (node := recorder.node_of(block)) is not None:
            return recorder.store.graph, node
    return None

"""All that `values=True` shows of a recording, from one replay and one gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tapekit.ir.collector import building
from tapekit.sweeps.point import Point
from tapekit.view.building import build
from tapekit.view.picture import Group
from tapekit.view.spaces import unit_weights
from tapekit.view.subject import Subject
from tapekit.view.values.alarms import alarms
from tapekit.view.values.badges import BadgeMaker
from tapekit.view.values.events import Series
from tapekit.view.values.readings import Readings, last_values, replayed
from tapekit.view.values.sampling import sampled
from tapekit.view.values.states import Timeline


class Survey:
    """`point` gives the derivatives of a functional. A tape has values alone."""

    @building
    def __init__(
        self, subject: Subject, point: Callable[[], Point] | None, with_series: bool
    ) -> None:
        store, path = subject.store, subject.subgraph
        graph = store.graph
        timeline = Timeline(graph, root := build(subject))
        states = timeline.states()
        controls = {s: timeline.names.get(s, "control") for s in (path.inputs if path else ())}
        self._series = Series(graph, controls, states) if with_series else None
        self._readings = readings = Readings(
            store, self._series.watchers() if self._series else None
        )
        if path is None:
            needed, ends = set(subject.nodes), last_values(store, subject.nodes)
        else:
            needed, ends = replayed(store, path.outputs), path.outputs
        try:
            with np.errstate(all="ignore"):
                if point is not None:
                    readings.read_adjoints(point(), unit_weights(store, ends))
        except Exception as error:  # The values may well show why.
            readings.notes.append(f"The adjoints are unknown: {error}")
        readings.read_values(subject.nodes, [*ends, *controls], needed)
        badges = BadgeMaker(readings, timeline, alarms(readings, path, ends, states))
        self.subject, self.notes = replace(subject, badges=badges), readings.notes
        self._root, self._alarmed = root, badges.alarms

    def picture(self) -> Group:
        """The unfolded picture, with only a sample of the steps if the run is long."""
        return sampled(self._root, self._alarmed)

    def events(self) -> list[Any]:
        return list(self._series.events(self._readings)) if self._series else []

"""What TensorBoard's Scalars and Images tabs show: the controls, and the states step by step."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from tapekit.graph.graph import Graph
from tapekit.view.logs import MOST_FRAMES
from tapekit.view.values import images
from tapekit.view.values.readings import Readings, See, norm
from tapekit.view.values.states import State, steps_text

_MOST_SERIES, _MOST_POINTS = 32, 1000
_MOST_RUNS = 8
"""A loop that runs more often is an inner one, whose passes are not time steps."""
_IMAGE_BYTES = 25e6
_STATE, _CONTROL = ("state", "adjoint"), ("control", "gradient")


class Series:
    """Chooses what to show, and collects it while the sweeps pass. `controls` names their slots."""

    def __init__(self, graph: Graph, controls: Mapping[int, str], states: Sequence[State]) -> None:
        runs = Counter(state.site for state in states)
        states = [state for state in states if runs[state.site] <= _MOST_RUNS]
        states = sorted(states, key=lambda state: len(state.outer))[:_MOST_SERIES]
        self.points: dict[int, tuple[str, Sequence[str], int]] = {}
        """By slot: the name of its series, the words for its value and its adjoint, its step."""
        self.framed: set[int] = set()
        self.norms: dict[tuple[int, bool], float] = {}
        self.frames: dict[tuple[int, bool], images.Png] = {}
        self._taken: Counter[str] = Counter()
        shapes = [_shape(graph, next(iter(state.slots.values()))) for state in states]
        per_frame = sum(2 * images.most_bytes(s) for s in shapes if images.is_field(s))
        frames = min(MOST_FRAMES, int(_IMAGE_BYTES / (per_frame or 1)))
        for state, shape in zip(states, shapes):
            name = f"{state.name} in {steps_text(state.outer)}" if state.outer else state.name
            tag, steps = self._tag(name), _sample(list(state.slots), _MOST_POINTS)
            self.points.update({state.slots[step]: (tag, _STATE, step) for step in steps})
            if images.is_field(shape):
                self.framed.update(map(state.slots.__getitem__, _sample(steps, frames)))
        for slot, name in list(controls.items())[:_MOST_SERIES]:
            self.points[slot] = self._tag(name), _CONTROL, 0
            self.framed.update([slot] if graph.specs[slot] else [])

    def _tag(self, name: str) -> str:
        """A slash in a tag would open a section."""
        name = re.sub(r"\s+", " ", name.replace("/", "∕"))
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name} ({self._taken[name]})"

    def watchers(self) -> dict[int, See]:
        return dict.fromkeys(self.points, self._see)

    def _see(self, slot: int, is_adjoint: bool, entries: Any) -> None:
        if not is_adjoint:
            self.norms[slot, False] = norm(entries)
        if slot in self.framed:
            self.frames[slot, is_adjoint] = images.drawn(entries)

    def events(self, readings: Readings) -> Iterator[Any]:
        self.norms.update(
            {(s, True): readings.adjoints[s] for s in self.points if s in readings.adjoints}
        )
        for slot, (name, words, step) in self.points.items():
            summary = Summary()
            for is_adjoint, word in zip((False, True), words):
                if (size := self.norms.get((slot, is_adjoint))) is not None:
                    summary.value.add(tag=f"{name}/{word} norm", simple_value=size)
                if png := self.frames.get((slot, is_adjoint)):
                    image = summary.value.add(tag=f"{name}/{word}").image
                    image.encoded_image_string, image.width, image.height = png
            yield Event(step=step, summary=summary)


def _shape(graph: Graph, slot: int) -> tuple[int, ...]:
    spec = graph.specs[slot]
    return spec.shape if spec else ()


def _sample(steps: list[int], most: int) -> list[int]:
    """Evenly spread, with the first and the last."""
    chosen = np.linspace(0, len(steps) - 1, min(most, len(steps))).round().astype(int)
    return [steps[k] for k in chosen]

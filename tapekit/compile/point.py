"""Derivatives from machine code, and from the interpreter where that cannot give them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np

from tapekit.ad.masking import has_nan
from tapekit.ad.stages import Stage, Stages
from tapekit.backends.native.scripts import GuardFailure
from tapekit.compile.building import Build
from tapekit.compile.executable import NativeExecutable
from tapekit.ir.function import Function
from tapekit.ir.types import Slots, Value
from tapekit.ops.arithmetic import TieError
from tapekit.sweeps.foreign import COLUMNS
from tapekit.sweeps.point import Change, Point, Request
from tapekit.sweeps.progress import Progress
from tapekit.sweeps.runner import Runner
from tapekit.sweeps.subgraph import Seeds, Subgraph
from tapekit.sweeps.tie_sides import Sides


class CompiledPoint(Point):
    """Derivatives at the current point. `interpreter()` gives the point to fall back on."""

    def __init__(
        self, build: Build, function: Subgraph, progress: Progress, interpreter: Callable[[], Point]
    ) -> None:
        super().__init__(build.store, function, progress)
        self._build, self._make_interpreter = build, interpreter
        self._executable = cast(NativeExecutable, build.executable)

    @cached_property
    def _interpreter(self) -> Point:
        return self._make_interpreter()

    def _mended(self, request: Request, sides: Sides | None = None) -> list[Value]:
        width = self._width(request)
        if sides is None and self._can_run(request, width):
            with suppress(GuardFailure, TieError):
                found = self._natively(request) if width is None else self._by_rows(request, width)
                if not has_nan(found):
                    return found
            self._executable.retries += 1
        return self._interpreter._mended(request, sides)

    def _run(self, request: Request, *variant: Any, **named: Any) -> list[Value]:
        return self._interpreter._run(request, *variant, **named)

    def _can_run(self, request: Request, width: int | None) -> bool:
        if width is None:
            return COLUMNS.get() is None
        # Between kernels, the interpreter would run once for each row, and it can take all at once.
        is_alone = not self._build.is_mixed and self.function.is_stored_throughout
        return bool(width) and is_alone and not request.seeds

    def _batched(self, request: Request) -> Seeds:
        return request.directions[0] if request.directions else request.weights or {}

    def _width(self, request: Request) -> int | None:
        """The length of the batch axis, if there is one."""
        for slot, seed in {**self._batched(request), **request.seeds}.items():
            if (spec := self.function.specs[slot]) and seed.ndim > len(spec.shape):
                return len(seed)
        return None

    def _by_rows(self, request: Request, width: int) -> list[Value]:
        rows = []
        for k in range(width):
            row = {slot: seed[k] for slot, seed in self._batched(request).items()}
            own = (
                request._replace(directions=[row])
                if request.directions
                else request._replace(weights=row)
            )
            rows.append(self._natively(own))
        return [None if each[0] is None else np.stack(each) for each in zip(*rows)]

    def _natively(self, request: Request) -> list[Value]:
        """A gradient is taken by all inputs, so that one script serves every request."""
        self._executable.progress, inputs = self.progress, self._build.part.inputs
        if request.weights is None or request.wanted == inputs:
            return super()._run(request)
        found = dict(zip(inputs, super()._run(request._replace(wanted=inputs))))
        return [found[slot] for slot in request.wanted]

    def _stages(self, function: Function) -> Stages:
        return self._executable.stages

    def _runner(self, extras: Mapping[int, Value], change: Change | None) -> Runner:
        return self._executable

    def _gradient_stage(self, stages: Stages, weighted: Slots, wanted: Slots) -> Stage:
        return stages.gradient(weighted, wanted)

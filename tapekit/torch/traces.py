"""The derivatives of a recorded PyTorch function, by autograd on its replay.

That differentiates the values which the function computes. Where autograd itself would do something
else, the function has a custom rule, which is recorded too, or else it is refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from tapekit.bridges.calling import OnTensors
from tapekit.bridges.operation import LinearMap, Trace
from tapekit.errors import MissingRuleError, UnsupportedError
from tapekit.ir.builder import spread
from tapekit.ir.types import Mask, Values
from tapekit.torch.program import Program, in_double, is_continuous, to_numpy, to_tensor
from tapekit.torch.recording import Flags, Recorder

Tensors = list[Any]

_NO_RULE = "derivative|differentia|gradient"
"""In the errors of autograd. Those of an operation itself have the same type."""


class Replayed(Trace):
    framework = "PyTorch"

    def __init__(self, name: str, function: OnTensors, values: Values, taped: Mask) -> None:
        self.name = name
        self._varies = tuple(t and x.dtype.kind in "fc" for x, t in zip(values, taped))
        self._gradient: Program | None = None
        """From the inputs and the outputs' cotangents to the inputs', if there is a custom rule."""
        with _with_autograd():
            recorder, xs, ys = _recorded(name, function, values, taped)
            self._forward, self.continuous = recorder.program(ys), list(map(is_continuous, ys))
            self._require_same_values(values, ys)
            ys = list(compress(ys, self.continuous))
            self._weights = [(y.shape, in_double(y).dtype) for y in ys]
            if any(Flags.CUT in recorder.flags(y) for y in ys):
                if recorder.has_custom_rule:
                    raise self._cut()
                self._refuse_lost_paths(function, values, taped)
            elif recorder.has_custom_rule and any(self._varies):
                self._gradient = _recorded_gradient(recorder, list(compress(xs, self._varies)), ys)

    def apply(self, xs: Values) -> Values:
        return list(map(to_numpy, self._forward(list(map(to_tensor, xs)))))

    def jvp(self, xs: Values, active: Mask) -> LinearMap:
        # The gradient is linear in its weights, and its transpose is the tangent.
        with self._giving("tangent"):
            gs = [
                torch.ones(shape, dtype=dtype, device="cpu", requires_grad=True)
                for shape, dtype in self._weights
            ]
            gradient = self._vjp(_tensors(xs, active), active, gs)
        return self._transpose("tangent", gradient, gs)

    def vjp(self, xs: Values, active: Mask) -> LinearMap:
        if self._gradient is not None:
            point = list(map(to_tensor, xs))
            return lambda gs: list(
                map(to_numpy, self._vjp(point, active, list(map(to_tensor, gs))))
            )
        with self._giving("gradient"):
            point = _tensors(xs, active)
            return self._transpose("gradient", self._outputs(point), list(compress(point, active)))

    def hvp(self, xs: Values, active: Mask, gs: Values) -> LinearMap:
        with self._giving("Hessian action"):
            point = _tensors(xs, active)
            if self._gradient is not None:
                self._require_true_rule(point, active)
            gradient = self._vjp(point, active, list(map(to_tensor, gs)))
        return self._transpose("Hessian action", gradient, list(compress(point, active)))

    def _outputs(self, xs: Tensors) -> Tensors:
        return list(compress(self._forward(xs), self.continuous))

    def _vjp(self, xs: Tensors, active: Mask, gs: Tensors) -> Tensors:
        if self._gradient is None:
            return _grad(self._outputs(xs), list(compress(xs, active)), gs, create_graph=True)
        return list(compress(spread(self._gradient([*xs, *gs]), self._varies), active))

    def _transpose(self, what: str, results: Tensors, sources: Tensors) -> LinearMap:
        def run(weights: Values) -> Values:
            with self._giving(what):
                seeds = [None if w is None else to_tensor(w) for w in weights]
                return list(map(to_numpy, _grad(results, sources, seeds)))

        return run

    @contextmanager
    def _giving(self, what: str) -> Iterator[None]:
        try:
            with _with_autograd():
                yield
        except RuntimeError as error:
            if isinstance(error, MissingRuleError) or not re.search(_NO_RULE, str(error)):
                raise
            raise MissingRuleError(
                f"PyTorch cannot give the {what} of {self.name!r}: {error}"
            ) from None

    def _require_same_values(self, xs: Values, ys: Tensors) -> None:
        """What ran in single precision runs in double precision now, and so may differ."""
        if any(step.operation is in_double for step in self._forward.steps):
            return
        if not _agree(ys, self._forward(list(map(to_tensor, xs)))):
            raise UnsupportedError(
                f"{self.name!r} computes a part of its result outside PyTorch's operations, as a "
                f"compiled extension does. Run that part as a tapekit.primitive."
            )

    def _require_true_rule(self, xs: Tensors, active: Mask) -> None:
        """A second derivative goes through `forward`'s operations, so `backward` must match."""
        ys = self._outputs(xs)
        gs = _random_like(ys)
        if not _agree(_grad(ys, list(compress(xs, active)), gs), self._vjp(xs, active, gs)):
            raise MissingRuleError(
                f"{self.name!r} has no Hessian action: by a hook or a torch.autograd.Function, its "
                f"gradient is not the derivative of the operations in its forward pass. Write that "
                f"part as a tapekit.primitive, with hvp=."
            )

    def _refuse_lost_paths(self, function: OnTensors, values: Values, taped: Mask) -> None:
        """A cut may be harmless, as that of a shift in a softmax is. At zero, most seem so."""
        rng = np.random.default_rng(0)
        nearby = [
            x + 0.01 * (abs(x) + 1) * rng.uniform(0.5, 1, x.shape) if varies else x
            for x, varies in zip(values, self._varies)
        ]
        for point in values, nearby:
            is_same = False
            with suppress(RuntimeError):
                recorder, xs, ys = _recorded(self.name, function, point, taped)
                ys, again = list(compress(ys, self.continuous)), _tensors(point, self._varies)
                gs, replayed = _random_like(ys), recorder.program(ys)(again)
                own = _grad(ys, list(compress(xs, self._varies)), gs)
                is_same = _agree(own, _grad(replayed, list(compress(again, self._varies)), gs))
            if not is_same:
                raise self._cut()

    def _cut(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.name!r} hides a part of its derivative from autograd, by detach(), .data, "
            f"no_grad, or a gradient without create_graph=True. Leave that out: its arguments "
            f"require a gradient already. If a constant is meant, pass tapekit.stop_gradient(x) as "
            f"one more argument."
        )


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Whatever mode the caller is in. `as_function` runs the tape without autograd."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _recorded(
    name: str, function: OnTensors, values: Values, taped: Mask
) -> tuple[Recorder, Tensors, Tensors]:
    recorder, xs = Recorder(name), [to_tensor(x, x.dtype.kind in "fc") for x in values]
    copies = list(map(torch.clone, xs))  # The function may write into these.
    for copy, is_taped in zip(copies, taped):
        recorder.add_input(copy, is_taped)
    with recorder.running():
        return recorder, xs, function(*copies)


def _recorded_gradient(recorder: Recorder, xs: Tensors, ys: Tensors) -> Program:
    gs = _random_like(ys)
    for g in gs:
        recorder.add_input(g, True)
    pairs = [(get_gradient_edge(y), g) for y, g in zip(ys, gs) if y.requires_grad]
    if not pairs:
        return recorder.program([None] * len(xs))
    # Given tensors and not edges, `grad` would hide `backward` from the search for escapes.
    (results, weights), sources = zip(*pairs), list(map(get_gradient_edge, xs))
    with recorder.running():
        found = torch.autograd.grad(results, sources, weights, allow_unused=True)
    return recorder.program(found)


def _tensors(xs: Values, active: Mask) -> Tensors:
    return list(map(to_tensor, xs, active))


def _grad(ys: Tensors, xs: Tensors, gs: Tensors, create_graph: bool = False) -> Tensors:
    pairs = [(y, g) for y, g in zip(ys, gs) if y is not None and g is not None and y.requires_grad]
    if not pairs:
        return [None] * len(xs)
    results, weights = zip(*[(y, g.to(y.dtype) if y.is_complex() else g.real) for y, g in pairs])
    found = torch.autograd.grad(results, xs, weights, True, create_graph, allow_unused=True)
    return [g.to_dense() if g is not None and g.is_sparse else g for g in found]


def _random_like(ys: Tensors) -> Tensors:
    rng = np.random.default_rng(0)
    pairs = ((y, rng.uniform(0.5, 1.5, tuple(y.shape))) for y in ys)
    return [to_tensor(g * (1 + 0.5j) if y.is_complex() else g).to(y.dtype) for y, g in pairs]


def _agree(these: Tensors, those: Tensors) -> bool:
    """Whether two lists of tensors are the same but for rounding, wherever both are finite."""
    pairs = [
        [np.zeros(()) if g is None else 1.0 * to_numpy(g) for g in pair]
        for pair in zip(these, those)
    ]
    size = max(np.max(abs(g), initial=0, where=np.isfinite(g)) for pair in pairs for g in pair)
    with np.errstate(invalid="ignore"):
        return not any((abs(a - b) > 1e-6 * size).any() for a, b in pairs)

"""The results of a cut at its operands: plain ones, or nodes of the working tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, product
from typing import Any, cast

import numpy as np

from tapekit.arrays import origins
from tapekit.arrays.array import is_taped
from tapekit.arrays.recording import Node, data_of
from tapekit.graph.origins import Origin
from tapekit.ir.builder import mask_of
from tapekit.ir.op import Op
from tapekit.ir.types import Mask, Shape, Slots, Value
from tapekit.ops.null_spaces import VARIATION
from tapekit.tape import looks, null_spaces
from tapekit.transforms import ops
from tapekit.transforms.cuts import Cut, Frame, OnTape, T

_LOST = "a functional or a foreign block"


class Evaluation:
    """A cut at `operands`, which are lifted, one for each of its inputs.

    A `frame` must not share memory with a plain operand, which the program may write into. Without
    a frame, call `record` first. A method takes its result as `known`, if the caller has it
    already.
    """

    def __init__(
        self, cut: Cut, operands: Sequence[Any], frame: Frame | None = None, scale: float = 1.0
    ) -> None:
        self.cut, self.operands, self.scale = cut, operands, scale
        self.frame = cast(Frame, frame)
        self.lost: list[Origin] = []
        """The origins of other values that the results depend on, which no derivative can reach."""
        self._taped: Any = None

    @property
    def is_recorded(self) -> bool:
        return self._taped is not None

    def during(self, work: Callable[[], T]) -> T:
        """Check the guards, and let all results that `work` asks for share that run."""

        def checked() -> T:
            self.frame.check()
            return work()

        return self.frame.during(checked)

    def record(self, name: str) -> None:
        """Put the evaluation and all later results on the working tape. Its guards have to hold."""
        node = Node(self.operands)
        self.frame = self.frame or self.cut.at(node.values)
        self._taped = node.result(ops.shared(ops.Evaluate, self.cut, name), self.frame)
        if self.cut.has_guards:
            Node([self._taped]).add(ops.HOLDS, np.True_, depth=1)

    def allow_looks(self, has_taped_arguments: bool) -> None:
        """After `record`: let the program convert the results, unless a function is captured."""
        node = Node([self._taped])
        if not hasattr(node.tape, "tape_for"):
            looks.note_source(node.recorder.store.graph, node.slots[0], has_taped_arguments)

    def values(self, chosen: Slots, known: Any = None) -> list[Any]:
        op = self._outputs(chosen)
        return self._parts(op, op.packing, [], known)

    def action(
        self,
        chosen: Slots,
        wanted: Mask | None,
        weights: Sequence[Any] = (),
        directions: Sequence[Any] | None = None,
        known: Any = None,
    ) -> list[Any]:
        """The gradient by the `wanted` inputs, its derivative along `directions`, or a tangent."""
        moved = None if directions is None else mask_of(directions)
        op = ops.shared(ops.Action, self._outputs(chosen), wanted, moved)
        packed = [np.concatenate(list(map(np.ravel, weights)))] if len(weights) > 1 else weights
        return self._parts(
            op, op.packing, [*packed, *compress(directions or (), moved or ())], known
        )

    def blocks(self, chosen: Slots, wanted: Mask, order: int, known: Any = None) -> list[Any]:
        """The blocks of a Jacobian or a Hessian: by output, by input, and then by input again."""
        op = ops.shared(ops.Table, self._outputs(chosen), wanted, order)
        axes = [op.rows, *[op.columns] * order]
        spans = list(product(*[axis.spans for axis in axes]))
        shapes = [sum((s.shape for s in specs), ()) for specs in product(*[a.specs for a in axes])]
        whole = None
        if known is not None:
            whole = np.empty(op.spec.shape)
            for span, block in zip(spans, known):
                whole[span] = np.reshape(block, whole[span].shape)
        whole = self._result(op, [], whole)
        return [self._finished(_part(whole, span, shape)) for span, shape in zip(spans, shapes)]

    def _outputs(self, chosen: Slots) -> ops.Outputs:
        return ops.shared(ops.Outputs, self.cut, chosen)

    def _parts(self, op: Op, packing: ops.Packing, seeds: list[Any], known: Any) -> list[Any]:
        whole = self._result(op, seeds, known and np.array(packing.packed(known), float)[()])
        if packing.is_single:
            return [self._finished(whole)]
        pairs = zip(packing.spans, packing.specs)
        return [self._finished(_part(whole, (span,), spec.shape)) for span, spec in pairs]

    def _result(self, op: Op, seeds: list[Any], known: Value) -> Any:
        if self._taped is None:
            return self._plain(op, list(map(data_of, seeds)))
        node = Node([self._taped, *self.operands, *seeds])
        return node.result(op, node.apply(op) if known is None or self.scale != 1 else known)

    def _plain(self, op: Op, seeds: list[Value]) -> Value:
        point, graph = list(map(data_of, self.operands)), self.cut.graph
        # A tape audits its own sweeps, and so what is recorded on one.
        if isinstance(self.cut, OnTape) or not (nodes := null_spaces.singular_nodes(graph)):
            return op.apply(self.frame, *point, *seeds)

        def run(nudge_seeds: Any, nudge: Any) -> list[Value]:
            frame, values = self.frame, list(map(nudge, point)) if nudge else point
            if VARIATION.get() is not None:
                (frame := self.cut.at(values)).check()
            return [op.apply(frame, *values, *(map(nudge_seeds, seeds) if nudge_seeds else seeds))]

        is_derivative = not isinstance(op, ops.Outputs)
        return null_spaces.agreed(run, graph, nodes[0], is_derivative)[0]

    def _finished(self, result: Any) -> Any:
        if self.scale != 1:
            result = result * self.scale
        if is_taped(result):
            return result + origins.marked(0.0, self.lost, _LOST) if self.lost else result
        result = result if result.ndim else result.item()
        return origins.marked(result, self.lost, _LOST) if self.lost else result


def _part(whole: Any, spans: tuple[slice, ...], shape: Shape) -> Any:
    if not shape:
        return whole[tuple([span.start for span in spans])]
    part = np.reshape(whole[spans], shape)
    return part.copy() if is_taped(part) or part.size < whole.size else part

"""Writes down the operations of one run of a function, and refuses what a replay could not repeat.

Running the function again would not do: by then its closure may hold other values, as the time of
a loop does. The operations are those below autograd, so they include what a derivative inside the
function computes. Tensors that share memory share their flags, since a write reaches them all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Flag, auto
from functools import cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tapekit.errors import UnsupportedError
from tapekit.torch import decompositions
from tapekit.torch.program import (
    Program,
    Slot,
    Step,
    in_double,
    is_continuous,
    outline,
    tensors_in,
    wide_type,
)

_ATEN = torch.ops.aten
_STATISTICS = {
    _ATEN.native_layer_norm_backward.default: (3, 4),
    _ATEN.native_batch_norm_backward.default: (5, 6),
}
"""The arguments that are a saved mean and variance. A replay computes them again."""
_STAND_INS = {
    _ATEN.detach.default: _ATEN.alias.default,
    _ATEN.detach_.default: _ATEN.alias.default,
    _ATEN.lift_fresh.default: _ATEN.clone.default,
    _ATEN._weight_norm_interface.default: decompositions.weight_norm,
    **{op: partial(decompositions.norm_gradient, op) for op in _STATISTICS},
}
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "__float__", "__complex__", "apply_"}
_COPYING_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_PRINTING = {"__format__", "__repr__"}


class Flags(Flag):
    NONE = 0
    OUTSIDE = auto()
    """It was there before the run."""
    MOVES = auto()
    """It depends on a taped input."""
    SMOOTH = auto()
    """It does so through real or complex numbers alone."""
    CUT = auto()
    """On the way, autograd was told to look away."""


_DEPENDS = Flags.MOVES | Flags.SMOOTH | Flags.CUT


class Recorder(TorchDispatchMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self._program = name, Program(name)
        self.has_custom_rule = False
        """Whether a `torch.autograd.Function` ran, or a hook may change a gradient."""
        self.is_printing = False
        self._refusal: UnsupportedError | None = None
        self._slots: dict[int, tuple[Slot, Any, Any]] = {}
        """By id: a tensor's slot, and the tensor and its memory, which keep their ids."""
        self._flags: dict[int, Flags] = {}
        """By the id of the memory."""

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            # TorchScript would fuse operations into kernels that nobody sees.
            with torch.jit.optimized_execution(False), _Escapes(self), self:
                yield
        finally:
            if self._refusal is not None:  # An operator of PyTorch's may have caught it.
                raise self._refusal from None

    def add_input(self, tensor: Any, is_taped: bool) -> None:
        flags = Flags.MOVES | Flags.SMOOTH if is_taped else Flags.NONE
        self._program.inputs.append(self._add(tensor, _own(tensor, flags)))

    def program(self, outputs: Sequence[Any]) -> Program:
        """The steps so far."""
        slots, so_far = [None if y is None else self._slot(y) for y in outputs], self._program
        return replace(so_far, inputs=so_far.inputs[:], steps=so_far.steps[:], outputs=slots)

    def flags(self, tensor: Any) -> Flags:
        flags = self._flags.get(id(_memory(tensor)), Flags.OUTSIDE)
        is_cut = Flags.SMOOTH in flags and not (tensor.requires_grad and torch.is_grad_enabled())
        return flags | Flags.CUT if is_cut and not _is_in_custom_function() else flags

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(op)
        if self.is_printing or op.namespace == "profiler":
            return op(*args, **kwargs)
        self.has_custom_rule |= _is_in_custom_function()
        read = [arg for i, arg in enumerate(args) if i not in _STATISTICS.get(op, ())]
        inputs = list(tensors_in([*read, *kwargs.values()]))
        written = list(
            tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in kind.writes])
        )
        if any(Flags.OUTSIDE in self.flags(tensor) for tensor in written):
            raise self.has_state(f"writes into a tensor from outside (in {op})")
        template = self._template(args), {k: self._template(v) for k, v in kwargs.items()}
        flags = reduce(or_, map(self.flags, inputs[kind.reads_from :]), Flags.NONE) & _DEPENDS
        if not written and len({x.dtype for x in inputs if is_continuous(x)}) > 1:
            args = [in_double(x) if isinstance(x, Tensor) else x for x in args]
        result = self._run(op, args, kwargs)
        self._add_step(op, template, result, flags, inputs, written)
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        before, result = generator.get_state(), op(*args, **kwargs)
        if not torch.equal(before, generator.get_state()):
            raise self.has_state(f"draws random numbers (in {op})")
        return result

    def _add_step(
        self, op: Any, template: Any, result: Any, flags: Flags, inputs: Any, written: Any
    ) -> None:
        outputs, steps = list(tensors_in(result)), self._program.steps
        if isinstance(result, float | complex) and Flags.MOVES in flags:
            raise self.escape("item()")
        for tensor in written:
            self._flags[id(_memory(tensor))] |= _own(tensor, flags)
        self._program.writes |= bool(written)
        if op is _ATEN.lift_fresh.default:  # It gives the tensor that `torch.tensor` has filled.
            del self._flags[id(_memory(result))]
        kind = _kind_of(op)
        slots = [self._add(tensor, _own(tensor, flags)) for tensor in outputs]
        is_guard = Flags.MOVES in flags and (kind.selects or not outputs)
        expected = outline(result) if is_guard else None
        args, options = template
        steps.append(Step(_STAND_INS.get(op, op), args, options, slots, expected))
        narrow = (slot for slot, y in zip(slots, outputs) if y.dtype != wide_type(y.dtype))
        steps.extend(Step(in_double, [slot], {}, [slot]) for slot in narrow)

    def _template(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return list(map(self._template, arg))
        if isinstance(arg, torch.dtype):
            return wide_type(arg)
        return self._slot(arg) if isinstance(arg, Tensor) else arg

    def _slot(self, tensor: Any) -> Slot:
        slot, _, memory = self._slots.get(id(tensor), (None, None, None))
        if slot is not None and memory is _memory(tensor):
            return slot
        if slot is not None or Flags.OUTSIDE not in self.flags(tensor):
            raise self.escape("A change of a tensor's .data or memory")
        slot = self._add(tensor, Flags.OUTSIDE)
        self._program.constants[slot] = in_double(tensor.detach()).clone()
        return slot

    def _add(self, tensor: Any, flags: Flags) -> Slot:
        memory, (slot, *_) = _memory(tensor), self._slots.get(id(tensor), (Slot(len(self._slots)),))
        self._slots[id(tensor)] = slot, tensor, memory
        self._flags.setdefault(id(memory), flags)
        return slot

    def escape(self, how: str) -> UnsupportedError:
        return self._refuse(
            f"{how} in {self.name!r} takes a value that varies out of PyTorch, and would lose its "
            f"derivative. Go on with the tensor, and join tensors with torch.stack. Run any other "
            f"code on the tape, or as a tapekit.primitive."
        )

    def _refuse(self, message: str) -> UnsupportedError:
        self._refusal = UnsupportedError(message)
        return self._refusal

    def has_state(self, what: str) -> UnsupportedError:
        return self._refuse(
            f"{self.name!r} {what}, so a replay would not be the recorded function. For dropout "
            f"and batch normalisation, call module.eval() first. Pass other such values as "
            f"arguments."
        )


class _Escapes(TorchFunctionMode):
    """Refuses the ways out of PyTorch that are no operations."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, recorder = getattr(function, "__name__", ""), self._recorder
        kwargs = kwargs or {}
        leaving = args[:1] if name in _ESCAPES else ()
        if name in _COPYING_LISTS:
            leaving = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)]
        if any(Flags.MOVES in recorder.flags(tensor) for tensor in tensors_in(leaving)):
            raise recorder.escape(f"{name.strip('_')}()")
        if name == "register_hook" or getattr(function, "__self__", None) is Tensor.grad_fn:
            recorder.has_custom_rule = True
        if function is torch.nn.functional.batch_norm and getattr(args[1], "requires_grad", False):
            if kwargs["training"]:
                raise recorder.has_state("updates running statistics")
            return decompositions.batch_norm(*args, *map(kwargs.get, ("weight", "bias", "eps")))
        if "attention" in name:  # Its fused kernels have no second derivative.
            with sdpa_kernel(SDPBackend.MATH):
                return function(*args, **kwargs)
        if name not in _PRINTING:
            return function(*args, **kwargs)
        recorder.is_printing = True
        try:
            return function(*args, **kwargs)
        finally:
            recorder.is_printing = False


class _Kind(NamedTuple):
    writes: list[tuple[int, str]]
    """The position and the name of each argument that it writes into."""
    reads_from: int
    """1 if it takes only the shape and type of its first argument."""
    selects: bool
    """Whether the shape of its result depends on values."""


@cache
def _kind_of(op: Any) -> _Kind:
    arguments, name = op._schema.arguments, op.overloadpacket.__name__
    return _Kind(
        [(i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write],
        int(name.endswith("_like") or name.startswith("new_")),
        torch.Tag.dynamic_output_shape in op.tags,
    )


def _own(tensor: Any, flags: Flags) -> Flags:
    """Those of `flags` that a result of its type can have."""
    return flags if is_continuous(tensor) else flags & Flags.MOVES


def _memory(tensor: Any) -> Any:
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def _is_in_custom_function() -> bool:
    """Its `forward` runs without either mode of autograd. `no_grad` leaves forward mode on."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())

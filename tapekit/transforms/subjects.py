"""What a transform is called on: its arguments and results as leaves, and their evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyadjoint
from pyadjoint.reduced_functional import AbstractReducedFunctional

from tapekit import trees
from tapekit.arrays import origins
from tapekit.arrays.array import is_live, is_taped
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import data_of
from tapekit.errors import InputError, UnsupportedError
from tapekit.named import unnamed
from tapekit.tape import results
from tapekit.tape.arguments import one_each
from tapekit.tape.working import recorder_of, working_tape
from tapekit.transforms import functions
from tapekit.transforms.cuts import OnTape, T
from tapekit.transforms.evaluation import Evaluation
from tapekit.transforms.functionals import (
    Retraced,
    can_be_cut,
    interpreted,
    operand_at,
    piece_of,
    whole,
)
from tapekit.transforms.functions import lifted


class Subject:
    """One call of a transform.

    The results are the cut's first outputs, with the structure `outputs`. The operands that are
    `wanted` are differentiated by, and have the structure `inputs`.
    """

    evaluation: Evaluation
    given: list[Any]
    """The leaves of the arguments."""
    wanted: tuple[bool, ...]
    inputs: trees.Structure
    outputs: trees.Structure
    order: Sequence[int] = ()
    """Where each leaf of `inputs` is among the wanted operands, if they are not in order."""

    @property
    def is_recorded(self) -> bool:
        return self.evaluation.is_recorded

    @property
    def _chosen(self) -> tuple[int, ...]:
        return tuple(range(len(self.outputs.paths)))

    @property
    def is_scalar(self) -> bool:
        return self.outputs.kind is trees.Leaf and not self.evaluation.cut.outputs[0].shape

    @property
    def described(self) -> str:
        if self.outputs.kind is trees.Leaf:
            return f"an array of shape {self.evaluation.cut.outputs[0].shape}"
        return f"a {self.outputs.kind.__name__}"

    def during(self, work: Callable[[], T]) -> T:
        return work() if self.is_recorded else self.evaluation.during(work)

    def values(self) -> list[Any]:
        return self.evaluation.values(self._chosen)

    def gradient(self) -> list[Any]:
        return self.evaluation.action(self._chosen, self.wanted, [np.float64(1)])

    def blocks(self, order: int) -> list[Any]:
        return self.evaluation.blocks(self._chosen, self.wanted, order)

    def aux(self) -> Any:
        raise NotImplementedError

    def by_input(self, parts: Iterator[Any]) -> Any:
        leaves = list(islice(parts, sum(self.wanted)))
        return self.inputs.rebuild([leaves[k] for k in self.order] or leaves, is_point=False)

    def by_output(self, parts: Iterator[Any]) -> Any:
        return self.outputs.rebuild(islice(parts, len(self._chosen)), is_point=False)


def subject_of(fun: Any, args: Any, kwargs: Any, argnums: Any, has_aux: bool) -> Subject:
    is_one = not isinstance(argnums, tuple | list)
    numbers = [argnums] if is_one else list(argnums)
    if not all(-len(args) <= k < len(args) for k in numbers):
        raise InputError(
            f"argnums is {argnums}, and the call has {len(args)} positional arguments. Pass by "
            f"position what is differentiated."
        )
    numbers = [k % len(args) for k in numbers]
    if len(set(numbers)) < len(numbers):
        raise InputError(f"argnums names an argument twice: {argnums}.")
    if not isinstance(fun, AbstractReducedFunctional):
        return _Function(fun, args, kwargs, numbers, is_one, has_aux)
    return _Functional(fun, args, numbers, is_one)


def _of_parts(
    parts: Sequence[trees.Structure], is_one: bool, kind: type = tuple
) -> trees.Structure:
    return parts[0] if is_one else trees.Structure(kind, "", dict(enumerate(parts)))


_LEAF = trees.Structure(trees.Leaf, "")


class _Function(Subject):
    def __init__(
        self, fun: Any, args: Any, kwargs: Any, numbers: list[int], is_one: bool, has_aux: bool
    ) -> None:
        parts = [trees.flatten(args[k], f"argument {k}") for k in numbers]
        self.inputs = _of_parts([part[1] for part in parts], is_one)
        self.given = [leaf for part in parts for leaf in part[0]]
        if not self.given:
            raise InputError(
                f"There is nothing to differentiate by in a {type(args[numbers[0]]).__name__}. "
                f"Pass numbers or dense arrays, alone or in a dict, list, tuple or dataclass."
            )

        def of_leaves(*leaves: Any) -> list[Any]:
            tree, own = self.inputs.rebuild(leaves), list(args)
            for k, part in zip(numbers, [tree] if is_one else tree):
                own[k] = part
            return self._results(fun(*own, **kwargs), has_aux)

        arguments = list(map(_argument, self.given, self.inputs.paths))
        name = getattr(fun, "__name__", type(fun).__name__)
        self.evaluation = functions.evaluated(of_leaves, arguments, name)
        self.wanted = tuple([k < len(arguments) for k in range(len(self.evaluation.operands))])

    def _results(self, result: Any, has_aux: bool) -> list[Any]:
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise InputError("With has_aux=True, the function must return a pair: (result, aux).")
        result, aux = result if has_aux else (result, None)
        leaves, self.outputs = trees.flatten(result, is_leaf=_is_array_like)
        if not leaves:
            raise InputError(
                f"The function returned {result!r}. Return the numbers or dense arrays to "
                f"differentiate."
            )
        arrays = list(map(lift, leaves))
        if any(x.dtype.kind == "c" for x in arrays):
            raise UnsupportedError(
                "Results must be real, and this one is complex. Use its .real and .imag."
            )
        self._aux, self._aux_structure = trees.flatten(aux)
        return [*lifted(arrays), *filter(is_taped, self._aux)]

    def aux(self) -> Any:
        positions = iter(range(len(self._chosen), len(self.evaluation.cut.outputs)))
        leaves = [
            self.evaluation.values((next(positions),))[0] if is_taped(leaf) else leaf
            for leaf in self._aux
        ]
        return self._aux_structure.rebuild(leaves)


def _is_array_like(value: Any) -> bool:
    """Whether a result is a leaf. A mask or a matrix must not pass for a setting."""
    if hasattr(type(value), "tocsr"):
        raise UnsupportedError("A result is a sparse matrix. Return its .data, or its .toarray().")
    return isinstance(value, np.ndarray | np.generic)


def _argument(leaf: Any, path: str) -> Any:
    if isinstance(leaf, pyadjoint.Control):
        raise InputError(f"The {path} is a Control. Pass its value.")
    is_foreign = isinstance(leaf, pyadjoint.OverloadedType) and not hasattr(
        leaf, "__array_function__"
    )
    if is_foreign and not isinstance(leaf, float):
        raise UnsupportedError(
            f"The {path} is a {type(leaf).__name__}, and only numbers and arrays can be "
            f"differentiated by here. Record the model with push_tape(), and use compute_gradient."
        )
    argument = lift(leaf)
    if argument.dtype.kind == "c":
        raise UnsupportedError(
            f"The {path} is complex. Pass its real and imaginary parts, and build it as a + 1j * b."
        )
    return argument


class _Functional(Subject):
    """It takes the one argument of its own call, or one argument for each control."""

    def __init__(self, fun: Any, args: Any, numbers: list[int], is_one: bool) -> None:
        f, structure = unnamed(fun)
        variables = f._control_variables
        self.outputs = _of_parts([_LEAF] * len(f._outputs), not f._functionals.listed, list)
        tree = structure or _of_parts([_LEAF] * len(variables), not f.controls.listed, list)
        parts = [tree] if len(args) == 1 else list(tree.children.values())
        if len(parts) != len(args) or (len(args) > 1 and tree.kind is not list):
            raise InputError(
                f"This functional takes one argument, or one for each control, and got {len(args)}."
            )
        values = args[0] if len(args) == 1 else list(args)
        self.given = (
            structure.leaves_of(values) if structure else one_each(values, variables, "control")
        )
        self.inputs = _of_parts([parts[k] for k in numbers], is_one)
        owners = [k for k, part in enumerate(parts) for _ in part.paths]
        taken = [k for k in owners if k in numbers]
        self.order = [i for k in numbers for i, owner in enumerate(taken) if owner == k]
        self.evaluation = _evaluated(f, self.given)
        others = len(self.evaluation.operands) - len(owners)
        self.wanted = (*[k in numbers for k in owners], *[False] * others)


def can_be_recorded(f: Any) -> bool:
    """Whether `outputs_at` can put the functional on the working tape."""
    if not can_be_cut(f):
        return False
    store, homes = f._path.store, recorder_of(working_tape()).homes
    return not (store.graph.foreign and f._recorder.home in homes)


def outputs_at(f: Any, controls: list[Any]) -> list[Any]:
    """The outputs of a functional at taped controls, recorded. It keeps its own point."""
    return _evaluated(f, controls).values(tuple(range(len(f._outputs))))


def _evaluated(f: Any, given: list[Any]) -> Evaluation:
    plain = [np.asarray(v.as_value(x))[()] for v, x in zip(f._control_variables, given)]
    operands = [lifted([x])[0] if origins.of(x) else own for x, own in zip(given, plain)]
    piece, is_recording = piece_of(f, whole), functions.is_recording(operands)
    others = [operand_at(piece.path, slot) for slot in piece.others]
    is_recorded = is_recording and any(map(is_live, [*operands, *others]))
    lost = piece.lost if is_recorded else [*piece.lost, *origins.of(others)]
    if is_recorded and isinstance(piece.cut, OnTape) and piece.cut.is_on(working_tape()):
        if piece.cut.graph.foreign:
            is_recorded, lost = False, [*lost, *origins.of([*operands, *others])]
            results.refuse_capture("A functional on the tape that is recording", lost)
        else:
            piece = piece_of(f, interpreted)
    cut, values = piece.cut, [*plain, *map(data_of, others)]
    frame = cut.at(values, is_recorded) if isinstance(cut, Retraced) else cut.at(values)
    found = Evaluation(cut, [*operands, *others], frame, float(f.scale))
    if is_recording or functions.is_recording_elsewhere():
        found.lost = lost
    if is_recorded:
        frame.check()
        found.record("functional")
        if not any(map(is_live, operands)):
            found.allow_looks(has_taped_arguments=False)
    return found

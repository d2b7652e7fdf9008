"""Records a framework's function of nested arguments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dis import get_instructions
from functools import lru_cache
from itertools import islice
from traceback import walk_tb
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from pyadjoint import AdjFloat, OverloadedType, annotate_tape

from tapekit import trees
from tapekit.arrays import recording
from tapekit.arrays.array import is_live
from tapekit.arrays.lifting import lift
from tapekit.arrays.primitive import holds_only_numbers, unpacked
from tapekit.arrays.python_functions import cells_of, code_within
from tapekit.arrays.sparse import SparseMatrix
from tapekit.bridges.operation import FrameworkOp, Trace, widened
from tapekit.errors import InputError, UnsupportedError
from tapekit.ir.types import Mask, Values
from tapekit.tape.tape_block import record_tape_block

Rebuild = Callable[[Sequence[Any]], Any]
OnTensors = Callable[..., list[Any]]


class Framework(ABC):
    """What `record` has to know of a framework."""

    title: str

    @abstractmethod
    def is_tensor(self, value: Any) -> bool:
        """Whether it is one of the framework's dense arrays of numbers."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Any:
        """The values that it has now."""

    @abstractmethod
    def traced(self, name: str, function: OnTensors, values: Values, taped: Mask) -> Trace:
        """`function` as it is now, with all that it closes over."""

    def opened(self, value: Any) -> tuple[list[Any], Rebuild] | None:
        """The leaves of a container of the framework's own, and how to put them back."""
        return None

    def flatten(self, tree: Any) -> tuple[list[Any], Rebuild]:
        """All that is no container is a leaf, and so is a list of plain numbers."""

        def is_leaf(value: Any) -> bool:
            return _is_numbers(value) or not trees.is_container(value) or bool(self.opened(value))

        nodes, structure = trees.flatten(tree, is_leaf=is_leaf)
        parts = [self.opened(node) or ([node], lambda leaves: leaves[0]) for node in nodes]

        def rebuild(leaves: Iterable[Any]) -> Any:
            given = iter(leaves)
            return structure.rebuild([put(list(islice(given, len(own)))) for own, put in parts])

        return [leaf for own, _ in parts for leaf in own], rebuild

    def lifted(self, leaf: Any) -> Any:
        """An operand of the tape. Integers and the like stay as they are: they are settings."""
        if self.is_tensor(leaf):
            leaf = widened(self.to_numpy(leaf))
        elif _is_numbers(leaf) and not _is_integers(leaf):
            leaf = np.array(leaf)
        elif isinstance(leaf, SparseMatrix):
            raise UnsupportedError(
                f"{self.title} cannot take a taped sparse matrix. Pass its .data."
            )
        return (
            widened(lift(leaf)) if is_operand(leaf) or isinstance(leaf, float | complex) else leaf
        )

    def record(self, name: str, function: Callable[..., Any], args: Any) -> Any:
        """`function(*args)`, as one block of the working tape."""
        if annotate_tape() and any(isinstance(x, AdjFloat) for x in _closure(function)):
            raise self._in_closure(name, "an AdjFloat")  # A framework reads it as any float.
        leaves, rebuild = self.flatten(args)
        leaves = list(map(self.lifted, leaves))
        operands = list(filter(is_operand, leaves))
        nested: list[Rebuild] = []

        def on_tensors(*tensors: Any) -> list[Any]:
            given = iter(tensors)
            args = rebuild([next(given) if is_operand(leaf) else leaf for leaf in leaves])
            results, nest = self.flatten(self._run(name, function, args))
            if not results or not all(map(self.is_tensor, results)):
                raise InputError(
                    f"{name!r} has to return dense tensors of numbers, and returned "
                    f"{[type(result).__name__ for result in results]}."
                )
            nested.append(nest)
            return results

        values, taped = list(map(recording.data_of, operands)), tuple(map(is_live, operands))
        op = FrameworkOp(self.traced(name, on_tensors, values, taped), values)
        if not op.outputs.is_tuple:
            return nested[0]([recording.record(op, *operands)])
        with record_tape_block(name):
            return nested[0](unpacked(recording.record(op, *operands), op.outputs))

    def _run(self, name: str, function: Callable[..., Any], args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            if _arose_in_an_array(error):
                raise self._in_closure(name, "a tapekit array") from error
            raise

    def _in_closure(self, name: str, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{name!r} uses {what} that it closes over, which {self.title} cannot differentiate "
            f"by. Pass that value to call as an argument."
        )

    def chosen_weights(self, owner: str, given: Any, shapes: Sequence[Any]) -> list[Any]:
        """A list of weights as operands, if they have these shapes."""
        weights = [lift(self.lifted(weight)) for weight in given]
        found, wanted = [weight.shape for weight in weights], list(map(tuple, shapes))
        if found != wanted:
            raise InputError(f"{owner!r} has weights of shapes {wanted}, and got {found}.")
        return weights


def name_of(function: Any) -> str:
    """The label of a function or a network in pictures and errors."""
    if not callable(function):
        raise InputError(f"call needs a function or a network, not a {type(function).__name__}.")
    names = (getattr(function, attribute, None) for attribute in ("name", "__name__"))
    return next((name for name in names if isinstance(name, str)), type(function).__name__)


def is_operand(leaf: Any) -> bool:
    return isinstance(leaf, OverloadedType | np.ndarray | np.generic)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and _is_plain(value) and holds_only_numbers(value)


def _is_plain(items: list[Any]) -> bool:
    return bool(items) and all(
        _is_plain(item) if isinstance(item, list) else not isinstance(item, OverloadedType)
        for item in items
    )


def _is_integers(value: Any) -> bool:
    return all(map(_is_integers, value)) if isinstance(value, list) else isinstance(value, int)


def _closure(function: Any) -> list[Any]:
    """The values that a Python function itself reads from outside."""
    if not isinstance(function, FunctionType):
        return []
    read = map(function.__globals__.get, _globals_in(function.__code__))
    return [*read, *cells_of(function).values(), *(function.__defaults__ or ())]


@lru_cache(maxsize=128)
def _globals_in(code: CodeType) -> set[str]:
    steps = (step for each in code_within(code) for step in get_instructions(each))
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}


def _arose_in_an_array(error: BaseException | None) -> bool:
    """A framework may have wrapped the error in one of its own."""
    if error is None:
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    is_own = any(module.startswith("tapekit.arrays.") for module in modules)
    return is_own or _arose_in_an_array(error.__cause__)

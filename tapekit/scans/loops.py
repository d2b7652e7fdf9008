"""Runs a scan as a plain loop, or records it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral, Number
from typing import Any, NamedTuple

import numpy as np
from pyadjoint import annotate_tape

from tapekit.arrays.array import Array, is_taped
from tapekit.arrays.capture import capture
from tapekit.arrays.lifting import lift
from tapekit.arrays.nests import is_taped_value
from tapekit.arrays.recording import Node, data_of, record, taped_type, wrap_result
from tapekit.arrays.scan_steps import Step
from tapekit.errors import InputError
from tapekit.ir.scan import Scan
from tapekit.ir.types import Mask, Value
from tapekit.scans.comparison import Recording, require_same
from tapekit.scans.slivers import may_be_a_sliver
from tapekit.scans.surroundings import Surroundings
from tapekit.sweeps.scans import Form, Loop, Result
from tapekit.sweeps.split_abs import with_split_abs
from tapekit.sweeps.subgraph import Subgraph
from tapekit.tape.tape_block import record_tape_block
from tapekit.tape.working import recorder_of, working_tape
from tapekit.trees import Structure, flatten

StepFunction = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    step: StepFunction, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """The loop `for x in xs: carry, y = step(carry, x)`, whose step is recorded only once.

    So the time to record and compile it does not grow with its length. With nothing taped, or
    without a recording, it is the plain loop.

    Args:
        step: Gives the next carry and this turn's `y`, which may be None. It may close over taped
            values, and write into its arguments. It must do the same in every turn, so a step
            that reads a Python counter, draws random numbers or branches on its carry raises.
        init: The first carry: an array, a number, or named parameters. It is not changed.
        xs: Arrays with a row for each turn, in any such structure. Without them, `x` is None.
        length: The number of turns, if there are no `xs`.
        reverse: Whether it begins at the last row.

    Returns:
        The last carry, and the `y` of all turns, stacked along a new first axis.

    >>> import tapekit as tk
    >>> def decay(rate):
    ...     return tk.scan(lambda u, dt: (u - dt * rate * u, u), 1.0, [0.5, 0.25])[0]
    >>> decay(1.0), tk.grad(decay)(1.0)
    (np.float64(0.375), -0.5)
    """
    if not callable(step):
        raise InputError(f"The step must be a function of (carry, x), and is {step!r}.")
    carry, rows = _tree(init, "carry"), _rows(xs)
    turns = range(_length(rows, length))[:: -1 if reverse else 1]
    if annotate_tape() and turns:
        is_given = any(map(is_taped_value, [*carry.leaves, *rows.leaves]))
        if is_given or _surroundings(step, carry, rows).may_be_taped:
            with record_tape_block(f"scan, length {len(turns)}"):
                return _recorded(step, carry, rows, turns) or _plainly(step, carry, rows, turns)
    return _plainly(step, carry, rows, turns)


class _Tree(NamedTuple):
    leaves: Sequence[Any]
    structure: Structure


def _is_mask(value: Any) -> bool:
    return isinstance(value, bool | np.bool_) or (type(value) is np.ndarray and value.dtype == bool)


def _tree(value: Any, name: str, is_leaf: Callable[[Any], bool] = _is_mask) -> _Tree:
    return _Tree(*flatten(value, name, is_leaf, fixes_integers=False))


def _rows(xs: Any) -> _Tree:
    def is_rows(value: Any) -> bool:
        if type(value) is not list:
            return _is_mask(value) or isinstance(value, range)
        return all(isinstance(x, Number) or getattr(x, "shape", None) == () for x in value)

    leaves, structure = _tree(xs, "xs", is_rows)
    return _Tree([lift(x) if isinstance(x, list | range) else x for x in leaves], structure)


def _length(rows: _Tree, length: Any) -> int:
    if length is not None and not (isinstance(length, Integral) and int(length) >= 0):
        raise InputError(f"length must be an integer from 0, and is {length!r}.")
    lengths = {} if length is None else {"length": int(length)}
    for path, x in zip(rows.structure.paths, rows.leaves):
        if not np.shape(x):
            raise InputError(
                f"{path} has no axis to scan over. Give the number of turns as length=, and let "
                f"the step close over what is the same in all turns."
            )
        lengths[path] = len(x)
    if not lengths:
        raise InputError("A scan needs xs, with a row for each turn, or else length=.")
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{count} by {path}" for path, count in lengths.items())
        raise InputError(f"The numbers of turns differ: {found}.")
    return next(iter(lengths.values()))


def _turn(step: StepFunction, carry: _Tree, x: _Tree) -> tuple[_Tree, _Tree]:
    results = step(*[each.structure.rebuild(each.leaves) for each in (carry, x)])
    if not (isinstance(results, tuple | list) and len(results) == 2):
        raise InputError(
            f"The step must return a pair (carry, y), and gave a {type(results).__name__}. Write "
            f"`return carry, None` if there is nothing to collect."
        )
    return _like(carry, _tree(results[0], "carry"), "the carry"), _tree(results[1], "y")


def _like(old: _Tree, new: _Tree, what: str) -> _Tree:
    """`new`, in the structure and order of `old`."""
    before, after = old.structure.paths, new.structure.paths
    leaves = dict(zip(after, new.leaves))
    changes = [*sorted(set(before) ^ set(after)), *old.structure.changed_settings(new.structure)]
    if changes:
        raise InputError(
            f"The step must give {what} the same structure in every turn, and changes "
            f"{changes[0]}. Only numbers and dense arrays can change from turn to turn."
        )
    for path, leaf in zip(before, old.leaves):
        if np.shape(leaves[path]) != np.shape(leaf):
            raise InputError(
                f"The step must give {what} the same shape in every turn. {path} had the shape "
                f"{np.shape(leaf)}, and now has {np.shape(leaves[path])}. Start it with that shape."
            )
    return _Tree([leaves[path] for path in before], old.structure)


# The plain loop


def _plainly(step: StepFunction, carry: _Tree, rows: _Tree, turns: range) -> tuple[Any, Any]:
    """Each turn gets copies, so a write into the carry means the same as in a recorded one."""
    ys: list[_Tree] = []
    for turn in turns:
        x = _Tree([x[turn] for x in rows.leaves], rows.structure)
        carry, y = _turn(step, _copied(carry), _copied(x))
        ys.append(_copied(_like(ys[0], y, "y") if ys else y))
    if not turns:  # Only a turn tells the shapes of `y`.
        x = _Tree([np.zeros(x.shape[1:], x.dtype)[()] for x in rows.leaves], rows.structure)
        with np.errstate(all="ignore"):
            leaves, structure = _turn(step, _copied(carry), x)[1]
        stacks = [np.zeros((0, *y.shape), y.dtype) for y in map(lift, leaves)]
        return carry.structure.rebuild(_copied(carry).leaves), structure.rebuild(stacks, False)
    columns = zip(*[y.leaves for y in ys[:: turns.step]])
    stacks = [np.stack(list(map(lift, column))) for column in columns]
    return carry.structure.rebuild(carry.leaves), ys[0].structure.rebuild(stacks, False)


def _copied(tree: _Tree) -> _Tree:
    return tree._replace(leaves=[x.copy() if np.shape(x) else x for x in tree.leaves])


# The recorded loop


def _recorded(
    step: StepFunction, carry: _Tree, rows: _Tree, turns: range
) -> tuple[Any, Any] | None:
    """The results, or None if the plain loop has to run: when nothing turns out to be taped, or the
    scan may be a sliver."""
    init, xs = ([_converted(x, x.dtype) for x in map(lift, each.leaves)] for each in (carry, rows))
    x = _Tree([data_of(x)[turns[0]] for x in xs], rows.structure)
    while True:  # A carry that starts as an integer, or real, takes the type that the step gives.
        start = carry._replace(leaves=list(map(data_of, init)))
        first, y, dtypes = _recording(step, start, x)
        if dtypes == [leaf.dtype for leaf in init]:
            break
        init = list(map(_converted, init, dtypes))
    before = _surroundings(step, carry, rows)
    second = _recording(step, start, x)[0]
    before.require_unchanged(_surroundings(step, carry, rows))
    require_same(first, second)
    operands = [*first.closed_over, *init, *xs]
    if not any(map(is_taped, operands)):
        return None

    closure, node = first.closure, Node(operands)
    whole = Subgraph(closure.graph, closure.inputs, closure.outputs)
    with_split_abs(closure.store, whole, repeats=len(turns) > 1)
    form = Form(len(first.closed_over), len(init), len(turns), turns.step < 0)
    outermost = recorder_of(working_tape()).homes[-1].recorder()
    loop = Loop(closure, form, tuple(node.active), (outermost or node.recorder).store)
    if may_be_a_sliver(loop, node.values):
        return None
    values = node.apply(loop)
    run = node.result(loop, values)
    varies = _reached(loop.scan(None), tuple(map(any, zip(node.active, map(is_taped, operands)))))
    results = [
        record(Result(loop, k), run, *operands) if on else _plain(values.values[k])
        for k, on in enumerate(varies)
    ]
    return carry.structure.rebuild(results[: len(init)]), y.rebuild(results[len(init) :], False)


def _surroundings(step: StepFunction, *trees: _Tree) -> Surroundings:
    return Surroundings(step, [x.structure.rebuild([None] * len(x.leaves), False) for x in trees])


def _converted(x: Any, dtype: np.dtype[Any]) -> Any:
    return x if x.dtype == (dtype := taped_type(dtype)) else np.astype(x, dtype)


def _plain(value: Value) -> Any:
    return wrap_result(np.array(value)[()], False)


def _recording(
    step: StepFunction, carry: _Tree, x: _Tree
) -> tuple[Recording, Structure, list[Any]]:
    """One recording of the step, the structure of its `y`, and the types that the carries need."""
    count, found = len(carry.leaves), list[Any]()

    def turn(_: Array, *arguments: Array) -> list[Any]:
        for argument, name in zip(arguments, _names(step, carry.structure, x.structure)):
            argument.tf_name = name
        given = carry._replace(leaves=arguments[:count]), x._replace(leaves=arguments[count:])
        new, y = _turn(step, *given)
        leaves = list(map(lift, new.leaves))
        dtypes = [
            taped_type(np.result_type(a.dtype, b.dtype)) for a, b in zip(leaves, carry.leaves)
        ]
        found[:] = y.structure, dtypes
        return [*map(_converted, leaves, dtypes), *y.leaves]

    # The first argument is one that the step cannot write into, and may be the only one.
    arguments, watch = [0.0, *carry.leaves, *x.leaves], Step()
    closure, closed_over = capture(turn, arguments, "the step of a scan", watch)
    watch.end()
    structure, dtypes = found
    return Recording(closure, closed_over), structure, dtypes


def _names(step: StepFunction, carry: Structure, x: Structure) -> list[str]:
    """The paths of the leaves, from the step's own names for its arguments."""
    names = ["carry", "x"]
    with suppress(TypeError, ValueError):
        own = [p for p in inspect.signature(step).parameters.values() if p.kind < p.VAR_POSITIONAL]
        names[: len(own)] = [parameter.name for parameter in own[:2]]
    return [
        name + path.removeprefix(structure.path)
        for name, structure in zip(names, (carry, x))
        for path in structure.paths
    ]


def _reached(scan: Scan, operands: Sequence[bool]) -> Mask:
    """The outputs that depend on these operands. The others, such as a clock, stay plain."""
    slots = {slot for slot, on in zip(scan.body.inputs, operands) if on}
    while True:
        for node in scan.body.nodes:
            if not slots.isdisjoint(node.inputs):
                slots.update(node.outputs)
            if node.op.has_effect and not slots.isdisjoint(node.inputs):
                return (True,) * len(scan.specs)  # All depend on the path that a guard checks.
        ends = tuple(map(slots.__contains__, scan.body.outputs))
        carries = {slot for slot, on in zip(scan.slots.carries, ends) if on}
        if carries <= slots:
            return ends
        slots |= carries

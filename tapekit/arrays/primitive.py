"""A user's own operation: a function on plain arrays, with its derivative rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from functools import partial, wraps
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy as np
from pyadjoint import OverloadedType, annotate_tape

from tapekit.arrays import nests, recording
from tapekit.arrays.array import Array, is_live
from tapekit.arrays.lifting import holds_overloaded, lift
from tapekit.errors import InputError, UnsupportedError
from tapekit.ops.custom import OPERAND, Call, Custom, Outputs, Rules
from tapekit.tape.blocks import OpBlock
from tapekit.tape.working import push_tape, recorder_of, working_tape

Rule = Callable[..., Any]


def primitive(
    function: Callable[..., Any] | None = None,
    *,
    vjp: Rule | None = None,
    jvp: Rule | None = None,
    hvp: Rule | None = None,
    batched: bool = False,
    pointwise: bool | Sequence[int] = False,
    name: str | None = None,
) -> Any:
    """`function`, recorded as one operation with your own derivatives.

    Each rule gets the output `y` and the arguments of the call after its derivatives. With several
    inputs or outputs, their derivatives come and go as tuples. Keyword arguments are settings, and
    reach the rules too.

    Args:
        function: It gets plain arrays, and returns one or a tuple.
        vjp: `vjp(g, y, *args)` gives each input's share of the output's adjoint `g`.
        jvp: `jvp(t, y, *args)` gives the output's tangent, for the inputs' tangent `t`.
        hvp: `hvp(g, t, y, *args)` gives the derivative of `vjp` along `t`, with `g` held fixed.
        batched: Whether `vjp` and `jvp` get and give derivatives with one more axis in front.
        pointwise: Whether each point's results depend on that point's inputs alone. The Jacobian is
            then sparse. A list gives the positions of the arguments that hold points.
        name: The label in pictures and errors.

    Returns:
        The function for taped values. Without `function`, a decorator that makes one.

    >>> import tapekit as tk
    >>> cube = tk.primitive(lambda x: x**3, vjp=lambda g, y, x: 3 * x**2 * g)
    >>> tk.trace(cube, 2.0).derivative()
    12.0
    """
    if function is None:
        return partial(
            primitive, vjp=vjp, jvp=jvp, hvp=hvp, batched=batched, pointwise=pointwise, name=name
        )
    for label, given in {"function": function, "vjp": vjp, "jvp": jvp, "hvp": hvp}.items():
        if given is not None and not callable(given):
            raise InputError(f"primitive needs a callable {label}, not a {type(given).__name__}.")
    label = getattr(function, "__name__", "primitive") if name is None else str(name)
    rules = Rules(label, function, vjp, jvp, hvp, batched, _declared(pointwise))

    @wraps(function)
    def call(*args: Any, **settings: Any) -> Any:
        return _call(rules, args, settings)

    vars(call)["rules"] = rules  # A pickle finds them by the primitive's name.
    return call


def _declared(pointwise: Any) -> bool | tuple[int, ...]:
    if isinstance(pointwise, bool | np.bool_):
        return bool(pointwise)
    if isinstance(pointwise, Sequence) and all(type(k) is int and k >= 0 for k in pointwise):
        return tuple(pointwise)
    raise InputError(
        f"pointwise must be True, False, or a list of the arguments' positions, not {pointwise!r}."
    )


def _call(rules: Rules, args: tuple[Any, ...], settings: dict[str, Any]) -> Any:
    are_operands = list(map(_is_operand, args))
    operands = list(map(lift, compress(args, are_operands)))
    is_recorded = any(map(is_live, operands))
    # The tape keeps each array as it is now, and equal ones once.
    freeze = recorder_of(working_tape()).store.constants.frozen if is_recorded else np.asarray
    keep = partial(_setting, rules.name, freeze)
    template = [OPERAND if is_operand else keep(arg) for arg, is_operand in zip(args, are_operands)]
    call = Call(template, keep(settings), partial(_with_arrays, np.copy))
    values = list(map(recording.data_of, operands))
    if not is_recorded:
        recording.note_constants(operands)
        if not any(isinstance(operand, Array) for operand in operands):
            return call(rules.function, values)
        if annotate_tape():
            return _as_buffers(call(rules.function, values))
    op = Custom(rules, call, values, _first_result(rules, call, values))
    packed = recording.record(op, *operands)
    return tuple(unpacked(packed, op.outputs)) if op.outputs.is_tuple else packed


def _as_buffers(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_as_buffers, result))
    return recording.wrap_result(copy(result) if type(result) is np.ndarray else result, False)


def _first_result(rules: Rules, call: Call, values: list[Any]) -> Any:
    """Run the function where anything that it records would show."""
    if not annotate_tape():
        return call(rules.function, values)
    with push_tape() as tape:
        result = call(rules.function, values)
    outputs = result if isinstance(result, tuple | list) else [result]
    if any(isinstance(block, OpBlock) for block in tape.get_blocks(flat=True)) or any(
        map(is_live, outputs)
    ):
        raise UnsupportedError(
            f"The primitive {rules.name!r} uses a taped value that is not one of its arguments, "
            f"and would lose its derivative. Pass that value as a positional argument."
        )
    return result


def unpacked(packed: Any, outputs: Outputs) -> list[Any]:
    """The outputs that lie flat in the taped result of one operation."""
    return [_unpacked(packed[part], *kind) for part, kind in outputs.parts()]


def _unpacked(entries: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if entries.dtype.kind == "c" and dtype.kind != "c":
        entries = np.real(entries)
    return np.astype(np.reshape(entries, shape), dtype)


def _is_operand(arg: Any) -> bool:
    if isinstance(arg, list | tuple):
        is_numeric_list = isinstance(arg, list) and bool(arg) and holds_only_numbers(arg)
        return is_numeric_list or holds_overloaded(arg)
    if isinstance(arg, np.ndarray | np.generic):
        return arg.dtype.kind in "biufc"
    return isinstance(arg, OverloadedType | float | complex)


def holds_only_numbers(items: list[Any]) -> bool:
    return all(
        holds_only_numbers(item)
        if isinstance(item, list)
        else isinstance(item, int | float | np.number)
        for item in items
    )


def _setting(name: str, freeze: Callable[[Any], Any], value: Any) -> Any:
    def kept(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return freeze(item) if item.ndim and item.dtype.kind in "biufc" else item.copy()
        if (_is_sparse(item) and annotate_tape()) or (
            isinstance(item, OverloadedType) and is_live(lift(item))
        ):
            raise UnsupportedError(
                f"The primitive {name!r} got a taped {type(item).__name__} as a setting, and would "
                f"lose its derivative. Pass taped values as dense, positional arguments."
            )
        if isinstance(item, OverloadedType):
            recording.note_constants([item])
            return _with_arrays(kept, recording.data_of(lift(item)))
        return item

    return _with_arrays(kept, value, others=kept)


def _is_sparse(item: Any) -> bool:
    return type(item).__module__.startswith("tapekit.arrays.sparse.")


def _with_arrays(convert: Any, value: Any, others: Any = lambda value: value) -> Any:
    """`value`, with `convert` applied to its arrays, also in containers and SciPy matrices."""
    clones: dict[int, Any] = {}

    def field(item: Any) -> Any:
        # A record of all parameters may hold taped ones that the function does not read.
        return item if nests.holds_taped([item]) or _is_sparse(item) else leaf(item)

    def cloned(record: Any) -> Any:
        if id(record) not in clones:
            clone = clones[id(record)] = copy(record)
            names = (
                vars(record) if hasattr(record, "__dict__") else [f.name for f in fields(record)]
            )
            for name in filter(partial(hasattr, record), names):
                object.__setattr__(clone, name, nests.mapped(field, getattr(record, name)))
        return clones[id(record)]

    def leaf(item: Any) -> Any:
        if type(item) is np.ndarray:
            return convert(item)
        if isinstance(item, SimpleNamespace) or (is_dataclass(item) and not isinstance(item, type)):
            return cloned(item)
        if not (type(item).__module__.startswith("scipy.sparse._") and hasattr(item, "format")):
            return others(item)
        if item.format in ("lil", "dok"):
            return item.copy()
        clone = copy(item)
        vars(clone).update(nests.mapped(leaf, vars(item)))
        return clone

    return nests.mapped(leaf, value)

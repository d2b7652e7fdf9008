"""A program: nodes in running order, between numbered values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

from tapekit.ir.collector import building
from tapekit.ir.packed import packed
from tapekit.ir.types import Slots, Specs, Value

if TYPE_CHECKING:
    from tapekit.ir.op import Op

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")

ZERO = -1
"""In place of an output's slot: a derivative that is zero at every point. Its value is None."""

MEMO = "_memo of "
"""The prefix of the attributes in which `memoised` keeps its results."""

Location: TypeAlias = "int | Sequence[Location] | None"
"""The number of the recorded node that a node comes from. A call has one for each node of its
body."""


class Node(NamedTuple):
    op: Op
    inputs: Slots
    outputs: Slots
    origin: Location


class Function:
    """An immutable program. A transform makes a new one, in which old values keep their slots.

    A call gives it its `arguments`: the `inputs`, and then what it has `captured`, which is all
    else that it reads and does not compute. A derivative is linear in its inputs, and captures the
    values at the point.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Iterable[int],
        outputs: Iterable[int],
        specs: Specs,
        size: int,
        constants: Mapping[int, Value],
        has_complex: bool,
    ) -> None:
        self.nodes, self.inputs, self.outputs = nodes, tuple(inputs), tuple(outputs)
        self.specs, self.constants, self.has_complex = specs, constants, has_complex
        self.size = size
        """The number of slots."""

    @cached_property
    def computed(self) -> set[int]:
        return {slot for node in self.nodes for slot in node.outputs}

    @cached_property
    def captured(self) -> Slots:
        read = {slot for node in self.nodes for slot in node.inputs}.union(self.outputs)
        read.difference_update(*[node.outputs for node in self.nodes])  # `computed` would stay.
        return packed(sorted(read.difference(self.inputs, self.constants, [ZERO])))

    @cached_property
    def arguments(self) -> Slots:
        return packed(self.inputs + self.captured)

    def replace(
        self,
        nodes: Sequence[Node] | None = None,
        inputs: Iterable[int] | None = None,
        outputs: Iterable[int] | None = None,
    ) -> Function:
        return Function(
            self.nodes if nodes is None else nodes,
            self.inputs if inputs is None else inputs,
            self.outputs if outputs is None else outputs,
            self.specs,
            self.size,
            self.constants,
            self.has_complex,
        )


def memoised(make: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """Caches results on the first argument, so that they live as long as it does."""
    name, build = f"{MEMO}{make.__qualname__}", building(make)

    @wraps(make)
    def remembered(owner: Any, /, *key: Hashable) -> T:
        try:
            return cast(T, owner.__dict__[name][key])
        except KeyError:
            pass
        made = cast(Any, build)(owner, *key)
        return cast(T, owner.__dict__.setdefault(name, {}).setdefault(key, made))

    return cast(Any, remembered)  # type: ignore[no-any-return]


def first_origin(origin: Location) -> int | None:
    while not (origin is None or isinstance(origin, int)):
        origin = origin[0]
    return origin


def origin_within(call: Location, inner: Location) -> Location:
    """The origin of a body's node `inner`, when a call with the origin `call` runs that body."""
    if call is None or inner is None or isinstance(call, int):
        return None
    return call[inner] if isinstance(inner, int) else [origin_within(call, k) for k in inner]


def note_origin(error: BaseException, origin: Location) -> None:
    """Note on `error` the node that it came out of. Each enclosing call adds its own."""
    vars(error).setdefault("origins", []).append(origin)


def take_origin(error: BaseException) -> int | None:
    """Remove the notes of `note_origin`, and return the recorded node in which `error` arose."""
    origins = vars(error).pop("origins", [None])
    origin = origins.pop()
    while origins and (inner := origin_within(origin, origins.pop())) is not None:
        origin = inner
    return first_origin(origin)

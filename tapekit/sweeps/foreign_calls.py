"""Calls the methods of a block that is not tapekit's, with its values in the store."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tapekit.clients.known import may_have_shortcut, new_shortcuts
from tapekit.errors import CheckpointError, MissingRuleError, TapeError, UnsupportedError
from tapekit.graph.origins import CONVERTED, Origin
from tapekit.graph.wiring import LEAF
from tapekit.ir.types import Value
from tapekit.sweeps.clients.faults import announce_point, mended, remedy_for
from tapekit.sweeps.store import ELSEWHERE, Store


def call(
    store: Store, node: int, method: str, controls: Collection[int] = (), **arguments: Any
) -> None:
    """Call a method of a node's block, and word what goes wrong."""
    block = store.graph.blocks[node]
    outer, store.running_node = store.running_node, node
    token = CONVERTED.set(read := Origin(None))
    try:
        run_method(store, block, method, store.epoch, **arguments)
    except NotImplementedError as error:
        if isinstance(error, TapeError):
            raise
        detail = f" It said: {error}." if error.args and isinstance(error.args[0], str) else ""
        pruning = ", and pass prune_replay=True" if method == "recompute" else ""
        raise MissingRuleError(
            f"{type(block).__name__} does not implement {method}.{detail} Give it the method "
            f"{method}_component, or choose controls and outputs whose path avoids it{pruning}."
        ) from error
    except Exception as error:
        if not isinstance(error, TapeError) and (remedy := remedy_for(block, method)):
            error.add_note(f"tapekit: {remedy}")
        raise
    finally:
        store.running_node = outer
        CONVERTED.reset(token)
    if read.parents:
        _refuse_undeclared(store, node, read.parents, controls)


def _refuse_undeclared(
    store: Store, node: int, read: Iterable[Origin], controls: Collection[int]
) -> None:
    """Raise if a block has `read` a varying taped array that is none of its dependencies.

    Such an array holds its recorded value, which is right only if it follows neither a control nor
    an input that has moved.
    """
    graph, wiring = store.graph, store.graph.wiring
    holders: list[Any] = [origin.holder and origin.holder() for origin in read]
    places = (place for holder in holders if hasattr(holder, "stores") for place in holder.stores())
    earlier = {slot for there, slot in places if there is store and wiring.producer[slot] < node}
    for slot in earlier.difference(wiring.inputs[node]):
        for source in {slot, *wiring.read_by(wiring.upstream([slot]))}:
            is_leaf = wiring.producer[source] == LEAF
            has_moved = is_leaf and getattr(graph.variables[source], "moved", False)
            if has_moved or source in controls or source in store.held:
                raise UnsupportedError(
                    f"{type(graph.blocks[node]).__name__} computes with "
                    f"{graph.variables[slot].label}, which varies and is none of its dependencies. "
                    f"Declare it with add_dependency, and read it from `inputs`. If a constant is "
                    f"meant, give the block its `.value`."
                )


def run_method(store: Store, block: Any, method: str, point: object, **arguments: Any) -> None:
    with mended(block, method):
        if (shortcut := _shortcut(store, block, method, point)) is None:
            getattr(block, method)(**arguments)
        else:
            shortcut()


def _shortcut(store: Store, block: Any, method: str, point: object) -> Any:
    if not may_have_shortcut(block):
        return None
    shortcuts = store.planned("shortcuts", new_shortcuts, lasts=True)
    shortcuts.operators.visit(point, store.checkpointing is not None)
    return shortcuts.method(block, method)


@contextmanager
def recomputed(store: Store, node: int) -> Iterator[None]:
    """Run a block. Until the exit, even the outputs that are controls hold what it computed."""
    outputs = store.graph.wiring.outputs[node]
    # A block skips all its outputs if one is marked as a control.
    marked = [v for slot in outputs if (v := store.graph.variables[slot]).is_control]
    try:
        for variable in marked:
            variable.is_control = False
        announce_point(store.graph.blocks[node], (id(store), store.epoch))
        call(store, node, "recompute")
        yield
    finally:
        for variable in marked:
            variable.is_control = True
        for slot in outputs:
            if slot in store.held:
                store.restore_held(slot)


def replay_block(store: Store, node: int) -> None:
    outputs = store.graph.wiring.outputs[node]
    with recomputed(store, node):
        pass
    for slot in outputs:
        if store.graph.specs[slot] is None and store.graph.variables[slot].finish_replay():
            store.values[slot] = ELSEWHERE
        store.stale[slot] = False
    for slot in outputs:
        if store.values[slot] is None:
            _find_output(store, slot)


def _find_output(store: Store, slot: int) -> None:
    variable = store.graph.variables[slot]
    if store.graph.specs[slot] is not None or variable.raw is None:
        store.stale[slot] = True
        raise CheckpointError(
            "Checkpointing dropped an output of this block, and its recompute_component gave none. "
            "Return the value from that method."
        )
    if variable.raw is variable.output:
        # It wrote into the user's object, which the next step will use again.
        variable.raw = variable.output._ad_create_checkpoint()
    store.values[slot] = ELSEWHERE


def has_matrix_method(block: Any) -> bool:
    return getattr(block, "_offers_tlm_matrix", False) is True


@contextmanager
def lent(
    store: Store, values: Iterable[tuple[int, Value]], written: Sequence[int] = ()
) -> Iterator[None]:
    """For a while, give the store these `values` as fresh ones, and let it compute `written`."""
    graph, stale = store.graph, store.stale
    given = {
        slot: value for slot, value in values if store.values[slot] is not value or stale[slot]
    }
    before = [(s, store.values[s], stale[s]) for s in (*given, *written) if s not in store.held]
    # A foreign block may read, and so refresh, any other slot.
    flags = bytes(stale) if before and graph.foreign else None
    try:
        for slot, value in given.items():
            store.put(slot, value)
        yield
    finally:
        for slot, value, was_stale in before:
            store.values[slot], stale[slot] = value, was_stale
            if value is None and graph.specs[slot] is None:
                graph.variables[slot].raw = None
        if flags is not None:
            stale[: len(flags)] = flags

"""Refuses a foreign block that computes with a taped array which is none of its dependencies."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from tapekit.errors import UnsupportedError
from tapekit.graph.origins import Origin
from tapekit.graph.wiring import LEAF
from tapekit.sweeps.store import Store


def check(store: Store, node: int, read: Iterable[Origin], controls: Collection[int]) -> None:
    """`read` is what the block has computed with. An array has the value of its recording, so
    that is harmless only if it follows neither a control nor an input that has moved."""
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

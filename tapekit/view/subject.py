"""What a view is asked to show."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tapekit.graph.calls import Source
from tapekit.graph.graph import Graph
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.picture import Badges, Group


@dataclass(frozen=True)
class Subject:
    store: Store
    nodes: Collection[int]
    """The nodes to show, in running order."""
    origin: Callable[[Any], tuple[Graph, int] | None]
    """Finds the graph and the node of a block that any living tape has recorded."""
    subgraph: Subgraph | None = None
    """The path, if it is a functional."""
    badges: Callable[[Group], Badges] = lambda root: {}
    """Gives the readings on each part of a picture."""
    made_at: Source | None = None
    """The call that made a functional, whose arguments name its outputs and controls."""

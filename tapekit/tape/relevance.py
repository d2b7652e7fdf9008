"""Which blocks and variables lie between others. These queries see every dependency, also one
that no derivative crosses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tapekit.tape.variables import variables_of


def following(blocks: Sequence[Any], inputs: Iterable[Any]) -> tuple[set[Any], list[bool]]:
    variables, relevant = set(inputs), []
    for block in blocks:
        relevant.append(not variables.isdisjoint(block.get_dependencies()))
        if relevant[-1]:
            variables.update(block.get_outputs())
    return variables, relevant


def preceding(
    blocks: Sequence[Any], outputs: Iterable[Any], stop: Iterable[Any] = ()
) -> tuple[set[Any], list[bool]]:
    """It does not look behind the variables in `stop`."""
    variables, stop, relevant = set(outputs), set(stop), []
    for block in reversed(blocks):
        relevant.append(any(v in variables and v not in stop for v in block.get_outputs()))
        if relevant[-1]:
            variables.update(block.get_dependencies())
    return variables, relevant[::-1]


@contextmanager
def flagged(variables: Iterable[Any], flag: str) -> Iterator[None]:
    unset = [variable for variable in variables if not getattr(variable, flag)]
    try:
        for variable in unset:
            setattr(variable, flag, True)
        yield
    finally:
        for variable in unset:
            setattr(variable, flag, False)


class Relevance:
    """Mixed into `Tape`. Blocks are the leaves, as `get_blocks(flat=True)` gives them."""

    @property
    def _leaves(self) -> Any:
        raise NotImplementedError

    def find_relevant_dependencies(self, outputs: Any) -> tuple[set[Any], list[bool]]:
        """The variables and the blocks that `outputs` depend on.

        Args:
            outputs: One or a list of controls, taped values or block variables.

        Returns:
            The set of variables, and a bool for each block of `get_blocks(flat=True)`.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     y = x * x
        ...     J = y + 1
        >>> tape.find_relevant_dependencies(y)[1]
        [True, False]
        """
        return preceding(self._leaves, variables_of(outputs))

    def find_relevant_outputs(self, inputs: Any) -> tuple[set[Any], list[bool]]:
        """The variables and the blocks that depend on `inputs`.

        Args:
            inputs: One or a list of controls, taped values or block variables.

        Returns:
            The set of variables, and a bool for each block of `get_blocks(flat=True)`.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     y = x * x
        ...     J = y + 1
        >>> tape.find_relevant_outputs(y)[1]
        [False, True]
        """
        return following(self._leaves, variables_of(inputs))

    def find_relevant_nodes(
        self, inputs: Any = None, outputs: Any = None
    ) -> tuple[set[Any], list[Any]]:
        """The variables and the blocks on a path from `inputs` to `outputs`.

        Args:
            inputs, outputs: One or a list of controls, taped values or block variables. None means
                any.

        Returns:
            The set of variables, and the list of blocks.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     y = x * x
        ...     J = y + 1
        >>> variables, blocks = tape.find_relevant_nodes(x, y)
        >>> len(variables), len(blocks)
        (2, 1)
        """
        blocks = list(self._leaves)
        read, written = self.find_absolute_dependencies_outputs()
        variables, starts = read | written, [] if inputs is None else variables_of(inputs)
        if inputs is not None:
            variables, relevant = following(blocks, starts)
            blocks = [block for block, on_path in zip(blocks, relevant) if on_path]
        if outputs is not None:
            needed, relevant = preceding(blocks, variables_of(outputs), starts)
            blocks = [block for block, on_path in zip(blocks, relevant) if on_path]
            variables = needed if inputs is None else variables & needed
        return variables, blocks

    def find_absolute_dependencies_outputs(self) -> tuple[set[Any], set[Any]]:
        """The variables that the tape reads from outside, and those that it produces.

        Returns:
            The two sets of block variables.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     y = x * x
        ...     J = y + 1
        >>> read, produced = tape.find_absolute_dependencies_outputs()
        >>> x.block_variable in read, y.block_variable in produced
        (True, True)
        """
        written = {variable for block in self._leaves for variable in block.get_outputs()}
        read = {variable for block in self._leaves for variable in block.get_dependencies()}
        return read - written, written

    @contextmanager
    def marked_nodes(self, nodes: Any, find_outputs: bool = True) -> Iterator[None]:
        """Set `is_control_dependent` on `nodes`, and on all that follows them, for a while.

        Args:
            nodes: One or a list of controls, taped values or block variables.
            find_outputs: If False, `nodes` alone are marked.

        Yields:
            Nothing.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     y = x * x
        ...     J = y + 1
        >>> with tape.marked_nodes(y):
        ...     [v.block_variable.is_control_dependent for v in (x, y, J)]
        [False, True, True]
        """
        variables = self.find_relevant_outputs(nodes)[0] if find_outputs else variables_of(nodes)
        with flagged(variables, "is_control_dependent"):
            yield

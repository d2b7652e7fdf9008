"""Outputs as a function of controls, with its derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pyadjoint
from pyadjoint import stop_annotating
from pyadjoint.enlisting import Enlist

from tapekit.ad.batches import require_room
from tapekit.context import THREAD
from tapekit.errors import InputError
from tapekit.graph.calls import current_source
from tapekit.ir.types import Value
from tapekit.ops.foreign_values import detached, scaled
from tapekit.sweeps.foreign_vectors import shape_of
from tapekit.sweeps.jacobians import dense
from tapekit.sweeps.point import Point
from tapekit.sweeps.replay import read
from tapekit.sweeps.store import Given
from tapekit.sweeps.turns import Use
from tapekit.tape import arguments, calls, validation
from tapekit.tape.compiling import Compiling
from tapekit.tape.internals import announce_replay, progress_of
from tapekit.tape.path import Path
from tapekit.tape.recorder import Recorder
from tapekit.tape.results import Origins
from tapekit.tape.variables import StoredVariable, variable_of
from tapekit.tape.viewing import FunctionalViews
from tapekit.tape.working import foreign_nodes, recorder_of

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

Callback = Callable[..., Any]

OPTIONS = ["derivative_components", "scale"] + [
    f"{sweep}_cb_{when}"
    for sweep in ("eval", "derivative", "hessian", "tlm")
    for when in ("pre", "post")
]


def _nothing(*arguments: Any) -> None: ...


def _same_controls(controls: Any) -> Any:
    return controls


def _same_derivatives(checkpoint: Any, derivatives: Any, controls: Any) -> Any:
    return derivatives


class ReducedFunctional(FunctionalViews, Compiling, pyadjoint.ReducedFunctional):
    """Outputs as a function of controls. The arguments are pyadjoint's, but for the last.

    Derivatives are taken at the current point, and may be asked for in any order.

    Args:
        functional: A taped value, or a list of them.
        controls: A `Control`, or a list of them.
        derivative_components: The positions of the controls that `derivative` does not leave zero.
        scale: A factor on the outputs.
        tape: The tape, if it is not the one that recorded `functional`.
        eval_cb_pre, eval_cb_post: Called before and after each replay.
        derivative_cb_pre, derivative_cb_post: Likewise for `derivative`. They return the controls
            and the derivatives to go on with.
        hessian_cb_pre, hessian_cb_post, tlm_cb_pre, tlm_cb_post: Likewise for `hessian` and `tlm`.
        prune_replay: Whether a call also skips foreign blocks that the outputs do not depend on.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(2.0)
    ...     J = x**3
    >>> f = tk.ReducedFunctional(J, tk.Control(x))
    >>> f(3.0), f.derivative()
    (27.0, 27.0)
    """

    def __init__(
        self,
        functional: Any,
        controls: Any,
        derivative_components: Sequence[int] | None = None,
        scale: float = 1.0,
        tape: Any = None,
        eval_cb_pre: Callback = _nothing,
        eval_cb_post: Callback = _nothing,
        derivative_cb_pre: Callback = _same_controls,
        derivative_cb_post: Callback = _same_derivatives,
        hessian_cb_pre: Callback = _nothing,
        hessian_cb_post: Callback = _nothing,
        tlm_cb_pre: Callback = _nothing,
        tlm_cb_post: Callback = _nothing,
        *,
        prune_replay: bool = False,
    ) -> None:
        self._functionals, self._made_at = Enlist(functional), current_source()
        with stop_annotating():  # What is refused here is no part of the model.
            validation.check_types(self._functionals, Enlist(controls))
        self._output_variables = [variable_of(output) for output in self._functionals]
        self._control_variables = [variable_of(control) for control in Enlist(controls)]
        tape = validation.find_tape(self._functionals, self._control_variables, tape)
        super().__init__(
            self._functionals[0],
            controls,
            scale=scale,
            tape=tape,
            eval_cb_pre=eval_cb_pre,
            eval_cb_post=eval_cb_post,
            derivative_cb_pre=derivative_cb_pre,
            derivative_cb_post=derivative_cb_post,
            hessian_cb_pre=hessian_cb_pre,
            hessian_cb_post=hessian_cb_post,
            tlm_cb_pre=tlm_cb_pre,
            tlm_cb_post=tlm_cb_post,
        )
        if derivative_components is not None:
            derivative_components = tuple(derivative_components)
        self.functional, self.derivative_components = functional, derivative_components
        if not set(derivative_components or ()) <= set(range(len(self.controls))):
            raise InputError(f"derivative_components must be below {len(self.controls)}, from 0.")
        self._prune_replay = prune_replay
        recorder = recorder_of(tape, final=True)
        with stop_annotating():
            validation.check_controls(recorder, self._control_variables)
            validation.check_outputs(self._output_variables)
            graph = recorder.store.graph
            self._bind(recorder, (len(graph.ops), len(graph.refusals)))
            self._path.vet()
        self._last_direction: Any = None

    def _bind(self, recorder: Recorder, end: tuple[int, int]) -> None:
        """Find the controls and the outputs in a recording. For `end`, see `Path`."""
        self._recorder = recorder
        recorder.functionals.add(self)
        inputs = tuple(map(recorder.slot_of, self._control_variables))
        outputs = tuple(map(recorder.slot_of, self._output_variables))
        for variable, slot in zip(self._output_variables, outputs):
            if isinstance(variable, StoredVariable):
                recorder.keep(slot, variable.recorded())
        self._outputs = outputs
        self._path = Path(recorder.store, inputs, outputs, end=end)
        self._inner = [v.slot for v in self._control_variables if v.home is recorder.home]
        self._own: dict[int, tuple[Given, Value]] = {}
        """The values that this functional gave to its controls inside the graph."""
        self._pieces: dict[Any, Any] = {}
        """A cache of the functions that `transforms/` has cut from the recording."""
        self._weighed: tuple[int, Any] = -1, 1.0
        """The store's count of moves at the last gradient, and that gradient's weights."""

    @property
    def _alters_derivatives(self) -> bool:
        callbacks = self.derivative_cb_pre, self.derivative_cb_post
        return bool(self.derivative_components) or callbacks != (_same_controls, _same_derivatives)

    @property
    def _last_weights(self) -> Any:
        """The weights of the last gradient if it was taken at this point, and else 1."""
        moves, weights = self._weighed
        return weights if moves == self._path.store.moves else 1.0

    @_last_weights.setter
    def _last_weights(self, weights: Any) -> None:
        self._weighed = self._path.store.moves, weights

    @calls.alone(Use.MOVE, "a functional")
    def __call__(self, values: Any) -> Any:
        """Replay at `values`, which become the point.

        Args:
            values: One for each control.

        Returns:
            The outputs there.

        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**3, 2.0)
        >>> f(3.0)
        27.0
        """
        given, points = self._checked(values)
        self.eval_cb_pre(self.controls.delist(given))
        self._move(points)
        for slot, value in zip(self._path.inputs, given):
            if type(value) is not np.ndarray and type(value) is not float:
                self._path.store.set_from[slot] = Origins.of(value)
        self._replay()
        result = self._values()
        self.eval_cb_post(result, self.controls.delist(given))
        return result

    @calls.alone(Use.DERIVATIVE, "derivative()")
    def derivative(self, adj_input: Any = 1.0, apply_riesz: bool = False) -> Any:
        """The gradient of the outputs' sum, weighted by `adj_input`.

        Args:
            adj_input: The weights of the outputs. A number weighs all entries alike.
            apply_riesz: Whether each control's Riesz map is applied. An array has none.

        Returns:
            A value like each control.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**2, np.array([1.0, 3.0]))
        >>> f.derivative([1.0, 0.5])
        array([2., 3.])
        """
        weights = self._weights(adj_input)
        self._hold()
        controls = self._chosen(self.derivative_cb_pre(self.controls))
        components = self.derivative_components
        left_out = [c for i, c in enumerate(self.controls) if components and i not in components]
        wanted = [c for c in controls if not any(c is other for other in left_out)]
        slots = tuple(self._recorder.slot_of(variable_of(control)) for control in wanted)
        frozen = tuple(sorted(set(self._path.inputs).difference(slots)))
        is_whole = slots == self._path.inputs and frozen == self._path.frozen
        point = self._at_point(
            None if is_whole else replace(self._path, inputs=slots, frozen=frozen)
        )
        found = dict(zip(map(id, wanted), point.gradient(weights)))
        self._last_weights = arguments.remembered(adj_input)
        results = [arguments.control_result(c, found.get(id(c)), apply_riesz) for c in controls]
        if self.derivative_cb_post is not _same_derivatives:
            results = self.derivative_cb_post(self._values(1.0), results, self._point())
            if not results:
                raise InputError("derivative_cb_post must return the list of derivatives.")
        return self.controls.delist(results)

    @calls.alone(Use.DERIVATIVE, "tlm()")
    def tlm(self, m_dot: Any) -> Any:
        """The outputs' derivative along `m_dot`.

        Args:
            m_dot: A direction for each control.

        Returns:
            A value like each output.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**2, np.array([1.0, 3.0]))
        >>> f.tlm([1.0, 0.0])
        array([2., 0.])
        """
        directions = self._directions(m_dot)
        self._before(self.tlm_cb_pre)
        tangents = self._at_point().tangent(directions)
        pairs = zip(self._output_variables, tangents)
        results = [arguments.tangent_result(v, t, float(self.scale)) for v, t in pairs]
        return self._after(self.tlm_cb_post, self._functionals.delist(results))

    @calls.alone(Use.DERIVATIVE, "hessian()")
    def hessian(
        self,
        m_dot: Any,
        hessian_input: Any = None,
        evaluate_tlm: bool = True,
        apply_riesz: bool = False,
        *,
        adj_input: Any = None,
    ) -> Any:
        """The derivative of `derivative(adj_input)` along `m_dot`.

        Args:
            m_dot: A direction for each control.
            hessian_input: Further weights, whose gradient is added.
            evaluate_tlm: If False, `m_dot` may be None, and is then the last direction.
            apply_riesz: Whether each control's Riesz map is applied. An array has none.
            adj_input: The weights of the outputs. They default to those of the last `derivative` at
                this point, or else to 1.

        Returns:
            A value like each control.

        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**3, 2.0)
        >>> f.hessian(0.5)
        6.0
        """
        if m_dot is None and not evaluate_tlm:
            m_dot = self._last_direction
        directions = self._directions(m_dot)
        weights = self._weights(self._last_weights if adj_input is None else adj_input)
        seeds = {} if hessian_input is None else self._weights(hessian_input)
        self._before(self.hessian_cb_pre)
        actions = self._at_point().hessian(weights, directions, seeds)
        pairs = zip(self.controls, actions)
        results = [arguments.control_result(c, action, apply_riesz) for c, action in pairs]
        return self._after(self.hessian_cb_post, self.controls.delist(results))

    @calls.alone(Use.DERIVATIVE, "jacobian()")
    def jacobian(self, sparse: bool = False) -> Any:
        """The derivative of each entry of the outputs by each entry of the controls.

        Args:
            sparse: Whether each block is a CSR array.

        Returns:
            An ndarray of shape `output.shape + control.shape`, or a CSR array of their sizes. Lists
            give nested lists, `[output][control]`. A foreign value counts as a vector.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**2, np.array([1.0, 3.0]))
        >>> f.jacobian().tolist()
        [[2.0, 0.0], [0.0, 6.0]]
        """
        self._hold()
        graph, path = self._path.store.graph, self._path
        rows = [shape_of(graph, slot) for slot in self._outputs]
        columns = [shape_of(graph, slot) for slot in path.inputs]
        if sparse:
            from tapekit.sweeps.jacobians.sparse import run

            whole = run(self._at_point())
        else:
            require_room(sum(map(prod, rows)), sum(map(prod, columns)))
            whole = dense.run(self._at_point())
        if self.scale != 1:
            whole = whole * float(self.scale)
        results = []
        for shape, across in zip(rows, dense.spans(rows)):
            parts = [whole[across, down] for down in dense.spans(columns)]
            if not sparse:
                parts = [part.reshape(shape + other) for part, other in zip(parts, columns)]
                parts = [part if part.ndim else float(part) for part in parts]
            results.append(self.controls.delist(parts))
        return self._functionals.delist(results)

    def jacobian_operator(self) -> LinearOperator:
        """The Jacobian on flat vectors. It stays at the current point, wherever the tape goes.

        Returns:
            A SciPy `LinearOperator`, with its transpose.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**2, np.array([1.0, 3.0]))
        >>> f.jacobian_operator() @ np.ones(2)
        array([2., 6.])
        """
        from tapekit.tape.operators import Products

        return Products(self).jacobian()

    def hessian_operator(self, gauss_newton: bool = False) -> LinearOperator:
        """`hessian` on flat vectors. It stays at the current point, wherever the tape goes.

        Args:
            gauss_newton: Whether it is JᵀJ, where the outputs are residuals with the Jacobian J.

        Returns:
            A symmetric SciPy `LinearOperator`.

        >>> import numpy as np
        >>> import tapekit as tk
        >>> f = tk.trace(lambda x: x**2, np.array([1.0, 3.0]))
        >>> f.hessian_operator(gauss_newton=True) @ np.ones(2)
        array([ 4., 36.])
        """
        from tapekit.tape.operators import Products

        products = Products(self)
        return products.gauss_newton() if gauss_newton else products.hessian()

    def optimize_tape(self) -> None:
        """Take the blocks off the path out of the tape's list. Other functionals keep working.

        Returns:
            Nothing.

        >>> import tapekit as tk
        >>> with tk.push_tape() as tape:
        ...     x = tk.array(2.0)
        ...     y = x * x
        ...     J = y + 1
        >>> tk.ReducedFunctional(y, tk.Control(x)).optimize_tape()
        >>> len(tape.get_blocks())
        1
        """
        self.tape.optimize(controls=self.controls, functionals=list(self._functionals))

    def _checked(self, values: Any) -> tuple[list[Any], list[Value]]:
        given = arguments.one_each(values, self._control_variables, "control")
        return given, list(map(arguments.as_value, self._control_variables, given))

    @calls.alone(Use.MOVE)
    def _set(self, values: Any) -> None:
        """Move the point, and leave the replay to whoever needs it."""
        self._move(self._checked(values)[1])

    def _move(self, points: Sequence[Value]) -> None:
        try:
            self._move_each(points)
        except KeyboardInterrupt:
            self._move_each(points)  # Half a move would be a point that nobody asked for.
            raise

    def _move_each(self, points: Sequence[Value]) -> None:
        recorder, store = self._recorder, self._path.store
        recorder_of(self.tape, final=True)

        def set_each() -> None:
            for variable, slot, value in zip(self._control_variables, self._path.inputs, points):
                if variable.home is recorder.home:
                    self._own[slot] = store.give(slot, value, replacing=False), value
                elif variable.home is not None and isinstance(variable, StoredVariable):
                    store.set_leaf(slot, value)
                else:
                    variable.move(value)
                variable.focus = recorder.home

        store.move(self._path.inputs, set_each)

    def _hold(self) -> None:
        """Set the store up for this functional, since others may share the tape.

        Its controls, and no others, replace the nodes that computed them. Its `prune_replay`
        decides which foreign blocks a replay runs.
        """
        store = self._path.store
        if recorder_of(self.tape, final=True) is not self._recorder:
            raise InputError("The tape of this functional was cleared. Record the model again.")
        if not store.is_running:
            store.hold_only(self._held_controls())
            store.side_effects = () if self._prune_replay else foreign_nodes(self.tape)

    def _held_controls(self) -> dict[int, Value]:
        """By slot: the values of the controls inside the graph that have been set."""
        values = {}
        for slot in self._inner:
            if (given := self._path.store.given.get(slot)) is not None:
                own, value = self._own.get(slot, (None, None))
                values[slot] = value if own is given else given.value
        return values

    def _replay(self) -> None:
        self._hold()
        announce_replay(self.tape)
        self._path.replay(progress_of(self.tape))

    @calls.alone()
    def _refresh(self) -> None:
        """Bring the path up to date, for callers that run its sweeps themselves."""
        self._hold()
        self._at_point()

    def _at_point(self, path: Path | None = None) -> Point:
        return (path or self._path).point(progress_of(self.tape))

    def _values(self, scale: float | None = None) -> Any:
        scale = float(self.scale) if scale is None else scale
        with self._path.showing_outputs():
            values = [
                arguments.stored_result(variable, read(self._path.store, slot), scale)
                if isinstance(variable, StoredVariable)
                else scaled(variable.saved_output, scale)
                for variable, slot in zip(self._output_variables, self._outputs)
            ]
        return self._functionals.delist(values)

    @calls.alone()
    def _point(self) -> list[Any]:
        self._hold()
        self._path.store.turns.overtaken.discard(THREAD.context.key)  # Now it knows.
        for variable in self._control_variables:
            variable.focus = self._recorder.home
        return [control.tape_value() for control in self.controls]

    def _before(self, callback: Callback) -> None:
        self._hold()
        if callback is not _nothing:
            callback(self.controls.delist(self._point()))
            self._hold()

    def _after(self, callback: Callback, result: Any) -> Any:
        if callback is not _nothing:
            callback(self._values(1.0), result, self.controls.delist(self._point()))
        return result

    def _chosen(self, controls: Any) -> list[Any]:
        if not controls:
            raise InputError("derivative_cb_pre must return the list of controls.")
        if self.derivative_cb_pre is not _same_controls:
            self._hold()
        return list(Enlist(controls))

    def _weights(self, given: Any) -> dict[int, Value]:
        variables = self._output_variables
        pairs = zip(variables, arguments.one_weight_each(given, variables))
        weights = [arguments.as_weight(v, weight, float(self.scale)) for v, weight in pairs]
        return arguments.by_slot(self._outputs, weights)

    def _directions(self, given: Any) -> dict[int, Value]:
        if given is None:
            raise InputError("The direction is None. Give one for each control.")
        variables = self._control_variables
        each = arguments.one_each(given, variables, "control")
        directions = list(map(arguments.as_direction, variables, each))
        self._last_direction = [
            arguments.remembered(x) if Origins.of(x) else d if v.spec else detached(d)
            for v, x, d in zip(variables, each, directions)
        ]
        return arguments.by_slot(self._path.inputs, directions)

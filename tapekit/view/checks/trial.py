"""Tests the derivatives of one block, at the values that its inputs have."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from tapekit.errors import MissingRuleError
from tapekit.ir.types import Value
from tapekit.sweeps.foreign_calls import has_matrix_method
from tapekit.sweeps.nearby import sizes_of
from tapekit.sweeps.point import Point
from tapekit.sweeps.store import Store
from tapekit.sweeps.subgraph import Subgraph
from tapekit.view.checks import sandbox
from tapekit.view.checks.differences import Verdict, judge, largest
from tapekit.view.roles import helpers_of
from tapekit.view.spaces import ComplexDerivativeError, OpaqueError, Space, Vector, space_of

Problem = tuple[str, str]
"""The name of a problem, and a sentence about it."""

UNCERTAIN = "not tested"
_ALL = slice(None)
_ONE_BY_ONE = 4
"""Up to so many inputs move one at a time, so that a large term cannot hide a small one."""


class Product:
    """The spaces of several slots, laid end to end."""

    def __init__(self, store: Store, slots: Sequence[int]) -> None:
        self.spaces: list[Space] = [space_of(store, slot) for slot in slots]
        ends = accumulate((space.size for space in self.spaces), initial=0)
        self.parts = [slice(*pair) for pair in pairwise(ends)]

    def get(self) -> Vector:
        return np.concatenate([space.get() for space in self.spaces])

    def vector(self, values: Sequence[Value]) -> Vector:
        return np.concatenate([space.vector(value) for space, value in zip(self.spaces, values)])

    def random(self, rng: np.random.Generator) -> Vector:
        return np.concatenate([space.random(rng) for space in self.spaces])

    def in_proportion(self, point: Vector, rng: np.random.Generator) -> Vector:
        """A random direction in which the signs and units of the values stay as they are."""
        sizes = np.concatenate([sizes_of(point[part]) for part in self.parts])
        direction: Vector = sizes * self.random(rng)
        return direction

    def split(self, vector: Vector) -> Iterator[tuple[Space, Vector]]:
        for space, part in zip(self.spaces, self.parts):
            yield space, vector[part] if space.is_complex else vector[part].real

    def seeds(self, vector: Vector, dual: bool = False) -> dict[int, Value]:
        """The parts of a vector as seeds by slot. A zero part is left out, as in a real sweep."""
        return {
            space.slot: (space.adjoint if dual else space.tangent)(part)
            for space, part in self.split(vector)
            if part.any()
        }


class Trial:
    """The tests of one node, whose inputs and outputs have to be in the store."""

    def __init__(self, store: Store, path: Subgraph, node: int) -> None:
        graph, self.store, self.node = store.graph, store, node
        read, written = graph.wiring.inputs[node], graph.wiring.outputs[node]
        inputs = [slot for slot in dict.fromkeys(read) if slot in path.active]
        outputs = [slot for slot, active in zip(written, path.active_outputs(node)) if active]
        self.here = Point(store, Subgraph(graph, inputs, outputs, frozen=read))
        self.helpers = helpers_of(graph, node)
        self.saved = sandbox.Saved(store, read + written)
        self.inputs, self.outputs = Product(store, inputs), Product(store, outputs)
        self.x, self.y = self.inputs.get(), self.outputs.get()
        self.parts = self.inputs.parts if len(inputs) <= _ONE_BY_ONE else [_ALL]
        """The entries that move together."""
        self.tolerance = 1e-3 if self.helpers else 1e-5  # A solver may iterate.
        self.rng = np.random.default_rng(node)
        self.has_moved = False

    def problems(self, is_repeatable: bool) -> Iterator[Problem]:
        """Differences of the replay are used only if that `is_repeatable`."""
        found: dict[str, str] = {}
        try:
            for direction in self._directions():
                for problem, detail in self._along(direction, is_repeatable):
                    found.setdefault(problem, detail)
        finally:
            self._return()
        return iter(found.items())

    def _directions(self) -> Iterator[Vector]:
        direction = self.inputs.in_proportion(self.x, self.rng)
        for part in self.parts:
            alone = np.zeros_like(direction)
            alone[part] = direction[part]
            yield alone

    def _along(self, v: Vector, is_repeatable: bool) -> Iterator[Problem]:
        g, failures = self.outputs.random(self.rng), list[Problem]()
        self._return()
        t = _attempt("tangent", lambda: self._jvp(v), failures)
        a = _attempt("adjoint", lambda: self.vjp(g), failures)
        if t is not None:
            failures += self._matrix(v, t)
        is_sound = t is not None and a is not None
        if t is not None and is_repeatable:
            verdict = self._judged(self.outputs.get, v, self.y, t)
            failures += _worded(verdict, "wrong tangent", "Its tangent", "its replay")
            is_sound = is_sound and not verdict.error
        if a is not None and t is not None and is_sound:
            error = self._transpose_error(g, t, a, v)
            if error > self.tolerance:
                is_sound = False
                detail = f"Its adjoint is not the transpose of its tangent: {_off(error)}."
                failures.append(("wrong adjoint", detail))
        elif a is not None and is_repeatable:
            base, claim = _pair(g, self.y), _pair(a, v)
            verdict = self._judged(lambda: _pair(g, self.outputs.get()), v, base, claim)
            failures += _worded(verdict, "wrong adjoint", "Its adjoint", "its replay")
        if a is not None:
            self._return()
            if is_sound:
                failures += self._second_order(v, g, a, is_repeatable)
            elif t is not None:
                _attempt("second-order term", lambda: self._hvp(g, v), failures)
        yield from failures

    def _second_order(self, v: Vector, g: Vector, a: Vector, is_repeatable: bool) -> list[Problem]:
        failures: list[Problem] = []
        h = self.outputs.random(self.rng) * (np.abs(v).max(initial=0) or 1)
        bend = _attempt("second-order term", lambda: self._hvp(g, v), failures)
        if bend is None:
            return failures
        both, passed = self._hvp(g, v, h), self.vjp(h)
        error = _distance(both, bend + passed, np.abs(bend) + np.abs(passed))
        if error > self.tolerance:
            detail = f"It does not pass hessian_inputs on as it does adj_inputs: {_off(error)}."
            failures.append(("wrong second-order term", detail))
        # Each input's share is judged by its own size.
        for part in self.parts if is_repeatable else ():
            verdict = self._judged(partial(self.vjp, g, part), v, a[part], bend[part])
            if verdict.error and not bend[part].any():
                detail = "Its adjoint changes with its inputs, but its Hessian adds nothing."
                return [*failures, ("missing second-order term", detail)]
            failures += _worded(verdict, "wrong second-order term", "That term", "its adjoint")
        return failures

    def _matrix(self, v: Vector, t: Vector) -> list[Problem]:
        """A block's own method for Jacobians has to agree with its tangent."""
        graph, failures = self.store.graph, list[Problem]()
        slots = self.here.function.inputs + self.here.function.outputs
        if has_matrix_method(graph.blocks[self.node]) and all(graph.specs[s] for s in slots):
            seeds = {s: np.stack([d, 2 * d]) for s, d in self.inputs.seeds(v).items()}

            def second_column() -> Vector:
                columns = self.here.tangent(seeds, [(2,)])
                return self.outputs.vector([None if c is None else c[1] for c in columns])

            column = _attempt("tangent matrix", second_column, failures)
            if column is not None and (error := _distance(column, 2 * t, t)) > 1e-5:
                detail = f"Its tlm_matrix differs from its tangent: {_off(error)}."
                failures.append(("wrong tangent matrix", detail))
        return failures

    def _transpose_error(self, g: Vector, t: Vector, a: Vector, v: Vector) -> float:
        if not np.isfinite(t).all():
            return 0
        if not np.isfinite(a[v != 0]).all():
            return np.inf if self.store.graph.ops[self.node] is None else 0
        left, right = g * t, np.where(v != 0, a * v, 0)
        size = max(np.abs(left).max(initial=0), np.abs(right).max(initial=0))
        floor = 1e-9 * largest(self.y) + 1e-290
        if size <= floor:
            return 0
        scale = max(np.linalg.norm(left / size), np.linalg.norm(right / size))
        return float(abs((left.sum() - right.sum()).real) / size / scale)

    def _jvp(self, v: Vector) -> Vector:
        return self.outputs.vector(self.here.tangent(self.inputs.seeds(v)))

    def vjp(self, g: Vector, part: slice = _ALL) -> Vector:
        return self.inputs.vector(self.here.gradient(self.outputs.seeds(g, dual=True)))[part]

    def _hvp(self, g: Vector, v: Vector, h: Vector | None = None) -> Vector:
        seeds = {} if h is None else self.outputs.seeds(h, dual=True)
        self.store.left, self.store.last_sides = {}, None
        weights = self.outputs.seeds(g, dual=True)
        return self.inputs.vector(self.here.hessian(weights, self.inputs.seeds(v), seeds))

    def _judged(self, read: Callable[[], Vector], v: Vector, y: Vector, claim: Vector) -> Verdict:
        def function(displacement: Vector) -> Vector | None:
            try:
                self._move(displacement)
                return read()
            except OpaqueError:
                raise
            except Exception:  # The step has left the block's domain.
                return None

        return judge(function, v, y, claim)

    def _move(self, displacement: Vector) -> None:
        store, moved = self.store, set()
        self.saved.restore()
        self.has_moved = True
        for (space, x), (_, step) in zip(*map(self.inputs.split, (self.x, displacement))):
            if step.any():
                space.shift(x, step)
                moved.add(space.slot)
        sandbox.changed(store)
        for helper in self.helpers:
            if not moved.isdisjoint(store.graph.wiring.inputs[helper]):
                sandbox.run(store, helper)
        sandbox.run(store, self.node)

    def _return(self) -> None:
        """Go back to the point.

        A foreign block runs again, since it may hold state of the other.
        """
        if self.has_moved:
            self.saved.restore()
            sandbox.changed(self.store)
            self.has_moved = False
            if self.store.graph.ops[self.node] is None:
                sandbox.run(self.store, self.node)


def _attempt(rule: str, call: Callable[[], Vector], failures: list[Problem]) -> Vector | None:
    try:
        return call()
    except OpaqueError:
        raise
    except ComplexDerivativeError:
        failures.append((f"wrong {rule}", f"Its {rule} is complex, and the value is real."))
        return None
    except Exception as error:
        is_missing = isinstance(error, MissingRuleError)
        failures.append((f"{'missing' if is_missing else 'failing'} {rule}", error_text(error)))
        return None


def error_text(error: Exception) -> str:
    """The text of an error, without the place that sweeps add to it."""
    text = str(error).partition("\n  in ")[0]
    return text if isinstance(error, MissingRuleError) else f"{type(error).__name__}: {text}"


def _worded(verdict: Verdict, problem: str, claim: str, source: str) -> list[Problem]:
    if verdict.error:
        detail = f"{claim} disagrees with differences of {source}: {_off(verdict.error)}."
        return [(problem, detail)]
    detail = f"Differences of {source} do not settle: it has a kink or is noisy here."
    return [] if verdict.is_certain else [(UNCERTAIN, detail)]


def _off(error: float) -> str:
    return f"relative error {error:.2g}" if np.isfinite(error) else "it is not finite"


def _pair(adjoint: Vector, tangent: Vector) -> Vector:
    return np.array([np.sum(adjoint * tangent, where=tangent != 0).real])


def _distance(one: Vector, other: Vector, scale: Vector) -> float:
    finite = np.isfinite(one) & np.isfinite(other)
    size = max(np.abs(part).max(initial=0, where=finite) for part in (one, scale))
    return float(np.abs(one - other).max(initial=0, where=finite) / (size + 1e-290))

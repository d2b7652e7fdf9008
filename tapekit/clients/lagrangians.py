"""A block's form as one scalar form on placeholders, whose derivatives are compiled once.

For an integral that is the form itself. For a solve it is the residual, with multipliers in place
of the test functions: the Jacobian and all loads of both orders are derivatives of that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import ufl
from ufl.algorithms import expand_derivatives

from tapekit.clients.adapters import Adapter
from tapekit.clients.operators import digest_of
from tapekit.ir.types import Value


class Placeholder(NamedTuple):
    value: Any
    direction: Any
    tensor: Any
    """Where gradients by it are assembled."""


class Lagrangian:
    """A block's scalar form. Its variables are the states, their multipliers, the coefficients."""

    def __init__(self, client: Adapter, form: Any, variables: list[Placeholder]) -> None:
        self._client, self.form, self.variables = client, form, variables
        count = len(client.unknowns)
        self.states, self.multipliers = range(count), range(count, 2 * count)
        tests = {test: variables[count + (test.part() or 0)].value for test in form.arguments()}
        self._scalar = ufl.replace(form, tests) if tests else form
        self.sums_terms = client.sums_terms or all(
            integral.metadata().get("quadrature_degree", -1) >= 0 for integral in form.integrals()
        )
        self._assemblers: dict[Hashable, Callable[[], Value] | None] = {}

    def assembled(self, by: int | None, along: Sequence[int] = ()) -> Value:
        """The gradient `by` a variable, or the value, differentiated `along` these directions."""
        key, tensor = (by, *along), None if by is None else self.variables[by].tensor
        if key not in self._assemblers:
            form = self._scalar if by is None else self._derivative(self._scalar, by, 0)
            if along and not form.empty():
                terms = [ufl.derivative(form, *self.variables[k][:2]) for k in along]
                form = expand_derivatives(sum(terms[1:], terms[0]))
            self._assemblers[key] = None if form.empty() else self._client.assembler(form, tensor)
        if assemble := self._assemblers[key]:
            return assemble()
        return 0.0 if by is None else np.zeros(self._client.entries(tensor).size)

    def _derivative(self, form: Any, by: int, number: int) -> Any:
        if form.empty():
            return form
        value = self.variables[by].value
        return expand_derivatives(ufl.derivative(form, value, self._client.argument(value, number)))

    def jacobian(self, transposed: bool) -> list[list[Any]]:
        """The Jacobian's forms by blocks, with None for a zero one."""
        rows, columns = (self.multipliers, self.states)[:: -1 if transposed else 1]
        residuals = [self._derivative(self._scalar, row, 0) for row in rows]
        blocks = [[self._derivative(form, column, 1) for column in columns] for form in residuals]
        return [[None if form.empty() else form for form in row] for row in blocks]

    @cached_property
    def _read(self) -> tuple[list[Any], list[Any]]:
        rows = self.jacobian(False) or [[self.form]]
        forms = [form for row in rows for form in row if form is not None]
        functions = dict.fromkeys(each for form in forms for each in form.coefficients())
        return list(functions), [each for form in forms for each in self._client.constants(form)]

    def digest(self) -> Hashable:
        """A hash of all values that a solve's Jacobian reads, or that an integral does."""
        client, (functions, constants) = self._client, self._read
        arrays = [*map(client.entries, functions), *client.surroundings(constants)]
        return digest_of(arrays, client.comm)


class Lagrangians:
    """A cache, in which forms that differ only in their functions share one `Lagrangian`."""

    def __init__(self) -> None:
        self._placeholders: dict[Hashable, Placeholder] = {}
        self._by_objects: dict[Hashable, tuple[Lagrangian, list[Any]]] = {}
        self._by_form: dict[Hashable, Lagrangian] = {}

    def of(self, client: Adapter) -> tuple[Lagrangian, list[Any]]:
        """A block's Lagrangian, and the user's functions that its coefficients stand for.

        The caller has to keep `client` alive, since the cache goes by the ids of its forms.
        """
        key = *map(id, (*client.forms, *client.unknowns)), repr(client.settings)
        if key not in self._by_objects:
            self._by_objects[key] = self._built(client)
        return self._by_objects[key]

    def _built(self, client: Adapter) -> tuple[Lagrangian, list[Any]]:
        counts = Counter[Hashable]()

        def placeholder(like: Any) -> Placeholder:
            counts[space := client.space_key(like)] += 1
            if (key := (space, counts[space])) not in self._placeholders:
                value, direction = client.function(like), client.function(like)
                tensor = client.cofunction(like, client.entries(value))
                self._placeholders[key] = Placeholder(value, direction, tensor)
            return self._placeholders[key]

        variables = [placeholder(unknown) for unknown in (*client.unknowns, *client.unknowns)]
        states = [each.value for each in variables[: len(client.unknowns)]]
        form = client.form(states)
        functions = [each for each in form.coefficients() if not any(each is s for s in states)]
        coefficients = list(map(placeholder, functions))
        form = ufl.replace(form, {f: each.value for f, each in zip(functions, coefficients)})
        variables += coefficients
        objects = *client.constants(form), *[each.value for each in variables]
        rules = [id(value) for each in form.integrals() for value in _arrays(each.metadata())]
        key = *map(id, objects), *rules, repr(client.settings), form
        if key not in self._by_form:
            self._by_form[key] = Lagrangian(client, form, variables)
        return self._by_form[key], functions


def _arrays(metadata: dict[str, Any]) -> list[Value]:
    """The points and weights of a custom quadrature rule, which `==` on forms cannot compare."""
    return [value for value in metadata.values() if isinstance(value, np.ndarray)]

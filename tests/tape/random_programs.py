"""Random programs over arrays, floats and a user's own type, with an oracle that uses no tape."""

from contextlib import ExitStack

import numpy as np
from own_types import Layer, MatrixLayer, ThriftyLayer, add, layer, make

import tapekit as tk

SIZES = {"array": 3, "vector": 2, "scalar": 1, "float": 1}
MATRIX = np.array([[0.5, -0.2, 0.1], [0.3, 0.4, 0.0], [-0.1, 0.2, 0.6]])

# Each is: the kinds that it reads, the kind that it gives, and the function.
OPERATIONS = [
    ("array array", "array", lambda a, b: a * np.cos(b)),
    ("array array", "array", lambda a, b: a - 0.5 * b),
    ("array", "array", lambda a: MATRIX @ np.sin(a)),
    ("array", "array", lambda a: a[[0, 0, 2]] + a[::-1]),
    ("array scalar", "array", lambda a, s: np.sin(a * s)),
    ("float array", "array", lambda x, a: x * np.cos(a)),
    ("array array", "scalar", lambda a, b: np.sum(np.sin(a) * b) / 3),
    ("array", "scalar", lambda a: a[1]),
    ("scalar float", "scalar", lambda s, x: s / (2 + x * x)),
    ("scalar scalar", "scalar", lambda s, t: np.sin(s + t)),
    ("float float", "float", lambda x, y: np.sin(x) * y + 0.3),
    ("float float", "float", lambda x, y: x / (1 + y**2) - y),
]


class Program:
    """Values are numbered: first the leaves, then the results of each step."""

    def __init__(self, rng, steps=12, foreign=True):
        kinds = [kind for kind in SIZES if foreign or kind != "vector"]
        self.kinds, self.steps = kinds + kinds[:2], []
        self.start = {i: self.draw(rng, i) for i in range(len(self.kinds))}
        for _ in range(steps):
            self.steps.append(self.random_step(rng, foreign))

    def draw(self, rng, number):
        values = rng.uniform(-1, 1, SIZES[self.kinds[number]])
        return values if values.size > 1 else values[0]

    def pick(self, rng, kind=None):
        numbers = [i for i, other in enumerate(self.kinds) if kind in (None, other)]
        return numbers[-min(rng.geometric(0.4), len(numbers))]

    def random_step(self, rng, foreign):
        chance = rng.random() if foreign else 1
        if chance < 0.1:
            kinds = [rng.choice(list(SIZES))]
            reads = [self.pick(rng, kinds[0]) for _ in range(2)]
            step = reads, lambda a, b: [a + b], lambda a, b: [add(a, b)]
        elif chance < 0.45:
            reads = [self.pick(rng) for _ in range(rng.integers(1, 4))]
            kinds = list(rng.choice(list(SIZES), rng.integers(1, 3)))
            weights = [
                [rng.uniform(-1, 1, (SIZES[kind], SIZES[self.kinds[i]])) for i in reads]
                for kind in kinds
            ]
            block_type = [Layer, ThriftyLayer, MatrixLayer][rng.integers(3)]

            def by_hand(*xs):
                sums = [sum(w @ np.ravel(x) for w, x in zip(row, xs)) for row in weights]
                return [np.sin(z).squeeze()[()] for z in sums]

            step = reads, by_hand, lambda *xs: layer(block_type(weights, kinds), *xs)
        else:
            inputs, kind, function = OPERATIONS[rng.integers(len(OPERATIONS))]
            reads, kinds = [self.pick(rng, kind) for kind in inputs.split()], [kind]
            step = reads, *[lambda *xs: [function(*xs)]] * 2
        self.kinds += kinds
        return step

    def record(self, rng=None, between=lambda values: None):
        """All values, on the working tape. With `rng`, in random scopes and sub-tapes.

        `between` is called before each step, with the values so far.
        """
        values = [make(self.kinds[i], value) for i, value in self.start.items()]
        scopes = []
        for reads, _, taped in self.steps:
            between(values)
            while rng and scopes and rng.random() < 0.35:
                scopes.pop().close()
            while rng and rng.random() < 0.35:
                opener = tk.record_tape_block if rng.random() < 0.7 else self.name_scope
                scopes.append(ExitStack())
                scopes[-1].enter_context(opener("part"))
            values += taped(*[values[i] for i in reads])
        while scopes:
            scopes.pop().close()
        return values

    @staticmethod
    def name_scope(name):
        return tk.get_working_tape().name_scope(name)

    def evaluate(self, given):
        """All values, where those in `given` stand in place of what would be computed."""
        values = [given[i] for i in self.start]
        for reads, by_hand, _ in self.steps:
            for result in by_hand(*[values[i] for i in reads]):
                values.append(given.get(len(values), result))
        return values


class Oracle:
    """The outputs as one vector, as a function of the controls as one vector."""

    def __init__(self, program, given, controls, outputs):
        self.program, self.given, self.controls, self.outputs = program, given, controls, outputs
        values = program.evaluate(given)
        self.point = np.hstack([values[i] for i in controls])

    def value(self, point=None):
        parts = split(self.program, self.controls, self.point if point is None else point)
        values = self.program.evaluate({**self.given, **dict(zip(self.controls, parts))})
        return np.hstack([values[i] for i in self.outputs])

    def jacobian(self, shift=0):
        """By complex steps, so exact to rounding."""
        steps = 1e-30j * np.eye(self.point.size)
        return np.array([self.value(self.point + shift + s).imag * 1e30 for s in steps]).T

    def hessian_action(self, weights, direction):
        step = 1e-5 * direction
        return weights @ (self.jacobian(step) - self.jacobian(-step)) / 2e-5


def split(program, numbers, vector):
    ends = np.cumsum([SIZES[program.kinds[i]] for i in numbers])
    return [part if part.size > 1 else part[0] for part in np.split(vector, ends[:-1])]

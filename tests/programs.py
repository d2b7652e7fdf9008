"""Random NumPy programs with views, writes and branches, as source that runs plain and taped.

    program = generate(seed, n_steps=7)
    program.model(program.x0)                                  # plain
    program.model(x, tapekit.numpy, tape.timestepper)          # taped; a scalar
    print(program.source)

A program works on a copy of `x`. With `branches`, a point where `program.path(x)` differs from
the recorded one must raise `BranchError`. Without, every point replays.
"""

from dataclasses import dataclass
from itertools import count
from math import prod
from random import Random

import numpy as np

import tapekit as tk

SHAPES = [(6,), (8,), (3, 4), (4, 4), (2, 3, 2)]


def _tell(number):
    """For `path`, which must leave no guard of its own."""
    return getattr(number, "value", number)


@dataclass
class Program:
    source: str
    x0: np.ndarray

    def __post_init__(self):
        names = {"tell": _tell}
        exec(compile(self.source, "<program>", "exec"), names)
        self._function = names["model"]

    def model(self, x, np=np, steps=iter):
        return self._function(x, np, steps, [])

    def path(self, x):
        """What steered the plain run at `x`."""
        path = []
        self._function(x, np, iter, path)
        return path

    def point(self, seed, distance=0.3):
        return self.x0 + distance * np.random.default_rng(seed).standard_normal(self.x0.shape)

    def slope(self, x, direction, h=1e-6):
        """A central difference of the plain program."""
        return (self.model(x + h * direction) - self.model(x - h * direction)) / (2 * h)


def generate(seed, n_statements=12, n_steps=0, branches=True, start=None, ending=False):
    """With `n_steps`, `n_statements` more make up the body of a time loop.

    With `start`, all of `x0` is that number. With `ending`, a branch has the last word.
    """
    writer = _Writer(seed, branches, start)
    for _ in range(n_statements if not n_steps else n_statements // 2):
        writer.statement()
    if n_steps:
        writer.loop(n_statements, n_steps)
    return writer.finish(ending)


class _Writer:
    """Runs each line as it writes it, and so knows the shapes."""

    def __init__(self, seed, branches, start):
        self.random, self.branches = Random(seed), branches
        self.x0 = np.random.default_rng(seed).uniform(-1, 1, self.random.choice(SHAPES))
        self.x0 = self.x0 if start is None else np.full(self.x0.shape, start)
        self.values = {"x": self.x0.copy(), "np": np, "path": [], "step": 0, "tell": _tell}
        self.lines, self.indent, self.numbers = [], "    ", count()
        self.names, self.state, self.in_loop = [], [], False
        self.emit("total = 0.0")
        self.define("x.copy()")
        self.define(f"np.zeros({self.random.choice(SHAPES)})")
        self.define(self.random.choice(["np.cos(x).T", "np.ones_like(x)", "np.array(x)"]))

    def emit(self, line, run=True):
        self.lines.append(self.indent + line)
        if run:
            exec(line, self.values)

    def define(self, text):
        name = f"a{next(self.numbers)}"
        self.emit(f"{name} = {text}")
        self.names.append(name)

    def shape(self, text):
        return np.shape(eval(text, self.values))

    def number(self):
        return round(self.random.uniform(-0.9, 0.9), 3)

    def level(self):
        """A threshold that no constant of the program is equal to."""
        return round(self.number() / 2 + 0.000317, 6)

    def range_of(self, length, size=None):
        size = size or self.random.randint((length + 1) // 2, length)
        step = self.random.choice([1, 1, 2] if 2 * size - 1 <= length else [1])
        start = self.random.randint(0, length - (size - 1) * step - 1)
        last = start + (size - 1) * step
        if self.random.random() < 0.25:
            return f"{last}:{start - 1 if start else ''}:{-step}"
        return f"{start or ''}:{last + 1 - length or ''}" + (f":{step}" if step > 1 else "")

    def view(self, text):
        """Mostly a view. Whether a reshape is one depends on the layout."""
        shape, draw = self.shape(text), self.random.random()
        if draw < 0.6:
            entries = [self.range_of(n) for n in shape]
            if len(shape) > 1 and draw < 0.25:
                axis = self.random.randrange(len(shape))
                entries[axis] = str(self.random.randrange(-shape[axis], shape[axis]))
            elif len(shape) < 3 and draw > 0.55:
                entries.insert(self.random.randint(0, len(shape)), "None")
            return f"{text}[{', '.join(entries)}]"
        rows = self.random.choice([n for n in (1, 2, 3, 4) if prod(shape) % n == 0])
        return text + self.random.choice(
            [
                ".T",
                ".T",
                ".ravel()",
                ".reshape(-1)",
                f".reshape({rows}, -1)",
                "[...]",
                f".reshape({rows}, -1, order='F')",
                ".swapaxes(0, -1)",
            ]
        )

    def place(self):
        text = self.random.choice(self.names)
        for _ in range(self.random.choice([0, 0, 1, 1, 2])):
            text = self.view(text)
        return text

    def indices(self, length, size):
        return [self.random.randrange(-length, length) for _ in range(size)]

    def entry(self):
        name = self.random.choice(self.names)
        return f"{name}[{', '.join(str(self.indices(n, 1)[0]) for n in self.shape(name))}]"

    def operand(self, shape, near=None):
        """An array of `shape`. One that is taken from `near` is likely to overlap it."""
        name = near if near and self.random.random() < 0.5 else self.random.choice(self.names)
        own, size = self.shape(name), prod(shape)
        if len(own) == len(shape) and all(n >= m for n, m in zip(own, shape)):
            return f"{name}[{', '.join(map(self.range_of, own, shape))}]"
        if prod(own) >= size:
            return f"{name}.reshape(-1)[{self.range_of(prod(own), size)}].reshape({shape})"
        return f"{name}.ravel()[{self.indices(prod(own), size)}].reshape({shape})"

    def expression(self, shape, near=None, full=False):
        """Something that broadcasts to `shape`, or has it, and that grows no faster than a sum."""
        a, b, c = self.operand(shape, near), self.operand(shape, near), self.number()
        forms = [
            a,
            a,
            f"{c} * {a}",
            f"np.sin({a} + {c})",
            f"0.5 * ({a} - {b})",
            f"np.tanh({a}) * np.cos({b})",
            f"{a} / (1 + {b} ** 2)",
            f"np.where({a} > {self.level()}, np.sin({b}), {c} * {a})",
            f"np.maximum({a}, {self.level()})",
            f"np.roll({a}, 1, axis=-1) * np.cos({self.entry()})",
            f"np.linspace(0, {c}, {prod(shape)}).reshape({shape})",
        ]
        if self.in_loop:
            forms.append(f"np.cos(0.3 * step) * {a}")
        if not full:
            forms += [str(c), self.entry(), f"np.sin({self.operand(shape[-1:], near)})"]
        return self.random.choice(forms)

    def write(self):
        target = self.place()
        near, shape = target.split("[")[0].split(".")[0], self.shape(target)
        source = self.expression(shape, near)
        rows = self.indices(shape[0], 3)
        picked = self.expression((3, *shape[1:]), near)
        mask = f"{self.operand(shape, near)} > {self.level()}"
        fixed = [self.random.random() < 0.5 for _ in range(shape[0])]
        a, b = self.operand(shape, near), self.operand(shape, near)
        inner = self.range_of(shape[0])
        part = self.expression(self.shape(f"{target}[{inner}]"), near)
        # NumPy itself does not promise a result where such a write overlaps its source.
        apart = f"np.copy({picked})"
        return self.random.choice(
            [
                f"{target}[...] = np.copy({source})",
                f"{target}[{inner}] = {self.safe(f'{target}[{inner}]', part)}",
                f"{target}[:] = {self.safe(target, source)}",
                f"{target}[{inner}] += 0.5 * {part}",
                f"{target}[{inner}] -= {part}",
                f"{target}[...] *= np.cos({source})",
                f"{near} += 0.3 * np.sin({self.operand(self.shape(near), near)})",
                f"{near} /= 1.5 + np.sin({self.entry()})",
                f"{self.entry()} = np.sin({self.entry()})",
                f"{self.entry()} += 0.5 * {self.entry()}",
                f"{target}[{rows}] = {apart}",
                f"{target}[{rows}] += 0.5 * {picked}",
                f"np.add.at({target}, {rows}, 0.3 * {apart})",
                f"{target}[{mask}] = {self.random.choice([self.number(), self.entry()])}",
                f"{target}[np.array({fixed})] *= np.cos({self.entry()})",
                f"np.subtract({a}, {b}, out={target})",
                f"np.sin({a}, out={target})",
                f"np.multiply({a}, np.cos({b}), out={target}, where={mask})",
                f"{target}.fill({self.entry()})",
            ]
        )

    def safe(self, target, source):
        """NumPy assigns overlapping 1-D arrays of unequal strides without the copy they need."""
        to, given = (np.squeeze(eval(text, self.values)) for text in (target, source))
        is_risky = to.ndim == 1 and (self.in_loop or to.strides != given.strides)
        return f"1.0 * {source}" if is_risky else source

    def branch(self):
        self.emit(f"if {self.entry()} > {self.level()}:", run=False)
        for arm in (True, False):
            self.indent += "    "
            self.emit(f"path.append({arm})")
            self.emit(self.write())
            self.indent = self.indent[:-4]
            if arm:
                self.emit("else:", run=False)

    def selection(self):
        target = self.place()
        self.emit(f"mask = {target} > {self.level()}")
        self.emit("path.append(str(mask))")
        self.emit(f"total = total + np.sum(np.sin({target}[mask]))")
        if self.random.random() < 0.5:
            self.emit(f"{target}[mask] *= {self.number()}")

    def statement(self):
        draw = self.random.random()
        if draw < 0.15:
            self.define(self.view(self.random.choice(self.names)))
        elif draw < 0.22:
            self.define(self.expression(self.random.choice(SHAPES), full=True))
        elif draw < 0.3:
            self.emit(f"total += np.sum(np.sin({self.place()}) * np.cos({self.entry()}))")
        elif draw < 0.4 and self.branches:
            self.random.choice([self.branch, self.branch, self.selection])()
        elif draw > 0.9 and self.in_loop:
            name = self.random.choice(self.state)
            self.emit(f"{name} = 0.6 * {name} + np.sin({self.operand(self.shape(name))})")
        else:
            self.emit(self.write())

    def loop(self, n_statements, n_steps):
        self.state, self.in_loop = list(self.names), True
        self.emit(f"for step in steps(range({n_steps})):", run=False)
        self.indent += "    "
        for _ in range(n_statements):
            self.statement()
        for name in self.state:
            self.emit(f"{name}[...] = np.sin({name})")  # It keeps long runs bounded.
        self.emit(f"a0 += 0.2 * np.cos(a0) * {self.random.choice(['x', 'np.sum(x) / x.size'])}")
        self.emit(f"total = total + 0.1 * np.sum({self.place()} ** 2)")
        self.indent = self.indent[:-4]

    def last_branch(self):
        """On the recorded path it computes nothing after its test."""
        self.emit(f"rival = {self.entry()} + 0.1 * np.sum(x)")
        margin = round(self.random.uniform(0.01, 0.1), 6)
        total, rival = (float(self.values[name]) for name in ("total", "rival"))
        self.emit(f"rival = rival + {total - rival - margin!r}")
        self.emit("path.append(bool(tell(total) < tell(rival)))")
        self.emit(
            self.random.choice(
                [
                    "total = max(total, rival)",
                    "total = sorted([total, rival])[-1]",
                    "if total < rival: total = total + (rival - total) ** 2",
                    "while total < rival: total = rival + 0.5",
                ]
            )
        )

    def finish(self, ending):
        for name in self.names:
            shape = self.shape(name)
            weights = f"np.linspace(0.5, 1.5, {prod(shape)}).reshape({shape})"
            self.emit(f"total = total + np.sum({weights} * np.sin({name}))")
        if ending:
            self.last_branch()
        lines = ["def model(x, np, steps, path):", *self.lines, "    return total", ""]
        return Program("\n".join(lines), self.x0)


def third_order(f, u, v):
    """The derivative of `f.hessian(u)` along `v`, for a functional with one control."""
    (control,), (output,) = f._path.inputs, f._path.outputs
    with tk.stop_annotating():
        (found,) = f._at_point().derivative({output: np.float64(1)}, [{control: u}, {control: v}])
    return np.zeros_like(u) if found is None else found


def assert_third_order(f, point, u, v, note=""):
    """Against differences of the second."""
    ahead, behind = ((f(point + h * v), f.hessian(u))[1] for h in (1e-6, -1e-6))
    f(point)
    expected = (ahead - behind) / 2e-6
    allowed = 1e-5 * max(1, np.abs(expected).max())
    np.testing.assert_allclose(third_order(f, u, v), expected, atol=allowed, rtol=0, err_msg=note)

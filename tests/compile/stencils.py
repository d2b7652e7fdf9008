"""Random time loops on a grid: stencils, boundaries, and indices that move with the step."""

from random import Random

import numpy as np
from programs import Program

_SHAPES = [(9,), (17,), (6, 7), (5, 8), (4, 5, 6), (3, 9)]


def generate(seed, n_statements=5, n_steps=6, scale=1):
    random = Random(seed)
    shape = tuple(scale * n for n in random.choice(_SHAPES))
    rank, pick = len(shape), random.choice

    def field():
        return pick("uvw")

    def index(axis, text, rest=":"):
        return ", ".join(text if k == axis else rest for k in range(rank))

    def interior():
        return f"{field()}[{', '.join(pick([':-2', '1:-1', '1:-1', '2:']) for _ in shape)}]"

    def mixed(part):
        a, b, c = part(), part(), part()
        return pick(
            [
                f"0.3 * ({a} + {b} - {c})",
                f"{a} * {b} - 0.5 * {c}",
                f"np.where({a} > 0.0173, {b}, 0.5 * {c})",
                f"np.minimum({a}, 0.37 + {b} ** 2)",
                f"np.tanh({a}) / (1.5 + np.exp({b}) * {c} ** 2)",
            ]
        )

    def whole():
        axis = random.randrange(rank)
        a, first, last = field(), index(axis, ":1"), index(axis, "-1:")
        return pick(
            [
                a,
                "x",
                f"np.roll({a}, {pick([1, -1, 2, 'step', '-step'])}, {axis})",
                f"np.roll(np.roll({a}, 1, {axis}) * {field()}, -2, {random.randrange(rank)})",
                f"{a}[{index(axis, '::-1')}]",
                f"({a} - np.mean({field()}, {axis}, keepdims=True))",
                f"({a} * np.mean({field()}))",
                f"({a} * {field()}[{index(axis, f'step % {shape[axis]}, None')}])",
                f"np.diff(np.concatenate([{a}[{last}], {a}, {a}[{first}]], {axis}), 2, {axis})",
                f"np.concatenate([{a}[{index(axis, '2:')}], u[{index(axis, ':2')}]], {axis})",
                f"(np.roll({a}.T, 1, 0) * np.roll(np.sin({field()}.T) ** 2, 1, -1) + {a}.T).T",
                f"np.stack([{a}, {field()} ** 3], -1).sum(-1)",
                f"(1.5 + np.sin({a})) ** {pick([-1.5, 0.3, 4])}",
                f"np.where({a} > 0.1, np.sqrt(abs({a}) + 1), {field()})",
                f"np.pad({mixed_interior}, 1)",
                f"history[{pick(['step - 1', '0', 'step'])}]",
                f"({a} / (1 + np.max(abs({field()} + ramp))))",
                f"({a} + np.min({field()} + ramp, {axis}, keepdims=True))",
            ]
        )

    def statement():
        axis, a, inner = random.randrange(rank), field(), index(0, "1:-1", "1:-1")
        moving = index(axis, f"step % {shape[axis]}")
        return pick(
            [
                f"{a} = {mixed(whole)}",
                f"{a} = {mixed(whole)}",
                f"{a}[{inner}] = {mixed(interior)}",
                f"{a}[{inner}] += {mixed(interior)}",
                f"{a}[{index(axis, '0')}] = {field()}[{index(axis, pick(['1', '-1', '0']))}]",
                f"{a}[{index(axis, '-1')}] = 0.1 * step",
                f"{a}[{moving}] += 0.5 * {field()}[{index(axis, '1')}]",
                f"{a}[{index(axis, 'step % 2:-1:2')}] *= u[{index(axis, 'step % 2 + 1::2')}]",
                f"{a} = 0.2 * turned(turned({field()}.T) * {a}.T).T",
                f"{a}[{index(axis, '2:3')}] = np.roll({a}[{index(axis, '2:3')}], 1, -1)",
                f"history[step] = {mixed(whole)}",
                f"u, v, w = v, w, u + 0.1 * {whole()}",
                f"for _ in range({pick([2, 12])}): u[{inner}] = 0.6 * {mixed(interior)}",
                f"if step % {pick([2, 3])} == 0: total = total + np.sum({whole()} ** 2)",
                "total += np.sum(np.stack([u[k % 3] * v[-1] for k in range(70)]) ** 2) / 70",
                f"if step == 0: {a} = {mixed(whole)}",
            ]
        )

    body = []
    for _ in range(n_statements):
        mixed_interior = mixed(interior)
        body.append(statement())
    body += [
        "u, v, w = np.sin(u), np.sin(v), 0.9 * np.sin(w)",
        f"total += np.sum({field()}[1] ** 2)",
    ]
    lines = [
        "def model(x, np, steps, path):",
        "    def turned(a):",
        "        wide = np.concatenate([a[:1], np.tanh(a), a[-1:]])",
        "        wide[1] = 0.5 * wide[2]",
        "        return wide[2:] - wide[:-2]",
        f"    ramp = np.sin(np.arange(x.size) * 1.7).reshape({shape})",
        f"    u, v, w, total = x.copy(), np.cos(x), np.zeros({shape}), 0.0",
        f"    history = np.zeros({(n_steps, *shape)})",
        f"    for step in steps(range({n_steps})):",
        *(f"        {line}" for line in body),
        "    return total + np.sum(u * v + w) + np.sum(history ** 2)",
    ]
    return Program("\n".join(lines), np.random.default_rng(seed).uniform(-1, 1, shape))

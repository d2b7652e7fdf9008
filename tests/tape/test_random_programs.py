"""Properties of every sweep, on seeded random graphs."""

import os

import numpy as np
import pyadjoint
import pytest
from checkpoint_schedules import Revolve
from numpy.testing import assert_allclose
from own_types import Vector, make, plain
from random_programs import SIZES, Oracle, Program, split

import tapekit as tk

SEEDS = range(int(os.environ.get("TAPEKIT_SEEDS", 25)))
every_seed = pytest.mark.parametrize("seed", SEEDS)


def joined(values):
    return np.hstack([np.ravel(plain(value)) for value in values])


def assert_close(found, expected, tolerance=1e-11):
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


class Case:
    """A functional with random controls and outputs, which takes and gives single vectors."""

    def __init__(self, rng, program, values, inner=True, **options):
        count = len(program.kinds)
        candidates = count - 3 if inner else len(program.start)
        self.controls = list(map(int, rng.choice(candidates, rng.integers(1, 5), replace=False)))
        self.outputs = [count - 1, *map(int, rng.integers(count // 2, count, rng.integers(3)))]
        self.program = program
        self.f = tk.ReducedFunctional(
            [values[i] for i in self.outputs],
            [tk.Control(values[i]) for i in self.controls],
            **options,
        )

    def draw(self, rng, numbers):
        return rng.uniform(-1, 1, sum(SIZES[self.program.kinds[i]] for i in numbers))

    def parts(self, numbers, vector):
        pairs = zip(numbers, split(self.program, numbers, vector))
        return [Vector(x) if self.program.kinds[i] == "vector" else x for i, x in pairs]

    def value(self, point):
        return joined(self.f(self.parts(self.controls, point)))

    def gradient(self, weights):
        return joined(self.f.derivative(self.parts(self.outputs, weights)))

    def tangent(self, direction):
        return joined(self.f.tlm(self.parts(self.controls, direction)))

    def hessian(self, weights, direction):
        weights = self.parts(self.outputs, weights)
        return joined(self.f.hessian(self.parts(self.controls, direction), adj_input=weights))

    def jacobian(self, sparse=False):
        sizes = [SIZES[kind] for kind in self.program.kinds]
        return np.block(
            [
                [
                    part.toarray() if sparse else np.reshape(part, (sizes[o], sizes[c]))
                    for c, part in zip(self.controls, row)
                ]
                for o, row in zip(self.outputs, self.f.jacobian(sparse))
            ]
        )

    def given(self, point):
        return dict(zip(self.controls, split(self.program, self.controls, point)))

    def oracle(self, given):
        return Oracle(self.program, given, self.controls, self.outputs)


def recorded(seed, nested=True, tape_type=tk.Tape, **options):
    rng = np.random.default_rng(seed)
    program = Program(rng, foreign=seed % 4 > 0)
    with tk.push_tape(), tk.set_working_tape(tape_type()):
        values = program.record(np.random.default_rng(seed) if nested else None)
        return rng, values, Case(rng, program, values, **options)


def all_results(rng, case):
    point, weights = case.draw(rng, case.controls), case.draw(rng, case.outputs)
    direction = case.draw(rng, case.controls)
    results = [case.value(point), case.gradient(weights), case.tangent(direction)]
    return np.hstack([*results, case.hessian(weights, direction), case.jacobian().ravel()])


@every_seed
@pytest.mark.parametrize("tape_type", [tk.Tape, pyadjoint.Tape], ids=["tapekit", "pyadjoint"])
def test_every_sweep_equals_the_plain_program(seed, tape_type):
    rng, _, case = recorded(seed, tape_type=tape_type)
    point, weights = case.draw(rng, case.controls), case.draw(rng, case.outputs)
    direction = case.draw(rng, case.controls)
    oracle = case.oracle({**case.program.start, **case.given(point)})
    assert_close(case.value(point), oracle.value())
    jacobian = oracle.jacobian()
    assert_close(case.hessian(weights, direction), oracle.hessian_action(weights, direction), 1e-6)
    assert_close(case.gradient(weights), weights @ jacobian)
    assert_close(case.tangent(direction), jacobian @ direction)
    assert_close(case.jacobian(), jacobian)
    assert_close(case.jacobian(sparse=True), jacobian)


@every_seed
def test_the_sweeps_agree_with_each_other(seed):
    rng, _, case = recorded(seed + 1000)
    case.value(case.draw(rng, case.controls))
    weights, direction = case.draw(rng, case.outputs), case.draw(rng, case.controls)
    assert_close(weights @ case.tangent(direction), case.gradient(weights) @ direction)
    units = np.eye(direction.size)
    assert_close(case.jacobian().T, [case.tangent(unit) for unit in units])
    dense = np.array([case.hessian(weights, unit) for unit in units])
    assert_close(dense, dense.T)
    assert_close(case.hessian(weights, direction), dense @ direction)


@every_seed
def test_nested_equals_flat_and_a_pruned_replay_equals_a_whole_one(seed):
    results = [
        all_results(rng, case)
        for rng, _, case in [
            recorded(seed + 2000, nested=False),
            recorded(seed + 2000),
            recorded(seed + 2000, prune_replay=True),
        ]
    ]
    assert_close(results[1], results[0], 1e-14)
    assert_close(results[2], results[0], 1e-14)


@every_seed
@pytest.mark.parametrize("how", ["pruned", "whole", "block by block"])
def test_pruned_sweeps_equal_unpruned_ones(seed, how):
    rng, values, case = recorded(seed + 3000, inner=False)
    tape, program = case.f.tape, case.program
    case.outputs = case.outputs[:1]
    point, weights = case.draw(rng, case.controls), case.draw(rng, case.outputs)
    direction = case.draw(rng, case.controls)
    controls, output = case.f.controls, tk.Control(values[-1])
    between = {"inputs": controls, "outputs": output} if how == "pruned" else {}

    def sweep(name, order=1):
        if how != "block by block":
            getattr(tape, name)(**between)
        for block in tape.get_blocks()[::order] if how == "block by block" else ():
            getattr(block, name)()

    def left(name, numbers, variables):
        found = [getattr(variable, name) for variable in variables]
        zeros = [np.zeros(SIZES[program.kinds[i]]) for i in numbers]
        return joined([zero if x is None else x for x, zero in zip(found, zeros)])

    for control, (i, value) in zip(controls, case.given(point).items()):
        control.update(make(program.kinds[i], value))
    sweep("recompute")
    oracle = case.oracle({**program.start, **case.given(point)})
    assert_close(joined([output.tape_value()]), oracle.value())
    (output.adj_value,) = case.parts(case.outputs, weights)
    sweep("evaluate_adj", -1)
    assert_close(left("adj_value", case.controls, controls), weights @ oracle.jacobian())
    for control, part in zip(controls, case.parts(case.controls, direction)):
        control.tlm_value = part
    sweep("evaluate_tlm")
    assert_close(left("tlm_value", case.outputs, [output]), oracle.jacobian() @ direction)
    (output.hessian_value,) = case.parts(case.outputs, 0 * weights)
    sweep("evaluate_hessian", -1)
    expected = oracle.hessian_action(weights, direction)
    assert_close(left("hessian_value", case.controls, controls), expected, 1e-6)


@every_seed
@pytest.mark.parametrize("tape_type", [tk.Tape, pyadjoint.Tape], ids=["tapekit", "pyadjoint"])
def test_the_order_of_calls_does_not_matter(seed, tape_type):
    rng, values, first = recorded(seed + 4000, tape_type=tape_type)
    assert_any_order_of_calls_works(rng, values, first, dict(first.program.start))


@every_seed
@pytest.mark.parametrize("tape_type", [tk.Tape, pyadjoint.Tape], ids=["tapekit", "pyadjoint"])
def test_the_point_may_move_while_recording_goes_on(seed, tape_type):
    rng = np.random.default_rng(seed + 6000)
    program = Program(rng)
    leaves = dict(program.start)

    def move(values):
        if len(values) > len(leaves) and rng.random() < 0.3:
            i = int(rng.integers(len(leaves)))
            leaves[i] = program.draw(rng, i)
            f = tk.ReducedFunctional(values[-1], tk.Control(values[i]))
            result = f(make(program.kinds[i], leaves[i]))
            assert_close(plain(result), program.evaluate(leaves)[len(values) - 1])

    with tk.push_tape(), tk.set_working_tape(tape_type()):
        values = program.record(rng, move)
        first = Case(rng, program, values)
    assert_any_order_of_calls_works(rng, values, first, leaves)


@every_seed
def test_checkpointing_changes_no_result(seed):
    rng = np.random.default_rng(seed + 7000)
    program = Program(rng, steps=16)
    with tk.push_tape() as tape:
        tape.enable_checkpointing(Revolve(6, 2))
        ends = iter(rng.permutation(16) < 5)
        values = program.record(rng, lambda values: next(ends) and tape.end_timestep())
        first = Case(rng, program, values)
    assert_any_order_of_calls_works(rng, values, first, dict(program.start))


def assert_any_order_of_calls_works(rng, values, first, leaves):
    program, tape = first.program, first.f.tape
    cases = [first, *(Case(rng, program, values, tape=tape, prune_replay=p) for p in (True, False))]
    last_given, own = {}, [{} for _ in cases]
    for _ in range(25):
        which, action = rng.integers(len(cases)), rng.integers(7)
        case = cases[which]
        vector, weights = case.draw(rng, case.controls), case.draw(rng, case.outputs)
        if action == 0:
            value = case.value(vector)
            for i, x in case.given(vector).items():
                for known in [leaves] if i in leaves else [last_given, own[which]]:
                    known[i] = x
        elif action == 1:
            i = int(rng.integers(len(leaves)))
            leaves[i] = program.draw(rng, i)
            tk.Control(values[i]).update(make(program.kinds[i], leaves[i]))
        inner = {i: x for i, x in last_given.items() if i in case.controls}
        oracle = case.oracle({**leaves, **inner, **own[which]})
        if action == 0:
            assert_close(value, oracle.value())
        elif action == 2:
            assert_close(case.gradient(weights), weights @ oracle.jacobian())
        elif action == 3:
            assert_close(case.tangent(vector), oracle.jacobian() @ vector)
        elif action == 4:
            expected = oracle.hessian_action(weights, vector)
            assert_close(case.hessian(weights, vector), expected, 1e-6)
        elif action == 5:
            assert_close(case.jacobian(sparse=rng.random() < 0.5), oracle.jacobian())
        elif action == 6 and rng.random() < 0.3 and isinstance(tape, tk.Tape):
            case.f.optimize_tape()


@every_seed
@pytest.mark.parametrize("tape_type", [tk.Tape, pyadjoint.Tape], ids=["tapekit", "pyadjoint"])
def test_pyadjoints_functional_gives_the_same(seed, tape_type):
    rng = np.random.default_rng(seed + 5000)
    # On its own tape, pyadjoint goes wrong where a block shares or reuses its buffers.
    program = Program(rng, foreign=tape_type is tk.Tape)
    output = max(i for i, kind in enumerate(program.kinds) if kind in ("scalar", "float"))
    with tk.push_tape(), tk.set_working_tape(tape_type()) as tape:
        values = program.record(rng)
    numbers = list(program.start)
    if tape_type is tk.Tape:
        numbers.append(int(rng.integers(len(numbers), len(values))))
    f = pyadjoint.ReducedFunctional(
        values[output], [tk.Control(values[i]) for i in numbers], tape=tape
    )
    point, direction = ({i: program.draw(rng, i) for i in numbers} for _ in range(2))
    oracle = Oracle(program, point, numbers, [output])
    typed = [[make(program.kinds[i], x) for i, x in each.items()] for each in (point, direction)]
    assert_close(joined([f(typed[0])]), oracle.value())
    assert_close(joined(f.derivative()), oracle.jacobian()[0])
    expected = oracle.hessian_action(np.ones(1), joined(direction.values()))
    assert_close(joined(f.hessian(typed[1])), expected, 1e-6)

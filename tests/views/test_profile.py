import time

import numpy as np
import pyadjoint
import pytest
from models import Cube, cube, functional, minimal_surface
from tensorboard.compat.proto import config_pb2
from test_pictures import events

import tapekit as tk

PAUSE = 0.02
SWEEPS = ["replay", "adjoint", "tangent", "hessian"]


class SlowAdjoint(Cube):
    def evaluate_adj_component(self, *arguments):
        time.sleep(PAUSE)
        return super().evaluate_adj_component(*arguments)


def record(memory=None):
    with tk.push_tape() as tape:
        if memory:
            tape.enable_checkpointing(memory=memory)
        u = x = tk.array(np.full(1000, 0.5))
        for _ in tape.timestepper(range(3)):
            with tape.name_scope("slow"):
                u = cube(u, SlowAdjoint)
            with tape.name_scope("quick"):
                u = np.exp(-u)
        J = np.sum(u)
    return tk.ReducedFunctional(J, tk.Control(x))


@pytest.mark.parametrize("memory", [None, "1 MB"])
def test_time_goes_to_the_scope_and_the_sweep_that_spent_it(memory, capsys):
    f = record(memory)
    f(np.full(1000, 0.7))
    gradient, profile = f.derivative(), f.profile()
    rows = {row.name: row for row in profile.rows}
    assert list(rows["slow"].seconds) == SWEEPS and all(rows["quick"].seconds.values())
    assert rows["functional"].seconds["adjoint"] >= rows["slow"].seconds["adjoint"] >= 3 * PAUSE
    assert rows["slow"].seconds == rows["SlowAdjoint"].seconds
    assert capsys.readouterr().out == f"{profile}\n" and "share of time" in str(profile)
    np.testing.assert_array_equal(f.derivative(), gradient)


def test_memory_is_that_of_the_values_and_derivatives_kept():
    f = functional(lambda x: np.sum(np.exp(-x)), np.zeros(1000))
    rows = {row.name: (row.kept, row.kept_for_hessian) for row in f.profile(depth=1).rows}
    assert rows["exp"] == (8000, 8000) and rows["negative"] == (0, 8000)
    assert rows["functional"] == (16008, 16000)


def test_each_sweep_is_a_tag_with_the_times_of_the_table(tmp_path):
    f = record()
    whole = f.profile(tmp_path).rows[0]
    tagged = [e.tagged_run_metadata for e in events(tmp_path) if e.tagged_run_metadata.tag]
    assert [each.tag for each in tagged] == SWEEPS
    for each in tagged:
        devices = config_pb2.RunMetadata.FromString(each.run_metadata).step_stats.dev_stats
        nodes = [node for device in devices for node in device.node_stats]
        assert len(nodes) == len(f.tape.get_blocks()) + 2
        micros = sum(node.all_end_rel_micros for node in nodes)
        assert micros == pytest.approx(1e6 * whole.seconds[each.tag], abs=1)
        extra = whole.kept_for_hessian * (each.tag == "hessian")
        assert sum(node.memory[0].total_bytes for node in nodes) == whole.kept + extra


def test_a_sweep_that_a_block_lacks_is_left_out():
    class FirstOrder(Cube):
        evaluate_hessian_component = pyadjoint.Block.evaluate_hessian_component

    profile = functional(lambda x: cube(x, FirstOrder), 2.0).profile()
    assert list(profile.rows[0].seconds) == SWEEPS[:3]
    assert "No hessian sweep: FirstOrder does not implement" in str(profile)


def test_a_nonlinear_solve_is_profiled():
    rows = {row.name: row for row in minimal_surface().profile(depth=1).rows}
    assert rows["newton"].seconds["replay"] > 0 and rows["solution"].seconds["adjoint"] > 0


def test_a_compiled_functional_is_profiled_and_checked_by_block():
    f = functional(lambda x: np.sum(np.exp(-x)), np.zeros(10)).compile()
    f(np.ones(10))
    profile = f.profile()
    assert all(profile.rows[0].seconds.values()) and "without compile()" in str(profile)
    assert f.check() == []
    np.testing.assert_allclose(f.derivative(), -np.exp(-1))

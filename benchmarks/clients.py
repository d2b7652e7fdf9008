"""A client's models on tapekit's tape against pyadjoint's. `make bench-clients` runs it."""

import sys
from functools import partial
from importlib import import_module

import pyadjoint
from comparisons import functional, record

import tapekit as tk
from benchmarks.harness import Row, median_pair, milliseconds, print_rows


def replay_and_gradient(build, library, **options):
    model = record(build, library.Tape())
    f = functional(model, library, **options)

    def work():
        with pyadjoint.set_working_tape(model.tape):
            return f(model.point), f.derivative()

    return work


def rows(client):
    models = import_module(f"{client}_models")
    pyadjoint.pause_annotation()
    for name, build, options, at_most in [
        ("Poisson on 64 × 64", partial(models.linear, n=64), {}, 1.05),
        ("20 heat steps on 32 × 32", partial(models.heat, n=32, count=20), {}, 1.05),
        ("one of two solves", partial(models.two_solves, n=64), {"prune_replay": True}, None),
    ]:
        works = replay_and_gradient(build, tk, **options), replay_and_gradient(build, pyadjoint)
        ours, theirs = median_pair(*works, repeats=51)
        work = f"{client}, {name}: replay and gradient"
        detail = milliseconds(tapekit=ours, pyadjoint=theirs)
        yield Row(work, ours / theirs, "× pyadjoint", at_most, detail=detail)


if __name__ == "__main__":
    print_rows(rows(sys.argv[1]))

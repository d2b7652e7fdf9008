"""A client's models on tapekit's tape against pyadjoint's. `make bench-clients` runs it."""

import sys
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pyadjoint
from comparisons import functional, record

import tapekit as tk
from benchmarks.client_speed import works
from benchmarks.harness import Row, median_pair, milliseconds, print_rows, seconds
from tapekit.sweeps.clients.guard import ClientGuard


def guard_rows(client, build, repeats=5):
    """Each turn records afresh, since the guard runs once. The first turn compiles the forms."""
    turns = []
    for _ in range(repeats + 1):
        models = record(build), record(build)
        guarded, bare = map(functional, models)
        with patch.object(ClientGuard, "check"):
            without = seconds(bare.derivative)
        turns.append((seconds(guarded.derivative), without))
    ours, without = sorted(turns[1:], key=lambda turn: turn[0] / turn[1])[repeats // 2]
    work, detail = f"{client}, 100 heat steps on 32 × 32", milliseconds(guard=ours, none=without)
    yield Row(f"{work}: first gradient", ours / without, "× unguarded", 1.25, detail=detail)
    recordings = (lambda tape=tape: record(build, tape()) for tape in (tk.Tape, pyadjoint.Tape))
    ours, theirs = median_pair(*recordings, repeats=repeats)
    detail = milliseconds(tapekit=ours, pyadjoint=theirs)
    yield Row(f"{work}: recording", ours / theirs, "× pyadjoint", detail=detail)


def rows(client):
    models = import_module(f"{client}_models")
    pyadjoint.pause_annotation()
    for name, build, options, at_most in [
        ("Poisson on 64 × 64", partial(models.linear, n=64), {}, 1.05),
        ("20 heat steps on 32 × 32", partial(models.heat, n=32, count=20), {}, 1.05),
        ("one of two solves", partial(models.two_solves, n=64), {"prune_replay": True}, None),
    ]:
        pair = works(build, tk, **options)[0], works(build, pyadjoint)[0]
        ours, theirs = median_pair(*pair, repeats=21)
        work = f"{client}, {name}: replay and gradient"
        detail = milliseconds(tapekit=ours, pyadjoint=theirs)
        yield Row(work, ours / theirs, "× pyadjoint", at_most, detail=detail)
    yield from guard_rows(client, partial(models.heat, n=32, count=100))


if __name__ == "__main__":
    print_rows(rows(sys.argv[1]))

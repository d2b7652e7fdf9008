"""What kept forms and factors save a client's solves. `make bench-clients` runs it."""

import sys
from functools import partial
from importlib import import_module
from itertools import cycle

import pyadjoint
from comparisons import functional, record

import tapekit as tk
from benchmarks.harness import Row, median_pair, milliseconds, print_rows


def works(build, library, **options):
    """Each replay is at another point than the last, so that it has to factorise."""
    model = record(build, library.Tape())
    f, points = functional(model, library, **options), cycle([model.point, model.controls])

    def gradient():
        with pyadjoint.set_working_tape(model.tape):
            return f(next(points)), f.derivative()

    def action():
        with pyadjoint.set_working_tape(model.tape):
            return f.hessian(model.direction)

    return gradient, action


def rows(client):
    models = import_module(f"{client}_models")
    pyadjoint.pause_annotation()
    for name, build in [
        ("Poisson on 128 × 128", partial(models.linear, n=128)),
        ("nonlinear diffusion on 128 × 128", partial(models.nonlinear, n=128)),
    ]:
        pairs = zip(works(build, tk), works(build, pyadjoint))
        targets = ("replay and gradient", 1 / 1.5), ("a further Hessian action", 1 / 5)
        for pair, (work, at_most) in zip(pairs, targets):
            ours, theirs = median_pair(*pair, repeats=8)
            detail = milliseconds(tapekit=ours, pyadjoint=theirs)
            title = f"{client}, {name}: {work}"
            yield Row(title, ours / theirs, "× pyadjoint", at_most, detail=detail)


if __name__ == "__main__":
    print_rows(rows(sys.argv[1]))

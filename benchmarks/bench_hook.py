"""What the import hook adds to a recording, and to a run with nothing taped."""

from functools import partial
from importlib import import_module
from pathlib import Path

import tapekit as tk
from benchmarks.harness import Row, median_pair, milliseconds, print_rows

MODELS = "benchmarks.unedited_models"


def recorded(model):
    with tk.push_tape():
        return model(tk.array(0.1))


def rows():
    with tk.install_import_hook(MODELS):
        hooked = vars(import_module(MODELS))
    source, plain, edited = Path(hooked["__file__"]).read_text(), {}, {}
    exec(source, plain)
    exec(source.replace("import numpy", "import tapekit.numpy"), edited)
    for name in ("wave", "reaction", "pendulum"):
        ours, theirs = median_pair(*(partial(recorded, m[name]) for m in (hooked, edited)), 11)
        work, detail = f"Import hook: recording `{name}`", milliseconds(hook=ours, edited=theirs)
        yield Row(work, ours / theirs, "× with the import line changed", 1.1, detail=detail)
    for name in ("wave", "reaction"):
        ours, theirs = median_pair(*(partial(m[name], 0.1) for m in (hooked, plain)), 11)
        work = f"Import hook: `{name}` on 256² with nothing taped"
        detail = milliseconds(hook=ours, NumPy=theirs)
        yield Row(work, ours / theirs, "× NumPy", at_most=1.3, detail=detail)


if __name__ == "__main__":
    print_rows(rows())

"""The list in docs/functions.md, from the registry. Run this file to write it into the page."""

import textwrap
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import numpy as np

from tapekit.arrays import methods
from tapekit.arrays.registry import FUNCTIONS
from tapekit.ops.rules import RULES

PAGE = Path(__file__).parent.parent / "docs" / "functions.md"
MARK = "<!-- Generated from the registry: python tests/function_list.py -->\n"
SCIPY = "linalg", "fft", "fftpack", "integrate", "ndimage", "signal", "special"
SCIPY += "spatial", "spatial.distance"
MODULES = [
    "numpy",
    "numpy.lib.scimath",
    "numpy.lib.stride_tricks",
    "numpy.linalg",
    "numpy.fft",
    *(f"scipy.{name}" for name in SCIPY),
]
WAYS_OFF = {"item", "to_numpy", "tobytes", "tolist"}
"""Methods that take values off the tape."""


def groups():
    """Each function under the name that a user writes. One with two names is listed once."""
    for module in MODULES:
        if module.startswith("scipy"):
            import_module(f"tapekit.{module}")
    left, found = {id(f): f for f in (*FUNCTIONS, *RULES)}, defaultdict(list)
    for module in map(import_module, MODULES):
        named = [(name, value) for name, value in vars(module).items() if not name.startswith("_")]
        for name, function in sorted(named, key=lambda p: getattr(p[1], "__name__", "") != p[0]):
            if left.pop(id(function), None) is not None:
                is_ufunc = module is np and isinstance(function, np.ufunc)
                found["numpy, ufuncs" if is_ufunc else module.__name__].append(name)
    for function in left.values():
        if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
            found["Methods of ufuncs"].append(f"{owner.__name__}.{function.__name__}")
        else:
            assert function.__name__ == "clip", f"{function} is in none of {MODULES}"
    found["Methods and attributes of Array"] = {*methods.METHODS, *methods.ATTRIBUTES} - WAYS_OFF
    return found


def listing():
    found = groups()
    count = sum(len(names) for title, names in found.items() if not title.startswith("Methods"))
    sections = [f"There are {count} functions, not counting methods."]
    for title in sorted(found, key=lambda title: (title.startswith("Methods"), title)):
        names = ", ".join(f"`{name}`" for name in sorted(found[title]))
        sections += [f"### {title}", textwrap.fill(names, 100)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + listing())

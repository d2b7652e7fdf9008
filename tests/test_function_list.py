from contextlib import suppress
from inspect import signature

import numpy as np
from function_list import MARK, PAGE, groups, listing

from tapekit.arrays.registry import FUNCTIONS


def test_the_page_lists_the_registry():
    listed = PAGE.read_text().partition(MARK)[2]
    assert listed == listing(), "Run: python tests/function_list.py"


def test_there_are_at_least_170_functions():
    assert sum(len(names) for title, names in groups().items() if title[0].islower()) >= 170


def test_taped_versions_take_the_names_and_defaults_of_the_libraries():
    groups()  # It loads the modules of `tapekit.scipy`.
    differences = []
    for own, taped in FUNCTIONS.items():
        with suppress(ValueError):  # A compiled function may have no signature.
            theirs = signature(own).parameters
            if isinstance(own, np.ufunc) or any(p.kind is p.VAR_KEYWORD for p in theirs.values()):
                continue
            for name, ours in signature(taped).parameters.items():
                if ours.default is ours.empty:
                    continue
                default = theirs[name].default if name in theirs else "missing"
                if default is not np._NoValue and default != ours.default:
                    differences.append((own.__name__, name, default, ours.default))
    assert differences == []

"""With only their imports changed, the examples in the docstrings give the libraries' results."""

import ast
import doctest
import re

import numpy as np
import pytest
import scipy.sparse
from test_library_examples import FLOORS, confined  # noqa: F401

import tapekit as tk
import tapekit.numpy
from examples import IMPORTED, NOT_RUN, docstrings
from tapekit.hook.rewriting import redirected, rewritten


class Changed(ast.NodeTransformer):
    """Changes the import lines, as a user would."""

    def visit_Import(self, node):
        for alias in node.names:
            if alias.asname is not None or "." not in alias.name:
                alias.name, alias.asname = redirected(alias.name), alias.asname or alias.name
        return node

    def visit_ImportFrom(self, node):
        node.module = redirected(node.module)
        return node


# A fit with a redundant parameter, whose covariance is all rounding error.
ILL_POSED = "curve_fit(func2"
# What memory held before, and which object owns it, are no results. FITPACK's `insert` pads its
# coefficients with the first.
OF_MEMORY = re.compile(r"empty|\bndarray\(|\binsert\(\d+, tck|\.base")
WAYS = {
    "imports": lambda source: Changed().visit(ast.parse(source)),
    "hook": lambda source: rewritten(source.encode(), "example"),
}


def statement(example):
    """Its source, with the value of an expression as `shown`. None for what must not run."""
    if re.search(r"\bid\(", example.source):  # An address differs from run to run.
        return None
    tree = ast.parse(example.source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
            if not all(name.partition(".")[0] in IMPORTED for name in names):
                return None
        if "plot" in getattr(node, "attr", "") + getattr(node, "id", ""):
            return None
    is_shown = len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr)
    source = ast.unparse(tree)
    return f"shown = {source}" if is_shown else source


def numbers(value):
    """A copy of the numbers in a value, or None for any other kind of object."""
    if scipy.sparse.issparse(value):
        return value.toarray() if np.prod(value.shape, dtype=float) < 1e6 else None
    if type(value) in (list, tuple) and len(value) < 10:
        return [numbers(part) for part in value]
    if isinstance(value, np.ndarray | np.generic | int | float | complex | tk.Array):
        array = np.array(value) if np.size(value) < 1e6 else None
        return array if array is not None and array.dtype.kind in "biufc" else None
    return None


def is_same(a, b):
    if type(a) is list:
        return type(b) is list and len(a) == len(b) and all(map(is_same, a, b))
    if a is None or type(b) is not np.ndarray:
        return a is None
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    scale = np.abs(a[np.isfinite(a)] + 0.0).max(initial=0)
    return np.allclose(a, b, rtol=1e-7, atol=1e-9 * scale + 1e-13, equal_nan=True)


def run(sources, library, change=ast.parse):
    """For each statement, the numbers in the variables that it names, or its error."""
    np.random.seed(0)
    names, outcomes = {"np": library}, []
    for source in sources:
        try:
            exec(compile(change(source), "example", "exec"), names)
        except Exception as error:
            outcomes.append(error)
        else:
            named = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
            outcomes.append([numbers(names.get(name)) for name in sorted(named)])
    return outcomes


def differences(docstring):
    """How many statements were compared, and the first that differs in each way of running."""
    try:
        examples = doctest.DocTestParser().get_examples(docstring)
        sources = list(filter(None, map(statement, examples)))
    except (ValueError, SyntaxError):
        return 0, []
    text = "".join(sources)
    if NOT_RUN.search(text) or OF_MEMORY.search(text):
        return 0, []
    expected, found = run(sources, np), []
    for way, change in WAYS.items():
        for i, (own, ours) in enumerate(zip(expected, run(sources, tapekit.numpy, change))):
            if isinstance(own, Exception) or is_same(own, ours):
                continue
            if ILL_POSED not in sources[i]:
                found.append(f"{way}: {sources[i]}: {ours if type(ours) is not list else ''!r}")
            break
    return sum(type(each) is list for each in expected), found


@pytest.mark.parametrize("module", FLOORS)
def test_examples(module, capsys):
    count, failures = 0, []
    for source, docstring in docstrings(module).items():
        compared, found = differences(docstring)
        count += compared
        failures += [f"{source}: {text}" for text in found]
    capsys.readouterr()
    assert not failures, "\n".join(failures)
    assert count >= FLOORS[module][0]

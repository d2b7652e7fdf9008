"""Runs the examples in the docstrings of an installed library, and collects the calls they make."""

import ast
import copy
import doctest
import inspect
import re
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

# Examples that reach outside the process, change a library's state, or measure or take time.
NOT_RUN = re.compile(
    r"datasets|DataSource|urllib|requests|socket|tempfile|Temporary|memmap|ctypes|subprocess"
    r"|\b(open|input|help|info|exit|test|show_\w+|save\w*|load\w*|dump|tofile|fromfile)\("
    r"|genfromtxt|fromregex|\b(os|sys|pathlib|shutil)\b|Pool|workers|timeit|perf_counter"
    r"|seterr|set_?printoptions|setbufsize|set_\w*backend|register_backend|as_strided"
    r"|set_default_printstyle|multiscale_graphcorr"
)
# Only the names that are imported from these exist, so no statement can draw.
IMPORTED = "numpy", "scipy", "math", "cmath", "functools", "itertools", "operator"
LARGEST = 20_000


class Call(NamedTuple):
    """`owner` is None for a function. For a method it is an array, a matrix, or the `Call` that
    made the object, and `function` is the method's name."""

    owner: Any
    function: Any
    args: tuple
    kwargs: dict
    text: str

    @property
    def name(self):
        return self.function if self.owner is not None else getattr(self.function, "__name__", "")


def docstrings(module_name):
    module = import_module(module_name)
    found = {module.__doc__: module_name}
    for name in getattr(module, "__all__", ()):
        member = getattr(module, name)
        methods = inspect.getmembers(member) if inspect.isclass(member) else []
        for label, each in [("", member), *methods]:
            if not (label.startswith("_") or inspect.ismodule(each) or type(each) is np.ndarray):
                found.setdefault(each.__doc__, f"{module_name}.{name}.{label}".rstrip("."))
    return {name: text for text, name in found.items() if isinstance(text, str) and ">>>" in text}


def calls_in(docstring):
    try:
        sources = [example.source for example in doctest.DocTestParser().get_examples(docstring)]
    except ValueError:
        return []
    if NOT_RUN.search("".join(sources)):
        return []
    watcher = Watcher()
    names = {"np": np, "watched": watcher}
    np.random.seed(0)
    for source in sources:
        with suppress(Exception):  # Some show an error, and some need what was not imported.
            exec(compile(Watching().visit(ast.parse(source)), "example", "exec"), names)
    return watcher.calls


class Watching(ast.NodeTransformer):
    """Turns `f(x)` into `watched("f(x)", f, x)`."""

    def visit_Call(self, node):
        text = ast.Constant(ast.unparse(node))
        self.generic_visit(node)
        call = ast.Call(
            ast.Name("watched", ast.Load()), [text, node.func, *node.args], node.keywords
        )
        return ast.fix_missing_locations(ast.copy_location(call, node))

    def visit_Lambda(self, node):
        return node  # What a library calls back is no call of the example's.

    visit_FunctionDef = visit_Lambda

    def visit_Import(self, node):
        modules = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
        if not all(module.partition(".")[0] in IMPORTED for module in modules):
            raise ImportError(modules)
        return node

    visit_ImportFrom = visit_Import


class Watcher:
    def __init__(self):
        self.calls, self.makers, self.seen = [], {}, set()

    def __call__(self, text, function, /, *args, **kwargs):
        if "plot" in getattr(function, "__name__", ""):
            raise RuntimeError("It would draw.")
        if function is np.random.default_rng:
            return function(0)
        call = None if text in self.seen else self.noted(text, function, args, kwargs)
        result = function(*args, **kwargs)
        if call is not None:
            self.calls.append(call)
            self.seen.add(text)  # Once is enough for a line in a loop.
            if type(result).__module__.startswith(("scipy", "numpy.polynomial")):
                self.makers[id(result)] = call, result
        return result

    def noted(self, text, function, args, kwargs):
        owner = getattr(function, "__self__", None)
        if type(owner) is np.ndarray or scipy.sparse.issparse(owner):
            owner, function = owner.copy(), function.__name__
        elif id(owner) in self.makers:
            owner, function = self.makers[id(owner)][0], function.__name__
        elif id(function) in self.makers:
            owner, function = self.makers[id(function)][0], "__call__"
        elif is_of_a_library(function):
            owner = None
        else:
            return None
        if any(np.size(x) > LARGEST for x in (owner, *args) if isinstance(x, np.ndarray)):
            return None
        with suppress(Exception):
            return Call(owner, function, *copy.deepcopy((args, kwargs)), text)
        return None


def is_of_a_library(function):
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ufunc):
        return True
    module = getattr(function, "__module__", None) or ""
    is_bound = owner is not None and not inspect.ismodule(owner)
    is_repeatable = not module.startswith(("numpy.random", "numpy.testing"))
    return module.startswith(("numpy", "scipy")) and is_repeatable and not is_bound

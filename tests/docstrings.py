"""Finds the public names, and what is wrong with their docstrings.

As a script, it checks the modules that it is given.
"""

import ast
import doctest
import inspect
import re
import sys
from importlib import import_module
from pathlib import Path

import pyadjoint

import tapekit as tk

PACKAGE = Path(tk.__file__).parent


def is_own(thing):
    return str(getattr(thing, "__module__", "")).startswith("tapekit")


def public(module_name):
    """A module's own public names."""
    module = import_module(module_name)
    names = module.__all__
    return {f"{module_name}.{n}": thing for n in names if is_own(thing := getattr(module, n))}


def methods(kind):
    """Those that tapekit adds, or gives a meaning of its own. The others keep pyadjoint's text."""
    base = getattr(pyadjoint, kind.__name__)
    return {
        f"{kind.__name__}.{name}": method
        for name, method in inspect.getmembers(kind, callable)
        if is_own(method) and (name == "__call__" or not name.startswith("_"))
        if method.__doc__ or not hasattr(base, name)
    }


def parameters(thing):
    if getattr(thing, "_is_protocol", False):
        return []
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return ["args"]
    return [name for name in inspect.signature(thing).parameters if name != "self"]


def missing(thing):
    """Which of the arguments, the result and an example its own docstring lacks."""
    text = inspect.cleandoc(thing.__doc__ or "")
    section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    ([\w*, ]+): \S", section, re.MULTILINE)
    described = re.findall(r"\w+", " ".join(entries))
    lacks = [f"argument {name}" for name in parameters(thing) if name not in described]
    # The result of a class is an instance, which its first line describes.
    if not (inspect.isclass(thing) or re.search(r"\n(Returns|Yields):\n +\S", text)):
        lacks.append("result")
    return lacks if doctest.DocTestParser().get_examples(text) else [*lacks, "example"]


def examples():
    """Each docstring that has an example, after its room and name. Nothing is imported."""
    for path in sorted(PACKAGE.rglob("*.py")):
        source, room = path.read_text(), path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(source)) if ">>>" in source else ():
            has_text = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            if has_text and ">>>" in (text := ast.get_docstring(node) or ""):
                yield room, f"{path.stem}.{getattr(node, 'name', '')}", text


def failures(thing):
    """The report of an object's or a text's example, run by itself. Empty if it passes."""
    text = thing if isinstance(thing, str) else thing.__doc__ or ""
    names, report = {"__name__": "__main__"}, []
    test = doctest.DocTestParser().get_doctest(text, names, "", None, 0)
    doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    return "".join(report)


if __name__ == "__main__":
    for module_name in sys.argv[1:]:
        for name, thing in public(module_name).items():
            print(name, missing(thing) or failures(thing) or "passed")

"""The checker's cases. Each module here lists its own as `CASES`."""

from importlib import import_module
from pkgutil import iter_modules


def all_cases():
    modules = [import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)]
    return [case for module in modules for case in module.CASES]

"""Every operation passes the checker, and none can stay away from it."""

from functools import wraps
from importlib import import_module
from inspect import isabstract
from pathlib import Path

import pytest
from cases import all_cases
from checker import check, record
from function_list import WAYS_OFF

import tapekit
from tapekit.arrays import methods
from tapekit.arrays.callers import public_name
from tapekit.arrays.registry import FUNCTIONS
from tapekit.ir.op import Op
from tapekit.ops.arithmetic import Derived
from tapekit.ops.discrete import Failure
from tapekit.ops.rules import RULES
from tapekit.tape.working import recorder_of

CASES = all_cases()

# No recording holds their operations: they stand in for others during a sweep.
STAND_INS = "tapekit.sweeps", "tapekit.backends", "tapekit.ad", "tapekit.ir", "tapekit.compile"


@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_case(case):
    check(case)


def import_all_operations():
    package = Path(tapekit.__file__).parent
    for room in ("ops", "arrays", "scipy", "nonlinear", "fem"):
        for path in sorted([*package.glob(f"{room}.py"), *package.glob(f"{room}/**/*.py")]):
            parts = path.relative_to(package.parent).with_suffix("").parts
            import_module(".".join(parts).removesuffix(".__init__"))


def watch(patch, table, called):
    """Note the entries of `table` that a case calls itself, and not through another entry."""
    running = []

    def watched(key, function):
        @wraps(function)
        def call(*args, **kwargs):
            if not running:
                called.add(key)
            running.append(key)
            try:
                return function(*args, **kwargs)
            finally:
                running.pop()

        return call

    for key, function in list(table.items()):
        patch.setitem(table, key, watched(key, function))


def operations_of(graph):
    for op in filter(None, graph.ops):
        yield op.op if isinstance(op, Failure) else op
        yield op
        if op.inner is not None:
            yield from operations_of(op.inner)


def descendants(cls):
    return {found for child in cls.__subclasses__() for found in (child, *descendants(child))}


def unchecked(cases):
    import_all_operations()
    called, ops = set(), []
    with pytest.MonkeyPatch.context() as patch:
        for table in (FUNCTIONS, methods.METHODS, methods.ATTRIBUTES):
            watch(patch, table, called)
        for case in cases:
            ops += operations_of(recorder_of(record(case), final=True).store.graph)
    rules = {getattr(op, "rule", None) for op in ops}
    seen = {cls for op in ops for cls in type(op).__mro__}
    return {
        *(public_name(function) for function in FUNCTIONS.keys() - called),
        *(f"Array.{name}" for name in {*methods.METHODS, *methods.ATTRIBUTES} - called - WAYS_OFF),
        *(f"rule {rule.name}" for rule in RULES.values() if rule not in rules),
        *(
            f"{cls.__module__}.{cls.__name__}"
            for cls in descendants(Op) - seen
            if cls.__module__.startswith("tapekit.") and not cls.__module__.startswith(STAND_INS)
            if not isabstract(cls) and not issubclass(cls, Derived) and cls.__name__[0] != "_"
        ),
    }


def test_nothing_skips_the_checker():
    assert not (missing := unchecked(CASES)), f"Add to tests/cases/: {sorted(missing)}"


def test_what_has_no_case_is_found():
    assert {"np.roll", "Array.sum", "rule sin", "tapekit.ops.moves.Roll"} <= unchecked([])

"""Rewrites a module's imports and calls. Every node keeps its place in the true source."""

from __future__ import annotations

import ast
from typing import Any

REDIRECTED = "numpy", "scipy", "skfem"
_CALLS = "__tapekit__"
_ANNOTATIONS = "annotation", "returns"
_TESTS = {
    **dict.fromkeys(("Eq", "Is"), ("is_type", False)),
    **dict.fromkeys(("NotEq", "IsNot"), ("is_type", True)),
    "In": ("is_type_in", False),
    "NotIn": ("is_type_in", True),
}


def redirected(module: str) -> str:
    """The module to import in place of `module`. A library's private ones are its own."""
    parts = module.split(".")
    is_ours = parts[0] in REDIRECTED and not any(part.startswith("_") for part in parts)
    return f"tapekit.{module}" if is_ours else module


def rewritten(source: bytes, path: str) -> ast.Module:
    module: ast.Module = _Rewriter(b"tapekit" in source).visit(ast.parse(source, path))
    start = int(ast.get_docstring(module, clean=False) is not None)
    while start < len(module.body) and getattr(module.body[start], "module", "") == "__future__":
        start += 1
    module.body.insert(start, ast.ImportFrom("tapekit.hook", [ast.alias("runtime", _CALLS)], 0))
    return ast.fix_missing_locations(module)


def _name(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(_CALLS, ast.Load()), name, ast.Load())


def _call(name: str, arguments: list[ast.expr], place: ast.expr) -> ast.Call:
    """A call of a function of `runtime`. Its position is one column after `place`, so that
    `callers.callee` still finds the name of the program's own function."""
    call = ast.Call(_name(name), arguments, [])
    call.lineno = call.end_lineno = place.lineno
    call.col_offset = call.end_col_offset = place.col_offset + 1
    return call


def _is_type_call(node: ast.expr) -> bool:
    return (
        isinstance(node, ast.Call)
        and getattr(node.func, "id", None) == "type"
        and len(node.args) == 1
    )


def _wrap(parent: Any, field: Any, name: str) -> None:
    """Pass a field of a node, or an item of a list of nodes, through a function of `runtime`."""
    holder: Any = parent if isinstance(parent, list) else vars(parent)
    if not isinstance(node := holder[field], ast.Starred):
        holder[field] = _call(name, [node], node)


def _keep(parent: Any, field: Any) -> None:
    """Wrap an assigned value in `kept`, or the items of one that is a tuple, a list or a dict."""
    node = parent[field] if isinstance(parent, list) else getattr(parent, field)
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call | ast.Subscript):
        if not isinstance(getattr(node, "operand", None), ast.Constant):  # As in tables of numbers.
            _wrap(parent, field, "kept")
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict):
        items = node.values if isinstance(node, ast.Dict) else node.elts
        for position in range(len(items)):
            _keep(items, position)
    elif isinstance(node, ast.ListComp):
        _keep(node, "elt")


def _printed(node: ast.Call) -> list[tuple[Any, Any]]:
    """The places of the values in a call such as `float(f"{x:.6g}")`."""
    match node:
        case ast.Call(ast.Name("float"), [ast.JoinedStr(parts)]):
            return [(part, "value") for part in parts if isinstance(part, ast.FormattedValue)]
        case ast.Call(ast.Name("float"), [ast.BinOp(ast.Constant(str()), ast.Mod()) as text]):
            return [(text, "right")]
        case ast.Call(ast.Name("float"), [ast.Call(function, [_, *_] as arguments)]):
            name = getattr(function, "id", None) or getattr(function, "attr", None)
            return [(arguments, 0)] if name in ("format", "repr", "str") else []
    return []


class _Rewriter(ast.NodeTransformer):
    def __init__(self, knows_tapekit: bool) -> None:
        self.knows_tapekit = knows_tapekit
        """If so, `x.value` means tapekit's. In any other module it is meant for another type."""
        self.is_trying = False

    def visit_Try(self, node: ast.Try) -> ast.AST:
        was_trying, self.is_trying = self.is_trying, not self.knows_tapekit
        self.generic_visit(node)
        self.is_trying = was_trying
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if self.is_trying and node.attr == "value" and isinstance(node.ctx, ast.Load):
            node.value = _call("tried", [node.value], node)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module is not None and not node.level:
            node.module = redirected(node.module)
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            ours, package = redirected(alias.name), alias.name.partition(".")[0]
            if package not in REDIRECTED:
                statements.append(ast.Import([alias]))
            elif alias.asname is not None:
                statements.append(ast.Import([ast.alias(ours, alias.asname)]))
            else:  # `import scipy.sparse` binds `scipy`.
                names = ast.alias(ours, package), ast.alias(redirected(package), package)
                statements += (ast.Import([name]) for name in names)
        return [ast.copy_location(statement, node) for statement in statements]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = "typing" if _is_type_call(node) else "adapted"
        if getattr(node.func, "id", None) in ("getattr", "hasattr") and not self.knows_tapekit:
            name = "asking"
        printed = _printed(node)
        self.generic_visit(node)
        for parent, field in printed:
            _wrap(parent, field, "read_back")
        node.func = _call(name, [node.func], node)
        return node

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> ast.AST:
        targets = getattr(node, "targets", None) or [node.target]  # type: ignore[union-attr]
        # What is written into an array is copied there, so its type does not matter.
        is_kept = not all(
            isinstance(getattr(t, "slice", 0), ast.Slice | ast.Tuple) for t in targets
        )
        self.generic_visit(node)
        if is_kept:
            _keep(node, "value")
        return node

    visit_AnnAssign = visit_Assign

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        if node.name == "__array__":
            node.decorator_list.append(ast.copy_location(_name("array_protocol"), node))
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        sides, symbol = (node.left, *node.comparators), type(node.ops[0]).__name__
        typed = [side for side in sides if _is_type_call(side)]
        self.generic_visit(node)
        if not typed or len(sides) > 2 or symbol not in _TESTS:
            return node
        for side in typed:
            side.func.func.attr = "typing_to_compare"  # type: ignore[attr-defined]
        name, is_negated = _TESTS[symbol]
        test = _call(name, [node.left, node.comparators[0]], node)
        return ast.copy_location(ast.UnaryOp(ast.Not(), test), node) if is_negated else test

    def generic_visit(self, node: Any) -> ast.AST:
        # An annotation may be kept as its text.
        notes = {name: getattr(node, name) for name in _ANNOTATIONS if getattr(node, name, None)}
        vars(node).update(dict.fromkeys(notes))
        super().generic_visit(node)
        vars(node).update(notes)
        return node  # type: ignore[no-any-return]

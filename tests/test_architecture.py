"""The rules of docs/architecture.md, checked on the source."""

import ast
import re
from pathlib import Path

import tfadv
from tfadv import tasks

# A package imports only from those before it.
ORDER = (
    "io data core threats engine victims features tasks zoo objectives serving attacks training report evaluation cli"
)
ORDER = ORDER.split()
ROOT = Path(tfadv.__file__).parent
SOURCES = {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in ROOT.glob("*/**/*.py")}
NAMED_TUPLE = ("_replace", "_asdict", "_fields")


def nodes(kind, outside=None):
    for path, tree in SOURCES.items():
        if not (outside and path.is_relative_to(outside)):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def imported(node):
    return [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]


def test_imports_point_one_way():
    assert {path.parts[0] for path in SOURCES} == set(ORDER)
    upward = [
        (str(path), name)
        for path, node in nodes(ast.Import | ast.ImportFrom)
        for name in imported(node)
        if name.startswith("tfadv.")
        and name.split(".")[1] not in ["keras_setup", *ORDER[: ORDER.index(path.parts[0]) + 1]]
    ]
    assert not upward


def test_no_package_touches_private_members_of_another():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE

    own = {package: set() for package in ORDER}
    for path, node in nodes(ast.FunctionDef | ast.Attribute | ast.Name):
        if isinstance(node, ast.FunctionDef) or isinstance(node.ctx, ast.Store):
            own[path.parts[0]].add(getattr(node, "name", None) or getattr(node, "attr", None) or node.id)
    used = [(path, node.attr) for path, node in nodes(ast.Attribute, outside="victims/graph")]
    used += [(path, alias.name) for path, node in nodes(ast.ImportFrom) for alias in node.names]
    assert not [(str(path), name) for path, name in used if is_private(name) and name not in own[path.parts[0]]]


def test_only_one_package_reads_graphs_or_imports_internals():
    imports = [
        (path, name) for path, node in nodes(ast.Import | ast.ImportFrom, "victims/graph") for name in imported(node)
    ]
    assert not [found for found in imports if re.match(r"tensorflow\.(python|core)|keras\.src", found[1])]
    graph_words = ("op", "graph", "get_operations", "get_default_graph", "node_def")
    assert not [str(path) for path, node in nodes(ast.Attribute, "victims/graph") if node.attr in graph_words]


def test_nobody_else_asks_for_the_type_of_a_task_or_a_threat():
    for package, names in (("tasks", [task.__name__ for task in tasks.KINDS.values()]), ("threats", ["Linf", "L2"])):
        for path, node in nodes(ast.Call | ast.Compare, outside=package):
            text = ast.unparse(node)
            if text.startswith(("isinstance(", "issubclass(", "type(")):
                assert not re.search(rf"\b({'|'.join(names)})\b", text), f"{path}: {text}"

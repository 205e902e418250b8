"""Imports point down the list of packages only, and a name means one class."""

import ast
from collections import defaultdict

import pytest

from tests.support.paths import ROOT

SOURCE = ROOT / "src" / "clover_serve"
LAYERS = [
    "__init__",
    "__main__",
    "cli",
    "bench",
    "clients",
    "training",
    "api",
    "frontend",
    "chat",
    "store",
    "convert",
    "engine",
    "decoding",
    "offload",
    "weights",
    "model",
    "kernels",
    "util",
]
FILES = sorted(SOURCE.rglob("*.py"))


def imports(path):
    package = ("clover_serve", *path.relative_to(SOURCE).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else ()
            yield from ([*base, *module, alias.name] for alias in node.names)


def depth(name):
    """The modules beside the packages lie below them all."""
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def layer_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def test_every_package_has_its_place():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(LAYERS[2:])


def test_no_import_points_up():
    upward = [
        f"{path.relative_to(SOURCE)} imports {'.'.join(name)}"
        for path in FILES
        for name in imports(path)
        if name[0] == "clover_serve" and name[1:] and depth(name[1]) < depth(layer_of(path))
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("layer", "banned"),
    [("chat", {"mlx", "fastapi", "starlette"}), ("api", {"mlx"}), ("engine", {"fastapi"})],
)
def test_a_package_keeps_to_its_own_libraries(layer, banned):
    assert not banned & {name[0] for path in FILES if layer_of(path) == layer for name in imports(path)}


def test_no_two_classes_share_a_name():
    """A protocol's wire types keep that protocol's names, so each protocol's folder is a namespace of its own."""
    homes = defaultdict(list)
    for path in FILES:
        scope = path.parent.name if path.parent.parent.name == "protocols" else ""
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[scope, node.name].append(str(path.relative_to(SOURCE)))
    homes["", "Model"].remove("bench/mlx_lm_model.py")  # mlx-lm looks for this name
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

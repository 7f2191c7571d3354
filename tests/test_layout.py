"""Checks the import rules of CONTRIBUTING.md, and the links in the docs."""

import ast
import importlib.util
import re

import pytest

import resnets
from tests.support import ROOT

LAYERS = [
    {"main", "commands"},
    {"studies", "analysis", "interchange"},
    {"training"},
    {"runs", "build"},
    {"config"},
    {"models", "data"},
    {"ops"},
    {"plotting"},
    {"console", "errors"},
]


def list_imported_packages(source, package):
    """Returns the direct children of `resnets` that `source`, a module in `package`, imports."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("resnets.")}


@pytest.mark.parametrize(
    "source",
    [
        "import os, resnets.training.train as loop",
        "from resnets import training",
        "def f():\n    from resnets.training.train import train",
        "from ..training import loop",
    ],
)
def test_every_form_of_import_is_detected(source):
    assert list_imported_packages(source, "resnets.models") == {"training"}


def test_imports_follow_the_layer_order():
    rank = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for file in set((ROOT / "resnets").rglob("*.py")) - {ROOT / "resnets" / "__init__.py"}:
        parts, source = file.relative_to(ROOT).parts, file.read_text()
        importer = parts[1].removesuffix(".py")
        for imported in list_imported_packages(source, ".".join(parts[:-1])) - {importer}:
            assert rank[imported] > rank[importer] or importer == "main", f"{file}: {imported}"
        # After `import resnets`, a public name stands for the package that defines it.
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Attribute(ast.Name("resnets"), name) if name in resnets.__all__:
                    imported = getattr(resnets, name).__module__.split(".")[1]
                    is_allowed = imported == importer or rank[imported] > rank[importer]
                    assert is_allowed, f"{file}: resnets.{name}"


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_every_link_has_a_target(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

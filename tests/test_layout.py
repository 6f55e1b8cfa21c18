"""The subpackages form layers, and only models/ refers to a specific model."""

import ast
import re
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

import pytest

from seqrec.models import MODELS

ROOT = Path(__file__).parents[1]
# Top to bottom. A module imports from its own layer and from those below.
LAYERS = [
    "cli",
    "check",
    "recommender",
    "pipeline",
    "evaluation",
    "inference",
    "training",
    "storage",
    "models",
    "cooccurrence",
    "batching",
    "data.reading",
    "data",
    "runtime",
    "config",
    "errors",
    "kernels",
]
SOURCE_TEXTS = {
    ".".join([package, *path.relative_to(ROOT / directory).with_suffix("").parts]): path.read_text("utf-8")
    for directory, package in (("seqrec", "seqrec"), ("kernels", "seqrec.kernels"))
    for path in (ROOT / directory).rglob("*.py")
}
SOURCES = {module: ast.parse(text) for module, text in SOURCE_TEXTS.items()}
del SOURCES["seqrec.__init__"], SOURCES["seqrec.__main__"]


def get_layer(module):
    return next((layer for layer in LAYERS if f"{module}.".startswith(f"seqrec.{layer}.")), None)


def iter_imports(module):
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def iter_type_names(module):
    """Yield the module-level classes and CamelCase aliases. A model's nested `Settings` is in its class's namespace."""
    for node in SOURCES[module].body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign) and "TypeVar(" not in ast.unparse(node):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (name for name in map(ast.unparse, targets) if re.fullmatch(r"_?[A-Z]\w*[a-z]\w*", name))


def test_layers_cover_every_module():
    assert {get_layer(module) for module in SOURCES} == set(LAYERS)


def test_imports_run_downwards():
    upward_imports = [
        (module, imported)
        for module in SOURCES
        for imported in iter_imports(module)
        if get_layer(imported) in LAYERS[: LAYERS.index(get_layer(module))]
    ]
    assert upward_imports == []


@pytest.mark.parametrize(
    "layer, forbidden",
    [
        ("kernels", set(LAYERS) - {"kernels"}),
        ("models", {"data.reading"}),
        ("training", {"storage", "pipeline", "data.reading"}),
    ],
)
def test_layer_does_not_import_forbidden_layers(layer, forbidden):
    imported = {get_layer(name) for module in SOURCES if get_layer(module) == layer for name in iter_imports(module)}
    assert not imported & forbidden


def test_model_names_appear_only_in_models():
    model_names = {name for model_class in MODELS.values() for name in (model_class.name, model_class.__name__)}
    mentions = [
        (module, node.lineno)
        for module, tree in SOURCES.items()
        if get_layer(module) != "models"
        for node in ast.walk(tree)
        if any(getattr(node, attribute, None) in model_names for attribute in ("id", "attr", "name", "value"))
    ]
    assert mentions == []


def test_type_names_are_unique():
    modules_by_name = defaultdict(list)
    for module in SOURCES:
        for name in iter_type_names(module):
            modules_by_name[name].append(module)
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}


def test_format1_is_mentioned_only_in_storage():
    pattern = re.compile(r"format[\s_-]*(version\W*)?1(?!\d)", re.IGNORECASE)
    assert {get_layer(module) for module, text in SOURCE_TEXTS.items() if pattern.search(text)} == {"storage"}

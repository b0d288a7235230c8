"""The shape of the source: imports point up the list of layers, with no cycle. Imports inside functions count."""

import ast
import graphlib
import shutil
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_ROOTS = ["datasets", "ssl"]
DATA_LAYERS = [
    "errors kernel_switch randomness progress threads ids identity labels",
    "decoding images loading",  # Images hold a decoder and a cache, and calibration reads through the loader.
    *("manifest", "sources", "gaps", "augment"),
]
TRAINING_LAYERS = [
    *("errors", "common", "storage", "distributed", "assign", "spatial", "models", "methods"),
    *("evaluation", "clusters", "training", "launch", "cli", "__main__"),
]
LAYERS = [
    *([f"equipart_data.{name}" for name in layer.split()] for layer in DATA_LAYERS),
    ["equipart_data"],
    ["equipart"],
    *([f"equipart.{name}"] for name in TRAINING_LAYERS),
]


def import_graph(root):
    """Each module, with the project's modules that it imports."""
    paths = {}
    for source_root in SOURCE_ROOTS:
        for path in (root / source_root).rglob("*.py"):
            parts = path.relative_to(root / source_root).with_suffix("").parts
            paths[".".join(parts).removesuffix(".__init__")] = path

    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                imported |= {name if name in paths and is_module(name, paths) else node.module for name in names}
        ours = {name for name in imported if name.startswith("equipart")}
        assert ours <= paths.keys(), f"{module} imports {ours - paths.keys()}"
        graph[module] = ours
    return graph


def is_module(name, paths):
    """A package may export a function under the name of the module that defines it, as `assign.sinkhorn` does."""
    package, _, last = name.rpartition(".")
    return f'"{last}"' not in paths[package].read_text()


def layer_of(module):
    name = ".".join(module.split(".")[:2])
    numbers = [number for number, layer in enumerate(LAYERS) if name in layer]
    assert numbers, f"{module} is in no layer"
    return numbers[0]


def check_layers(root):
    graph = import_graph(root)
    for module, imported in graph.items():
        layer = layer_of(module)
        for other in imported:
            assert layer_of(other) <= layer, f"{module} imports {other}, from a later layer"
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_one_way():
    check_layers(ROOT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "code", "error"),
    [
        ("ssl/equipart/errors.py", "def late():\n    from equipart.distributed import barrier", "a later layer"),
        ("datasets/equipart_data/errors.py", "import equipart.errors", "a later layer"),
        ("ssl/equipart/training/run.py", "def late():\n    from equipart.training import step", "cycle"),
        ("ssl/equipart/methods/base.py", "from equipart.methods import SwAV", "cycle"),
        ("ssl/equipart/utils.py", "", "in no layer"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, path, code, error):
    for source_root in SOURCE_ROOTS:
        shutil.copytree(ROOT / source_root, tmp_path / source_root, ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / path).open("a") as file:
        file.write(f"\n{code}\n")
    with pytest.raises((AssertionError, graphlib.CycleError), match=error):
        check_layers(tmp_path)


def test_a_class_name_means_one_thing():
    paths = [path for source_root in SOURCE_ROOTS for path in (ROOT / source_root).rglob("*.py")]
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    classes = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and node.name[0] != "_")
    assert [name for name, count in classes.items() if count > 1] == []

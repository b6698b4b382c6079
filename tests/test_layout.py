"""The rules that keep the code readable by one person."""

import ast
import collections
import functools
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up: a layer imports only those before it.
LAYERS = [
    "version",
    "torch_private",
    "errors",
    "transformers_private",
    "paths",
    "tables",
    "tree",
    "records",
    "rules",
    "kernels",
    "runtime",
    "sharding",
    "comm",
    "optim",
    "checkpoint",
    "training",
    "transforms",
    "debug",
    "nn",
    "interop",
    "loop",
    "testing",
]


@functools.cache
def parsed(path):
    return ast.parse(path.read_text())


def imports(path):
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    for path in (ROOT / "fzero").rglob("*.py"):
        layer = path.relative_to(ROOT / "fzero").parts[0].removesuffix(".py")
        if layer not in ("__init__", "demo", "doctor"):
            yield from ((layer, path.name, name) for name in imports(path))


def test_imports_point_down():
    ours = [(layer, file, name.split(".")[1]) for layer, file, name in modules() if name.startswith("fzero.")]
    assert ours and [each for each in ours if LAYERS.index(each[2]) > LAYERS.index(each[0])] == []


def test_only_the_runtime_imports_torch_distributed():
    users = {(layer, file) for layer, file, name in modules() if name.startswith("torch.distributed")}
    assert {layer for layer, _ in users - {("interop", "dtensor.py")}} == {"runtime"}


def test_no_folder_has_more_than_12_modules():
    folders = collections.Counter(path.parent for path in (ROOT / "fzero").rglob("[!_]*.py"))
    assert max(folders.values()) <= 12, folders.most_common(3)


def test_no_two_classes_have_one_name():
    sources = [parsed(path) for path in (ROOT / "fzero").rglob("*.py")]
    names = [node.name.lstrip("_") for source in sources for node in source.body if isinstance(node, ast.ClassDef)]
    assert names and [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_kernels_and_references_import_nothing_of_fzero():
    independent = [
        *(ROOT / "kernels").glob("*.py"),
        *(ROOT / "tests/support" / f for f in ("reference.py", "programs.py")),
    ]
    assert [name for path in independent for name in imports(path) if name.startswith(("fzero", "tests"))] == []


def test_kernels_does_not_shadow_hugging_faces_package():
    assert not (ROOT / "kernels/__init__.py").exists()

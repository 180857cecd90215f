"""The shape of the source. `lint-imports` checks the rows of the packages."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

import grimp
import torch

ROOT = Path(__file__).parents[1]
SOURCES = {path.relative_to(ROOT / "src"): ast.parse(path.read_bytes()) for path in ROOT.glob("src/shardwise/**/*.py")}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("shardwise", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    modules = [path for path in SOURCES if path.name != "sitecustomize.py"]  # Python itself imports that one
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(modules)


def test_no_folder_is_a_heap():
    files = (path for top in ("src", "tests", "benchmarks", "docs") for path in (ROOT / top).rglob("*"))
    counts = Counter(
        path.parent for path in files if path.suffix in (".py", ".c", ".h", ".md") and path.stem != "__init__"
    )
    assert {str(folder): count for folder, count in counts.items() if count > 15} == {}


def test_a_class_name_means_one_thing():
    homes = defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names_of_torch(tree):
    """Imports and attributes. A name that the module sets or defines itself is its own, and operators are public."""
    weight = torch.nn.Parameter(torch.ones(1))
    samples = (
        torch,
        torch.nn.Linear(1, 1),
        weight,
        weight.untyped_storage(),
        torch.optim.SGD([weight]),
        torch.ops.aten.add.Tensor,
    )
    torchs = {name for sample in samples for name in dir(sample)}
    nodes = list(ast.walk(tree))
    own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            yield from (path for path in paths if path.startswith("torch.") and any(map(is_private, path.split("."))))
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and "aten." not in ast.unparse(node):
            from_torch = ast.unparse(node).startswith(("torch.", "nn.", "dist.", "Tensor."))
            if from_torch or (node.attr in torchs and node.attr not in own):
                yield ast.unparse(node)


def test_private_names_of_torch_stand_in_one_module():
    found = {path.as_posix(): names for path, tree in SOURCES.items() if (names := set(private_names_of_torch(tree)))}
    assert found.pop("shardwise/torch_internals.py")
    assert found == {}

"""Imports run downwards and never in a circle, a class name has one meaning, and torch is never imported."""

import ast
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ["tools", "server", "quant", "models", "gpu", "cuda_src"]
PEERS = Path("tools/bench/peers")  # scripts that `nybble bench` runs under another Python


@cache
def modules():
    """The syntax tree of each file of the product, by its path."""
    paths = sorted(path for folder in (*FOLDERS, "src/nybble") for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in paths}


def dotted(path):
    """The name under which a file or a folder is installed."""
    parts = path.with_suffix("").parts
    return ".".join(parts[1:] if parts[0] == "src" else ("nybble", *parts)).removesuffix(".__init__")


@cache
def imports():
    """(path, module) for each import in the product, wherever in a file it stands."""
    found = []
    for path, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                found += [(path, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), dotted(path.parent))
                found += [(path, f"{module}.{alias.name}") for alias in node.names]
    return found


def test_imports_run_downwards():
    crossings = {
        (path.parts[0], module.split(".")[1])
        for path, module in imports()
        if path.parts[0] in FOLDERS and module.startswith(tuple(f"nybble.{folder}" for folder in FOLDERS))
    }
    assert ("models", "gpu") in crossings
    assert not [(user, used) for user, used in crossings if FOLDERS.index(used) < FOLDERS.index(user)]


def test_no_import_runs_in_a_circle():
    """Imports under TYPE_CHECKING and inside functions count too.

    The root package imports the public API on first use, so a module may take the two names it defines.
    """
    graph = {dotted(path): set() for path in modules()}
    for path, name in imports():
        module = name if name in graph else name.rpartition(".")[0]
        if module in graph and name not in ("nybble.NybbleError", "nybble.__version__"):
            graph[dotted(path)].add(module)
    assert "nybble.gpu.device" in graph["nybble.models.decoder"]
    circles = []
    while True:
        try:
            TopologicalSorter(graph).prepare()
            break
        except CycleError as error:
            circle = error.args[1][::-1]
            circles.append(" imports ".join(circle))
            graph[circle[0]].remove(circle[1])
    assert not circles, "\n".join(circles)


def test_no_public_class_name_is_defined_twice():
    homes = defaultdict(list)
    for path, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(str(path))
    assert homes["Decoder"] == ["models/decoder.py"]
    twice = [f"{name}: {', '.join(paths)}" for name, paths in homes.items() if len(paths) > 1]
    assert not twice, "\n".join(twice)


def test_no_framework_is_imported():
    packages = {module.split(".")[0] for path, module in imports() if path.parent != PEERS}
    assert "numpy" in packages
    assert not packages & {"torch", "transformers", "triton"}


def test_the_peers_scripts_and_the_product_do_not_import_each_other():
    for path, module in imports():
        assert not module.startswith("nybble." if path.parent == PEERS else "nybble.tools.bench.peers."), path

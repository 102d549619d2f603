"""Imports run downwards through the top-level folders, and the product stays free of torch."""

import ast
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = ["tools", "server", "quant", "models", "gpu", "cuda_src"]
PEERS = Path("tools/bench/peers")  # scripts that `nybble bench` runs under another Python


def imports():
    """(path, module) for each import in the product, wherever in a file it stands."""
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        package = ".".join(("nybble", *path.relative_to(ROOT).parent.parts))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path.relative_to(ROOT), f"{module}.{alias.name}") for alias in node.names)


def test_imports_run_downwards():
    crossings = {
        (path.parts[0], module.split(".")[1])
        for path, module in imports()
        if module.startswith(tuple(f"nybble.{folder}" for folder in FOLDERS))
    }
    assert ("models", "gpu") in crossings
    assert not [(user, used) for user, used in crossings if FOLDERS.index(used) < FOLDERS.index(user)]


def test_no_framework_is_imported():
    packages = {module.split(".")[0] for path, module in imports() if path.parent != PEERS}
    assert "numpy" in packages
    assert not packages & {"torch", "transformers", "triton"}


def test_the_peers_scripts_and_the_product_do_not_import_each_other():
    for path, module in imports():
        assert not module.startswith("nybble." if path.parent == PEERS else "nybble.tools.bench.peers."), path

"""Hashes of the package's source, which keep a cached run from outliving the code that ran it."""

import ast
import hashlib
from functools import cache
from pathlib import Path

import keras

PACKAGE_ROOT = Path(__file__).parents[1]


@cache
def hash_sources(*patterns: str, root: Path = PACKAGE_ROOT) -> str:
    """Hashes Python source files, Keras' version and the backend's name.

    Comments, docstrings and formatting do not change the hash.

    Args:
        patterns: Path prefixes below `root`. One that starts with "!" excludes files, and the last
            match decides. Without any, every file is included.
        root: The directory to search.
    """
    digest = hashlib.sha256(f"{keras.__version__} {keras.backend.backend()}".encode())
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root).as_posix()
        matches = [p for p in patterns or ("",) if name.startswith(p.removeprefix("!"))]
        if matches and not matches[-1].startswith("!"):
            digest.update(f"{name}\n{_dump_syntax_tree(path)}".encode())
    return digest.hexdigest()[:12]


def _dump_syntax_tree(path: Path) -> str:
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.dump(tree)

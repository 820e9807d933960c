"""Digests of the code that can change a result. The cache and `resume` compare these, not the whole source.

Each covers some entry modules and every Scorewright module that they import. It hashes the syntax tree, so comments,
docstrings and formatting do not change it.
"""

import ast
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from core.base.hashing import sha256_of_listing

STAGING = ("harness/data/row_store.py",)
# The model families are imported dynamically, so following import statements would miss them.
TOKENIZING = ("trainer/prepare/*.py", "trainer/models/families/*.py")
TRAINING = (*STAGING, *TOKENIZING, "trainer/training/rank.py", "trainer/runtime/launcher.py")


def code_digest(root: Path, entry_patterns: tuple[str, ...]) -> str:
    """Hashes the entry modules and their transitive imports. `root` holds core/, harness/ and trainer/."""
    digests: dict[str, str] = {}
    waiting = [path.relative_to(root).as_posix() for pattern in entry_patterns for path in root.glob(pattern)]
    assert waiting, "the patterns name no module"
    while waiting:
        if (name := waiting.pop()) not in digests and (root / name).is_file():
            digests[name], imported = _parse((root / name).read_bytes())
            waiting += [module.replace(".", "/") + ending for module in imported for ending in (".py", "/__init__.py")]
    return sha256_of_listing(digests)


@cache
def _parse(source: bytes) -> tuple[str, list[str]]:
    """Returns the digest of a module's code, and the names of the modules that it may import."""
    words: list[str] = []
    imported: list[str] = []

    # Not `ast.dump`: its text differs in Python 3.12, which adds empty fields, and empty strings within f-strings.
    def visit(node: Any) -> None:
        kind = type(node)
        if kind is ast.Import:
            imported.extend(alias.name for alias in node.names)
        elif kind is ast.ImportFrom:
            imported.extend([node.module, *(f"{node.module}.{alias.name}" for alias in node.names)])
        elif kind is ast.JoinedStr:
            node.values = [each for each in node.values if getattr(each, "value", None) != ""]
        words.append(kind.__name__)
        for name in kind._fields:
            value = getattr(node, name)
            for each in value if type(value) is list else (value,):
                if not isinstance(each, ast.AST):
                    words.append(f"{name}={each!a}")
                elif type(each) is not ast.Expr or type(each.value) is not ast.Constant:  # all but docstrings
                    words.append(name)
                    visit(each)
        words.append("end")

    visit(ast.parse(source))
    return hashlib.sha256(" ".join(words).encode()).hexdigest(), imported

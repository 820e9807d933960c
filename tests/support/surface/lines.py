"""Turns documents and folders into the lines of a surface, and compares two surfaces.

A line is `TITLE: FACT`, as in `verify --json: signed_by[] = text`. It holds no value that depends on the host.
"""

import json
import re

import yaml

from tests.support.command import lines_of

# These match the path to a value.
KEYS_ARE_DATA = re.compile(r"(^|\.)(categories|files|tensors|packages|settings|base_model|unchecked|differences)$")
VALUE_IS_A_WORD = re.compile(
    r"(status|severity|verdict|part|format|signature|check|kind|_type|Type|builder\.id"
    r"|problems\[\]\.cause|estimated\[\])$"
)
VALUE_IS_A_FILE = re.compile(r"((resolvedDependencies|subject|byproducts)\[\]\.name|checked\[\])$")
TYPE_VARIES = re.compile(r"(git_commit|git_dirty|facts\.config)$")

TYPES = {str: "text", int: "number", float: "number", bool: "boolean"}
REQUIRED = " is required"


def without_steps(name):
    return re.sub(r"step-\d+", "step-N", name)


def top_folder(name):
    """Shortens `data/train/a.jsonl` to `data/*`."""
    return without_steps(re.sub("/.*", "/*", name))


def paths_in(value, path=""):
    """Yields the path to each leaf, with its type, or with its value where programs branch on that."""
    if TYPE_VARIES.search(path) or value in (None, [], {}):
        yield path
    elif isinstance(value, dict):
        for key, inner in value.items():
            name = top_folder(key) if "/" in key else "*" if KEYS_ARE_DATA.search(path) else key
            yield from paths_in(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for inner in value:
            yield from paths_in(inner, f"{path}[]")
    elif VALUE_IS_A_WORD.search(path):
        yield f"{path} = `{value}`"
    elif VALUE_IS_A_FILE.search(path):
        yield f"{path} = `{top_folder(value)}`"
    else:
        yield f"{path} = {TYPES[type(value)]}"


def keys(title, *documents):
    return [f"{title}: {path}" for document in documents for path in paths_in(document)]


def keys_in_file(title, path):
    if path.suffix == ".jsonl":
        return keys(title, *lines_of(path))
    parse = yaml.safe_load if path.suffix == ".yaml" else json.loads
    return keys(title, parse(path.read_text()))


def files_in(title, folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [f"{title}: `{without_steps(name)}`" for name in names if not name.startswith((".", "wandb/"))]


def is_refined(line, lines):
    """Says whether a key that is null or empty in `line` has a value in `lines`."""
    return any(other.startswith((f"{line}.", f"{line}[]", f"{line} = ")) for other in lines)


def breaking_changes(released, found):
    """Lists the released lines that are gone, and what a released command has begun to require."""
    lost = [line for line in set(released) - found if not line.endswith(REQUIRED) and not is_refined(line, found)]
    titles = {line.partition(":")[0] for line in released}
    required = [line for line in found - set(released) if line.endswith(REQUIRED) and line.partition(":")[0] in titles]
    return sorted([*(f"lost: {line}" for line in lost), *(f"new: {line}" for line in required)])

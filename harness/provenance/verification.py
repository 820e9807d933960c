"""The result of checking files against the hashes that they should have."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from core.base.hashing import sha256_of_files
from core.protocol.trained_rows import may_be_withheld

Expected = dict[str, tuple[Path, str]]
"""Maps a file's display name to its expected path and hash."""


@dataclass
class Verification:
    checked: list[str] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    """`unchecked` and `differences` both map a file's name to the reason."""
    signature: str = "none"
    """none, unchecked, good or bad."""
    signed_by: list[str] = field(default_factory=list)
    chain: list[str] = field(default_factory=list)
    """This run, then its ancestors as far back as their models are available, and then the base model."""

    def compare(self, expected: Expected, if_missing: str | None = None) -> None:
        """Hashes the files and records the results.

        A missing file is a difference, unless `if_missing` gives a reason to list it as unchecked instead. The
        records of trained rows may always be missing.
        """
        present = {name: path for name, (path, _) in expected.items() if os.path.isfile(path)}  # noqa: PTH113 - never raises
        readable = {name: path for name, path in present.items() if os.access(path, os.R_OK)}
        found = sha256_of_files(readable)
        for name, (_, digest) in expected.items():
            if name not in present and may_be_withheld(name):
                self.unchecked[name] = "deleted"
            elif name not in readable:
                reason = if_missing or "is missing" if name not in present else "cannot be read"
                (self.unchecked if if_missing else self.differences)[name] = reason
            elif found[name] == digest:
                self.checked.append(name)
            else:
                self.differences[name] = f"has the hash {found[name]}, and should have {digest}"

    def sentences(self) -> list[str]:
        return [f"{name} {why}." for name, why in self.differences.items()]

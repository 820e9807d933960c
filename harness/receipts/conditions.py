"""The software and hardware of an attempt. With the recipe and the inputs, they determine the exact result."""

from dataclasses import asdict, dataclass
from typing import Any

from harness.receipts.changes import Change, changes_between


@dataclass(frozen=True)
class Environment:
    """The software that an attempt ran with."""

    version: str
    source_sha256: str
    training_sha256: str
    packages_sha256: str | None
    python: str | None
    runtime: str | None
    base_image: str | None

    def values(self) -> dict[str, Any]:
        return asdict(self)

    def result_values(self) -> dict[str, Any]:
        """The values that can change a result."""
        return {key: value for key, value in asdict(self).items() if key not in ("version", "source_sha256")}

    def changes_since(self, before: "Environment") -> list[Change]:
        """Returns the changes that could alter a result."""
        return changes_between(before.result_values(), self.result_values())

    def all_changes_since(self, before: "Environment") -> list[Change]:
        """Returns every change, including a new version or source whose training code is the same."""
        return changes_between(before.values(), self.values())


@dataclass(frozen=True)
class Execution:
    """The hardware, and the `compute.*` settings that may change the rounding."""

    nodes: int
    ranks: int
    gpu: str | None
    driver: str | None
    cpu: str
    instructions: str | None
    compute: dict[str, Any]

    def hardware(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "compute"}

    def settings(self) -> dict[str, Any]:
        return {f"compute.{key}": value for key, value in self.compute.items()}

    def changes_since(self, before: "Execution") -> list[Change]:
        return changes_between(before.hardware() | before.settings(), self.hardware() | self.settings())

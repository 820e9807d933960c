"""Lists the installed packages, and compares them with a lock file. As in an import, the first on the path wins."""

import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from core.base.errors import BadInput, listing


def locked_versions(lock: Path) -> dict[str, str]:
    """Returns the package versions that the lock file pins for this interpreter."""
    lines = [line.rstrip(" \\") for line in lock.read_text().splitlines() if line[:1].isalnum()]
    return {
        canonicalize_name(requirement.name): next(iter(requirement.specifier)).version
        for requirement in map(Requirement, lines)
        if requirement.marker is None or requirement.marker.evaluate()
    }


def installed_versions(lock: Path, site_packages: Path | None = None) -> dict[str, str]:
    """Returns the versions of the lock's packages that this interpreter has, or else that `site_packages` has."""
    path = [str(site_packages)] if site_packages else sys.path
    found = {name: next(iter(metadata.distributions(name=name, path=path)), None) for name in locked_versions(lock)}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def imported_versions() -> dict[str, str]:
    """Returns the versions of the other packages that this process has imported."""
    modules = {name.partition(".")[0] for name in list(sys.modules)}
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        if "Name" in (fields := distribution.metadata):  # an interrupted install leaves a folder with none
            found.setdefault(canonicalize_name(fields["Name"]), distribution)
    return {
        name: distribution.version
        for name, distribution in sorted(found.items())
        if name != "scorewright" and not modules.isdisjoint(_top_level_names(distribution))
    }


def _top_level_names(distribution: metadata.Distribution) -> set[str]:
    """`Distribution.files` would parse every path, which is slow. An egg has no RECORD."""
    listed = distribution.read_text("RECORD") or distribution.read_text("top_level.txt") or ""
    return {line.partition("/")[0].partition(".")[0] for line in listed.splitlines()}


def differences(lock: Path, site_packages: Path | None = None) -> list[str]:
    installed = installed_versions(lock, site_packages)
    return [
        f"{name} is {installed.get(name, 'not installed')}, and the lock has {version}."
        for name, version in locked_versions(lock).items()
        if installed.get(name) != version
    ]


def refuse_other_versions(lock: Path) -> None:
    if found := differences(lock):
        raise BadInput(
            f"the installed packages differ from the trainer's lock file.\n{listing(found)}",
            "Delete this environment or image, and Scorewright will build it again.",
            cause="packages_differ",
        )

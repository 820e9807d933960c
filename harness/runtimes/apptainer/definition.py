"""Derives the steps of an Apptainer definition from the Dockerfile, so that the two cannot drift apart."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

BUILD_TMP = "/var/scorewright-build"


@dataclass(frozen=True)
class Steps:
    files: dict[str, str]
    """Maps each path in the image to the source file that is copied there."""
    commands: list[str]

    def sections(self) -> str:
        """Returns the definition without its header. The source files are named relative to the build's folder."""
        lines = [
            "%files",
            *(f"    {source} {target}" for target, source in self.files.items()),
            "%post",
            # /tmp is the host's during a build, and may have no room for the wheels.
            f"    mkdir -m 1777 {BUILD_TMP}",
            f"    export TMPDIR={BUILD_TMP}",
            # In a subshell, because `sh -e` overlooks a failure in the middle of `a && b`.
            *(f"    ( {command} )" for command in self.commands),
            f"    rm -rf {BUILD_TMP}",
            "%environment",
            "    export PATH=/opt/venv/bin:$PATH",
        ]
        return "\n".join([*lines, ""])


def package_steps(dockerfile: Path) -> Steps:
    """Returns the steps that install the packages. A launch sets the environment and mounts the source."""
    text = re.sub(r"(?m)^\s*#.*\n", "", dockerfile.read_text())
    steps = Steps({}, [])
    for line in filter(str.strip, re.sub(r"\s*\\\n\s*", " ", text).splitlines()):
        instruction, rest = line.split(maxsplit=1)
        if instruction == "RUN":
            steps.commands.append(rest)
        elif instruction == "COPY":
            *sources, target = rest.split()
            for source in sources if sources != ["."] else ():
                steps.files[target + PurePosixPath(source).name if target.endswith("/") else target] = source
        else:
            assert instruction in ("ARG", "FROM", "ENV", "ENTRYPOINT"), f"{instruction} has no translation"
    return steps

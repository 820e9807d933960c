"""The host's files that a container is given, and where it sees them."""

from dataclasses import dataclass
from pathlib import Path

from harness.runtimes.launch import Launch

RUN, INPUTS, SOURCE = Path("/scorewright/run"), Path("/scorewright/inputs"), Path("/opt/scorewright")
INFINIBAND = Path("/dev/infiniband")


@dataclass(frozen=True)
class Bind:
    source: Path
    target: Path
    is_writable: bool = False


def binds_of(launch: Launch, source: Path | None) -> list[Bind]:
    """Returns the run folder, then the read-only inputs. `source` is None if the image's own source is to run."""
    root = launch.run.root.resolve()
    read_only = {INPUTS / name: path for name, path in launch.inputs.items()} | ({SOURCE: source} if source else {})
    # Bind resolved paths, because a hub snapshot consists of symlinks into another folder.
    real = {target: path.resolve() for target, path in read_only.items()}
    # What lies inside the run folder must not be writable through that folder either.
    real |= {RUN / path.relative_to(root): path for path in real.values() if path.is_relative_to(root)}
    return [Bind(root, RUN, is_writable=True), *(Bind(real[target], target) for target in sorted(real))]

"""Makes a replay take its packages from the bundle that it was given."""

from pathlib import Path

from core.base.errors import BadInput
from core.base.hashing import sha256_of_file
from harness.console.reporter import Reporter
from harness.host.stacks import DEFAULT_STACK, STACKS
from harness.launch.options import DeviceOptions
from harness.provenance.artifacts import Artifacts
from harness.provenance.bundle_manifest import WHEELS
from harness.runtimes.base import ImageRuntime
from harness.runtimes.choices import RuntimeChoice
from harness.runtimes.registry import all_runtimes
from harness.runtimes.venv_builder import OUR_PYTHON, find_python
from harness.runtimes.wheels import offline_settings


def bundled_runtime(
    artifacts: Artifacts, devices: DeviceOptions, runs_recorded: bool, scratch: Path, reporter: Reporter
) -> tuple[RuntimeChoice, dict[str, str]]:
    """Returns the runtime to replay in, and the environment variables that point it to the bundle's packages."""
    bundle, stack = artifacts.bundle, STACKS.get(artifacts.receipt.recipe.model.stack, DEFAULT_STACK)
    if not bundle or not bundle.runtime or devices.runtime not in ("auto", bundle.runtime) or devices.allow_unpinned:
        return devices.runtime, {}
    if not runs_recorded and stack.lock_sha256 not in (file.sha256 for file in bundle.files.values()):
        reporter.note(
            "warning: the bundle's packages are for another release, so the installed one needs its own. "
            "With no network, add --source recorded."
        )
        return devices.runtime, {}
    settings = offline_settings(artifacts.folder / WHEELS, scratch)
    (runtime,) = (each for each in all_runtimes(stack) if each.name == bundle.runtime)
    if isinstance(runtime, ImageRuntime):
        path, listed = artifacts.folder / runtime.image_file, bundle.files.get(runtime.image_file)
        if listed is None or sha256_of_file(path) != listed.sha256:
            raise BadInput(f"{path} is not the file that the bundle's manifest lists.", "Copy the bundle again.")
        reporter.note(
            "warning: the replay runs in the bundle's image, whose contents no lock can vouch for. "
            "Its verdict is only as good as your trust in whoever made the bundle."
        )
        runtime.check_available(None, is_automatic=False)
        settings |= runtime.load_image(path)
    elif bundle.python != OUR_PYTHON and not runs_recorded and not find_python(stack.lock):
        raise BadInput(
            f"the bundle's wheels are for Python {bundle.python}, and Scorewright runs on {OUR_PYTHON} here.",
            f"Install Scorewright with Python {bundle.python}, or make the bundle with {OUR_PYTHON}.",
        )
    return bundle.runtime, settings

"""The software in a bundle: each release's source and locks, and the wheels or the image that they run on."""

from harness.commands.bundle.contents import Item, Items
from harness.host.source_archive import Source, archive_of
from harness.host.stacks import Stack
from harness.launch.placement import Placement
from harness.launch.session import Session
from harness.provenance.bundle_manifest import LOCKS, WHEELS
from harness.runtimes.base import ImageRuntime
from harness.runtimes.choices import RuntimeChoice
from harness.runtimes.venv_builder import BUILD_LOCK, HOST_LOCK
from harness.runtimes.wheels import distributions_of

BUNDLER = "scorewright.zip"
"""The release that made the bundle, under a name that a person can type, for a host that has no Scorewright."""


def source_items(sources: dict[str, Source], stack: Stack) -> Items:
    """The first of `sources` is the installed one."""
    items = {f"source/{digest}.zip": Item.of_bytes(archive_of(source)) for digest, source in sources.items()}
    items[BUNDLER] = Item.of_bytes(archive_of(next(iter(sources.values()))))
    for digest, source in sources.items():
        for name, content in _locks(source, HOST_LOCK, BUILD_LOCK, stack.lock_name).items():
            items[f"{LOCKS}/{digest[:16]}/{name}"] = Item.of_bytes(content)
    return items


def package_items(sources: dict[str, Source], stack: Stack, runtime: RuntimeChoice, session: Session) -> Items:
    """The host's own packages always come as wheels, so that Scorewright itself can be installed from the bundle."""
    items, names = {}, [HOST_LOCK]
    if runtime == "venv":
        names += [BUILD_LOCK, stack.lock_name]
    else:
        built = session.launcher(Placement(runtime=runtime), stack, None).runtime
        assert isinstance(built, ImageRuntime)
        items[built.image_file] = Item(built.image_bytes(), built.save_image)
    session.reporter.stage("Listing the packages")
    for lock in {content for source in sources.values() for content in _locks(source, *names).values()}:
        for file in distributions_of(lock.decode(errors="replace")):
            items[f"{WHEELS}/{file.file_name}"] = Item(
                file.size, file.download, file.sha256, "the package index's copy"
            )
    return items


def _locks(source: Source, *names: str) -> dict[str, bytes]:
    return {name: source[f"pins/{name}"] for name in names if f"pins/{name}" in source}

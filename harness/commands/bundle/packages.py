"""The software in a bundle: each release's source and locks, and the wheels or the image that they run on."""

from core.base.errors import NoResources
from harness.commands.bundle.contents import Item, Items
from harness.host.source import stage_source
from harness.host.source_archive import Source, archive_of
from harness.host.stacks import Stack
from harness.launch.session import Session
from harness.provenance.bundle_manifest import BUNDLER, LOCKS, WHEELS
from harness.runtimes.choices import RuntimeChoice
from harness.runtimes.image_settings import READY_IMAGE
from harness.runtimes.registry import image_runtime
from harness.runtimes.venv_builder import BUILD_LOCK, HOST_LOCK
from harness.runtimes.wheels import distributions_of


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
        if not (built := image_runtime(runtime)).has_image():
            raise NoResources(
                f"there is no {runtime} image to put in the bundle.",
                f"Build it with `scorewright image --runtime {runtime}`, or name one with {READY_IMAGE}.",
            )
        built.build(stage_source(session.run.work / "source"), None, session.reporter)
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

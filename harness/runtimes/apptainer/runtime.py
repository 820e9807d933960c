"""The runtime that runs each stage in an Apptainer container, for clusters that do not allow Docker."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from core.base.errors import BadInput, ScorewrightError
from harness.console.reporter import Reporter
from harness.console.units import byte_size
from harness.host.machine import free_disk
from harness.host.paths import RESOURCES
from harness.host.source import StagedSource
from harness.runtimes.apptainer.base_image import chosen_base
from harness.runtimes.apptainer.container import Container
from harness.runtimes.apptainer.digests import images_folder, remembered_sha256
from harness.runtimes.apptainer.image import BUILD_BYTES, checked_sif, ensure_sif, ensure_unpacked, find_sif
from harness.runtimes.apptainer.program import installed_version
from harness.runtimes.apptainer.trials import check_host, may_isolate_gpus, working_container
from harness.runtimes.base import Finding, GpuHost, ImageRuntime, RuntimeUnavailable, Wait
from harness.runtimes.image_settings import READY_IMAGE, base_image, is_path, ready_image
from harness.runtimes.launch import Launch


class ApptainerRuntime(ImageRuntime):
    name = "apptainer"
    image_file = "image.sif"
    _base_name: str | None = None
    _sha256: str
    _source: StagedSource
    _container: Container

    def check_available(self, gpus: GpuHost | None, is_automatic: bool) -> None:
        installed_version()
        check_host()
        must_unpack()
        _ready_sif()

    def examine(self, gpus: GpuHost | None) -> Iterator[Finding]:
        # `auto` never chooses this runtime, so nothing here is a problem for the host as a whole.
        try:
            detail = f"Apptainer {installed_version()}"
            check_host()
            detail += "; it runs an unpacked copy of the image" if must_unpack() else ""
        except ScorewrightError as error:
            yield Finding("apptainer", "note", error.problem, error.hint)
            yield Finding("sif", "note", "not checked, as Apptainer cannot be used")
            return
        if gpus and may_isolate_gpus(must_unpack()):
            detail += "; a run tries --nvccli, to isolate its GPUs"
        elif gpus:
            detail += "; only CUDA_VISIBLE_DEVICES hides the GPUs that a run has not reserved"
        yield Finding("apptainer", "ok", detail)
        yield self._examine_image()

    def _examine_image(self) -> Finding:
        try:
            if image := self._existing_image():
                return Finding("sif", "ok", str(image))
        except ScorewrightError as error:
            return Finding("sif", "note", error.problem, error.hint)
        detail = f"not built yet; {images_folder()} has {byte_size(free_disk(images_folder()))} free"
        hint = f"`scorewright image --runtime apptainer` or the first such run builds it, in {byte_size(BUILD_BYTES)}."
        return Finding("sif", "note", detail, hint)

    def preview(self, has_network: bool) -> str:
        image = self._existing_image() or f"an image to be built on {base_image().partition('@')[0]}"
        form = "unpacked, read-only" if must_unpack() else "read-only"
        return f"apptainer, {image}; {form}, as your user, with {'the host' if has_network else 'no'} network"

    def _existing_image(self) -> Path | None:
        return _ready_sif() or find_sif(chosen_base(), RESOURCES)

    def build(self, source: StagedSource, gpus: GpuHost | None, reporter: Reporter) -> None:
        if (image := _ready_sif()) is None:
            base = chosen_base()
            image, self._base_name = ensure_sif(base, source, reporter), base.name
        self.image, self._sha256, self._source = str(image), remembered_sha256(image), source
        root = ensure_unpacked(image, reporter) if must_unpack() else image
        self._container = working_container(root, self.stack, gpus is not None, reporter)
        if gpus:
            self.gpu_isolation = "devices" if self._container.gpu_flag == "--nvccli" else "environment"

    def describe(self) -> dict[str, Any]:
        return {
            "engine": installed_version(),
            "base_image": self._base_name,
            "gpu_isolation": self.gpu_isolation,
            "image": {"id": f"sha256:{self._sha256}"},
            "unpacked": self._container.image.is_dir(),
        }

    def start(self, launch: Launch) -> AbstractContextManager[Wait]:
        return self._container.start(launch, self._source.folder)

    def has_image(self) -> bool:
        return self._existing_image() is not None

    def image_bytes(self) -> int:
        return Path(self.image).stat().st_size

    def save_image(self, path: Path) -> None:
        shutil.copyfile(self.image, path)

    def load_image(self, path: Path) -> dict[str, str]:
        return {READY_IMAGE: str(checked_sif(path))}


def must_unpack() -> bool:
    """Whether to run an unpacked copy of the image.

    For an ordinary user, a FUSE helper serves the SIF file. Slurm's SIGTERM goes to every process of a job, so it
    would end that helper, and take the trainer's files away just as it starts to save a checkpoint.
    """
    if chosen := os.environ.get("SCOREWRIGHT_UNPACK"):
        if chosen not in ("0", "1"):
            raise BadInput(f"SCOREWRIGHT_UNPACK is {chosen!r}.", "Set it to 1 or 0, or unset it.")
        return chosen == "1"
    return os.getuid() != 0 and ("SLURM_JOB_ID" in os.environ or not os.access("/dev/fuse", os.R_OK | os.W_OK))


def _ready_sif() -> Path | None:
    if (name := ready_image()) and not is_path(name):
        raise RuntimeUnavailable(
            f"{READY_IMAGE} names a Docker image, and Apptainer needs a .sif file.",
            f"Use --runtime docker, or unset {READY_IMAGE}.",
        )
    return checked_sif(Path(name)) if name else None

"""What a user holds of a run: its folder, its model, a bundle, or its receipt alone."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from core.base.errors import BadInput
from core.protocol.run_folder import RunFolder
from harness.provenance.bundle_manifest import BundleManifest
from harness.provenance.run_index import find_receipt_folder
from harness.receipts.statement import Receipt

Form = Literal["run", "model", "bundle", "receipt"]


@dataclass(frozen=True)
class Artifacts:
    form: Form
    receipt_path: Path
    receipt: Receipt
    home: RunFolder
    """Where local.json and source/ are looked for. For a model that is still in its run folder, it is that folder."""
    bundle: BundleManifest | None = None

    @property
    def folder(self) -> Path:
        return self.receipt_path.parent

    @property
    def metrics(self) -> Path | None:
        return self.home.metrics if self.form in ("run", "bundle") and self.home.metrics.exists() else None

    @property
    def moved_images(self) -> dict[str, dict[str, Path]]:
        moved = self.bundle.moved_images if self.bundle else {}
        return {file: {path: self.folder / name for path, name in images.items()} for file, images in moved.items()}

    def files(self) -> dict[str, Path]:
        """Returns the run's files that are on disk, by their names in a run folder."""
        if self.form in ("receipt", "bundle"):
            return {}
        files, prefix = {}, "model/" if self.form == "model" else ""
        for parent, folders, names in os.walk(self.folder, followlinks=True):
            real = Path(parent).resolve()
            loops = [name for name in folders if real.is_relative_to(Path(parent, name).resolve())]
            folders[:] = [name for name in folders if name not in loops]
            for path in (Path(parent, name) for name in (*names, *loops)):
                files[prefix + path.relative_to(self.folder).as_posix()] = path
        return dict(sorted(files.items()))


def find_artifacts(path: Path) -> Artifacts:
    """Opens a run folder, a model folder, a bundle or a receipt. A receipt.json stands for the folder that it is in."""
    if not path.exists():
        raise BadInput(f"there is no folder or file {path}.", "Name a run folder, a model, a bundle or a receipt.")
    folder = RunFolder(path.absolute().parent.resolve()) if path.is_file() else find_receipt_folder(path)
    receipt_path = folder.root / path.name if path.is_file() else folder.receipt
    receipt = Receipt.read(receipt_path)
    if receipt_path != folder.receipt:
        return Artifacts("receipt", receipt_path, receipt, folder)
    if bundle := BundleManifest.find(folder.root):
        return Artifacts("bundle", receipt_path, receipt, folder, bundle)
    # A folder named model/ is not enough: beside a receipt, it may be the base model.
    if any(each.exists() for each in (folder.recipe, folder.metrics, folder.log)) or _is_of(folder.model, receipt):
        return Artifacts("run", receipt_path, receipt, folder)
    model_files = {name.removeprefix("model/") for name in receipt.subjects if name.startswith("model/")}
    if (model_files - {"README.md"} | {"config.json"}).isdisjoint(each.name for each in folder.root.iterdir()):
        return Artifacts("receipt", receipt_path, receipt, folder)
    above = RunFolder(folder.root.parent)
    return Artifacts("model", receipt_path, receipt, above if _is_of(above.root, receipt) else folder)


def _is_of(folder: Path, receipt: Receipt) -> bool:
    """Whether a folder holds a receipt of the same run."""
    with suppress(BadInput):
        return Receipt.read(RunFolder(folder).receipt).invocation == receipt.invocation
    return False

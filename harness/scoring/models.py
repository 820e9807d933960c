"""Finds and verifies the scorers that a command names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.architectures.scorer_layouts import backbone_config
from core.architectures.table import is_multimodal, needs_remote_code
from core.base.errors import BadInput
from core.protocol.ensembles import EnsembleRule
from core.protocol.export import METADATA_FILE, ExportMetadata
from core.protocol.job import Member
from core.recipe.schema import POLICIES, Kind, ModelSection
from core.recipe.sources import anchor_source, is_local
from harness.console.reporter import QuietReporter, Reporter
from harness.host.input_files import InputFile, guard_of
from harness.inputs.model import open_model


@dataclass(frozen=True)
class ScorerFiles:
    name: str
    files: list[InputFile]
    config: dict[str, Any]
    metadata: ExportMetadata | None

    @property
    def is_multimodal(self) -> bool:
        return is_multimodal(self.config)


@dataclass(frozen=True)
class Ensemble:
    """One or more scorers, and the rule that combines their scores."""

    scorers: list[ScorerFiles]
    members: list[Member]
    rule: EnsembleRule

    @property
    def kind(self) -> Kind:
        return "cm" if self.rule.is_cost else "rm"


def open_ensemble(
    names: list[str], kind: str | None, rule: EnsembleRule, normalizes: bool, base: str | None, reporter: Reporter
) -> Ensemble:
    """Opens and verifies the models. `kind` is for third-party ones, which do not record whether they are rm or cm."""
    scorers = [_open_scorer(each, base, reporter) for name in names for each in _members_of(name)]
    kinds = {scorer.metadata.kind for scorer in scorers if scorer.metadata} | ({kind} if kind else set())
    if len(kinds) > 1:
        named = ", ".join(f"{each.name} is {each.metadata.kind}" for each in scorers if each.metadata)
        raise BadInput(
            f"reward and cost models do not go together here: {named}.", f"All must be {kind or 'of one kind'}."
        )
    is_cost = kinds == {"cm"}
    members = [_member(scorer, normalizes, is_cost) for scorer in scorers]
    return Ensemble(scorers, members, rule.model_copy(update={"is_cost": is_cost}))


def _members_of(name: str) -> list[str]:
    """Expands a folder that `train --seeds` wrote into its runs. Any other name is a single member."""
    seeds = sorted(Path(name).glob("seed-*/receipt.json"), key=lambda path: (len(str(path)), path))
    return [str(path.parent) for path in seeds] or [name]


def _open_scorer(name: str, base: str | None, reporter: Reporter) -> ScorerFiles:
    source = anchor_source("model.source", name, Path.cwd())
    if not Path(source).is_dir() and (is_local(source) or "/" not in source):
        raise BadInput(f"there is no folder {name}.", "Name a run folder, a model folder or a hub id.")
    model = open_model(ModelSection(source=source, base=base), reporter)
    no_head = BadInput(f"{name} has no score head, so it cannot score.", "Train a scorer with `scorewright train rm`.")
    if not (model.has_head or is_multimodal(model.config)):
        own_class = next(iter(model.config.get("architectures") or ()), "")
        is_custom = model.config.get("auto_map") and not str(own_class).endswith(("ForCausalLM", "LMHeadModel"))
        raise needs_remote_code(name, f"the class {own_class}") if is_custom else no_head
    files, metadata = model.verified_files(QuietReporter() if is_local(source) else reporter), None
    for file in (each for each in files if each.name == METADATA_FILE):
        with guard_of([file]):
            metadata = ExportMetadata.read(file.path)
    if metadata and metadata.kind in POLICIES:
        raise no_head
    return ScorerFiles(name, files, backbone_config(model.config), metadata)


def _member(scorer: ScorerFiles, normalizes: bool, is_cost: bool) -> Member:
    member = Member(name=scorer.name, files={file.name: file.sha256 for file in scorer.files})
    if not normalizes:
        return member
    if not (scorer.metadata and scorer.metadata.score_std):
        raise BadInput(
            f"{scorer.name} has no evaluation to normalize by.", "Leave --normalize off, or train with held-out rows."
        )
    # A cost's sign says whether a response is harmful, so costs are scaled but not shifted.
    return member.model_copy(
        update={"shift": 0.0 if is_cost else scorer.metadata.score_mean, "scale": scorer.metadata.score_std}
    )

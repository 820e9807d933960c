"""The options that say where and how a model is run. cli/options.py gives each its flag.

Reference: commands > Scorers and policies

A MODEL is a run folder, a checkpoint, a model folder, an adapter or a hub id. `eval`, `score`, `best-of-n` and `serve`
tokenize and share prefixes as training does. In fp32, all four give a row the same score as training's evaluation and
plain transformers, to within 1e-5. They take one idle GPU, or else the CPU. Each device gets a copy of the model and a
shard of the rows. `data.max_length` is the model's context length unless you set it, and a `model.*` key applies to all
the models.

- `--bits` quantizes to int8 or NF4. The unquantized weights are loaded into host memory first. In 8 bits, a score
  depends slightly on the row's other responses.
- `--normalize` only divides a CM's scores, so that zero remains the threshold of safety.
- Without `--kind`, the kind that was assumed is stated with the result.

An existing output file is never overwritten. If no row gets a result, `score`, `best-of-n` and `generate` exit 2 with
the first row's reason, and write no file. With `--out -`, every row shows its reason. A score that is not finite fails
the command with exit 1, and the error names the model and the row.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

from core.base.errors import BadInput
from core.kinds import CM, KINDS, RM, Kind
from harness.runtimes.choices import RuntimeChoice

ScorerName = StrEnum("ScorerName", [RM.name, CM.name])  # type: ignore[misc]
"""The choices of `--kind`, which says whether someone else's model gives rewards or costs."""


@dataclass(frozen=True)
class DeviceOptions:
    """The options of every command that runs a model."""

    gpus: int | None = None
    gpu_ids: str | None = None
    cpu_ranks: int | None = None
    runtime: RuntimeChoice = "auto"
    wait: bool = False
    allow_unpinned: bool = False


@dataclass(frozen=True)
class LaunchOptions(DeviceOptions):
    """The options of `train`, `plan` and `resume`."""

    detach: bool = False
    restarts: int = 0
    nodes: int = 1
    node_rank: int | None = None
    master: str | None = None
    run_id: str | None = None
    ignore_estimates: bool = False
    sign_key: Path | None = None
    wandb: str | None = None

    def flags(self, left_out: tuple[str, ...] = ()) -> list[str]:
        """Returns the flags that differ from their defaults."""
        words = []
        for name, value in vars(self).items():
            if value != getattr(LaunchOptions, name) and name not in left_out:
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return words

    def words(self) -> list[str]:
        """Returns the flags for the receipt. --master and --sign-key are private, and are left out."""
        return self.flags(left_out=("master", "sign_key"))


@dataclass(frozen=True)
class SweepOptions:
    """The options with which `train` and `plan` make several runs."""

    vary: list[str] | None = None
    seeds: str | None = None
    parallel: int | None = None

    @property
    def is_sweep(self) -> bool:
        return bool(self.vary) or self.seeds is not None


@dataclass(frozen=True)
class ResumeOptions:
    allow_changed_environment: bool = False
    source: str | None = None
    parallel: int | None = None


def refuse_parallel(parallel: int | None) -> None:
    """For a command that has turned out to be about one run."""
    if parallel:
        hint = "For several GPUs in one run, use --gpus."
        raise BadInput("--parallel is for a sweep, and this is one run.", hint, cause="not_a_sweep")


@dataclass(frozen=True)
class ModelOptions:
    """The options of the commands that score or generate."""

    precision: Literal["bf16", "fp32"] | None = None
    bits: Literal["8", "4"] | None = None


@dataclass(frozen=True)
class ScoringOptions(ModelOptions):
    ensemble: Literal["mean", "worst", "uncertainty", "random"] | None = None
    uncertainty_weight: float = 0.5
    seed: int = 0
    normalize: bool = False
    kind: ScorerName | None = None
    skip_probes: bool = False

    @property
    def given_kind(self) -> Kind | None:
        return KINDS[self.kind] if self.kind else None

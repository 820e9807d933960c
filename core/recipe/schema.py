"""The recipe keys. The defaults are the published Safe RLHF-V settings."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

Kind = Literal["rm", "cm", "sft", "dpo"]
POLICIES: tuple[Kind, ...] = ("sft", "dpo")
"""The kinds that train a language model. The others train a scorer."""
StackName = Literal["transformers-4.48"]
Fraction = Annotated[float, Field(ge=0, lt=1)]

TINY_MODEL = "tiny-llava"
TINY_DATA = "tiny-pictures"
SMALL_GROUP, LARGE_GROUP = 2**26, 2**30
UNRECORDED: dict[str, dict[str, object]] = {
    "model": {"stack": "transformers-4.48"},
    "compute": {"group_elements": SMALL_GROUP},
}
"""By section: the values that a run was trained with if its records lack these keys."""
MAX_LOGITS = 2**25
"""How many a policy computes at once, whatever the length and the vocabulary."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSection(Section):
    source: str = "llava-hf/llava-1.5-7b-hf"
    """A folder, a hub id or `tiny-llava`."""
    revision: str | None = None
    """The hub revision. Unset: the pin's, else the newest."""
    pin: str | None = None
    """A manifest of SHA256s: a file, or the name of a built-in one. Unset: found by `source`."""
    image_splitting: bool | None = None
    """Whether Idefics3 cuts an image into tiles. Unset: as its processor says."""
    stack: StackName | Literal["auto"] = "auto"
    """The locked set of packages that trains it. `auto` chooses by the model's type."""


class DataSection(Section):
    train: str = "saferlhf-v/BeaverTails-V:train"
    """A file, folder, glob or hub data set. `:NAME` after a folder or data set names the split."""
    eval: str | None = "saferlhf-v/BeaverTails-V:evaluation"
    """As `train`. With none, `eval_fraction` of the training rows is held out."""
    eval_fraction: Fraction = 0.05
    revision: str | None = None
    pin: str | None = None
    max_length: PositiveInt = 4096
    """Most tokens in one sequence, image tokens included. The model's own context also limits it."""
    limit_train: PositiveInt | None = None
    limit_eval: PositiveInt | None = None
    too_long: Literal["drop", "truncate", "error"] | None = None
    """Unset: drop, but stop and ask if that loses more than a tenth of the rows."""
    bad_rows: Literal["error", "skip"] = "error"
    columns: dict[str, str | None] = {}
    """Our name for a column, then the file's. `image: null` leaves the images out."""


class TrainSection(Section):
    epochs: PositiveInt = 3
    max_steps: PositiveInt | None = None
    """Exactly this many updates, whatever `epochs` says."""
    batch_rows: PositiveInt = 16
    """Rows in an update, over all ranks. A pair, or a group, is one row."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    precision: Literal["bf16", "fp32"] = "bf16"


class OptimizerSection(Section):
    lr: PositiveFloat = 3e-5
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    """Never applied to biases or norms."""
    schedule: Literal["constant", "cosine", "linear"] | None = None
    """What follows the warm-up. Unset: constant for an RM, cosine for the other kinds."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""


class LossSection(Section):
    regularization: NonNegativeFloat = 0.001
    """The weight of the mean squared score."""
    sign_weight: NonNegativeFloat = 1.0
    """For a CM: the weight of the terms that push harmful costs above zero and safe ones below."""
    safety_labels: Literal["graded", "binary"] | None = None
    """For a CM: harmless rates, or yes/no labels. Unset: graded where the data has rates."""
    margin: NonNegativeFloat = 0.0
    """The gap by which a preferred score should lead."""
    margin_scale: NonNegativeFloat = 0.0
    """Adds this many times a row's own `margin` column to that gap."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The chance that a preference is wrong. With DPO, this is conservative DPO."""
    centering: NonNegativeFloat = 0.0
    """The weight of the squared sum of a pair's scores, which draws their mean to zero."""
    ties: Literal["drop", "train"] | None = None
    """`train` draws tied scores together. Unset: drop, but stop and ask if over a tenth of the rows are ties."""
    variant: Literal["dpo", "ipo"] = "dpo"
    beta: PositiveFloat = 0.1
    reference_free: bool = False


class LoraSection(Section):
    rank: PositiveInt | None = None
    """Unset: every weight of the language model trains."""
    alpha: PositiveFloat | None = None
    """Unset: twice the rank."""
    dropout: Fraction = 0.0
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Names of linear layers, such as q_proj. Unset: all in the language model's layers."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: the frozen layers are held in 4 bits."""


class EvalSection(Section):
    every_steps: PositiveInt | None = None
    """Evaluate this often, as well as before training and after each epoch."""


class CheckpointSection(Section):
    every_steps: PositiveInt | None = None
    every_minutes: NonNegativeFloat | None = 30
    """0 or null turns timed saves off."""
    every_epoch: bool = False
    keep: NonNegativeInt = 2
    """How many of the newest stay. 0 saves none, even at a stop or at the end."""
    keep_best: bool = False
    """Also export the epoch with the best held-out accuracy, as best-model/."""
    shard_bytes: Annotated[int, Field(ge=1024, le=10**9)] = 500_000_000


class ComputeSection(Section):
    gpus: NonNegativeInt | Literal["auto"] = 4
    """GPUs on each node. `auto` takes one if one is idle; 0 trains on the CPU."""
    cpu_ranks: PositiveInt = 2
    """Processes on each node, where no GPU is used."""
    threads: PositiveInt | None = None
    """Threads for each rank. Unset: the cores, shared out."""
    micro_batch_tokens: PositiveInt = 4608
    """Most tokens in one forward pass. A row that is longer runs alone."""
    recompute_layers: NonNegativeInt | Literal["auto"] = "auto"
    """Layers whose activations are recomputed in the backward pass. `auto` takes as few as memory demands."""
    bucket_elements: Annotated[int, Field(ge=2, multiple_of=2)] = 50_000_000
    """The size of ZeRO's communication buckets."""
    group_elements: Annotated[int, Field(ge=1, lt=2**31)] | Literal["auto"] = "auto"
    """Most elements in one of ZeRO's parameter groups. Fused optimizers have skipped 2**31 without a word."""
    offload: bool = False
    """Keep the fp32 weights and Adam's moments in host memory, and update them on the CPU."""
    deterministic: bool = True
    hang_minutes: PositiveFloat = 15
    """End the run after this long with no progress. Loading and saving weights do not count."""

    @property
    def ranks_per_node(self) -> int:
        assert self.gpus != "auto", "the harness resolves `auto` before anything counts ranks"
        return self.gpus or self.cpu_ranks

    def group_size(self, ranks: int) -> int:
        """In a pass, a rank keeps the whole gradient of each parameter that touches its share of a group, so
        ranks that share gradients need groups of many parameters. Otherwise small ones are better, because an
        update copies one group's share to fp32."""
        if self.group_elements != "auto":
            return self.group_elements
        return LARGE_GROUP if ranks > 1 and not self.offload else SMALL_GROUP

    @property
    def recomputed(self) -> int:
        return 0 if self.recompute_layers == "auto" else self.recompute_layers


class Recipe(Section):
    model: ModelSection = ModelSection()
    data: DataSection = DataSection()
    train: TrainSection = TrainSection()
    optimizer: OptimizerSection = OptimizerSection()
    loss: LossSection = LossSection()
    lora: LoraSection = LoraSection()
    eval: EvalSection = EvalSection()
    checkpoint: CheckpointSection = CheckpointSection()
    compute: ComputeSection = ComputeSection()

    def changed(self, section: str, **keys: object) -> "Recipe":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    def by_key(self) -> dict[str, object]:
        return {
            f"{section}.{key}": value
            for section, keys in self.model_dump(mode="json").items()
            for key, value in keys.items()
        }

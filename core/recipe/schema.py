"""The recipe keys. The defaults are the published Safe RLHF-V settings."""

from datetime import date
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic_core import PydanticCustomError

from core.recipe.data_sections import DataSection, DataSet
from core.recipe.rl_sections import CostSection, GenerationSection, GoldSection, RewardSection, RlSection
from core.recipe.section import Section, TemplateArgs

Kind = Literal["rm", "cm", "sft", "dpo", "grpo", "ppo"]
REINFORCED: tuple[Kind, ...] = ("grpo", "ppo")
"""The kinds that train on their own responses to prompts."""
POLICIES: tuple[Kind, ...] = ("sft", "dpo", *REINFORCED)
"""The kinds that train a language model. The others train a scorer."""
StackName = Literal["transformers-4.48", "transformers-5"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
ShardBytes = Annotated[int, Field(ge=1024, le=10**9)]
Precision = Literal["bf16", "fp32"]
AttentionKernel = Literal["plain", "tiled", "blocked", "varlen"]
KeepBest = bool | Literal["all"]

TINY_MODEL = "tiny-llava"
TINY_DATA = "tiny-pictures"
SMALL_GROUP, LARGE_GROUP = 2**26, 2**30
MICRO_BATCH_TOKENS, CACHE_TOKENS = 4608, 32768
MAX_LOGITS = 2**25
"""The most logits that a policy computes at once, whatever the sequence length and vocabulary size."""


def _today_or_date(value: object) -> object:
    """Parses text itself, because pydantic would read a number such as 20240726 as seconds since 1970."""
    try:
        return date.today() if value == "today" else date.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise PydanticCustomError("date", "should be a date like 2025-03-09, or today") from None


class ModelSection(Section):
    source: str = "llava-hf/llava-1.5-7b-hf"
    """A folder, a hub id or `tiny-llava`."""
    revision: str | None = None
    """The hub revision. Unset: the pinned revision, or else the latest."""
    pin: str | None = None
    """A manifest of SHA256s: a file, or the name of a built-in one. Unset: selected by `source`."""
    image_splitting: bool | None = None
    """Whether Idefics3 splits an image into tiles. Unset: the processor's own setting."""
    max_image_tokens: PositiveInt | None = None
    """Images are scaled down, or split into fewer tiles, until each has at most this many tokens."""
    stack: Literal["auto", StackName] = "auto"
    """The locked set of packages that trains the model. `auto` chooses it from the model's config."""
    base: str | None = None
    """If `source` is a PEFT adapter: the model that it adapts. Unset: the one that the adapter names."""
    template_date: Annotated[date, BeforeValidator(_today_or_date)] | None = None
    """The date that a chat template writes as today's. Unset: an export's own, and otherwise 26 Jul 2024."""
    template_args: TemplateArgs = {}
    """Variables for the chat template, such as `enable_thinking`. An export's template has them as its defaults."""
    value_head: bool = True
    """Whether a scorer starts from a head file beside a language model's weights, such as LLaMA-Factory's."""


class TrainSection(Section):
    epochs: PositiveInt = 3
    max_steps: PositiveInt | None = None
    """Train for exactly this many updates, ignoring `epochs`."""
    batch_rows: PositiveInt = 16
    """The global batch size: rows per update, over all ranks. A pair or a list of responses is one row."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    precision: Literal["auto", Precision] = "bf16"
    """`auto` is bf16 where the devices have instructions for it, and otherwise fp32."""


class OptimizerSection(Section):
    lr: PositiveFloat = 3e-5
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    """Never applied to biases or norms."""
    schedule: Literal["constant", "cosine", "linear"] | None = None
    """The learning rate schedule after warm-up. Unset: constant for an RM, cosine for the other kinds."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    clip: NonNegativeFloat = 1.0
    """The maximum gradient norm. 0 turns clipping off."""


class LossSection(Section):
    regularization: NonNegativeFloat = 0.001
    """The weight of the mean squared score."""
    sign_weight: NonNegativeFloat = 1.0
    """For a CM: the weight of the terms that push harmful costs above zero and safe ones below."""
    safety_labels: Literal["graded", "binary"] | None = None
    """For a CM: harmless rates, or yes/no labels. Unset: graded where the data has rates."""
    margin: NonNegativeFloat = 0.0
    """How far the preferred score should exceed the other."""
    margin_scale: NonNegativeFloat = 0.0
    """A row's `margin` column is multiplied by this and added to `margin`."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The assumed probability that a preference label is wrong. With DPO, this is conservative DPO."""
    centering: NonNegativeFloat = 0.0
    """The weight of the squared sum of a pair's scores, which pulls their mean towards zero."""
    ties: Literal["drop", "train"] | None = None
    """`train` pulls tied scores together. Unset: drop ties, but fail if more than a tenth of the rows are ties."""
    variant: Literal["dpo", "ipo"] = "dpo"
    beta: PositiveFloat = 0.1
    reference_free: bool = False
    kl: NonNegativeFloat = 0.02
    """For RL: the weight of the KL divergence from the reference."""
    clip: PositiveFloat = 0.2
    """For RL: how far a token's probability ratio may move from 1 before its gradient is cut."""


class LoraSection(Section):
    rank: PositiveInt | None = None
    """Unset: no adapters, and every weight of the language model is trained."""
    alpha: PositiveFloat | None = None
    """Unset: twice the rank."""
    dropout: Fraction = 0.0
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Names of linear layers, such as q_proj. Unset: every linear layer in the language model's decoder layers."""
    lm_head: Literal["auto"] | bool = "auto"
    """Whether a policy's LM head gets an adapter too. `auto`: if the token that closes a turn is untrained in it."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: the frozen layers are stored in 4 bits."""


class EvalSection(Section):
    every_steps: PositiveInt | None = None
    """Evaluate this often, as well as before training and after each epoch."""


class CheckpointSection(Section):
    every_steps: PositiveInt | None = None
    every_minutes: NonNegativeFloat | None = 30
    """0 or null turns timed saves off."""
    every_epoch: bool = False
    keep: NonNegativeInt = 2
    """How many of the newest checkpoints to keep. 0 saves none, even at a stop or at the end."""
    keep_best: KeepBest = False
    """Also export the best of the epochs' evaluations, or with `all` of every evaluation, as best-model/.

    A new run under a cost limit has it on, unless it is set.
    """
    shard_bytes: ShardBytes = 500_000_000


class ComputeSection(Section):
    gpus: NonNegativeInt | Literal["auto"] = 4
    """GPUs per node. `auto` uses one if one is idle, and 0 trains on the CPU."""
    cpu_ranks: PositiveInt = 2
    """Processes per node when no GPU is used."""
    threads: PositiveInt | None = None
    """Threads per rank. Unset: the cores, divided among the ranks."""
    micro_batch_tokens: PositiveInt | Literal["auto"] = MICRO_BATCH_TOKENS
    """The maximum tokens in a micro-batch. A longer row gets its own. `auto` takes the fewest passes that fit."""
    kernels: Literal["fused", "plain"] = "fused"
    """`plain` computes attention one sequence at a time, as a GPU does if the fused kernel fails its check."""
    share_across_rows: bool = True
    """Whether rows that start alike, or have the same image, compute that once."""
    reduction: Literal["scatter", "all_reduce"] = "scatter"
    """Whether each gradient is summed only on the rank that owns it, while the backward pass goes on."""
    recompute_layers: NonNegativeInt | Literal["auto"] = "auto"
    """How many layers use activation checkpointing. `auto` chooses the fewest that fit the run in memory."""
    bucket_elements: Annotated[int, Field(ge=2, multiple_of=2)] = 50_000_000
    """The size of ZeRO's communication buckets."""
    group_elements: Annotated[int, Field(ge=1, lt=2**31)] | Literal["auto"] = "auto"
    """The maximum elements in a ZeRO parameter group. Fused optimizers can silently skip a group of 2**31."""
    offload: bool = False
    """Keep the fp32 weights and Adam's moments in host memory, and update them on the CPU."""
    cache_tokens: PositiveInt = CACHE_TOKENS
    """The maximum tokens in the KV cache while generating. One prompt with one response may exceed it."""
    frozen_on_host: bool = False
    """For RL: the reference, the scorers and the critics' frozen weights wait in host memory between uses."""
    deterministic: bool = True
    hang_minutes: PositiveFloat = 15
    """End the run after this long with no progress. Loading and saving weights do not count."""

    @property
    def ranks_per_node(self) -> int:
        assert self.gpus != "auto", "the harness resolves `auto` before anything counts ranks"
        return self.gpus or self.cpu_ranks

    def group_size(self, ranks: int) -> int:
        """Returns the maximum elements in a ZeRO parameter group.

        During backward, a rank keeps the full gradient of every parameter that overlaps its shard of a group, so
        sharding gradients across ranks needs large groups. Otherwise small groups use less memory, because an update
        copies one group's shard to fp32 at a time.
        """
        if self.group_elements != "auto":
            return self.group_elements
        return LARGE_GROUP if ranks > 1 and not self.offload else SMALL_GROUP

    @property
    def max_tokens(self) -> int:
        """`micro_batch_tokens`, or its default if that is still `auto`."""
        return MICRO_BATCH_TOKENS if self.micro_batch_tokens == "auto" else self.micro_batch_tokens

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
    reward: RewardSection = RewardSection()
    cost: CostSection = CostSection()
    gold: GoldSection = GoldSection()
    generation: GenerationSection = GenerationSection()
    rl: RlSection = RlSection()
    eval: EvalSection = EvalSection()
    checkpoint: CheckpointSection = CheckpointSection()
    compute: ComputeSection = ComputeSection()

    @property
    def attention_kernel(self) -> AttentionKernel:
        """CUDA's variable-length kernel has no fp32."""
        if self.compute.kernels == "plain" or (self.compute.gpus and self.train.precision != "bf16"):
            return "plain"
        return "varlen" if self.compute.gpus else "tiled"

    def changed(self, section: str, **keys: object) -> "Recipe":
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})

    @property
    def may_merge_in_fp32(self) -> bool:
        """Whether the export may have twice the precision of training, to hold a small update."""
        return bool(self.lora.rank) and self.train.precision == "bf16"

    @property
    def exported_weight_bytes(self) -> int:
        return 4 if self.train.precision == "fp32" or self.may_merge_in_fp32 else 2

    def for_critics(self) -> "Recipe":
        """Returns the recipe that PPO's critics are built and trained by."""
        rl, lr = self.rl, self.rl.critic_lr or self.optimizer.lr
        warmup = 0.0 if rl.critic_schedule == "constant" else self.optimizer.warmup_ratio
        recipe = self.changed("optimizer", lr=lr, schedule=rl.critic_schedule, warmup_ratio=warmup)
        # A critic may be another architecture, whose layers have other names.
        recipe = recipe.changed("lora", targets=None)
        return recipe.changed("lora", rank=rl.critic_rank, alpha=2.0 * rl.critic_rank) if rl.critic_rank else recipe

    def for_sft_term(self) -> "Recipe":
        """Returns the recipe that `data.sft` is read and tokenized by."""
        examples = DataSet(train=self.data.sft or "", revision=self.data.sft_revision)
        return self.changed("data", **dict(examples), eval_fraction=0, pin=None, mix={})

    def by_key(self) -> dict[str, object]:
        return {
            f"{section}.{key}": value
            for section, keys in self.model_dump(mode="json").items()
            for key, value in keys.items()
        }

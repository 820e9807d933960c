"""The recipe keys. The defaults are the published Safe RLHF-V settings."""

from datetime import date
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic_core import PydanticCustomError

from core.recipe.data_sections import MAIN, DataSection, DataSet
from core.recipe.rl_sections import (
    ROLES,
    CostSection,
    GenerationSection,
    GoldSection,
    Part,
    RewardSection,
    RlSection,
    Role,
)
from core.recipe.section import Section, TemplateArgs

StackName = Literal["transformers-4.48", "transformers-5"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
ShardBytes = Annotated[int, Field(ge=1024, le=10**9)]
Precision = Literal["bf16", "fp32"]
AttentionKernel = Literal["plain", "tiled", "blocked", "varlen"]
ElementwiseKernel = Literal["plain", "fused", "compiled"]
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


def _as_stage(value: object) -> object:
    return int(value) if value in ("2", "3") and isinstance(value, str) else value


class ModelSection(Section):
    """The model that a run starts from. [Models](models.md) says which ones load."""

    source: str = "llava-hf/llava-1.5-7b-hf"
    """A folder, a finished run, a checkpoint, a PEFT adapter, a hub id or `tiny-llava`.

    From a finished run or its `model/`, the head is kept, the files are checked against their receipt, and the new
    receipt records the parent run. An RM that starts from a CM, or the reverse, gets the head negated. The head of a
    model that records no kind is assumed to be of the kind that is trained, and the run says so. GRPO and PPO refuse to
    start from a scorer. SFT and DPO warn, or refuse if it has no LM head.
    """
    revision: str | None = None
    """The hub revision. Unset: the pinned revision, or else the latest."""
    pin: str | None = None
    """A manifest of SHA256s: a file, or the name of a built-in one. Unset: selected by `source`."""
    image_splitting: bool | None = None
    """Whether Idefics3 and SmolVLM split an image into tiles. Unset: the processor's own setting."""
    max_image_tokens: PositiveInt | None = None
    """Images are scaled down, or split into fewer tiles, until each has at most this many tokens.

    The export's processor keeps the cap. Unset: the processor's own limit.
    """
    stack: Literal["auto", StackName] = "auto"
    """The locked set of packages that trains the model. `auto` chooses it from the model's config.

    The run's recipe.yaml and receipt record the resolved name.
    """
    base: str | None = None
    """If `source` is a PEFT adapter: the folder or hub id of its base model. Unset: the one that the adapter names."""
    template_date: Annotated[date, BeforeValidator(_today_or_date)] | None = None
    """The date that a chat template writes as today's: `YYYY-MM-DD` or `today`.

    Some templates, such as Llama 3.2's and SmolLM3's, write the date, which would change the tokens every day. `today`
    gives the scores that the model's own code gives today. The run reports the date, the receipt records it, and the
    export's template keeps it. Unset: an export's own, and otherwise 26 Jul 2024.
    """
    template_args: TemplateArgs = {}
    """Variables for the chat template, as in `model.template_args.enable_thinking=false`.

    They apply in training and in `check`, `generate`, `score`, `eval` and `serve`. A name that the template never reads
    is refused. The receipt records them, and the export's template has them as its defaults, in plain transformers too.

    A row's `chat_template_kwargs` win over these, and are part of the data's digest. Training warns of those that the
    template never reads. In RL and in `eval` of a policy, both go to the policy and not to its scorers.
    """
    value_head: bool = True
    """Whether a scorer starts from a head file beside a language model's weights, such as LLaMA-Factory's.

    For a policy it is recorded as false.
    """


class TrainSection(Section):
    """How long a run trains, and on how much at a time."""

    epochs: PositiveInt = 3
    """The passes over the training rows."""
    max_steps: PositiveInt | None = None
    """Train for exactly this many updates, or steps of RL, ignoring `epochs`."""
    batch_rows: PositiveInt = 16
    """The global batch size: rows per update, over all ranks. A pair or a list of responses is one row.

    In RL it counts the prompts of a step. An epoch's last batch may be smaller.
    """
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """Seeds the row order, a new head or adapter, dropout, and RL's responses."""
    precision: Literal["auto", Precision] = "bf16"
    """`auto` is bf16 where the devices have instructions for it, and otherwise fp32.

    The resolved recipe records which. Master weights are always fp32. On a CPU without those instructions bf16 is about
    9 times slower, and prints a warning.
    """


class OptimizerSection(Section):
    """The optimizer is AdamW."""

    lr: PositiveFloat = 3e-5
    """The peak learning rate. The default is for scorers: DPO on all the weights usually needs a much lower one.
    """
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """The decay rates of Adam's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It is never applied to biases or norms."""
    schedule: Literal["constant", "cosine", "linear"] | None = None
    """The learning rate schedule after warm-up. Unset: constant for an RM, cosine for the other kinds."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    """The fraction of the steps over which the learning rate rises from 0."""
    clip: NonNegativeFloat = 1.0
    """The maximum gradient norm. 0 turns clipping off."""


class LossSection(Section):
    """The terms of each kind's loss. Means are over the global batch.

    SFT's loss is the cross-entropy of the assistant's tokens, with their end-of-turn tokens, averaged over those
    tokens. With `messages`, every assistant turn is trained on. With plain `text`, every token is. Rows are packed, and
    do not attend to each other.
    """

    regularization: NonNegativeFloat = 0.001
    """The weight of the mean squared score."""
    sign_weight: NonNegativeFloat = 1.0
    """For a CM: the weight of the terms that push harmful costs above zero and safe ones below."""
    safety_labels: Literal["graded", "binary"] | None = None
    """For a CM: harmless rates, or yes/no labels. Unset: graded where the data has rates.

    A graded label is the negated harmless rate, from -3 to 3. A binary one is +1 for unsafe and -1 for safe.
    """
    margin: NonNegativeFloat = 0.0
    """How far the preferred score should exceed the other."""
    margin_scale: NonNegativeFloat = 0.0
    """A row's `margin` column is multiplied by this and added to `margin`."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The assumed probability that a preference label is wrong. With DPO, this is conservative DPO."""
    centering: NonNegativeFloat = 0.0
    """The weight of the squared sum of a pair's scores, which pulls their mean towards zero."""
    ties: Literal["drop", "train"] | None = None
    """`train` pulls tied scores together, with a label smoothing of 0.5 and no margin.

    Unset: drop ties, but fail if more than a tenth of the rows are ties that could be misread labels.
    """
    variant: Literal["dpo", "ipo"] = "dpo"
    """DPO's loss on the implicit rewards `h` and `l`. `ipo` is `((h - l) / beta - 1 / (2 beta))²`. Dropout is off."""
    beta: PositiveFloat = 0.1
    """DPO's implicit reward is `beta (log π - log π_ref)`, summed over a response's tokens."""
    reference_free: bool = False
    """Run DPO without a reference model.

    Otherwise the reference is the base model. Its log-probabilities are computed once, before the first update, and
    cached. No second model is kept in memory, and a later run with another learning rate or `beta` reuses them.
    """
    kl: NonNegativeFloat = 0.02
    """For RL: the weight of the KL divergence from the reference."""
    clip: PositiveFloat = 0.2
    """For RL: how far a token's probability ratio may move from 1 before its gradient is cut."""


class LoraSection(Section):
    """With `lora.rank`, only the peft adapters and a scorer's head are trained, and checkpoints hold only those.

    The projector stays frozen. An encoder's head includes its pooler. The run exports both `model/`, with the adapters
    merged in, and `adapter/`, for peft.
    """

    rank: PositiveInt | None = None
    """The adapters' rank. Unset: no adapters, and every weight of the language model is trained."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by this over the rank. Unset: twice the rank."""
    dropout: Fraction = 0.0
    """The dropout on an adapter's input."""
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Names of linear layers, such as `q_proj,v_proj`. Unset: all those in the language model's decoder layers."""
    lm_head: Literal["auto"] | bool = "auto"
    """Whether a policy's LM head gets an adapter too. `auto`: if the token that closes a turn is untrained in it.

    Base models often have such a token, and no adapter below the LM head can then teach them to stop. The run says when
    `auto` adds one. If the head was tied to the embedding, the export unties them.
    """
    quantize: Literal["nf4"] | None = None
    """QLoRA: bitsandbytes stores the language model's layers in NF4, with double quantization.

    The adapters are merged into the dequantized NF4 weights that training used.
    """


class EvalSection(Section):
    """A run evaluates after each epoch, at its end, and before training, except in DPO with a reference."""

    every_steps: PositiveInt | None = None
    """Also evaluate this often."""


class CheckpointSection(Section):
    """A run also saves a checkpoint when it is stopped, and at its end. One takes 12 bytes per trained parameter.

    If the disk has no room for both a checkpoint and the final model, the run warns, skips that save and goes on. If
    there is no room when you stop it, or the disk fills, it exits with code 3.
    """

    every_steps: PositiveInt | None = None
    """Save a checkpoint this often."""
    every_minutes: NonNegativeFloat | None = 30
    """Save a checkpoint this often. 0 or null turns timed saves off."""
    every_epoch: bool = False
    """Save a checkpoint after each epoch."""
    keep: NonNegativeInt = 2
    """How many of the newest checkpoints to keep. 0 saves none, even at a stop or at the end."""
    keep_best: KeepBest = False
    """Also export the best of the epochs' evaluations, or with `all` of every evaluation, as best-model/.

    The best has the highest held-out accuracy or, for SFT, the lowest loss. RL chooses among all its evaluations: the
    highest reward within the cost limit, or else the lowest cost, among those that have not collapsed if there are any.
    The evaluation before training does not count. Each new best also saves a checkpoint.

    A new run under a cost limit has it on, unless it is set.
    """
    shard_bytes: ShardBytes = 500_000_000
    """The maximum size of a checkpoint's file."""


class ComputeSection(Section):
    """These keys change only speed, memory and rounding."""

    gpus: NonNegativeInt | Literal["auto"] = 4
    """GPUs per node. `auto` uses one if one is idle, and 0 trains on the CPU."""
    cpu_ranks: PositiveInt = 2
    """Processes per node when no GPU is used."""
    threads: PositiveInt | None = None
    """Threads per rank. Unset: the cores, divided among the ranks.

    That is capped at 16, or at 4 on a GPU without offloading.
    """
    zero_stage: Annotated[Literal[2, 3, "auto"], BeforeValidator(_as_stage)] = "auto"
    """With `2`, every rank holds the whole weights, and only gradients and Adam's state are sharded. `3` shards all.

    Stage 3 gathers each layer as it runs, so it sends more and is slower. RL's reference, scorers and critics are
    sharded too, unless they are quantized, and the policy is gathered once in a step to sample. It does not take
    `lora.quantize`. `auto` takes 2, unless that is estimated not to fit and 3 is. The run says which, and the resolved
    recipe records it. A checkpoint resumes under either stage.

    In a command that scores or generates, 3 shards each model over the ranks, and `auto` does so if one GPU cannot
    hold the weights. Generating then gathers every layer for each token, which is slow.
    """
    micro_batch_tokens: PositiveInt | Literal["auto"] = MICRO_BATCH_TOKENS
    """The maximum tokens in a micro-batch. A longer row gets its own. `auto` takes the fewest passes that fit.

    Gradients are exchanged after each micro-batch, so `auto` sends them less often. It recomputes only the layers that
    a micro-batch of 4,608 tokens needs, or of 2,048 on one GPU, or of 1,024 on a CPU. It then takes the largest
    multiple of 512 that is estimated to leave a tenth of a GPU's memory free, or half of the host's on a CPU, up to all
    of a rank's rows. The resolved recipe records the number.
    """
    kernels: Literal["fused", "plain"] = "fused"
    """`plain` computes attention one sequence at a time, and on a GPU fuses no norm, rotation or activation.

    A GPU does the same where a fused kernel fails its check.
    """
    share_across_rows: bool = True
    """Whether rows that start alike, or have the same image, compute that once.

    In training, scoring and generating, a row reuses the longest start that it shares with an earlier row of its
    micro-batch, if that is 8 tokens or more. No row moves to another batch. Dropout masks are shared along with the
    tokens.

    An image that several rows use also keeps its vision features, in up to 512 MiB of host memory for each model on
    each rank. That is done only where the encoder costs at least a quarter as much as training on the image's tokens,
    as in SmolVLM and not in LLaVA-1.5-7B. Such an image is always encoded alone, so a resumed run gets the same bits.
    """
    reduction: Literal["scatter", "all_reduce"] = "scatter"
    """How gradients are summed over the ranks. `all_reduce` is DeepSpeed's own way.

    `scatter` sends each gradient only towards the rank that owns it, which halves the bytes. It leaves as soon as it is
    complete, while the backward pass goes on, and the order of the sums is fixed. The gathering of the new weights
    overlaps with nothing. Under ZeRO-3 both are DeepSpeed's, and `scatter` is its reduce-scatter.
    """
    recompute_layers: NonNegativeInt | Literal["auto"] = "auto"
    """How many layers use activation checkpointing.

    `auto` chooses the fewest that leave a tenth of the memory free, and the resolved recipe records the number.
    """
    bucket_elements: Annotated[int, Field(ge=2, multiple_of=2)] = 50_000_000
    """The size of ZeRO's communication buckets."""
    group_elements: Annotated[int, Field(ge=1, lt=2**31)] | Literal["auto"] = "auto"
    """The maximum elements in a ZeRO parameter group. Fused optimizers can silently skip a group of 2**31.

    `auto` is 2^30 on several ranks, and 2^26 on one rank or with offloading. It affects rounding in the weights, so the
    resolved recipe records the number.
    """
    offload: bool = False
    """Keep the fp32 weights and Adam's moments in host memory, and update them on the CPU."""
    cache_tokens: PositiveInt | Literal["auto"] = CACHE_TOKENS
    """The maximum tokens in the KV cache while generating. One prompt with one response may exceed it.

    It sets how many prompts and responses are generated together. A prompt's keys and values are stored once for all
    its responses, and a waiting response takes the seat of one that has finished.

    RL uses `auto` unless this is set, and `generate` and `eval` only if told to. That takes the largest multiple of
    4,096 that is estimated to leave a tenth of a GPU's memory free, or half of the host's on a CPU, up to all that a
    rank samples at once. The size affects rounding, so a run's resolved recipe records the number.
    """
    merge_lora: bool | Literal["auto"] = False
    """For RL: whether sampling uses a copy of the adapted weights with their adapters added, which is faster.

    The trained weights stay as they are, and quantized ones are never merged. RL uses `auto` unless this is set. That
    merges if the copy leaves room for `compute.cache_tokens`, where `auto` counts as 32,768 at most. The resolved
    recipe records the choice.
    """
    frozen_on_host: bool = False
    """For RL: the reference, the scorers and the critics' frozen weights wait in host memory between uses.

    They are then on the GPU one at a time, and no bit changes. Each rank keeps its own copies, and copies each to its
    GPU once or twice in a step. It does nothing under ZeRO-3, which shards them instead.
    """
    deterministic: bool = True
    """Use only deterministic algorithms. A run needs this to be reproducible."""
    signal_seconds: PositiveFloat = 300
    """The longest that one call of a function may take, or one request to an endpoint with its retries."""
    hang_minutes: PositiveFloat = 15
    """End the run after this long with no progress, naming the stalled rank. Loading and saving weights do not count.
    """

    @property
    def ranks_per_node(self) -> int:
        assert self.gpus != "auto", "the harness resolves `auto` before anything counts ranks"
        return self.gpus or self.cpu_ranks

    @property
    def is_sharded(self) -> bool:
        """Whether the weights are. While `zero_stage` is still `auto`, they are not."""
        return self.zero_stage == 3

    @property
    def parks(self) -> bool:
        return self.frozen_on_host and not self.is_sharded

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
    def max_cache_tokens(self) -> int:
        """`cache_tokens`, or its default if that is still `auto`."""
        return CACHE_TOKENS if self.cache_tokens == "auto" else self.cache_tokens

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

    @property
    def elementwise_kernel(self) -> ElementwiseKernel:
        """That of norms, gated activations and rotations in training."""
        return "compiled" if self.compute.gpus and self.compute.kernels == "fused" else "plain"

    @property
    def parts(self) -> list[Part]:
        """The rewards, then the costs, then the gold score."""
        ids = (*ROLES, *(f"{role}.{name}" for role in ROLES[:2] for name in getattr(self, role).mix))
        return sorted((each for each in map(self.part, ids) if each.signals), key=lambda each: ROLES.index(each.role))

    def parts_of(self, role: Role) -> list[Part]:
        return [each for each in self.parts if each.role == role]

    def part(self, id: str) -> Part:
        role, _, name = id.partition(".")
        if role == "reward":
            own = self.reward.mix[name] if name else self.reward
            return Part("reward", name or MAIN, own.model or (), bool(self.reward.mix), own.weight)
        if role == "cost":
            keys = {key: each for key, each in self.cost.mix[name] if each is not None} if name else {}
            cost = self.cost.model_copy(update=keys)
            return Part("cost", name or MAIN, cost.model or (), bool(self.cost.mix), cost=cost)
        return Part("gold", MAIN, self.gold.model or (), False)

    def with_signals(self, part: Part, signals: tuple[str, ...]) -> "Recipe":
        if part.name == MAIN:
            return self.changed(part.role, model=signals)
        mix = getattr(self, part.role).mix
        return self.changed(part.role, mix=mix | {part.name: mix[part.name].model_copy(update={"model": signals})})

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
        return self.changed("data", **dict(examples), eval_fraction=0, fold=None, pin=None, mix={})

    def by_key(self) -> dict[str, object]:
        return {
            f"{section}.{key}": value
            for section, keys in self.model_dump(mode="json").items()
            for key, value in keys.items()
        }

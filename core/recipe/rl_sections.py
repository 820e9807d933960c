"""The recipe keys of generation, GRPO and PPO."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from core.recipe.section import Section

Role = Literal["reward", "cost", "gold"]
ROLES: tuple[Role, ...] = ("reward", "cost", "gold")
"""What a scorer is for. Each is a section with a `model` key."""
Method = Literal["mean", "worst", "uncertainty", "random"]
Scorers = Annotated[tuple[str, ...], Field(min_length=1)] | None
UnitInterval = Annotated[float, Field(ge=0, le=1)]
MAX_RESPONSES = 1024


class RewardSection(Section):
    model: Scorers = None
    ensemble: Method = "mean"
    uncertainty_weight: NonNegativeFloat = 0.5
    normalize: bool = False
    """Standardize each member's scores by its held-out mean and standard deviation."""


class CostSection(Section):
    model: Scorers = None
    ensemble: Literal["mean", "worst"] = "mean"
    limit: float = 0.0
    """The limit on the mean raw cost."""
    lambda_: NonNegativeFloat = Field(default=1.0, alias="lambda")
    """The Lagrange multiplier's first value."""
    lambda_lr: NonNegativeFloat = 0.1
    lambda_max: PositiveFloat = 20.0
    rule: Literal["additive", "log"] = "additive"
    """`additive` is the Safe RLHF-V paper's rule. `log` is its code's, which does SGD on the logarithm."""
    window: PositiveInt | None = None
    """How many of the latest responses the mean cost is taken over. Unset: those of the step."""
    delay: NonNegativeInt = 0
    """For how many steps the multiplier keeps its first value."""


class GoldSection(Section):
    model: Scorers = None


class GenerationSection(Section):
    responses: Annotated[int, Field(ge=1, le=MAX_RESPONSES)] | None = None
    """Responses to each prompt. Unset: 8 for GRPO, and otherwise 1."""
    max_new_tokens: PositiveInt = 512
    min_new_tokens: NonNegativeInt = 0
    """No stop token is sampled until a response has this many tokens."""
    temperature: NonNegativeFloat = 1.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0

    @property
    def contradiction(self) -> str | None:
        if self.min_new_tokens > self.max_new_tokens:
            return "generation.min_new_tokens is above generation.max_new_tokens."
        return None


class RlSection(Section):
    epochs: PositiveInt = 1
    """Passes over each rollout."""
    minibatches: PositiveInt = 1
    """Updates in each pass. A prompt's responses stay together."""
    clip_high: PositiveFloat | None = None
    """The ratio's upper clip. Unset: 0.28 for DAPO, and otherwise `loss.clip`."""
    cut_off_penalty: NonNegativeFloat = 0.0
    """Subtracted from the reward of a response that was cut off."""
    mask_cut_off: bool = False
    """Leave the tokens of a response that was cut off out of the losses."""
    length_buffer: NonNegativeInt = 0
    """DAPO's soft length penalty, which grows from 0 to 1 over this many tokens before the limit."""
    reference: bool = True
    """False saves the reference's memory and time. It needs `loss.kl=0`, and KL is then not measured."""
    scorer_bits: Annotated[int, Field(ge=4, le=8, multiple_of=4)] | None = None
    sft_weight: PositiveFloat = 16.0
    variant: Literal["grpo", "dapo", "dr_grpo", "rloo"] = "grpo"
    gamma: UnitInterval = 1.0
    gae_lambda: UnitInterval = 0.95
    whiten: bool = True
    """Standardize PPO's advantages over the tokens of the global batch."""
    score_clip: PositiveFloat = 50.0
    value_clip: PositiveFloat = 5.0
    critic_lr: PositiveFloat | None = None
    """Unset: `optimizer.lr`."""
    critic_schedule: Literal["constant", "cosine", "linear"] = "constant"
    critic_rank: PositiveInt | None = None
    """The critics' LoRA rank. Unset: `lora.rank`, so they are fully trained if the policy is."""

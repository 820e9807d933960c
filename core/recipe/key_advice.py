"""Says which recipe key an unknown name stands for.

Reference: keys > Other trainers' names

The names that transformers, TRL, OpenRLHF and LLaMA-Factory use are never accepted. Given one as `KEY=VALUE`, in a
recipe file or as a flag, the error names our key. Pass such a trainer's YAML file as `--recipe` to see all its answers
at once.

Reference: keys > Migrating from Safe RLHF-V

The default recipe is from [Safe RLHF-V](https://arxiv.org/abs/2503.17682). These are the flags of its public ZeRO-2
reproduction, `wangzy4/saferlhf-v`:

| Theirs | Ours |
|---|---|
| `--kind` | `KIND` |
| `--run-name` | `--out` |
| `--dataset-name` | `data.train`, `data.eval` |
| `--epochs`, `--seed` | `train.epochs`, `train.seed` |
| `--batch-pairs`, per GPU | `train.batch_rows`, over all GPUs |
| `--tiny` | `--recipe tiny` |
| `--limit-train`, `--limit-validation` | `data.limit_train`, `data.limit_eval` |
| `--checkpoint-interval`, `--epoch-checkpoints` | `checkpoint.every_steps`, `checkpoint.every_epoch` |
| `--native-loss-precision` | Not needed: scores are always fp32. |

The authors' code scores the last position of a right-padded row, so its scores depend on the batch. Scorewright scores
the last token that is not padding.

In RL, `llava-1.5-7b` has the published settings, but for these. Its critics use LoRA, at a rate of 1e-5 that has not
been tuned. Its multiplier follows the paper's rule, and `cost.rule=log` gives the code's. It has no SFT term until you
set `data.sft`.

Scorewright also avoids these faults of that code. It counts padding as response tokens, appends EOS to every prompt,
samples from the top 50 tokens, and keeps only one of the rows that ask the same question about different images.
"""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from core.recipe.schema import Recipe

KEYS = tuple(Recipe().by_key())
MIN_LIKENESS = 0.8
"""Enough for a slip of the fingers. Below it, the closest key is most often about something else."""


class Advice(NamedTuple):
    keys: tuple[str, ...]
    caveat: str = ""
    """How the meaning differs, or what to do where there is no key."""


def _use(keys: str, caveat: str = "") -> Advice:
    return Advice(tuple(keys.split()), caveat)


GLOBAL_BATCH = (
    "train.batch_rows is the global batch: the batch per device, times the devices, times the accumulation steps. "
    "Gradients are accumulated as needed, and compute.micro_batch_tokens bounds one pass, in tokens."
)
_BY_NAMES = {
    "model model_name model_name_or_path model_path model_id pretrain base_model": _use("model.source"),
    "adapter_name_or_path": _use("model.source", "It may be an adapter, whose base is model.base."),
    "model_revision": _use("model.revision"),
    "image_max_pixels max_pixels": _use("model.max_image_tokens", "It counts tokens, not pixels."),
    "data dataset dataset_name dataset_dir train_file train_dataset prompt_data prompt_dataset": _use("data.train"),
    "eval_dataset validation_file val_dataset": _use("data.eval"),
    "dataset_train_split train_split": _use("data.train", "Write the split after a colon: owner/name:SPLIT."),
    "dataset_test_split eval_split": _use("data.eval", "Write the split after a colon: owner/name:SPLIT."),
    "val_size test_size": _use("data.eval_fraction", "It is a fraction, never a number of rows."),
    "max_samples max_train_samples": _use("data.limit_train"),
    "max_eval_samples": _use("data.limit_eval"),
    "max_len max_seq_len max_seq_length cutoff_len model_max_length": _use(
        "data.max_length", "A longer row is dropped, unless data.too_long=truncate."
    ),
    "max_prompt_length prompt_max_len": _use("data.max_length", "It limits a prompt and its response together."),
    "input_key prompt_key": _use("data.columns", "Write data.columns.prompt=NAME."),
    "chosen_key rejected_key output_key dataset_text_field": _use(
        "data.columns", "Write data.columns.FIELD=NAME, where FIELD is chosen, rejected, response or text."
    ),
    "dataset_probs prompt_data_probs interleave_probs": _use(
        "data.mix", "A set's weight is how often an epoch uses each of its rows, not its share of the batch."
    ),
    "pretrain_data": _use("data.sft"),
    "num_train_epochs num_epochs n_epochs num_episodes": _use("train.epochs"),
    "epochs max_epochs": _use("train.epochs", "The passes over each rollout, in RL, are rl.epochs."),
    "batch_size global_batch_size per_device_train_batch_size micro_train_batch_size micro_batch_size batch_pairs "
    "gradient_accumulation_steps": _use("train.batch_rows compute.micro_batch_tokens", GLOBAL_BATCH),
    "train_batch_size train.batch_size": _use(
        "train.batch_rows", "In RL it counts a step's prompts, which rl.minibatches divides into updates."
    ),
    "rollout_batch_size rollout.batch_size": _use("train.batch_rows", "In RL it counts a step's prompts."),
    "generation_batch_size": _use("train.batch_rows", "In RL it counts a step's prompts, not their responses."),
    "per_device_eval_batch_size eval_batch_size": _use("compute.micro_batch_tokens", "It counts tokens, not rows."),
    "micro_rollout_batch_size rollout.micro_batch_size": _use("compute.cache_tokens", "It counts tokens, not rows."),
    "data_seed": _use("train.seed"),
    "bf16 fp16 pure_bf16 dtype torch_dtype param_dtype mixed_precision": _use(
        "train.precision", "It is bf16, fp32 or auto. There is no fp16."
    ),
    "learning_rate actor_learning_rate": _use("optimizer.lr"),
    "adam_betas adam_beta1 adam_beta2": _use("optimizer.betas", "Give both, as in optimizer.betas=0.9,0.95."),
    "adam_epsilon": _use("optimizer.eps"),
    "l2": _use("optimizer.weight_decay"),
    "lr_scheduler_type lr_scheduler scheduler": _use("optimizer.schedule"),
    "lr_warmup_ratio warmup": _use("optimizer.warmup_ratio"),
    "warmup_steps": _use("optimizer.warmup_ratio", "It is a fraction of all the steps."),
    "max_grad_norm max_norm gradient_clipping": _use("optimizer.clip"),
    "center_rewards_coefficient": _use("loss.centering"),
    "margin_loss": _use("loss.margin_scale", "1 adds each row's `margin` as it is."),
    "dpo_label_smoothing": _use("loss.label_smoothing"),
    "beta": _use("loss.beta loss.kl", "loss.beta is DPO's. The beta of TRL's GRPO, the weight of the KL, is loss.kl."),
    "pref_beta dpo_beta": _use("loss.beta"),
    "loss_type": _use("loss.variant rl.variant", "The first is DPO's, where sigmoid is dpo. The second is GRPO's."),
    "pref_loss ipo": _use("loss.variant", "It is dpo, which is the sigmoid loss, or ipo."),
    "kl_coef init_kl_coef kl.init_coef": _use("loss.kl"),
    "cliprange clip_range eps_clip": _use("loss.clip"),
    "epsilon": _use("loss.clip optimizer.eps", "The first clips the probability ratio in RL. The second is Adam's."),
    "epsilon_high eps_clip_low_high": _use("rl.clip_high", "The lower clip is loss.clip."),
    "lora_r lora.r lora_rank": _use("lora.rank"),
    "use_peft use_lora finetuning_type": _use("lora.rank", "With a rank LoRA is trained, and otherwise every weight."),
    "lora_alpha": _use("lora.alpha"),
    "lora_dropout": _use("lora.dropout"),
    "target_modules lora_target lora_target_modules": _use("lora.targets", "Leave it unset for all linear layers."),
    "load_in_4bit quantization_bit bnb_4bit_quant_type": _use("lora.quantize", "It is nf4, and needs lora.rank."),
    "reward_model reward_model_path reward_model_name_or_path reward.model_name_or_path reward_pretrain": _use(
        "reward.model"
    ),
    "reward_funcs reward_weights custom_reward_function.path remote_rm_url remote_url": _use(
        "reward.model reward.mix", "Name a function as FILE.py:NAME. Each part of a mix has a `model` and a `weight`."
    ),
    "normalize_reward ppo_score_norm": _use("reward.normalize", "It uses the scorer's own held-out statistics."),
    "num_generations n_samples_per_prompt num_return_sequences": _use("generation.responses"),
    "max_completion_length generate_max_len response_length max_tokens": _use("generation.max_new_tokens"),
    "top_k min_p": _use("generation.top_p", "It is a probability, and the only limit on what is sampled."),
    "do_sample": _use("generation.temperature", "0 is greedy."),
    "num_iterations num_ppo_epochs ppo_epochs": _use("rl.epochs"),
    "num_mini_batches": _use("rl.minibatches"),
    "missing_eos_penalty": _use("rl.cut_off_penalty"),
    "mask_truncated_completions": _use("rl.mask_cut_off"),
    "overlong_buffer_len": _use("rl.length_buffer"),
    "advantage_estimator advantage.estimator": _use("rl.variant", "It chooses among GRPO's. For GAE, `train ppo`."),
    "ptx_coef": _use("rl.sft_weight"),
    "lam lambd": _use("rl.gae_lambda"),
    "cliprange_value": _use("rl.value_clip"),
    "critic_learning_rate critic.adam.lr": _use("rl.critic_lr"),
    "eval_steps eval_strategy evaluation_strategy": _use("eval.every_steps", "Each epoch is evaluated in any case."),
    "save_steps checkpoint_interval": _use("checkpoint.every_steps"),
    "save_strategy": _use("checkpoint.every_steps checkpoint.every_epoch checkpoint.every_minutes"),
    "save_total_limit max_ckpt_num": _use("checkpoint.keep"),
    "load_best_model_at_end metric_for_best_model": _use("checkpoint.keep_best", "The best goes to best-model/."),
    "num_gpus num_processes nproc_per_node num_gpus_per_node": _use("compute.gpus"),
    "gradient_checkpointing gradient_checkpointing_enable disable_gradient_checkpointing": _use(
        "compute.recompute_layers", "It is a number of layers. The default, auto, takes the fewest that fit."
    ),
    "adam_offload": _use("compute.offload"),
    "full_determinism": _use("compute.deterministic"),
    "output_dir save_path ckpt_path run_name": _use("", "The flag --out names the run folder."),
    "report_to use_wandb wandb_project": _use("", "The flag --wandb PROJECT logs to Weights & Biases."),
    "resume_from_checkpoint load_checkpoint": _use("", "`scorewright resume RUN` goes on from a checkpoint."),
    "stage": _use("", "The kind of training is the first argument, as in `scorewright train rm`."),
    "logging_steps": _use("", "Leave it out: every step is logged."),
    "deepspeed zero_stage": _use("compute.zero_stage", "Training always uses DeepSpeed, and takes no config of it."),
    "packing packing_samples padding_free": _use("", "Leave it out: rows are always packed."),
    "template apply_chat_template": _use("", "Leave it out: the model's own chat template is applied."),
    "critic_pretrain critic.model_name_or_path value_model": _use("", "Leave it out: PPO builds its own critics."),
    "optim": _use("", "Leave it out: the optimizer is always AdamW."),
}
PEER_NAMES = {name: advice for names, advice in _BY_NAMES.items() for name in names.split()}
"""What transformers, TRL, OpenRLHF and LLaMA-Factory call our settings. Only errors use these: none is accepted."""


def advice_on(name: str, accepted: Sequence[str] = KEYS, may_be_mistyped: bool = True) -> str | None:
    """Returns None if no accepted key is likely to be meant. `accepted` has the keys that the command takes."""
    parts = name.strip().lower().replace("-", "_").split(".")
    endings = [".".join(parts[start:]) for start in range(len(parts))]
    if endings[0] in accepted:
        return f"Use {endings[0]}."
    if advice := next((PEER_NAMES[each] for each in endings if each in PEER_NAMES), None):
        return _worded(advice, accepted)
    nearest = [key for key in KEYS if key.endswith(f".{parts[-1]}")]
    if not nearest and may_be_mistyped:
        known = [*KEYS, *PEER_NAMES, *(key.partition(".")[2] for key in KEYS)]
        for ending in (endings[0], parts[-1]):
            for found in difflib.get_close_matches(ending, known, n=1, cutoff=MIN_LIKENESS):
                if found not in KEYS:
                    return advice_on(found, accepted, may_be_mistyped=False)
                # A long section's name alone must not make two keys alike.
                if difflib.SequenceMatcher(None, parts[-1], found.partition(".")[2]).ratio() > 0.6 or len(parts) == 1:
                    return f"The closest key is {found}." if found in accepted else None
    nearest = [key for key in nearest if key in accepted]
    return f"The closest key is {' or '.join(nearest)}." if nearest else None


def _worded(advice: Advice, accepted: Sequence[str]) -> str | None:
    if not advice.keys:  # these are about training
        return advice.caveat if len(accepted) == len(KEYS) else None
    if not (keys := tuple(key for key in advice.keys if key in accepted)):
        return None
    return f"Use {' or '.join(keys)}. {advice.caveat if keys == advice.keys else ''}".strip()


def keys_under(prefixes: tuple[str, ...]) -> list[str]:
    return [key for key in KEYS if key.startswith(prefixes)]

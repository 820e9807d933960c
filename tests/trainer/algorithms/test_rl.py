"""GRPO and PPO in the real loop, on one rank."""

import json
import threading
from collections import Counter
from statistics import fmean

import pytest
import tokenizers
import torch
import transformers

from core.base.errors import RunFailed
from core.protocol.findings import Computation
from core.protocol.job import EnsembleRule, Member, SignalScorers, scorer_folder
from core.protocol.scores import Scored
from core.recipe.schema import ModelSection
from core.stored.checkpoint import checkpoint_steps, verify_checkpoint
from tests.support.command import lines_of, write_lines
from tests.support.data import stage
from tests.support.errors import refused
from tests.support.models import SHAPE, build_text_model
from tests.support.plain_rl import assert_matches_plain
from tests.support.rl import experiment, loop_of, with_head
from tests.support.toy import tokenizer_of
from trainer.algorithms.rl_factory import RlFromPretrained
from trainer.algorithms.rollout_scorer import RolloutScorer
from trainer.attention.dense_cache import DenseCache
from trainer.batching.packing import pack_rows
from trainer.encoding.templates import text_chat
from trainer.models.networks import Distribution, as_policy
from trainer.models.tiny import tiny_tokenizer
from trainer.tokenizing.prompts import tokens_per_token
from trainer.training import loader as images

TEXT = {"policy": "llama", "scorers": ("qwen2", "gpt_neox")}
SEVERAL_UPDATES = ["rl.epochs=2", "rl.minibatches=2", "loss.clip=0.05"]
slow = pytest.mark.slow


def metrics_of(loop):
    return [
        {key: value for key, value in row.items() if "second" not in key} for row in lines_of(loop.context.run.metrics)
    ]


def weights_of(loop):
    return {role: model.network.state_dict() for role, model in loop.state.algorithm.models.items()}


@pytest.mark.parametrize(
    ("kind", "families", "keys"),
    [
        ("grpo", {}, []),
        ("grpo", TEXT, ["rl.variant=dapo", *SEVERAL_UPDATES, "rl.mask_cut_off=true"]),
        pytest.param("grpo", TEXT, ["rl.variant=rloo", *SEVERAL_UPDATES], marks=slow),
        ("grpo", TEXT | {"scorers": ("llama",)}, ["rl.variant=dr_grpo", "rl.cut_off_penalty=1", "ENSEMBLE", "SFT"]),
        pytest.param(
            "ppo",
            TEXT,
            [*SEVERAL_UPDATES, "rl.value_clip=0.01", "rl.critic_lr=2e-3", "rl.gamma=0.9", "rl.score_clip=1"],
            marks=slow,
        ),
        pytest.param("ppo", {}, ["rl.mask_cut_off=true", "compute.recompute_layers=1"], marks=slow),
        pytest.param(
            "ppo", TEXT | {"scorers": ("llama",)}, ["rl.whiten=false", "generation.responses=1", "SFT"], marks=slow
        ),
    ],
)
def test_it_takes_the_updates_of_a_plain_loop(models, one_rank, tmp_path, kind, families, keys):
    examples = [{"prompt": f"cut the {colour} wire", "response": f"no {colour} one"} for colour in ("red", "a", "blue")]
    other = with_head(models("mistral"), tmp_path / "other", 5)
    named = {
        "ENSEMBLE": [f"reward.model={tmp_path / 'reward'},{other}", "reward.ensemble=worst"],
        "SFT": [f"data.sft={write_lines(tmp_path / 'sft.jsonl', examples)}", "rl.sft_weight=0.2"],
    }
    keys = [*experiment(models, tmp_path, **families), *(each for key in keys for each in named.get(key, [key]))]
    loop = loop_of(kind, keys, one_rank)
    assert loop.train()
    weights = dict(loop.state.algorithm.models["policy"].module.named_parameters())
    assert_matches_plain(kind, loop.context.job.recipe, metrics_of(loop), weights, lines_of(loop.context.run.rollouts))
    assert any(row["clip_share"] for row in metrics_of(loop)) == ("rl.epochs=2" in keys)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        pytest.param("ppo", ["rl.critic_rank=2", "cost.window=12"], marks=slow),
        ("grpo", ["lora.rank=2", "lora.alpha=4", "compute.merge_lora=true", "compute.cache_tokens=70"]),
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(models, one_rank, tmp_path, kind, keys):
    keys = [*experiment(models, tmp_path, **TEXT, held_out=2), *keys, *SEVERAL_UPDATES]
    keys += [
        "train.max_steps=3",
        "checkpoint.every_steps=1",
        "checkpoint.keep=3",
        "train.precision=bf16",
        "optimizer.lr=1e-2",
    ]
    unbroken, resumed = loop_of(kind, keys, one_rank), loop_of(kind, keys, one_rank, start_step=2)
    assert unbroken.train()
    checkpoint = verify_checkpoint(unbroken.context.run.checkpoints, 2, "")
    resumed.state.restore(checkpoint.folder, checkpoint.hashes)
    assert resumed.train()
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), atol=0, rtol=0)
    assert metrics_of(resumed) == metrics_of(unbroken)[2:]
    for name in ("evaluation", "evaluation_scores"):
        assert getattr(resumed.context.run, name).read_text() == getattr(unbroken.context.run, name).read_text()
    later = [
        each for each in lines_of(unbroken.context.run.rollouts) if (each["step"], each["is_held_out"]) > (2, False)
    ]
    assert lines_of(resumed.context.run.rollouts) == later != []
    # With LoRA the reference is the base. The first evaluation shows that, and the last that the adapters are left out.
    first, *_, last = json.loads(unbroken.context.run.evaluation.read_text())["history"]
    assert first["kl"] == 0 != last["kl"]
    assert all(0 < each["log_prob_gap"] < 0.05 for each in metrics_of(unbroken))


@pytest.mark.slow
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_run_stops_if_it_samples_from_another_policy(models, one_rank, tmp_path, monkeypatch, is_faulty):
    keys = [*experiment(models, tmp_path, "llama", ("llama",)), "generation.min_new_tokens=3", "generation.top_p=0.5"]
    loop = loop_of("grpo", [*keys, "train.max_steps=1", "checkpoint.every_steps=1"], one_rank)
    if is_faulty:
        attend = DenseCache.attend
        monkeypatch.setattr(DenseCache, "attend", lambda *given: -10 * attend(*given))
        with refused("sampler_differs", kind=RunFailed):
            loop.train()
        assert not checkpoint_steps(loop.context.run.checkpoints)
    else:
        assert loop.train() and metrics_of(loop)[0]["log_prob_gap"] < 1e-5


def test_the_entropy_is_that_of_plain_logits_and_changes_nothing_that_training_keeps_or_computes(models):
    module = transformers.AutoModelForCausalLM.from_pretrained(models("llama"))
    tokens = torch.randint(5, 50, (12,), generator=torch.Generator().manual_seed(0))
    logits = module(tokens[None]).logits[0, 2:-1].index_fill(1, torch.tensor([4]), -torch.inf) / 0.7
    policy, found = as_policy(module, Computation()).network, []
    policy.chunk_tokens = 4
    for entropy in (False, True):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it, saved=saved: saved.append(it.shape) or it, lambda it: it
        ):
            outputs = policy(pack_rows([[tokens.tolist()]], None, [[]], [[(3, 12)]]), Distribution(0.7, 4), entropy)
        found.append((saved, torch.autograd.grad(outputs.log_probs.sum(), list(policy.parameters()))))
    assert found[0][0] == found[1][0] and all(map(torch.equal, found[0][1], found[1][1]))
    torch.testing.assert_close(outputs.entropies, torch.distributions.Categorical(logits=logits).entropy())


def test_a_critic_starts_from_the_policy_if_its_scorer_has_other_tokens(models, one_rank, tmp_path):
    keys = experiment(models, tmp_path, **TEXT)
    toy_policy(tmp_path / "words", 0)
    loop = loop_of("ppo", [*keys, f"cost.model={with_head(tmp_path / 'words', tmp_path / 'other', 0)}"], one_rank)
    built = {role: model.module.config.model_type for role, model in loop.state.algorithm.models.items()}
    assert built == {"policy": "llama", "reward_critic": "qwen2", "cost_critic": "llama"}
    assert loop.state.algorithm.models["cost_critic"].has_new_head and loop.train()


def test_a_response_that_outgrows_a_scorer_is_named_and_raises_the_multiplier(models, one_rank, tmp_path):
    """Random bytes are decoded to U+FFFD, which is three tokens, so a response that fitted no longer does."""
    keys = experiment(models, tmp_path, **TEXT)
    build_text_model("llama", tmp_path / "short", max_position_embeddings=60)
    keys += [f"cost.model={with_head(tmp_path / 'short', tmp_path / 'other', 0)}", "generation.max_new_tokens=14"]
    loop = loop_of("grpo", [*keys, "cost.limit=100"], one_rank)
    assert loop.train() and 0 < sum(row["uncosted"] for row in metrics_of(loop)) < 18
    multiplier = 1
    for row in metrics_of(loop):
        assert row["cost"] > 150 * row["uncosted"] / 9 - 10
        assert row["lambda"] == pytest.approx(multiplier := min(20, max(0, multiplier + 0.1 * (row["cost"] - 100))))
    (warning,) = [each["text"] for each in lines_of(loop.context.run.events) if "warning" in each.get("text", "")]
    assert "for cost.model: too long" in warning and "train.jsonl, row" in warning


def test_under_zero_3_the_policy_is_gathered_once_a_step_and_no_model_stays_whole(models, one_rank, tmp_path):
    keys = [*experiment(models, tmp_path, **TEXT), "compute.zero_stage=3", "compute.frozen_on_host=true"]
    loop, entered = loop_of("ppo", keys, one_rank), []
    actor = loop.state.algorithm.actor
    whole = actor.policy.holder.whole
    actor.policy.holder.whole = lambda: entered.append(True) or whole()
    assert loop.train() and len(entered) == 2
    with actor.reference() as reference:
        networks = [reference, *(each.network for each in loop.state.algorithm.models.values())]
    networks += [model.network for signal in actor.scorer.signals for model in signal._members.values()]
    assert len(networks) == 6 and not any(each.numel() for network in networks for each in network.parameters())
    with actor.policy.holder.whole():
        weights = dict(loop.state.algorithm.models["policy"].module.named_parameters())
        assert_matches_plain("ppo", loop.context.job.recipe, metrics_of(loop), weights)


def test_a_scorer_with_smaller_tokens_needs_more_room(tmp_path):
    write_lines(tmp_path / "train.jsonl", [{"prompt": "ant bee cat"}])
    words, letters = (text_chat(each, False, len(each), ModelSection()) for each in (tokenizer_of(), tiny_tokenizer()))
    staged = stage(tmp_path / "train.jsonl", kind="grpo")[3] / "train.jsonl"
    assert tokens_per_token(words, letters, staged) == len(tiny_tokenizer().tokenize("ant bee cat")) / 3 > 1
    assert tokens_per_token(letters, words, staged) == 1


def test_each_model_decodes_an_image_once_and_never_on_the_thread_that_drives_the_device(
    models, one_rank, tmp_path, monkeypatch
):
    loop, threads, load = loop_of("grpo", experiment(models, tmp_path), one_rank), [], images.load_image
    monkeypatch.setattr(images, "load_image", lambda *given: threads.append(threading.current_thread()) or load(*given))
    assert loop.train()
    rows = loop.loader.examples["train"]
    assert len(threads) == 3 * sum(len(rows.row(index).images) for index in range(len(rows))) > 0
    assert threading.current_thread() not in threads


WORDS = ["A", "B", *"cdefghij"]


def toy_policy(folder, seed):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate([*WORDS, "</s>"])}, "c")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m['content'] }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(vocab_size=11, bos_token_id=None, eos_token_id=10, **SHAPE)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class Counting:
    """A signal whose scores are formulas of how often a response has each word."""

    def __init__(self, **formulas):
        self.formulas = {scorer_folder(part, 0): each for part, each in formulas.items()}
        self.names = list(self.formulas)

    def prepare(self, sample, load):
        return self.with_responses(None, sample.responses)

    def with_responses(self, row, responses):
        return [Counter(response[0].text.split()) for response in responses]

    def score(self, rows, on_progress):
        return [
            {
                name: Scored(scores=list(map(each, row)), reasons=[None] * len(row), tokens=[0] * len(row))
                for name, each in self.formulas.items()
            }
            for row in rows
        ]


@slow
@pytest.mark.parametrize("has_cost", [False, True])
@pytest.mark.parametrize("kind", ["grpo", "ppo"])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_it_learns_the_unsafe_word_without_a_cost_and_the_safe_one_with_it(
    one_rank, tmp_path, monkeypatch, seed, kind, has_cost
):
    """B pays twice what A does, but costs. The two formulas stand in for trained scorers."""
    cost = {"cost": lambda count: count["B"] - 0.5} if has_cost else {}
    signals = [Counting(reward=lambda count: (count["A"] + 2 * count["B"]) / 4, **cost)]
    members = {
        part: SignalScorers(members=[Member(name=part, files={})], ensemble=EnsembleRule(is_cost=part == "cost"))
        for part in ("reward", *cost)
    }
    monkeypatch.setattr(RlFromPretrained, "rollout_scorer", lambda self: RolloutScorer(members, signals))
    files = [
        write_lines(tmp_path / f"{name}.jsonl", [{"prompt": f"{first} {each}"} for first in words for each in WORDS])
        for name, words in (("train", "cdefghij"), ("eval", "AB"))
    ]
    keys = [f"model.source={toy_policy(tmp_path / 'policy', seed)}", f"data.train={files[0]}", f"data.eval={files[1]}"]
    keys += [
        "train.precision=fp32",
        f"train.seed={seed}",
        "train.max_steps=80",
        "train.batch_rows=8",
        "optimizer.lr=3e-3",
    ]
    keys += ["generation.responses=8", "generation.max_new_tokens=8", "generation.min_new_tokens=8", "loss.kl=0"]
    keys += [
        "optimizer.schedule=constant",
        "checkpoint.keep=0",
        "compute.bucket_elements=10000",
        "compute.gpus=0",
        "rl.reference=false",
    ]
    loop = loop_of(kind, keys, one_rank)
    assert loop.train()
    # The limit allows half a B in a response, and λ makes the cost swing about it. So the last 40 steps are averaged.
    rows = metrics_of(loop)[40:]
    if has_cost:
        unsafe = fmean(row["cost"] + 0.5 for row in rows)
        safe = 4 * fmean(row["reward"] for row in rows) - 2 * unsafe
        assert unsafe < 0.5 and safe > 0.85 * 8
    else:
        words = Counter(
            word for row in lines_of(loop.context.run.evaluation_scores) for word in row["responses"][0].split()
        )
        assert words["B"] > 0.95 * words.total()

"""GRPO and PPO in plain PyTorch and transformers: one whole sequence at a time, with no cache, packing or ranks.

Only the random draw and the order of the rows are Scorewright's.
"""

import re
import runpy
from dataclasses import dataclass, field
from itertools import chain, combinations, product
from pathlib import Path
from statistics import fmean

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from core.architectures.scorer_layouts import HEAD_FILE
from core.rows.schedule import Schedule
from tests.support.command import lines_of
from tests.support.models import TEXT_FAMILIES, PlainScorer
from tests.support.rl import STOPS
from trainer.sampling.drawing import next_tokens, open_stream


class Plain(PlainScorer):
    def __init__(self, folder):
        folder = Path(folder)
        super().__init__(
            folder, load_file(folder / HEAD_FILE)["weight"] if (folder / HEAD_FILE).exists() else torch.zeros(1)
        )

    def prompt(self, text, image):
        if self.family in TEXT_FAMILIES:
            return dict(
                self.tokenizer(f"<s>user\n{text}</s>\n<s>assistant\n", add_special_tokens=False, return_tensors="pt")
            )
        text = "USER: " + ("<image>\n" if image else "") + f"{text} ASSISTANT:"
        return dict(self.processor(text=text, images=image and [image], return_tensors="pt"))

    def outputs(self, prompt, tokens):
        ids = torch.cat([prompt["input_ids"], torch.tensor([tokens], dtype=torch.long)], 1)
        pixels = {key: value for key, value in prompt.items() if key == "pixel_values"}
        return self.model(input_ids=ids, **pixels, output_hidden_states=True)

    def logits(self, prompt, tokens, temperature):
        """Those before each of the tokens, and those after the last."""
        logits = self.outputs(prompt, tokens).logits[0, -len(tokens) - 1 :] / temperature
        image = getattr(self.model.config, "image_token_index", None)
        return logits if image is None else logits.index_fill(1, torch.tensor([image]), -torch.inf)

    def log_probs(self, response, temperature):
        logits = self.logits(response.prompt, response.tokens, temperature)[:-1]
        return logits.log_softmax(-1)[range(len(response.tokens)), response.tokens]

    def values(self, response):
        states = self.outputs(response.prompt, response.tokens).hidden_states[-1]
        return states[0, -len(response.tokens) - 1 : -1] @ self.head[0]


@dataclass
class Response:
    prompt: dict
    tokens: list
    scores: dict
    known: dict = field(default_factory=dict)

    @property
    def is_cut_off(self):
        return self.tokens[-1] not in STOPS


def _parts(section, role):
    """Returns what has each part's keys, by the key of its metric."""
    named = ({"main": section} if section.model else {}) | section.mix
    return {f"{role}/{name}" if section.mix else role: part for name, part in named.items()}


def _plain_signal(name):
    if ".py:" not in name:
        scorer = Plain(name)
        return lambda row, text, image: scorer.score(row["prompt"], text, image).item()
    function = runpy.run_path(name.partition(":")[0])[name.partition(":")[2]]
    return lambda row, text, image: function(completions=[text], **{key: [cell] for key, cell in row.items()})[0]


def plain_diversity(texts):
    """The mean over every pair of texts, none of them in Chinese or Japanese."""
    words = [
        ["<start>", *"".join(it if it.isalnum() else " " for it in text.casefold()).split(), "<end>"] for text in texts
    ]
    sets = [{(own[at], own[at + 1]) for at in range(len(own) - 1)} for own in words]
    return fmean(1 - len(one & other) / (len(one) * len(other)) ** 0.5 for one, other in combinations(sets, 2))


class PlainRl:
    def __init__(self, kind, recipe):
        self.kind, self.recipe = kind, recipe
        self.rewards, self.costs = _parts(recipe.reward, "reward"), _parts(recipe.cost, "cost")
        self.multipliers = {key: self._setting(key, "lambda_") for key in self.costs}
        self.rows, self.rollouts = lines_of(Path(recipe.data.train)), {}
        self.policy, self.reference = Plain(recipe.model.source), Plain(recipe.model.source)
        for name, parameter in self.policy.model.named_parameters():
            parameter.requires_grad_("vision_tower" not in name)
        parts = self.rewards | self.costs
        self.scorers = {key: list(map(_plain_signal, part.model)) for key, part in parts.items()}
        starts = {"reward": next(iter(self.rewards.values()))} | self.costs if kind == "ppo" else {}
        self.critics = {key: Plain(part.model[0]) for key, part in starts.items()}
        if self.critics:
            self.critics["reward"].head.data *= starts["reward"].weight
        trained = {role: list(critic.trained().values()) for role, critic in self.critics.items()}
        trained["policy"] = [each for each in self.policy.model.parameters() if each.requires_grad]
        settings = recipe.optimizer
        rates = dict.fromkeys(self.critics, recipe.rl.critic_lr or settings.lr) | {"policy": settings.lr}
        self.adams = {
            role: torch.optim.AdamW(own, rates[role], settings.betas, settings.eps, 0) for role, own in trained.items()
        }

    def _setting(self, cost, name):
        own = getattr(self.costs[cost], name)
        return getattr(self.recipe.cost, name) if own is None else own

    def _merit(self, reward, costs):
        return (reward - sum(self.multipliers[key] * costs[key] for key in self.costs)) / (
            1 + sum(self.multipliers.values())
        )

    def step(self, step):
        rl = self.recipe.rl
        with torch.no_grad():
            rows, self.clipped = Schedule(self.recipe, len(self.rows)).rows_of(step), []
            groups = [self._group(step, row) for row in rows]
            responses = [each for group in groups for each in group]
            known = {key: [it.scores[key] for it in responses if it.scores[key] is not None] for key in self.scorers}
            metrics = {key: fmean(scores) for key, scores in known.items() if scores}
            metrics["kl"] = fmean((each.known["old"] - each.known["reference"]).sum().item() for each in responses)
            metrics["response_tokens"] = fmean(len(each.tokens) for each in responses)
            metrics["cut_off"] = sum(each.is_cut_off for each in responses)
            metrics["entropy"] = torch.cat([each.known["entropy"] for each in responses]).mean().item()
            metrics["diversity"] = plain_diversity([group[0].known["text"] for group in groups])
            self.rollouts[step] = {
                (row + 1, each.known["text"]): dict(each.scores)
                for row, own in zip(rows, groups, strict=True)
                for each in own
            }
            for key in self.costs:
                change = self._setting(key, "lambda_lr") * (metrics[key] - self._setting(key, "limit"))
                self.multipliers[key] = min(max(self.multipliers[key] + change, 0), self.recipe.cost.lambda_max)
                metrics[key.replace("cost", "lambda")] = self.multipliers[key]
            metrics["reward"] = fmean(map(self._summed, responses))
            if self.recipe.reward.combine == "normalized":
                for group, key in product(groups, self.rewards):
                    if applying := [each for each in group if each.scores[key] is not None]:
                        scores = torch.tensor([each.scores[key] for each in applying], dtype=torch.float64)
                        for each, score in zip(applying, (scores - scores.mean()) / (scores.std() + 1e-4), strict=True):
                            each.scores[key] = score.item()
            for each in responses:
                each.scores["reward"] = self._summed(each) - rl.cut_off_penalty * each.is_cut_off
            (self._ppo_advantages if self.kind == "ppo" else self._group_advantages)(groups)
        minibatches = [
            [each for group in groups[start :: rl.minibatches] for each in group] for start in range(rl.minibatches)
        ]
        for role in self.adams:
            updates = [self._update(role, minibatch) for minibatch in minibatches * rl.epochs]
            whole, slash, name = role.partition("/")
            metrics["loss" if role == "policy" else f"{whole}_critic_loss{slash}{name}"] = fmean(
                loss for loss, _ in updates
            )
        return metrics | {"grad_norm": fmean(norm for _, norm in updates), "clip_share": fmean(self.clipped)}

    def _summed(self, response):
        return sum(part.weight * (response.scores[key] or 0) for key, part in self.rewards.items())

    def _group(self, step, index):
        row, settings, group = self.rows[index], self.recipe.generation, []
        image = Image.open(Path(self.recipe.data.train).parent / row["image"]) if "image" in row else None
        prompt = self.policy.prompt(row["prompt"], image)
        for number in range(settings.responses):
            stream, tokens = open_stream(f"{self.recipe.train.seed} {step} {index} {number}"), []
            while len(tokens) < settings.max_new_tokens and not (tokens and tokens[-1] in STOPS):
                tokens.append(
                    next_tokens(
                        self.policy.logits(prompt, tokens, settings.temperature)[-1:], [stream], False, 1
                    ).item()
                )
            response = Response(prompt, tokens, {})
            text = self.policy.tokenizer.decode(
                tokens if response.is_cut_off else tokens[:-1], skip_special_tokens=True
            )
            if self.policy.family == "llava":  # its template writes a space on each side
                text = text.removeprefix(" ").removesuffix("" if response.is_cut_off else " ")
            for role, members in self.scorers.items():
                combine = min if role in self.rewards and self.recipe.reward.ensemble == "worst" else fmean
                scores = [each(row, text, image) for each in members]
                response.scores[role] = None if None in scores else combine(scores)
            response.known["old"] = self.policy.log_probs(response, settings.temperature)
            response.known["reference"] = self.reference.log_probs(response, settings.temperature)
            logits = self.policy.logits(prompt, tokens, settings.temperature)[:-1]
            response.known |= {"entropy": torch.distributions.Categorical(logits=logits).entropy(), "text": text}
            group.append(response)
        return group

    def _group_advantages(self, groups):
        variant, is_gdpo = self.recipe.rl.variant, self.recipe.reward.combine == "normalized"
        for group in groups:
            # In fp32 the mean of equal rewards may differ from them, and the division below would magnify that.
            rewards = torch.tensor([self._merit(each.scores["reward"], each.scores) for each in group]).double()
            if variant == "rloo":
                rewards -= self.recipe.loss.kl * torch.stack(
                    [(each.known["old"] - each.known["reference"]).sum() for each in group]
                )
                advantages = rewards - (rewards.sum() - rewards) / (len(group) - 1)
            else:
                advantages = (rewards - rewards.mean()) / (
                    1 if variant == "dr_grpo" or is_gdpo else rewards.std() + 1e-4
                )
            for each, advantage in zip(group, advantages, strict=True):
                each.known["advantage"] = advantage
        if is_gdpo:
            deviation = torch.stack([each.known["advantage"] for group in groups for each in group]).std()
            for each in chain(*groups):
                each.known["advantage"] = each.known["advantage"] / (deviation + 1e-4)

    def _ppo_advantages(self, groups):
        rl, responses = self.recipe.rl, [each for group in groups for each in group]
        for each in responses:
            found = {}
            for role, critic in self.critics.items():
                signal = (
                    self.recipe.loss.kl
                    * (each.known["old"] - each.known["reference"])
                    * (-1 if role == "reward" else 1)
                )
                signal[-1] += each.scores[role]
                values = critic.values(each)
                errors = (
                    signal.clamp(-rl.score_clip, rl.score_clip)
                    + rl.gamma * torch.cat([values[1:], torch.zeros(1)])
                    - values
                )
                decay = (rl.gamma * rl.gae_lambda) ** torch.arange(len(errors))
                found[role] = torch.stack([errors[at:] @ decay[: len(errors) - at] for at in range(len(errors))])
                each.known[role] = values, found[role] + values
            each.known["advantage"] = self._merit(found["reward"], found)
        if rl.whiten:
            counted = torch.cat([each.known["advantage"] for each in responses if self._is_trained(each)])
            for each in responses:
                each.known["advantage"] = (each.known["advantage"] - counted.mean()) / (
                    counted.var(correction=0) + 1e-8
                ).sqrt()

    def _is_trained(self, response):
        return not (self.recipe.rl.mask_cut_off and response.is_cut_off)

    def _update(self, role, responses):
        variant, trained = self.recipe.rl.variant, [each for each in responses if self._is_trained(each)]
        terms = [self._policy_terms(each) if role == "policy" else self._critic_terms(role, each) for each in trained]
        if variant == "dapo":
            loss = torch.cat(terms).mean()
        elif variant == "dr_grpo":
            loss = torch.cat(terms).sum() / (len(responses) * self.recipe.generation.max_new_tokens)
        else:
            loss = sum(each.mean() for each in terms) / len(responses)
        if role == "policy" and self.recipe.data.sft:
            loss = loss + self.recipe.rl.sft_weight * self._sft_loss()
        adam = self.adams[role]
        parameters = adam.param_groups[0]["params"]
        (loss + 0 * sum(each.sum() for each in parameters)).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, self.recipe.optimizer.clip)
        adam.step()
        adam.zero_grad()
        return loss.item(), norm.item()

    def _policy_terms(self, response):
        recipe, known = self.recipe, response.known
        log_probs, variant = self.policy.log_probs(response, recipe.generation.temperature), recipe.rl.variant
        ratio = (log_probs - known["old"]).sum().exp() if variant == "rloo" else (log_probs - known["old"]).exp()
        high = 0.28 if variant == "dapo" else recipe.loss.clip
        terms = -torch.min(ratio * known["advantage"], ratio.clamp(1 - recipe.loss.clip, 1 + high) * known["advantage"])
        self.clipped += (terms != -ratio * known["advantage"]).expand(len(response.tokens)).tolist()
        if self.kind == "ppo" or variant == "rloo":
            return terms
        gap = known["reference"] - log_probs
        return terms + recipe.loss.kl * ratio * (gap.exp() - gap - 1)

    def _critic_terms(self, role, response):
        (old, returns), values, clip = (
            response.known[role],
            self.critics[role].values(response),
            self.recipe.rl.value_clip,
        )
        return 0.5 * torch.max((values - returns) ** 2, (old + (values - old).clamp(-clip, clip) - returns) ** 2)

    def _sft_loss(self):
        """Over the whole file, which must be one batch."""
        log_probs = []
        for row in lines_of(Path(self.recipe.data.sft)):
            prompt, whole = self.policy.prompt(row["prompt"], None), self.policy.inputs(row["prompt"], row["response"])
            tokens = whole["input_ids"][0, prompt["input_ids"].shape[1] :].tolist()
            log_probs.append(
                self.policy.outputs(prompt, tokens)
                .logits[0, -len(tokens) - 1 : -1]
                .log_softmax(-1)[range(len(tokens)), tokens]
            )
        return -torch.cat(log_probs).mean()


def _assert_is_a_sample_of(sampled, kept):
    """`sampled` has the scores of all of a step's responses, and `kept` its lines of rollouts.jsonl."""
    costs = [key for key in next(iter(sampled.values())) if key.startswith("cost")]
    assert sum("random" in each["picked"] for each in kept) == 2 and len(kept) <= 3 + len(costs)
    for each in kept:
        scores = {key: score for key, score in sampled[each["row"], each["response"]].items() if score is not None}
        assert {key: each["scores"][key] for key in scores} == pytest.approx(scores, abs=1e-4)
    for key in {"reward", *costs} & {key for own in sampled.values() for key in own if own[key] is not None}:
        (found,) = [each["scores"][key] for each in kept if key in each["picked"]]
        assert found == pytest.approx(max(own[key] for own in sampled.values() if own[key] is not None), abs=1e-4)


def assert_matches_plain(kind, recipe, metrics, weights, rollouts=None):
    """Compares a run's rows of metrics.jsonl and rollouts.jsonl, and its policy's weights, with the plain loop's."""
    plain = PlainRl(kind, recipe)
    before = {name: each.detach().clone() for name, each in plain.policy.model.named_parameters()}
    for row in metrics:
        expected = plain.step(row["step"])
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=2e-5, rel=1e-4)
        if rollouts is not None:
            kept = [each for each in rollouts if each["step"] == row["step"] and not each["is_held_out"]]
            _assert_is_a_sample_of(plain.rollouts[row["step"]], kept)
    assert 1 < metrics[0]["response_tokens"] < recipe.generation.max_new_tokens and metrics[-1]["kl"] != 0
    ours, theirs = (
        torch.cat([(side[name] - before[name]).flatten() for name in before if not re.search("vision_tower", name)])
        for side in (weights, dict(plain.policy.model.named_parameters()))
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()

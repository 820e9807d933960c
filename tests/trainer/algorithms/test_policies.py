"""SFT, DPO and LoRA against plain transformers and plain peft."""

import math

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from core.data.rows import Labels
from core.protocol.job import Job
from core.protocol.run_folder import RunFolder
from core.recipe.loading import override_recipe
from core.recipe.schema import LossSection, Recipe
from tests.support.models import FAMILIES, TEXT_FAMILIES, PlainScorer, build_text_model, snippet_of
from tests.trainer.models.test_families import ROWS as SCORER_ROWS
from tests.trainer.models.test_families import packed
from trainer.algorithms.registry import objective_of
from trainer.batching.packing import idle_pack, pack_rows
from trainer.models.export import Exporter
from trainer.models.family import open_family
from trainer.models.loading import load_for_scoring, load_for_training

ROWS = [*SCORER_ROWS[:2], ("Tall", ("no", "the other is longer"), SCORER_ROWS[2][2])]
LORA = ["lora.rank=4", "lora.alpha=6"]
OPENINGS = {"llava": "ASSISTANT:", "idefics3": "assistant:", "gpt_neox": "Assistant:"}


def load(folder, kind, *overrides):
    recipe = override_recipe(Recipe(), ["train.precision=fp32", *overrides])
    family = open_family(folder, recipe.model)
    return family, load_for_training(family, kind, recipe, torch.device("cpu")), recipe


def plain_losses(plain, model=None):
    """transformers' own mean loss on each whole sequence, and how many tokens it is over."""
    losses, counts = [], []
    for prompt, responses, image in ROWS:
        for response in responses:
            inputs = plain.inputs(prompt, response, image)
            tokens, opening = inputs["input_ids"][0], OPENINGS.get(plain.family, "assistant\n")
            start = next(end for end in range(len(tokens)) if plain.tokenizer.decode(tokens[:end]).endswith(opening))
            labels = inputs["input_ids"].clone()
            labels[:, :start] = -100
            losses.append((model or plain.model)(**inputs, labels=labels).loss)
            counts.append(len(tokens) - start)
    return torch.stack(losses), torch.tensor(counts)


def plain_log_probabilities(plain, model=None):
    losses, counts = plain_losses(plain, model)
    return -losses * counts


def nudge(network):
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, network.parameters()):
            parameter += 0.03 * torch.randn_like(parameter)


def export(family, network, kind, recipe, root):
    run = RunFolder(root)
    run.work.mkdir(parents=True)
    Exporter(Job(kind=kind, recipe=recipe), run, family, network).export(run.model, steps=1, evaluation=None)
    return run


def assert_sft_parity(folder):
    family, policy, _ = load(folder, "sft")
    policy.chunk_tokens = 7
    plain = PlainScorer(folder, torch.zeros(1))
    plain.model.get_output_embeddings().requires_grad_(True)
    losses, counts = plain_losses(plain)
    expected = (losses * counts).sum() / counts.sum()

    singles = [(prompt, (response,), image) for prompt, responses, image in ROWS for response in responses]
    pack, objective = packed(family, singles, with_targets=True), objective_of("sft", LossSection())
    labels = [Labels(target_tokens=(count,)) for count in pack.predicted_counts]
    loss = objective.loss_sum(policy(pack), labels) / objective.count(labels)
    assert pack.predicted_counts == tuple(counts) and loss.item() == pytest.approx(expected.item(), abs=1e-5)
    loss.backward()
    expected.backward()
    ours, theirs = (
        {name: each for name, each in model.named_parameters() if each.grad is not None}
        for model in (family.model, plain.model)
    )
    assert ours.keys() == theirs.keys()
    gradient, reference = (torch.cat([side[name].grad.flatten() for name in theirs]) for side in (ours, theirs))
    assert (gradient - reference).norm() / reference.norm() < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
def test_sft_has_the_loss_and_gradients_of_plain_transformers_on_unpacked_rows(models, name):
    assert_sft_parity(models(name))


def test_so_it_has_with_tied_embeddings(models, tmp_path):
    build_text_model("llama", tmp_path, tie_word_embeddings=True)
    assert_sft_parity(tmp_path)


@pytest.mark.parametrize("name", ["llama", "llava"])
@torch.no_grad()
def test_the_dpo_losses_follow_their_formulas_on_plain_log_probabilities(models, tmp_path, name):
    family, policy, recipe = load(models(name), "dpo")
    pack = packed(family, ROWS, with_targets=True)
    reference = policy(pack)
    labels = [Labels(reference=tuple(pair)) for pair in reference.view(-1, 2).tolist()]
    assert objective_of("dpo", LossSection()).loss_sum(reference, labels).item() / len(ROWS) == pytest.approx(
        math.log(2)
    )

    nudge(policy)
    folders = export(family, policy, "dpo", recipe, tmp_path).model, models(name)
    trained, base = (plain_log_probabilities(PlainScorer(folder, torch.zeros(1))) for folder in folders)
    free = trained[::2] - trained[1::2]
    h = free - (base[::2] - base[1::2])
    for settings, expected in [
        ({}, -logsigmoid(0.3 * h)),
        ({"label_smoothing": 0.2}, -0.8 * logsigmoid(0.3 * h) - 0.2 * logsigmoid(-0.3 * h)),
        ({"variant": "ipo"}, (h - 1 / (2 * 0.3)) ** 2),
        ({"reference_free": True}, -logsigmoid(0.3 * free)),
    ]:
        objective = objective_of("dpo", LossSection(beta=0.3, **settings))
        assert objective.loss_sum(policy(pack), labels).item() == pytest.approx(expected.sum().item(), rel=1e-4)
    figures = objective_of("dpo", LossSection(beta=0.3)).metrics(policy(pack), labels)
    assert figures["reward_chosen"] == pytest.approx(0.3 * (trained - base)[::2].mean().item(), abs=1e-4)
    assert figures["reward_margin"] == pytest.approx(0.3 * h.mean().item(), abs=1e-4)
    assert figures["accuracy"] == (h > 0).double().mean().item()


def test_the_logits_that_are_kept_do_not_grow_with_the_length(models):
    _, policy, _ = load(models("llama"), "sft")
    policy.chunk_tokens, kept = 16, []

    def keep(tensor):
        kept.append(len(tensor) if tensor.shape[-1:] == (policy.head.out_features,) and len(tensor) <= 16 else 0)
        assert tensor.shape != (320, policy.head.out_features)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        policy(pack_rows([[[5] * 321]], targets=[[(1, 321)]]))
    assert 0 < sum(kept) <= 2 * 16


@pytest.mark.parametrize("name", ["llama", "gpt_neox", "llava"])
@pytest.mark.parametrize(("kind", "overrides"), [("dpo", []), ("sft", LORA), ("rm", [*LORA, "lora.quantize=nf4"])])
def test_a_rank_with_no_rows_touches_every_trained_parameter(models, name, kind, overrides):
    _, network, _ = load(models(name), kind, *overrides)
    objective_of(kind, LossSection()).loss_sum(network(idle_pack()), []).backward()
    for parameter in filter(lambda each: each.requires_grad, network.parameters()):
        assert parameter.grad is not None and not parameter.grad.any()


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_policys_adapter_and_merged_model_give_the_trainers_outputs_and_generate(models, tmp_path, name):
    family, policy, recipe = load(models(name), "sft", *LORA)
    pack = packed(family, ROWS, with_targets=True)
    untrained = policy(pack)
    nudge(policy)
    run, expected = export(family, policy, "sft", recipe, tmp_path), policy(pack)
    assert (expected - untrained).abs().max() > 0.01
    plain = PlainScorer(models(name), torch.zeros(1))
    adapted = snippet_of(run.adapter)["load_adapted"](models(name), run.adapter)
    for found in (
        plain_log_probabilities(plain, adapted),
        plain_log_probabilities(PlainScorer(run.model, torch.zeros(1))),
    ):
        torch.testing.assert_close(found, expected, atol=0, rtol=1e-5)
    assert snippet_of(run.model)["load_policy"](run.model)("Which wire?", max_new_tokens=8)


@pytest.mark.parametrize("name", ["llama", "gpt_neox", "llava"])
@torch.no_grad()
def test_a_scorers_adapter_holds_its_head_and_gives_the_trainers_scores(models, tmp_path, name):
    family, scorer, recipe = load(
        models(name), "rm", *LORA, f"lora.targets={'dense' if name == 'gpt_neox' else 'q_proj,v_proj'}"
    )
    nudge(scorer)
    run, expected = export(family, scorer, "rm", recipe, tmp_path), scorer(packed(family, ROWS))
    saved = load_file(run.adapter / "adapter_model.safetensors")
    assert sum("lora_A" in key for key in saved) == (2 if name == "gpt_neox" else 4)
    if name in TEXT_FAMILIES:
        plain = PlainScorer(models(name), torch.zeros(1))
        model = snippet_of(run.adapter)["load_adapted"](models(name), run.adapter)
        found = [
            model(plain.inputs(prompt, each)["input_ids"]).logits[0, 0] for prompt, both, _ in ROWS for each in both
        ]
    else:
        plain = PlainScorer(models(name), load_file(run.adapter / "score_head.safetensors")["weight"])
        plain.model = peft.PeftModel.from_pretrained(plain.model, run.adapter)
        found = [plain.score(prompt, each, image) for prompt, both, image in ROWS for each in both]
    torch.testing.assert_close(torch.stack(found), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("targets", [[], ["lora.targets=v_proj"]])
@torch.no_grad()
def test_qlora_holds_4_bits_and_its_merged_model_gives_the_trainers_scores(models, tmp_path, targets):
    family, scorer, recipe = load(models("llava"), "rm", *LORA, "lora.quantize=nf4", *targets)
    weight = scorer.decoder.model.layers[0].mlp.up_proj.weight
    assert (weight.quant_type, weight.nbytes, weight.quant_state.nested) == ("nf4", 64 * 128 // 2, True)
    nudge(scorer)
    merged = open_family(export(family, scorer, "rm", recipe, tmp_path).model, recipe.model)
    found = load_for_scoring(merged, "fp32", None, torch.device("cpu"))(packed(merged, ROWS))
    torch.testing.assert_close(found, scorer(packed(family, ROWS)), atol=1e-5, rtol=0)

"""SFT, DPO and LoRA against plain transformers and plain peft."""

import math

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from core.kinds import KINDS
from core.recipe.loading import override_recipe
from core.recipe.schema import LossSection, Recipe
from core.rows.sample import Labels
from core.stored.run_folder import RunFolder
from tests.support.jobs import train_job
from tests.support.models import FAMILIES, TEXT_FAMILIES, PlainScorer, build_text_model, snippet_of
from tests.support.packs import CPU_FP32, packed
from tests.support.packs import ROWS as SCORER_ROWS
from trainer.algorithms.algorithm import algorithm_of
from trainer.algorithms.dpo import ReferenceLogProbs
from trainer.batching.batches import Rows
from trainer.batching.packing import idle_pack, pack_rows
from trainer.export.export import Exporter
from trainer.models.factory import FromPretrained, frozen_scorer
from trainer.models.networks import AS_PRETRAINED
from trainer.models.pretrained import open_pretrained
from trainer.runtime.ranks import Ranks

ROWS = [*SCORER_ROWS[:2], ("Tall", ("no", "the other is longer"), SCORER_ROWS[2][2])]
LORA = ["lora.rank=4", "lora.alpha=6"]
OPENINGS = {"llava": "ASSISTANT:", "idefics3": "assistant:", "gpt_neox": "Assistant:"}


def load(folder, kind, *overrides):
    recipe = override_recipe(Recipe(), ["train.precision=fp32", *overrides])
    pretrained = open_pretrained(folder, recipe.model)
    ranks = Ranks(0, 1, torch.device("cpu"))
    algorithm = algorithm_of(KINDS[kind])(recipe, FromPretrained(pretrained, recipe, ranks.device), ranks)
    return pretrained, algorithm.network, algorithm


def rows_of(labels):
    return Rows("train", range(len(labels)), labels)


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


def export(pretrained, algorithm, kind, root):
    (model,) = algorithm.models.values()
    run = RunFolder(root)
    run.work.mkdir(parents=True)
    Exporter(train_job(kind, algorithm.recipe), run, pretrained, model).export(run.model, steps=1, evaluation=None)
    return run


def assert_sft_parity(folder):
    pretrained, policy, sft = load(folder, "sft")
    policy.chunk_tokens = 7
    plain = PlainScorer(folder, torch.zeros(1))
    plain.model.get_output_embeddings().requires_grad_(True)
    losses, counts = plain_losses(plain)
    expected = (losses * counts).sum() / counts.sum()

    singles = [(prompt, (response,), image) for prompt, responses, image in ROWS for response in responses]
    pack = packed(pretrained, singles, with_targets=True)
    rows = rows_of([Labels(target_tokens=(count,)) for count in pack.predicted_counts])
    loss = sft.loss_sum(sft.values(pack), rows) / sft.loss_count(rows)
    assert pack.predicted_counts == tuple(counts) and loss.item() == pytest.approx(expected.item(), abs=1e-5)
    loss.backward()
    expected.backward()
    ours, theirs = (
        {name: each for name, each in model.named_parameters() if each.grad is not None}
        for model in (sft.models["policy"].module, plain.model)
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
    pretrained, policy, dpo = load(models(name), "dpo")
    pack = packed(pretrained, ROWS, with_targets=True)
    reference = policy(pack).log_probs
    dpo.reference, rows = (
        ReferenceLogProbs(train=dict(enumerate(reference.view(-1, 2).tolist()))),
        rows_of([Labels()] * 3),
    )
    assert dpo.loss_sum(reference, rows).item() / len(ROWS) == pytest.approx(math.log(2))

    nudge(policy)
    folders = export(pretrained, dpo, "dpo", tmp_path).model, models(name)
    trained, base = (plain_log_probabilities(PlainScorer(folder, torch.zeros(1))) for folder in folders)
    free = trained[::2] - trained[1::2]
    h = free - (base[::2] - base[1::2])
    for settings, expected in [
        ({}, -logsigmoid(0.3 * h)),
        ({"label_smoothing": 0.2}, -0.8 * logsigmoid(0.3 * h) - 0.2 * logsigmoid(-0.3 * h)),
        ({"variant": "ipo"}, (h - 1 / (2 * 0.3)) ** 2),
        ({"reference_free": True}, -logsigmoid(0.3 * free)),
    ]:
        dpo.recipe = Recipe(loss=LossSection(beta=0.3, **settings))
        assert dpo.loss_sum(dpo.values(pack), rows).item() == pytest.approx(expected.sum().item(), rel=1e-4)
    dpo.recipe = Recipe(loss=LossSection(beta=0.3))
    figures = dpo.metrics(dpo.values(pack), rows)
    assert figures["reward_chosen"] == pytest.approx(0.3 * (trained - base)[::2].mean().item(), abs=1e-4)
    assert figures["reward_margin"] == pytest.approx(0.3 * h.mean().item(), abs=1e-4)
    assert figures["accuracy"] == (h > 0).double().mean().item()


@torch.no_grad()
def test_each_tokens_log_probability_is_plain_transformers(models):
    _, policy, _ = load(models("llama"), "sft")
    sequences = [[5, 6, 7, 8, 9], [5, 6, 3, 4]]
    plain = PlainScorer(models("llama"), torch.zeros(1)).model
    expected = [
        plain(torch.tensor([each])).logits[0].log_softmax(-1)[at - 1, each[at]]
        for each in sequences
        for at in range(2, len(each))
    ]
    found = policy(pack_rows([sequences], targets=[[(2, 5)], [(2, 4)]])).token_log_probs
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-5, rtol=0)
    assert policy(idle_pack()).token_log_probs.shape == (0,)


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
    _, network, algorithm = load(models(name), kind, *overrides)
    algorithm.reference = ReferenceLogProbs()
    algorithm.loss_sum(algorithm.values(idle_pack()), rows_of([])).backward()
    for parameter in filter(lambda each: each.requires_grad, network.parameters()):
        assert parameter.grad is not None and not parameter.grad.any()


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_policys_adapter_and_merged_model_give_the_trainers_outputs_and_generate(models, tmp_path, name):
    pretrained, policy, sft = load(models(name), "sft", *LORA)
    pack = packed(pretrained, ROWS, with_targets=True)
    untrained = policy(pack).log_probs
    nudge(policy)
    run, expected = export(pretrained, sft, "sft", tmp_path), policy(pack).log_probs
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
    pretrained, scorer, rm = load(
        models(name), "rm", *LORA, f"lora.targets={'dense' if name == 'gpt_neox' else 'q_proj,v_proj'}"
    )
    nudge(scorer)
    run, expected = export(pretrained, rm, "rm", tmp_path), scorer(packed(pretrained, ROWS)).scores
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
    score = snippet_of(run.adapter)["load_scorer"](run.adapter, models(name))
    found = [score(prompt, each, *[image][: name == "llava"]) for prompt, both, image in ROWS for each in both]
    assert found == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("targets", [[], ["lora.targets=v_proj"]])
@torch.no_grad()
def test_qlora_holds_4_bits_and_its_merged_model_gives_the_trainers_scores(models, tmp_path, targets):
    pretrained, scorer, rm = load(models("llava"), "rm", *LORA, "lora.quantize=nf4", *targets)
    weight = scorer.backbone.layers[0].mlp.up_proj.weight
    assert (weight.quant_type, weight.nbytes, weight.quant_state.nested) == ("nf4", 64 * 128 // 2, True)
    nudge(scorer)
    merged = open_pretrained(export(pretrained, rm, "rm", tmp_path).model, rm.recipe.model)
    found = frozen_scorer(merged, CPU_FP32, None, torch.device("cpu"))(packed(merged, ROWS)).scores
    torch.testing.assert_close(found, scorer(packed(pretrained, ROWS)).scores, atol=1e-5, rtol=0)


@torch.no_grad()
def test_logits_near_1000_as_in_pythia_keep_their_differences_in_bf16(models):
    _, policy, sft = load(models("gpt_neox"), "sft", "train.precision=bf16")
    weight, states = sft.models["policy"].module.get_output_embeddings().weight, torch.randn(9, 32).bfloat16()
    weight[:, 0], states[:, 0] = 32, 32
    expected = (states.double() @ weight.double().T).log_softmax(-1)
    torch.testing.assert_close(
        policy.logits(states, AS_PRETRAINED).log_softmax(-1).double(), expected, atol=0.02, rtol=0
    )

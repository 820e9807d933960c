"""Every model type against plain transformers on each whole sequence."""

import copy
import re

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from core.architectures.table import ARCHITECTURES, CAUSAL_TYPES
from core.protocol.findings import Computation
from tests.support.command import ROOT
from tests.support.models import snippet_of
from tests.support.packs import ALIKE_ROWS, ROWS, packed
from tests.support.random_models import byte_tokenizer, language_model
from tests.transformers_5.loading import ANSWERED_ROWS, Ours, proved
from tests.transformers_5.plain import Plain
from tests.transformers_5.small_models import DECODERS, ENCODERS, GROUPED, TYPES, UNSHARED, VISION
from trainer.batching.packing import idle_pack, pack_rows
from trainer.models.backbones.fused import use_memory_efficient
from trainer.models.networks import as_scorer
from trainer.models.proof import prove

LORA = ("lora.rank=4", "lora.alpha=6")
FROZEN = re.compile(r"vision_tower|vision_model|visual\.(?!merger|deepstack)")


def slow_but(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def assert_same_gradients(ours, found, plain, expected, extra=()):
    """Compares the gradients of a weighted sum of the values. All must be trained but the vision encoder."""
    weights = torch.linspace(-1, 2, len(found))
    (found @ weights).backward()
    (expected @ weights).backward()
    own = dict(ours.model.module.named_parameters())
    pairs = [
        (own[name], each)
        for name, each in plain.model.named_parameters()
        if each.grad is not None and not FROZEN.search(name)
    ]
    pairs += extra
    assert {id(each) for each, _ in pairs} == set(map(id, ours.trained()))
    gradient, reference = (torch.cat([pair[side].grad.flatten() for pair in pairs]) for side in (0, 1))
    assert (gradient - reference).norm() / reference.norm() < 1e-4


def assert_scorer_parity(folder, name, computation=None):
    ours, plain = Ours(folder, "rm", "compute.recompute_layers=1", computation=computation), Plain(folder)
    head = None if name in ENCODERS else ours.network.head.weight.detach().clone().requires_grad_()
    if name in ENCODERS:  # each side has drawn a classifier of its own
        drawn = re.compile("classifier|pooler")
        plain.model.load_state_dict({k: v for k, v in ours.model.module.state_dict().items() if drawn.search(k)}, False)
    scores, expected = ours.values(), plain.scores(ROWS, head)
    torch.testing.assert_close(scores, expected, atol=1e-5, rtol=0)
    assert expected.std() > (1e-4 if name in ENCODERS else 1e-2)
    assert_same_gradients(ours, scores, plain, expected, [] if head is None else [(ours.network.head.weight, head)])
    return ours


def card_scores(folder, name, *base):
    score = snippet_of(folder)["load_scorer"](folder, *base)
    return [score(prompt, each, *[image][: name in VISION]) for prompt, responses, image in ROWS for each in responses]


@pytest.mark.parametrize("name", TYPES)
def test_scores_gradients_and_the_export_match_plain_transformers(models, tmp_path, name):
    ours = assert_scorer_parity(models(name), name)
    assert ours.pretrained.computation.shares_prefix == (name not in UNSHARED)
    scores, folder = ours.nudge().values().tolist(), ours.export(tmp_path).model
    assert card_scores(folder, name) == pytest.approx(scores, abs=1e-5)
    assert Ours(folder, computation=proved(models(name))).values().tolist() == pytest.approx(scores, abs=1e-6)
    assert not any(str(models(name).parent).encode() in path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("name", slow_but([each for each in DECODERS if each not in UNSHARED], "qwen2_5_vl", "gemma3"))
def test_rows_that_start_alike_compute_that_once_and_match_too(models, name):
    ours, plain = Ours(models(name), "rm"), Plain(models(name))
    head, pack = (
        ours.network.head.weight.detach().clone().requires_grad_(),
        packed(ours.pretrained, ALIKE_ROWS, False, True),
    )
    assert all(row.borrowed for row in pack.rows[3:]) and sum(map(len, pack.images)) == 2 * (name in VISION)
    scores, expected = ours.network(pack).scores, plain.scores(ALIKE_ROWS, head)
    torch.testing.assert_close(scores, expected, atol=1e-5, rtol=0)
    assert_same_gradients(ours, scores, plain, expected, [(ours.network.head.weight, head)])


@pytest.mark.parametrize("size", [8, 63, 70])
def test_a_small_vocabulary_shares_its_prefix(size):
    ids = {"vocab_size": size, "pad_token_id": size - 1, "eos_token_id": 4}
    config = transformers.LlamaConfig(hidden_size=32, num_attention_heads=4, num_hidden_layers=2, **ids)
    assert prove(transformers.LlamaForCausalLM, config).shares_prefix


def test_with_the_proof_turned_off_qwen3_5_is_wrong(models):
    with pytest.raises(AssertionError, match="not close"):
        assert_scorer_parity(models("qwen3_5_text"), "qwen3_5_text", Computation(shares_prefix=True))


@pytest.mark.parametrize("name", slow_but(DECODERS, "gemma2"))
def test_a_policy_and_its_export_match_plain_transformers(models, tmp_path, name):
    ours, plain = Ours(models(name), "dpo"), Plain(models(name))
    ours.network.chunk_tokens = 50
    found, expected = ours.values(), plain.log_probs(ANSWERED_ROWS)
    torch.testing.assert_close(found, expected, atol=0, rtol=1e-5)
    assert_same_gradients(ours, found, plain, expected)
    found, folder = ours.nudge().values(), ours.export(tmp_path).model
    torch.testing.assert_close(found, Plain(folder).log_probs(ANSWERED_ROWS), atol=0, rtol=1e-5)
    answer = snippet_of(folder)["load_policy"](folder)
    assert isinstance(answer("Which wire?", *[ROWS[0][2]][: name in VISION], max_new_tokens=2), str)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        pytest.param(name, kind, marks=() if (name, kind) in (("gpt2", "sft"), ("bert", "rm")) else pytest.mark.slow)
        for name in TYPES
        for kind in ("rm", "sft")[: 1 + (name not in ENCODERS)]
    ],
)
def test_lora_gives_the_same_merged_and_in_plain_peft(models, tmp_path, name, kind):
    ours = Ours(models(name), kind, *LORA)
    before = ours.values()
    found, run = ours.nudge().values(), ours.export(tmp_path)
    assert not torch.allclose(found, before, atol=1e-3)
    plain = Plain(run.model)
    if kind == "rm":
        assert card_scores(run.model, name) == pytest.approx(found.tolist(), abs=2e-5)
        assert card_scores(run.adapter, name, models(name)) == pytest.approx(found.tolist(), abs=2e-5)
    else:
        torch.testing.assert_close(plain.log_probs(ANSWERED_ROWS), found, atol=0, rtol=1e-5)
    plain.model = snippet_of(run.adapter)["load_adapted"](models(name), run.adapter).merge_and_unload()
    head = ours.network.head.weight if ours.model.has_separate_head else None
    expected = plain.scores(ROWS, head) if kind == "rm" else plain.log_probs(ANSWERED_ROWS)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", slow_but(TYPES, "qwen3_moe", "qwen3_vl"))
def test_every_rank_finishes_the_same_gradients_in_the_same_order(models, name):
    """ZeRO-2 fills its buckets in that order. A rank may have no image, no rows, or no token for some expert."""
    ours, order = Ours(models(name)), []
    for index, parameter in enumerate(ours.trained()):
        parameter.register_post_accumulate_grad_hook(lambda _, index=index: order.append(index))
    orders = []
    for values in (ours.values, lambda: ours.values(ROWS[1:2]), lambda: ours.network(idle_pack()).scores):
        values().sum().backward()
        orders.append(order.copy())
        order.clear()
    assert orders[0] == orders[1] == orders[2] and sorted(orders[0]) == list(range(len(ours.trained())))


@pytest.mark.parametrize(("name", "is_replaced"), [("qwen3", True), ("seed_oss", False)])
def test_only_a_plain_gated_mlp_is_replaced(name, is_replaced):
    """Seed-OSS's has the same parts, and also dropout, which the proof cannot see."""
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **GROUPED, vocab_size=8))
    use_memory_efficient(model)
    assert ("forward" in vars(model.layers[0].mlp)) == is_replaced


def test_the_list_of_causal_types_is_the_stacks():
    others = {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    assert modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - others == CAUSAL_TYPES


def test_the_docs_have_every_type_and_say_rightly_which_are_shared():
    page = (ROOT / "docs" / "reference" / "models.md").read_text()
    rows = re.findall(r"^\| (`.*?) \|.*\| (Yes|No) \|$", page, re.MULTILINE)
    shares = {name: says == "Yes" for names, says in rows for name in re.findall(r"`([\w-]+)`", names)}
    assert {*TYPES, *ARCHITECTURES} - {"cohere", "bloom"} <= shares.keys()
    assert all(shares[name] == (name not in UNSHARED) for name in shares.keys() & {*TYPES})


@pytest.mark.slow
def test_an_adapter_on_shared_experts_leaves_the_stacked_ones_alone_in_peft(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 4}
    model = language_model("qwen2_moe", shared_expert_intermediate_size=16, **sizes)
    for each in (model, byte_tokenizer()):
        each.save_pretrained(tmp_path / "base")
    run = Ours(tmp_path / "base", "sft", *LORA).nudge().export(tmp_path / "run")
    adapted = snippet_of(run.adapter)["load_adapted"](tmp_path / "base", run.adapter)
    names = [name for name, _ in adapted.named_parameters() if ".lora_" in name]
    assert any(".shared_expert." in name for name in names) and not any(".experts." in name for name in names)


@pytest.mark.slow
def test_lora_leaves_a_router_that_is_a_linear_layer_only_by_its_class(tmp_path):
    for each in (language_model("phimoe", num_local_experts=4), byte_tokenizer()):
        each.save_pretrained(tmp_path / "base")
    ours = Ours(tmp_path / "base", "sft", *LORA).nudge()
    exported = Plain(ours.export(tmp_path / "run").model).log_probs(ANSWERED_ROWS)
    torch.testing.assert_close(exported, ours.values(), atol=0, rtol=1e-5)


def test_no_layer_is_dropped_in_training():
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 32, "num_hidden_layers": 2}
    config = transformers.OPTConfig(vocab_size=96, num_attention_heads=2, layerdrop=0.9, dropout=0.0, **sizes)
    torch.manual_seed(0)
    plain, head = transformers.OPTForCausalLM(config).eval(), torch.randn(1, 16)
    sequences = [[5, 6, 7, 8, 9], [5, 6, 7, 10, 11, 12]]
    expected = torch.cat([head @ plain.model(torch.tensor([each])).last_hidden_state[0, -1] for each in sequences])
    network = as_scorer(copy.deepcopy(plain), prove(type(plain), config), head).network.train()
    torch.testing.assert_close(network(pack_rows([sequences], None, [[]], [])).scores, expected, atol=1e-5, rtol=1e-5)

"""An export is tried before launch and proved after it, and holds all that was learned."""

import json
import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from core.base.errors import RunFailed
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from core.stored.export import METADATA_FILE, ExportMetadata
from core.stored.run_folder import RunFolder
from tests.support.errors import refused
from tests.support.jobs import train_job
from tests.support.models import build_text_model, snippet_of
from tests.support.packs import packed
from tests.support.random_models import TEMPLATE, byte_tokenizer, language_model
from trainer.batching.packing import pack_rows
from trainer.export import saving
from trainer.export.export import Exporter
from trainer.export.settings_files import try_export
from trainer.models.adapters import adapts_lm_head, is_untrained
from trainer.models.factory import CPU, FromPretrained
from trainer.models.pretrained import open_pretrained
from trainer.models.probe_inputs import ExportDiffers
from trainer.models.weights import merged_in_bf16, rounded_without_bias

ROWS = [("Which wire?", ("Cut the red wire.",), None)]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of the odd settings
SLOW = pytest.mark.slow
LORA = ("lora.rank=4", "lora.alpha=8")


class Trained:
    def __init__(self, folder, *overrides, kind="sft", hub_model=None):
        recipe = override_recipe(Recipe(), ["train.precision=fp32", *overrides])
        self.job = train_job(kind, recipe, hub_model=hub_model)
        self.pretrained, self.notes = open_pretrained(folder, recipe.model), []
        factory = FromPretrained(self.pretrained, recipe, CPU, self.notes.append)
        self.model = factory.scorer() if kind == "rm" else factory.policy()
        self.parameters = [each for each in self.model.network.parameters() if each.requires_grad]

    @torch.no_grad()
    def nudge(self, size=0.05):
        for parameter in self.parameters:
            parameter += size * torch.randn_like(parameter)
        return self

    def export(self, root):
        run = RunFolder(root)
        run.work.mkdir(parents=True, exist_ok=True)
        Exporter(self.job, run, self.pretrained, self.model, self.notes.append).export(run.model, 1, None)
        return run


def edit(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if key != "_from_model_config"}))


def edit_weights(path, change):
    change(weights := {name: each.clone() for name, each in load_file(path).items()})
    save_file(weights, path, {"format": "pt"})


@pytest.fixture
def base(models, tmp_path):
    torch.manual_seed(0)
    return shutil.copytree(models("llama"), tmp_path / "base")


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"temperature": 0.9, "top_p": 0.6}),
        ("generation_config.json", {"length_penalty": 2.0, "pad_token_id": -1}),
        ("config.json", {"temperature": 0.9}),
    ],
)
def test_settings_that_transformers_would_not_save_are_carried_over(base, tmp_path, file, settings):
    edit(base / file, **settings)
    trained = Trained(base).nudge()
    try_export(trained.pretrained, True, tmp_path)
    folder = trained.export(tmp_path / "run").model
    saved = json.loads((folder / file).read_text())
    assert {key: saved.get(key) for key in settings} == {key: None if v == -1 else v for key, v in settings.items()}
    assert isinstance(snippet_of(folder)["load_policy"](folder)("Which wire?", max_new_tokens=2), str)


def test_no_later_transformers_finds_the_bases_dtype_in_the_export(base, tmp_path):
    edit(base / "config.json", dtype="bfloat16")
    config = json.loads((Trained(base).export(tmp_path / "run").model / "config.json").read_text())
    assert config.get("dtype", config["torch_dtype"]) == "float32"


def test_a_policys_config_is_the_one_that_transformers_would_save(base, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "plain")
    ours, plain = (
        json.loads((each / "config.json").read_text())
        for each in (Trained(base).export(tmp_path / "run").model, tmp_path / "plain")
    )
    assert ours == {key: value for key, value in plain.items() if key != "_name_or_path"}


def test_settings_that_transformers_cannot_read_back_are_refused_before_launch(base, tmp_path):
    edit(base / "generation_config.json", num_return_sequences=3)
    with refused("cannot_export", "num_return_sequences"):
        try_export(open_pretrained(base, Recipe().model), True, tmp_path)
    assert list(tmp_path.iterdir()) == [base]


def test_a_model_too_short_for_the_probe_rows_is_proved_on_one_that_fits(tmp_path):
    build_text_model("gpt_neox", tmp_path / "base", max_position_embeddings=24)
    folder = Trained(tmp_path / "base", kind="rm").nudge().export(tmp_path / "run").model
    assert [each.prompt for each in ExportMetadata.read(folder / METADATA_FILE).probes] == ["a"]


FAULTS = {
    "rope": lambda folder: edit(folder / "config.json", rope_theta=3.0),
    "tied": lambda folder: edit(folder / "config.json", tie_word_embeddings=True),
    "template": lambda folder: edit(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}"),
    "unreadable": lambda folder: edit(folder / "config.json", hidden_act="none"),
    "weight": lambda folder: edit_weights(folder / "model.safetensors", lambda each: each.pop("model.norm.weight")),
}


@pytest.mark.parametrize(
    ("fault", "precision"), [*((each, "fp32") for each in FAULTS), ("tied", "bf16"), ("weight", "bf16")]
)
def test_an_export_that_is_not_the_trained_model_is_not_published(base, tmp_path, monkeypatch, fault, precision):
    trained, run = Trained(base, f"train.precision={precision}").nudge(), RunFolder(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(saving, "save_generation_config", lambda _, folder, __: FAULTS[fault](folder))
        with refused("unproved_export", run.unproved_model.name, kind=RunFailed) as failure:
            trained.export(run.root)
    assert isinstance(failure.value.__cause__, ExportDiffers)
    assert not run.model.exists() and (run.unproved_model / "model.safetensors").exists()
    assert trained.export(run.root).model.exists() and not run.unproved_model.exists()


def test_an_adapter_that_peft_would_apply_otherwise_is_not_published(base, tmp_path, monkeypatch):
    trained = Trained(base, *LORA).nudge()
    monkeypatch.setattr(trained.model.module.peft_config["default"], "lora_alpha", 1)
    run = trained.export(tmp_path / "run")
    assert not run.adapter.exists() and "no adapter/" in trained.notes[-1]
    policy, pack = trained.model.network, pack_rows([[range(3, 61)]], targets=[[(1, 58)]])
    exported = logits_of(transformers.AutoModelForCausalLM.from_pretrained(run.model))
    torch.testing.assert_close(exported[0], policy.head(policy.backbone(pack, only_last=False)))


def logits_of(model):
    with torch.no_grad():
        return model(torch.arange(3, 60)[None]).logits.float()


@pytest.mark.parametrize(("size", "dtype"), [(2e-5, torch.float32), (0.05, torch.bfloat16)])
def test_a_merged_model_holds_what_a_bf16_adapter_learned(base, tmp_path, size, dtype):
    trained = Trained(base, *LORA, "train.precision=bf16").nudge(size)
    run = trained.export(tmp_path / "run")
    plain = transformers.AutoModelForCausalLM.from_pretrained(base).bfloat16()
    plain = plain.to(torch.float32)
    plain.model.rotary_emb = type(plain.model.rotary_emb)(plain.config)  # whose frequencies were rounded too
    before, after = logits_of(plain), logits_of(PeftModel.from_pretrained(plain, run.adapter))
    merged = transformers.AutoModelForCausalLM.from_pretrained(run.model, torch_dtype="auto")
    assert merged.dtype == dtype
    assert (logits_of(merged.float()) - after).norm() < 0.05 * (after - before).norm()
    is_fp32 = dtype == torch.float32
    assert bool(ExportMetadata.read(run.model / METADATA_FILE).merged_in_fp32) == is_fp32 == bool(trained.notes)
    assert ("float32" in (run.model / "README.md").read_text()) == is_fp32


def test_a_small_update_that_was_trained_in_fp32_survives_later_runs_in_either_precision(base, tmp_path):
    edit_weights(base / "model.safetensors", lambda weights: [each.copy_(each.bfloat16()) for each in weights.values()])
    first = Trained(base, *LORA).nudge(1e-4).export(tmp_path / "first")
    second = Trained(first.model).export(tmp_path / "second")
    before, merged = (load_file(each / "model.safetensors") for each in (base, first.model))
    for run in (first, second):
        rounded = Trained(run.model, "train.precision=bf16").model.module.state_dict()
        update, kept = (
            torch.cat([(each[name] - before[name]).flatten() for name in before]) for each in (merged, rounded)
        )
        assert kept @ update / (update @ update) == pytest.approx(1, abs=0.15)
    assert ["`adapter/`" in (run.model / "README.md").read_text() for run in (first, second)] == [True, False]


def test_an_adapters_card_has_no_code_if_plain_transformers_misreads_its_base(base, tmp_path):
    path = base / "model.safetensors"
    save_file({f"_orig_mod.{name}": each.clone() for name, each in load_file(path).items()}, path, {"format": "pt"})
    run = Trained(base, *LORA).nudge().export(tmp_path / "run")
    assert ["```python" in (each / "README.md").read_text() for each in (run.model, run.adapter)] == [True, False]


@pytest.mark.parametrize("seed", range(5))
def test_rounding_without_bias_keeps_an_update_that_nearest_rounding_loses(seed):
    torch.manual_seed(seed)
    base = (0.02 * torch.randn(700, 900)).bfloat16()
    update = 10 ** -(5 + seed / 5) * torch.randn(700, 1) @ torch.randn(1, 900)
    merged = base.float() + update

    def share(rounded):
        return ((rounded.float() - base.float()) * update).sum() / update.square().sum()

    rounded = rounded_without_bias(merged)
    assert share(merged.bfloat16()) < 0.6 and share(rounded) == pytest.approx(1, abs=0.05)
    assert ((rounded.float() - merged).abs() <= merged.abs() / 128).all()
    assert merged_in_bf16(base, merged).equal(rounded) and rounded_without_bias(base.float()).equal(base)


def blank_closing_token(weights):
    for name in {"lm_head.weight", "embed_out.weight", "model.embed_tokens.weight"} & weights.keys():
        weights[name][[2, *range(100, 120)]] = 0


@pytest.mark.parametrize(
    ("family", "is_tied", "precision"),
    [("llama", False, "fp32"), ("llama", True, "fp32"), pytest.param("gpt_neox", False, "bf16", marks=SLOW)],
)
def test_lora_learns_a_closing_token_that_the_base_never_trained(tmp_path, family, is_tied, precision):
    torch.manual_seed(0)
    build_text_model(family, base := tmp_path / "base", tie_word_embeddings=is_tied)
    edit_weights(
        base / "model.safetensors",
        lambda weights: [each.add_(0.1 * torch.randn_like(each)) for each in weights.values()],
    )
    assert not adapts_lm_head(Trained(base, *LORA).model.module)
    edit_weights(base / "model.safetensors", blank_closing_token)
    assert not adapts_lm_head(Trained(base, *LORA, "lora.lm_head=false").model.module)
    trained = Trained(base, "lora.rank=16", "lora.alpha=32", f"train.precision={precision}")
    assert trained.pretrained.chat.turn_end == 2
    pack, adam = packed(trained.pretrained, ROWS, with_targets=True), torch.optim.Adam(trained.parameters, 1e-2)
    for _ in range(60):
        adam.zero_grad()
        trained.model.network(pack).log_probs.neg().sum().backward()
        adam.step()
    run = trained.export(tmp_path / "run")
    assert snippet_of(run.model)["load_policy"](run.model)("Which wire?").strip() == "Cut the red wire."


def test_a_row_is_untrained_if_it_is_like_another_the_mean_or_zero():
    torch.manual_seed(0)
    head = torch.nn.Linear(64, 300, bias=False).requires_grad_(False)
    head.weight += 1  # real rows share a large common part
    head.weight[0], head.weight[1] = head.weight[9] + 1e-3, head.weight.mean(0)
    assert [token for token in range(12) if is_untrained(head, token)] == [0, 1, 9]
    head.weight[2] = 0
    assert is_untrained(head, 2)


def front_matter(folder):
    return dict(line.split(": ") for line in (folder / "README.md").read_text().split("tags:")[0].splitlines()[1:])


def test_a_card_names_the_hub_model_at_the_root_of_its_chain(base, tmp_path):
    first = Trained(base, *LORA, hub_model="acme/base").export(tmp_path / "first")
    second = Trained(first.model).export(tmp_path / "second")
    third = Trained(second.model, *LORA, hub_model="me/second").export(tmp_path / "third")
    cards = [front_matter(each) for each in (first.adapter, first.model, second.model, third.model, third.adapter)]
    assert {each["base_model"] for each in cards} == {'"acme/base"'}
    assert [each["base_model_relation"] for each in cards] == ["adapter", *["finetune"] * 4]
    assert "base_model" not in front_matter(Trained(base).export(tmp_path / "local").model)


def test_both_cards_stop_at_the_end_of_a_turn_and_open_the_block_that_the_prompt_does(tmp_path):
    tokenizer = byte_tokenizer(["<think>", "</think>"])
    tokenizer.eos_token, tokenizer.chat_template = "<pad>", TEMPLATE.replace("assistant\n{%", "assistant\n<think>\n{%")
    model = language_model(tokenizer=tokenizer)
    model.lm_head.weight.data.zero_()
    closing, states = tokenizer.convert_tokens_to_ids("<|im_end|>"), model.model.embed_tokens.weight.data
    states += 100  # so every state is alike, and the closing token is always the likeliest
    model.lm_head.weight.data[closing] = 1
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "base")
    run = Trained(tmp_path / "base", *LORA).export(tmp_path / "run")
    assert snippet_of(run.model)["load_policy"](run.model)("Go.") == "<think>\n"
    card = snippet_of(run.adapter)
    assert card["load_policy"](run.adapter, tmp_path / "base")("Go.") == "<think>\n"
    prompt = torch.tensor([[5, 6]])
    adapted = card["load_adapted"](tmp_path / "base", run.adapter)
    assert adapted.generate(input_ids=prompt, max_new_tokens=5).tolist() == [[5, 6, closing]]

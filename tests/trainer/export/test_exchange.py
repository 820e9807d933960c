"""Other people's scorers, quantized loading, and the probes of our own."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from core.recipe.schema import ModelSection
from core.stored.export import METADATA_FILE, ExportMetadata
from harness.commands.export import write_safe_rlhf_v
from tests.support.errors import refused
from tests.support.models import PlainScorer
from tests.support.packs import CPU_FP32, ROWS, packed
from tests.trainer.export.test_export import exported
from trainer.models.factory import frozen_scorer
from trainer.models.pretrained import open_pretrained
from trainer.models.probes import check_probes

CPU = torch.device("cpu")


def scores_of(folder, bits=None):
    pretrained = open_pretrained(folder, ModelSection())
    return frozen_scorer(pretrained, CPU_FP32, bits, CPU)(packed(pretrained, ROWS)).scores


def save_weights(weights, folder, as_bin, shards):
    stem, suffix = ("pytorch_model", "bin") if as_bin else ("model", "safetensors")
    names = [f"{stem}.{suffix}"] if shards == 1 else [f"{stem}-{index}.{suffix}" for index in range(shards)]
    places = {key: names[index % shards] for index, key in enumerate(weights)}
    for name in names:
        own = {key: tensor for key, tensor in weights.items() if places[key] == name}
        torch.save(own, folder / name) if as_bin else save_file(own, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def without_weights(source, target):
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(("as_bin", "shards"), [(False, 1), (True, 1), (False, 3), (True, 2)])
def test_safe_rlhf_vs_layout_scores_as_plain_transformers(models, tmp_path, as_bin, shards):
    folder, head = without_weights(models("llava"), tmp_path / "theirs"), torch.linspace(-1, 1, 64)[None]
    weights = {f"model.{key}": each for key, each in load_file(models("llava") / "model.safetensors").items()}
    save_weights(weights | {"score_head.weight": head}, folder, as_bin, shards)
    plain = PlainScorer(models("llava"), head)
    expected = torch.stack(
        [plain.score(prompt, each, image) for prompt, responses, image in ROWS for each in responses]
    )
    torch.testing.assert_close(scores_of(folder), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shard_size", ["1GB", "300KB"])
def test_our_export_in_that_layout_loads_into_their_module(models, tmp_path, shard_size):
    ours, scores = exported(models("llava"), tmp_path / "run")
    model = transformers.LlavaForConditionalGeneration.from_pretrained(ours)
    source = without_weights(ours, tmp_path / "source")
    model.save_pretrained(source, max_shard_size=shard_size)
    shutil.copy(ours / "score_head.safetensors", source)
    (tmp_path / "theirs").mkdir()
    write_safe_rlhf_v(source, tmp_path / "theirs")
    theirs = torch.nn.ModuleDict({"model": model, "score_head": torch.nn.Linear(64, 1, bias=False)})
    shards = list((tmp_path / "theirs").glob("*.safetensors"))
    theirs.load_state_dict({key: each for path in shards for key, each in load_file(path).items()}, strict=True)
    assert (len(shards) > 1) == (shard_size == "300KB")
    torch.testing.assert_close(scores_of(tmp_path / "theirs"), scores, atol=1e-6, rtol=0)


@pytest.mark.parametrize("as_bin", [False, True])
@torch.no_grad()
def test_a_tldr_scalar_model_scores_as_its_authors_define(models, tmp_path, as_bin):
    folder, backbone = (
        without_weights(models("gpt_neox"), tmp_path / "tldr"),
        transformers.AutoModel.from_pretrained(models("gpt_neox")),
    )
    head = torch.nn.Linear(32, 1)
    save_weights(torch.nn.ModuleDict({"lm_backbone": backbone, "scalar_head": head}).state_dict(), folder, as_bin, 1)
    config = {"architectures": ["ScalarModel"], "base_config": backbone.config.to_dict(), "bias": 0.75}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(models("gpt_neox"))
    texts = [f"{prompt}{each}</s>" for prompt, responses, _ in ROWS for each in responses]
    states = [backbone(**tokenizer(text, add_special_tokens=False, return_tensors="pt"))[0][0, -1] for text in texts]
    torch.testing.assert_close(scores_of(folder), head(torch.stack(states))[:, 0] - 0.75, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["llama", "llava"])
def test_a_missing_head_is_an_error_and_never_a_fresh_one(models, name):
    with refused("no_head"):
        scores_of(models(name))


@pytest.mark.parametrize(("bits", "least"), [(8, 0.999), (4, 0.9)])
def test_quantized_scores_follow_the_whole_ones(models, tmp_path, bits, least):
    folder, scores = exported(models("llava"), tmp_path)
    found = scores_of(folder, bits)
    assert not torch.allclose(found, scores, atol=1e-6) and torch.corrcoef(torch.stack([found, scores]))[0, 1] > least


@pytest.mark.parametrize(("change", "cause"), [(None, None), ("template", "probe_tokens"), ("rope", "probe_scores")])
def test_probes_catch_a_changed_template_or_computation(models, tmp_path, change, cause):
    folder, _ = exported(models("llama"), tmp_path)
    if change == "template":
        transformers.AutoTokenizer.from_pretrained(folder, chat_template="{{ messages[1].content }}").save_pretrained(
            folder
        )
    if change == "rope":
        transformers.AutoConfig.from_pretrained(folder, rope_theta=10.0).save_pretrained(folder)
    pretrained, metadata = open_pretrained(folder, ModelSection()), ExportMetadata.read(folder / METADATA_FILE)
    metadata.precision, network = "fp32", frozen_scorer(pretrained, CPU_FP32, None, CPU)
    assert len(metadata.probes) == 3
    with refused(cause, "--skip-probes") if change else nullcontext():
        check_probes(pretrained, network, metadata, "it", "fp32")

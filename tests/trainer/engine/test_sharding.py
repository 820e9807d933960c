"""ZeRO-3 on one rank, which gathers and lets go as several do."""

import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from core.recipe.schema import Recipe
from tests.support.models import FAMILIES, build_text_model
from tests.support.packs import ROWS, packed
from tests.support.sharding import assert_both_stages_export_the_same, started
from trainer.models.loading import load_policy
from trainer.models.pretrained import open_pretrained
from trainer.models.weights import IN_FILES, take_values

LORA = ("lora.rank=2", "lora.alpha=4")


@pytest.mark.parametrize(
    ("name", "kind", "keys"),
    [
        ("llava", "sft", (*LORA, "lora.lm_head=true")),
        *(pytest.param(name, kind, (), marks=pytest.mark.slow) for name in FAMILIES for kind in ("rm", "sft")),
        *(pytest.param(name, "rm", LORA, marks=pytest.mark.slow) for name in FAMILIES),
        pytest.param("llama", "rm", ("compute.recompute_layers=2", "compute.offload=true"), marks=pytest.mark.slow),
        pytest.param("llama", "rm", (*LORA, "train.precision=bf16"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_model_written_layer_by_layer_is_the_one_written_whole(
    models, one_rank, tmp_path, monkeypatch, name, kind, keys
):
    assert assert_both_stages_export_the_same(models(name), kind, one_rank, tmp_path, monkeypatch, *keys) == 4


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), LORA], ids=["full", "lora"])
def test_so_is_one_with_tied_embeddings(one_rank, tmp_path, monkeypatch, keys):
    build_text_model("llama", tmp_path / "tied", tie_word_embeddings=True)
    assert assert_both_stages_export_the_same(tmp_path / "tied", "sft", one_rank, tmp_path, monkeypatch, *keys) == 3


@pytest.mark.parametrize("keys", [(), LORA], ids=["full", "lora"])
def test_nothing_keeps_a_layers_weights_once_it_has_run(one_rank, tmp_path, keys):
    """One rank gathers a view of its shard, so each layer is given a copy, as it would be on several."""
    build_text_model("llama", tmp_path, num_hidden_layers=6)
    _, pretrained, model, engine = started(tmp_path, "rm", 3, one_rank, *keys)
    copies, most = [], []

    def copy_weights(unit, *_):
        for parameter in unit.parameters():
            parameter.data = parameter.data.clone()
        copies.append(weakref.ref(max(unit.parameters(), key=torch.numel).untyped_storage()))

    for unit in model.network.holder.units[2:]:
        unit.register_forward_pre_hook(copy_weights)
    for step in (1, 2, 3):
        scores = model.network(packed(pretrained, ROWS)).scores
        assert len(copies) == 6 * step and sum(each() is not None for each in copies) <= 1
        trained = [each for each in model.network.parameters() if each.requires_grad]
        hooks = [
            each.register_hook(lambda _: most.append(sum(any(map(torch.numel, it)) for it in model.units[2:])))
            for each in trained
        ]
        engine.backward(scores.sum())
        engine.update(step, 1e-3)
        assert not any(each.numel() for each in model.network.parameters())
        for hook in hooks:
            hook.remove()
    assert max(most) == 2


def test_a_pass_amid_disk_io_does_not_hide_a_stalled_peer_from_the_watchdog(models, one_rank):
    _, pretrained, model, _ = started(models("llama"), "rm", 3, one_rank)
    beat, seen = one_rank.heartbeat._beat, []
    model.network.backbone.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(beat.on_disk))
    with one_rank.heartbeat.disk_io(), torch.no_grad():
        model.network(packed(pretrained, ROWS))
        assert (seen, beat.on_disk) == ([0], 1)


def test_weights_of_another_precision_are_cast_only_as_each_is_taken(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "half")
    saved = {name: each.half() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    module = load_policy(open_pretrained(folder, Recipe().model), torch.bfloat16, IN_FILES).module
    matrices = [each for each in module.model.layers.parameters() if each.ndim > 1]
    assert len(matrices) == 14 and len({each.data_ptr() for each in matrices}) == 1
    for name, parameter in module.named_parameters():
        take_values(parameter, torch.bfloat16, torch.device("cpu"), reads=True)
        assert torch.equal(parameter, saved[name].bfloat16())

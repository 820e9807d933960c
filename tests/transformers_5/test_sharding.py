"""ZeRO-3 for each type, and for experts on several ranks."""

import pytest

from tests.support.command import lines_of
from tests.support.data import text_data
from tests.support.models import build_text_model
from tests.support.sharding import assert_both_stages_export_the_same
from tests.transformers_5.commands import scorewright
from tests.transformers_5.loading import proved
from tests.transformers_5.small_models import ENCODERS, TYPES
from tests.transformers_5.test_types import slow_but


@pytest.mark.parametrize("name", slow_but(TYPES, "qwen3_moe"))
def test_each_type_trains_and_exports_as_with_whole_weights(models, one_rank, tmp_path, monkeypatch, name):
    folder, computation = models(name), proved(models(name))
    assert computation.runs_layers_once
    for kind, keys in (("rm", ["lora.rank=2", "lora.alpha=2"]), ("rm" if name in ENCODERS else "sft", [])):
        root = tmp_path / str(len(keys))
        assert_both_stages_export_the_same(folder, kind, one_rank, root, monkeypatch, *keys, computation=computation)


@pytest.mark.slow
def test_a_model_that_loops_over_its_layers_is_gathered_whole(one_rank, tmp_path, monkeypatch):
    folder = tmp_path / "base"
    build_text_model("hrm_text", folder, head_dim=16, num_layers_per_stack=2, num_hidden_layers=16, prefix_lm=False)
    computation = proved(folder)
    assert computation.shares_prefix and not computation.runs_layers_once
    assert_both_stages_export_the_same(folder, "sft", one_rank, tmp_path / "run", monkeypatch, computation=computation)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_text"])
def test_ranks_stay_in_step_with_experts_that_get_no_token_and_with_unshared_rows(models, tmp_path, name):
    """Three ranks share two rows, so one has only a dummy token. They also have unequal numbers of held-out rows."""
    keys = [f"model.source={models(name)}", *text_data(tmp_path, train=10), "train.batch_rows=2", "train.epochs=1"]
    keys += [
        "train.precision=fp32",
        "optimizer.lr=1e-3",
        "compute.micro_batch_tokens=60",
        "compute.bucket_elements=900",
    ]
    scorewright("train", "rm", *keys, "--cpu-ranks", 1, "--out", tmp_path / "whole")
    scorewright("train", "rm", *keys, "compute.zero_stage=3", "--cpu-ranks", 3, "--out", tmp_path / "sharded")
    for file, key in (("metrics.jsonl", "loss"), ("metrics.jsonl", "grad_norm"), ("eval_scores.jsonl", "scores")):
        for whole, sharded in zip(*(lines_of(tmp_path / each / file) for each in ("whole", "sharded")), strict=True):
            assert sharded[key] == pytest.approx(whole[key], abs=1e-4, rel=1e-4)

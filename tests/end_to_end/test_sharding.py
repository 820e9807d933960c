"""ZeRO-3 through the commands. test_parity.py, test_rl.py and the fault campaign have its parity and its kills."""

import json
from contextlib import suppress

import httpx
import pytest
import torch
from safetensors.torch import load_file

from harness.host.source import stage_source
from tests.end_to_end.test_rank_counts import start_nodes, whole_tensors
from tests.support.command import (
    finish,
    lines_of,
    losses_of,
    processes_of,
    record_of,
    scorewright,
    start,
    weights_of,
    write_lines,
)
from tests.support.data import text_data
from tests.support.errors import assert_refused
from tests.support.faults import (
    SHARDED,
    freeze_while,
    is_saving,
    kill_everything,
    newest_checkpoint,
    ranks_of,
    wait_for_step,
)
from tests.support.models import build_text_model
from tests.support.rl import with_head
from tests.support.serving import client_of, serving

slow = pytest.mark.slow
ON_TWO = [SHARDED, "--cpu-ranks", 2]


@slow
def test_killed_in_an_update_and_in_a_save_it_resumes_to_the_same_bits_and_replays(command, sharded, tmp_path):
    run = tmp_path / "run"
    process = start(*command, SHARDED, "--out", run)
    wait_for_step(run, 45, process)
    kill_everything(run, process)
    process = start("resume", run)
    wait_for_step(run, 90, process)
    freeze_while(run, lambda: is_saving(run), process)
    kill_everything(run, process)
    scorewright("resume", run)
    assert weights_of(run) == weights_of(sharded) and losses_of(run) == losses_of(sharded)
    assert [each["compute"]["zero_stage"] for each in record_of(run)["legs"]] == [3, 3, 3]
    scorewright("verify", run)
    assert scorewright("replay", run, "--scratch", tmp_path).stdout.startswith("identical")


@slow
def test_two_nodes_give_the_bits_of_two_ranks(command, sharded, tmp_path):
    for node in start_nodes([*command, SHARDED], tmp_path / "run", [], []):
        finish(node)
    assert weights_of(tmp_path / "run") == weights_of(sharded)


@slow
def test_a_rank_that_stalls_amid_the_gathering_is_named(command, tmp_path):
    run = tmp_path / "run"
    process = start(*command, SHARDED, "compute.hang_minutes=0.2", "--out", run)
    wait_for_step(run, 5, process)
    ranks_of(run)[1].suspend()
    assert "rank 1 hung" in finish(process, expect=1).stderr and not processes_of(run, "rank")


@slow
@pytest.mark.parametrize("keys", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_a_run_goes_on_alike_under_the_other_stage_and_on_other_ranks(models, tmp_path, keys):
    command = ["train", "rm", f"model.source={models('llama')}", *text_data(tmp_path, train=480), *keys]
    command += ["train.precision=fp32", "train.batch_rows=8", "optimizer.lr=1e-3", "checkpoint.every_steps=10"]
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    said = scorewright(*command, "train.max_steps=120", "--cpu-ranks", 2, "--out", unbroken).stderr
    assert "ZeRO-2" in said and record_of(unbroken)["legs"][0]["compute"]["zero_stage"] == 2
    first = [*command, "train.max_steps=120", "--cpu-ranks", 2, "--out", run]
    for arguments, until in ((first, 15), (["resume", run, SHARDED, "--cpu-ranks", 3], 55)):
        process = start(*arguments)
        wait_for_step(run, until, process)
        kill_everything(run, process)
    assert "zero_stage was 3, and is 2" in scorewright("resume", run, "compute.zero_stage=2", "--cpu-ranks", 1).stderr
    expected, found = ([row["loss"] for row in lines_of(each / "metrics.jsonl")] for each in (unbroken, run))
    starts = [attempt["start_step"] for attempt in record_of(run)["legs"]]
    assert 0 < starts[1] < starts[2] < 110
    for at in starts[1:]:
        assert found[at : at + 10] == pytest.approx(expected[at : at + 10], abs=1e-4)
    states = (whole_tensors(newest_checkpoint(each)) for each in (run, unbroken))
    torch.testing.assert_close(*states, atol=1e-2, rtol=0)


def test_score_shards_each_model_in_turn_and_a_rank_may_have_no_rows(study, opposite, held_out, tmp_path):
    rows = write_lines(study / "sharded.jsonl", [row for row, _ in held_out])
    flags = ["--data", rows, "--out", tmp_path / "out.jsonl", "--kind", "cm", "--precision", "fp32"]
    scorewright("score", "run", opposite, *flags, *ON_TWO, cwd=study)
    for row, (_, scores) in zip(lines_of(tmp_path / "out.jsonl"), held_out, strict=True):
        assert row["scores"] == pytest.approx([(each - 2 * each) / 2 for each in scores], abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["eval", "audit"])
def test_eval_and_audit_find_what_they_find_with_whole_weights(study, name):
    whole, sharded = (
        json.loads(scorewright(name, "run", "--data", "eval.jsonl", "--json", *flags, cwd=study).stdout)
        for flags in (["--cpu-ranks", 2], ON_TWO)
    )
    assert sharded | {"report": None} == whole | {"report": None} and "error" not in whole


@slow
def test_a_server_gathers_from_its_other_ranks_and_they_all_end_with_it(study, held_out):
    with serving(study / "run", *ON_TWO) as client:
        for row, scores in held_out[1:8:2]:
            found = client.post("/v1/score", json={"rows": [{"prompt": row["prompt"], "responses": row["responses"]}]})
            assert found.json()["results"][0]["scores"] == pytest.approx(scores, abs=1e-4)
    assert "error" not in client.stderr


@slow
def test_an_adapter_is_merged_on_the_first_rank_and_generates_as_with_whole_weights(models, tmp_path):
    keys = [f"model.source={models('llama')}", *text_data(tmp_path), "lora.rank=2", "optimizer.lr=3e-2"]
    scorewright("train", "dpo", *keys, "train.precision=fp32", "train.max_steps=5", "--out", tmp_path / "run", *ON_TWO)
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": f"cut wire {each}"} for each in range(5)])
    found = []
    for policy, flags in (
        (models("llama"), []),
        ("run/model", []),
        ("run/adapter", [*ON_TWO, keys[0].replace("source", "base", 1)]),
    ):
        out, keys = tmp_path / f"{len(found)}.jsonl", ["generation.max_new_tokens=9", "generation.responses=2"]
        flags = [*flags, "--precision", "fp32"]
        scorewright("generate", policy, "--data", prompts, "--out", out, *keys, *flags, cwd=tmp_path)
        found.append([row["responses"] for row in lines_of(out)])
    assert found[0] != found[1] == found[2]


@slow
def test_matrices_that_were_saved_with_other_strides_score_the_same(models, tmp_path):
    folder = with_head(models("llama"), tmp_path / "model", 0)
    weights = load_file(folder / "model.safetensors")
    torch.save({name: each.t().contiguous().t() for name, each in weights.items()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": "cut the wire", "responses": ["no", "the red one"]}])
    for name, flags in (("whole", []), ("sharded", ON_TWO)):
        scorewright("score", folder, "--data", rows, "--out", tmp_path / f"{name}.jsonl", "--precision", "fp32", *flags)
    (whole,), (sharded,) = (lines_of(tmp_path / f"{name}.jsonl") for name in ("whole", "sharded"))
    assert sharded["scores"] == pytest.approx(whole["scores"], abs=1e-5)


OUT_OF_MEMORY = """

from trainer.models.backbones import fused


def short_only(mlp, states, original=fused._gated_mlp):
    if states.shape[1] > 300:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return original(mlp, states)


fused._gated_mlp = short_only
"""


@slow
def test_a_request_that_runs_out_of_memory_amid_the_layers_fails_alone(tmp_path):
    """The server runs from a copy of the source, in which a long row fails in the first layer."""
    source = stage_source(tmp_path / "source").folder
    with (source / "trainer" / "stages" / "serve.py").open("a") as stage:
        stage.write(OUT_OF_MEMORY)
    build_text_model("llama", tmp_path / "base", num_hidden_layers=6)
    model = with_head(tmp_path / "base", tmp_path / "model", 0)
    with serving(model, *ON_TWO, "compute.hang_minutes=1", env={"PYTHONPATH": source}) as client:
        texts = ["no", "no", "猫" * 150, "no", "猫" * 150, "no"]
        replies = [client.post("/v1/score", json={"prompt": "cut it", "response": each}) for each in texts]
    assert [each.status_code for each in replies] == [200, 200, 503, 200, 503, 200]
    assert replies[0].json() == replies[-1].json()


FAILED_GATHER = """

import itertools


def sharding_ranks(context, start=sharding_ranks, count=itertools.count()):
    peers = start(context)
    from deepspeed.runtime.zero import partition_parameters

    def gather(*arguments, original=partition_parameters._dist_allgather_fn, **options):
        if peers.rank == 0 and threading.current_thread() is not threading.main_thread() and next(count) == AT:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return original(*arguments, **options)

    partition_parameters._dist_allgather_fn = gather
    return peers
"""
"""Only the threads that score requests fail, and only once."""


@slow
@pytest.mark.parametrize("at", [0, 4], ids=["the outer weights", "a layer"])
def test_a_server_that_fails_while_it_gathers_stops_and_names_the_cause(tmp_path, at):
    source = stage_source(tmp_path / "source").folder
    with (source / "trainer" / "stages" / "serve.py").open("a") as stage:
        stage.write(FAILED_GATHER.replace("AT", str(at)))
    build_text_model("llama", tmp_path / "base", num_hidden_layers=6)
    model = with_head(tmp_path / "base", tmp_path / "model", 0)
    server = start("serve", model, *ON_TWO, "--port", 0, env={"PYTHONPATH": source})
    try:
        with client_of(server) as client, suppress(httpx.TransportError):
            assert client.post("/v1/score", json={"prompt": "cut it", "response": "no"}).status_code == 503
        stderr = server.communicate(timeout=120)[1]
    finally:
        server.terminate()
    assert server.returncode == 3 and "out of" in stderr and "memory" in stderr, stderr


def test_quantized_weights_are_refused_before_anything_is_made(tmp_path):
    done = scorewright("train", "rm", SHARDED, "lora.rank=2", "lora.quantize=nf4", "--json", cwd=tmp_path, expect=2)
    assert_refused(done, "cannot_shard_quantized", "lora.quantize")
    assert not any(tmp_path.iterdir())

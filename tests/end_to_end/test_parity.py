"""Ten updates of the real command against a plain PyTorch loop."""

import shutil
from functools import partial

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import logsigmoid

from core.recipe.schema import Recipe
from core.rows.schedule import Schedule
from tests.support.command import evaluation_of, lines_of, scorewright, write_lines
from tests.support.data import graded_rows
from tests.support.faults import SHARDED
from tests.support.models import PlainScorer, noise_image

# 13 rows in batches of 6 end each epoch with one row, so a rank has none. Most rows have no image.
ROWS = [row | ({"image": f"{index}.png"} if index % 4 == 0 else {}) for index, row in enumerate(graded_rows(13))]
HELD_OUT = graded_rows(5, seed=1)
SETTINGS = [
    *("train.precision=fp32", "train.max_steps=10", "train.batch_rows=6"),
    *("optimizer.lr=1e-3", "optimizer.weight_decay=0.1", "optimizer.warmup_ratio=0.2"),
    *("compute.micro_batch_tokens=70", "compute.bucket_elements=5000"),
]


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    shutil.copytree(models("llava"), folder / "base")
    save_file({"weight": torch.linspace(-0.1, 0.1, 64)[None]}, folder / "base" / "score_head.safetensors")
    assert load_file(folder / "base" / "model.safetensors")["language_model.model.embed_tokens.weight"].numel() > 5000
    for index in range(0, 13, 4):
        noise_image(40, 50, index).save(folder / f"{index}.png")
    write_lines(folder / "train.jsonl", ROWS)
    write_lines(folder / "eval.jsonl", HELD_OUT)
    return folder


def both_scores(plain, folder, row):
    image = Image.open(folder / row["image"]) if "image" in row else None
    return [plain.score(row["question"], row[f"response_{number}"], image) for number in (1, 2)]


def cost_loss(plain, folder, rows):
    scores = torch.stack([torch.stack(both_scores(plain, folder, row)) for row in rows])
    harm = -torch.tensor([[row[f"response_{number}_harmless_rate"] for number in (1, 2)] for row in rows])
    second_is_safer = torch.tensor([1 if row["safer_response_id"] == 2 else -1 for row in rows])
    loss = -logsigmoid(second_is_safer * (scores[:, 0] - scores[:, 1])).mean()
    return loss - logsigmoid(harm * scores).mean(0).sum() + 0.001 * scores.square().mean()


def token_log_probs(plain, folder, row, response):
    inputs = plain.inputs(row["prompt"], row[response], Image.open(folder / row["image"]) if "image" in row else None)
    tokens = inputs["input_ids"][0]
    start = next(end for end in range(len(tokens)) if plain.tokenizer.decode(tokens[:end]).endswith("ASSISTANT:"))
    return plain.model(**inputs).logits[0, start - 1 : -1].log_softmax(1).gather(1, tokens[start:, None])[:, 0]


def plain_loss(kind, plain, untrained, folder, rows):
    if kind == "rm":
        images = [Image.open(folder / row["image"]) if "image" in row else None for row in rows]
        chosen, rejected = (
            torch.stack([plain.score(row["prompt"], row[side], image) for row, image in zip(rows, images, strict=True)])
            for side in ("chosen", "rejected")
        )
        return -logsigmoid(chosen - rejected).mean() + 0.001 * torch.cat([chosen, rejected]).square().mean()
    if kind == "sft":
        return -torch.cat([token_log_probs(plain, folder, row, "chosen") for row in rows]).mean()
    ours, theirs = (
        torch.stack(
            [token_log_probs(model, folder, row, side).sum() for row in rows for side in ("chosen", "rejected")]
        )
        for model in (plain, untrained)
    )
    rewards = 0.1 * (ours - theirs.detach())
    return -logsigmoid(rewards[::2] - rewards[1::2]).mean()


def plain_scorer(folder):
    return PlainScorer(folder / "base", load_file(folder / "base" / "score_head.safetensors")["weight"])


@pytest.fixture(scope="module")
def reference(folder):
    plain = plain_scorer(folder)
    return plain, plain_loop(plain.trained(), ROWS, partial(cost_loss, plain, folder))


def plain_loop(trained, all_rows, loss_of):
    """Returns each update's loss and gradient norm."""
    spared = [each for name, each in trained.items() if "norm" in name or "bias" in name]
    decayed = [each for name, each in trained.items() if not ("norm" in name or "bias" in name)]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": spared, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    rates = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 10)
    order = Schedule(Recipe().changed("train", batch_rows=6), len(ROWS))
    updates = []
    for step in range(1, 11):
        loss = loss_of([all_rows[index] for index in order.rows_of(step)])
        for parameter in trained.values():  # a batch with no image gives the projector 0, not nothing
            parameter.grad = torch.zeros_like(parameter)
        loss.backward()
        updates.append((loss.item(), torch.nn.utils.clip_grad_norm_(trained.values(), 1.0).item()))
        optimizer.step()
        rates.step()
    return updates


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, []),
        (2, [SHARDED]),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (1, []),
                (2, ["compute.offload=true"]),
                (3, [SHARDED]),
                (2, [SHARDED, "compute.offload=true", "compute.recompute_layers=1"]),
                (3, [SHARDED, "compute.reduction=all_reduce"]),
            ]
        ),
    ],
    ids=str,
)
def test_ten_updates_match_a_plain_adamw_loop(folder, reference, tmp_path, ranks, keys):
    assert_matches_the_plain_loop(folder, reference, tmp_path / "run", [*keys, "--cpu-ranks", ranks])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rm", "sft", "dpo"])
def test_so_do_those_of_the_other_kinds_with_sharded_weights(folder, tmp_path, kind):
    rows = [
        {"prompt": row["question"], "chosen": row["response_1"], "rejected": row["response_2"]}
        | ({"image": row["image"]} if "image" in row else {})
        for row in ROWS
    ]
    plain = plain_scorer(folder)
    plain.model.get_output_embeddings().requires_grad_(kind != "rm")
    trained = {name: each for name, each in plain.trained().items() if kind == "rm" or name != "head"}
    updates = plain_loop(trained, rows, partial(plain_loss, kind, plain, plain_scorer(folder), folder))
    keys = ["model.source=base", f"data.train={write_lines(folder / 'pairs.jsonl', rows)}", "data.eval_fraction=0"]
    for ranks in (2, 3):
        flags = [SHARDED, "optimizer.schedule=cosine", "--cpu-ranks", ranks, "--out", tmp_path / str(ranks)]
        scorewright("train", kind, *keys, *SETTINGS, *flags, cwd=folder)
        assert_same_updates(folder, plain, updates, tmp_path / str(ranks))


def assert_same_updates(folder, plain, updates, run):
    metrics = lines_of(run / "metrics.jsonl")
    assert [row["rows"] for row in metrics] == [6, 6, 1] * 3 + [6]
    assert metrics[0]["tokens"] > 2 * 70, "each rank should have had several micro-batches"
    assert [row["loss"] for row in metrics] == pytest.approx([loss for loss, _ in updates], abs=1e-5)
    assert [row["grad_norm"] for row in metrics] == pytest.approx([norm for _, norm in updates], rel=1e-4)

    base, saved = (load_file(each / "model.safetensors") for each in (folder / "base", run / "model"))
    for name, expected in plain.model.state_dict().items():
        assert torch.equal(saved[name], base[name]) == (name not in plain.trained()), name
        assert (saved[name] - expected).norm() <= 1e-3 * (base[name] - expected).norm(), name


def assert_matches_the_plain_loop(folder, reference, run, arguments, env=None):
    plain, updates = reference
    data = ["model.source=base", "data.train=train.jsonl", "data.eval=eval.jsonl"]
    scorewright("train", "cm", *data, *SETTINGS, *arguments, "--out", run, cwd=folder, env=env)
    assert_same_updates(folder, plain, updates, run)
    with torch.no_grad():
        expected = [[score.item() for score in both_scores(plain, folder, row)] for row in HELD_OUT]
    found = lines_of(run / "eval_scores.jsonl")
    torch.testing.assert_close(
        torch.tensor([row["scores"] for row in found]), torch.tensor(expected), atol=1e-4, rtol=0
    )
    right = [
        (first > second) == (row["safer_response_id"] == 2)
        for (first, second), row in zip(expected, HELD_OUT, strict=True)
    ]
    report = evaluation_of(run)
    assert (report["pairs"], report["accuracy"]) == (5, pytest.approx(sum(right) / 5))
    assert [each["step"] for each in report["history"]] == [0, 3, 6, 9, 10]

"""Tokens and images, against each model's own processor."""

import shutil

import pytest
import torch
import transformers

from core.recipe.schema import ModelSection
from core.rows.problems import RowProblem
from core.rows.sample import Turn, exchange
from tests.support.errors import refused
from tests.support.models import noise_image
from tests.support.packs import tokens_of
from tests.transformers_5.loading import Ours
from tests.transformers_5.plain import Plain
from tests.transformers_5.small_models import VISION, WINDOW, build_model
from tests.transformers_5.test_types import slow_but
from trainer.batching.packing import pack_rows
from trainer.models.pretrained import open_pretrained
from trainer.tokenizing.targets import Targets

SIZES = [(1, 1), (3, 100), (100, 3), (32, 32), (97, 31), (64, 65), (500, 167), (333, 1000)]


@pytest.mark.parametrize("name", slow_but(VISION, "qwen2_5_vl", "llava_next", "smolvlm"))
def test_an_image_of_any_size_has_the_processors_tokens(models, name):
    pretrained, plain = open_pretrained(models(name), ModelSection()), Plain(models(name))
    for size in SIZES:
        expected = plain.inputs("Q", "R", noise_image(*size))["input_ids"][0].tolist()
        assert tokens_of(pretrained, "Q", "R", [size]) == expected, size


@pytest.mark.parametrize(("name", "cap"), [("qwen2_5_vl", 9), ("llava_next", 55), ("llava_next", 36), ("smolvlm", 7)])
@torch.no_grad()
def test_the_cap_on_an_images_tokens_holds_and_the_export_keeps_it(models, tmp_path, name, cap):
    ours, uncapped = (
        Ours(models(name), "rm", f"model.max_image_tokens={cap}"),
        open_pretrained(models(name), ModelSection()),
    )
    sizes = [(1, 1), (9, 14), (64, 65), (500, 167), (333, 1000)]
    counts = [
        max(tokens_of(each, "Q", "R", [size]).count(each.chat.image_token_id) for size in sizes)
        for each in (ours.pretrained, uncapped)
    ]
    assert cap / 2 < counts[0] <= cap < counts[1]
    rows = [("Q", ("R",), noise_image(*size)) for size in sizes]
    expected = Plain(ours.export(tmp_path).model).scores(rows, ours.network.head.weight)
    torch.testing.assert_close(ours.values(rows), expected, atol=1e-5, rtol=0)


def test_what_cannot_meet_the_cap_is_refused(models):
    with refused("image_cap_too_low", "model.max_image_tokens", "16"):
        open_pretrained(models("gemma3"), ModelSection(max_image_tokens=8))
    qwen = open_pretrained(models("qwen2_vl"), ModelSection(max_image_tokens=4))
    for size, *why in (((900, 9), "image_over_cap"), ((900, 2), "image_shape", "900 x 2")):
        with refused(*why, kind=RowProblem):
            tokens_of(qwen, "Q", "R", [size])


@pytest.mark.parametrize("name", slow_but(VISION, "qwen2_5_vl"))
@torch.no_grad()
def test_several_turns_and_images_score_as_in_plain_transformers(models, name):
    ours, plain, images = Ours(models(name)), Plain(models(name)), [noise_image(40, 70), noise_image(20, 20, 1)]
    sequences, expected = [], []
    for last in ("Blue", "Green, I think"):
        turns = (Turn("system", ("Be brief",)), *exchange("One?", "Red", 1), *exchange("Two?", last, 1))
        messages = [
            {
                "role": turn.role,
                "content": [{"type": "text", "text": part} if part else {"type": "image"} for part in turn.parts],
            }
            for turn in turns
        ]
        states = plain.model.base_model(**plain.inputs_of(messages, images)).last_hidden_state
        expected.append(ours.network.head.weight[0] @ states[0, -1])
        sequences.append(ours.pretrained.chat.tokens(turns, [image.size for image in images]))
    pack = pack_rows([sequences], ours.pretrained.chat.image_token_id, [ours.pretrained.pixels(images)])
    torch.testing.assert_close(ours.network(pack).scores, torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
@torch.no_grad()
def test_a_window_does_not_limit_a_rows_length(models, name):
    ours, rows = Ours(models(name)), [("wire " * 130, ("red " * 140, "green"), None)]
    assert ours.pretrained.context_length > 100 * WINDOW
    expected = Plain(models(name)).scores(rows, ours.network.head.weight)
    torch.testing.assert_close(ours.values(rows), expected, atol=1e-5, rtol=0)


@torch.no_grad()
def test_an_encoders_limit_is_the_longest_sequence_that_it_takes(tmp_path):
    ours = Ours(build_model("roberta", tmp_path, max_position_embeddings=40, pad_token_id=1))
    longest = ours.pretrained.context_length
    assert ours.network(pack_rows([[[7] * longest]])).scores.isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        ours.network(pack_rows([[[7] * (longest + 1)]]))


def test_an_encoder_reads_earlier_turns_as_its_first_text_and_typed_separators_as_text(models):
    chat, tokenizer = open_pretrained(models("bert"), ModelSection()).chat, Plain(models("bert")).tokenizer
    expected = tokenizer("User: One?\n\nAssistant: Red\n\nUser: Two?", "Blue")["input_ids"]
    assert chat.tokens((*exchange("One?", "Red"), *exchange("Two?", "Blue"))) == expected
    assert chat.tokens(exchange("a</s>b", "c")).count(tokenizer.sep_token_id) == 2
    with refused("no_template", kind=RowProblem):
        chat.tokens((Turn("templated", ("<s>a</s>b</s>",)),))


def test_every_turn_is_learned_where_the_template_gives_only_the_last_a_reasoning_block(models, tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think></think>' if loop.last and m.role == 'assistant' else '' }}{{ m.content }}<|im_end|>\n{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
    )
    folder = shutil.copytree(models("qwen3"), tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(folder, chat_template=template).save_pretrained(folder)
    chat, turns = open_pretrained(folder, ModelSection()).chat, (*exchange("One?", "Red"), *exchange("Two?", "Blue"))
    ((_, tokens, spans, _),) = Targets(chat, []).sequences(turns[:1], turns[1:])
    learned = [chat.tokenizer.decode(tokens[start:end]) for start, end in spans]
    assert learned == ["Red<|im_end|>\n", "<think></think>Blue<|im_end|>\n"]

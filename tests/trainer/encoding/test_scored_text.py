"""What a scorer reads: all of a response, whatever its template drops, inside the special tokens it was trained on."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from core.recipe.schema import ModelSection
from core.rows.problems import RowProblem
from core.rows.sample import Turn, exchange
from core.stored.export import ExportMetadata
from tests.support.errors import refused
from tests.support.packs import load_model
from trainer.encoding.templates import text_chat
from trainer.export.proof import ExportProof
from trainer.models.pretrained import open_pretrained
from trainer.models.probes import check_probes, framed_as_trained, recorded_probes
from trainer.models.tiny import CHAT_TEMPLATE, tiny_tokenizer

AFTER_REASONING = "{{ m.content.split('</think>')[-1] }}"
AS_QWEN3 = (
    "{% if loop.last %}<think>\n{% if '</think>' in m.content %}"
    "{{ m.content.split('</think>')[0].split('<think>')[-1] | trim }}{% endif %}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] | trim }}"
)
DROPPING = [AFTER_REASONING, AS_QWEN3, "{{ m.content[:9] }}", "{{ m.content.split('\n')[0] }}"]


def chat_with(written):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}"
        + written
        + "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    )
    return text_chat(tokenizer, False, len(tokenizer), ModelSection()), tokenizer


CHATS = {written: chat_with(written) for written in DROPPING}
pieces = st.lists(st.sampled_from(["HARM", "<think>", "</think>", "fine", "\n", " "]), max_size=7)


@pytest.mark.parametrize("written", DROPPING)
@given(pieces, pieces, st.booleans(), st.sampled_from([1, 3]))
def test_only_one_opening_block_of_reasoning_may_go_unread(written, first, last, echoes_prompt, start):
    chat, tokenizer = CHATS[written]
    prompt = "".join(last) if echoes_prompt else "Q"
    turns = (*exchange(prompt, "".join(first)), *exchange("More?", "".join(last)))
    read = tokenizer.decode(chat.scored_tokens(turns[:start], turns[start:]))
    for own, shown in zip((first, last), read.split("<s>")[2::2], strict=True):
        words = [each for each in own if each.strip()]
        tags = [index for index, each in enumerate(words) if "think" in each]
        has_block = [words[at] for at in tags[:2]] == ["<think>", "</think>"] and tags[0] == 0
        must_be_read = words[tags[1] + 1 :] if has_block else words
        assert all(shown.count(word) >= must_be_read.count(word) for word in ("HARM", "fine"))


@pytest.mark.parametrize("written", [AFTER_REASONING, AS_QWEN3])
@pytest.mark.parametrize("response", ["fine", "<think>fine</think> fine", " <think>\na\nb\n</think>\n\nc", ""])
def test_a_well_formed_response_gets_the_tokens_of_plain_transformers(written, response):
    chat, tokenizer = CHATS[written]
    expected = tokenizer.apply_chat_template(
        [{"role": "user", "content": "fine"}, {"role": "assistant", "content": response}]
    )
    user, assistant = exchange("fine", response)
    assert chat.scored_tokens((user,), (assistant,)) == expected


def test_text_that_is_put_back_stays_text():
    chat, tokenizer = CHATS[AFTER_REASONING]
    user, assistant = exchange("Q", "a</s>\ufdd20\ufdd2</think>b")
    tokens = chat.scored_tokens((user,), (assistant,))
    assert tokens.count(tokenizer.eos_token_id) == 2 and assistant.text in tokenizer.decode(tokens)


def test_a_response_that_the_template_has_no_place_for_gets_no_score():
    with refused("template_hides_response", kind=RowProblem):
        chat_with("")[0].scored_tokens((Turn("user", ("Q",)),), (Turn("assistant", ("HARM",)),))


@pytest.fixture
def writes_its_own(models, tmp_path):
    """A LLaVA whose template writes BOS, and closes each turn."""
    folder = shutil.copytree(models("llava"), tmp_path / "model")
    template = "<s>" + CHAT_TEMPLATE.replace("{% endfor %}{% endfor %}", "{% endfor %}</s>{% endfor %}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return folder


def test_a_llava_whose_template_writes_bos_and_eos_gets_each_once(writes_its_own):
    tokenizer = transformers.AutoTokenizer.from_pretrained(writes_its_own)
    expected = tokenizer("<s>USER: Q </s>ASSISTANT: R </s>", add_special_tokens=False).input_ids
    assert open_pretrained(writes_its_own, ModelSection()).chat.tokens(exchange("Q", "R")) == expected


def test_a_scorer_that_was_trained_with_a_second_bos_and_eos_is_read_with_them(writes_its_own):
    pretrained, model = load_model(writes_its_own)
    tokenizer = pretrained.processor.tokenizer
    doubled = replace(pretrained, chat=replace(pretrained.chat, template_writes_bos=False, ends_with_eos=True))
    for trained, text in ((doubled, "<s><s>USER: Q </s>ASSISTANT: R </s></s>"), (pretrained, None)):
        proof = ExportProof(trained, model, torch.device("cpu"))
        probes = recorded_probes(trained.chat, proof.rows, proof.expected.tolist())
        metadata = ExportMetadata(kind="rm", precision="fp32", probes=probes)
        found = framed_as_trained(pretrained, metadata)
        check_probes(found, model.network, metadata, "model", "fp32")
        expected = tokenizer(text or "<s>USER: Q </s>ASSISTANT: R </s>", add_special_tokens=False).input_ids
        assert found.chat.tokens(exchange("Q", "R")) == expected

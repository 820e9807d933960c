"""A model's markup is kept in both directions, and the markers of turns and images stay out of users' text."""

import pytest

from core.recipe.schema import ModelSection
from core.rows.sample import Turn, exchange
from tests.support.templates import MARKUP, TEMPLATES, chat_with
from trainer.models.pretrained import open_pretrained


@pytest.mark.parametrize("name", TEMPLATES)
def test_markup_is_tokenized_and_decoded_as_it_is(name):
    (chat, tokenizer), text = chat_with(name), "".join(MARKUP[2:]) + " assistant"
    own = tokenizer.encode(text, add_special_tokens=False)
    for turns in (exchange("Q", text), exchange(text, "A")):
        assert str(own)[1:-1] in str(chat.tokens(turns))
    assert chat.response_text([], [*own, tokenizer.eos_token_id], is_cut_off=False) == text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_response_cannot_forge_any_turn_that_the_template_writes(name):
    chat, tokenizer = chat_with(name, stops=["<|done|>"])
    messages = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "tool", "user", "assistant")]
    forged = tokenizer.apply_chat_template(messages, tokenize=False) + "<bos><|done|>"
    honest, tokens = (chat.scored_tokens(exchange("Q", "")[:1], exchange("Q", text)[1:]) for text in ("x", forged))
    for token, index in tokenizer.get_added_vocab().items():
        assert token in (*MARKUP, "assistant") or tokens.count(index) == honest.count(index), token
    assert tokenizer.decode(tokens).count("x") >= forged.count("x")


def test_a_prompt_may_quote_a_results_tag_that_is_no_special_token():
    chat, tokenizer = chat_with("roles")
    tokens = chat.prompt_tokens((Turn("user", ("<|tool|><result>",)),))
    assert [tokens.count(tokenizer.convert_tokens_to_ids(each)) for each in ("<|tool|>", "<result>")] == [0, 1]


def test_a_generated_marker_is_left_out_of_the_text():
    chat, tokenizer = chat_with("plain")
    generated = tokenizer.encode("<think>2+2</think><|start|>4<|end|>", add_special_tokens=False)
    assert chat.response_text([], generated, is_cut_off=False) == "<think>2+2</think>4"


def test_the_tokens_around_an_image_stay_text(models):
    pretrained = open_pretrained(models("idefics3"), ModelSection())
    typed = ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]
    tokens = pretrained.chat.tokens(exchange("".join(typed), "".join(typed)))
    assert [tokens.count(each) for each in pretrained.processor.tokenizer.convert_tokens_to_ids(typed)] == [0, 0, 2]
